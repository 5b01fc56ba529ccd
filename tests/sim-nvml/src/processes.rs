//! The lists of processes that have a context.

use std::sync::atomic::Ordering::Relaxed;

use crate::board::{Gpu, Process};
use crate::calls::export;
use crate::ffi::{Array, Out, Outcome};
use crate::session::{Call, Handle};

/// A copy of a [`Process`].
pub struct Entry {
    pub id: u32,
    pub bytes: u64,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    pub vm_id: [u8; 36],
}

#[repr(C)]
struct Row {
    pid: u32,
    bytes: u64,
    gpu_instance: u32,
    compute_instance: u32,
}

/// The row of drivers 535.43 to 535.86, which adds protected memory under the same symbol.
#[repr(C)]
struct WideRow(Row, u64);

/// Those that are in any of these lists.
pub fn entries(gpu: &Gpu, lists: u32) -> Vec<Entry> {
    gpu.read(|gpu| {
        gpu.processes[..gpu.process_count.load(Relaxed) as usize]
            .iter()
            .filter(|process| process.lists.load(Relaxed) & lists != 0)
            .map(|process| Entry {
                id: process.id.load(Relaxed),
                bytes: process.bytes.load(Relaxed),
                gpu_instance: process.gpu_instance.load(Relaxed),
                compute_instance: process.compute_instance.load(Relaxed),
                vm_id: process.vm_id.each_ref().map(|byte| byte.load(Relaxed)),
            })
            .collect()
    })
}

fn list(
    call: &Call,
    device: Handle,
    list: u32,
    wide: u32,
    count: &Out<u32>,
    out: Array,
) -> Outcome {
    let (gpu, mig) = call.gpu_or_mig(device)?;
    let capacity = count.get()?;
    call.ask_driver()?;
    let rows: Vec<_> = entries(gpu, list)
        .into_iter()
        .filter(|entry| {
            mig.is_none_or(|mig| {
                (mig.gpu_instance, mig.compute_instance)
                    == (entry.gpu_instance, entry.compute_instance)
            })
        })
        .map(|entry| Row {
            pid: entry.id,
            // All ones are NVML_VALUE_NOT_AVAILABLE.
            bytes: if gpu.has_process_memory == 0 {
                u64::MAX
            } else {
                entry.bytes
            },
            gpu_instance: entry.gpu_instance,
            compute_instance: entry.compute_instance,
        })
        .collect();
    count.set(rows.len() as u32)?;
    if wide == 0 {
        return out.fill(capacity, &rows);
    }
    let rows: Vec<_> = rows.into_iter().map(|row| WideRow(row, 0)).collect();
    out.fill(capacity, &rows)
}

fn v2(call: &Call, device: Handle, which: u32, count: &Out<u32>, out: Array) -> Outcome {
    list(call, device, which, call.board.wide_v2_rows, count, out)
}

fn v3(call: &Call, device: Handle, which: u32, count: &Out<u32>, out: Array) -> Outcome {
    list(call, device, which, call.board.wide_v3_rows, count, out)
}

export! {
    fn nvmlDeviceGetComputeRunningProcesses_v2(call, gpu: Handle, n: Out<u32>, rows: Array) {
        v2(&call, gpu, Process::COMPUTE, &n, rows)
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(call, gpu: Handle, n: Out<u32>, rows: Array) {
        v3(&call, gpu, Process::COMPUTE, &n, rows)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v2(call, gpu: Handle, n: Out<u32>, rows: Array) {
        v2(&call, gpu, Process::GRAPHICS, &n, rows)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(call, gpu: Handle, n: Out<u32>, rows: Array) {
        v3(&call, gpu, Process::GRAPHICS, &n, rows)
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v2(call, gpu: Handle, n: Out<u32>, rows: Array) {
        v2(&call, gpu, Process::MPS, &n, rows)
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(call, gpu: Handle, n: Out<u32>, rows: Array) {
        v3(&call, gpu, Process::MPS, &n, rows)
    }
}
