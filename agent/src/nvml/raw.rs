//! The NVML calls that nvml-wrapper lacks, or makes with buffers that some drivers overrun.

use std::{collections::BTreeMap, ffi::c_uint};

use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_try},
};
use nvml_wrapper_sys::bindings::*;

use super::{
    library::known,
    protocol::{Row, Sample},
};
use crate::{
    driver::Version,
    observation::{Absence, Holder, Known, Memory},
};

/// Above the driver's ring of 72 to 120 samples, so one call is enough as a rule.
const FIRST_CAPACITY: usize = 128;
const MAX_CAPACITY: usize = 8192;

fn symbol<F: Copy, E>(loaded: &Result<F, E>) -> Known<F> {
    loaded.as_ref().ok().copied().ok_or(Absence::NotSupported)
}

/// Makes a call that fills an array, again with a larger one if it asks for that.
///
/// # Safety
/// All zeros must be a valid `T`.
unsafe fn fill<T>(mut call: impl FnMut(*mut T, &mut c_uint) -> nvmlReturn_t) -> Known<Vec<T>> {
    let mut capacity = FIRST_CAPACITY;
    while capacity <= MAX_CAPACITY {
        // Twice the room that is announced: some 535 drivers write rows a third too long.
        // SAFETY: the caller's promise.
        let mut rows: Vec<T> = (0..2 * capacity)
            .map(|_| unsafe { std::mem::zeroed() })
            .collect();
        let mut count = capacity as c_uint;
        match nvml_try(call(rows.as_mut_ptr(), &mut count)) {
            // Nothing is newer than the cursor.
            Err(NvmlError::NotFound) => return Ok(Vec::new()),
            Err(NvmlError::InsufficientSize(_)) => capacity = (2 * capacity).max(count as usize),
            result => {
                rows.truncate(capacity.min(count as usize));
                return known(result).map(|()| rows);
            }
        }
    }
    Err(Absence::Failed)
}

pub fn samples(device: &Device, cursor_micros: u64) -> Known<Vec<Sample>> {
    let get = symbol(&device.nvml().lib().nvmlDeviceGetSamples)?;
    let mut value_type = nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT;
    let kind = nvmlSamplingType_enum_NVML_GPU_UTILIZATION_SAMPLES;
    // SAFETY: a sample is plain numbers, the handle is live, and `rows` has room for `count`.
    let samples = unsafe {
        fill(|rows, count| {
            get(
                device.handle(),
                kind,
                cursor_micros,
                &mut value_type,
                count,
                rows,
            )
        })
    }?;
    let is_double = value_type == nvmlValueType_enum_NVML_VALUE_TYPE_DOUBLE;
    let convert = |sample: nvmlSample_t| Sample {
        unix_micros: sample.timeStamp,
        // SAFETY: the union was zeroed whole, and any bits are a valid number. The low word of
        // a wider integer is its value, for a percentage.
        percent: unsafe {
            if is_double {
                sample.sampleValue.dVal as u32
            } else {
                sample.sampleValue.uiVal
            }
        },
    };
    Ok(samples.into_iter().map(convert).collect())
}

/// Some drivers answer only the newer of the two calls, whatever the GPU.
pub fn rows(device: &Device, cursor_micros: u64) -> Known<Vec<Row>> {
    macro_rules! convert {
        ($rows:expr) => {
            $rows.map(|rows| {
                let rows = rows.into_iter().map(|row| Row {
                    pid: row.pid,
                    unix_micros: row.timeStamp,
                    percent: row.smUtil,
                    other_percent: row.memUtil.max(row.encUtil).max(row.decUtil),
                });
                rows.collect()
            })
        };
    }
    match older_rows(device, cursor_micros) {
        Err(Absence::NotSupported) => convert!(newer_rows(device, cursor_micros)),
        older => convert!(older),
    }
}

