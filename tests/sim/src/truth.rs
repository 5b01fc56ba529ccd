//! What really happened, from time zero to the end of the play.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::scenario::{Mps, Style};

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
    pub pci_address: String,
    /// False for a card that is passed through. The host can't learn its UUID or model, and it has
    /// no index, minor or instance.
    pub is_listed: bool,
    pub index: u32,
    pub minor: u32,
    pub instance: u32,
    /// False where there are neither samples nor GPM. All sampled seconds are then 0.
    pub busy_is_known: bool,
    /// Under MIG, each instance's count by its share of the card's slices.
    pub busy_seconds: f64,
    /// The sum of the samples, which are in whole percent. Under MIG, what GPM counts.
    pub sampled_busy_seconds: f64,
    pub encoder: Video,
    pub decoder: Video,
    /// The card also draws this before and after the play.
    pub idle_watts: f64,
    /// The part of `energy_joules` above the idle draw.
    pub active_joules: f64,
    pub energy_joules: f64,
    /// MIG devices, in the scenario's order.
    pub instances: Vec<Instance>,
}

impl Gpu {
    /// # Panics
    /// If there is none of that name.
    pub fn mig(&self, name: &str) -> &Instance {
        let found = self.instances.iter().find(|instance| instance.name == name);
        found.unwrap_or_else(|| panic!("the card has no instance {name}"))
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Instance {
    pub name: String,
    pub uuid: String,
    pub profile: String,
    /// Of its GPU instance.
    pub id: u32,
    pub compute_id: u32,
    pub slices: u32,
    pub compute_slices: u32,
    pub memory_bytes: u64,
    /// When it was made and destroyed, if that was during the play.
    pub from_seconds: Option<f64>,
    pub until_seconds: Option<f64>,
    /// In seconds of the whole card.
    pub busy_seconds: f64,
}

/// The busy time of a video engine.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Video {
    pub seconds: f64,
    pub sampled_seconds: f64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Workload {
    pub name: String,
    /// The name in the scenario, which copies and the jobs of a burst share.
    pub group: String,
    pub style: Style,
    pub mps: Option<Mps>,
    /// A virtual machine's `-uuid`.
    pub vm_id: Option<String>,
    /// What its cgroup says: `container.id`, `k8s.pod.uid`, `slurm.job.id`, `vm.name` or
    /// `systemd.unit`.
    pub attributes: BTreeMap<String, String>,
    pub processes: Vec<Process>,
    pub calls: Vec<Calls>,
    /// By UUID; only those on which it had a context, or that it had as a virtual machine.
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
    /// The name of its MIG instance.
    pub instance: Option<String>,
    /// In seconds of the whole card.
    pub busy_seconds: f64,
    /// The best that the driver's data allow: the sum of the samples that name it. Where the driver
    /// tells only of a group (an MPS server's clients, a GPU instance, a card without per-process
    /// rows), an even part among the workloads that were in it at the time. An MPS server has none.
    pub sampled_busy_seconds: f64,
    /// Whether it ever got such a part of a group that had others in it.
    pub is_split: bool,
    pub encoder: Video,
    pub decoder: Video,
    /// The most that its processes had together.
    pub memory_bytes: u64,
    pub active_joules: f64,
}
