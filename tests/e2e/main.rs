//! The shipped binary, its real probes and its real NVML loader, against a simulated driver.

mod assignment;
mod attribution;
mod calls;
mod collector;
mod command_line;
mod configuration;
mod device;
mod identify;
mod names;
mod nvidia_userspace;
mod outages;
mod recordings;
mod secrets;
mod sharing;
mod short_jobs;
mod slurm;
mod surroundings;
mod transport;
mod trouble;

use std::fs;

use gpuledger_sim::{Devices, Scenario, Truth};
use gpuledger_tests::{Agent, Launch, Telemetry, checks, simulate};
use tempfile::TempDir;

/// Plays a scenario beside the agent, and checks what must always hold.
fn play(scenario: &Scenario, devices: Devices) -> (Telemetry, Truth) {
    play_on(scenario, devices, &[])
}

fn play_with(scenario: &Scenario, flags: &[&str]) -> (Telemetry, Truth) {
    play_on(scenario, Devices::Fuse, flags)
}

fn play_on(scenario: &Scenario, devices: Devices, flags: &[&str]) -> (Telemetry, Truth) {
    let simulation = simulate(scenario, devices);
    // Character devices mean an emulated machine, where reading many exports takes minutes.
    let interval = if devices == Devices::Cuse {
        "30s"
    } else {
        "1s"
    };
    let mut agent = Launch::on(&simulation)
        .interval(interval)
        .args(flags)
        .to_file()
        .start();
    let truth = checks::as_the_host_names_it(simulation.play());
    agent.stop();
    let telemetry = agent.telemetry();
    assert_eq!(agent.complaints(), [""; 0]);
    checks::assert_promises(&telemetry);
    checks::assert_exact(&telemetry, &truth);
    (telemetry, truth)
}

fn inline(scenario: &str) -> Scenario {
    Scenario::parse(scenario).unwrap()
}

/// Requires exactly one complaint, with all these words in it.
#[track_caller]
fn assert_one_complaint(agent: &Agent, words: &[&str]) {
    let complaints = agent.complaints();
    assert!(
        complaints.len() == 1 && words.iter().all(|word| complaints[0].contains(word)),
        "wanted {words:?} in {complaints:#?}"
    );
}

/// An empty directory, as both the driver root and the host root.
struct BareHost(TempDir);

impl BareHost {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn launch(&self) -> Launch {
        Launch::through(&[], self.0.path(), self.0.path())
    }

    fn write(&self, path: &str, text: &str) -> std::path::PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }
}
