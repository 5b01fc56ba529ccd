//! Writes one Resource's metrics as OTLP protobuf or JSON, straight from its series. Building the
//! protocol's own types first, with two strings for each attribute, costs more than all else that
//! the agent does. The test decodes both forms with those types.

use std::io::Write;

use gpuledger_ebpf::DURATION_BOUNDS_NANOS;
use opentelemetry_proto::tonic::{
    common::v1::InstrumentationScope, metrics::v1::Exemplar, resource::v1::Resource,
};
use prost::encoding::{self as pb, WireType};
use serde::Serialize;

use crate::export::{
    catalogue::{Instrument, Metric, integer, seconds},
    resource,
    series::{Series, Value},
    signal::{Part, Signal},
};

const NO_RECORDED_VALUE: u32 = 1;

pub struct Metrics<'a> {
    pub resource: Resource,
    pub is_delta: bool,
    pub series: Vec<Series<'a>>,
    /// Those of one metric are together.
    pub points: Vec<Point>,
}

pub struct Point {
    /// Its place in [`Metrics::series`].
    pub series: usize,
    pub start: u64,
    pub time: u64,
    pub value: Value,
    pub exemplar: Option<Box<Exemplar>>,
    /// Its series has ended; its value is only the last one again.
    pub is_end: bool,
}

fn scope() -> InstrumentationScope {
    (resource::scope(), None).into()
}

