//! Encodes a snapshot as OTLP metrics. The SDK can express neither exemplars nor several
//! Resources, so the request is built from the protocol's own types.

use std::time::Duration;

use gpuledger_ebpf::DURATION_BOUNDS_NANOS;
use opentelemetry_proto::{
    tonic::{
        common::v1::{AnyValue, KeyValue, any_value},
        metrics::v1::{
            AggregationTemporality, Exemplar, Gauge, Histogram, HistogramDataPoint, Metric,
            NumberDataPoint, ResourceMetrics, ScopeMetrics, Sum, metric::Data, number_data_point,
        },
        resource::v1::Resource,
    },
    transform::common::tonic::ResourceAttributesWithSchema,
};

use super::{
    Context, Report,
    catalogue::{Instrument, integer, seconds},
    exemplars::Exemplars,
    resource,
    series::{self, Labels, Series, Value},
};
use crate::{
    clock::{WallClock, since_epoch},
    observation::{Durations, Moment, nanos},
};

/// Prometheus keeps milliseconds, and refuses two values at one time.
const TICK: Duration = Duration::from_millis(1);

pub struct Encoder<'a> {
    pub context: &'a Context,
    pub report: &'a Report,
    /// What this destination was last sent. A series that it lacks is new there.
    pub previous: Option<&'a Report>,
    pub exemplars: &'a Exemplars,
}

/// One Resource's timestamps, in Unix nanoseconds.
struct Times {
    start: u64,
    /// For the zero of a new series: after all that was sent before.
    zero: u64,
    previous: u64,
    now: u64,
}

impl Encoder<'_> {
    /// The host, then each workload.
    pub fn parts(&self) -> usize {
        1 + self.report.snapshot.workloads.len()
    }

    pub fn part(&self, index: usize) -> ResourceMetrics {
        let (snapshot, resources) = (&self.report.snapshot, &self.context.resources);
        let Some(totals) = index
            .checked_sub(1)
            .and_then(|index| snapshot.workloads.get(index))
        else {
            let before = self.previous.map(series::of_host).unwrap_or_default();
            return self.encode(
                resources.host(),
                snapshot.started,
                &series::of_host(self.report),
                &before,
                |_| None,
            );
        };
        let before = self
            .previous
            .and_then(|previous| previous.snapshot.workload(&totals.workload));
        let before = before
            .filter(|before| before.since == totals.since)
            .map(series::of_workload)
            .unwrap_or_default();
        let exemplar = |series: &Series| self.exemplars.find(totals, snapshot.at, series);
        self.encode(
            resources.workload(&totals.workload),
            totals.since,
            &series::of_workload(totals),
            &before,
            exemplar,
        )
    }

    fn encode(
        &self,
        resource: ResourceAttributesWithSchema,
        since: Moment,
        series: &[Series],
        before: &[Series],
        exemplar: impl Fn(&Series) -> Option<Exemplar>,
    ) -> ResourceMetrics {
        let times = self.times(since);
        // Both lists are in one order, so the match is nearly always the next one.
        let mut next = 0;
        let mut earlier_value = |wanted: &Series| {
            let is_same = |&index: &usize| {
                before[index].metric.name == wanted.metric.name
                    && before[index].labels == wanted.labels
            };
            let index = (next..before.len()).chain(0..next).find(is_same)?;
            next = index + 1;
            Some(before[index].value)
        };
        let metrics = series
            .chunk_by(|a, b| a.metric.name == b.metric.name)
            .map(|series| {
                let metric = series[0].metric;
                let accumulates = matches!(
                    metric.instrument,
                    Instrument::Counter | Instrument::Histogram
                );
                let is_delta = accumulates && self.context.metrics.delta;
                let mut points = Points::default();
                for one in series {
                    let earlier = earlier_value(one);
                    let (start, value) = match earlier {
                        Some(earlier) if is_delta => (times.previous, one.value.minus(earlier)),
                        None if is_delta => (times.zero, one.value),
                        _ => (times.start, one.value),
                    };
                    if accumulates && !is_delta && earlier.is_none() {
                        // Without it, Prometheus's increase() misses all before the first sample.
                        points.add(&one.labels, start, times.zero, value.minus(value), None);
                    }
                    points.add(&one.labels, start, times.now, value, exemplar(one));
                }
                Metric {
                    name: metric.name.to_owned(),
                    description: metric.description.to_owned(),
                    unit: metric.unit.to_owned(),
                    metadata: Vec::new(),
                    data: Some(points.into_data(metric.instrument, is_delta)),
                }
            });
        ResourceMetrics {
            resource: Some(Resource {
                attributes: resource.attributes.0,
                ..Resource::default()
            }),
            scope_metrics: vec![ScopeMetrics {
                scope: Some((resource::scope(), None).into()),
                metrics: metrics.collect(),
                schema_url: String::new(),
            }],
            schema_url: String::new(),
        }
    }

    fn times(&self, since: Moment) -> Times {
        let unix = |clock: &WallClock, moment| nanos(since_epoch(clock.time(moment)));
        let now = unix(&self.report.clock, self.report.snapshot.at);
        let just_before = now.saturating_sub(nanos(TICK));
        // By the first clock: a start time that followed a step would read as a counter's reset.
        let start = unix(&self.context.first_clock, since - TICK).min(just_before);
        let previous = self
            .previous
            .map_or(0, |previous| unix(&previous.clock, previous.snapshot.at))
            .min(just_before);
        Times {
            start,
            zero: (previous + nanos(TICK)).clamp(start, just_before),
            previous,
            now,
        }
    }
}

