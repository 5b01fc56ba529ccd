//! nvitop-exporter, from PyPI, in a virtual environment in the cache.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::setup::command::Checked;
use crate::setup::{apt, cache};

pub const VERSION: &str = "1.7.2";
const DEPENDENCIES: [&str; 3] = [
    "nvidia-ml-py==13.615.71",
    "prometheus_client==0.27.0",
    "psutil==7.2.2",
];

/// Installs it if need be, and returns the Python that has the module `nvitop_exporter`.
pub fn python() -> Result<PathBuf> {
    // Scripts in the environment break when the cache renames it; its Python does not.
    let dir = cache::entry(&format!("nvitop-exporter-{VERSION}"), |dir| {
        apt::install(&["ca-certificates", "python3-venv"])?;
        Command::new("/usr/bin/python3")
            .args(["-m", "venv"])
            .arg(dir)
            .run()?;
        Command::new(dir.join("bin/python"))
            .args(["-m", "pip", "install", "--quiet", "--no-deps"])
            .arg("--only-binary=:all:")
            .args(["nvitop", "nvitop-exporter"].map(|name| format!("{name}=={VERSION}")))
            .args(DEPENDENCIES)
            .run()
    })?;
    Ok(dir.join("bin/python"))
}