impl Metrics<'_> {
    fn by_metric(&self) -> impl Iterator<Item = (&'static Metric, &[Point])> {
        let metric = |point: &Point| self.series[point.series].metric;
        let groups = self
            .points
            .chunk_by(move |a, b| metric(a).name == metric(b).name);
        groups.map(move |points| (metric(&points[0]), points))
    }

    /// An `AggregationTemporality`; a gauge has none.
    fn temporality(&self, metric: &Metric) -> Option<i32> {
        match metric.instrument {
            Instrument::Gauge => None,
            instrument if instrument.accumulates() && self.is_delta => Some(1),
            _ => Some(2),
        }
    }

    fn protobuf_point(&self, point: &Point, out: &mut Vec<u8>) {
        pb::fixed64::encode(2, &point.start, out);
        pb::fixed64::encode(3, &point.time, out);
        let mut attributes_field = 7;
        match point.value {
            Value::Real(value) => pb::double::encode(4, &value, out),
            Value::Integer(value) => pb::sfixed64::encode(6, &integer(value), out),
            Value::Durations(durations) => {
                pb::fixed64::encode(4, &durations.count(), out);
                pb::double::encode(5, &durations.total.as_secs_f64(), out);
                pb::fixed64::encode_packed(6, &durations.buckets, out);
                pb::double::encode_packed(7, &DURATION_BOUNDS_NANOS.map(seconds), out);
                attributes_field = 9;
            }
        }
        if point.is_end {
            pb::uint32::encode(8, &NO_RECORDED_VALUE, out);
        }
        if let Some(exemplar) = &point.exemplar {
            pb::message::encode(5, &**exemplar, out);
        }
        for (key, value) in &self.series[point.series].labels {
            nested(attributes_field, out, |out| {
                text(1, key, out);
                nested(2, out, |out| text(1, value, out));
            });
        }
    }

    fn json_point(&self, point: &Point, out: &mut Vec<u8>) {
        raw(r#"{"attributes":["#, out);
        joined(
            &self.series[point.series].labels,
            out,
            |(key, value), out| {
                // Keys are our own, and need no escapes.
                [r#"{"key":""#, key, r#"","value":{"stringValue":"#]
                    .iter()
                    .for_each(|part| raw(part, out));
                json("", value, out);
                raw("}}", out);
            },
        );
        json(r#"],"startTimeUnixNano":""#, &point.start, out);
        json(r#"","timeUnixNano":""#, &point.time, out);
        match point.value {
            Value::Real(value) => json(r#"","asDouble":"#, &value, out),
            Value::Integer(value) => {
                json(r#"","asInt":""#, &integer(value), out);
                raw("\"", out);
            }
            Value::Durations(durations) => {
                json(r#"","count":""#, &durations.count(), out);
                json(r#"","sum":"#, &durations.total.as_secs_f64(), out);
                raw(r#","bucketCounts":[""#, out);
                for (index, count) in durations.buckets.iter().enumerate() {
                    json(if index == 0 { "" } else { r#"",""# }, count, out);
                }
                json(
                    r#""],"explicitBounds":"#,
                    &DURATION_BOUNDS_NANOS.map(seconds),
                    out,
                );
            }
        }
        if point.is_end {
            json(r#","flags":"#, &NO_RECORDED_VALUE, out);
        }
        if let Some(exemplar) = &point.exemplar {
            json(r#","exemplars":"#, &[exemplar], out);
        }
        raw("}", out);
    }
}

impl Part for Metrics<'_> {
    const SIGNAL: Signal = Signal::Metrics;
    const JSON_KEY: &'static str = "resourceMetrics";

    fn write_protobuf(&self, field: u32, out: &mut Vec<u8>) {
        let write_metric = |metric: &Metric, points: &[Point], out: &mut Vec<u8>| {
            text(1, metric.name, out);
            text(2, metric.description, out);
            text(3, metric.unit, out);
            let data_field = match metric.instrument {
                Instrument::Gauge => 5,
                Instrument::Counter | Instrument::UpDownCounter => 7,
                Instrument::Histogram => 9,
            };
            nested(data_field, out, |out| {
                points
                    .iter()
                    .for_each(|point| nested(1, out, |out| self.protobuf_point(point, out)));
                if let Some(temporality) = self.temporality(metric) {
                    pb::int32::encode(2, &temporality, out);
                }
                if metric.instrument == Instrument::Counter {
                    pb::bool::encode(3, &true, out);
                }
            });
        };
        nested(field, out, |out| {
            pb::message::encode(1, &self.resource, out);
            nested(2, out, |out| {
                pb::message::encode(1, &scope(), out);
                for (metric, points) in self.by_metric() {
                    nested(2, out, |out| write_metric(metric, points, out));
                }
            });
        });
    }

    fn write_json(&self, out: &mut Vec<u8>) {
        json(r#"{"resource":"#, &self.resource, out);
        json(r#","scopeMetrics":[{"scope":"#, &scope(), out);
        raw(r#","metrics":["#, out);
        joined(self.by_metric(), out, |(metric, points), out| {
            json(r#"{"name":"#, metric.name, out);
            json(r#","description":"#, metric.description, out);
            json(r#","unit":"#, metric.unit, out);
            let data = match metric.instrument {
                Instrument::Gauge => r#","gauge":{"dataPoints":["#,
                Instrument::Counter => r#","sum":{"isMonotonic":true,"dataPoints":["#,
                Instrument::UpDownCounter => r#","sum":{"isMonotonic":false,"dataPoints":["#,
                Instrument::Histogram => r#","histogram":{"dataPoints":["#,
            };
            raw(data, out);
            joined(points, out, |point, out| self.json_point(point, out));
            raw("]", out);
            if let Some(temporality) = self.temporality(metric) {
                json(r#","aggregationTemporality":"#, &temporality, out);
            }
            raw("}}", out);
        });
        raw("]}]}", out);
    }
}

fn text(field: u32, text: &str, out: &mut Vec<u8>) {
    pb::encode_key(field, WireType::LengthDelimited, out);
    pb::encode_varint(text.len() as u64, out);
    raw(text, out);
}

/// A message's length comes before it, and as a rule fits the one byte that is left for it.
fn nested(field: u32, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    pb::encode_key(field, WireType::LengthDelimited, out);
    let at = out.len();
    out.push(0);
    write(out);
    let (end, length) = (out.len(), (out.len() - at - 1) as u64);
    let more = pb::encoded_len_varint(length) - 1;
    if more > 0 {
        out.resize(end + more, 0);
        out.copy_within(at + 1..end, at + 1 + more);
    }
    pb::encode_varint(length, &mut &mut out[at..]);
}

fn raw(text: &str, out: &mut Vec<u8>) {
    out.extend_from_slice(text.as_bytes());
}

fn json(before: &str, value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) {
    raw(before, out);
    serde_json::to_writer(out.by_ref(), value).expect("memory takes any value");
}

fn joined<T>(
    items: impl IntoIterator<Item = T>,
    out: &mut Vec<u8>,
    write: impl Fn(T, &mut Vec<u8>),
) {
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(item, out);
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::{
        collector::metrics::v1::ExportMetricsServiceRequest,
        metrics::v1::{metric::Data, number_data_point},
    };
    use prost::Message;

    use super::*;
    use crate::{export::catalogue as names, observation::Durations};

    /// The protocol's types write defaults that may be left out, and can't read JSON without them.
    fn assert_has(full: &serde_json::Value, part: &serde_json::Value) {
        use serde_json::Value::{Array, Object};
        match (full, part) {
            (Object(full), Object(part)) => part
                .iter()
                .for_each(|(key, part)| assert_has(&full[key], part)),
            (Array(full), Array(part)) if full.len() == part.len() => full
                .iter()
                .zip(part)
                .for_each(|(full, part)| assert_has(full, part)),
            _ => assert_eq!(full, part),
        }
    }

    #[test]
    fn both_forms_say_the_same_to_the_protocols_own_types() {
        let hostile = "\"\\\n\u{1}é".repeat(4000);
        let durations = Durations {
            buckets: std::array::from_fn(|index| index as u64),
            total: std::time::Duration::from_secs(3),
        };
        let values = [
            (names::BUSY_TIME, Value::Real(0.25)),
            (names::BUSY_TIME, Value::Real(0.0)),
            (names::PROCESSES, Value::Integer(u64::MAX)),
            (names::UTILIZATION, Value::Real(1e-9)),
            (names::DRIVER_DURATION, Value::Durations(durations)),
        ];
        let labels = vec![("short", "".into()), ("long", hostile.as_str().into())];
        let exemplar = Exemplar {
            trace_id: vec![1; 16],
            span_id: vec![2; 8],
            ..Exemplar::default()
        };
        let point = |(series, &(_, value))| Point {
            series,
            start: 1,
            time: 2,
            value,
            is_end: series == 3,
            exemplar: (series == 0).then(|| Box::new(exemplar.clone())),
        };
        let metrics = Metrics {
            resource: Resource::default(),
            is_delta: true,
            series: values
                .iter()
                .map(|&(metric, value)| Series {
                    metric,
                    labels: labels.clone(),
                    value,
                })
                .collect(),
            points: values.iter().enumerate().map(point).collect(),
        };
        let (mut protobuf, mut json) = (Vec::new(), Vec::new());
        metrics.write_protobuf(1, &mut protobuf);
        metrics.write_json(&mut json);

        let decoded = ExportMetricsServiceRequest::decode(&*protobuf)
            .unwrap()
            .resource_metrics
            .remove(0);
        assert_has(
            &serde_json::to_value(&decoded).unwrap(),
            &serde_json::from_slice(&json).unwrap(),
        );
        let data: Vec<_> = decoded.scope_metrics[0]
            .metrics
            .iter()
            .flat_map(|metric| &metric.data)
            .collect();
        let [
            Data::Sum(busy),
            Data::Sum(processes),
            Data::Gauge(_),
            Data::Histogram(histogram),
        ] = data[..]
        else {
            panic!("{data:?}");
        };
        assert_eq!(
            (
                busy.is_monotonic,
                busy.aggregation_temporality,
                busy.data_points.len()
            ),
            (true, 1, 2)
        );
        assert_eq!(
            (processes.is_monotonic, processes.aggregation_temporality),
            (false, 2)
        );
        assert_eq!(
            processes.data_points[0].value,
            Some(number_data_point::Value::AsInt(i64::MAX))
        );
        assert_eq!(busy.data_points[0].exemplars, [exemplar]);
        assert_eq!(
            (
                histogram.data_points[0].count,
                histogram.data_points[0].attributes.len()
            ),
            (28, 2)
        );
    }
}
