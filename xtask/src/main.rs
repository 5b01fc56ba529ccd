//! `cargo xtask`: development tasks that do their own set-up.

mod bench;
mod bpf_toolchain;
mod ebpf;
mod hardware;
mod lint;
mod rooted;
mod test;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Development tasks. Each installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the agent against the simulator, and print who used what beside the true figures
    Demo,
    /// Run the tests
    Test {
        /// Add the slow tests, which boot more virtual machines
        #[arg(long)]
        full: bool,
        /// Run only tests whose name contains this
        filter: Option<String>,
    },
    /// Run the tests that need outside data
    Data {
        /// The folder that holds the data
        dir: PathBuf,
    },
    /// Measure the agent's CPU and memory; with `accuracy` its error, with `names` what names cost
    #[command(disable_help_flag = true)]
    Bench {
        /// Passed on to the benchmark
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Check the agent on a real NVIDIA GPU, against CUDA work of known size
    Hardware(gpuledger_rig::hardware::Options),
    /// Rebuild the committed probe object
    Ebpf {
        /// Change nothing, and fail if the committed object differs
        #[arg(long)]
        check: bool,
    },
    /// Run rustfmt, shellcheck and clippy on all code
    Lint,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo => rooted::run_binary("demo", &[]),
        Task::Test { full, filter } => test::all(full, filter.as_deref()),
        Task::Data { dir } => test::with_data(&dir),
        Task::Bench { args } => bench::run(&args),
        Task::Hardware(options) => hardware::run(&options),
        Task::Ebpf { check: false } => ebpf::write(),
        Task::Ebpf { check: true } => ebpf::check(),
        Task::Lint => lint::run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
