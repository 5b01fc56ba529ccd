//! A host that lacks something, or a driver that misbehaves: one message, and the rest goes on.

use std::fs;

use gpuledger_sim::{Devices, Simulation};
use gpuledger_tests::{
    Agent, Launch, Telemetry,
    agent::wait_for,
    checks::{self, BUSY, CALLS, DEVICE_BUSY, HELD, assert_near},
    simulate,
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{BareHost, assert_one_complaint, inline};

const ONE_JOB: &str = "[[workload]]\nname = 'job'\ncgroup = 'k8s'\nduration = '4s'\nbusy = 0.5\n";

#[track_caller]
fn assert_source_down(telemetry: &Telemetry, source: &str, reason: &str) {
    let labels = [("gpuledger.source", source), ("gpuledger.reason", reason)];
    assert_eq!(
        telemetry.host().sum("gpuledger.agent.source.up", &labels),
        Some(0.0)
    );
}

fn start_through(wrapper: &[&str], simulation: &Simulation) -> Agent {
    Launch::through(wrapper, simulation.driver_root(), simulation.host_root())
        .to_file()
        .start()
}

fn assert_runs_on_nvml_alone(wrapper: &[&str], reason: &str, words: &[&str]) {
    let simulation = simulate(&inline(ONE_JOB), Devices::Fuse);
    let mut agent = start_through(wrapper, &simulation);
    let truth = simulation.play();
    agent.stop();
    assert_one_complaint(&agent, words);
    let (telemetry, job) = (agent.telemetry(), truth.workload("job"));
    assert_source_down(&telemetry, "probes", reason);
    checks::assert_promises(&telemetry);

    // Its last samples may be read after its exit, and it is still known then.
    checks::assert_amounts(&telemetry, &truth);
    assert_near(
        "held time",
        telemetry.workload(job).sum(HELD, &[]),
        4.0,
        1.5,
    );
    assert_eq!(telemetry.workload(job).sum(CALLS, &[]), None);
    let [span] = telemetry.spans_of(job)[..] else {
        panic!("not one span")
    };
    assert_eq!(
        (
            span.attributes.get("process.exit.code"),
            span.attributes.get(CALLS)
        ),
        (None, None)
    );
}

#[test]
fn without_permission_for_ebpf_it_runs_on_nvml_alone() {
    let wrapper = [
        "setpriv",
        "--bounding-set=-bpf,-perfmon,-sys_admin",
        "--inh-caps=-all",
    ];
    assert_runs_on_nvml_alone(
        &wrapper,
        "no_permission",
        &["NVML alone", "root", "CAP_BPF"],
    );
}

#[test]
fn without_btf_it_runs_on_nvml_alone() {
    let wrapper = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        "mount -t tmpfs none /sys/kernel/btf && exec \"$@\"",
        "sh",
    ];
    assert_runs_on_nvml_alone(&wrapper, "no_btf", &["NVML alone", "CONFIG_DEBUG_INFO_BTF"]);
}

#[test]
fn outside_the_hosts_pid_namespace_it_says_so_and_blames_nobody() {
    let simulation = simulate(&inline(ONE_JOB), Devices::Fuse);
    let launch = Launch::through(
        &["unshare", "--pid", "--fork", "--mount-proc"],
        simulation.driver_root(),
        simulation.host_root(),
    );
    let mut agent = launch.to_file().start();
    simulation.play();
    agent.stop();
    assert_one_complaint(&agent, &["pid namespace", "hostPID"]);
    let telemetry = agent.telemetry();
    assert_source_down(&telemetry, "probes", "pid_namespace");
    let unknown = telemetry.host().sum(
        "gpuledger.device.unattributed.busy.time",
        &[("gpuledger.reason", "unknown_process")],
    );
    assert_near("work of unknown processes", unknown, 2.0, 0.1);
}

#[test]
fn without_a_driver_it_says_so_once_and_takes_one_that_comes_later() {
    let host = BareHost::new();
    let mut agent = host.launch().to_file().start();
    wait_for("two exports", || {
        agent
            .telemetry()
            .points
            .iter()
            .any(|point| point.line > 0)
            .then_some(())
    });
    assert_source_down(&agent.telemetry(), "nvml", "no_library");
    assert_source_down(&agent.telemetry(), "probes", "no_device_files");

    let simulation = simulate(&inline(ONE_JOB), Devices::Fuse);
    for directory in ["dev", "proc", "usr"] {
        std::os::unix::fs::symlink(
            simulation.driver_root().join(directory),
            host.0.path().join(directory),
        )
        .unwrap();
    }
    wait_for("the driver to be found", || {
        agent.log().contains("is working").then_some(())
    });
    let truth = simulation.play();
    agent.stop();
    assert!(
        agent.complaints()[0].contains("no NVIDIA driver")
            && agent.complaints()[0].contains("--driver-root")
    );
    checks::assert_exact(&agent.telemetry(), &truth);
}

