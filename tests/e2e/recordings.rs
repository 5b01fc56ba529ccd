//! The agent exports what `nvidia-smi` printed on real machines, and nothing where it printed `N/A`.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;

use gpuledger_sim::scenario::Key::{self, *};
use gpuledger_sim::{Devices, Recording, Truth};
use gpuledger_tests::agent::wait_for;
use gpuledger_tests::telemetry::Point;
use gpuledger_tests::{Launch, Telemetry, checks, simulate};

type Labels<'a> = &'a [(&'a str, &'a str)];

const MIB: f64 = (1 << 20) as f64;
/// Recordings that play at once. They mostly wait.
const LANES: usize = 3;

const UTILIZATION: &str = "hw.gpu.utilization";
const CLOCK: &str = "gpuledger.device.clock.frequency";
const POWER_LIMIT: &str = "gpuledger.device.power.limit";
const THROTTLE_TIME: &str = "gpuledger.device.throttle.time";
const LIFETIME_ECC: &str = "gpuledger.device.ecc.lifetime_errors";
const THROUGHPUT: &str = "gpuledger.device.pcie.throughput";
const NVLINK_UP: &str = "gpuledger.device.nvlink.up";
const MIG_MEMORY: &str = "gpuledger.device.mig.memory.usage";
const REASON: &str = "gpuledger.reason";
const CORRECTED: Labels = &[("error.type", "corrected")];
const UNCORRECTED: Labels = &[("error.type", "uncorrected")];

/// Each value's series, and the factor to that series' unit.
#[rustfmt::skip]
const SERIES: &[(Key, &str, Labels, f64)] = &[
    (EncoderPercent, UTILIZATION, &[("hw.gpu.task", "encoder")], 0.01),
    (DecoderPercent, UTILIZATION, &[("hw.gpu.task", "decoder")], 0.01),
    (MemoryPercent, "gpuledger.device.memory.bandwidth.utilization", &[], 0.01),
    (MemoryUsedBytes, "hw.gpu.memory.usage", &[], 1.0),
    (PowerMw, "hw.power", &[], 1e-3),
    (PowerLimitMw, POWER_LIMIT, &[], 1e-3),
    (Celsius, "hw.temperature", &[("hw.sensor_location", "gpu")], 1.0),
    (MemoryCelsius, "hw.temperature", &[("hw.sensor_location", "memory")], 1.0),
    (GraphicsMhz, CLOCK, &[("gpuledger.clock", "graphics")], 1e6),
    (SmMhz, CLOCK, &[("gpuledger.clock", "sm")], 1e6),
    (MemoryMhz, CLOCK, &[("gpuledger.clock", "memory")], 1e6),
    (VideoMhz, CLOCK, &[("gpuledger.clock", "video")], 1e6),
    (PowerCapNs, THROTTLE_TIME, &[(REASON, "power_cap")], 1e-9),
    (SyncBoostNs, THROTTLE_TIME, &[(REASON, "sync_boost")], 1e-9),
    (SwThermalNs, THROTTLE_TIME, &[(REASON, "sw_thermal")], 1e-9),
    (HwThermalNs, THROTTLE_TIME, &[(REASON, "hw_thermal")], 1e-9),
    (PowerBrakeNs, THROTTLE_TIME, &[(REASON, "power_brake")], 1e-9),
    (EccCorrected, "hw.errors", CORRECTED, 1.0),
    (EccUncorrected, "hw.errors", UNCORRECTED, 1.0),
    (EccCorrectedAggregate, LIFETIME_ECC, CORRECTED, 1.0),
    (EccUncorrectedAggregate, LIFETIME_ECC, UNCORRECTED, 1.0),
    (RemappedCorrectable, "gpuledger.device.remap.rows", CORRECTED, 1.0),
    (RemappedUncorrectable, "gpuledger.device.remap.rows", UNCORRECTED, 1.0),
    (RemapPending, "gpuledger.device.remap.pending", &[], 1.0),
    (RemapFailed, "gpuledger.device.remap.failed", &[], 1.0),
    (PcieGeneration, "gpuledger.device.pcie.generation", &[], 1.0),
    (PcieMaxGeneration, "gpuledger.device.pcie.max_generation", &[], 1.0),
    (PcieWidth, "gpuledger.device.pcie.width", &[], 1.0),
    (PcieMaxWidth, "gpuledger.device.pcie.max_width", &[], 1.0),
    (PcieReplays, "gpuledger.device.pcie.replays", &[], 1.0),
    (PcieTxKbPerSecond, THROUGHPUT, &[("network.io.direction", "transmit")], 1024.0),
    (PcieRxKbPerSecond, THROUGHPUT, &[("network.io.direction", "receive")], 1024.0),
    (Nvlinks, NVLINK_UP, &[], 1.0),
    (Licensed, "gpuledger.device.vgpu.licensed", &[], 1.0),
];

