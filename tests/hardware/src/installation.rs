//! Where the driver's libraries and `nvidia-smi` are.

use std::env::{self, consts::ARCH};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

const NVML: &str = "libnvidia-ml.so.1";
const CUDA: &str = "libcuda.so.1";

pub struct Installation {
    pub root: PathBuf,
    pub nvml: PathBuf,
    pub cuda: PathBuf,
    pub smi: PathBuf,
}

impl Installation {
    /// For the root `/` the loader and `PATH` decide, as they do for the machine's own programs.
    pub fn find(root: &Path) -> Result<Self> {
        let root = path::absolute(root)?;
        let (libraries, programs) = if root == Path::new("/") {
            let path = env::var_os("PATH").unwrap_or_default();
            (PathBuf::new(), env::split_paths(&path).collect())
        } else {
            let multiarch = format!("usr/lib/{ARCH}-linux-gnu");
            let places = [&multiarch, "usr/lib64", "usr/lib", "lib64"].map(|dir| root.join(dir));
            let libraries = places.into_iter().find(|dir| dir.join(NVML).exists());
            (
                libraries.with_context(|| format!("{} has no {NVML}", root.display()))?,
                vec![root.join("usr/bin"), root.join("bin")],
            )
        };
        let smi = programs
            .iter()
            .map(|dir| dir.join("nvidia-smi"))
            .find(|path| path.exists());
        Ok(Self {
            nvml: libraries.join(NVML),
            cuda: libraries.join(CUDA),
            smi: smi.context("nvidia-smi is not installed, and the check compares with it")?,
            root,
        })
    }

    /// What a child needs in its environment: NVIDIA's programs load more libraries by name.
    pub fn library_path(&self) -> Option<(&'static str, PathBuf)> {
        const VARIABLE: &str = "LD_LIBRARY_PATH";
        let own = self.nvml.parent().filter(|dir| dir.is_absolute());
        let path = own
            .map(Path::to_owned)
            .or_else(|| env::var_os(VARIABLE).map(PathBuf::from));
        Some((VARIABLE, path?))
    }
}
