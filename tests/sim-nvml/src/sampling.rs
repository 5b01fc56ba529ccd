//! The calls that read the driver's ring of samples.

use std::sync::atomic::Ordering::Relaxed;

use crate::board::{Fault, Gpu, RING};
use crate::calls::export;
use crate::ffi::{Array, Error, Out, Outcome, struct_version};
use crate::session::{Call, Handle};

/// What a size probe for per-process rows answers, however many there are.
const ROW_CAPACITY: u32 = 100;

pub struct Reading {
    unix_us: u64,
    pid: u32,
    pub busy: u32,
    pub power_mw: u32,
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
    sm: u32,
    memory: u32,
    encoder_and_decoder: [u32; 2],
}

#[repr(C)]
struct InfoRow {
    unix_us: u64,
    pid: u32,
    sm: u32,
    memory: u32,
    other_engines: [u32; 4],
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
        pid: sample.pid.load(Relaxed),
        busy: sample.busy_percent.load(Relaxed),
        power_mw: sample.power_mw.load(Relaxed),
    }
}

pub fn newest(gpu: &Gpu) -> Reading {
    gpu.read(|gpu| reading(gpu, gpu.taken.load(Relaxed).saturating_sub(1)))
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

fn memory_activity(busy: u32) -> u32 {
    busy * 2 / 5
}

/// One row for each pid that owns a sample after `cursor`, averaged over all those samples.
fn rows(call: &Call, device: Handle, gpu: &Gpu, cursor: u64) -> Outcome<Vec<Row>> {
    let readings = newer_than(gpu, cursor);
    let mut rows: Vec<Row> = Vec::new();
    for reading in readings.iter().filter(|reading| reading.pid != 0) {
        match rows.iter_mut().find(|row| row.pid == reading.pid) {
            Some(row) => row.sm += reading.busy,
            // A row keeps the stamp of its oldest sample, so a cursor taken from it counts twice.
            None => rows.push(Row {
                pid: reading.pid,
                unix_us: reading.unix_us,
                sm: reading.busy,
                ..Row::default()
            }),
        }
    }
    let span = readings.len() as u32;
    for row in &mut rows {
        row.sm = (row.sm + span / 2) / span;
        row.memory = memory_activity(row.sm);
    }
    if call.has_fault(Fault::GARBAGE, device as u32 - 1) {
        let pid = rows.first().map_or(4242, |row| row.pid);
        let wild = Row {
            pid,
            unix_us: 200_000_000_000_000,
            sm: 37_100,
            ..Row::default()
        };
        rows.extend([
            wild.clone(),
            Row {
                pid: pid + 1,
                ..wild
            },
        ]);
        rows.resize(ROW_CAPACITY as usize, Row::default());
    }
    if rows.is_empty() {
        Err(Error::NotFound)
    } else {
        Ok(rows)
    }
}

export! {
    fn nvmlDeviceGetUtilizationRates(call, device: Handle, rates: Out<[u32; 2]>) {
        let busy = newest(call.gpu(device)?).busy;
        rates.set([busy, memory_activity(busy)])
    }

    fn nvmlDeviceGetSamples(
        call, device: Handle, kind: u32, cursor: u64, value_type: Out<u32>, count: Out<u32>,
        out: Array
    ) {
        let gpu = call.gpu(device)?;
        let value: fn(&Reading) -> u32 = match kind {
            0 => |reading| reading.power_mw,
            1 => |reading| reading.busy,
            2 => |reading| memory_activity(reading.busy),
            3 | 4 => |_| 0,
            _ => return Err(Error::NotSupported),
        };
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
            .map(|reading| Sample { unix_us: reading.unix_us, value: [value(reading), 0] })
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
        let gpu = call.gpu(device)?;
        if out.is_null() {
            count.set(ROW_CAPACITY)?;
            return Err(Error::InsufficientSize);
        }
        let capacity = count.get()?;
        let rows = rows(&call, device, gpu, cursor)?;
        count.set(rows.len() as u32)?;
        out.fill(capacity, &rows)
    }

    fn nvmlDeviceGetProcessesUtilizationInfo(call, device: Handle, info: Out<Info>) {
        let gpu = call.gpu(device)?;
        let asked = info.get()?;
        if asked.version != struct_version::<Info>(1) {
            return Err(Error::ArgumentVersionMismatch);
        }
        if asked.rows.is_null() {
            info.set(Info { count: ROW_CAPACITY, ..asked })?;
            return Err(Error::InsufficientSize);
        }
        let rows: Vec<_> = rows(&call, device, gpu, asked.cursor)?
            .into_iter()
            .map(|Row { pid, unix_us, sm, memory, .. }| {
                InfoRow { unix_us, pid, sm, memory, other_engines: [0; 4] }
            })
            .collect();
        info.set(Info { count: rows.len() as u32, ..asked })?;
        asked.rows.fill(asked.count, &rows)
    }
}
