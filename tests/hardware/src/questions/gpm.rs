//! Whether GPM works for a user without privileges.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};

use super::Answer;
use crate::nvml;
use crate::process::Process;
use crate::site::Site;

const NOBODY: u32 = 65534;

pub fn needs_privileges(site: &Site) -> Answer {
    ensure!(site.card.device.gpm_support()?, "the card has no GPM");
    site.card
        .device
        .gpm_sample()
        .context("it fails for root too")?;
    let mut command = Command::new(env::current_exe()?);
    command
        .arg("try-gpm")
        .arg(&site.installation.nvml)
        .arg(&site.card.uuid);
    let answer = Process::read("the try as another user", &mut command)?;
    Ok(answer.trim().to_owned())
}

/// A process of its own, since it cannot become root again.
pub fn try_as_nobody(library: &Path, uuid: &str) -> Result<()> {
    setgroups(&[])?;
    setgid(Gid::from_raw(NOBODY))?;
    setuid(Uid::from_raw(NOBODY))?;
    let nvml = nvml::load(library).context("NVML itself is closed to other users")?;
    match nvml.device_by_uuid(uuid)?.gpm_sample() {
        Ok(_) => println!("No: the user nobody gets a sample"),
        Err(error) => println!("Yes: root gets a sample, and the user nobody \"{error}\""),
    }
    Ok(())
}
