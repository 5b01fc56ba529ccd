//! GPM, the performance counters of Hopper and later. A figure is made from two samples.

use std::time::{Duration, Instant};

use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::*;

use super::raw::{get, status, symbol};
use crate::observation::{Absence, Activity, Direction, Known, MILLION, Profile};

/// NVML wants them over 100 ms apart.
const SHORTEST_WINDOW: Duration = Duration::from_millis(110);
/// Its own clock is not the one that it counts by, so a full engine can read a little over.
const MOST_PERCENT: f64 = 105.0;
const MOST_MEBIBYTES_PER_SECOND: f64 = 1e7;

const ACTIVITIES: [(Activity, nvmlGpmMetricId_t); 5] = [
    (
        Activity::Engine,
        nvmlGpmMetricId_t_NVML_GPM_METRIC_GRAPHICS_UTIL,
    ),
    (Activity::Sm, nvmlGpmMetricId_t_NVML_GPM_METRIC_SM_UTIL),
    (
        Activity::Occupancy,
        nvmlGpmMetricId_t_NVML_GPM_METRIC_SM_OCCUPANCY,
    ),
    (
        Activity::Tensor,
        nvmlGpmMetricId_t_NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    ),
    (
        Activity::Dram,
        nvmlGpmMetricId_t_NVML_GPM_METRIC_DRAM_BW_UTIL,
    ),
];
const TRAFFIC: [(Direction, nvmlGpmMetricId_t); 2] = [
    (
        Direction::Transmit,
        nvmlGpmMetricId_t_NVML_GPM_METRIC_PCIE_TX_PER_SEC,
    ),
    (
        Direction::Receive,
        nvmlGpmMetricId_t_NVML_GPM_METRIC_PCIE_RX_PER_SEC,
    ),
];

pub fn support(device: &Device) -> Known<()> {
    let query = symbol(&device.nvml().lib().nvmlGpmQueryDeviceSupport)?;
    let mut support = nvmlGpmSupport_t {
        version: NVML_GPM_SUPPORT_VERSION,
        isSupportedDevice: 0,
    };
    // SAFETY: the handle is live, and the pointer is to the structure that this call takes.
    status(unsafe { query(device.handle(), &mut support) })?;
    (support.isSupportedDevice != 0)
        .then_some(())
        .ok_or(Absence::NotSupported)
}

struct Sample<'a> {
    nvml: &'a Nvml,
    handle: nvmlGpmSample_t,
    taken: Instant,
}

impl<'a> Sample<'a> {
    fn take(device: &Device<'a>, instance: Option<u32>) -> Known<Self> {
        let (nvml, lib) = (device.nvml(), device.nvml().lib());
        // Without it, every sample would leak.
        symbol(&lib.nvmlGpmSampleFree)?;
        let allocate = symbol(&lib.nvmlGpmSampleAlloc)?;
        // SAFETY: a null handle is a valid value, which the call replaces.
        let handle = unsafe { get(|handle| allocate(handle)) }?;
        let mut sample = Self {
            nvml,
            handle,
            taken: Instant::now(),
        };
        // SAFETY: both handles are live.
        status(unsafe {
            match instance {
                None => symbol(&lib.nvmlGpmSampleGet)?(device.handle(), handle),
                Some(id) => symbol(&lib.nvmlGpmMigSampleGet)?(device.handle(), id, handle),
            }
        })?;
        sample.taken = Instant::now();
        Ok(sample)
    }
}

impl Drop for Sample<'_> {
    fn drop(&mut self) {
        if let Ok(free) = symbol(&self.nvml.lib().nvmlGpmSampleFree) {
            // SAFETY: the handle came from nvmlGpmSampleAlloc, and is not used again.
            unsafe { free(self.handle) };
        }
    }
}

/// Of a card or an instance.
#[derive(Default)]
pub struct Gpm<'a>(Option<Sample<'a>>);

impl<'a> Gpm<'a> {
    /// Since the last read that worked; empty if that was only just now. The first has no answer.
    pub fn read(&mut self, device: &Device<'a>, instance: Option<u32>) -> Known<Profile> {
        if self
            .0
            .as_ref()
            .is_some_and(|last| last.taken.elapsed() < SHORTEST_WINDOW)
        {
            return Ok(Profile::default());
        }
        let sample = Sample::take(device, instance)?;
        let profile = self
            .0
            .as_ref()
            .map(|last| between(last, &sample, instance.is_none()));
        self.0 = Some(sample);
        profile.unwrap_or(Err(Absence::NoAnswer))
    }
}

fn between(first: &Sample, second: &Sample, with_traffic: bool) -> Known<Profile> {
    let compute = symbol(&first.nvml.lib().nvmlGpmMetricsGet)?;
    let traffic = &TRAFFIC[..if with_traffic { TRAFFIC.len() } else { 0 }];
    // The structure grows with each driver, under one version, so there is room behind it.
    // SAFETY: it is numbers and pointers, for which zero is valid.
    let mut room: [nvmlGpmMetricsGet_t; 4] = unsafe { std::mem::zeroed() };
    let request = &mut room[0];
    request.version = NVML_GPM_METRICS_GET_VERSION;
    (request.sample1, request.sample2) = (first.handle, second.handle);
    let ids = ACTIVITIES
        .iter()
        .map(|(_, id)| id)
        .chain(traffic.iter().map(|(_, id)| id));
    for (metric, &id) in request.metrics.iter_mut().zip(ids) {
        metric.metricId = id;
        request.numMetrics += 1;
    }
    // SAFETY: both samples are live, and the pointer is to the request and the room behind it.
    status(unsafe { compute(room.as_mut_ptr()) })?;
    let request = &room[0];

    let window = second.taken - first.taken;
    let value = |metric: &nvmlGpmMetric_t, most: f64| {
        status(metric.nvmlReturn)?;
        Some(metric.value)
            .filter(|value| (0.0..=most).contains(value))
            .ok_or(Absence::Failed)
    };
    let activity = ACTIVITIES
        .iter()
        .zip(&request.metrics)
        .map(|((activity, _), metric)| {
            let millionths = |percent: f64| MILLION.min((percent * 1e4).round() as u32);
            (*activity, value(metric, MOST_PERCENT).map(millionths))
        });
    let pcie_bytes = traffic
        .iter()
        .zip(&request.metrics[ACTIVITIES.len()..])
        .filter_map(|((direction, _), metric)| {
            let rate = value(metric, MOST_MEBIBYTES_PER_SECOND).ok()? * f64::from(1 << 20);
            Some((*direction, (rate * window.as_secs_f64()) as u64))
        });
    Ok(Profile {
        window,
        activity: activity.collect(),
        pcie_bytes: pcie_bytes.collect(),
    })
}
