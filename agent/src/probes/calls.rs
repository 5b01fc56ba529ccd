//! Turns the probes' running totals into what is new since the last look.

use std::{collections::HashMap, time::Duration};

use gpuledger_ebpf::{CallKey, CallTotals, NO_GPU};

use super::{
    failures,
    maps::{self, Plain, Table},
    operations,
};
use crate::observation::{CallKind, Durations, Fact, ProcessId};

pub struct Calls {
    table: Table<CallKey, CallTotals>,
    /// An entry for each row of the table, so it has the table's bound.
    reported: HashMap<CallKey, CallTotals>,
}

pub fn process_of(key: &CallKey) -> ProcessId {
    ProcessId {
        pid: key.pid,
        start_ticks: key.start_ticks,
    }
}

impl Calls {
    pub fn new(table: Table<CallKey, CallTotals>) -> Self {
        Self {
            table,
            reported: HashMap::new(),
        }
    }

    pub fn rows(&self) -> Vec<(CallKey, CallTotals)> {
        let mut rows = Vec::with_capacity(self.reported.len());
        if let Err(error) = maps::for_each(&self.table, |key, totals| rows.push((key, totals))) {
            tracing::debug!(
                "reading the calls in batches failed, so they are read singly: {error}"
            );
            rows = self
                .table
                .iter()
                .flatten()
                .map(|(key, totals)| (key.0, totals.0))
                .collect();
        }
        rows
    }

    /// What a row has gained, if anything.
    pub fn report(&mut self, key: CallKey, totals: CallTotals) -> Option<Fact> {
        let before = self.reported.insert(key, totals).unwrap_or_default();
        (totals != before).then(|| Fact::Calls {
            id: process_of(&key),
            minor: (key.minor != NO_GPU).then_some(key.minor.into()),
            kind: CallKind {
                operation: operations::name(key.operation),
                error: failures::name(key.failure),
            },
            durations: Durations {
                buckets: std::array::from_fn(|index| {
                    totals.buckets[index]
                        .wrapping_sub(before.buckets[index])
                        .into()
                }),
                total: Duration::from_nanos(totals.nanos.wrapping_sub(before.nanos)),
            },
        })
    }

    pub fn remove(&mut self, key: CallKey) {
        self.reported.remove(&key);
        // Only the agent removes rows, so this one is there.
        let _ = self.table.remove(&Plain(key));
    }
}
