//! NVIDIA's library, and every call to it. All of this runs in the child.

mod card;
mod gpm;
mod holders;
mod mig;
mod raw;
mod samples;
mod vgpu;
mod vitals;
mod xids;

use std::{collections::BTreeMap, path::Path};

use nvml_wrapper::{Device, Nvml, error::NvmlError};

use self::{
    card::Card,
    raw::{get, known, or_else, symbol},
};
use super::protocol::{Problem, RawReading, Read};
use crate::{
    driver::{DriverRoot, Version},
    observation::{Gpu, Known, Memory, PciAddress},
};

pub struct Library {
    nvml: Nvml,
    driver_version: Option<String>,
    pub cards: u32,
}

pub struct Devices<'a> {
    library: &'a Library,
    use_gpm: bool,
    by_index: BTreeMap<u32, Card<'a>>,
}

impl Library {
    /// A host in the middle of an upgrade may have several copies, of which one fits the module.
    pub fn load(root: &DriverRoot) -> Result<Self, Problem> {
        let mut first_problem = None;
        for path in root.libraries() {
            match Self::load_from(&path) {
                Ok(library) => return Ok(library),
                Err(problem) => first_problem = first_problem.or(Some(problem)),
            }
        }
        Err(first_problem.unwrap_or(Problem::NoLibrary))
    }

    fn load_from(path: &Path) -> Result<Self, Problem> {
        let problem = |error| match error {
            NvmlError::DriverNotLoaded => Problem::DriverNotLoaded,
            NvmlError::NoPermission => Problem::NoPermission,
            NvmlError::LibRmVersionMismatch => Problem::VersionMismatch,
            other => Problem::Other(format!(
                "{}: {:#}",
                path.display(),
                anyhow::Error::new(other)
            )),
        };
        // nvml-wrapper's drop panics where the library has no nvmlShutdown.
        let nvml = std::mem::ManuallyDrop::new(
            Nvml::builder()
                .lib_path(path.as_os_str())
                .init()
                .map_err(problem)?,
        );
        let cards = nvml.device_count().map_err(problem)?;
        let driver_version = nvml.sys_driver_version().ok();
        Ok(Self {
            nvml: std::mem::ManuallyDrop::into_inner(nvml),
            driver_version,
            cards,
        })
    }

    pub fn devices(&self, use_gpm: bool) -> Devices<'_> {
        Devices {
            library: self,
            use_gpm,
            by_index: BTreeMap::new(),
        }
    }
}

impl Devices<'_> {
    pub fn describe(&mut self, index: u32) -> Result<Gpu, String> {
        let device = self
            .library
            .nvml
            .device_by_index(index)
            .map_err(|error| error.to_string())?;
        let gpu = Gpu {
            uuid: device.uuid().map_err(|error| error.to_string())?.into(),
            index: Some(index),
            minor: device.minor_number().ok(),
            pci: device.pci_info().ok().and_then(|pci| {
                let (bus, device) = (pci.bus.try_into().ok()?, pci.device.try_into().ok()?);
                Some(PciAddress {
                    domain: pci.domain,
                    bus,
                    device,
                })
            }),
            model: device.name().ok(),
            driver_version: self.library.driver_version.clone(),
            numa_node: None,
        };
        let version = gpu.driver_version.as_deref().and_then(Version::parse);
        self.by_index
            .insert(index, Card::open(device, version, self.use_gpm));
        Ok(gpu)
    }

    /// `None` for a card that has not been described.
    pub fn read(&mut self, read: &Read) -> Option<RawReading> {
        Some(self.by_index.get_mut(&read.index)?.read(read))
    }
}

/// Of a card or a MIG instance. Drivers before 510 lack the call that nvml-wrapper makes.
fn memory(device: &Device) -> Known<Memory> {
    let newer = known(device.memory_info()).map(|memory| Memory {
        used_bytes: memory.used,
        free_bytes: memory.free,
        total_bytes: memory.total,
        reserved_bytes: Some(memory.reserved),
    });
    let memory = or_else(newer, || {
        let call = symbol(&device.nvml().lib().nvmlDeviceGetMemoryInfo)?;
        // SAFETY: the handle is live, and the structure is plain numbers.
        let memory = unsafe { get(|memory| call(device.handle(), memory)) }?;
        Ok(Memory {
            used_bytes: memory.used,
            free_bytes: memory.free,
            total_bytes: memory.total,
            reserved_bytes: None,
        })
    })?;
    vitals::above_zero(Ok(memory.total_bytes)).map(|_| memory)
}
