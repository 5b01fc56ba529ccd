//! Installs Debian packages from the machine's own sources.

use std::process::Command;

use anyhow::{Context, Result};

use super::cache;
use super::command::{Checked, as_root};

/// Installs those of `packages` that are missing.
pub fn install(packages: &[&str]) -> Result<()> {
    let mut missing = Vec::new();
    for &package in packages {
        if !is_installed(package)? {
            missing.push(package);
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let purpose = format!("install {}", missing.join(", "));
    let _lock = cache::lock("apt")?;
    eprintln!("Running apt-get to {purpose}");
    update(&purpose)?;
    as_root("apt-get", &purpose)?
        .env("DEBIAN_FRONTEND", "noninteractive")
        .args(["install", "-qq", "--no-install-recommends"])
        .args(["-o", "DPkg::Lock::Timeout=300"])
        .args(missing)
        .run()
}

/// The address of the Debian archive in the machine's own apt configuration.
pub(super) fn mirror() -> Result<String> {
    let look = || {
        Command::new("apt-get")
            .args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"])
            .read()
            .map(|uris| uris.lines().next().map(str::to_owned))
    };
    if let Some(uri) = look()? {
        return Ok(uri);
    }
    let _lock = cache::lock("apt")?;
    update("read Debian's package lists")?;
    look()?.context("apt has no working source for Debian's archive")
}

fn update(purpose: &str) -> Result<()> {
    // An unrelated source may be unreachable; the next step fails if a needed one is.
    as_root("apt-get", purpose)?
        .args(["update", "-qq"])
        .status()?;
    Ok(())
}

fn is_installed(package: &str) -> Result<bool> {
    let output = Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}\n", package])
        .output()
        .with_context(|| format!("cannot look for {package}: this set-up needs Debian"))?;
    Ok(output
        .stdout
        .split(|&b| b == b'\n')
        .any(|line| line == b"installed"))
}
