//! The check's own reading of NVML, which shares no code with the agent's.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlProcessInfo_v2_t;
use serde::Serialize;

/// Unix time, as the driver stamps its samples.
pub type Micros = u64;
/// The card's busy percent, by the time of the sample.
pub type Samples = BTreeMap<Micros, u32>;

/// The longest that NVML documents.
pub const LONGEST_PERIOD: Micros = 1_000_000;

pub fn now() -> Micros {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_micros() as Micros
}

pub fn seconds(micros: Micros) -> f64 {
    micros as f64 / 1e6
}

pub fn load(library: &Path) -> Result<Nvml, NvmlError> {
    Nvml::builder().lib_path(library.as_os_str()).init()
}

pub fn number(value: &SampleValue) -> u64 {
    match *value {
        SampleValue::F64(value) => value as u64,
        SampleValue::U32(value) => value.into(),
        SampleValue::U64(value) => value,
        SampleValue::I64(value) => value as u64,
    }
}

/// The processes that have a context, each with its bytes if the driver knows them.
pub fn holders(device: &Device) -> Result<BTreeMap<u32, Option<u64>>, NvmlError> {
    const CAPACITY: u32 = 1024;
    // Every driver has `_v2`, with rows of one size; neither holds for `_v3`.
    let library = device.nvml().lib();
    let mut holders = BTreeMap::new();
    for list in [
        &library.nvmlDeviceGetComputeRunningProcesses_v2,
        &library.nvmlDeviceGetGraphicsRunningProcesses_v2,
    ] {
        let list = nvml_sym(list.as_ref())?;
        let mut count = CAPACITY;
        // SAFETY: a row is plain numbers, the handle is live, and there is room for `count` rows.
        let rows = unsafe {
            let mut rows = vec![std::mem::zeroed::<nvmlProcessInfo_v2_t>(); CAPACITY as usize];
            nvml_try(list(device.handle(), &mut count, rows.as_mut_ptr()))?;
            rows
        };
        for row in rows.iter().take(count as usize) {
            holders.insert(
                row.pid,
                Some(row.usedGpuMemory).filter(|&bytes| bytes != u64::MAX),
            );
        }
    }
    Ok(holders)
}

#[derive(Clone, Copy, Serialize)]
pub struct Row {
    pub pid: u32,
    pub stamp: Micros,
    pub percent: u32,
}

/// What the driver says about the time from `cursor` to `at`. An error is an empty answer.
#[derive(Serialize)]
pub struct Look {
    pub cursor: Micros,
    pub at: Micros,
    pub samples: Samples,
    pub rows: Vec<Row>,
}

impl Look {
    pub fn take(device: &Device, cursor: Micros) -> Self {
        let read_samples = || -> Samples {
            let samples = device
                .samples(Sampling::GpuUtilization, cursor)
                .unwrap_or_default();
            let samples = samples
                .iter()
                .map(|sample| (sample.timestamp, number(&sample.value)));
            samples
                .filter(|&(stamp, percent)| stamp > cursor && percent <= 100)
                .map(|(stamp, percent)| (stamp, percent as u32))
                .collect()
        };
        let (mut samples, mut rows) = (read_samples(), Vec::new());
        // Again if a sample fell between the calls, so that both cover the same time.
        for _ in 0..3 {
            rows = device.process_utilization_stats(cursor).unwrap_or_default();
            let before = std::mem::replace(&mut samples, read_samples());
            if before.last_key_value() == samples.last_key_value() {
                break;
            }
        }
        let rows = rows.iter().filter(|row| row.pid != 0 && row.sm_util <= 100);
        let rows = rows.map(|row| Row {
            pid: row.pid,
            stamp: row.timestamp,
            percent: row.sm_util,
        });
        Self {
            cursor,
            at: now(),
            samples,
            rows: rows.collect(),
        }
    }

    /// A sample speaks for one period.
    pub fn busy_seconds(&self, period: Micros) -> f64 {
        f64::from(self.samples.values().sum::<u32>()) / 100.0 * seconds(period)
    }
}

/// The mean time between neighbouring samples, leaving out the gaps of an idle card.
pub fn period(looks: &[Look]) -> Option<Micros> {
    let stamps: Vec<_> = looks.iter().flat_map(|look| look.samples.keys()).collect();
    let mut steps: Vec<_> = stamps
        .windows(2)
        .map(|pair| pair[1].abs_diff(*pair[0]))
        .collect();
    steps.sort_unstable();
    let median = *steps.get(steps.len() / 2)?;
    steps.retain(|&step| step <= median * 3 / 2);
    Some(steps.iter().sum::<Micros>() / steps.len() as Micros).filter(|&period| period > 0)
}
