//! The guest's root file system: a tree of links to host files, packed with cpio.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::setup::command::Checked;

pub(super) struct Initramfs {
    tree: TempDir,
}

impl Initramfs {
    pub fn new() -> Result<Self> {
        Ok(Self {
            tree: TempDir::new()?,
        })
    }

    pub fn tree(&self) -> &Path {
        self.tree.path()
    }

    /// Puts the host's file or folder at `guest`.
    pub fn add(&self, host: &Path, guest: &Path) -> Result<()> {
        ensure!(host.exists(), "{} is missing", host.display());
        let link = self.place(guest)?;
        if !link.exists() {
            symlink(host, link)?;
        }
        Ok(())
    }

    /// Adds an ELF file and the shared libraries that it links to.
    pub fn add_with_libraries(&self, host: &Path, guest: &Path) -> Result<()> {
        self.add(host, guest)?;
        // ldd fails on a static file, and then lists nothing.
        let ldd = Command::new("ldd")
            .env_remove("LD_LIBRARY_PATH")
            .arg(host)
            .output();
        let listing = ldd.context("cannot start ldd")?.stdout;
        for word in String::from_utf8_lossy(&listing).split_whitespace() {
            if word.starts_with('/') {
                self.add(Path::new(word), Path::new(word))?;
            }
        }
        Ok(())
    }

    pub fn write_executable(&self, guest: &str, content: &str) -> Result<()> {
        let path = self.place(Path::new(guest))?;
        fs::write(&path, content)?;
        Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
    }

    /// Uncompressed, because the emulated CPU would be slow to unpack it.
    pub fn pack(self, archive: &Path) -> Result<()> {
        let pipeline =
            "find -L . -print0 | cpio --create --null --dereference --quiet -H newc -R 0:0";
        Command::new("bash")
            .args(["-o", "pipefail", "-c", pipeline])
            .current_dir(&self.tree)
            .stdout(File::create(archive)?)
            .read()
            .map(drop)
    }

    fn place(&self, guest: &Path) -> Result<PathBuf> {
        let path = self.tree.path().join(guest.strip_prefix("/")?);
        fs::create_dir_all(path.parent().expect("it is below the tree"))?;
        Ok(path)
    }
}