/// The bits of `nvmlClocksEventReason` from the second on. The first, idle, is no throttling.
#[rustfmt::skip]
const THROTTLE_REASONS: [&str; 8] = [
    "application_clocks", "power_cap", "hw_slowdown", "sync_boost", "sw_thermal", "hw_thermal",
    "power_brake", "display_clocks",
];

/// Figures of first cards, copied from the files without the parser: the greatest value exported.
/// The two throttle times are 204642816 µs and 4251825415 µs, of which a play gains the fraction.
#[rustfmt::skip]
const LITERAL: &[(&str, &str, Labels, Option<f64>)] = &[
    ("h100-mig-load_590.48.01:load", "hw.power", &[], Some(432.21)),
    ("h100-mig-load_590.48.01:load", "hw.temperature", &[("hw.sensor_location", "memory")], Some(58.0)),
    ("h100-mig-load_590.48.01:load", CLOCK, &[("gpuledger.clock", "video")], Some(1545e6)),
    ("h100-mig-load_590.48.01:load", "gpuledger.device.pcie.replays", &[], Some(9.0)),
    ("h100-mig-load_590.48.01:load", THROUGHPUT, &[("network.io.direction", "receive")], Some(19191.0 * 1024.0)),
    ("h100-mig-load_590.48.01:load", MIG_MEMORY, &[("gpuledger.mig.profile", "3g.40gb")], Some(11091.0 * MIB)),
    ("h100-mig-load_590.48.01:load", checks::MEMORY, &[], Some(7484.0 * MIB)),
    ("h100-mig-load_590.48.01:load", UTILIZATION, &[], None),
    ("h100-load_590.48.01:idle", NVLINK_UP, &[("gpuledger.nvlink", "17")], Some(1.0)),
    ("l40s-load_595.80:load", THROTTLE_TIME, &[(REASON, "power_cap")], Some(0.642_816)),
    ("l40s-load_595.80:load", UTILIZATION, &[("hw.gpu.task", "encoder")], Some(0.59)),
    ("rtx2080super-load_610.57.04:load", "hw.power", &[], Some(97.75)),
    ("rtx2080super-load_610.57.04:load", POWER_LIMIT, &[], Some(250.0)),
    ("rtx2080super-load_610.57.04:load", "hw.errors", &[], None),
    ("rtx4000-sff-ada_595.84", "hw.gpu.memory.usage", &[], Some(3534.0 * MIB)),
    ("rtx4000-sff-ada_595.84", THROTTLE_TIME, &[(REASON, "power_cap")], Some(0.825_415)),
    ("a100-80gb-mig_535.54.03", "hw.power", &[], Some(67.03)),
    ("a100-80gb-mig_535.54.03", "gpuledger.device.mig.memory.limit", &[], Some(19968.0 * MIB)),
    ("a100-80gb-mig_535.54.03", "gpuledger.device.remap.rows", &[], None),
    ("p4-vgpu-guest_513.46", "gpuledger.device.vgpu.licensed", &[], Some(1.0)),
    ("p4-vgpu-guest_513.46", "gpuledger.device.memory.reserved", &[], Some(110.0 * MIB)),
    ("p4-vgpu-guest_513.46", "hw.temperature", &[], None),
    ("p4-vgpu-guest_513.46", "hw.energy", &[], None),
    ("p4-vgpu-guest_513.46", "gpuledger.workload.memory.time", &[], None),
];

fn recordings() -> Vec<Recording> {
    let data = std::env::var("GPULEDGER_DATA").expect("GPULEDGER_DATA names the shared data");
    let files = fs::read_dir(format!("{data}/real-gpus"))
        .unwrap()
        .map(|file| file.unwrap().path());
    let files = files.filter(|path| {
        path.extension()
            .is_some_and(|end| end == "xml" || end == "txt")
    });
    let recordings: Vec<_> = files
        .flat_map(|path| Recording::load(&path).unwrap())
        .collect();
    for (name, ..) in LITERAL {
        assert!(
            recordings.iter().any(|recording| recording.name == *name),
            "{name} is missing"
        );
    }
    recordings
}

