//! Programs for a guest. They are unpacked into the cache, and never installed or run on the host.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::setup::command::Checked;
use crate::setup::suite::Suite;
use crate::setup::{cache, go};

/// The newest release that the host may have, so that its C library runs the host's builds too.
const RELEASE: &str = "trixie";
const KUBERNETES: &str = "1.34.3";
const NERDCTL: &str = "2.4.2";

/// Something that a [`Machine`](super::Machine) has at its usual paths.
///
/// ```no_run
/// # use gpuledger_rig::vm::{self, Machine, Software};
/// let machine = Machine {
///     software: &[Software::PODMAN, Software::Debian(&["jq"])],
///     ..Machine::default()
/// };
/// vm::run_this_test(machine, || {
///     assert!(std::process::Command::new("podman").arg("info").status().unwrap().success());
/// });
/// ```
///
/// Such a machine has more memory, the `overlay` and `tun` modules, and a writable ext4 root that is
/// thrown away afterwards. Packages' scripts have not run and there is no systemd, so the test
/// starts the daemons, and makes their folders and any users but `root` and `nobody`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Software {
    /// These packages of Debian 13, and all that they depend on.
    Debian(&'static [&'static str]),
    /// `kubelet`, from conda-forge.
    Kubelet,
    /// `nerdctl`, built from its Go module. The first time takes minutes.
    Nerdctl,
}

impl Software {
    pub const CONTAINERD: Self = Self::Debian(&["containerd", "runc", "mount"]);
    pub const PODMAN: Self = Self::Debian(&["podman", "crun", "uidmap"]);
    pub const SLURM: Self = Self::Debian(&["slurmd", "slurmctld", "slurm-client", "munge"]);

    /// What is fetched ahead of the slow tests.
    pub const ALL: &[Self] = &[
        Self::CONTAINERD,
        Self::PODMAN,
        Self::SLURM,
        Self::Kubelet,
        Self::Nerdctl,
    ];

    /// A folder to lay over the guest's root.
    pub(super) fn fetch(self) -> Result<PathBuf> {
        match self {
            Self::Debian(packages) => {
                cache::entry(&format!("guest-{RELEASE}-{}", packages.join("+")), |dir| {
                    merge_usr(dir)?;
                    Suite::open(RELEASE, "main")?.unpack_with_dependencies(packages, dir)
                })
            }
            Self::Kubelet => cache::entry(&format!("guest-kubelet-{KUBERNETES}"), fetch_kubelet),
            Self::Nerdctl => cache::entry(&format!("guest-nerdctl-{NERDCTL}"), build_nerdctl),
        }
    }
}

/// Makes the links that Debian's packages take for granted.
pub(super) fn merge_usr(root: &Path) -> Result<()> {
    for name in ["bin", "sbin", "lib", "lib64"] {
        let target = Path::new("usr").join(name);
        fs::create_dir_all(root.join(&target))?;
        symlink(target, root.join(name))?;
    }
    Ok(())
}

fn fetch_kubelet(dir: &Path) -> Result<()> {
    let work = TempDir::new_in(dir)?;
    let prefix = work.path().join("conda");
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--no-deps", "--always-copy"])
        .args(["--override-channels", "--channel", "conda-forge"])
        .arg("--prefix")
        .arg(&prefix)
        .arg(format!("kubernetes-node={KUBERNETES}"))
        .run()
        .context("the kubelet comes from conda-forge, which needs micromamba")?;
    fs::create_dir_all(dir.join("usr/bin"))?;
    Ok(fs::rename(
        prefix.join("bin/kubelet"),
        dir.join("usr/bin/kubelet"),
    )?)
}

/// From its own folder, since `go install` refuses a module that replaces another.
fn build_nerdctl(dir: &Path) -> Result<()> {
    let module = format!("github.com/containerd/nerdctl/v2@v{NERDCTL}");
    let download = go::command()?
        .current_dir(dir)
        .args(["mod", "download", "-json", &module])
        .read()?;
    let download: serde_json::Value = serde_json::from_str(&download)?;
    go::command()?
        .current_dir(download["Dir"].as_str().context("go named no folder")?)
        .env("CGO_ENABLED", "0")
        .args(["build", "-ldflags=-s -w", "-o"])
        .arg(dir.join("usr/bin/nerdctl"))
        .arg("./cmd/nerdctl")
        .run()
}
