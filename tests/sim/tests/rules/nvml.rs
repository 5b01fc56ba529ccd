//! The library, read through bindings that were generated from NVIDIA's header.

use gpuledger_sim::Simulation;
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;

use crate::start;

pub fn load(simulation: &Simulation) -> Nvml {
    let path = simulation
        .driver_root()
        .join("usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1");
    Nvml::builder().lib_path(path.as_os_str()).init().unwrap()
}

/// The pids on the first GPU.
pub fn holders(simulation: &Simulation) -> Vec<u32> {
    let nvml = load(simulation);
    let processes = nvml
        .device_by_index(0)
        .unwrap()
        .running_compute_processes()
        .unwrap();
    processes.iter().map(|process| process.pid).collect()
}

#[test]
fn the_library_tells_what_the_truth_does() {
    let simulation = start(
        "gpu = [{ sample_period = '500ms' }]
        workload = [{ name = 'a', already_running = true, busy = 0.5, memory_mib = 100 }]",
    );
    let nvml = load(&simulation);
    let device = nvml.device_by_index(0).unwrap();
    let before = device.running_compute_processes().unwrap();
    assert_eq!(before[0].used_gpu_memory, UsedGpuMemory::Used(100 << 20));
    assert!(matches!(
        device.process_utilization_stats(0),
        Err(NvmlError::NotFound)
    ));
    let energy = device.total_energy_consumption().unwrap();

    let truth = simulation.play();
    let (gpu, pid) = (&truth.gpus[0], truth.workload("a").processes[0].pid);
    assert_eq!(before[0].pid, pid);
    assert_eq!(device.uuid().unwrap(), gpu.uuid);
    assert_eq!(device.minor_number().unwrap(), gpu.minor);
    let address = device.pci_info().unwrap().bus_id[4..].to_lowercase();
    assert!(
        simulation
            .driver_root()
            .join("proc/driver/nvidia/gpus")
            .join(address)
            .is_dir()
    );
    let memory = device.memory_info().unwrap();
    assert_eq!(memory.total, memory.reserved + memory.used + memory.free);
    assert!(device.running_compute_processes().unwrap().is_empty());

    let samples = device.samples(Sampling::GpuUtilization, 0).unwrap();
    let seconds = samples.iter().map(|sample| match sample.value {
        SampleValue::U32(percent) => f64::from(percent) / 100.0 * 0.5,
        ref other => panic!("{other:?}"),
    });
    assert!((seconds.sum::<f64>() - gpu.sampled_busy_seconds).abs() < 1e-9);
    assert!(gpu.busy_seconds >= 0.5);
    assert_eq!(device.process_utilization_stats(0).unwrap()[0].pid, pid);
    let newer = device.samples(Sampling::GpuUtilization, samples.last().unwrap().timestamp);
    assert!(matches!(newer, Err(NvmlError::NotFound)));
    let joules = (device.total_energy_consumption().unwrap() - energy) as f64 / 1000.0;
    assert!(energy > 0 && joules > gpu.active_joules);
    assert_eq!(truth.nvml_calls["nvmlDeviceGetTotalEnergyConsumption"], 1);
}

#[test]
fn faults_strike_the_call_and_gpu_that_they_name() {
    let simulation = start(
        "gpu = [{ count = 2 }]
        nvml.missing = ['nvmlDeviceGetMemoryInfo_v2']
        nvml.fault = [
            { call = 'nvmlDeviceGetPowerUsage', effect = 'not_supported', gpu = 1 },
            { call = 'nvmlDeviceGetProcessUtilization', effect = 'garbage' },
            { call = 'nvmlDeviceGetName', effect = 'hang', until = '1s' },
        ]",
    );
    let nvml = load(&simulation);
    let truth = simulation.play();
    let [sound, faulty] = [0, 1].map(|gpu| nvml.device_by_uuid(&*truth.gpus[gpu].uuid).unwrap());
    assert_eq!(sound.power_usage().unwrap(), 69_000);
    assert!(matches!(faulty.power_usage(), Err(NvmlError::NotSupported)));
    assert!(matches!(
        sound.memory_info(),
        Err(NvmlError::FailedToLoadSymbol(_))
    ));
    let rows = sound.process_utilization_stats(0).unwrap();
    assert!(rows.len() == 100 && rows.iter().any(|row| row.sm_util > 100));
    sound.name().unwrap();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64;
    assert!(now >= truth.started_unix_us + 1_000_000);
}