/// One recording's export, and all that is wrong with it.
struct Comparison<'a> {
    recording: &'a Recording,
    telemetry: Telemetry,
    truth: Truth,
    faults: RefCell<Vec<String>>,
}

impl<'a> Comparison<'a> {
    fn play(recording: &'a Recording) -> Self {
        let simulation = simulate(&recording.scenario, Devices::Fuse);
        let mut agent = Launch::on(&simulation).to_file().start();
        // Counters count from their first reading, which must therefore come before time zero.
        wait_for("each card's slow values", || {
            let points = agent.telemetry().points.into_iter();
            let absent = [("gpuledger.metric", POWER_LIMIT), (REASON, "not_supported")];
            let read =
                points.filter(|point| point.name == POWER_LIMIT || point.attributes.has(&absent));
            let cards: BTreeSet<_> = read
                .map(|point| point.attributes.0["hw.id"].clone())
                .collect();
            (cards.len() == recording.cards.len()).then_some(())
        });
        let truth = simulation.play();
        agent.stop();
        Self {
            recording,
            telemetry: agent.telemetry(),
            truth,
            faults: RefCell::new(agent.complaints()),
        }
    }

    fn points<'s>(
        &'s self,
        gpu: usize,
        name: &'s str,
        labels: Labels<'s>,
    ) -> impl Iterator<Item = &'s Point> {
        let id = self.truth.gpus[gpu].uuid.as_str();
        self.telemetry.points.iter().filter(move |point| {
            point.name == name
                && point.attributes.get("hw.id") == Some(id)
                && point.attributes.has(labels)
        })
    }

    /// Added up over its series. `None` only if there never was one.
    fn last(&self, gpu: usize, name: &str, labels: Labels) -> Option<f64> {
        let time = self
            .points(gpu, name, labels)
            .map(|point| point.time)
            .max()?;
        let last = self
            .points(gpu, name, labels)
            .filter(|point| point.time == time);
        Some(last.map(|point| point.value).sum())
    }

    fn greatest(&self, gpu: usize, name: &str, labels: Labels) -> Option<f64> {
        self.points(gpu, name, labels)
            .map(|point| point.value)
            .reduce(f64::max)
    }

    fn expect(&self, what: String, found: Option<f64>, expected: Option<f64>, tolerance: f64) {
        let agree = match found.zip(expected) {
            Some((found, expected)) => (found - expected).abs() <= tolerance + 1e-9 * expected,
            None => found == expected,
        };
        if !agree {
            self.faults
                .borrow_mut()
                .push(format!("{what}: {found:?}, not {expected:?}"));
        }
    }

    fn expect_last(&self, gpu: usize, name: &str, labels: Labels, expected: Option<f64>) {
        self.expect(
            format!("GPU {gpu}: {name} {labels:?}"),
            self.last(gpu, name, labels),
            expected,
            0.0,
        );
    }

    fn check_values(&self, gpu: usize) {
        let values = &self.recording.cards[gpu].values;
        for &(key, name, labels, factor) in SERIES {
            // A guest's sensors read 0.
            let can_be_zero = name != CLOCK && name != "hw.temperature";
            let mut recorded = values[&key].filter(|&value| value > 0 || can_be_zero);
            if name == THROTTLE_TIME {
                recorded = recorded.map(|nanoseconds| nanoseconds % 1_000_000_000);
            }
            self.expect_last(
                gpu,
                name,
                labels,
                recorded.map(|value| value as f64 * factor),
            );
        }
        for (bit, reason) in (1..).zip(THROTTLE_REASONS) {
            let is_set = values[&ClockReasons].map(|mask| (mask >> bit & 1) as f64);
            self.expect_last(
                gpu,
                "gpuledger.device.throttled",
                &[(REASON, reason)],
                is_set,
            );
        }
        // The first and the last export cover only a part of a sample.
        let busy = self.points(gpu, UTILIZATION, &[("hw.gpu.task", "general")]);
        let mut busy: Vec<_> = busy.map(|point| point.value).collect();
        busy.sort_by(f64::total_cmp);
        let recorded = values[&GpuPercent].map(|percent| percent as f64 / 100.0);
        self.expect(
            format!("GPU {gpu}: utilization {busy:?}"),
            busy.get(busy.len() / 2).copied(),
            recorded,
            0.005,
        );
    }

    fn check_card(&self, gpu: usize) {
        let (spec, card) = (
            &self.recording.scenario.gpus[gpu],
            &self.recording.cards[gpu],
        );
        let mode = match (card.values[&MigMode], card.values[&Virtualization]) {
            (Some(1), _) => "mig",
            (_, Some(2)) => "vgpu_guest",
            _ => "whole",
        };
        let description = [
            ("hw.model", spec.model.as_str()),
            ("hw.driver_version", &self.recording.scenario.driver),
            ("gpuledger.device.mode", mode),
        ];
        self.expect_last(gpu, "gpuledger.device.info", &description, Some(1.0));
        let bytes = |mib: u64| Some(mib as f64 * MIB);
        self.expect_last(gpu, "hw.gpu.memory.limit", &[], bytes(spec.memory_mib));
        self.expect_last(
            gpu,
            "gpuledger.device.memory.reserved",
            &[],
            bytes(spec.reserved_mib),
        );
        // Each printed figure is rounded.
        let free = self.last(gpu, "gpuledger.device.memory.free", &[]);
        self.expect(
            format!("GPU {gpu}: free memory"),
            free,
            bytes(card.free_mib),
            2.0 * MIB,
        );

        for (plan, instance) in spec.instances.iter().zip(&self.truth.gpus[gpu].instances) {
            let labels = [
                ("gpuledger.mig.uuid", instance.uuid.as_str()),
                ("gpuledger.mig.profile", &instance.profile),
            ];
            self.expect_last(
                gpu,
                "gpuledger.device.mig.size",
                &labels,
                Some(f64::from(instance.slices) / 7.0),
            );
            self.expect_last(
                gpu,
                "gpuledger.device.mig.memory.limit",
                &labels,
                plan.memory_mib.and_then(bytes),
            );
            let inside = self
                .recording
                .scenario
                .workloads
                .iter()
                .filter(|one| one.gpus == [gpu] && one.instance.as_ref() == Some(&plan.name));
            let used = plan.overhead_mib + inside.map(|one| one.memory_mib).sum::<u64>();
            self.expect(
                format!("instance {}: memory", plan.name),
                self.greatest(gpu, MIG_MEMORY, &labels),
                bytes(used),
                0.0,
            );
        }
    }

    fn check_processes(&self) {
        let scenario = &self.recording.scenario;
        for (recorded, workload) in scenario.workloads.iter().zip(&self.truth.workloads) {
            let points = self
                .telemetry
                .points
                .iter()
                .filter(|point| point.resource.is(workload));
            // Once its process has gone, even unknown memory is known to be 0.
            let holding = points
                .clone()
                .filter(|point| point.name == "gpuledger.workload.processes" && point.value == 1.0);
            let exports: BTreeSet<_> = holding.map(|point| point.time).collect();
            if exports.is_empty() {
                self.faults
                    .borrow_mut()
                    .push(format!("{} never held its GPU", workload.name));
            }
            let memory = points
                .filter(|point| point.name == checks::MEMORY && exports.contains(&point.time));
            let is_known = scenario.gpus[recorded.gpus[0]].process_memory;
            self.expect(
                format!("{}: memory", workload.name),
                memory.map(|point| point.value).reduce(f64::max),
                is_known.then_some(recorded.memory_mib as f64 * MIB),
                0.0,
            );
        }
    }

    fn faults(self) -> Vec<String> {
        let name = &self.recording.name;
        checks::assert_promises(&self.telemetry);
        for gpu in 0..self.recording.cards.len() {
            self.check_values(gpu);
            self.check_card(gpu);
        }
        self.check_processes();
        for &(_, metric, labels, expected) in LITERAL.iter().filter(|literal| literal.0 == name) {
            self.expect(
                format!("literally, {metric} {labels:?}"),
                self.greatest(0, metric, labels),
                expected,
                0.0,
            );
        }
        let faults = self.faults.into_inner();
        faults
            .iter()
            .map(|fault| format!("{name}: {fault}"))
            .collect()
    }
}

#[test]
#[ignore = "needs the shared data: runs with `cargo xtask data`"]
fn shared_data_recorded_values_are_exported_and_the_rest_is_absent() {
    let recordings = recordings();
    let faults: Vec<_> = std::thread::scope(|scope| {
        let lanes: [_; LANES] = std::array::from_fn(|lane| {
            let share = recordings.iter().skip(lane).step_by(LANES);
            scope.spawn(|| Vec::from_iter(share.flat_map(|one| Comparison::play(one).faults())))
        });
        lanes
            .into_iter()
            .flat_map(|lane| lane.join().unwrap())
            .collect()
    });
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
