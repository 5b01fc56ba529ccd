//! A GPU's or a MIG device's names and memory.

use crate::board::{Gpu, Process};
use crate::calls::export;
use crate::ffi::{Array, Error, Out, Outcome, padded, struct_version};
use crate::gauges::value;
use crate::processes::entries;
use crate::session::{Call, Handle};
use crate::values::Key;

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

fn memory(call: &Call, device: Handle) -> Outcome<MemoryV2> {
    let (total, reserved, used) = match call.gpu_or_mig(device)? {
        (gpu, None) => (
            gpu.memory_total,
            gpu.memory_reserved,
            value(gpu, Key::MemoryUsedBytes)?,
        ),
        (gpu, Some(mig)) => {
            // Compute instances share the memory of their GPU instance.
            let processes = entries(gpu, Process::COMPUTE | Process::GRAPHICS).into_iter();
            let inside = processes.filter(|process| process.gpu_instance == mig.gpu_instance);
            let bytes: u64 = inside.map(|process| process.bytes).sum();
            (mig.memory_total, 0, mig.memory_overhead + bytes)
        }
    };
    Ok(MemoryV2 {
        version: struct_version::<MemoryV2>(2),
        total,
        reserved,
        free: total.saturating_sub(reserved + used),
        used,
    })
}

export! {
    fn nvmlDeviceGetName(call, device: Handle, text: Array, capacity: u32) {
        let (gpu, mig) = call.gpu_or_mig(device)?;
        text.fill_text(capacity, mig.map_or(&gpu.name, |mig| &mig.name).bytes())
    }

    fn nvmlDeviceGetUUID(call, device: Handle, text: Array, capacity: u32) {
        let (gpu, mig) = call.gpu_or_mig(device)?;
        text.fill_text(capacity, mig.map_or(&gpu.uuid, |mig| &mig.uuid).bytes())
    }

    fn nvmlDeviceGetMinorNumber(call, device: Handle, minor: Out<u32>) {
        minor.set(call.gpu(device)?.minor)
    }

    fn nvmlDeviceGetIndex(call, device: Handle, index: Out<u32>) {
        let (gpu, mig) = call.gpu_or_mig(device)?;
        index.set(mig.map_or(gpu.index, |mig| mig.slot))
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
        let MemoryV2 { total, reserved, free, used, .. } = memory(&call, device)?;
        info.set(Memory { total, free, used: used + reserved })
    }

    fn nvmlDeviceGetMemoryInfo_v2(call, device: Handle, info: Out<MemoryV2>) {
        let memory = memory(&call, device)?;
        if info.get()?.version != memory.version {
            return Err(Error::ArgumentVersionMismatch);
        }
        info.set(memory)
    }
}
