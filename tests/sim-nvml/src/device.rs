//! A GPU's names and gauges.

use std::sync::atomic::Ordering::Relaxed;

use crate::board::Gpu;
use crate::calls::export;
use crate::ffi::{Array, Error, Out, struct_version};
use crate::sampling::newest;
use crate::session::Handle;

#[repr(C)]
struct PciInfo {
    bus_id_legacy: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    device_id: u32,
    subsystem_id: u32,
    bus_id: [u8; 32],
}

#[repr(C)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

fn memory(gpu: &Gpu) -> MemoryV2 {
    let (total, reserved) = (gpu.memory_total, gpu.memory_reserved);
    let used = gpu.memory_used.load(Relaxed);
    let free = total.saturating_sub(reserved + used);
    MemoryV2 {
        version: struct_version::<MemoryV2>(2),
        total,
        reserved,
        free,
        used,
    }
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

export! {
    fn nvmlDeviceGetName(call, device: Handle, text: Array, capacity: u32) {
        text.fill_text(capacity, call.gpu(device)?.name.bytes())
    }

    fn nvmlDeviceGetUUID(call, device: Handle, text: Array, capacity: u32) {
        text.fill_text(capacity, call.gpu(device)?.uuid.bytes())
    }

    fn nvmlDeviceGetMinorNumber(call, device: Handle, minor: Out<u32>) {
        minor.set(call.gpu(device)?.minor)
    }

    fn nvmlDeviceGetIndex(call, device: Handle, index: Out<u32>) {
        call.gpu(device)?;
        index.set(device as u32 - 1)
    }

    fn nvmlDeviceGetPciInfo_v3(call, device: Handle, info: Out<PciInfo>) {
        let &Gpu { bus, pci_device_id, .. } = call.gpu(device)?;
        info.set(PciInfo {
            bus_id_legacy: padded(&format!("0000:{bus:02X}:00.0")),
            domain: 0,
            bus,
            device: 0,
            device_id: pci_device_id << 16 | 0x10de,
            subsystem_id: 0x10de,
            bus_id: padded(&format!("00000000:{bus:02X}:00.0")),
        })
    }

    fn nvmlDeviceGetMemoryInfo(call, device: Handle, info: Out<Memory>) {
        let MemoryV2 { total, reserved, free, used, .. } = memory(call.gpu(device)?);
        info.set(Memory { total, free, used: used + reserved })
    }

    fn nvmlDeviceGetMemoryInfo_v2(call, device: Handle, info: Out<MemoryV2>) {
        let memory = memory(call.gpu(device)?);
        if info.get()?.version != memory.version {
            return Err(Error::ArgumentVersionMismatch);
        }
        info.set(memory)
    }

    fn nvmlDeviceGetPowerUsage(call, device: Handle, milliwatts: Out<u32>) {
        milliwatts.set(newest(call.gpu(device)?).power_mw)
    }

    fn nvmlDeviceGetTotalEnergyConsumption(call, device: Handle, millijoules: Out<u64>) {
        millijoules.set(call.gpu(device)?.energy_mj.load(Relaxed))
    }

    fn nvmlDeviceGetTemperature(call, device: Handle, sensor: u32, celsius: Out<u32>) {
        let gpu = call.gpu(device)?;
        if sensor != 0 {
            return Err(Error::InvalidArgument);
        }
        celsius.set(32 + newest(gpu).busy * 2 / 5)
    }
}
