//! Debian's kernels, unpacked into the cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::setup::command::Checked;
use crate::setup::suite::{Suite, find_file};
use crate::setup::{apt, cache};

const MODULES: &[&str] = &["cuse"];
/// For the root disk and for runtimes. ext4 needs the checksum without depending on it.
const DISK_MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_blk",
    "crc32c_generic",
    "ext4",
    "overlay",
    "tun",
];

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
    pub(super) fn fetch(self, has_disk: bool) -> Result<PathBuf> {
        let (suffix, more) = if has_disk {
            ("-disk", DISK_MODULES)
        } else {
            ("", &[][..])
        };
        cache::entry(&format!("linux-{}{suffix}", self.series()), |dir| {
            let suite = Suite::open(self.release(), "main")?;
            let package = TempDir::new_in(dir)?;
            suite.unpack(&[&suite.resolve("linux-image-amd64")?], package.path())?;
            fs::copy(find_file(package.path(), "vmlinuz-*")?, dir.join("vmlinuz"))?;
            let modules = dir.join("modules");
            fs::create_dir(&modules)?;
            let mut names = MODULES.iter().chain(more);
            names.try_for_each(|name| keep_module(package.path(), name, &modules))
        })
    }
}

/// Adds the module to `dir`, after those that it depends on.
fn keep_module(package: &Path, name: &str, dir: &Path) -> Result<()> {
    let built_in = fs::read_to_string(find_file(package, "modules.builtin")?)?;
    if built_in.contains(&format!("/{name}.ko")) || find_file(dir, &format!("??-{name}.ko")).is_ok()
    {
        return Ok(());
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
    let content = fs::read(module)?;
    let mut strings = content.split(|&byte| byte == 0);
    let depends = strings.find_map(|string| string.strip_prefix(b"depends="));
    for needed in str::from_utf8(depends.unwrap_or_default())?.split_terminator(',') {
        keep_module(package, needed, dir)?;
    }
    let order = fs::read_dir(dir)?.count();
    Ok(fs::write(
        dir.join(format!("{order:02}-{name}.ko")),
        content,
    )?)
}
