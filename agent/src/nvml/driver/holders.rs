//! The lists of processes that have a context.

use std::{collections::BTreeMap, ffi::c_uint};

use nvml_wrapper::Device;
use nvml_wrapper_sys::bindings::*;

use super::raw::{fill, or_else, symbol};
use crate::observation::{Absence, Holder, Known};

/// The kernel's `PID_MAX_LIMIT`.
const MAX_PID: u32 = 1 << 22;

type ListCall =
    unsafe extern "C" fn(nvmlDevice_t, *mut c_uint, *mut nvmlProcessInfo_v2_t) -> nvmlReturn_t;

/// Every process, once for each MIG instance that it is on.
pub fn list(device: &Device) -> Known<Vec<Holder>> {
    let lib = device.nvml().lib();
    let lists = [
        (
            &lib.nvmlDeviceGetComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetComputeRunningProcesses_v2,
            false,
        ),
        (
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v3,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v2,
            false,
        ),
        (
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v2,
            true,
        ),
    ];
    let mut holders: BTreeMap<_, Holder> = BTreeMap::new();
    let mut supported = false;
    for (v3, v2, is_mps) in lists {
        let read = |loaded| {
            let get: ListCall = symbol(loaded)?;
            // SAFETY: the handle is live, and `rows` has room for `count` of either size, aligned.
            unsafe { fill::<[u64; 4]>(|rows, count| get(device.handle(), count, rows.cast())) }
        };
        let rows = match or_else(read(v3), || read(v2)) {
            Err(Absence::NotSupported) => continue,
            // A partial list would end the holds of those who are missing from it.
            rows => rows?,
        };
        supported = true;
        for holder in decode(&rows) {
            let known = holders
                .entry((holder.pid, holder.instance))
                .or_insert(holder);
            known.memory_bytes = known.memory_bytes.max(holder.memory_bytes);
            known.is_mps_client |= is_mps;
        }
    }
    supported
        .then(|| holders.into_values().collect())
        .ok_or(Absence::NotSupported)
}

/// Rows have 24 bytes, but 32 on drivers 535.43 to 535.86. Read at the wrong size, the second
/// has no valid pid.
fn decode(buffer: &[[u64; 4]]) -> Vec<Holder> {
    let of_size = |words: usize| {
        let rows = buffer.as_flattened().chunks_exact(words).take(buffer.len());
        // Both of the platforms that have this driver are little-endian.
        let holders = rows.map(|row| Holder {
            pid: row[0] as u32,
            memory_bytes: Some(row[1]).filter(|&bytes| bytes != u64::MAX),
            instance: Some(row[2] as u32).filter(|&id| id != u32::MAX),
            is_mps_client: false,
        });
        holders
            .filter(|holder| (1..=MAX_PID).contains(&holder.pid))
            .collect::<Vec<_>>()
    };
    let (usual, wide) = (of_size(3), of_size(4));
    if usual.len() < buffer.len() && wide.len() == buffer.len() {
        wide
    } else {
        usual
    }
}
