//! NVIDIA's own user space, from Debian's non-free: only ever unpacked into the cache and a guest.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use super::initramfs::Initramfs;
use crate::setup::cache;
use crate::setup::suite::{Suite, find_file};

/// Where the guest has `nvidia-smi`.
pub fn smi() -> &'static Path {
    Path::new("/usr/bin/nvidia-smi")
}

/// Where the guest has NVML; the dynamic loader looks there.
pub fn libnvidia_ml() -> &'static Path {
    Path::new("/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1")
}

/// Where the guest has the CUDA driver library; the dynamic loader looks there.
pub fn libcuda() -> &'static Path {
    Path::new("/usr/lib/x86_64-linux-gnu/libcuda.so.1")
}

/// Each file's name, and its path in the guest.
fn files() -> [(&'static str, &'static Path); 3] {
    [smi(), libnvidia_ml(), libcuda()].map(|path| {
        let name = path.file_name().and_then(|name| name.to_str());
        (name.expect("the paths above name files"), path)
    })
}

pub(super) fn fetch() -> Result<PathBuf> {
    cache::entry("nvidia-535", |dir| {
        let unpacked = TempDir::new_in(dir)?;
        Suite::open("bookworm", "non-free")?.unpack(
            &["nvidia-smi", "libnvidia-ml1", "libcuda1"],
            unpacked.path(),
        )?;
        for (name, _) in files() {
            fs::copy(
                find_file(&unpacked.path().join("usr/lib"), name)?,
                dir.join(name),
            )?;
        }
        Ok(())
    })
}

pub(super) fn add_to(initramfs: &Initramfs) -> Result<()> {
    let dir = fetch()?;
    files()
        .iter()
        .try_for_each(|(name, guest)| initramfs.add_with_libraries(&dir.join(name), guest))
}
