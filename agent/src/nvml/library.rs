//! Loads NVML, and reads a card through it.

use std::{collections::BTreeMap, path::Path};

use nvml_wrapper::{Device, Nvml, enum_wrappers::device::TemperatureSensor, error::NvmlError};

use super::{
    protocol::{Problem, RawReading, Read},
    raw,
};
use crate::{
    driver::{DriverRoot, Version},
    observation::{Absence, Gauges, Gpu, Known, Memory, PciAddress},
};

pub struct Library {
    nvml: Nvml,
    driver_version: Option<String>,
    pub cards: u32,
}

pub struct Devices<'a> {
    library: &'a Library,
    by_index: BTreeMap<u32, Device<'a>>,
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

    pub fn devices(&self) -> Devices<'_> {
        Devices {
            library: self,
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
        };
        self.by_index.insert(index, device);
        Ok(gpu)
    }

    /// `None` for a card that has not been described.
    pub fn read(&self, read: &Read) -> Option<RawReading> {
        let device = self.by_index.get(&read.index)?;
        // Read first: if this shows work, the samples read after it must show that work too.
        let percent_now = known(device.utilization_rates()).map(|rates| rates.gpu);
        let samples = raw::samples(device, read.cursor_micros);
        let rows = raw::rows(device, read.cursor_micros);
        let memory = known(device.memory_info())
            .map(|memory| Memory {
                used_bytes: memory.used,
                total_bytes: memory.total,
            })
            .or_else(|_| raw::memory_v1(device));
        let gauges = Gauges {
            energy_millijoules: known(device.total_energy_consumption()),
            power_milliwatts: known(device.power_usage()),
            temperature_celsius: known(device.temperature(TemperatureSensor::Gpu)),
            memory,
        };
        let version = self
            .library
            .driver_version
            .as_deref()
            .and_then(Version::parse);
        let unchanged = read.skip_list_at_bytes == Some(memory.map(|memory| memory.used_bytes));
        let holders = (!unchanged).then(|| raw::holders(device, version));
        Some(RawReading {
            percent_now,
            samples,
            rows,
            holders,
            gauges,
        })
    }
}

pub fn known<T>(result: Result<T, NvmlError>) -> Known<T> {
    /// `NVML_ERROR_ARGUMENT_VERSION_MISMATCH`, which nvml-wrapper has no name for.
    const VERSION_MISMATCH: u32 = 25;
    result.map_err(|error| match error {
        NvmlError::NotSupported
        | NvmlError::FunctionNotFound
        | NvmlError::FailedToLoadSymbol(_)
        | NvmlError::UnexpectedVariant(VERSION_MISMATCH) => Absence::NotSupported,
        NvmlError::NoPermission => Absence::NoPermission,
        NvmlError::GpuLost | NvmlError::ResetRequired => Absence::GpuLost,
        _ => Absence::Failed,
    })
}
