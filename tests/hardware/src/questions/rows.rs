//! How the driver makes a process's utilization row from its samples.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::GpuVirtualizationMode;

use super::Answer;
use crate::nvml::{self, Look, Micros, Row, seconds};
use crate::phase::Phase;

pub fn period(phases: &[Phase]) -> Answer {
    let period = phases.iter().find_map(|phase| nvml::period(&phase.looks));
    Ok(format!(
        "Every {:.1} ms",
        1e3 * seconds(period.context("the card gives no samples")?)
    ))
}

/// Looks in which one process did all the work, in several samples. Each has its sample period.
fn clear_cases<'a>(phases: &'a [Phase]) -> impl Iterator<Item = (&'a Look, Row, Micros)> {
    phases
        .iter()
        .filter(|phase| phase.parts.len() == 1)
        .flat_map(|phase| {
            let period = phase.period();
            phase
                .long_looks
                .iter()
                .filter_map(move |look| match look.rows[..] {
                    [row] if worked(look).len() > 1 && phase.parts[0].pids.contains(&row.pid) => {
                        Some((look, row, period))
                    }
                    _ => None,
                })
        })
}

fn worked(look: &Look) -> Vec<Micros> {
    let samples = look.samples.iter().filter(|(_, percent)| **percent > 0);
    samples.map(|(stamp, _)| *stamp).collect()
}

pub fn stamp(phases: &[Phase]) -> Answer {
    let mut counts = BTreeMap::<_, u32>::new();
    for (look, row, period) in clear_cases(phases) {
        *counts.entry(place_of_stamp(look, row, period)).or_default() += 1;
    }
    ensure!(!counts.is_empty(), "the card gives no rows, or no samples");
    let counts: Vec<_> = counts
        .iter()
        .map(|(place, count)| format!("{place} in {count} reads"))
        .collect();
    Ok(counts.join("; "))
}

fn place_of_stamp(look: &Look, row: Row, period: Micros) -> &'static str {
    // The two calls may each convert the driver's clock for themselves.
    let is = |stamp: &Micros| stamp.abs_diff(row.stamp) < period / 10;
    let worked = worked(look);
    if worked.first().is_some_and(is) {
        "Its oldest after the cursor"
    } else if worked.last().is_some_and(is) {
        "Its newest"
    } else if row.stamp <= look.cursor {
        "A time before the cursor"
    } else if look.samples.keys().any(is) {
        "Another sample"
    } else {
        "A time that is no sample's"
    }
}

pub fn average(phases: &[Phase]) -> Answer {
    best_average(clear_cases(phases))
}

fn best_average<'a>(cases: impl Iterator<Item = (&'a Look, Row, Micros)>) -> Answer {
    let mut errors = [
        ("Over all the time since the cursor", 0.0),
        ("Over the samples in which it worked", 0.0),
        ("Not at all: it is the newest sample", 0.0),
    ];
    let mut reads = 0;
    for (look, row, period) in cases {
        let busy = 100.0 * look.busy_seconds(period);
        let predictions = [
            busy / seconds(look.at - look.cursor),
            busy / seconds(period * worked(look).len() as Micros),
            look.samples
                .values()
                .next_back()
                .map_or(0.0, |&percent| percent.into()),
        ];
        // Only where the work began or ended do the rules differ.
        if (predictions[0] - predictions[1]).abs() > 10.0 {
            reads += 1;
            for ((_, error), prediction) in errors.iter_mut().zip(predictions) {
                *error += (prediction - f64::from(row.percent)).abs();
            }
        }
    }
    ensure!(reads > 0, "no row covered both work and rest");
    errors.sort_by(|a, b| a.1.total_cmp(&b.1));
    let [(rule, best), (_, next), _] = errors.map(|(rule, sum)| (rule, sum / f64::from(reads)));
    let fit = format!("off by {best:.1} points in {reads} reads, the next best rule by {next:.1}");
    ensure!(
        best < 5.0 && 2.0 * best < next,
        "no rule stands out; the best is \"{rule}\", {fit}"
    );
    Ok(format!("{rule} ({fit})"))
}

pub fn under_mps() -> Answer {
    bail!("that takes an MPS daemon, which the check does not start")
}

pub fn in_guest(device: &Device, phases: &[Phase]) -> Answer {
    let mode = device
        .virtualization_mode()
        .context("cannot tell whether this is one")?;
    ensure!(
        mode == GpuVirtualizationMode::Vgpu,
        "this is not a vGPU guest"
    );
    let mut rows = phases
        .iter()
        .flat_map(|phase| &phase.long_looks)
        .flat_map(|look| &look.rows);
    Ok(if rows.any(|row| row.percent > 0) {
        "Yes"
    } else {
        "No"
    }
    .to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Micros = 1_000_000;

    /// Rest, two samples of work, and rest again.
    fn look() -> Look {
        let samples = (1..)
            .map(|n| (10 + n) * PERIOD)
            .zip([0, 60, 60, 0])
            .collect();
        Look {
            cursor: 10 * PERIOD,
            at: 14 * PERIOD,
            samples,
            rows: Vec::new(),
        }
    }

    #[test]
    fn each_way_of_averaging_is_told_from_the_others() {
        let rule = |percent| {
            best_average(
                [(
                    &look(),
                    Row {
                        pid: 1,
                        stamp: 0,
                        percent,
                    },
                    PERIOD,
                )]
                .into_iter(),
            )
        };
        assert!(rule(30).unwrap().starts_with("Over all the time"));
        assert!(rule(60).unwrap().starts_with("Over the samples"));
        assert!(rule(0).unwrap().starts_with("Not at all"));
        assert!(rule(45).is_err());
    }

    #[test]
    fn each_way_of_stamping_is_told_from_the_others() {
        let place = |stamp| {
            place_of_stamp(
                &look(),
                Row {
                    pid: 1,
                    stamp,
                    percent: 30,
                },
                PERIOD,
            )
        };
        assert_eq!(place(12_000_003), "Its oldest after the cursor");
        assert_eq!(place(13_000_000), "Its newest");
        assert_eq!(place(14_000_000), "Another sample");
        assert_eq!(place(9_000_000), "A time before the cursor");
        assert_eq!(place(13_500_000), "A time that is no sample's");
    }
}
