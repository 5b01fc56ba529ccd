//! Builds and starts the check on a real GPU.

use std::path;

use anyhow::Result;
use gpuledger_rig::built;
use gpuledger_rig::hardware::Options;
use gpuledger_rig::setup::command::Checked;

use crate::rooted::{cargo_as_root, require_root};

const PACKAGE: &str = "gpuledger-hardware";

pub fn run(options: &Options) -> Result<()> {
    options.require_driver()?;
    require_root()?;
    let mut cargo = cargo_as_root("run", built::agent_environment()?)?;
    cargo
        .args(["--package", PACKAGE, "--bin", PACKAGE, "--"])
        .args(["--seconds", &options.seconds.to_string()]);
    if let Some(gpu) = &options.gpu {
        cargo.args(["--gpu", gpu]);
    }
    // Cargo runs it in another folder.
    if let Some(out) = &options.out {
        cargo.arg("--out").arg(path::absolute(out)?);
    }
    cargo
        .arg("--driver-root")
        .arg(path::absolute(&options.driver_root)?)
        .run()
}
