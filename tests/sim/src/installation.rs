//! The driver's plain files under the driver root: its part of `/proc`, and the NVML library.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use gpuledger_sim_nvml::board::{self, Board, Fault, Gpu, Mapping, Text};
use gpuledger_sim_nvml::calls;

use crate::abi::Version;
use crate::hardware::Card;
use crate::scenario::{Effect, Kind, Scenario};
use crate::symbols;

pub fn write_proc(root: &Path, driver: &str, cards: &[Card]) -> Result<()> {
    let proc = root.join("proc/driver/nvidia");
    fs::create_dir_all(proc.join("gpus"))?;
    let version = format!(
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {driver}  Release Build  \
         (builder@simulator)  Mon Jan  1 00:00:00 UTC 2024\n\
         GCC version:  gcc version 12.2.0 (Debian 12.2.0-14) \n"
    );
    fs::write(proc.join("version"), version)?;
    for card in cards.iter().filter(|card| card.is_listed()) {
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
        if symbols::lacks(version, name)
            || scenario.nvml.missing.iter().any(|missing| missing == name)
        {
            symbols::hide(&mut image, name);
        }
    }
    let directory = root.join("usr/lib/x86_64-linux-gnu");
    fs::create_dir_all(&directory)?;
    fs::write(directory.join("libnvidia-ml.so.1"), image)?;
    let fill = |board: &mut Board| describe(board, scenario, version, cards);
    Ok(Mapping::create(&directory.join(board::FILE_NAME), fill)?)
}

fn describe(board: &mut Board, scenario: &Scenario, version: Version, cards: &[Card]) {
    board.driver_version = Text::new(&scenario.driver);
    board.driver = [version.0, version.1];
    board.wide_v2_rows = scenario.nvml.wide_v2_rows.into();
    board.wide_v3_rows = (Version(535, 43)..=Version(535, 86))
        .contains(&version)
        .into();
    board.quiet_when_idle = scenario.nvml.quiet_when_idle.into();
    board.gpu_count = cards.iter().filter(|card| card.is_listed()).count() as u32;
    for card in cards {
        describe_card(&mut board.gpus[card.index as usize], card, version);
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

fn describe_card(gpu: &mut Gpu, card: &Card, version: Version) {
    let spec = &card.spec;
    gpu.name = Text::new(&spec.model);
    gpu.uuid = Text::new(&card.uuid_text());
    gpu.index = card.index;
    gpu.minor = card.minor;
    gpu.bus = card.bus.into();
    gpu.pci_device_id = spec.pci_device_id.into();
    gpu.memory_total = spec.memory_mib << 20;
    gpu.memory_reserved = spec.reserved_mib << 20;
    gpu.sample_period_us = spec.sample_period.as_micros() as u32;
    gpu.has_process_rows = spec.process_rows.into();
    gpu.has_process_memory = spec.process_memory.into();
    let can_have_gpm =
        spec.kind == Kind::Datacenter && !symbols::lacks(version, "nvmlGpmSampleGet");
    gpu.has_gpm = (spec.gpm && can_have_gpm).into();
    gpu.gpm_missing = spec.gpm_missing.iter().fold(0, |mask, id| mask | 1 << id);
    gpu.mig_device_count = spec.instances.len() as u32;
    for (position, (device, plan)) in gpu.mig_devices.iter_mut().zip(&spec.instances).enumerate() {
        device.name = Text::new(&format!("{} MIG {}", spec.model, plan.profile.text));
        device.uuid = Text::new(&card.instance_uuid_text(position));
        device.slot = plan.slot;
        device.gpu_instance = plan.id;
        device.compute_instance = plan.compute_id;
        device.slices = plan.profile.slices;
        device.compute_slices = plan.profile.compute_slices;
        device.memory_total = plan.memory_bytes();
        device.memory_overhead = plan.overhead_mib << 20;
    }
}
