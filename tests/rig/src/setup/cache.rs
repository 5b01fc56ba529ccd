//! Tools kept outside the checkout, each in a folder named for its version.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The user's cache folder, of which gpuledger's is a part.
pub fn home() -> Result<PathBuf> {
    match env::var_os("XDG_CACHE_HOME").map(PathBuf::from) {
        Some(dir) if dir.is_absolute() => Ok(dir),
        _ => Ok(env::home_dir()
            .context("no home directory: set XDG_CACHE_HOME")?
            .join(".cache")),
    }
}

fn root() -> Result<PathBuf> {
    let dir = home()?.join("gpuledger");
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir)
}

/// Waits for the lock called `name`, which is held until the file is dropped.
pub(crate) fn lock(name: &str) -> Result<File> {
    let path = root()?.join(format!("{name}.lock"));
    let file = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
    file.lock()?;
    Ok(file)
}

/// The folder `name`. If it is missing, `fill` makes its content in a folder that is then renamed,
/// so an entry that exists is whole.
pub fn entry(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let dir = root()?.join(name);
    if dir.exists() {
        return Ok(dir);
    }
    let _lock = lock(name)?;
    if !dir.exists() {
        eprintln!("Setting up {}", dir.display());
        let partial = dir.with_added_extension("partial");
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        fs::create_dir(&partial)?;
        fill(&partial).with_context(|| format!("cannot set up {name}"))?;
        fs::rename(&partial, &dir)?;
    }
    Ok(dir)
}

/// Whether the entry `name` has been made.
pub fn contains(name: &str) -> Result<bool> {
    Ok(root()?.join(name).exists())
}
