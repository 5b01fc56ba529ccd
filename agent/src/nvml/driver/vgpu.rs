//! A vGPU host's guests. In holders and rows, a vGPU's id stands in the place of a pid.

use std::ffi::CStr;

use nvml_wrapper::Device;
use nvml_wrapper_sys::bindings::*;

use super::raw::{fill, get, percent, symbol};
use crate::{
    nvml::protocol::{Guest, StampedRow},
    observation::{Holder, Known, Mode, Row},
};

pub fn mode(device: &Device) -> Mode {
    let mode = symbol(&device.nvml().lib().nvmlDeviceGetVirtualizationMode).and_then(|call| {
        // SAFETY: the handle is live, and the pointer is to a number.
        unsafe { get(|mode| call(device.handle(), mode)) }
    });
    if mode == Ok(nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU) {
        Mode::VgpuHost
    } else if mode == Ok(nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_VGPU) {
        Mode::VgpuGuest
    } else {
        // Inside a virtual machine that has the whole card, all works as on a host.
        Mode::Whole
    }
}

pub fn guests(device: &Device) -> Known<(Vec<Holder>, Vec<Guest>)> {
    let lib = device.nvml().lib();
    let list = symbol(&lib.nvmlDeviceGetActiveVgpus)?;
    // SAFETY: an id is a number, the handle is live, and `ids` has room for `count`.
    let ids = unsafe { fill(|ids, count| list(device.handle(), count, ids)) }?;
    let holders = ids.iter().map(|&id| {
        let bytes = symbol(&lib.nvmlVgpuInstanceGetFbUsage).and_then(|call| {
            // SAFETY: the pointer is to a number.
            unsafe { get(|bytes| call(id, bytes)) }
        });
        Holder {
            pid: id,
            memory_bytes: bytes.ok(),
            ..Holder::default()
        }
    });
    let guests = ids.iter().filter_map(|&vgpu| {
        const ROOM: usize = NVML_DEVICE_UUID_BUFFER_SIZE as usize;
        let call = symbol(&lib.nvmlVgpuInstanceGetVmID).ok()?;
        // SAFETY: the buffer is bytes, of the size that is announced.
        let text: [u8; ROOM] =
            unsafe { get(|text: *mut [u8; ROOM]| call(vgpu, text.cast(), ROOM as u32, &mut 0)) }
                .ok()?;
        let machine_id = CStr::from_bytes_until_nul(&text)
            .ok()?
            .to_str()
            .ok()?
            .to_ascii_lowercase();
        Some(Guest { vgpu, machine_id })
    });
    Ok((holders.collect(), guests.collect()))
}

pub fn rows(device: &Device, cursor_micros: u64) -> Known<Vec<StampedRow>> {
    let call = symbol(&device.nvml().lib().nvmlDeviceGetVgpuUtilization)?;
    let mut kind = nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT;
    // SAFETY: a row is plain numbers, the handle is live, and `rows` has room for `count`.
    let rows = unsafe {
        fill(|rows, count| call(device.handle(), cursor_micros, &mut kind, count, rows))
    }?;
    let rows = rows.into_iter().map(|row| StampedRow {
        unix_micros: row.timeStamp,
        row: Row {
            pid: row.vgpuInstance,
            general: percent(row.smUtil, kind),
            memory: percent(row.memUtil, kind),
            encoder: percent(row.encUtil, kind),
            decoder: percent(row.decUtil, kind),
        },
    });
    Ok(rows.collect())
}

/// Inside a guest, which runs slower without a licence.
pub fn is_licensed(device: &Device) -> Known<bool> {
    let call = symbol(&device.nvml().lib().nvmlDeviceGetGridLicensableFeatures_v4)?;
    // SAFETY: the handle is live, and the structure is plain numbers.
    let all = unsafe { get(|features| call(device.handle(), features)) }?;
    let mut features = all
        .gridLicensableFeatures
        .iter()
        .take(all.licensableFeaturesCount as usize);
    if all.isGridLicenseSupported == 0 {
        return Err(crate::observation::Absence::NotSupported);
    }
    Ok(features.any(|feature| feature.featureState != 0))
}
