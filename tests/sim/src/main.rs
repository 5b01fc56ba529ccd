//! Plays a scenario by hand. It is also the program that the simulation's own processes run.

use std::ffi::{c_int, c_uint};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use gpuledger_sim::{Devices, Parts, Scenario, Simulation, janitor, program};
use humantime_serde::re::humantime::parse_duration;

/// A simulated NVIDIA driver and its workloads
#[derive(Parser)]
enum Command {
    /// Serve a scenario, print the driver and host roots on stderr, play it, and print the truth as JSON
    Play {
        scenario: PathBuf,
        #[arg(long, value_enum, default_value = "fuse")]
        devices: Devices,
        /// Serve the driver for this long before the play and after it, such as 10s
        #[arg(long, value_parser = parse_duration, default_value = "0s")]
        wait: Duration,
        /// The built libgpuledger_sim_nvml.so [default: beside this program]
        #[arg(long)]
        nvml_library: Option<PathBuf>,
    },
    /// Hold GPUs of a driver that is being served, from any container or job
    Hold(program::Hold),
    /// Load NVIDIA's libcuda.so.1, call cuInit(0) and print its result
    Cuinit { library: PathBuf },
    #[command(hide = true)]
    Workload {
        /// Only for those who read its command line
        #[arg(allow_hyphen_values = true)]
        disguise: Vec<String>,
    },
    #[command(hide = true)]
    Janitor { chores: String },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Play {
            scenario,
            devices,
            wait,
            nvml_library,
        } => {
            let workload_binary = std::env::current_exe()?;
            let nvml_library = nvml_library
                .unwrap_or_else(|| workload_binary.with_file_name("libgpuledger_sim_nvml.so"));
            let parts = Parts {
                workload_binary,
                nvml_library,
            };
            play(&Scenario::load(scenario)?, &parts, devices, wait)
        }
        Command::Hold(hold) => hold.run(),
        Command::Cuinit { library } => cuinit(&library),
        Command::Workload { .. } => program::run(),
        Command::Janitor { chores } => janitor::run(&chores),
    }
}

fn play(scenario: &Scenario, parts: &Parts, devices: Devices, wait: Duration) -> Result<()> {
    let simulation = Simulation::start(scenario, parts, devices)?;
    eprintln!("driver root: {}", simulation.driver_root().display());
    eprintln!("host root: {}", simulation.host_root().display());
    std::thread::sleep(wait);
    println!("{}", serde_json::to_string_pretty(&simulation.try_play()?)?);
    std::thread::sleep(wait);
    Ok(())
}

fn cuinit(library: &Path) -> Result<()> {
    // SAFETY: the user names NVIDIA's library, in which `cuInit` has this signature.
    let result = unsafe {
        let library = libloading::Library::new(library).context("loading libcuda")?;
        let result = library.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?(0);
        // It may have started threads, so it must stay loaded.
        std::mem::forget(library);
        result
    };
    println!("cuInit: {result}");
    Ok(())
}
