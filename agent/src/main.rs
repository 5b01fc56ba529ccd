//! gpuledger: which workload held each NVIDIA GPU, and how much of it that workload used.
//!
//! The sources (`probes`, `nvml`, `processes`, `host`, `names`) yield `observation`s, the `ledger`
//! books them, and `export` sends the results. `run` is the loop that joins them.

mod backoff;
mod cli;
mod clock;
mod config;
mod driver;
mod export;
mod health;
mod host;
mod identity;
mod ledger;
mod logging;
mod names;
mod nvml;
mod observation;
mod probes;
mod processes;
mod run;

use std::{io::Write, process::ExitCode};

use clap::Parser;

use crate::cli::{Cli, Command, Identify};

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(options) => run::run(&options),
        Command::Identify(Identify {
            cgroup: Some(file), ..
        }) => identity::command::of_file(&file),
        Command::Identify(Identify { pid, .. }) => {
            identity::command::of_process(pid.expect("clap requires a pid or a file"))
        }
        Command::NvmlChild { driver_root } => nvml::child::serve(&driver::DriverRoot(driver_root)),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    // With standard error closed, the exit status is all that can be said.
    let _ = writeln!(std::io::stderr(), "error: {error:#}");
    ExitCode::FAILURE
}
