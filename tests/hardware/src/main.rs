//! `cargo xtask hardware`: the shipped binary on a real GPU, beside CUDA work of known size.

mod agent;
mod card;
mod cgroups;
mod check;
mod cuda;
mod exported;
mod installation;
mod judge;
mod nvml;
mod phase;
mod process;
mod questions;
mod results;
mod scratch;
mod site;
mod smi;
mod verdict;
mod work;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpuledger_rig::hardware::Options;

/// Check the agent on a real NVIDIA GPU, against CUDA work of known size
#[derive(Parser)]
#[command(disable_help_subcommand = true)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    child: Option<Child>,
}

/// The processes that the check starts.
#[derive(Subcommand)]
enum Child {
    #[command(hide = true)]
    Work { library: PathBuf, mib: usize },
    #[command(hide = true)]
    TryGpm { library: PathBuf, uuid: String },
    #[command(hide = true)]
    CleanUp {
        directory: PathBuf,
        subtree: PathBuf,
    },
}

fn main() -> ExitCode {
    let Cli { options, child } = Cli::parse();
    let outcome = match child {
        None => check::run(&options),
        Some(Child::Work { library, mib }) => work::run(&library, mib).map(|()| true),
        Some(Child::TryGpm { library, uuid }) => {
            questions::gpm::try_as_nobody(&library, &uuid).map(|()| true)
        }
        Some(Child::CleanUp { directory, subtree }) => {
            scratch::clean_up(&directory, &subtree).map(|()| true)
        }
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
