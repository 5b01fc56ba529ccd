//! Tells the NVML library what the driver knows.

use std::sync::atomic::Ordering::Relaxed;

use gpuledger_sim_nvml::board::{Gpu, NO_INSTANCE, RING};
use gpuledger_sim_nvml::values::Key;

use super::engine::{Engine, Sample};
use super::holder::Holder;
use super::instances::Life;
use crate::scenario::{Instance, SLICES};

/// The figures come from the card's values, where the scenario may have set them.
pub fn sample(gpu: &Gpu, sample: &Sample, unix_us: u64) {
    let value = |key| gpu.values.get(key).unwrap_or(0) as u32;
    let [sm, encoder, decoder] = sample.owners;
    let engines = [
        (sm, Key::GpuPercent),
        (sm, Key::MemoryPercent),
        (encoder, Key::EncoderPercent),
        (decoder, Key::DecoderPercent),
    ];
    gpu.write(|gpu| {
        let slot = &gpu.ring[gpu.taken.fetch_add(1, Relaxed) as usize % RING];
        slot.unix_us.store(unix_us, Relaxed);
        slot.power_mw.store(value(Key::PowerMw), Relaxed);
        for (at, (owner, key)) in engines.into_iter().enumerate() {
            slot.owners[at].store(owner.unwrap_or(0), Relaxed);
            slot.percent[at].store(value(key), Relaxed);
        }
    });
}

/// Which instances exist, and GPM's counters.
pub fn instances(gpu: &Gpu, plans: &[Instance], lives: &[Life], engine: &Engine, unix_us: u64) {
    let nanoseconds = |seconds: f64| (seconds * 1e9) as u64;
    gpu.write(|gpu| {
        gpu.busy_at_unix_us.store(unix_us, Relaxed);
        gpu.busy_ns
            .store(nanoseconds(engine.counted(None)), Relaxed);
        for ((device, plan), life) in gpu.mig_devices.iter().zip(plans).zip(lives) {
            let size = f64::from(plan.profile.slices) / f64::from(SLICES);
            device.exists.store(life.exists().into(), Relaxed);
            device
                .busy_ns
                .store(nanoseconds(engine.counted(Some(plan.id)) / size), Relaxed);
        }
    });
}

pub fn processes(gpu: &Gpu, holders: &[Holder], plans: &[Instance]) {
    gpu.write(|gpu| {
        for (slot, holder) in gpu.processes.iter().zip(holders) {
            let instance = holder.instance.map(|position| &plans[position]);
            slot.id.store(holder.id, Relaxed);
            slot.lists.store(holder.lists, Relaxed);
            slot.bytes.store(holder.bytes, Relaxed);
            slot.gpu_instance
                .store(instance.map_or(NO_INSTANCE, |one| one.id), Relaxed);
            slot.compute_instance
                .store(instance.map_or(NO_INSTANCE, |one| one.compute_id), Relaxed);
            let vm_id = holder.vm_id.as_deref().unwrap_or_default();
            for (place, byte) in slot.vm_id.iter().zip(vm_id.bytes()) {
                place.store(byte, Relaxed);
            }
        }
        gpu.process_count
            .store(holders.len().min(gpu.processes.len()) as u32, Relaxed);
    });
}
