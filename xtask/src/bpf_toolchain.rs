//! What compiling for BPF needs beyond stable Rust: a linker, LLVM and the source of `core`.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use gpuledger_rig::setup::command::{Checked, cargo};
use gpuledger_rig::setup::{apt, cache};
use gpuledger_rig::workspace_root;

const LINKER_VERSION: &str = "0.13.0";
/// The major version must be the one that rustc was built with.
const LLVM: &str = "/usr/lib/llvm-22";
const LIBRARY: &str = "lib/rustlib/src/rust/library";

/// The path of one of LLVM's programs.
pub fn llvm(program: &str) -> Result<PathBuf> {
    apt::install(&["llvm-22"])?;
    Ok(Path::new(LLVM).join("bin").join(program))
}

/// The path of `bpf-linker`.
pub fn linker() -> Result<PathBuf> {
    apt::install(&[
        "g++",
        "llvm-22-dev",
        "libpolly-22-dev",
        "libzstd-dev",
        "zlib1g-dev",
    ])?;
    let dir = cache::entry(&format!("bpf-linker-{LINKER_VERSION}"), |dir| {
        cargo()
            .env("PATH", format!("{LLVM}/bin:{}", env::var("PATH")?))
            .env("LLVM_PREFIX", LLVM)
            .args([
                "install",
                "bpf-linker",
                "--version",
                LINKER_VERSION,
                "--locked",
            ])
            .args(["--no-default-features", "--features", "llvm-22", "--root"])
            .arg(dir)
            .run()
    })?;
    Ok(dir.join("bin/bpf-linker"))
}

/// A folder laid out like a Rust sysroot that has the standard library's source.
pub struct Sysroot(pub PathBuf);

impl Sysroot {
    /// The toolchain's own if rustup can add the source to it, else one in the cache.
    pub fn with_source() -> Result<Self> {
        let own = Self(
            in_workspace("rustc")
                .args(["--print", "sysroot"])
                .read()?
                .into(),
        );
        if own.library().exists() {
            return Ok(own);
        }
        let version = in_workspace("rustc").arg("--version").read()?;
        let version = version.split(' ').nth(1).context("rustc gave no version")?;
        let name = format!("rust-src-{version}");
        if !cache::contains(&name)? {
            let added = in_workspace("rustup")
                .args(["component", "add", "rust-src"])
                .output();
            if added.is_ok() && own.library().exists() {
                return Ok(own);
            }
        }
        let cached = Self(cache::entry(&name, |dir| from_conda_forge(version, dir))?);
        cached.borrow_host_libraries(&own)?;
        Ok(cached)
    }

    /// Build scripts need them. Checked on each use, because the toolchain may have moved.
    fn borrow_host_libraries(&self, own: &Self) -> Result<()> {
        let host = in_workspace("rustc")
            .args(["--print", "host-tuple"])
            .read()?;
        let [link, libraries] = [self, own].map(|root| root.0.join("lib/rustlib").join(&host));
        if !link.exists() {
            if link.is_symlink() {
                fs::remove_file(&link)?;
            }
            symlink(libraries, link)?;
        }
        Ok(())
    }

    /// The workspace of `core` and its siblings.
    pub fn library(&self) -> PathBuf {
        self.0.join(LIBRARY)
    }
}

fn from_conda_forge(version: &str, dir: &Path) -> Result<()> {
    let prefix = dir.join("conda");
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--no-deps", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(&prefix)
        .arg(format!("rust-src={version}"))
        .run()
        .context("Rust's source is missing: get `rustup component add rust-src` to work, or install micromamba")?;
    fs::rename(prefix.join("lib"), dir.join("lib"))?;
    Ok(fs::remove_dir_all(prefix)?)
}

/// Run there, rustup's programs follow `rust-toolchain.toml`.
fn in_workspace(program: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(workspace_root());
    command
}
