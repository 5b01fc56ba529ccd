//! Nobody slips through: a thousand jobs of 5 ms, and one that was there before the agent.

use gpuledger_rig::vm::{self, Cgroups, Kernel, Machine};
use gpuledger_sim::Devices;
use gpuledger_tests::{
    checks::{BUSY, HELD},
    scenario,
};

use crate::play;

/// `play` checks each job's Resource, GPU, calls, span and exit, and that no bystander appears.
fn assert_all_are_attributed(devices: Devices) {
    let (telemetry, truth) = play(&scenario("burst"), devices);
    assert_eq!(
        truth
            .workloads
            .iter()
            .filter(|workload| workload.group == "job")
            .count(),
        1000
    );
    let veteran = truth.workload("veteran");
    let (metrics, used) = (
        telemetry.workload(veteran),
        veteran.gpus.values().next().unwrap(),
    );
    assert!(metrics.sum(HELD, &[]) > Some(0.9 * used.held_seconds));
    assert!(metrics.sum(BUSY, &[]) > Some(0.9 * used.sampled_busy_seconds));
}

fn in_machine(kernel: Kernel, cgroups: Cgroups) {
    vm::run_this_test(
        Machine {
            kernel,
            cgroups,
            ..Machine::default()
        },
        || assert_all_are_attributed(Devices::Cuse),
    );
}

#[test]
fn on_this_host_with_cgroup_v2() {
    assert_all_are_attributed(Devices::Fuse);
}

#[test]
fn on_linux_6_1_with_cgroup_v1() {
    in_machine(Kernel::default(), Cgroups::V1);
}

#[test]
#[ignore = "slow: runs with --full"]
fn on_linux_5_10_with_cgroup_v1() {
    in_machine(Kernel::V5_10, Cgroups::V1);
}

#[test]
#[ignore = "slow: runs with --full"]
fn on_linux_6_12_with_cgroup_v2() {
    in_machine(Kernel::V6_12, Cgroups::V2);
}
