//! What the check makes for itself. Another process removes it, so that Ctrl-C, a kill or a hang
//! in the driver leaves nothing behind either.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::cgroups::{self, Cgroup};
use crate::process::wait_for;

pub struct Scratch {
    janitor: Child,
    directory: PathBuf,
    subtree: PathBuf,
}

impl Scratch {
    pub fn create() -> Result<Self> {
        let name = format!("gpuledger-hardware-{:016x}", fastrand::u64(..));
        let directory = env::temp_dir().join(&name);
        let subtree = cgroups::hierarchy()?.join(&name);
        let janitor = Command::new(env::current_exe()?)
            .arg("clean-up")
            .args([&directory, &subtree])
            // Outside the terminal's process group, it outlives Ctrl-C.
            .process_group(0)
            .stdin(Stdio::piped())
            .spawn()?;
        let scratch = Self {
            janitor,
            directory,
            subtree,
        };
        for path in [&scratch.directory, &scratch.subtree] {
            fs::create_dir(path).with_context(|| format!("cannot create {}", path.display()))?;
        }
        Ok(scratch)
    }

    pub fn empty_directory(&self) -> &Path {
        &self.directory
    }

    /// Whatever is in it at the end is killed.
    pub fn cgroup(&self) -> Result<Cgroup> {
        Cgroup::create(&self.subtree)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Waiting closes its input. It reports its own failures.
        let _ = self.janitor.wait();
    }
}

/// The janitor's process: it begins at the end of its input.
pub fn clean_up(directory: &Path, subtree: &Path) -> Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let what = format!("the processes in {} to end", subtree.display());
    let emptied = wait_for(&what, || {
        Ok((!subtree.exists() || remove_cgroups(subtree)?).then_some(()))
    });
    if directory.exists() {
        fs::remove_dir_all(directory)?;
    }
    emptied
}

/// False while the processes that it killed are on their way out.
fn remove_cgroups(subtree: &Path) -> Result<bool> {
    for entry in fs::read_dir(subtree)? {
        let cgroup = entry?.path();
        if cgroup.is_dir() {
            for pid in cgroups::pids(&cgroup)? {
                let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL);
            }
            let _ = fs::remove_dir(cgroup);
        }
    }
    Ok(fs::remove_dir(subtree).is_ok())
}
