//! How long calls take. They share a lock with the workloads.

use std::time::Instant;

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::error::NvmlError;

use super::Answer;
use crate::nvml;

const ROUNDS: usize = 15;

pub fn measure(device: &Device) -> [(&'static str, Answer); 6] {
    let cursor = nvml::now() - 1_000_000;
    [
        ("UtilizationRates", time(|| device.utilization_rates())),
        (
            "Samples, with its size probe,",
            time(|| device.samples(Sampling::GpuUtilization, cursor)),
        ),
        (
            "ProcessUtilization, with its size probe,",
            time(|| device.process_utilization_stats(cursor)),
        ),
        ("the pair of process lists", time(|| nvml::holders(device))),
        (
            "TotalEnergyConsumption",
            time(|| device.total_energy_consumption()),
        ),
        ("GpmSampleGet", time(|| device.gpm_sample())),
    ]
}

fn time<T>(call: impl Fn() -> Result<T, NvmlError>) -> Answer {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        match call() {
            // Nothing is newer than the cursor, which is an answer too.
            Ok(_) | Err(NvmlError::NotFound) => times.push(start.elapsed()),
            Err(error) => return Err(error.into()),
        }
    }
    times.sort_unstable();
    Ok(format!(
        "A median of {:.1?}, and at most {:.1?}, in {ROUNDS} calls",
        times[ROUNDS / 2],
        times[ROUNDS - 1]
    ))
}
