//! What must hold over the whole run.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use gpuledger_tests::checks::{BUSY, DEVICE_BUSY};
use serde::de::IgnoredAny;

use crate::exported::Exported;
use crate::verdict::Verdict;

pub fn whole_run(exported: &Exported, fixture: &Path) -> Vec<Verdict> {
    vec![
        source(exported, "probes"),
        source(exported, "nvml"),
        adds_up(exported),
        recording(fixture),
    ]
}

fn source(exported: &Exported, name: &str) -> Verdict {
    let states = exported.telemetry.points.iter().filter(|point| {
        point.name == "gpuledger.agent.source.up"
            && point.attributes.has(&[("gpuledger.source", name)])
    });
    let (up, down): (Vec<_>, Vec<_>) = states.partition(|point| point.value == 1.0);
    let detail = match down
        .first()
        .and_then(|point| point.attributes.get("gpuledger.reason"))
    {
        Some(reason) => format!("down in {} exports, for the reason {reason}", down.len()),
        None => format!("in {} exports", up.len()),
    };
    Verdict::that(
        &format!("the source {name} is up"),
        !up.is_empty() && down.is_empty(),
        detail,
    )
}

fn adds_up(exported: &Exported) -> Verdict {
    let mut balances = BTreeMap::<u64, f64>::new();
    let points = exported.telemetry.points.iter();
    for point in points.filter(|point| point.attributes.has(&[("hw.id", exported.uuid)])) {
        *balances.entry(point.time).or_default() += match point.name.as_str() {
            DEVICE_BUSY => -point.value,
            BUSY
            | "gpuledger.device.ended.busy.time"
            | "gpuledger.device.unattributed.busy.time" => point.value,
            _ => continue,
        };
    }
    let worst = balances.values().map(|rest| rest.abs()).reduce(f64::max);
    Verdict::that(
        "workloads and remainders add up to the card's busy time",
        worst.is_some_and(|worst| worst < 1e-6),
        worst.map_or("the card is not in the export".to_owned(), |worst| {
            format!("off by at most {worst:.6} s")
        }),
    )
}

fn recording(fixture: &Path) -> Verdict {
    let text = fs::read_to_string(fixture).unwrap_or_default();
    let lines = text.lines().count();
    let is_json = text
        .lines()
        .all(|line| serde_json::from_str::<IgnoredAny>(line).is_ok());
    Verdict::that(
        "the fixture is JSON lines",
        lines > 0 && is_json,
        format!("{lines} lines"),
    )
}