#[test]
fn without_a_working_library_the_probes_still_tell_who_holds_which_gpu() {
    let simulation = simulate(
        &inline("[[gpu]]\ncount = 2\n[[workload]]\nname = 'job'\ngpus = [1]\nduration = '2s'"),
        Devices::Fuse,
    );
    let library = simulation
        .driver_root()
        .join("usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1");
    fs::remove_file(&library)
        .and_then(|()| fs::write(&library, "not a library"))
        .unwrap();
    let mut agent = start_through(&[], &simulation);
    let truth = simulation.play();
    agent.stop();
    assert_one_complaint(
        &agent,
        &["NVML is unavailable", "libnvidia-ml.so.1", "nvidia-smi"],
    );
    let telemetry = agent.telemetry();
    assert_source_down(&telemetry, "nvml", "failed");
    checks::assert_exact(&telemetry, &truth);
    assert_eq!(
        telemetry.workload(truth.workload("job")).sum(BUSY, &[]),
        None
    );
}

fn assert_other_cards_survive(effect: &str, words: &[&str]) {
    let fault = format!(
        "[[nvml.fault]]\ncall = 'nvmlDeviceGetPowerUsage'\neffect = '{effect}'\ngpu = 1\nfrom = '0s'"
    );
    let simulation = simulate(
        &inline(&format!(
            "[[gpu]]\ncount = 3\n{}{fault}",
            ONE_JOB.replace("4s", "7s")
        )),
        Devices::Fuse,
    );
    let mut agent = start_through(&[], &simulation);
    let truth = simulation.play();
    wait_for("dead children to be reaped", || {
        (agent.children().len() == 1).then_some(())
    });
    agent.stop();
    assert_one_complaint(&agent, &[&[truth.gpus[1].uuid.as_str()], words].concat());

    let (telemetry, job) = (agent.telemetry(), truth.workload("job"));
    checks::assert_promises(&telemetry);
    let busy = job.gpus.values().next().unwrap().sampled_busy_seconds;
    assert_near(
        "busy time",
        telemetry.workload(job).sum(BUSY, &[]),
        busy,
        0.02 * busy,
    );
    let host = telemetry.host();
    assert!(host.sum("gpuledger.agent.nvml.restarts", &[]) >= Some(1.0));
    let silent = [
        ("hw.id", truth.gpus[1].uuid.as_str()),
        ("gpuledger.metric", DEVICE_BUSY),
        ("gpuledger.reason", "no_answer"),
    ];
    assert_eq!(host.sum("gpuledger.device.unavailable", &silent), Some(1.0));
}

#[test]
fn a_card_that_hangs_nvml_does_not_stop_the_others() {
    assert_other_cards_survive("hang", &["no answer"]);
}

#[test]
fn a_card_that_crashes_nvml_does_not_stop_the_others() {
    assert_other_cards_survive("crash", &["crashed"]);
}

#[test]
fn retrying_a_card_that_hangs_in_every_call_costs_the_others_no_sample() {
    let hang = |call| {
        format!(
            "[[nvml.fault]]\ncall = 'nvmlDeviceGet{call}'\neffect = 'hang'\ngpu = 1\nfrom = '0s'\n"
        )
    };
    let scenario = format!(
        "[[gpu]]\ncount = 2\n{}{}",
        ONE_JOB.replace("4s", "26s"),
        ["UtilizationRates", "UUID"].map(hang).concat()
    );
    let simulation = simulate(&inline(&scenario), Devices::Fuse);
    let mut agent = start_through(&[], &simulation);
    let truth = simulation.play();
    wait_for("the job's span", || agent.telemetry().spans.pop());
    agent.stop();
    let (telemetry, job) = (agent.telemetry(), truth.workload("job"));
    assert!(telemetry.host().sum("gpuledger.agent.nvml.restarts", &[]) >= Some(2.0));
    assert_near(
        "busy time",
        telemetry.workload(job).sum(BUSY, &[]),
        13.0,
        0.26,
    );
}

#[test]
fn a_card_that_nvml_cannot_name_is_exported_as_unknown_and_keeps_its_holder() {
    let fault = "[[nvml.fault]]\ncall = 'nvmlDeviceGetUUID'\neffect = 'not_supported'\ngpu = 1";
    let simulation = simulate(
        &inline(&format!(
            "[[gpu]]\ncount = 2\n[[workload]]\nname = 'job'\ngpus = [1]\n{fault}"
        )),
        Devices::Fuse,
    );
    let mut agent = start_through(&[], &simulation);
    let truth = simulation.play();
    agent.stop();
    assert_one_complaint(&agent, &["cannot be read", "nvidia-smi"]);
    let telemetry = agent.telemetry();
    checks::assert_exact(&telemetry, &truth);
    let unknown = [
        ("hw.id", truth.gpus[1].uuid.as_str()),
        ("gpuledger.metric", DEVICE_BUSY),
    ];
    assert_eq!(
        telemetry
            .host()
            .sum("gpuledger.device.unavailable", &unknown),
        Some(1.0)
    );
    assert_eq!(
        telemetry.host().sum("gpuledger.agent.nvml.unreadable", &[]),
        Some(1.0)
    );
}

