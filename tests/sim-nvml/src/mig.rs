//! MIG devices: finding them, and what they say of themselves.

use std::sync::atomic::Ordering::Relaxed;

use crate::board::{Gpu, MIG_SLOTS, MigDevice};
use crate::calls::export;
use crate::ffi::{Error, Out, Outcome};
use crate::gauges::value;
use crate::session::{Call, Handle};
use crate::values::Key;

/// A MIG device's handle is its parent's, with its slot plus one above this many bits. So a handle
/// outlives its device, and may come to mean another, as `nvml.h` warns.
const SLOT_SHIFT: u32 = 8;

#[repr(C)]
struct Attributes {
    multiprocessors: u32,
    copy_engines: u32,
    decoders: u32,
    encoders: u32,
    jpeg_engines: u32,
    optical_flow_engines: u32,
    slices: u32,
    compute_slices: u32,
    memory_mib: u64,
}

fn parent(handle: Handle) -> Handle {
    handle % (1 << SLOT_SHIFT)
}

pub fn present(gpu: &Gpu) -> impl Iterator<Item = &MigDevice> {
    let all = &gpu.mig_devices[..gpu.mig_device_count as usize];
    all.iter().filter(|device| device.exists.load(Relaxed) != 0)
}

fn in_slot(gpu: &Gpu, slot: usize) -> Option<&MigDevice> {
    present(gpu).find(|device| device.slot as usize == slot)
}

pub fn is_enabled(gpu: &Gpu) -> bool {
    gpu.values.get(Key::MigMode) == Some(1)
}

impl Call {
    /// For the calls that take either kind of handle.
    pub fn gpu_or_mig(
        &self,
        handle: Handle,
    ) -> Outcome<(&'static Gpu, Option<&'static MigDevice>)> {
        let gpu = self.gpu(parent(handle))?;
        let slot = (handle >> SLOT_SHIFT).checked_sub(1);
        let device = slot.map(|slot| in_slot(gpu, slot).ok_or(Error::InvalidArgument));
        Ok((gpu, device.transpose()?))
    }

    fn mig(&self, handle: Handle) -> Outcome<&'static MigDevice> {
        self.gpu_or_mig(handle)?.1.ok_or(Error::NotSupported)
    }
}

export! {
    fn nvmlDeviceGetMigMode(call, device: Handle, current: Out<u32>, pending: Out<u32>) {
        let mode = value(call.gpu(device)?, Key::MigMode)? as u32;
        current.set(mode)?;
        pending.set(mode)
    }

    fn nvmlDeviceGetMaxMigDeviceCount(call, device: Handle, count: Out<u32>) {
        count.set(if is_enabled(call.gpu(device)?) { MIG_SLOTS } else { 0 })
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(call, device: Handle, slot: u32, mig: Out<Handle>) {
        let gpu = call.gpu(device)?;
        if !is_enabled(gpu) {
            return Err(Error::NotSupported);
        }
        if slot >= MIG_SLOTS {
            return Err(Error::InvalidArgument);
        }
        in_slot(gpu, slot as usize).ok_or(Error::NotFound)?;
        mig.set(device | (slot as usize + 1) << SLOT_SHIFT)
    }

    fn nvmlDeviceIsMigDeviceHandle(call, device: Handle, is_mig: Out<u32>) {
        is_mig.set(call.gpu_or_mig(device)?.1.is_some().into())
    }

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(call, mig: Handle, device: Out<Handle>) {
        call.mig(mig)?;
        device.set(parent(mig))
    }

    fn nvmlDeviceGetGpuInstanceId(call, mig: Handle, id: Out<u32>) {
        id.set(call.mig(mig)?.gpu_instance)
    }

    fn nvmlDeviceGetComputeInstanceId(call, mig: Handle, id: Out<u32>) {
        id.set(call.mig(mig)?.compute_instance)
    }

    fn nvmlDeviceGetAttributes_v2(call, mig: Handle, attributes: Out<Attributes>) {
        let &MigDevice { slices, compute_slices, memory_total, .. } = call.mig(mig)?;
        attributes.set(Attributes {
            // An H100's.
            multiprocessors: match compute_slices {
                3 => 60,
                7 => 132,
                other => 16 * other,
            },
            copy_engines: slices,
            decoders: slices,
            encoders: 0,
            jpeg_engines: slices,
            optical_flow_engines: 0,
            slices,
            compute_slices,
            memory_mib: memory_total >> 20,
        })
    }
}
