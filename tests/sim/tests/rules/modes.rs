//! Each sharing mode's scenario gives the figures that its comment states.

use std::thread;

use crate::start;

/// A workload's true and its best knowable busy seconds, on each of its GPUs.
type Figures = &'static [(&'static str, f64, f64)];

const PAIR: Figures = &[("large", 4.0, 4.0), ("small", 2.0, 2.0)];
const MODES: [(&str, Figures); 15] = [
    (
        "time-slicing",
        &[
            ("large", 4.0, 4.0),
            ("small", 2.0, 2.0),
            ("bursty", 0.8, 0.8),
        ],
    ),
    (
        "several-processes",
        &[("team", 4.0, 4.0), ("single", 2.0, 2.0)],
    ),
    ("several-gpus", &[("wide", 4.0, 4.0), ("narrow", 2.0, 2.0)]),
    ("graphics", &[("renderer", 4.0, 4.0), ("viewer", 2.0, 2.0)]),
    ("video", &[("encoder", 0.0, 0.0), ("transcoder", 2.0, 2.0)]),
    (
        "mig-gpm",
        &[
            ("training", 3.0, 3.0),
            ("left", 1.0, 0.75),
            ("right", 0.5, 0.75),
        ],
    ),
    (
        "mig-no-gpm",
        &[("training", 3.0, 0.0), ("serving", 1.0, 0.0)],
    ),
    (
        "mig-replaced",
        &[
            ("first", 1.5, 1.5),
            ("second", 0.5, 0.5),
            ("steady", 1.0, 1.0),
        ],
    ),
    (
        "mps",
        &[
            ("mps-server", 0.0, 0.0),
            ("large", 4.0, 3.0),
            ("small", 2.0, 3.0),
        ],
    ),
    (
        "vgpu-host",
        &[("vm-large", 4.0, 4.0), ("vm-small", 2.0, 2.0)],
    ),
    ("vgpu-guest", &[("seen", 4.0, 4.0), ("unseen", 2.0, 2.0)]),
    (
        "passthrough",
        &[("local", 4.0, 4.0), ("vm-guest", 6.0, 0.0)],
    ),
    ("unified-memory", PAIR),
    ("geforce", PAIR),
    ("driver-470", PAIR),
];

fn check(mode: &str, figures: Figures) {
    let path = gpuledger_rig::workspace_root().join(format!("tests/scenarios/modes/{mode}.toml"));
    let truth = start(&std::fs::read_to_string(path).unwrap()).play();
    assert_eq!(truth.workloads.len(), figures.len(), "{mode}");
    for &(name, busy, best) in figures {
        let gpus = &truth.workload(name).gpus;
        assert!(!gpus.is_empty(), "{mode}: {name} had no GPU");
        for usage in gpus.values() {
            let is_drawn_by_lot = busy == best && usage.instance.is_none();
            let tolerance = if is_drawn_by_lot { 1.5 } else { 0.1 * best };
            assert!(
                (usage.busy_seconds - busy).abs() <= 0.1 * busy
                    && (usage.sampled_busy_seconds - best).abs() <= tolerance,
                "{mode}: {name}: {usage:?}"
            );
        }
    }
    for gpu in &truth.gpus {
        let users = truth
            .workloads
            .iter()
            .filter_map(|workload| workload.gpus.get(&gpu.uuid));
        let sum: f64 = users.map(|usage| usage.sampled_busy_seconds).sum();
        assert!(
            (sum - gpu.sampled_busy_seconds).abs() < 1e-6,
            "{mode}: {sum} of {gpu:?}"
        );
    }
}

#[test]
fn every_mode_plays_as_it_says() {
    thread::scope(|scope| {
        for (mode, figures) in MODES {
            scope.spawn(move || check(mode, figures));
        }
    });
}
