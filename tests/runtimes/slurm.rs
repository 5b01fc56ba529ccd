//! Jobs under a real slurmctld and slurmd.

mod cluster;
mod expect;
mod jobs;
mod prolog;

use gpuledger_rig::vm::{self, Cgroups, Machine, Software};
use gpuledger_sim::{Devices, Scenario, Simulation};
use gpuledger_tests::simulate;

use self::cluster::{Cluster, Setup};
use crate::watch::Watch;

fn on_a_node(cgroups: Cgroups, body: impl FnOnce(&Simulation, Cluster, Watch)) {
    let machine = Machine {
        cgroups,
        software: &[Software::SLURM],
        ..Machine::default()
    };
    vm::run_this_test(machine, || {
        let scenario = Scenario::parse("[[gpu]]\ncount = 3").unwrap();
        let simulation = simulate(&scenario, Devices::Cuse);
        let cluster = Cluster::install(simulation.gpus());
        let watch = Watch::start(&simulation, &["--team-from", "account"]);
        body(&simulation, cluster, watch);
    });
}

fn jobs_are_named_and_billed(cgroups: Cgroups) {
    on_a_node(cgroups, |_, mut cluster, mut watch| {
        cluster.restart(Setup {
            has_prolog: true,
            constrains_devices: true,
        });
        let (steps, tasks) = jobs::steps_and_array(&cluster, &mut watch);
        let (forger, idler) = jobs::forger_and_idler(&cluster, &mut watch);
        cluster.restart(Setup {
            has_prolog: true,
            constrains_devices: false,
        });
        let (trespasser, taken) = jobs::trespasser(&cluster, &mut watch);
        cluster.restart(Setup {
            has_prolog: false,
            constrains_devices: false,
        });
        let unverified = jobs::forger_alone(&cluster, &mut watch);

        let telemetry = watch.finish();
        expect::steps(&telemetry, &steps);
        expect::array(&telemetry, &tasks);
        expect::used_as_assigned(&telemetry, &forger);
        expect::idle(&telemetry, &idler);
        expect::the_only_trespass(&telemetry, &trespasser, &taken);
        expect::unverified(&telemetry, &unverified);
    });
}

#[test]
#[ignore = "slow: runs with --full"]
fn jobs_on_cgroup_v2() {
    jobs_are_named_and_billed(Cgroups::V2);
}

#[test]
#[ignore = "slow: runs with --full"]
fn jobs_on_cgroup_v1() {
    jobs_are_named_and_billed(Cgroups::V1);
}

#[test]
#[ignore = "slow: runs with --full"]
fn autodetected_gpus_are_not_in_the_order_of_gres_conf() {
    on_a_node(Cgroups::V2, |simulation, mut cluster, mut watch| {
        cluster.autodetect(simulation);
        cluster.restart(Setup {
            has_prolog: true,
            constrains_devices: true,
        });
        let job = jobs::plain(&cluster, &mut watch);
        let telemetry = watch.finish();
        telemetry.assert_nobody_is_accused();
        expect::used_as_assigned(&telemetry, &job);
    });
}
