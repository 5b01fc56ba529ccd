//! `gpuledger identify`.

use std::{
    fs,
    path::Path,
    process::{Command, Output},
};

use gpuledger_rig::built;
use gpuledger_sim::Devices;
use gpuledger_tests::simulate;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::inline;

fn identify(arguments: &[&str]) -> Output {
    Command::new(built::agent())
        .arg("identify")
        .args(arguments)
        .output()
        .unwrap()
}

fn of_file(bytes: &[u8]) -> Output {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    identify(&["--cgroup", file.path().to_str().unwrap()])
}

#[track_caller]
fn printed(output: Output) -> Value {
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn a_running_process_is_identified() {
    let simulation = simulate(
        &inline(
            "[[workload]]\nname = 'pod'\ncgroup = 'k8s'\nalready_running = true\nduration = '10ms'",
        ),
        Devices::Fuse,
    );
    let control = simulation.driver_root().join("dev/nvidiactl");
    let has_it_open = |pid: &String| {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))
            .into_iter()
            .flatten()
            .flatten();
        descriptors
            .into_iter()
            .any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == control))
    };
    let pid = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .find(has_it_open);
    let found = printed(identify(&[&pid.unwrap()]));
    let mut expected = json!(simulation.play().workload("pod").attributes);
    expected["kind"] = json!("container");
    assert_eq!(found, expected);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean =
        "4:memory:/slurm/uid_5/job_41/step_0\n1:name=systemd:/system.slice/slurmd.service\n";
    let utf16: Vec<u8> = format!("\u{feff}{clean}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let texts = [
        clean.to_owned(),
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', "  \n\n"),
        clean.trim_end().replace("memory", "Memory"),
    ];
    for bytes in texts.iter().map(String::as_bytes).chain([&utf16[..]]) {
        assert_eq!(
            printed(of_file(bytes)),
            json!({"kind": "slurm_job", "slurm.job.id": "41", "slurm.step": "0"})
        );
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    for (output, words) in [
        (of_file(b""), "is empty"),
        (of_file(b"0::/a\n\nName:\tbash\n"), "line 3"),
        (of_file(b"\xff\x00\xfe"), "line 1"),
        (identify(&["--cgroup", "/dev/zero"]), "larger than"),
        (identify(&["--cgroup", "/dev/null/missing"]), "cannot read"),
        (identify(&["4294967295"]), "no process"),
        (identify(&["python"]), "invalid value"),
        (identify(&[]), "required"),
    ] {
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            matches!(output.status.code(), Some(1 | 2))
                && output.stdout.is_empty()
                && message.contains(words),
            "{message}"
        );
    }
}

#[test]
#[ignore = "needs data from outside the repository: runs with `cargo xtask data`"]
fn shared_data_cgroup_cases_all_pass() {
    let directory = std::env::var("GPULEDGER_DATA").expect("GPULEDGER_DATA names the data");
    let cases = fs::read_to_string(Path::new(&directory).join("cgroup-cases.jsonl")).unwrap();
    assert!(!cases.trim().is_empty());
    for line in cases.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        assert_eq!(
            printed(of_file(case["cgroup"].as_str().unwrap().as_bytes())),
            case["expect"],
            "{}",
            case["name"]
        );
    }
}
