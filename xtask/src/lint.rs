//! Formatting and lints, for all code in the repository.

use std::process::Command;

use anyhow::Result;
use gpuledger_rig::setup::apt;
use gpuledger_rig::setup::command::{Checked, cargo};
use gpuledger_rig::workspace_root;

const SCRIPTS: [&str; 4] = [
    ".ci/run",
    "deploy/slurm/gpuledger-job",
    "tests/rig/src/vm/init.sh",
    "tests/rig/src/vm/to_disk.sh",
];
const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];

/// Stops at the first tool that complains; the quick ones go first.
pub fn run() -> Result<()> {
    apt::install(&["gcc", "libc6-dev", "shellcheck"])?;
    cargo().args(["fmt", "--all", "--check"]).run()?;
    Command::new("shellcheck")
        .current_dir(workspace_root())
        .args(SCRIPTS)
        .run()?;
    cargo()
        .args(["clippy", "--workspace", "--all-targets"])
        .args(DENY_WARNINGS)
        .run()?;
    crate::ebpf::cargo_for_probes("clippy")?
        .args(DENY_WARNINGS)
        .run()
}