#[test]
fn a_child_that_is_killed_between_polls_is_replaced_and_no_card_is_blamed() {
    let simulation = simulate(&inline(ONE_JOB), Devices::Fuse);
    let mut agent = start_through(&[], &simulation);
    kill(
        Pid::from_raw(agent.children()[0].cast_signed()),
        Signal::SIGKILL,
    )
    .unwrap();
    let truth = simulation.play();
    agent.stop();
    assert_eq!(agent.complaints(), [""; 0]);
    checks::assert_amounts(&agent.telemetry(), &truth);
    assert_eq!(
        agent
            .telemetry()
            .host()
            .sum("gpuledger.agent.nvml.restarts", &[]),
        Some(1.0)
    );
}

#[test]
fn a_stop_reports_work_in_progress_and_leaves_no_child() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let simulation = simulate(
            &inline(&format!("{ONE_JOB}already_running = true")),
            Devices::Fuse,
        );
        let mut agent = Launch::on(&simulation).to_file().interval("1h").start();
        let [child] = agent.children()[..] else {
            panic!("not one child")
        };
        agent.signal(signal);
        assert_eq!(agent.wait().code(), Some(0));
        assert_eq!(agent.complaints(), [""; 0]);
        let is_dead = || {
            fs::read_to_string(format!("/proc/{child}/status"))
                .map_or(true, |status| status.contains("zombie"))
        };
        wait_for("the child to end", || is_dead().then_some(()));

        let telemetry = agent.telemetry();
        checks::assert_promises(&telemetry);
        assert_eq!(
            telemetry
                .latest()
                .values()
                .filter_map(|metrics| metrics.sum("gpuledger.workload.processes", &[]))
                .sum::<f64>(),
            1.0
        );
        assert!(
            matches!(&telemetry.spans[..], [span] if span.attributes.get("process.exit.code").is_none())
        );
        assert!(
            matches!(&telemetry.events[..], [record] if record.attributes.has(&[("gpuledger.usage.ended", "false")]))
        );
    }
}

#[test]
fn a_stop_does_not_wait_for_nvml_that_hangs_as_it_starts() {
    let simulation = simulate(
        &inline("[[nvml.fault]]\ncall = 'nvmlInit_v2'\neffect = 'hang'"),
        Devices::Fuse,
    );
    let mut agent = start_through(&[], &simulation);
    agent.stop();
    assert_source_down(&agent.telemetry(), "nvml", "starting");
}

#[test]
fn what_a_frozen_agent_had_no_room_for_is_counted() {
    let flood = "[[gpu]]\ncount = 4\n[[burst]]\njobs = 2000\n";
    let simulation = simulate(&inline(flood), Devices::Fuse);
    let mut agent = Launch::on(&simulation).to_file().interval("1h").start();
    agent.signal(Signal::SIGSTOP);
    let truth = simulation.play();
    agent.signal(Signal::SIGCONT);
    agent.stop();
    let telemetry = agent.telemetry();
    let dropped = |item| {
        telemetry
            .host()
            .sum("gpuledger.agent.dropped", &[("gpuledger.item", item)])
            .unwrap()
    };
    assert!(dropped("probe_event") > 0.0, "the ring buffer never filled");
    let counted: f64 = telemetry
        .latest()
        .values()
        .filter_map(|metrics| metrics.sum(CALLS, &[]))
        .sum();
    let made: u64 = truth
        .workloads
        .iter()
        .map(|workload| workload.total_calls())
        .sum();
    assert_eq!(counted + dropped("driver_call"), made as f64);
    assert_eq!(dropped("observation"), 0.0);
}

#[test]
fn an_agent_that_was_frozen_catches_up_and_loses_nothing() {
    let simulation = simulate(
        &inline(&format!("{ONE_JOB}[[burst]]\njobs = 100\nstart = '100ms'")),
        Devices::Fuse,
    );
    let mut agent = start_through(&[], &simulation);
    agent.signal(Signal::SIGSTOP);
    let truth = simulation.play();
    agent.signal(Signal::SIGCONT);
    wait_for("the jobs' spans", || {
        (agent.telemetry().spans.len() == 101).then_some(())
    });
    agent.stop();
    let telemetry = agent.telemetry();
    checks::assert_promises(&telemetry);
    checks::assert_exact(&telemetry, &truth);
    checks::assert_amounts(&telemetry, &truth);
}
