//! What needs a virtual machine: character devices, cgroup v1, and NVIDIA's own programs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use gpuledger_rig::built;
use gpuledger_rig::vm::{self, Cgroups, Machine, nvidia};
use gpuledger_sim::Devices;

use crate::{nvml, start_on};

#[test]
#[ignore = "slow: runs with --full"]
fn character_devices_serve_workloads_on_cgroup_v1_and_nvidias_programs() {
    let machine = Machine {
        cgroups: Cgroups::V1,
        nvidia_userspace: true,
        ..Machine::default()
    };
    vm::run_this_test(machine, || {
        let simulation = start_on(
            Devices::Cuse,
            "driver = '535.261.03'
            gpu = [{ count = 2 }]
            burst = [{ jobs = 10, cgroup = 'slurm' }]
            [[workload]]
            name = 'a'
            gpus = [0, 1]
            already_running = true
            call = [{ kind = 'uvm', status = 'NV_ERR_TIMEOUT' }]",
        );
        let control = fs::metadata(simulation.driver_root().join("dev/nvidiactl")).unwrap();
        assert_eq!(control.rdev(), libc::makedev(195, 255));
        let pid = nvml::holders(&simulation)[0];
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
        let truth = simulation.play();
        let id = &truth.workload("a").attributes["container.id"];
        assert!(
            cgroups.matches(&format!("/docker/{id}\n")).count() >= 2,
            "{cgroups}"
        );
        assert!(
            truth
                .workloads
                .iter()
                .all(|workload| !workload.gpus.is_empty())
        );

        let sim = built::sim();
        let cuinit = [
            sim.as_os_str(),
            "cuinit".as_ref(),
            nvidia::libcuda().as_os_str(),
        ];
        for program in [&[nvidia::smi().as_os_str()][..], &cuinit] {
            let mut strace = Command::new("strace");
            let run = strace
                .args(["-f", "-y", "-Xraw", "-eioctl"])
                .args(program)
                .output();
            let run = run.unwrap();
            let trace = String::from_utf8_lossy(&run.stderr);
            println!("{trace}{}", String::from_utf8_lossy(&run.stdout));
            // Card info, allocation, control and free
            for number in ["46c8,", "462b,", "462a,", "4629,"] {
                let answered = |line: &str| line.contains(number) && line.ends_with("= 0");
                assert!(
                    trace.lines().any(answered),
                    "{program:?} got no answer to {number}"
                );
            }
        }

        drop(simulation);
        assert!(!fs::exists("/dev/nvidiactl").unwrap());
    });
}
