//! Cleans up after a simulation, from a process of its own, so that Ctrl-C or a kill leaves
//! nothing behind either.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, umount2};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

/// What a simulation made, or is about to.
#[derive(Deserialize, Serialize)]
pub(crate) struct Chores {
    pub cgroups: Vec<PathBuf>,
    pub mount: PathBuf,
    pub directory: PathBuf,
}

/// Dropping it has the chores done.
pub(crate) struct Janitor(Child);

impl Janitor {
    pub fn hire(binary: &Path, chores: &Chores) -> Result<Self> {
        let mut command = Command::new(binary);
        command.arg("janitor").arg(serde_json::to_string(chores)?);
        // Outside the terminal's process group, it outlives Ctrl-C.
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        Ok(Self(command.spawn().with_context(|| {
            format!("running {}", binary.display())
        })?))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Waiting closes its input. It reports its own failures.
        let _ = self.0.wait();
    }
}

/// The janitor's process: waits for the end of its input, then does the chores.
pub fn run(chores: &str) -> Result<()> {
    let Chores {
        cgroups,
        mount,
        directory,
    } = serde_json::from_str(chores)?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    // Forcing fails the calls in flight, which no signal would end. With CUSE there is no mount.
    let _ = umount2(&mount, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH);
    let removed = fs::remove_dir_all(&directory);
    let deadline = Instant::now() + Duration::from_secs(10);
    for subtree in &cgroups {
        while let Err(error) = remove_cgroup(subtree) {
            if Instant::now() > deadline {
                return Err(error).with_context(|| format!("removing {}", subtree.display()));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    removed.with_context(|| format!("removing {}", directory.display()))
}

/// Fails while the processes that it killed are still on their way out.
fn remove_cgroup(path: &Path) -> io::Result<()> {
    let pids = match fs::read_to_string(path.join("cgroup.procs")) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        pids => pids?,
    };
    for pid in pids
        .lines()
        .filter_map(|pid| pid.parse().ok())
        .filter(|&pid| pid > 0)
    {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    let mut outcome = Ok(());
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            outcome = outcome.and(remove_cgroup(&entry.path()));
        }
    }
    outcome.and_then(|()| fs::remove_dir(path))
}
