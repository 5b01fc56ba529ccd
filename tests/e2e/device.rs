//! A card's clocks, throttling, memory faults, links and GPM.

use std::collections::BTreeSet;

use gpuledger_sim::Devices;
use gpuledger_tests::checks::assert_near;

use crate::{inline, play};

const REASON: &str = "gpuledger.reason";
const DIRECTION: &str = "network.io.direction";

#[test]
fn gauges_are_the_drivers_and_counters_count_from_the_agents_start() {
    let scenario = "
        [[gpu]]
        values = { ecc_corrected = 50, ecc_corrected_aggregate = 70, encoder_percent = 12, pcie_tx_kb_per_second = 1024 }
        [[gpu.change]]
        at = '1s'
        add = { ecc_corrected = 3, ecc_uncorrected = 1, pcie_replays = 4, remapped_uncorrectable = 1 }
        set = { remap_pending = 1, pcie_width = 8 }
        xid = 63
        [[gpu.change]]
        at = '1s'
        link = 17
        add = { nvlink_tx_kib = 1000, nvlink_rx_kib = 2, nvlink_crc_errors = 6 }
        set = { nvlink_state = 0 }
        [[workload]]
        name = 'a'
        duration = '2s'
        busy = 1.0";
    let (telemetry, _) = play(&inline(scenario), Devices::Fuse);
    let host = telemetry.host();
    let link = ("gpuledger.nvlink", "17");
    let expected: &[(&str, &[_], f64)] = &[
        ("clock.frequency", &[("gpuledger.clock", "sm")], 1965e6),
        ("clock.frequency", &[("gpuledger.clock", "memory")], 2619e6),
        ("power.limit", &[], 700.0),
        ("memory.reserved", &[], f64::from(480 << 20)),
        ("hw.temperature", &[("hw.sensor_location", "memory")], 45.0),
        ("hw.gpu.utilization", &[("hw.gpu.task", "encoder")], 0.12),
        ("hw.errors", &[("error.type", "corrected")], 3.0),
        ("hw.errors", &[("error.type", "uncorrected")], 1.0),
        ("ecc.lifetime_errors", &[("error.type", "corrected")], 70.0),
        ("remap.rows", &[("error.type", "uncorrected")], 1.0),
        ("remap.pending", &[], 1.0),
        ("remap.failed", &[], 0.0),
        ("xid.errors", &[("gpuledger.xid", "63")], 1.0),
        ("pcie.width", &[], 8.0),
        ("pcie.max_width", &[], 16.0),
        ("pcie.generation", &[], 5.0),
        ("pcie.replays", &[], 4.0),
        ("nvlink.up", &[], 17.0),
        ("nvlink.up", &[link], 0.0),
        ("nvlink.io", &[(DIRECTION, "transmit")], 1_024_000.0),
        ("nvlink.io", &[link, (DIRECTION, "receive")], 2048.0),
        ("nvlink.errors", &[link, ("error.type", "crc")], 6.0),
    ];
    for &(name, labels, value) in expected {
        let prefix = if name.starts_with("hw.") {
            ""
        } else {
            "gpuledger.device."
        };
        assert_eq!(
            host.sum(&format!("{prefix}{name}"), labels),
            Some(value),
            "{name} {labels:?}"
        );
    }
    assert!(host.sum("hw.gpu.io", &[(DIRECTION, "transmit")]) > Some(0.0));
}

