//! The simulator's own rules, seen from outside.

mod hold;
mod machines;
mod modes;
mod nvml;
mod recordings;
mod scenarios;
mod sharing;
mod values;
mod workloads;

use gpuledger_rig::built;
use gpuledger_sim::{Devices, Parts, Scenario, Simulation};

fn start_on(devices: Devices, scenario: &str) -> Simulation {
    let parts = Parts {
        workload_binary: built::sim(),
        nvml_library: built::sim_nvml(),
    };
    Simulation::start(&Scenario::parse(scenario).unwrap(), &parts, devices).unwrap()
}

fn start(scenario: &str) -> Simulation {
    start_on(Devices::Fuse, scenario)
}
