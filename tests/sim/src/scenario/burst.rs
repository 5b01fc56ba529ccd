//! Many short jobs at once.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{Family, Workload};

/// Short CUDA jobs, `NAME-0` and so on, each in a cgroup that is removed as it ends.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Burst {
    pub name: String,
    pub jobs: usize,
    pub cgroup: Family,
    /// The jobs take these in turn.
    pub gpus: Vec<usize>,
    #[serde(with = "humantime_serde")]
    pub start: Duration,
    /// The starts are spread evenly over this time, or longer if the machine can't keep up.
    #[serde(with = "humantime_serde")]
    pub over: Duration,
    /// How long each keeps its context; starting and ending add a few milliseconds.
    #[serde(with = "humantime_serde")]
    pub duration: Duration,
    pub busy: f64,
    /// How many may run at once.
    pub parallel: usize,
}

impl Default for Burst {
    fn default() -> Self {
        Self {
            name: "burst".into(),
            jobs: 1,
            cgroup: Family::Docker,
            gpus: vec![0],
            start: Duration::ZERO,
            over: Duration::ZERO,
            duration: Duration::from_millis(2),
            busy: 0.0,
            parallel: 4,
        }
    }
}

impl Burst {
    /// A workload that can be played only if all its jobs can.
    pub(super) fn checked_job(&self) -> Result<Workload> {
        ensure!(self.parallel > 0, "burst {:?}: parallel is 0", self.name);
        Ok(Workload {
            name: self.name.clone(),
            gpus: self.gpus.clone(),
            busy: self.busy,
            ..Workload::default()
        })
    }
}
