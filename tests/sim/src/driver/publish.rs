//! Tells the NVML library what the driver knows.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use gpuledger_sim_nvml::board::{Gpu, Process, RING};

use super::engine::Sample;
use super::objects::Presence;

/// The counter has run since the driver was loaded, long before.
const EARLIER_MILLIJOULES: u64 = 987_654_321_000;
/// Memory in use that belongs to no process.
const OVERHEAD_BYTES: u64 = 5 << 20;

pub fn sample(gpu: &Gpu, sample: &Sample, unix_us: u64) {
    gpu.write(|gpu| {
        let slot = &gpu.ring[gpu.taken.fetch_add(1, Relaxed) as usize % RING];
        slot.unix_us.store(unix_us, Relaxed);
        slot.pid.store(sample.pid.unwrap_or(0), Relaxed);
        slot.busy_percent.store(sample.percent, Relaxed);
        slot.power_mw
            .store((sample.watts * 1000.0).round() as u32, Relaxed);
        gpu.energy_mj.store(
            EARLIER_MILLIJOULES + (sample.joules * 1000.0) as u64,
            Relaxed,
        );
    });
}

pub fn processes(gpu: &Gpu, present: &BTreeMap<u32, Presence>) {
    gpu.write(|gpu| {
        let holders = present.iter().filter(|(_, presence)| presence.has_channel);
        let mut count = 0;
        for (slot, (&pid, presence)) in gpu.processes.iter().zip(holders) {
            let compute = if presence.computes {
                Process::COMPUTE
            } else {
                0
            };
            let graphics = if presence.draws { Process::GRAPHICS } else { 0 };
            slot.pid.store(pid, Relaxed);
            slot.lists.store(compute | graphics, Relaxed);
            slot.bytes.store(presence.bytes, Relaxed);
            count += 1;
        }
        gpu.process_count.store(count, Relaxed);
        let bytes: u64 = present.values().map(|presence| presence.bytes).sum();
        gpu.memory_used.store(OVERHEAD_BYTES + bytes, Relaxed);
    });
}
