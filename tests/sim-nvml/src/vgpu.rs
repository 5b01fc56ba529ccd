//! Virtual GPUs: a host's view of its guests, and a guest's licence.

use crate::board::{Gpu, Process};
use crate::calls::export;
use crate::ffi::{Array, Error, Out, Outcome, padded};
use crate::processes::{Entry, entries};
use crate::sampling::averages;
use crate::session::{Call, Handle};
use crate::values::Key;

#[repr(C)]
struct Utilization {
    instance: u32,
    unix_us: u64,
    /// SM, memory, encoder and decoder: unions, of which only the `unsigned int` is used.
    percent: [[u32; 2]; 4],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Feature {
    code: u32,
    is_licensed: u32,
    license_info: [u8; 128],
    product: [u8; 128],
    is_enabled: u32,
    /// All zero for a date that is not available.
    expiry: [u32; 4],
}

#[repr(C)]
struct Features {
    is_supported: i32,
    count: u32,
    features: [Feature; 3],
}

pub fn is_host(gpu: &Gpu) -> bool {
    gpu.values.get(Key::Virtualization) == Some(3) // NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU
}

fn active(gpu: &Gpu) -> Outcome<Vec<u32>> {
    if !is_host(gpu) {
        return Err(Error::NotSupported);
    }
    Ok(entries(gpu, Process::VGPU)
        .iter()
        .map(|guest| guest.id)
        .collect())
}

fn guest(call: &Call, instance: u32) -> Outcome<Entry> {
    if instance == 0 {
        return Err(Error::InvalidArgument);
    }
    let mut guests = call
        .gpus()?
        .iter()
        .flat_map(|gpu| entries(gpu, Process::VGPU));
    guests
        .find(|guest| guest.id == instance)
        .ok_or(Error::NotFound)
}

export! {
    fn nvmlDeviceGetActiveVgpus(call, device: Handle, count: Out<u32>, instances: Array) {
        let active = active(call.gpu(device)?)?;
        let capacity = count.get()?;
        count.set(active.len() as u32)?;
        instances.fill(capacity, &active)
    }

    fn nvmlDeviceGetVgpuUtilization(
        call, device: Handle, cursor: u64, value_type: Out<u32>, count: Out<u32>, out: Array
    ) {
        let gpu = call.gpu(device)?;
        let active = active(gpu)?;
        let capacity = if out.is_null() { 0 } else { count.get()? };
        if capacity == 0 && !out.is_null() {
            return Err(Error::InvalidArgument);
        }
        value_type.set(1)?; // NVML_VALUE_TYPE_UNSIGNED_INT
        count.set(active.len() as u32)?;
        if active.len() > capacity as usize {
            return Err(Error::InsufficientSize);
        }
        if active.is_empty() {
            return Ok(());
        }
        // Unlike processes, idle guests have a row too, and those that have gone have none.
        let (newest_us, averages) = averages(gpu, cursor).ok_or(Error::NotFound)?;
        let row = |instance| {
            let average = averages.iter().find(|average| average.owner == instance);
            let percent = average.map_or([0; 4], |average| average.percent);
            Utilization { instance, unix_us: newest_us, percent: percent.map(|one| [one, 0]) }
        };
        out.fill(capacity, &Vec::from_iter(active.into_iter().map(row)))
    }

    fn nvmlVgpuInstanceGetVmID(call, instance: u32, text: Array, capacity: u32, kind: Out<u32>) {
        let id = guest(&call, instance)?.vm_id;
        kind.set(1)?; // NVML_VGPU_VM_ID_UUID
        text.fill_text(capacity, &id)
    }

    fn nvmlVgpuInstanceGetFbUsage(call, instance: u32, bytes: Out<u64>) {
        bytes.set(guest(&call, instance)?.bytes)
    }

    fn nvmlDeviceGetGridLicensableFeatures_v4(call, device: Handle, out: Out<Features>) {
        let licensed = call.gpu(device)?.values.get(Key::Licensed);
        let none = Feature {
            code: 0,
            is_licensed: 0,
            license_info: [0; 128],
            product: [0; 128],
            is_enabled: 0,
            expiry: [0; 4],
        };
        let first = licensed.map_or(none, |licensed| Feature {
            code: 4, // NVML_GRID_LICENSE_FEATURE_CODE_COMPUTE
            is_licensed: licensed as u32,
            product: padded("NVIDIA Virtual Compute Server"),
            is_enabled: 1,
            ..none
        });
        let is_supported = licensed.is_some();
        out.set(Features {
            is_supported: is_supported.into(),
            count: is_supported.into(),
            features: [first, none, none],
        })
    }
}
