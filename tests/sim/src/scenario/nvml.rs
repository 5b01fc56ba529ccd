//! The library's quirks and faults.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpuledger_sim_nvml::{board, calls};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Nvml {
    /// Symbols that `dlsym` won't find, beyond those that the driver version lacks.
    pub missing: Vec<String>,
    /// `nvmlDeviceGetSamples` answers NOT_FOUND when all the newer samples are zero.
    pub quiet_when_idle: bool,
    /// The share of busy samples that name no process.
    pub ownerless: f64,
    /// The `_v2` process lists have 32-byte rows, as the `_v3` ones do on 535.43 to 535.86.
    pub wide_v2_rows: bool,
    #[serde(rename = "fault")]
    pub faults: Vec<Fault>,
}

impl Default for Nvml {
    fn default() -> Self {
        Self {
            missing: Vec::new(),
            quiet_when_idle: true,
            ownerless: 0.0,
            wide_v2_rows: false,
            faults: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// The symbol, such as `nvmlDeviceGetMemoryInfo_v2`.
    pub call: String,
    pub effect: Effect,
    /// All, if absent.
    pub gpu: Option<usize>,
    /// If absent, it is in force before time zero too.
    #[serde(default, with = "humantime_serde")]
    pub from: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    pub until: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// Blocks until the fault ends.
    Hang,
    Crash,
    NotSupported,
    /// Pads the per-process utilization rows with zeroed and impossible ones.
    Garbage,
}

impl Nvml {
    pub(super) fn check(&self, gpus: usize) -> Result<()> {
        ensure!(
            (0.0..=1.0).contains(&self.ownerless),
            "ownerless must be from 0 to 1"
        );
        ensure!(
            self.faults.len() <= board::MAX_FAULTS,
            "at most {} faults",
            board::MAX_FAULTS
        );
        for name in self
            .missing
            .iter()
            .chain(self.faults.iter().map(|fault| &fault.call))
        {
            ensure!(
                calls::position(name).is_some(),
                "the library has no call {name}"
            );
        }
        for Fault {
            call, effect, gpu, ..
        } in &self.faults
        {
            ensure!(
                gpu.is_none_or(|gpu| gpu < gpus),
                "the fault in {call} names no known GPU"
            );
            let has_rows = call.starts_with("nvmlDeviceGetProcess");
            ensure!(
                *effect != Effect::Garbage || has_rows,
                "{call} has no utilization rows"
            );
        }
        Ok(())
    }
}
