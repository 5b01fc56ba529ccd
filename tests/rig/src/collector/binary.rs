//! Builds the collector from Go modules, with the collector's own builder.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;

use crate::setup::command::Checked;
use crate::setup::{cache, go};

const VERSION: &str = "0.165.0";
const MANIFEST: &str = include_str!("manifest.yaml");

/// The collector's path. The first call on a machine takes minutes.
pub fn binary() -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    MANIFEST.hash(&mut hasher);
    let dir = cache::entry(
        &format!("otelcol-{VERSION}-{:016x}", hasher.finish()),
        |dir| {
            let work = TempDir::new_in(dir)?;
            fs::write(work.path().join("manifest.yaml"), MANIFEST)?;
            go::command()?
                .current_dir(&work)
                .env("CGO_ENABLED", "0")
                .args([
                    "run",
                    &format!("go.opentelemetry.io/collector/cmd/builder@v{VERSION}"),
                ])
                .args(["--config", "manifest.yaml"])
                .run()?;
            Ok(fs::rename(
                work.path().join("dist/otelcol"),
                dir.join("otelcol"),
            )?)
        },
    )?;
    Ok(dir.join("otelcol"))
}
