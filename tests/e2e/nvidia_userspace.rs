//! An outside check on the decoder: NVIDIA's own programs, seen by the agent and by `strace`.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use gpuledger_rig::{
    built,
    vm::{self, Machine, nvidia},
};
use gpuledger_sim::Devices;
use gpuledger_tests::{Launch, checks::CALLS, simulate};

use crate::inline;

/// From `nv_escape.h`, `nv-ioctl-numbers.h`, `nv-ioctl-numa.h` and UVM's headers.
fn name(file: &str, command: u64) -> &'static str {
    match (file, command, command & 0xffff) {
        ("nvidia-uvm", 0x3000_0001, _) => "UVM_INITIALIZE",
        ("nvidia-uvm", 0x3000_0002, _) => "UVM_DEINITIALIZE",
        ("nvidia-uvm", 23, _) => "UVM_CREATE_RANGE_GROUP",
        ("nvidia-uvm", 37, _) => "UVM_REGISTER_GPU",
        ("nvidia-uvm", 39, _) => "UVM_PAGEABLE_MEM_ACCESS",
        ("nvidia-uvm", 75, _) => "UVM_MM_INITIALIZE",
        (_, _, 0x4629) => "NV_ESC_RM_FREE",
        (_, _, 0x462a) => "NV_ESC_RM_CONTROL",
        (_, _, 0x462b) => "NV_ESC_RM_ALLOC",
        (_, _, 0x46c8) => "NV_ESC_CARD_INFO",
        (_, _, 0x46c9) => "NV_ESC_REGISTER_FD",
        (_, _, 0x46d2) => "NV_ESC_CHECK_VERSION_STR",
        (_, _, 0x46d4) => "NV_ESC_ATTACH_GPUS_TO_FD",
        (_, _, 0x46d6) => "NV_ESC_SYS_PARAMS",
        (_, _, 0x46d7) => "NV_ESC_NUMA_INFO",
        _ => panic!("this test has no name for {command:#x} on {file}"),
    }
}

/// The libraries go on only if the module's version is theirs, and Debian updates them.
fn version() -> String {
    let library = fs::read(nvidia::libnvidia_ml()).unwrap();
    let is_version = |text: &&[u8]| {
        text.starts_with(b"535.") && text.iter().all(|byte| b"0123456789.".contains(byte))
    };
    String::from_utf8(
        library
            .split(|&byte| byte == 0)
            .find(is_version)
            .unwrap()
            .to_vec(),
    )
    .unwrap()
}

/// Runs a program in a unit of its own, and counts its ioctls on NVIDIA's files by name.
fn traced(unit: &str, program: &[&Path]) -> BTreeMap<String, f64> {
    let cgroup = Path::new("/sys/fs/cgroup").join(unit);
    fs::create_dir(&cgroup).unwrap();
    let log = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new("sh")
        .args([
            "-c",
            r#"echo $$ > "$0/cgroup.procs" && exec strace -f -y -X raw -e trace=ioctl -o "$@""#,
        ])
        .args([&cgroup, log.path()])
        .args(program)
        .output()
        .unwrap();
    println!(
        "{unit}: {}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );

    // A line reads: 93 ioctl(3</dev/nvidiactl>, 0xc04846d2, 0x7ffd0000) = 0
    let call = |line: &str| {
        let (file, rest) = line
            .split_once("ioctl(")?
            .1
            .split_once("</dev/")?
            .1
            .split_once(">, 0x")?;
        let command = u64::from_str_radix(rest.split([',', ' ', ')']).next()?, 16).ok()?;
        file.starts_with("nvidia").then(|| name(file, command))
    };
    let mut counts = BTreeMap::new();
    for operation in fs::read_to_string(log).unwrap().lines().filter_map(call) {
        *counts.entry(operation.to_owned()).or_default() += 1.0;
    }
    counts
}

#[test]
fn nvidia_smi_and_cuinit_are_counted_as_strace_counts_them() {
    vm::run_this_test(
        Machine {
            nvidia_userspace: true,
            ..Machine::default()
        },
        || {
            let version = version();
            let simulation = simulate(
                &inline(&format!("driver = '{version}'\n[[gpu]]\ncount = 2")),
                Devices::Cuse,
            );
            let mut agent = Launch::on(&simulation).to_file().start();
            let traces = [
                ("smi.scope", traced("smi.scope", &[nvidia::smi()])),
                (
                    "cuinit.scope",
                    traced(
                        "cuinit.scope",
                        &[&built::sim(), Path::new("cuinit"), nvidia::libcuda()],
                    ),
                ),
            ];
            agent.stop();

            let telemetry = agent.telemetry();
            let latest = telemetry.latest();
            for (unit, expected) in traces {
                println!("{unit}: {expected:?}");
                for opening in ["CARD_INFO", "RM_ALLOC", "RM_CONTROL", "RM_FREE"] {
                    assert!(
                        expected.contains_key(&format!("NV_ESC_{opening}")),
                        "{unit} never came to {opening}"
                    );
                }
                let (_, metrics) = latest
                    .iter()
                    .find(|(resource, _)| resource.has(&[("systemd.unit", unit)]))
                    .unwrap();
                let mut counted = BTreeMap::new();
                for point in metrics.points(CALLS, &[]) {
                    *counted
                        .entry(point.attributes.0["gpuledger.driver.operation"].clone())
                        .or_default() += point.value;
                }
                assert_eq!(counted, expected, "{unit}");
            }
            assert!(telemetry.spans.is_empty(), "neither has a context");
        },
    );
}
