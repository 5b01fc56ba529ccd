//! The release builds that tests run. Each is built once per process, unless a variable names it.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::setup::apt;
use crate::setup::command::{Checked, cargo};

static AGENT: Artifact = Artifact::new("gpuledger", "gpuledger", "GPULEDGER_BUILT_AGENT");
static SIM: Artifact = Artifact::new("gpuledger-sim", "gpuledger-sim", "GPULEDGER_BUILT_SIM");
static SIM_NVML: Artifact = Artifact::new(
    "gpuledger-sim-nvml",
    "libgpuledger_sim_nvml.so",
    "GPULEDGER_BUILT_SIM_NVML",
);

/// The `gpuledger` binary, as it ships.
pub fn agent() -> PathBuf {
    AGENT.path().expect("the agent builds").to_owned()
}

/// The `gpuledger-sim` binary.
pub fn sim() -> PathBuf {
    SIM.path().expect("the simulator builds").to_owned()
}

/// The simulator's NVML library.
pub fn sim_nvml() -> PathBuf {
    SIM_NVML
        .path()
        .expect("the simulated NVML builds")
        .to_owned()
}

/// Builds all three, and gives the variables with which another process finds them without Cargo.
pub fn environment() -> Result<Vec<(&'static str, &'static Path)>> {
    [&AGENT, &SIM, &SIM_NVML]
        .into_iter()
        .map(|artifact| Ok((artifact.variable, artifact.path()?)))
        .collect()
}

/// The same for the agent alone.
pub fn agent_environment() -> Result<Vec<(&'static str, &'static Path)>> {
    Ok(vec![(AGENT.variable, AGENT.path()?)])
}

struct Artifact {
    package: &'static str,
    file_name: &'static str,
    variable: &'static str,
    path: OnceLock<Result<PathBuf>>,
}

impl Artifact {
    const fn new(package: &'static str, file_name: &'static str, variable: &'static str) -> Self {
        Self {
            package,
            file_name,
            variable,
            path: OnceLock::new(),
        }
    }

    fn path(&self) -> Result<&Path> {
        self.path
            .get_or_init(|| match env::var_os(self.variable) {
                Some(path) => Ok(std::path::absolute(path)?),
                None => self.build(),
            })
            .as_deref()
            .map_err(|error| anyhow::anyhow!("{error:#}"))
    }

    /// One package at a time: built together, they would share their dependencies' features.
    fn build(&self) -> Result<PathBuf> {
        // ring is partly C. A machine with a GPU may have a compiler, and no apt.
        if !["/usr/bin/cc", "/usr/include/stdio.h"]
            .iter()
            .all(|path| Path::new(path).exists())
        {
            apt::install(&["gcc", "libc6-dev"])?;
        }
        cargo()
            .args(["build", "--release", "--package", self.package])
            .arg("--message-format=json-render-diagnostics")
            .read()?
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter_map(|message| message["filenames"].as_array().cloned())
            .flatten()
            .filter_map(|file| file.as_str().map(PathBuf::from))
            .find(|file| file.ends_with(self.file_name))
            .with_context(|| format!("{} did not build {}", self.package, self.file_name))
    }
}
