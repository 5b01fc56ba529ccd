//! The driver's ring of samples: for the device, and by process.

use nvml_wrapper::Device;
use nvml_wrapper_sys::bindings::*;

use super::raw::{fill, or_else, percent, symbol};
use crate::{
    nvml::protocol::{Sample, StampedRow},
    observation::{Known, Row},
};

pub fn of_device(device: &Device, cursor_micros: u64) -> Known<Vec<Sample>> {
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
    let convert = |sample: nvmlSample_t| Sample {
        unix_micros: sample.timeStamp,
        percent: percent(sample.sampleValue, value_type),
    };
    Ok(samples.into_iter().map(convert).collect())
}

/// Some drivers answer only the newer of the two calls, whatever the GPU.
pub fn by_process(device: &Device, cursor_micros: u64) -> Known<Vec<StampedRow>> {
    macro_rules! convert {
        ($rows:expr) => {
            $rows.map(|rows| {
                let rows = rows.into_iter().map(|row| StampedRow {
                    unix_micros: row.timeStamp,
                    row: Row {
                        pid: row.pid,
                        general: row.smUtil,
                        memory: row.memUtil,
                        encoder: row.encUtil,
                        decoder: row.decUtil,
                    },
                });
                rows.collect()
            })
        };
    }
    or_else(convert!(older_rows(device, cursor_micros)), || {
        convert!(newer_rows(device, cursor_micros))
    })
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
