//! What the agent says of itself.

use super::{List, Value};
use crate::export::{
    Report,
    catalogue::{self as names, REASON},
};

pub fn add<'a>(list: &mut List<'a>, report: &'a Report) {
    let Report {
        snapshot,
        health,
        destinations,
        ..
    } = report;
    for &(source, problem) in &health.sources {
        let labels = [("gpuledger.source", source)]
            .into_iter()
            .chain(problem.map(|why| (REASON, why)));
        list.add(
            names::SOURCE_UP,
            labels,
            Value::Integer(problem.is_none().into()),
        );
    }
    for &(source, failures) in &health.source_failures {
        list.add(
            names::SOURCE_FAILURES,
            [("gpuledger.source", source)],
            Value::Integer(failures),
        );
    }
    let ledger = [
        ("observation", snapshot.dropped.observations),
        ("workload_history", snapshot.dropped.histories),
    ];
    for (item, count) in health.dropped.iter().copied().chain(ledger) {
        list.add(
            names::DROPPED,
            [("gpuledger.item", item)],
            Value::Integer(count),
        );
    }
    list.add(
        names::NVML_RESTARTS,
        [],
        Value::Integer(health.nvml_restarts),
    );
    list.add(
        names::NVML_UNREADABLE,
        [],
        Value::Integer(health.unreadable_gpus),
    );
    for (name, stats) in destinations {
        let destination = ("gpuledger.destination", *name);
        for (item, count) in stats.dropped.by_item() {
            list.add(
                names::DROPPED,
                [("gpuledger.item", item), destination],
                Value::Integer(count),
            );
        }
        list.add(
            names::OUTBOX_SIZE,
            [destination],
            Value::Integer(stats.bytes as u64),
        );
        list.add(
            names::EXPORT_FAILURES,
            [destination],
            Value::Integer(stats.failures),
        );
    }
}
