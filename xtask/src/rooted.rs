//! Cargo commands that build as the user and run what they built as root.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use gpuledger_rig::built;
use gpuledger_rig::setup::cache;
use gpuledger_rig::setup::command::{Checked, cargo, root_prefix};

/// The package with the end-to-end tests, the demo and the benchmark.
const END_TO_END: &str = "gpuledger-tests";

/// Fails early, before minutes of building, if root is out of reach.
pub fn require_root() -> Result<&'static [&'static str]> {
    root_prefix("load eBPF probes and make cgroups")
}

/// Makes the release builds, and returns `cargo SUBCOMMAND` with their paths in its environment.
pub fn cargo_with_builds(subcommand: &str) -> Result<Command> {
    require_root()?;
    cargo_as_root(subcommand, built::environment()?)
}

/// `cargo SUBCOMMAND`, which runs as root what it builds.
pub fn cargo_as_root(subcommand: &str, builds: Vec<(&str, &Path)>) -> Result<Command> {
    let runner = require_root()?;
    let mut cargo = cargo();
    // sudo changes HOME, and root must find what the user has cached.
    cargo
        .envs(builds)
        .env("XDG_CACHE_HOME", cache::home()?)
        .arg(subcommand);
    if !runner.is_empty() {
        cargo.args([
            "--config",
            &format!("target.'cfg(all())'.runner = {runner:?}"),
        ]);
    }
    Ok(cargo)
}

/// Runs a binary of the end-to-end package.
pub fn run_binary(name: &str, args: &[String]) -> Result<()> {
    cargo_with_builds("run")?
        .args(["--package", END_TO_END, "--bin", name, "--"])
        .args(args)
        .run()
}
