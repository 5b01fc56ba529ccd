//! What really happened, from time zero to the end of the play.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::scenario::Style;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Truth {
    /// Time zero.
    pub started_unix_us: u64,
    pub seconds: f64,
    /// In the scenario's order.
    pub gpus: Vec<Gpu>,
    /// In the scenario's order, the bursts' jobs last.
    pub workloads: Vec<Workload>,
    /// By symbol, from all processes since the simulation started.
    pub nvml_calls: BTreeMap<String, u64>,
}

impl Truth {
    /// # Panics
    /// If there is none of that name.
    pub fn workload(&self, name: &str) -> &Workload {
        let found = self.workloads.iter().find(|workload| workload.name == name);
        found.unwrap_or_else(|| panic!("the scenario has no workload {name}"))
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Gpu {
    pub uuid: String,
    pub model: String,
    pub index: u32,
    pub minor: u32,
    pub instance: u32,
    pub busy_seconds: f64,
    /// The sum of the samples, which are in whole percent.
    pub sampled_busy_seconds: f64,
    /// The card also draws this before and after the play.
    pub idle_watts: f64,
    /// The part of `energy_joules` above the idle draw.
    pub active_joules: f64,
    pub energy_joules: f64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Workload {
    pub name: String,
    /// The name in the scenario, which copies and the jobs of a burst share.
    pub group: String,
    pub style: Style,
    /// What its cgroup says: `container.id`, `k8s.pod.uid`, `slurm.job.id` or `systemd.unit`.
    pub attributes: BTreeMap<String, String>,
    pub processes: Vec<Process>,
    pub calls: Vec<Calls>,
    /// By UUID; only those on which it had a context.
    pub gpus: BTreeMap<String, Usage>,
}

impl Workload {
    pub fn total_calls(&self) -> u64 {
        self.calls.iter().map(|calls| calls.count).sum()
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Process {
    pub pid: u32,
    pub exit: Exit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Calls {
    /// As in NVIDIA's headers, or `_OTHER`.
    pub operation: String,
    /// The UUID, for a call on `/dev/nvidiaN`.
    pub gpu: Option<String>,
    /// The name of the status or of the errno.
    pub error: Option<String>,
    pub count: u64,
}

/// One workload's use of one GPU.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    /// While any of its processes had a channel there.
    pub held_seconds: f64,
    pub busy_seconds: f64,
    /// The sum of the samples that name one of its processes.
    pub sampled_busy_seconds: f64,
    /// The most that its processes had together.
    pub memory_bytes: u64,
    pub active_joules: f64,
}
