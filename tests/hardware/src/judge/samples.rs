//! Against the driver's samples, as the check read them. These tell the agent's errors from the
//! driver's.

use gpuledger_tests::checks::{BUSY, DEVICE_BUSY};

use super::Case;
use crate::nvml::Look;
use crate::phase::Part;
use crate::verdict::Verdict;

pub fn judge(case: &Case) -> Vec<Verdict> {
    let (looks, period) = (&case.phase.looks, case.phase.period());
    let has_samples = looks.iter().any(|look| !look.samples.is_empty());
    let has_rows = has_samples && looks.iter().any(|look| !look.rows.is_empty());
    let compare = |name: &str, found, sampled| {
        let what = format!("{name}'s busy time, against the driver's samples");
        Verdict::near(&what, found, sampled, case.allowance(1.0), "s")
    };
    let total = looks.iter().map(|look| look.busy_seconds(period)).sum();
    let mut verdicts = vec![compare(
        "the card",
        case.increase(None, DEVICE_BUSY),
        has_samples.then_some(total),
    )];
    if case.phase.parts.len() > 1 {
        for part in &case.phase.parts {
            let own = looks
                .iter()
                .map(|look| look.busy_seconds(period) * share(look, part));
            verdicts.push(compare(
                part.job.name,
                case.increase(Some(part), BUSY),
                has_rows.then(|| own.sum()),
            ));
        }
    }
    verdicts
}

fn share(look: &Look, part: &Part) -> f64 {
    let own = look.rows.iter().filter(|row| part.pids.contains(&row.pid));
    let own: u32 = own.map(|row| row.percent).sum();
    let all: u32 = look.rows.iter().map(|row| row.percent).sum();
    f64::from(own) / f64::from(all.max(1))
}
