//! Real parts for tests: the built binaries, the OpenTelemetry Collector and virtual machines.
//!
//! What tests call panics on failure, as tests do. What `xtask` calls returns errors.

pub mod built;
pub mod collector;
pub mod hardware;
pub mod peer;
pub mod setup;
pub mod vm;

use std::path::{Path, PathBuf};

pub use collector::{Collector, Ports};

/// The root of the checkout. A virtual machine has its files at the same paths as the host.
pub fn workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("this package is two levels below the root")
}

/// The file `name` in `tests/scenarios`; a name without an extension gets `.toml`.
pub fn scenario_path(name: &str) -> PathBuf {
    let mut path = workspace_root().join("tests/scenarios").join(name);
    if path.extension().is_none() {
        path.set_extension("toml");
    }
    assert!(path.is_file(), "no scenario at {}", path.display());
    path
}