fn older_rows(device: &Device, cursor_micros: u64) -> Known<Vec<nvmlProcessUtilizationSample_t>> {
    let get = symbol(&device.nvml().lib().nvmlDeviceGetProcessUtilization)?;
    // SAFETY: a row is plain numbers, the handle is live, and `rows` has room for `count`.
    unsafe { fill(|rows, count| get(device.handle(), rows, count, cursor_micros)) }
}

fn newer_rows(device: &Device, cursor_micros: u64) -> Known<Vec<nvmlProcessUtilizationInfo_v1_t>> {
    let get = symbol(&device.nvml().lib().nvmlDeviceGetProcessesUtilizationInfo)?;
    // SAFETY: a row is plain numbers, the handle is live, and `rows` has room for `count`.
    unsafe {
        fill(|rows, count| {
            let mut request = nvmlProcessesUtilizationInfo_v1_t {
                version: size_of::<nvmlProcessesUtilizationInfo_v1_t>() as u32 | 1 << 24,
                processSamplesCount: *count,
                lastSeenTimeStamp: cursor_micros,
                procUtilArray: rows,
            };
            let status = get(device.handle(), &mut request);
            *count = request.processSamplesCount;
            status
        })
    }
}

/// Every process with a context, once each.
pub fn holders(device: &Device, version: Option<Version>) -> Known<Vec<Holder>> {
    /// The kernel's `PID_MAX_LIMIT`.
    const MAX_PID: u32 = 1 << 22;
    /// Their `_v3` rows are 32 bytes, not 24.
    const WIDE_ROWS: std::ops::Range<Version> = Version([535, 43, 0])..Version([535, 104, 0]);

    let lib = device.nvml().lib();
    let lists = [
        (
            &lib.nvmlDeviceGetComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetComputeRunningProcesses_v2,
        ),
        (
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v3,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v2,
        ),
        (
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v2,
        ),
    ];
    let avoid_v3 = version.is_some_and(|version| WIDE_ROWS.contains(&version));
    let mut holders: BTreeMap<u32, Option<u64>> = BTreeMap::new();
    let mut supported = false;
    for (v3, v2) in lists {
        let list = |loaded| {
            let get: ListCall = symbol(loaded)?;
            // SAFETY: a row is plain numbers, the handle is live, and `rows` has room for `count`.
            unsafe { fill(|rows, count| get(device.handle(), count, rows)) }
        };
        let newest = if avoid_v3 {
            Err(Absence::NotSupported)
        } else {
            list(v3)
        };
        let rows = match newest.or_else(|why| {
            if why == Absence::NotSupported {
                list(v2)
            } else {
                Err(why)
            }
        }) {
            Err(Absence::NotSupported) => continue,
            // A partial list would end the holds of those who are missing from it.
            rows => rows?,
        };
        supported = true;
        for row in rows.iter().filter(|row| (1..=MAX_PID).contains(&row.pid)) {
            let bytes = Some(row.usedGpuMemory).filter(|&bytes| bytes != u64::MAX);
            let known = holders.entry(row.pid).or_default();
            *known = bytes.max(*known);
        }
    }
    let holders = holders
        .into_iter()
        .map(|(pid, memory_bytes)| Holder { pid, memory_bytes });
    supported
        .then(|| holders.collect())
        .ok_or(Absence::NotSupported)
}

type ListCall =
    unsafe extern "C" fn(nvmlDevice_t, *mut c_uint, *mut nvmlProcessInfo_v2_t) -> nvmlReturn_t;

/// For drivers before 510, which lack the call that nvml-wrapper makes.
pub fn memory_v1(device: &Device) -> Known<Memory> {
    let get = symbol(&device.nvml().lib().nvmlDeviceGetMemoryInfo)?;
    let mut memory = nvmlMemory_t {
        total: 0,
        free: 0,
        used: 0,
    };
    // SAFETY: the handle is live, and the pointer is to the structure that this call takes.
    known(nvml_try(unsafe { get(device.handle(), &mut memory) }))?;
    Ok(Memory {
        used_bytes: memory.used,
        total_bytes: memory.total,
    })
}
