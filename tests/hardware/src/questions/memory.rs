//! What counts in the bytes that NVML lists for a process.

use anyhow::{Context, Result};
use nvml_wrapper::Device;

use super::Answer;
use crate::cgroups::Cgroup;
use crate::nvml;
use crate::work::Order;
use crate::worker::Worker;

const MANAGED_MIB: i64 = 512;

pub fn managed_counts(device: &Device, cgroup: &Cgroup, worker: &mut Worker) -> Answer {
    let listed_mib = || -> Result<i64> {
        let holders = nvml::holders(device)?;
        let bytes = cgroup.pids()?.iter().find_map(|pid| *holders.get(pid)?);
        Ok((bytes.context("NVML lists no bytes for the worker")? >> 20) as i64)
    };
    let used_mib = || {
        device
            .memory_info()
            .ok()
            .map(|memory| (memory.used >> 20) as i64)
    };
    let before = (listed_mib()?, used_mib());
    worker.order(&Order::Manage {
        mib: MANAGED_MIB as usize,
    })?;
    worker.answer()?;
    let growth = listed_mib()? - before.0;
    let on_card = used_mib()
        .zip(before.1)
        .map_or("an unknown amount".to_owned(), |(after, before)| {
            format!("{} MiB", after - before)
        });
    let word = if growth > MANAGED_MIB / 2 {
        "Yes"
    } else {
        "No"
    };
    Ok(format!(
        "{word}: {MANAGED_MIB} MiB, written by the GPU, add {growth} MiB to the process \
         and {on_card} to the card"
    ))
}
