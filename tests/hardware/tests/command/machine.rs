//! A simulated machine on which the check can run.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use gpuledger_rig::built;
use gpuledger_sim::{Devices, Parts, Scenario, Simulation};
use tempfile::TempDir;

pub const CHECK: &str = env!("CARGO_BIN_EXE_gpuledger-hardware");
const STAND_IN: &str = env!("CARGO_BIN_EXE_stand-in");
pub const SECONDS: u32 = 4;

/// What the simulated card really does for the `turn`th worker that allocates `mib`.
pub fn role(mib: usize, turn: usize, busy: f64, listed_mib: usize) -> String {
    let name = gpuledger_sim_cuda::cue(mib, turn);
    format!(
        "[[workload]]\nname = '{name}'\ncgroup = 'systemd'\nduration = '{SECONDS}s'\n\
         busy = {busy}\nmemory_mib = {listed_mib}\n"
    )
}

pub struct Machine {
    pub simulation: Simulation,
    stage: TempDir,
}

impl Machine {
    pub fn start(scenario: &str) -> Self {
        let stage = TempDir::new().unwrap();
        let link = |to: &Path, name| symlink(to, stage.path().join(name)).unwrap();
        link(STAND_IN.as_ref(), "stand-in");
        link(&built::sim(), "simulator");
        fs::write(stage.path().join("open"), "").unwrap();
        fs::create_dir(stage.path().join("tmp")).unwrap();
        let parts = Parts {
            workload_binary: stage.path().join("stand-in"),
            nvml_library: built::sim_nvml(),
        };
        let simulation =
            Simulation::start(&Scenario::parse(scenario).unwrap(), &parts, Devices::Fuse).unwrap();

        let usr = simulation.driver_root().join("usr");
        let libraries = usr.join("lib/x86_64-linux-gnu");
        link(&libraries, "libraries");
        let cuda = env::current_exe()
            .unwrap()
            .with_file_name("libgpuledger_sim_cuda.so");
        symlink(cuda, libraries.join("libcuda.so.1")).unwrap();
        fs::create_dir_all(usr.join("bin")).unwrap();
        symlink(STAND_IN, usr.join("bin/nvidia-smi")).unwrap();
        Self { simulation, stage }
    }

    pub fn out(&self) -> PathBuf {
        self.stage.path().join("out")
    }

    /// What the check has in its temporary folder. Its cgroups bear the same name.
    pub fn temporary_names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.stage.path().join("tmp")).unwrap();
        entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    pub fn check(&self) -> Command {
        let mut command = Command::new(CHECK);
        command
            .args(["--seconds", &SECONDS.to_string(), "--out"])
            .arg(self.out())
            .arg("--driver-root")
            .arg(self.simulation.driver_root())
            .env("GPULEDGER_BUILT_AGENT", built::agent())
            .env("TMPDIR", self.stage.path().join("tmp"));
        command
    }

    /// Plays the scenario while `body` runs.
    pub fn during<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            // The check kills what is left in its cgroups, which the play takes for a failure.
            scope.spawn(|| self.simulation.try_play().is_ok());
            let outcome = scope.spawn(body).join();
            fs::remove_file(self.stage.path().join("open")).unwrap();
            outcome.unwrap()
        })
    }
}
