//! GPU performance monitoring: rates between two readings of a card's or an instance's counters.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::board::{Gpu, MigDevice};
use crate::calls::export;
use crate::ffi::{Array, Error, Out, Outcome};
use crate::session::{Call, Handle};
use crate::{activity, mig};

const VERSION: u32 = 1;
/// `NVML_GPM_METRIC_MAX`. Older headers have a shorter array, so only what is asked for is touched.
const MAX_METRICS: u32 = 333;
const REFRESH_US: u64 = 100_000;

#[derive(Clone, Copy)]
struct Reading {
    /// The NVML index and the GPU instance.
    source: (u32, Option<u32>),
    unix_us: u64,
    busy_ns: u64,
    missing: u64,
}

/// What precedes the metrics in `nvmlGpmMetricsGet_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Request {
    version: u32,
    count: u32,
    samples: [usize; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Metric {
    id: u32,
    status: u32,
    value: f64,
    /// Three strings, which may be null.
    names: [usize; 3],
}

/// By `nvmlGpmSample_t`, which is never used twice.
static SAMPLES: Mutex<BTreeMap<usize, Option<Reading>>> = Mutex::new(BTreeMap::new());
static NEXT_SAMPLE: AtomicUsize = AtomicUsize::new(1);

fn samples() -> MutexGuard<'static, BTreeMap<usize, Option<Reading>>> {
    SAMPLES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take(call: &Call, gpu: &Gpu, instance: Option<&MigDevice>, sample: usize) -> Outcome {
    if gpu.has_gpm == 0 || mig::is_enabled(gpu) && instance.is_none() {
        return Err(Error::NotSupported);
    }
    // This brings the counters up to the present.
    call.ask_driver()?;
    let busy_ns: &AtomicU64 = instance.map_or(&gpu.busy_ns, |instance| &instance.busy_ns);
    let reading = gpu.read(|gpu| Reading {
        source: (gpu.index, instance.map(|instance| instance.gpu_instance)),
        unix_us: gpu.busy_at_unix_us.load(Relaxed),
        busy_ns: busy_ns.load(Relaxed),
        missing: gpu.gpm_missing,
    });
    *samples().get_mut(&sample).ok_or(Error::InvalidArgument)? = Some(reading);
    Ok(())
}

fn metric(id: u32, first: Reading, second: Reading) -> Outcome<f64> {
    let when_busy = match id {
        1 => 100.0,
        2 => 100.0 * activity::SM,
        3 => 100.0 * activity::OCCUPANCY,
        5 => 100.0 * activity::TENSOR,
        10 => 100.0 * activity::DRAM,
        20 => activity::PCIE_TX_MIB_PER_SECOND,
        21 => activity::PCIE_RX_MIB_PER_SECOND,
        _ => return Err(Error::NotSupported),
    };
    if first.missing & 1 << id != 0 {
        return Err(Error::NotSupported);
    }
    let elapsed_us = second.unix_us.saturating_sub(first.unix_us);
    if elapsed_us <= REFRESH_US {
        return Err(Error::InvalidArgument);
    }
    // A new instance under an old id counts from zero, and nothing tells the caller so.
    let busy_us = second.busy_ns.saturating_sub(first.busy_ns) as f64 / 1000.0;
    Ok(when_busy * (busy_us / elapsed_us as f64).min(1.0))
}

export! {
    fn nvmlGpmQueryDeviceSupport(call, device: Handle, support: Out<[u32; 2]>) {
        let (gpu, _) = call.gpu_or_mig(device)?;
        if support.get()?[0] != VERSION {
            return Err(Error::ArgumentVersionMismatch);
        }
        support.set([VERSION, gpu.has_gpm])
    }

    fn nvmlGpmSampleAlloc(_call, sample: Out<usize>) {
        let handle = NEXT_SAMPLE.fetch_add(1, Relaxed);
        sample.set(handle)?;
        samples().insert(handle, None);
        Ok(())
    }

    fn nvmlGpmSampleFree(_call, sample: usize) {
        samples().remove(&sample).map(drop).ok_or(Error::InvalidArgument)
    }

    fn nvmlGpmSampleGet(call, device: Handle, sample: usize) {
        let (gpu, instance) = call.gpu_or_mig(device)?;
        take(&call, gpu, instance, sample)
    }

    fn nvmlGpmMigSampleGet(call, device: Handle, gpu_instance: u32, sample: usize) {
        let gpu = call.gpu(device)?;
        if gpu.has_gpm == 0 {
            return Err(Error::NotSupported);
        }
        let instance = mig::present(gpu).find(|device| device.gpu_instance == gpu_instance);
        take(&call, gpu, Some(instance.ok_or(Error::InvalidArgument)?), sample)
    }

    fn nvmlGpmMetricsGet(call, request: Out<Request>) {
        call.gpus()?;
        let asked = request.get()?;
        if asked.version != VERSION {
            return Err(Error::ArgumentVersionMismatch);
        }
        let readings = asked.samples.map(|sample| samples().get(&sample).copied().flatten());
        let [Some(first), Some(second)] = readings else {
            return Err(Error::InvalidArgument);
        };
        if first.source != second.source || asked.count > MAX_METRICS {
            return Err(Error::InvalidArgument);
        }
        let metrics: Array = request.rest();
        metrics.update(asked.count, |Metric { id, .. }| {
            let found = metric(id, first, second);
            let status = found.err().map_or(0, |error| error as u32);
            Metric { id, status, value: found.unwrap_or(f64::NAN), names: [0; 3] }
        })
    }
}
