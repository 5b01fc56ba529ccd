//! The lists of processes that have a context.

use std::sync::atomic::Ordering::Relaxed;

use crate::board::Process;
use crate::calls::export;
use crate::ffi::{Array, Out, Outcome};
use crate::session::{Call, Handle};

/// No simulated process is a client of MPS.
const MPS: u32 = 0;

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

fn list(call: &Call, device: Handle, list: u32, count: &Out<u32>) -> Outcome<(u32, Vec<Row>)> {
    let gpu = call.gpu(device)?;
    let capacity = count.get()?;
    call.ask_driver()?;
    let rows: Vec<Row> = gpu.read(|gpu| {
        gpu.processes[..gpu.process_count.load(Relaxed) as usize]
            .iter()
            .filter(|process| process.lists.load(Relaxed) & list != 0)
            .map(|process| Row {
                pid: process.pid.load(Relaxed),
                bytes: process.bytes.load(Relaxed),
                gpu_instance: u32::MAX,
                compute_instance: u32::MAX,
            })
            .collect()
    });
    count.set(rows.len() as u32)?;
    Ok((capacity, rows))
}

fn v2(call: &Call, device: Handle, which: u32, count: &Out<u32>, out: Array) -> Outcome {
    let (capacity, rows) = list(call, device, which, count)?;
    out.fill(capacity, &rows)
}

fn v3(call: &Call, device: Handle, which: u32, count: &Out<u32>, out: Array) -> Outcome {
    if call.board.wide_rows == 0 {
        return v2(call, device, which, count, out);
    }
    let (capacity, rows) = list(call, device, which, count)?;
    let rows: Vec<_> = rows.into_iter().map(|row| WideRow(row, 0)).collect();
    out.fill(capacity, &rows)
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
        v2(&call, gpu, MPS, &n, rows)
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(call, gpu: Handle, n: Out<u32>, rows: Array) {
        v3(&call, gpu, MPS, &n, rows)
    }
}
