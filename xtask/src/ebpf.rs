//! Builds the committed probe object, to the same bytes wherever it is built.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use gpuledger_rig::setup::command::{Checked, cargo};
use gpuledger_rig::workspace_root;
use serde_json::Value;

use crate::bpf_toolchain::{self, Sysroot};

const OBJECT: &str = "agent-ebpf/probes.bpf.o";
const TARGET: &str = "bpfel-unknown-none";

/// Rebuilds the committed object.
pub fn write() -> Result<()> {
    fs::copy(build()?, workspace_root().join(OBJECT))?;
    eprintln!("Wrote {OBJECT}");
    Ok(())
}

/// Fails unless the committed object is what the source builds to.
pub fn check() -> Result<()> {
    let fresh = build()?;
    let committed = fs::read(workspace_root().join(OBJECT))
        .with_context(|| format!("cannot read {OBJECT}: run `cargo xtask ebpf`"))?;
    ensure!(
        committed == fs::read(&fresh)?,
        "{OBJECT} differs from a fresh build ({}): run `cargo xtask ebpf` and commit the result",
        fresh.display()
    );
    eprintln!("{OBJECT} matches its source");
    Ok(())
}

fn build() -> Result<PathBuf> {
    cargo_for_probes("build")?.run()?;
    let linked = target_dir().join(TARGET).join("ebpf/probes");
    let stripped = linked.with_extension("bpf.o");
    // DWARF was needed only to make .BTF and .BTF.ext, which stay.
    Command::new(bpf_toolchain::llvm("llvm-objcopy")?)
        .arg("--strip-debug")
        .args([&linked, &stripped])
        .run()?;
    Ok(stripped)
}

/// `cargo SUBCOMMAND` on the probes, for the BPF target.
pub fn cargo_for_probes(subcommand: &str) -> Result<Command> {
    let sysroot = Sysroot::with_source()?;
    // Cargo hashes the paths of `core` and its build scripts into symbol names, but only the part
    // below the sysroot. So the target and the host both get the one that has the source.
    let sysroot_flag = format!("--sysroot={}", sysroot.0.display());
    let flags = [
        &sysroot_flag,
        &format!("-Clinker={}", bpf_toolchain::linker()?.display()),
        // `trim-paths` would leave the registry's name, which differs behind a mirror.
        &format!("--remap-path-prefix={}=/crates", crates_dir()?.display()),
        "-Clink-arg=--btf",
        // Version 3 brings atomic instructions that kernel 5.10 rejects.
        "-Ctarget-cpu=v2",
        // aya-ebpf would follow the build machine. The probes use nothing that depends on it.
        "--cfg=bpf_target_arch=\"x86_64\"",
    ];
    let mut cargo = cargo();
    cargo
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", sysroot.library())
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_PROFILE_EBPF_TRIM_PATHS", "all")
        .env_remove("CARGO_INCREMENTAL")
        .args([subcommand, "--package", "gpuledger-ebpf", "--bin", "probes"])
        .args([
            "--features",
            "probes",
            "--profile",
            "ebpf",
            "--target",
            TARGET,
        ])
        .args(["-Zhost-config", "-Ztarget-applies-to-host", "--config"])
        .arg(format!("host.rustflags = [{sysroot_flag:?}]"))
        .args(["-Zbuild-std=core", "-Ztrim-paths", "--target-dir"])
        .arg(target_dir());
    Ok(cargo)
}

/// The folder in which Cargo has unpacked the probes' dependencies.
fn crates_dir() -> Result<PathBuf> {
    let metadata = cargo()
        .args(["metadata", "--format-version=1", "--all-features"])
        .args(["--filter-platform", TARGET])
        .read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    packages
        .find(|package| package["name"] == "aya-ebpf")
        .and_then(|package| {
            Path::new(package["manifest_path"].as_str()?)
                .ancestors()
                .nth(2)
        })
        .map(Path::to_owned)
        .context("the probes do not depend on aya-ebpf")
}

/// Apart from the host's builds, so that neither waits for the other's lock.
fn target_dir() -> PathBuf {
    let base = env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    workspace_root().join(base).join("probes")
}