#[test]
fn throttling_reaches_the_job_under_one_name_on_old_and_new_drivers() {
    let scenario = "
        [[gpu]]
        values = { power_smoothing = 1 }
        [[gpu.change]]
        at = '2s'
        add = { sw_thermal_ns = 1500000000, power_smoothing = 700 }
        set = { clock_reasons = 0x21 }
        [[workload]]
        name = 'job'
        already_running = true
        duration = '3s'
        busy = 1.0";
    let drivers = [
        ("470.256.02", ""),
        ("570.148.08", "'nvmlDeviceGetCurrentClocksEventReasons'"),
        ("575.57.08", ""),
        ("610.57.04", "'nvmlDeviceGetCurrentClocksThrottleReasons'"),
    ];
    let series = drivers.map(|(driver, missing)| {
        let scenario = format!("driver = '{driver}'\n{scenario}\n[nvml]\nmissing = [{missing}]");
        let (telemetry, truth) = play(&inline(&scenario), Devices::Fuse);
        let (host, thermal) = (telemetry.host(), [(REASON, "sw_thermal")]);
        assert_eq!(
            host.sum("gpuledger.device.throttle.time", &thermal),
            Some(1.5),
            "{driver}"
        );
        assert_eq!(
            host.sum("gpuledger.device.throttle.time", &[]),
            Some(1.5),
            "{driver}"
        );
        // The other bit says that the card is idle.
        assert_eq!(host.sum("gpuledger.device.throttled", &thermal), Some(1.0));
        assert_eq!(host.sum("gpuledger.device.throttled", &[]), Some(1.0));
        let job = telemetry.workload(truth.workload("job"));
        assert_near(
            "the job's",
            job.sum("gpuledger.workload.throttle.time", &thermal),
            1.4,
            0.2,
        );
        let flags = host.points("gpuledger.device.throttled", &[]);
        flags
            .iter()
            .map(|point| point.attributes.clone())
            .collect::<BTreeSet<_>>()
    });
    assert!(series.iter().all(|one| *one == series[0]));
}

#[test]
fn gpm_goes_to_a_workload_that_has_the_card_to_itself() {
    let workload = |name, gpu| {
        format!("[[workload]]\nname = '{name}'\ngpus = [{gpu}]\nduration = '3s'\nbusy = 0.5\n")
    };
    let workloads = [workload("alone", 0), workload("a", 1), workload("b", 1)].concat();
    let (telemetry, truth) = play(
        &inline(&format!("[[gpu]]\ncount = 2\n{workloads}")),
        Devices::Fuse,
    );
    let mut levels = Vec::new();
    for name in [
        "sm.activity",
        "sm.occupancy",
        "tensor.activity",
        "dram.activity",
    ] {
        let of = |workload| {
            telemetry.history(
                truth.workload(workload),
                &format!("gpuledger.workload.{name}"),
            )
        };
        let device = format!("gpuledger.device.{name}");
        let on_card = telemetry.points.iter().filter(|point| {
            point.name == device && point.attributes.has(&[("hw.id", &truth.gpus[0].uuid)])
        });
        let level = on_card.map(|point| point.value).fold(0.0, f64::max);
        assert_near(name, of("alone").pop(), level, 0.01);
        assert_eq!(of("a"), [0.0; 0]);
        levels.push(level);
    }
    // The simulated card's, when it is fully busy.
    for (level, full) in levels.into_iter().zip([0.8, 0.5, 0.3, 0.4]) {
        assert_near("the level", Some(level), 0.5 * full, 0.01);
    }
}

#[test]
fn slow_values_are_read_at_their_own_pace_and_a_narrowed_link_is_one_event() {
    let scenario = "
        [[gpu]]\ncount = 2\n[[gpu.change]]\nat = '1s'\nset = { pcie_width = 8 }
        [[workload]]\nname = 'a'\nduration = '12s'\nbusy = 1.0
        [[workload]]\nname = 'idle'\ngpus = [1]\nduration = '12s'";
    let (telemetry, truth) = play(&inline(scenario), Devices::Fuse);
    let events = telemetry
        .events
        .iter()
        .filter(|event| event.name == "gpuledger.device.link_degraded");
    let [event] = events.collect::<Vec<_>>()[..] else {
        panic!("not one event")
    };
    assert!(
        event.resource.is(truth.workload("a"))
            && event
                .attributes
                .has(&[("gpuledger.device.pcie.width", "8")])
    );
    // At the start and after 10 s; the read at the stop comes after these counts.
    assert_eq!(truth.nvml_calls["nvmlDeviceGetEnforcedPowerLimit"], 4);
    assert!(truth.nvml_calls["nvmlDeviceGetSamples"] >= 24);
}
