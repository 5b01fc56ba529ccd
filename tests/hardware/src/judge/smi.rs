//! Against `nvidia-smi`. The two never read at the same moment, so gauges are compared by their
//! medians.

use gpuledger_tests::checks::MEMORY;

use super::{Case, MIB};
use crate::exported::median;
use crate::nvml::seconds;
use crate::smi::Reading;
use crate::verdict::Verdict;

pub fn judge(case: &Case) -> Vec<Verdict> {
    let times = case.steady_times();
    let theirs = |field: &dyn Fn(&Reading) -> Option<f64>| {
        let readings = case
            .phase
            .smi
            .iter()
            .filter(|reading| times.contains(&reading.at));
        median(readings.filter_map(field))
    };
    let ours = |name, scale: f64| case.steady(None, name).map(|value| value * scale);
    let compare = |what: &str, found, reference, tolerance, unit| {
        Verdict::near(
            &format!("{what}, against nvidia-smi"),
            found,
            reference,
            tolerance,
            unit,
        )
    };
    let watts = theirs(&|reading| reading.watts);
    let mut verdicts = vec![
        compare(
            "utilization",
            ours("hw.gpu.utilization", 100.0),
            theirs(&|reading| reading.percent),
            5.0,
            "%",
        ),
        compare(
            "memory in use",
            ours("hw.gpu.memory.usage", 1.0 / MIB),
            theirs(&|reading| reading.used_mib),
            4.0,
            "MiB",
        ),
        compare(
            "memory size",
            ours("hw.gpu.memory.limit", 1.0 / MIB),
            theirs(&|reading| reading.total_mib),
            1.0,
            "MiB",
        ),
        compare(
            "temperature",
            ours("hw.temperature", 1.0),
            theirs(&|reading| reading.celsius),
            3.0,
            "°C",
        ),
        compare(
            "power",
            ours("hw.power", 1.0),
            watts,
            0.1 * watts.unwrap_or(0.0),
            "W",
        ),
    ];
    // The counter can disagree with the power, and the power can be a second's mean.
    let joules = joules(case);
    let tolerance = 0.15 * joules.unwrap_or(0.0) + watts.unwrap_or(0.0);
    verdicts.push(compare(
        "energy",
        case.increase(None, "hw.energy"),
        joules,
        tolerance,
        "J",
    ));
    for part in &case.phase.parts {
        let listed = theirs(&|reading| {
            let own = part
                .pids
                .iter()
                .filter_map(|pid| reading.mib_by_pid.get(pid));
            own.copied().reduce(|a, b| a + b)
        });
        let found = case.steady(Some(part), MEMORY).map(|bytes| bytes / MIB);
        verdicts.push(compare(
            &format!("{}'s memory", part.job.name),
            found,
            listed,
            2.0,
            "MiB",
        ));
    }
    verdicts
}

/// Each reading of the power stands for the time since the one before.
fn joules(case: &Case) -> Option<f64> {
    let (mut before, until) = (case.phase.from, case.phase.until);
    let parts = case.phase.smi.iter().filter_map(|reading| {
        let (watts, at) = (reading.watts?, reading.at.min(until));
        Some(watts * seconds(at.saturating_sub(std::mem::replace(&mut before, at))))
    });
    parts.reduce(|a, b| a + b)
}
