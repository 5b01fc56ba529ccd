//! Busy time, energy and memory, on drivers of every temper.

use gpuledger_sim::Devices;
use gpuledger_tests::{
    Launch,
    agent::wait_for,
    checks::{self, BUSY, DEVICE_BUSY, ENERGY, HELD, MEMORY, assert_near},
    scenario, simulate,
};

use crate::{inline, play};

const SHARED_CARD: &str = "
    [[workload]]
    name = 'a'
    duration = '4s'
    busy = 0.5
    memory_mib = 1024
    [[workload]]
    name = 'b'
    duration = '4s'
    busy = 0.2
    memory_mib = 2048
";

#[test]
fn a_workload_alone_gets_what_the_samples_give_at_any_sample_period() {
    let card = |(gpu, (period, busy))| {
        format!(
            "[[gpu]]\nsample_period = '{period}'\n[[workload]]\nname = 'w{gpu}'\ngpus = [{gpu}]\nstart = '2500ms'\nduration = '4s'\nbusy = {busy}\n"
        )
    };
    let cards = [
        ("167ms", 0.03),
        ("167ms", 1.0),
        ("500ms", 0.45),
        ("1s", 0.8),
    ];
    let (telemetry, truth) = play(
        &inline(&cards.into_iter().enumerate().map(card).collect::<String>()),
        Devices::Fuse,
    );
    checks::assert_amounts(&telemetry, &truth);
    for workload in &truth.workloads {
        let (uuid, used) = workload.gpus.first_key_value().unwrap();
        let idle_watts = truth
            .gpus
            .iter()
            .find(|gpu| gpu.uuid == *uuid)
            .unwrap()
            .idle_watts;
        let joules = used.active_joules + idle_watts * used.held_seconds;
        assert_near(
            "its energy",
            telemetry.workload(workload).sum(ENERGY, &[]),
            joules,
            0.05 * joules,
        );
    }
}

#[test]
fn each_gpu_has_its_own_numbers_and_gauges() {
    let (telemetry, truth) = play(
        &inline(
            "[[gpu]]\ncount = 8\n[[workload]]\nname = 'a'\ngpus = [5]\nduration = '3s'\nbusy = 1.0",
        ),
        Devices::Fuse,
    );
    assert!(
        truth
            .gpus
            .iter()
            .any(|gpu| gpu.index != gpu.minor && gpu.minor != gpu.instance)
    );
    let host = telemetry.host();
    for (position, gpu) in truth.gpus.iter().enumerate() {
        let id = ("hw.id", gpu.uuid.as_str());
        let numbers = [
            id,
            ("gpuledger.device.index", &gpu.index.to_string()),
            ("gpuledger.device.minor", &gpu.minor.to_string()),
        ];
        assert_eq!(host.sum("gpuledger.device.info", &numbers), Some(1.0));
        let most = |name| {
            let points = telemetry
                .points
                .iter()
                .filter(|point| point.name == name && point.attributes.has(&[id]));
            points.map(|point| point.value).reduce(f64::max).unwrap()
        };
        let is_used = position == 5;
        assert_eq!(most("hw.power"), if is_used { 700.0 } else { 69.0 });
        assert_eq!(most("hw.gpu.utilization"), if is_used { 1.0 } else { 0.0 });
        assert_eq!(most("hw.gpu.memory.usage") >= f64::from(512 << 20), is_used);
        assert_eq!(most("hw.gpu.memory.limit"), 81_559.0 * 1024.0 * 1024.0);
        assert!((20.0..100.0).contains(&most("hw.temperature")));
    }
    assert!(host.points("gpuledger.device.unavailable", &[]).is_empty());
}

#[test]
fn an_idle_holder_pays_half_the_floor_whatever_the_interval() {
    let scenario = "[[workload]]\nname = 'worker'\nstart = '1500ms'\nduration = '4s'\nbusy = 1.0\n[[workload]]\nname = 'idle'\nstart = '1500ms'\nduration = '4s'";
    let simulation = simulate(&inline(scenario), Devices::Fuse);
    let mut agent = Launch::on(&simulation).interval("100ms").to_file().start();
    let truth = simulation.play();
    agent.stop();
    checks::assert_promises(&agent.telemetry());
    assert_near(
        "its energy",
        agent
            .telemetry()
            .workload(truth.workload("idle"))
            .sum(ENERGY, &[]),
        4.0 * 69.0 / 2.0,
        15.0,
    );
}

#[test]
fn garbage_rows_are_counted_and_change_nothing() {
    let garbage = "[[nvml.fault]]\ncall = 'nvmlDeviceGetProcessUtilization'\neffect = 'garbage'";
    let (telemetry, truth) = play(&inline(&format!("{SHARED_CARD}{garbage}")), Devices::Fuse);
    checks::assert_amounts(&telemetry, &truth);
    assert!(
        telemetry.host().sum(
            "gpuledger.agent.dropped",
            &[("gpuledger.item", "nvml_sample")]
        ) > Some(90.0)
    );
}

