//! What starves a GPU: real cgroups and CPUs, and the host's sysfs.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use gpuledger_rig::vm::{self, Cgroups, Machine};
use gpuledger_sim::{Devices, Simulation};
use gpuledger_tests::{
    Agent, Launch,
    agent::wait_for,
    checks::{self, BUSY, HELD, assert_near},
    simulate,
};

use crate::{BareHost, inline};

const STALL: &str = "gpuledger.workload.stall.time";
const REASON: &str = "gpuledger.reason";
const MIB: f64 = (1 << 20) as f64;

/// The simulation's one process that is already running, and the directory of its cgroup.
fn find_process(simulation: &Simulation, mount: &Path) -> (String, PathBuf) {
    let subtree = simulation
        .host_root()
        .parent()
        .unwrap()
        .file_name()
        .unwrap();
    let mut directories = vec![mount.join(subtree)];
    loop {
        let directory = directories.pop().expect("a process is running");
        if let Some(pid) = fs::read_to_string(directory.join("cgroup.procs"))
            .unwrap()
            .lines()
            .next()
        {
            return (pid.to_owned(), directory);
        }
        directories.extend(
            fs::read_dir(directory)
                .unwrap()
                .map(|entry| entry.unwrap().path())
                .filter(|path| path.is_dir()),
        );
    }
}

fn unified_mount() -> PathBuf {
    let hybrid = Path::new("/sys/fs/cgroup/unified");
    if hybrid.exists() {
        hybrid
    } else {
        Path::new("/sys/fs/cgroup")
    }
    .to_owned()
}

fn latest(agent: &Agent, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    let telemetry = agent.telemetry();
    let mut points = telemetry.points.iter().rev();
    points
        .find(|point| point.name == name && point.attributes.has(labels))
        .map(|point| point.value)
}

/// A loader that wants a whole core, in a cgroup that allows it a quarter.
fn a_starved_job_shows_its_throttling_and_limits(cgroups: Cgroups) {
    let scenario =
        "[[gpu]]\ncount = 2\n[[workload]]\nname = 'job'\ngpus = [0, 1]\nalready_running = true";
    let simulation = simulate(&inline(scenario), Devices::Cuse);
    let root = Path::new("/sys/fs/cgroup");
    let (cpu, limits) = if cgroups == Cgroups::V2 {
        let (_, group) = find_process(&simulation, root);
        let above: Vec<_> = group
            .ancestors()
            .skip(1)
            .take_while(|above| above.starts_with(root))
            .collect();
        above.iter().rev().for_each(|above| {
            fs::write(above.join("cgroup.subtree_control"), "+cpu +memory").unwrap()
        });
        (
            group.clone(),
            [
                (group.join("cpu.max"), "25000 100000"),
                (group.join("memory.max"), "256M"),
            ],
        )
    } else {
        let (pid, memory) = find_process(&simulation, &root.join("memory"));
        let cpu = root
            .join("cpu,cpuacct")
            .join(memory.strip_prefix(root.join("memory")).unwrap());
        fs::create_dir_all(&cpu).unwrap();
        fs::write(cpu.join("cgroup.procs"), pid).unwrap();
        (
            cpu.clone(),
            [
                (cpu.join("cpu.cfs_quota_us"), "25000"),
                (memory.join("memory.limit_in_bytes"), "256M"),
            ],
        )
    };
    limits
        .iter()
        .for_each(|(file, limit)| fs::write(file, limit).unwrap());
    let mut loader = Command::new("sh")
        .args(["-c", "while :; do :; done"])
        .spawn()
        .unwrap();
    fs::write(cpu.join("cgroup.procs"), loader.id().to_string()).unwrap();

    let mut agent = Launch::on(&simulation).interval("5s").to_file().start();
    wait_for("throttling", || {
        latest(&agent, STALL, &[(REASON, "cpu_throttled")]).filter(|&seconds| seconds > 1.0)
    });
    agent.stop();
    loader.kill().unwrap();
    loader.wait().unwrap();
    let gauge = |name| latest(&agent, &format!("gpuledger.workload.{name}"), &[]);
    assert_eq!(gauge("per_gpu.cpu.limit"), Some(0.125));
    assert_near("cores used", gauge("per_gpu.cpu.usage"), 0.125, 0.05);
    assert_eq!(gauge("per_gpu.host_memory.limit"), Some(128.0 * MIB));
    assert!(gauge("per_gpu.host_memory.usage").is_some_and(|bytes| bytes < 128.0 * MIB));
    assert_eq!(
        latest(&agent, STALL, &[(REASON, "io")]).is_some(),
        cgroups == Cgroups::V2
    );
    if cgroups == Cgroups::V1 {
        // On v2 the controller came after the process, so none of its memory is charged.
        assert_eq!(gauge("numa.memory.locality"), Some(1.0));
    }
}

#[test]
fn starvation_on_cgroup_v2() {
    vm::run_this_test(Machine::default(), || {
        a_starved_job_shows_its_throttling_and_limits(Cgroups::V2)
    });
}

#[test]
#[ignore = "slow: runs with --full"]
fn starvation_on_cgroup_v1() {
    let cgroups = Cgroups::V1;
    vm::run_this_test(
        Machine {
            cgroups,
            ..Machine::default()
        },
        || a_starved_job_shows_its_throttling_and_limits(cgroups),
    );
}

