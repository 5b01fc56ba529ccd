//! The check's own cgroups.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

/// Where the v2 hierarchy is mounted, else the freezer of v1, which limits nothing.
pub fn hierarchy() -> Result<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let find = |kind: &str, option: &str| {
        mounts.lines().find_map(|line| {
            let [_, path, found, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            (found == kind && options.split(',').any(|one| one == option)).then(|| path.into())
        })
    };
    find("cgroup2", "rw")
        .or_else(|| find("cgroup", "freezer"))
        .context("no cgroup hierarchy is mounted for writing")
}

/// It is named as a container's is, which outranks the login session in any other hierarchy.
pub struct Cgroup {
    pub container_id: String,
    path: PathBuf,
}

impl Cgroup {
    pub fn create(parent: &Path) -> Result<Self> {
        let container_id = format!("{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..));
        let path = parent.join(&container_id);
        fs::create_dir_all(&path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self { container_id, path })
    }

    /// Has the command's process join before `exec`, as a container runtime does.
    pub fn admit(&self, command: &mut Command) -> Result<()> {
        let mut procs = File::options()
            .write(true)
            .open(self.path.join("cgroup.procs"))?;
        // SAFETY: the closure makes one `write` call on an open file, and allocates nothing.
        unsafe { command.pre_exec(move || procs.write(b"0").map(drop)) };
        Ok(())
    }

    pub fn pids(&self) -> Result<Vec<u32>> {
        pids(&self.path)
    }
}

pub fn pids(cgroup: &Path) -> Result<Vec<u32>> {
    let text = fs::read_to_string(cgroup.join("cgroup.procs"))?;
    // A process outside this pid namespace shows as 0.
    let pids = text.lines().filter_map(|pid| pid.parse().ok());
    Ok(pids.filter(|&pid| pid != 0).collect())
}
