//! The virtual machines are what tests ask for, and report what happened in them.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use gpuledger_rig::built;
use gpuledger_rig::vm::{self, Cgroups, Kernel, Machine, Software, nvidia};

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap()
}

fn assert_is(machine: Machine) {
    let release = read("/proc/sys/kernel/osrelease");
    assert!(
        release.starts_with(&format!("{}.", machine.kernel.series())),
        "{release}"
    );

    let (mounts, own) = (read("/proc/mounts"), read("/proc/self/cgroup"));
    assert!(!mounts.contains("tracefs"), "{mounts}");
    match machine.cgroups {
        Cgroups::V1 => {
            assert!(!mounts.contains("cgroup2"), "{mounts}");
            assert_eq!(
                own.contains(":memory:/\n"),
                machine.kernel != Kernel::V6_12,
                "{own}"
            );
            for hierarchy in ["freezer", "name=systemd", "cpu,cpuacct", "pids"] {
                assert!(own.contains(&format!(":{hierarchy}:/\n")), "{own}");
            }
        }
        Cgroups::V2 => {
            assert_eq!(own, "0::/\n");
            assert!(read("/sys/fs/cgroup/cgroup.controllers").contains("memory"));
        }
    }

    for path in ["/dev/fuse", "/dev/cuse", "/sys/kernel/btf/vmlinux"] {
        assert!(Path::new(path).exists(), "{path}");
    }
    let listener = std::net::TcpListener::bind("localhost:0").unwrap();
    std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();

    assert!(built::sim().is_file() && built::sim_nvml().is_file());
    let traced = Command::new("strace")
        .arg(built::agent())
        .arg("--help")
        .output()
        .unwrap();
    assert!(traced.status.success(), "{traced:?}");
    assert_eq!(nvidia::smi().exists(), machine.nvidia_userspace);
}

#[test]
#[ignore = "slow: runs with --full"]
fn each_kernel_boots_with_the_cgroups_asked_for() {
    for kernel in Kernel::ALL {
        for cgroups in [Cgroups::V1, Cgroups::V2] {
            let machine = Machine {
                kernel,
                cgroups,
                ..Machine::default()
            };
            vm::run_this_test(machine, || assert_is(machine));
        }
    }
}

#[test]
#[ignore = "slow: runs with --full"]
fn nvidia_smi_loads_its_library_and_finds_no_driver() {
    let machine = Machine {
        nvidia_userspace: true,
        ..Machine::default()
    };
    vm::run_this_test(machine, || {
        assert_is(machine);
        assert!(nvidia::libcuda().is_file());
        let said = String::from_utf8(Command::new(nvidia::smi()).output().unwrap().stdout).unwrap();
        assert!(
            said.contains("couldn't communicate with the NVIDIA driver"),
            "{said}"
        );
    });
}

#[test]
#[ignore = "slow: runs with --full"]
fn a_machine_with_software_runs_it_from_a_disk() {
    let machine = Machine {
        software: &[Software::CONTAINERD],
        ..Machine::default()
    };
    vm::run_this_test(machine, || {
        assert_is(machine);
        assert!(read("/proc/mounts").starts_with("/dev/vda / ext4 rw"));
        assert!(read("/proc/filesystems").contains("overlay"));
        let succeeds = |line| {
            Command::new("sh")
                .args(["-ec", line])
                .status()
                .unwrap()
                .success()
        };
        assert!(succeeds("runc --version"));
        vm::image::write_layer(Path::new("/tmp/layer"));
        assert!(succeeds(
            "mkdir /image; tar -xf /tmp/layer -C /image; chroot /image /bin/gpuledger-sim hold --help"
        ));
    });
}

#[test]
#[ignore = "slow: runs with --full"]
#[should_panic(expected = "guest| the body's own words")]
fn a_failing_body_fails_with_its_output() {
    vm::run_this_test(Machine::default(), || panic!("the body's own words"));
}

#[test]
#[ignore = "slow: runs with --full"]
#[should_panic(expected = "gpuledger-vm: failed")]
fn a_body_that_exits_early_fails() {
    vm::run_this_test(Machine::default(), || std::process::exit(0));
}

#[test]
#[ignore = "slow: runs with --full"]
#[should_panic(expected = "ran out of time")]
fn a_guest_that_hangs_is_stopped() {
    let machine = Machine {
        timeout: Duration::from_secs(3),
        ..Machine::default()
    };
    vm::run_this_test(machine, || std::thread::sleep(Duration::MAX));
}
