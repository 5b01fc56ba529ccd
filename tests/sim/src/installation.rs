//! The driver's plain files under the driver root: its part of `/proc`, and the NVML library.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use gpuledger_sim_nvml::board::{self, Board, Fault, Mapping, Text};
use gpuledger_sim_nvml::calls;

use crate::abi::Version;
use crate::hardware::Card;
use crate::scenario::{Effect, Scenario};

pub fn write_proc(root: &Path, driver: &str, cards: &[Card]) -> Result<()> {
    let proc = root.join("proc/driver/nvidia");
    fs::create_dir_all(proc.join("gpus"))?;
    let version = format!(
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {driver}  Release Build  \
         (builder@simulator)  Mon Jan  1 00:00:00 UTC 2024\n\
         GCC version:  gcc version 12.2.0 (Debian 12.2.0-14) \n"
    );
    fs::write(proc.join("version"), version)?;
    for card in cards {
        let (model, uuid, address) = (&card.spec.model, card.uuid_text(), card.pci_address());
        let (irq, minor) = (120 + card.index, card.minor);
        let information = format!(
            "Model: \t\t {model}\nIRQ:   \t\t {irq}\nGPU UUID: \t {uuid}\n\
             Video BIOS: \t 96.00.74.00.01\nBus Type: \t PCIe\nDMA Size: \t 52 bits\n\
             DMA Mask: \t 0xfffffffffffff\nBus Location: \t {address}\nDevice Minor: \t {minor}\n\
             GPU Firmware: \t {driver}\nGPU Excluded:\t No\n"
        );
        let directory = proc.join("gpus").join(address);
        fs::create_dir(&directory)?;
        fs::write(directory.join("information"), information)?;
    }
    Ok(())
}

/// Copies the library into place, and makes the board beside it.
pub fn install_nvml(
    root: &Path,
    library: &Path,
    scenario: &Scenario,
    cards: &[Card],
) -> Result<Mapping> {
    let version = Version::parse(&scenario.driver)?;
    let mut image = fs::read(library).with_context(|| format!("reading {}", library.display()))?;
    for name in calls::NAMES {
        if lacks(version, name) || scenario.nvml.missing.iter().any(|missing| missing == name) {
            hide_symbol(&mut image, name);
        }
    }
    let directory = root.join("usr/lib/x86_64-linux-gnu");
    fs::create_dir_all(&directory)?;
    fs::write(directory.join("libnvidia-ml.so.1"), image)?;
    let fill = |board: &mut Board| describe(board, scenario, version, cards);
    Ok(Mapping::create(&directory.join(board::FILE_NAME), fill)?)
}

fn lacks(version: Version, symbol: &str) -> bool {
    match symbol {
        "nvmlDeviceGetProcessesUtilizationInfo" => version.0 < 550,
        "nvmlDeviceGetMemoryInfo_v2" => version.0 < 510,
        _ if symbol.ends_with("Processes_v3") => version.0 < 510 || version == Version(535, 98),
        _ => false,
    }
}

/// Misspells the name in the string table, so that the loader's comparison fails.
fn hide_symbol(image: &mut [u8], name: &str) {
    let entry = format!("\0{name}\0");
    while let Some(at) = memchr::memmem::find(image, entry.as_bytes()) {
        image[at + 1] = b'_';
    }
}

fn describe(board: &mut Board, scenario: &Scenario, version: Version, cards: &[Card]) {
    board.driver_version = Text::new(&scenario.driver);
    board.wide_rows = (Version(535, 43)..=Version(535, 86))
        .contains(&version)
        .into();
    board.quiet_when_idle = scenario.nvml.quiet_when_idle.into();
    board.gpu_count = cards.len() as u32;
    for card in cards {
        let gpu = &mut board.gpus[card.index as usize];
        gpu.name = Text::new(&card.spec.model);
        gpu.uuid = Text::new(&card.uuid_text());
        gpu.minor = card.minor;
        gpu.bus = card.bus.into();
        gpu.pci_device_id = card.spec.pci_device_id.into();
        gpu.memory_total = card.spec.memory_mib << 20;
        gpu.memory_reserved = card.spec.reserved_mib << 20;
    }
    board.fault_count = scenario.nvml.faults.len() as u32;
    let micros = |time: Duration| time.as_micros() as i64;
    for (slot, fault) in board.faults.iter_mut().zip(&scenario.nvml.faults) {
        *slot = Fault {
            call: calls::position(&fault.call).expect("the scenario was checked") as u32,
            gpu: fault.gpu.map_or(Fault::ALL_GPUS, |gpu| cards[gpu].index),
            effect: match fault.effect {
                Effect::Hang => Fault::HANG,
                Effect::Crash => Fault::CRASH,
                Effect::NotSupported => Fault::NOT_SUPPORTED,
                Effect::Garbage => Fault::GARBAGE,
            },
            from_us: fault.from.map_or(i64::MIN, micros),
            until_us: fault.until.map_or(i64::MAX, micros),
        };
    }
}
