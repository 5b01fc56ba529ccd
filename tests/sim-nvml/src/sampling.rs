//! The calls that read the driver's ring of samples.

use std::sync::atomic::Ordering::Relaxed;

use crate::board::{Fault, Gpu, RING};
use crate::calls::export;
use crate::ffi::{Array, Error, Out, Outcome, struct_version};
use crate::gauges::value;
use crate::session::{Call, Handle};
use crate::values::Key;
use crate::vgpu;

/// What a size probe for per-process rows answers, however many there are.
const ROW_CAPACITY: u32 = 100;

/// A copy of a [`board::Sample`](crate::board::Sample).
struct Reading {
    unix_us: u64,
    power_mw: u32,
    owners: [u32; 4],
    percent: [u32; 4],
}

/// One owner's samples, averaged over all the samples of a span.
pub struct Average {
    pub owner: u32,
    oldest_us: u64,
    /// SM, memory, encoder and decoder.
    pub percent: [u32; 4],
}

#[repr(C)]
struct Sample {
    unix_us: u64,
    /// A union, of which only the `unsigned int` is used.
    value: [u32; 2],
}

#[derive(Clone, Default)]
#[repr(C)]
struct Row {
    pid: u32,
    unix_us: u64,
    percent: [u32; 4],
}

#[repr(C)]
struct InfoRow {
    unix_us: u64,
    pid: u32,
    percent: [u32; 4],
    jpeg_and_optical_flow: [u32; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Info {
    version: u32,
    count: u32,
    cursor: u64,
    rows: Array,
}

fn reading(gpu: &Gpu, number: u64) -> Reading {
    let sample = &gpu.ring[number as usize % RING];
    Reading {
        unix_us: sample.unix_us.load(Relaxed),
        power_mw: sample.power_mw.load(Relaxed),
        owners: sample.owners.each_ref().map(|owner| owner.load(Relaxed)),
        percent: sample.percent.each_ref().map(|share| share.load(Relaxed)),
    }
}

/// Oldest first.
fn newer_than(gpu: &Gpu, cursor: u64) -> Vec<Reading> {
    let mut readings: Vec<_> = gpu.read(|gpu| {
        (0..gpu.taken.load(Relaxed))
            .rev()
            .take(RING)
            .map(|number| reading(gpu, number))
            .take_while(|reading| reading.unix_us > cursor)
            .collect()
    });
    readings.reverse();
    readings
}

/// The time of the newest sample after `cursor`, and an average for each owner of such a sample.
pub fn averages(gpu: &Gpu, cursor: u64) -> Option<(u64, Vec<Average>)> {
    let readings = newer_than(gpu, cursor);
    let mut averages: Vec<Average> = Vec::new();
    for reading in &readings {
        let owners = reading.owners.into_iter().enumerate();
        for (engine, owner) in owners.filter(|&(_, owner)| owner != 0) {
            let known = averages.iter().position(|average| average.owner == owner);
            let at = known.unwrap_or_else(|| {
                averages.push(Average {
                    owner,
                    oldest_us: reading.unix_us,
                    percent: [0; 4],
                });
                averages.len() - 1
            });
            averages[at].percent[engine] += reading.percent[engine];
        }
    }
    let span = readings.len() as u32;
    for average in &mut averages {
        average.percent = average.percent.map(|sum| (sum + span / 2) / span);
    }
    Some((readings.last()?.unix_us, averages))
}

fn gpu_with_rows(call: &Call, device: Handle) -> Outcome<&'static Gpu> {
    let gpu = call.gpu(device)?;
    value(gpu, Key::GpuPercent)?;
    (gpu.has_process_rows != 0)
        .then_some(gpu)
        .ok_or(Error::NotSupported)
}

fn rows(call: &Call, gpu: &Gpu, cursor: u64) -> Outcome<Vec<Row>> {
    // On a vGPU host the owners are guests, not processes.
    let averages = averages(gpu, cursor).filter(|_| !vgpu::is_host(gpu));
    let mut rows: Vec<_> = averages
        .into_iter()
        .flat_map(|(_, averages)| averages)
        // A row keeps the stamp of its oldest sample, so a cursor taken from it counts twice.
        .map(
            |Average {
                 owner,
                 oldest_us,
                 percent,
             }| Row {
                pid: owner,
                unix_us: oldest_us,
                percent,
            },
        )
        .collect();
    if call.has_fault(Fault::GARBAGE, gpu.index) {
        let pid = rows.first().map_or(4242, |row| row.pid);
        let wild = |pid| Row {
            pid,
            unix_us: 200_000_000_000_000,
            percent: [37_100, 0, 0, 0],
        };
        rows.extend([pid, pid + 1].map(wild));
        rows.resize(ROW_CAPACITY as usize, Row::default());
    }
    if rows.is_empty() {
        Err(Error::NotFound)
    } else {
        Ok(rows)
    }
}

export! {
    fn nvmlDeviceGetSamples(
        call, device: Handle, kind: u32, cursor: u64, value_type: Out<u32>, count: Out<u32>,
        out: Array
    ) {
        let gpu = call.gpu(device)?;
        let (key, pick): (_, fn(&Reading) -> u32) = match kind {
            0 => (Key::PowerMw, |reading| reading.power_mw),
            1 => (Key::GpuPercent, |reading| reading.percent[0]),
            2 => (Key::MemoryPercent, |reading| reading.percent[1]),
            3 => (Key::EncoderPercent, |reading| reading.percent[2]),
            4 => (Key::DecoderPercent, |reading| reading.percent[3]),
            _ => return Err(Error::NotSupported),
        };
        value(gpu, key)?;
        value_type.set(1)?; // NVML_VALUE_TYPE_UNSIGNED_INT
        if out.is_null() {
            return count.set(RING as u32);
        }
        let capacity = count.get()?;
        if capacity == 0 {
            return Err(Error::InvalidArgument);
        }
        let samples: Vec<_> = newer_than(gpu, cursor)
            .iter()
            .take(capacity as usize)
            .map(|reading| Sample { unix_us: reading.unix_us, value: [pick(reading), 0] })
            .collect();
        let idle = samples.iter().all(|sample| sample.value[0] == 0);
        if samples.is_empty() || idle && call.board.quiet_when_idle != 0 {
            return Err(Error::NotFound);
        }
        count.set(samples.len() as u32)?;
        out.fill(capacity, &samples)
    }

    fn nvmlDeviceGetProcessUtilization(
        call, device: Handle, out: Array, count: Out<u32>, cursor: u64
    ) {
        let gpu = gpu_with_rows(&call, device)?;
        if out.is_null() {
            count.set(ROW_CAPACITY)?;
            return Err(Error::InsufficientSize);
        }
        let capacity = count.get()?;
        let rows = rows(&call, gpu, cursor)?;
        count.set(rows.len() as u32)?;
        out.fill(capacity, &rows)
    }

    fn nvmlDeviceGetProcessesUtilizationInfo(call, device: Handle, info: Out<Info>) {
        let gpu = gpu_with_rows(&call, device)?;
        let asked = info.get()?;
        if asked.version != struct_version::<Info>(1) {
            return Err(Error::ArgumentVersionMismatch);
        }
        if asked.rows.is_null() {
            info.set(Info { count: ROW_CAPACITY, ..asked })?;
            return Err(Error::InsufficientSize);
        }
        let rows: Vec<_> = rows(&call, gpu, asked.cursor)?
            .into_iter()
            .map(|Row { pid, unix_us, percent }| {
                InfoRow { unix_us, pid, percent, jpeg_and_optical_flow: [0; 2] }
            })
            .collect();
        info.set(Info { count: rows.len() as u32, ..asked })?;
        asked.rows.fill(asked.count, &rows)
    }
}
