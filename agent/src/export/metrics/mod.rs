//! Turns a snapshot into OTLP's points. The SDK can express neither exemplars nor several
//! Resources.

mod wire;

use std::time::Duration;

use opentelemetry_proto::{
    tonic::{metrics::v1::Exemplar, resource::v1::Resource},
    transform::common::tonic::ResourceAttributesWithSchema,
};

use self::wire::{Metrics, Point};
use super::{
    Context, Report,
    exemplars::Exemplars,
    series::{self, Series, Value},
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

impl<'a> Encoder<'a> {
    /// The host, then each workload.
    pub fn parts(&self) -> usize {
        1 + self.report.snapshot.workloads.len()
    }

    pub fn part(&self, index: usize) -> Metrics<'a> {
        let (snapshot, resources) = (&self.report.snapshot, &self.context.resources);
        let Some(totals) = index
            .checked_sub(1)
            .and_then(|index| snapshot.workloads.get(index))
        else {
            let before = self.previous.map(series::of_host).unwrap_or_default();
            return self.encode(
                resources.host(),
                snapshot.started,
                series::of_host(self.report),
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
        let mut part = self.encode(
            resources.workload(&totals.workload, &totals.names),
            totals.since,
            series::of_workload(totals),
            &before,
            exemplar,
        );
        if self.report.health.may_name_late {
            part.end_missing(before, &self.times(totals.since));
        }
        part
    }

    fn encode(
        &self,
        resource: ResourceAttributesWithSchema,
        since: Moment,
        series: Vec<Series<'a>>,
        before: &[Series],
        exemplar: impl Fn(&Series) -> Option<Exemplar>,
    ) -> Metrics<'a> {
        let times = self.times(since);
        // Both lists are in one order, so the match is nearly always the next counter.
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
        let is_delta = self.context.metrics.delta;
        let mut points = Vec::with_capacity(series.len());
        for (index, one) in series.iter().enumerate() {
            let mut add = |start, time, value, exemplar: Option<_>| {
                points.push(Point {
                    series: index,
                    start,
                    time,
                    value,
                    exemplar: exemplar.map(Box::new),
                    is_end: false,
                });
            };
            let (start, value) = match one
                .metric
                .instrument
                .accumulates()
                .then(|| earlier_value(one))
            {
                Some(Some(earlier)) if is_delta => (times.previous, one.value.minus(earlier)),
                Some(None) if is_delta => (times.zero, one.value),
                Some(None) => {
                    // Without it, Prometheus's increase() misses all before the first sample.
                    add(times.start, times.zero, one.value.minus(one.value), None);
                    (times.start, one.value)
                }
                _ => (times.start, one.value),
            };
            add(start, times.now, value, exemplar(one));
        }
        let resource = Resource {
            attributes: resource.attributes.0,
            ..Resource::default()
        };
        Metrics {
            resource,
            is_delta,
            series,
            points,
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

impl<'a> Metrics<'a> {
    /// The collector's Prometheus exporter takes `target_info` from any series that it still has.
    /// One that ended before a late name would hide that name, unless it is told of the end.
    fn end_missing(&mut self, before: Vec<Series<'a>>, times: &Times) {
        for gauge in before
            .into_iter()
            .filter(|series| !series.metric.instrument.accumulates())
        {
            if !self
                .series
                .iter()
                .any(|now| now.metric.name == gauge.metric.name && now.labels == gauge.labels)
            {
                self.points.push(Point {
                    series: self.series.len(),
                    start: times.start,
                    time: times.now,
                    value: gauge.value,
                    exemplar: None,
                    is_end: true,
                });
                self.series.push(gauge);
            }
        }
        self.points
            .sort_by_key(|point| self.series[point.series].metric.name);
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
