//! Runs the tests, after fetching what they need so that none of that happens as root.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpuledger_rig::collector;
use gpuledger_rig::setup::command::Checked;
use gpuledger_rig::vm::{self, Kernel, Machine, Software};

use crate::rooted::{cargo_with_builds, require_root};

/// How the names of tests that need outside data begin.
const DATA_TESTS: &str = "shared_data";

/// The tests that need no outside data; with `full`, the slow ones too.
pub fn all(full: bool, filter: Option<&str>) -> Result<()> {
    require_root()?;
    collector::binary()?;
    let kernels = if full {
        &Kernel::ALL[..]
    } else {
        &[Kernel::default()]
    };
    for &kernel in kernels {
        vm::prepare(Machine {
            kernel,
            nvidia_userspace: true,
            ..Machine::default()
        })?;
    }
    if full {
        vm::prepare(Machine {
            software: Software::ALL,
            ..Machine::default()
        })?;
    }

    let mut selection = Vec::from_iter(filter);
    if full {
        selection.extend(["--include-ignored", "--skip", DATA_TESTS]);
    }
    // One thread throughout: end-to-end tests measure time, and the others lose little by it.
    cargo_with_builds("test")?
        .args(["--workspace", "--no-fail-fast", "--", "--test-threads=1"])
        .args(selection)
        .run()
}

/// The tests that check the product against the data in `dir`.
pub fn with_data(dir: &Path) -> Result<()> {
    let dir = dir
        .canonicalize()
        .with_context(|| format!("cannot open {}", dir.display()))?;
    let ignored_tests = || {
        let mut cargo = cargo_with_builds("test")?;
        cargo.env("GPULEDGER_DATA", &dir);
        cargo.args([
            "--workspace",
            "--tests",
            "--no-fail-fast",
            "--",
            "--ignored",
        ]);
        anyhow::Ok(cargo)
    };
    let listing = ignored_tests()?.arg("--list").read()?;
    let names = data_tests(&listing);
    ensure!(
        !names.is_empty(),
        "no ignored test has a name that starts with {DATA_TESTS}"
    );
    ignored_tests()?
        .args(["--test-threads=1", "--exact"])
        .args(names)
        .run()
}

/// Picks from libtest's `--list`. Either the function or one of its modules may bear the name.
fn data_tests(listing: &str) -> Vec<&str> {
    listing
        .lines()
        .filter_map(|line| line.strip_suffix(": test"))
        .filter(|name| name.split("::").any(|part| part.starts_with(DATA_TESTS)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::data_tests;

    #[test]
    fn data_tests_are_picked_by_the_start_of_their_name() {
        let listing =
            "a::shared_data_x: test\nshared_data::y: test\nnot_shared_data: test\n\n3 tests";
        assert_eq!(data_tests(listing), ["a::shared_data_x", "shared_data::y"]);
    }
}
