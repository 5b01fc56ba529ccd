//! Against what the workers did, by the GPU's own clock.

use gpuledger_tests::checks::{BUSY, DEVICE_BUSY, HELD, MEMORY};

use super::{Case, MIB};
use crate::nvml::seconds;
use crate::phase::Part;
use crate::verdict::Verdict;

/// The agent's figure for a hold may come from NVML's list, which it reads each second.
const HELD_SLACK: f64 = 1.0;
/// What a context may take for itself.
const CONTEXT_MIB: f64 = 1536.0;

fn ran(part: &Part) -> f64 {
    part.totals.ran_nanos as f64 / 1e9
}

pub fn judge(case: &Case) -> Vec<Verdict> {
    let parts = &case.phase.parts;
    let total: f64 = parts.iter().map(ran).sum();
    // Switching contexts keeps the card busy, and is in no kernel's time.
    let allowance = case.allowance(if parts.len() == 1 { 2.0 } else { 5.0 });
    let mut verdicts = vec![
        clock(case, total),
        Verdict::near(
            "the card's busy time, against the truth",
            case.increase(None, DEVICE_BUSY),
            Some(total),
            allowance,
            "s",
        ),
    ];
    let draws =
        seconds(case.phase.work_ended - case.phase.work_began) / seconds(case.phase.period());
    for part in parts {
        // Each sample names one process, so a share is a draw. This is four standard deviations.
        let share = ran(part) / total;
        let chance = 4.0 * total * (share * (1.0 - share) / draws).sqrt();
        let what = format!("{}'s busy time, against the truth", part.job.name);
        let busy = case.increase(Some(part), BUSY);
        verdicts.push(Verdict::near(
            &what,
            busy,
            Some(ran(part)),
            allowance + chance,
            "s",
        ));
        verdicts.extend([held(case, part), span(case, part)]);
    }
    verdicts.push(memory(case));
    verdicts
}

/// The truth itself is wrong if kernels count another's time slices, or fail to count their own.
fn clock(case: &Case, total: f64) -> Verdict {
    let parts = &case.phase.parts;
    let passed = parts
        .iter()
        .map(|part| part.totals.passed_nanos)
        .sum::<u64>() as f64
        / 1e9;
    let gaps: u64 = parts.iter().map(|part| part.totals.gaps).sum();
    let wall = seconds(case.phase.work_ended - case.phase.work_began);
    let is_whole = parts.len() > 1 || total >= 0.99 * passed;
    Verdict::that(
        "the GPU's clock gives a usable truth",
        total > 0.0 && total <= wall && is_whole,
        format!(
            "in {wall:.2} s kernels took {passed:.2} s and ran {total:.2} s, \
             with {gaps} interruptions"
        ),
    )
}

fn held(case: &Case, part: &Part) -> Verdict {
    let least = seconds(case.phase.work_ended - part.ready);
    let most = seconds(case.phase.emptied - part.started);
    Verdict::near(
        &format!("{}'s held time, against its context's life", part.job.name),
        case.increase(Some(part), HELD),
        Some(least.midpoint(most)),
        (most - least) / 2.0 + HELD_SLACK,
        "s",
    )
}

fn span(case: &Case, part: &Part) -> Verdict {
    let ends = case.exported.telemetry.spans.iter().filter(|span| {
        span.name == "gpu.process"
            && span
                .resource
                .has(&[("container.id", &part.cgroup.container_id)])
            && span.attributes.has(&[("process.exit.code", "0")])
            && span
                .attributes
                .number("process.pid")
                .is_some_and(|pid| part.pids.contains(&(pid as u32)))
    });
    let count = ends.count();
    let what = format!("{} has a span with its pid and exit code", part.job.name);
    Verdict::that(&what, count == 1, format!("{count} found"))
}

/// A context's own memory is unknown, but the same for both workers.
fn memory(case: &Case) -> Verdict {
    let mib = |part| case.steady(Some(part), MEMORY).map(|bytes| bytes / MIB);
    let (first, others) = (&case.phase.parts[0], &case.phase.parts[1..]);
    let (name, allocated) = (first.job.name, first.job.mib as f64);
    match others.first() {
        None => Verdict::that(
            &format!("{name}'s memory, against its allocation"),
            mib(first).is_some_and(|mib| (allocated..=allocated + CONTEXT_MIB).contains(&mib)),
            format!(
                "{}, expected {allocated} MiB and up to {CONTEXT_MIB} for its context",
                mib(first).map_or("absent".to_owned(), |mib| format!("{mib:.0}"))
            ),
        ),
        Some(second) => Verdict::near(
            &format!(
                "{name}'s memory less {}'s, against their allocations",
                second.job.name
            ),
            mib(first)
                .zip(mib(second))
                .map(|(first, second)| first - second),
            Some(allocated - second.job.mib as f64),
            8.0,
            "MiB",
        ),
    }
}
