//! Unpacks packages of any Debian release, leaving the machine's apt state and sources alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::apt;
use super::command::Checked;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The package list of one component of one release, and a place to unpack from it.
pub struct Suite {
    state: TempDir,
}

impl Suite {
    /// Fetches the list from the machine's mirror.
    pub fn open(release: &str, component: &str) -> Result<Self> {
        apt::install(&["debian-archive-keyring"])?;
        let suite = Self {
            state: TempDir::new()?,
        };
        let state = suite.state.path();
        for dir in ["lists/partial", "empty", "debs/partial"] {
            fs::create_dir_all(state.join(dir))?;
        }
        let source = format!(
            "deb [signed-by={KEYRING}] {} {release} {component}\n",
            apt::mirror()?
        );
        fs::write(state.join("sources.list"), source)?;
        fs::write(state.join("status"), "")?;
        // Read after the machine's configuration, whose proxies stay but whose hooks must not run.
        let state_path = state.display();
        let config = format!(
            r#"Dir::Etc::SourceList "{state_path}/sources.list";
            Dir::Etc::SourceParts "{state_path}/empty";
            Dir::State::Lists "{state_path}/lists";
            Dir::State::Status "{state_path}/status";
            Dir::Cache "{state_path}";
            APT::Default-Release "";
            APT::Sandbox::User "root";
            Acquire::Languages "none";
            #clear APT::Update::Pre-Invoke;
            #clear APT::Update::Post-Invoke;
            #clear APT::Update::Post-Invoke-Success;
            "#
        );
        fs::write(state.join("apt.conf"), config)?;
        suite
            .apt("apt-get")
            .args(["update", "-qq", "--error-on=any"])
            .run()?;
        Ok(suite)
    }

    /// The package that the metapackage `name` stands for.
    pub fn resolve(&self, name: &str) -> Result<String> {
        let listing = self.apt("apt-cache").args(["depends", name]).read()?;
        listing
            .lines()
            .find_map(|line| line.trim().strip_prefix("Depends: "))
            .map(str::to_owned)
            .with_context(|| format!("{name} depends on nothing"))
    }

    /// Unpacks `packages`, without their dependencies, into `dir`.
    pub fn unpack(&self, packages: &[&str], dir: &Path) -> Result<()> {
        let debs = self.state.path().join("debs");
        self.apt("apt-get")
            .current_dir(&debs)
            .args(["download", "-qq"])
            .args(packages)
            .run()?;
        self.unpack_downloads(dir)
    }

    /// Unpacks `packages` and all that they depend on into `dir`. None of their scripts runs.
    pub fn unpack_with_dependencies(&self, packages: &[&str], dir: &Path) -> Result<()> {
        self.apt("apt-get")
            .args([
                "install",
                "-qq",
                "--download-only",
                "--no-install-recommends",
            ])
            .args([
                "-o",
                "Dir::Cache::Archives=debs",
                "-o",
                "Debug::NoLocking=1",
            ])
            .args(packages)
            .run()?;
        self.unpack_downloads(dir)
    }

    fn unpack_downloads(&self, dir: &Path) -> Result<()> {
        for deb in fs::read_dir(self.state.path().join("debs"))? {
            let deb = deb?.path();
            if deb.extension().is_none_or(|extension| extension != "deb") {
                continue;
            }
            Command::new("dpkg").arg("-x").arg(&deb).arg(dir).run()?;
            fs::remove_file(deb)?;
        }
        Ok(())
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env("LC_ALL", "C")
            .arg("-c")
            .arg(self.state.path().join("apt.conf"));
        command
    }
}

/// A file or link below `dir` whose name matches the glob: paths in packages vary by release.
pub fn find_file(dir: &Path, glob: &str) -> Result<PathBuf> {
    let found = Command::new("find")
        .arg(dir)
        .args(["-xtype", "f", "-name", glob, "-print", "-quit"])
        .read()?;
    anyhow::ensure!(!found.is_empty(), "the package has no {glob}");
    Ok(found.into())
}
