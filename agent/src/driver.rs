//! What lies under `--driver-root`: the device files, the library and the module's version.

use std::{
    collections::BTreeMap,
    env::consts::ARCH,
    fs::{self, Metadata},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use gpuledger_ebpf::{DriverFile, FileId, NO_GPU, interface};

use crate::observation::{Gpu, PciAddress};

pub const LIBRARY: &str = "libnvidia-ml.so.1";

pub type DriverFiles = BTreeMap<FileId, DriverFile>;

/// The numbers of a driver version, such as `[550, 54, 14]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub [u32; 3]);

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let numbers: Vec<u32> = text
            .split('.')
            .map(|part| part.parse().ok())
            .collect::<Option<_>>()?;
        match numbers[..] {
            [major, minor] => Some(Self([major, minor, 0])),
            [major, minor, patch] => Some(Self([major, minor, patch])),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct DriverRoot(pub PathBuf);

impl DriverRoot {
    pub fn files(&self) -> DriverFiles {
        let entries = fs::read_dir(self.0.join("dev"))
            .into_iter()
            .flatten()
            .flatten();
        let files = entries.filter_map(|entry| {
            let file = match entry.file_name().to_str()?.strip_prefix("nvidia")? {
                "ctl" => DriverFile {
                    interface: interface::RESOURCE_MANAGER,
                    minor: NO_GPU,
                },
                "-uvm" | "-uvm-tools" => DriverFile {
                    interface: interface::UVM,
                    minor: NO_GPU,
                },
                rest => rest.parse().map_or(
                    DriverFile {
                        interface: interface::OTHER,
                        minor: NO_GPU,
                    },
                    |minor| DriverFile {
                        interface: interface::RESOURCE_MANAGER,
                        minor,
                    },
                ),
            };
            let metadata = fs::metadata(entry.path())
                .ok()
                .filter(|metadata| !metadata.is_dir())?;
            // A node that is masked with /dev/null would make every program a GPU user.
            let is_masked =
                metadata.file_type().is_char_device() && libc::major(metadata.rdev()) == 1;
            (!is_masked).then(|| (file_id(&metadata), file))
        });
        files.collect()
    }

    /// The loaded module's version, as text.
    pub fn version(&self) -> Option<String> {
        let text = fs::read_to_string(self.0.join("proc/driver/nvidia/version")).ok()?;
        let words = text.lines().next()?.split_whitespace();
        words
            .into_iter()
            .find(|word| Version::parse(word).is_some())
            .map(str::to_owned)
    }

    /// Every copy of NVML that is there, in the order in which to try them.
    pub fn libraries(&self) -> Vec<PathBuf> {
        let multiarch = format!("usr/lib/{ARCH}-linux-gnu");
        let debian = format!("{multiarch}/nvidia/current");
        // GKE's driver root has just `lib64`.
        [
            &debian,
            &multiarch,
            "usr/lib64",
            "usr/lib",
            "lib64",
            "usr/lib/wsl/lib",
        ]
        .map(|directory| self.0.join(directory).join(LIBRARY))
        .into_iter()
        .filter(|path| path.exists())
        .collect()
    }

    /// The GPUs as the module lists them. Reading this calls into the driver, and can hang.
    pub fn gpus(&self) -> Vec<Gpu> {
        let entries = fs::read_dir(self.0.join("proc/driver/nvidia/gpus"))
            .into_iter()
            .flatten()
            .flatten();
        entries
            .filter_map(|entry| self.gpu(&entry.path()))
            .collect()
    }

    fn gpu(&self, directory: &Path) -> Option<Gpu> {
        let text = fs::read_to_string(directory.join("information")).ok()?;
        let field = |name| {
            text.lines()
                .find_map(|line| line.strip_prefix(name))
                .map(str::trim)
        };
        Some(Gpu {
            // It is all question marks until the GPU has been started once.
            uuid: field("GPU UUID:")
                .filter(|uuid| !uuid.contains('?'))?
                .into(),
            index: None,
            minor: field("Device Minor:").and_then(|minor| minor.parse().ok()),
            pci: field("Bus Location:").and_then(PciAddress::parse),
            model: field("Model:").map(str::to_owned),
            driver_version: self.version(),
            numa_node: None,
        })
    }
}

/// A container has its own nodes for the same devices, so a device is known by its number.
pub fn file_id(metadata: &Metadata) -> FileId {
    let in_kernel = |device| u64::from(libc::major(device)) << 20 | u64::from(libc::minor(device));
    if metadata.file_type().is_char_device() {
        FileId {
            device: in_kernel(metadata.rdev()),
            inode: 0,
        }
    } else {
        FileId {
            device: in_kernel(metadata.dev()),
            inode: metadata.ino(),
        }
    }
}