#[test]
fn other_calls_stand_in_for_missing_symbols() {
    let missing = "[nvml]\nmissing = ['nvmlDeviceGetProcessUtilization', 'nvmlDeviceGetMemoryInfo_v2', 'nvmlDeviceGetComputeRunningProcesses_v3', 'nvmlDeviceGetTotalEnergyConsumption', 'nvmlShutdown']";
    let (telemetry, truth) = play(&inline(&format!("{SHARED_CARD}{missing}")), Devices::Fuse);
    for workload in &truth.workloads {
        let (metrics, used) = (
            telemetry.workload(workload),
            workload.gpus.values().next().unwrap(),
        );
        assert_near(
            "busy time",
            metrics.sum(BUSY, &[("gpuledger.attribution", "sampled")]),
            used.sampled_busy_seconds,
            0.1,
        );
        assert!(
            telemetry
                .history(workload, MEMORY)
                .contains(&(used.memory_bytes as f64))
        );
        assert_eq!(
            metrics.sum(ENERGY, &[("gpuledger.attribution", "estimated")]),
            metrics.sum(ENERGY, &[])
        );
    }
    let gpu = &truth.gpus[0];
    assert_near(
        "energy from power",
        telemetry.host().sum("hw.energy", &[]),
        gpu.energy_joules,
        0.3 * gpu.energy_joules,
    );
    // Only the newer call tells reserved memory apart.
    let absent = telemetry.host().points("gpuledger.device.unavailable", &[]);
    let absent = absent
        .iter()
        .filter_map(|point| point.attributes.get("gpuledger.metric"));
    assert_eq!(Vec::from_iter(absent), ["gpuledger.device.memory.reserved"]);
}

#[test]
fn what_the_driver_cannot_tell_is_absent_with_its_reason() {
    let calls = [
        "Samples",
        "UtilizationRates",
        "ProcessUtilization",
        "ProcessesUtilizationInfo",
        "Temperature",
        "EncoderUtilization",
        "DecoderUtilization",
        "FieldValues",
    ];
    let faults = calls.map(|call| {
        format!("[[nvml.fault]]\ncall = 'nvmlDeviceGet{call}'\neffect = 'not_supported'\n")
    });
    let (telemetry, truth) = play(
        &inline(&format!("{SHARED_CARD}{}", faults.concat())),
        Devices::Fuse,
    );
    let host = telemetry.host();
    for name in [BUSY, DEVICE_BUSY, "hw.gpu.utilization", "hw.temperature"] {
        assert!(
            telemetry.points.iter().all(|point| point.name != name),
            "{name} is exported"
        );
        let labels = [
            ("gpuledger.metric", name),
            ("gpuledger.reason", "not_supported"),
        ];
        assert_eq!(host.sum("gpuledger.device.unavailable", &labels), Some(1.0));
    }
    assert!(
        telemetry
            .spans
            .iter()
            .all(|span| span.attributes.get(BUSY).is_none())
    );
    assert!(
        telemetry
            .events
            .iter()
            .all(|event| event.attributes.get(BUSY).is_none())
    );
    assert_near(
        "held time",
        telemetry.workload(truth.workload("a")).sum(HELD, &[]),
        4.0,
        0.25,
    );
}

#[test]
#[ignore = "slow: runs with --full"]
fn a_long_job_shows_while_it_runs_and_a_short_one_moves_to_ended() {
    let mut long = scenario("mixed");
    long.workloads[0].duration = std::time::Duration::from_secs(66);
    let simulation = simulate(&long, Devices::Fuse);
    let mut agent = Launch::on(&simulation).to_file().start();
    let truth = simulation.play();
    let alone = truth.workload("alone");
    wait_for("its last segment", || {
        (agent.telemetry().spans_of(alone).len() == 2).then_some(())
    });
    agent.stop();
    let telemetry = agent.telemetry();
    checks::assert_promises(&telemetry);
    checks::assert_exact(&telemetry, &truth);

    let [first, last] = telemetry.spans_of(alone)[..] else {
        panic!("not two segments")
    };
    assert_eq!(
        (last.start, &last.links[..]),
        (first.end, std::slice::from_ref(&first.ids))
    );
    assert!(
        telemetry
            .points
            .iter()
            .any(|point| point.exemplars.contains(&first.ids) && point.time < last.end)
    );
    let ended = ["job", "renderer"]
        .iter()
        .map(|name| {
            telemetry
                .workload(truth.workload(name))
                .sum(BUSY, &[])
                .unwrap()
        })
        .sum();
    assert_near(
        "ended busy time",
        telemetry
            .host()
            .sum("gpuledger.device.ended.busy.time", &[]),
        ended,
        1e-6,
    );
}