#[test]
fn a_process_pinned_away_from_its_gpu_shows_as_not_local() {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status
        .lines()
        .find_map(|line| line.strip_prefix("Cpus_allowed_list:"))
        .unwrap();
    let cpu = allowed.trim().split(['-', ',']).next().unwrap();
    let scenario = format!(
        "[[gpu]]\nlocal_cpulist = '{cpu}'\n[[gpu]]\nnuma_node = 1\nlocal_cpulist = '4000-4007'\n[[gpu]]\nnuma_node = -1
        [[workload]]\nname = 'a'\ngpus = [0, 1, 2]\nalready_running = true\nduration = '3s'"
    );
    let simulation = simulate(&inline(&scenario), Devices::Fuse);
    let (pid, _) = find_process(&simulation, &unified_mount());
    assert!(
        Command::new("taskset")
            .args(["-pc", cpu, &pid])
            .output()
            .unwrap()
            .status
            .success()
    );
    let mut agent = Launch::on(&simulation).to_file().start();
    let truth = simulation.play();
    agent.stop();
    let locality = |gpu: usize| {
        latest(
            &agent,
            "gpuledger.workload.numa.cpu.locality",
            &[("hw.id", &truth.gpus[gpu].uuid)],
        )
    };
    assert_eq!([0, 1, 2].map(locality), [Some(1.0), Some(0.0), None]);
    assert_eq!(
        latest(&agent, "gpuledger.workload.per_gpu.cpu.limit", &[]),
        Some(1.0 / 3.0)
    );
}

#[test]
fn a_process_that_is_moved_goes_on_in_its_new_workload() {
    let scenario = "[[workload]]\nname = 'a'\ncgroup = 'systemd'\nalready_running = true\nduration = '6s'\nbusy = 1.0";
    let simulation = simulate(&inline(scenario), Devices::Fuse);
    let (pid, group) = find_process(&simulation, &unified_mount());
    let adopter = group.with_file_name("adopter.service");
    fs::create_dir(&adopter).unwrap();
    let mut agent = Launch::on(&simulation).to_file().start();
    let truth = thread::scope(|scope| {
        let play = scope.spawn(|| simulation.play());
        wait_for("its first work", || {
            latest(&agent, BUSY, &[]).filter(|&seconds| seconds > 0.0)
        });
        fs::write(adopter.join("cgroup.procs"), pid).unwrap();
        play.join().unwrap()
    });
    agent.stop();
    let telemetry = agent.telemetry();
    checks::assert_promises(&telemetry);
    let before = telemetry.workload(truth.workload("a"));
    let latest = telemetry.latest();
    let (_, after) = latest
        .iter()
        .find(|(resource, _)| resource.get("systemd.unit") == Some("adopter.service"))
        .unwrap();
    assert!(before.sum(HELD, &[]) > Some(1.0) && after.sum(HELD, &[]) > Some(1.0));
    let both = before
        .sum(BUSY, &[])
        .zip(after.sum(BUSY, &[]))
        .map(|(before, after)| before + after);
    assert_near(
        "the work of both",
        both,
        truth.gpus[0].sampled_busy_seconds,
        0.02,
    );
}

#[test]
fn infiniband_and_roce_ports_count_from_the_agents_start() {
    let host = BareHost::new();
    let write = |device: &str, file: &str, text: &str| {
        host.write(
            &format!("sys/class/infiniband/{device}/ports/1/{file}"),
            text,
        )
    };
    for (device, layer, state) in [
        ("mlx5_0", "InfiniBand\n", "4: ACTIVE\n"),
        ("mlx5_1", "Ethernet\n", "1: DOWN\n"),
    ] {
        write(device, "link_layer", layer);
        write(device, "state", state);
        write(device, "counters/port_xmit_data", "1000\n");
        write(device, "counters/port_rcv_data", "N/A (no PMA)\n");
    }
    write("mlx5_0", "counters/symbol_error", "7\n");
    write("mlx5_1", "hw_counters/out_of_sequence", "0\n");
    let mut agent = host.launch().to_file().start();
    wait_for("the first read", || {
        latest(&agent, "gpuledger.rdma.up", &[])
    });
    write("mlx5_0", "counters/port_xmit_data", "1250\n");
    write("mlx5_0", "counters/symbol_error", "9\n");
    write("mlx5_1", "counters/port_xmit_data", "3\n");
    write("mlx5_1", "hw_counters/out_of_sequence", "5\n");
    agent.stop();
    checks::assert_promises(&agent.telemetry());
    let of = |layer, name, more: &[_]| {
        latest(
            &agent,
            name,
            &[&[("gpuledger.rdma.link_layer", layer)], more].concat(),
        )
    };
    for (layer, is_up, bytes, error, errors) in [
        ("infiniband", 1.0, 1000.0, "symbol_error", 2.0),
        ("ethernet", 0.0, 0.0, "out_of_sequence", 5.0),
    ] {
        assert_eq!(of(layer, "gpuledger.rdma.up", &[]), Some(is_up));
        assert_eq!(
            of(
                layer,
                "gpuledger.rdma.io",
                &[("network.io.direction", "transmit")]
            ),
            Some(bytes)
        );
        assert_eq!(
            of(
                layer,
                "gpuledger.rdma.io",
                &[("network.io.direction", "receive")]
            ),
            None
        );
        assert_eq!(
            of(layer, "gpuledger.rdma.errors", &[("error.type", error)]),
            Some(errors)
        );
    }
}
