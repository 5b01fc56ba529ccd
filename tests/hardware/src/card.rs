//! Chooses a card that nobody is using.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use nvml_wrapper::enum_wrappers::device::{ComputeMode, GpuVirtualizationMode};
use nvml_wrapper::{Device, Nvml};

use crate::nvml;

/// The kernel gives the first pid namespace this number on every machine.
const HOST_PID_NAMESPACE: &str = "pid:[4026531836]";
/// Both workers' memory, and their contexts.
const NEEDED_MIB: u64 = 1536;

pub struct Card<'a> {
    pub device: Device<'a>,
    pub uuid: String,
    pub model: String,
}

pub fn choose<'a>(nvml: &'a Nvml, wanted: Option<&str>) -> Result<Card<'a>> {
    ensure!(
        fs::read_link("/proc/self/ns/pid")?.as_os_str() == HOST_PID_NAMESPACE,
        "outside the host's pid namespace NVML hides other users of a card: \
         run this on the host, or in a container with --pid=host"
    );
    let count = nvml.device_count()?;
    ensure!(
        count > 0,
        "no NVIDIA GPU: the driver is loaded, but counts none"
    );
    let indices = match wanted {
        None => 0..count,
        Some(wanted) => {
            let index = wanted
                .parse()
                .ok()
                .or_else(|| nvml.device_by_uuid(wanted).ok()?.index().ok());
            let index = index.filter(|&index| index < count).with_context(|| {
                format!("there is no GPU {wanted}; `nvidia-smi -L` lists the indices and UUIDs")
            })?;
            index..index + 1
        }
    };
    let mut refusals = String::new();
    for index in indices {
        match free_card(nvml, index) {
            Ok(card) => return Ok(card),
            Err(why) => refusals += &format!("\n  GPU {index}: {why:#}"),
        }
    }
    bail!("the check needs a whole card to itself, and has started nothing:{refusals}")
}

/// A card that lacks a mode doesn't answer the question about it, which is as good as off.
fn free_card(nvml: &Nvml, index: u32) -> Result<Card<'_>> {
    let device = nvml.device_by_index(index)?;
    ensure!(
        !device.mig_mode().is_ok_and(|mode| mode.current != 0),
        "it is in MIG mode"
    );
    ensure!(
        !matches!(
            device.virtualization_mode(),
            Ok(GpuVirtualizationMode::HostVgpu)
        ),
        "it serves vGPUs"
    );
    let holders = nvml::holders(&device).context("cannot tell who uses it")?;
    let pids: Vec<_> = holders.keys().map(u32::to_string).collect();
    ensure!(pids.is_empty(), "it is in use by pid {}", pids.join(", "));
    ensure!(
        comes_to_rest(&device),
        "it is busy, though it lists no process"
    );
    if let Ok(mode) = device.compute_mode() {
        ensure!(
            mode == ComputeMode::Default,
            "its compute mode, {mode:?}, forbids two contexts"
        );
    }
    if let Ok(memory) = device.memory_info() {
        ensure!(
            memory.free >> 20 >= NEEDED_MIB,
            "it has under {NEEDED_MIB} MiB free"
        );
    }
    Ok(Card {
        uuid: device.uuid()?,
        model: device.name()?,
        device,
    })
}

/// A card that our own call has just woken is busy for a moment, scrubbing its memory.
fn comes_to_rest(device: &Device) -> bool {
    (0..20).any(|attempt| {
        if attempt > 0 {
            thread::sleep(Duration::from_millis(250));
        }
        !device.utilization_rates().is_ok_and(|rates| rates.gpu > 0)
    })
}
