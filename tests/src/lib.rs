//! What the end-to-end tests, the demo and the benchmark share: running the shipped binary on a
//! simulated driver, and reading what it exported.

pub mod agent;
pub mod checks;
pub mod prometheus;
pub mod receiver;
pub mod stage;
pub mod standins;
pub mod telemetry;
pub mod watch;

use gpuledger_rig::built;
use gpuledger_sim::{Devices, Parts, Scenario, Simulation};

pub use crate::{
    agent::{Agent, Launch},
    stage::Stage,
    telemetry::Telemetry,
};

pub fn simulate(scenario: &Scenario, devices: Devices) -> Simulation {
    let parts = Parts {
        workload_binary: built::sim(),
        nvml_library: built::sim_nvml(),
    };
    Simulation::start(scenario, &parts, devices).expect("the simulator starts; it needs root")
}

/// One of the files in `tests/scenarios`.
pub fn scenario(name: &str) -> Scenario {
    Scenario::load(gpuledger_rig::scenario_path(name)).expect("the scenario is valid")
}
