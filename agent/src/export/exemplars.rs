//! The latest span of each workload that a destination has accepted, for its counters to point at.

use std::{collections::BTreeMap, sync::Arc};

use opentelemetry_proto::tonic::metrics::v1::{Exemplar, exemplar};

use super::{
    catalogue::{self as names, joules, seconds},
    series::Series,
    spans::Span,
};
use crate::{
    clock::since_epoch,
    identity::Workload,
    ledger::{Snapshot, WorkloadTotals},
    observation::{Moment, Uuid, nanos},
};

/// Reached only while spans arrive and metrics don't. Further spans are sent, but not pointed at.
const MAX_WORKLOADS: usize = 16_384;

/// By workload, then by GPU; `None` has the workload's latest on any.
#[derive(Default)]
pub struct Exemplars(BTreeMap<Arc<Workload>, BTreeMap<Option<Uuid>, Arc<Span>>>);

impl Exemplars {
    pub fn sent(&mut self, span: &Arc<Span>) {
        if self.0.len() < MAX_WORKLOADS || self.0.contains_key(&span.segment.workload) {
            let gpus = span
                .segment
                .gpus
                .iter()
                .map(|(gpu, _)| Some(gpu.clone()))
                .chain([None]);
            let latest = self.0.entry(span.segment.workload.clone()).or_default();
            latest.extend(gpus.map(|gpu| (gpu, span.clone())));
        }
    }

    /// Forgets the workloads that had left the export by this snapshot.
    pub fn keep_up_with(&mut self, snapshot: &Snapshot) {
        self.0.retain(|workload, spans| {
            snapshot.workload(workload).is_some()
                || spans.values().any(|span| span.segment.end > snapshot.at)
        });
    }

    /// Its value is the span's own part of the counter.
    pub fn find(&self, totals: &WorkloadTotals, at: Moment, series: &Series) -> Option<Exemplar> {
        let spans = self
            .0
            .get(&totals.workload)
            .filter(|_| series.metric.instrument == names::Instrument::Counter)?;
        let gpu = series
            .labels
            .iter()
            .find(|(key, _)| *key == names::GPU)
            .map(|(_, gpu)| gpu.as_ref());
        let (_, span) = spans.iter().find(|(key, _)| key.as_deref() == gpu)?;
        let segment = &span.segment;
        let used = segment
            .gpus
            .iter()
            .find(|(uuid, _)| Some(&**uuid) == gpu)
            .map(|(_, used)| used);
        let value = match series.metric.name {
            name if name == names::BUSY_TIME.name => seconds(used?.busy_nanos?),
            name if name == names::HELD_TIME.name => seconds(nanos(used?.held)),
            name if name == names::ENERGY.name => joules(used?.energy_microjoules?),
            name if name == names::DRIVER_CALLS.name => {
                let label = |wanted| {
                    series
                        .labels
                        .iter()
                        .find(|(key, _)| *key == wanted)
                        .map(|(_, value)| value.as_ref())
                };
                let calls = segment.calls_by_kind.iter().find(|(on, kind, _)| {
                    on.as_deref() == gpu
                        && Some(kind.operation) == label(names::OPERATION)
                        && kind.error == label(names::ERROR_TYPE)
                });
                calls?.2 as f64
            }
            _ => return None,
        };
        (totals.since..=at)
            .contains(&segment.end)
            .then(|| Exemplar {
                filtered_attributes: Vec::new(),
                time_unix_nano: nanos(since_epoch(span.clock.time(segment.end))),
                trace_id: span.context.trace_id().to_bytes().to_vec(),
                span_id: span.context.span_id().to_bytes().to_vec(),
                value: Some(exemplar::Value::AsDouble(value)),
            })
    }
}
