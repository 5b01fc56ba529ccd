//! The folder that the check leaves behind, and the report in it.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::nvml;

pub struct Results {
    directory: PathBuf,
    report: File,
    /// Named for the card and the driver, so that it can join other recordings.
    pub fixture: PathBuf,
}

impl Results {
    pub fn create(directory: Option<&Path>, model: &str, driver: &str) -> Result<Self> {
        let default = || {
            let name = format!("target/hardware/{}", nvml::now() / 1_000_000);
            gpuledger_rig::workspace_root().join(name)
        };
        let directory = directory.map_or_else(default, Path::to_owned);
        let made: Vec<_> = directory
            .ancestors()
            .take_while(|dir| !dir.exists())
            .collect();
        fs::create_dir_all(&directory)
            .with_context(|| format!("cannot create {}", directory.display()))?;
        made.into_iter().for_each(give_to_user);
        ensure!(
            fs::read_dir(&directory)?.next().is_none(),
            "{} is not empty; give --out a new folder",
            directory.display()
        );
        let words = model.split(|c: char| !c.is_ascii_alphanumeric());
        let words: Vec<_> = words
            .filter(|word| !matches!(*word, "" | "NVIDIA"))
            .collect();
        Ok(Self {
            report: File::create(directory.join("report.txt"))?,
            fixture: directory.join(format!("{}_{driver}.jsonl", words.join("-").to_lowercase())),
            directory,
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    /// Adds a line to the report without showing it.
    pub fn note(&self, line: &str) -> Result<()> {
        writeln!(&self.report, "{line}").context("cannot write the report")
    }

    pub fn say(&self, line: &str) -> Result<()> {
        println!("{line}");
        self.note(line)
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        let entries = fs::read_dir(&self.directory)
            .into_iter()
            .flatten()
            .flatten();
        entries.for_each(|entry| give_to_user(&entry.path()));
    }
}

/// The check runs as root, but its results are for whoever ran `sudo`.
fn give_to_user(path: &Path) {
    let id = |name| env::var(name).ok()?.parse().ok();
    // Where it fails, root keeps a file that all can read.
    let _ = lchown(path, id("SUDO_UID"), id("SUDO_GID"));
}
