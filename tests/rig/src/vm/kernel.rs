//! Debian's kernels, unpacked into the cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::setup::command::Checked;
use crate::setup::suite::{Suite, find_file};
use crate::setup::{apt, cache};

/// In the order in which they load.
const MODULES: [&str; 2] = ["fuse", "cuse"];

/// A kernel series; the patch level is whatever Debian has when it is first fetched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kernel {
    V5_10,
    #[default]
    V6_1,
    V6_12,
}

impl Kernel {
    pub const ALL: [Self; 3] = [Self::V5_10, Self::V6_1, Self::V6_12];

    /// How `uname -r` begins.
    pub fn series(self) -> &'static str {
        match self {
            Self::V5_10 => "5.10",
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        }
    }

    fn release(self) -> &'static str {
        match self {
            Self::V5_10 => "bullseye",
            Self::V6_1 => "bookworm",
            Self::V6_12 => "trixie",
        }
    }

    /// A folder with `vmlinuz`, and `modules/` in which names sort in loading order.
    pub(super) fn fetch(self) -> Result<PathBuf> {
        cache::entry(&format!("linux-{}", self.series()), |dir| {
            let suite = Suite::open(self.release(), "main")?;
            let package = TempDir::new_in(dir)?;
            suite.unpack(&[&suite.resolve("linux-image-amd64")?], package.path())?;
            fs::copy(find_file(package.path(), "vmlinuz-*")?, dir.join("vmlinuz"))?;
            keep_modules(package.path(), &dir.join("modules"))
        })
    }
}

fn keep_modules(package: &Path, dir: &Path) -> Result<()> {
    fs::create_dir(dir)?;
    let built_in = fs::read_to_string(find_file(package, "modules.builtin")?)?;
    for (order, name) in MODULES.iter().enumerate() {
        if built_in.contains(&format!("/{name}.ko")) {
            continue;
        }
        let mut module = find_file(package, &format!("{name}.ko*"))?;
        if module
            .extension()
            .is_some_and(|extension| extension == "xz")
        {
            apt::install(&["xz-utils"])?;
            Command::new("unxz").arg(&module).run()?;
            module.set_extension("");
        }
        fs::copy(module, dir.join(format!("{order}-{name}.ko")))?;
    }
    Ok(())
}