impl Value {
    fn minus(self, earlier: Self) -> Self {
        match (self, earlier) {
            (Self::Integer(now), Self::Integer(then)) => Self::Integer(now.saturating_sub(then)),
            (Self::Real(now), Self::Real(then)) => Self::Real(now - then),
            (Self::Durations(now), Self::Durations(then)) => Self::Durations(Durations {
                buckets: std::array::from_fn(|index| {
                    now.buckets[index].saturating_sub(then.buckets[index])
                }),
                total: now.total.saturating_sub(then.total),
            }),
            _ => self,
        }
    }
}

#[derive(Default)]
struct Points {
    numbers: Vec<NumberDataPoint>,
    histograms: Vec<HistogramDataPoint>,
}

impl Points {
    fn add(
        &mut self,
        labels: &Labels,
        start: u64,
        time: u64,
        value: Value,
        exemplar: Option<Exemplar>,
    ) {
        let attribute = |(key, value): &(&str, std::borrow::Cow<str>)| KeyValue {
            key: (*key).to_owned(),
            value: Some(AnyValue {
                value: Some(any_value::Value::StringValue(value.as_ref().to_owned())),
            }),
            ..KeyValue::default()
        };
        let attributes = labels.iter().map(attribute).collect();
        let number = match value {
            Value::Integer(value) => number_data_point::Value::AsInt(integer(value)),
            Value::Real(value) => number_data_point::Value::AsDouble(value),
            Value::Durations(durations) => {
                return self.histograms.push(HistogramDataPoint {
                    attributes,
                    start_time_unix_nano: start,
                    time_unix_nano: time,
                    count: durations.count(),
                    sum: Some(durations.total.as_secs_f64()),
                    bucket_counts: durations.buckets.to_vec(),
                    explicit_bounds: DURATION_BOUNDS_NANOS.map(seconds).to_vec(),
                    ..HistogramDataPoint::default()
                });
            }
        };
        self.numbers.push(NumberDataPoint {
            attributes,
            start_time_unix_nano: start,
            time_unix_nano: time,
            exemplars: exemplar.into_iter().collect(),
            flags: 0,
            value: Some(number),
        });
    }

    fn into_data(self, instrument: Instrument, is_delta: bool) -> Data {
        let temporality = if is_delta {
            AggregationTemporality::Delta
        } else {
            AggregationTemporality::Cumulative
        };
        let aggregation_temporality = temporality.into();
        match instrument {
            Instrument::Gauge => Data::Gauge(Gauge {
                data_points: self.numbers,
            }),
            Instrument::Histogram => Data::Histogram(Histogram {
                data_points: self.histograms,
                aggregation_temporality,
            }),
            Instrument::Counter | Instrument::UpDownCounter => Data::Sum(Sum {
                data_points: self.numbers,
                aggregation_temporality,
                is_monotonic: instrument == Instrument::Counter,
            }),
        }
    }
}
