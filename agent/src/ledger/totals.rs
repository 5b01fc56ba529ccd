//! What the ledger gives out.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    identity::Workload,
    observation::{
        Activity, CallKind, Count, Durations, ExitStatus, Gauges, Gpu, Instance, Known, Level,
        Memory, Mode, Moment, Names, Port, PortCount, ProcessId, Scheduler, Stall, Throttle, Uuid,
    },
};

/// How a workload's figure was obtained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Method {
    /// The device's samples, split by the driver's rows for each process.
    Sampled,
    /// The device's own figure, while no other workload was on it.
    Exclusive,
    Estimated,
}

/// Why a part of a device's total belongs to no workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remainder {
    /// Energy drawn while nobody held the GPU.
    Idle,
    /// Work for which the driver named no process, on a GPU that no one workload had to itself.
    NoOwner,
    /// Work by a pid that was gone before any source saw it.
    UnknownProcess,
    /// Its reading came too late to tell whose it was.
    Late,
}

/// Amounts by cause. A cause that is absent is unknown, not zero.
pub type Tally<Cause> = BTreeMap<Cause, u64>;

pub fn add<Cause: Ord>(tally: &mut Tally<Cause>, cause: Cause, amount: u64) {
    let total = tally.entry(cause).or_default();
    *total = total.saturating_add(amount);
}

pub fn sum<Cause>(tally: &Tally<Cause>) -> Option<u64> {
    tally.values().copied().reduce(u64::saturating_add)
}

/// One quantity of one device: `total` is `ended`, `unattributed` and the workloads' parts.
#[derive(Clone, Debug, Default)]
pub struct Balance {
    pub total: u64,
    pub ended: u64,
    pub unattributed: Tally<Remainder>,
}

impl Balance {
    /// Each remainder that can occur is a zero from the start.
    pub fn with_remainders(remainders: &[Remainder]) -> Self {
        Self {
            unattributed: remainders.iter().map(|&why| (why, 0)).collect(),
            ..Self::default()
        }
    }
}

/// A card's wall time: `total` is `ended`, `unbilled` and the workloads' shares.
#[derive(Clone, Copy, Debug, Default)]
pub struct WallTime {
    pub total: u64,
    pub ended: u64,
    pub unbilled: u64,
}

/// `whole` is above zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ratio {
    pub part: u64,
    pub whole: u64,
}

impl Ratio {
    pub fn new(part: u64, whole: u64) -> Option<Self> {
        (whole > 0).then_some(Self { part, whole })
    }
}

/// What the driver's rows tell besides busy time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Engine {
    Memory,
    Encoder,
    Decoder,
}

#[derive(Debug)]
pub struct Snapshot {
    pub started: Moment,
    pub at: Moment,
    pub devices: Vec<DeviceTotals>,
    /// Ordered by workload.
    pub workloads: Vec<WorkloadTotals>,
    pub ports: Vec<PortTotals>,
    pub dropped: Dropped,
}

impl Snapshot {
    pub fn workload(&self, workload: &Workload) -> Option<&WorkloadTotals> {
        let index = self
            .workloads
            .binary_search_by(|totals| (*totals.workload).cmp(workload));
        self.workloads.get(index.ok()?)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Dropped {
    /// Past a bound, repeated, or about a process or GPU that the ledger doesn't have.
    pub observations: u64,
    /// Ended workloads whose usage records would start from zero, should they return.
    pub histories: u64,
}

#[derive(Debug)]
pub struct DeviceTotals {
    pub gpu: Arc<Gpu>,
    /// `None` until the driver has told it once.
    pub busy_nanos: Option<Balance>,
    pub energy_microjoules: Option<Balance>,
    pub wall_nanos: WallTime,
    /// `None` until it has been read.
    pub mode: Option<Mode>,
    pub gauges: Gauges,
    /// This and `activity` are over the time since the last export.
    pub utilization: Known<Option<Ratio>>,
    pub activity: Activities,
    pub instances: Vec<InstanceTotals>,
    pub levels: Vec<(Level, Known<u64>)>,
    /// Since the agent's start, each with the reason if it has stopped.
    pub counts: Vec<(Count, Option<u64>, Known<()>)>,
    /// Whether the driver tells what each of these takes.
    pub workload_busy: Known<()>,
    pub workload_memory: Known<()>,
    pub workload_share: Known<()>,
}

pub type Activities = Vec<(Activity, Known<Ratio>)>;

#[derive(Debug)]
pub struct InstanceTotals {
    pub instance: Arc<Instance>,
    pub memory: Known<Memory>,
    pub activity: Activities,
}

#[derive(Debug)]
pub struct PortTotals {
    pub port: Arc<Port>,
    pub is_up: Option<bool>,
    pub counts: Vec<(PortCount, u64)>,
}

#[derive(Debug)]
pub struct WorkloadTotals {
    pub workload: Arc<Workload>,
    pub names: Arc<Names>,
    /// It was given a device that matches no card.
    pub is_unresolved: bool,
    pub since: Moment,
    pub gpus: Vec<GpuUse>,
    /// Ordered by GPU, then by kind.
    pub calls: Vec<(Option<Uuid>, CallKind, Durations)>,
    pub host: HostUse,
}

/// A workload on one GPU, or on one MIG instance of it.
#[derive(Debug)]
pub struct GpuUse {
    pub gpu: Uuid,
    pub instance: Option<Arc<Instance>>,
    pub busy_nanos: Tally<Method>,
    pub energy_microjoules: Tally<Method>,
    pub held: Duration,
    pub billed: Billed,
    pub throttle_nanos: Vec<(Throttle, u64)>,
    pub idle_for: Option<Duration>,
    pub standing: Option<Standing>,
    pub has_used_unassigned: bool,
    pub utilization: Option<Ratio>,
    pub engines: Vec<(Engine, Ratio)>,
    pub activity: Vec<(Activity, Ratio)>,
    pub memory_bytes: Option<u64>,
    pub processes: u32,
    /// How much of its CPUs and of its host memory is on this GPU's NUMA node.
    pub local_cpus: Option<Ratio>,
    pub local_memory: Option<Ratio>,
}

/// What the schedulers say of a workload's claim on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Assigned,
    Unassigned,
    Unknown,
}

/// A workload on the host. The ratios are per GPU that it holds.
#[derive(Debug, Default)]
pub struct HostUse {
    pub stall_nanos: Vec<(Stall, u64)>,
    pub cores_used: Option<Ratio>,
    pub cores_allowed: Option<Ratio>,
    pub bytes_used: Option<Ratio>,
    pub bytes_allowed: Option<Ratio>,
}

/// The totals that a workload has, but not each of its processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Billed {
    pub share_nanos: u64,
    pub assigned_nanos: Option<u64>,
    pub idle_nanos: Option<u64>,
    pub memory_kibibyte_seconds: Option<u64>,
}

impl Billed {
    pub fn plus(self, other: Self) -> Self {
        Self {
            share_nanos: self.share_nanos + other.share_nanos,
            assigned_nanos: both(self.assigned_nanos, other.assigned_nanos),
            idle_nanos: both(self.idle_nanos, other.idle_nanos),
            memory_kibibyte_seconds: both(
                self.memory_kibibyte_seconds,
                other.memory_kibibyte_seconds,
            ),
        }
    }
}

/// The sum of what is known.
pub fn both(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).reduce(u64::saturating_add)
}

#[derive(Debug, Default)]
pub struct Records {
    pub spans: Vec<Segment>,
    pub usage: Vec<Usage>,
    pub events: Vec<Event>,
}

/// Something that happened to a process on a GPU that it holds.
#[derive(Debug)]
pub struct Event {
    pub workload: Arc<Workload>,
    pub names: Arc<Names>,
    pub process: ProcessId,
    pub gpu: Uuid,
    pub at: Moment,
    pub what: Happening,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// This scheduler gave the GPU to another or to nobody.
    UnassignedUse(Scheduler),
    /// The card works over fewer PCIe lanes than it could.
    DegradedLink { width: u64, max_width: u64 },
}

/// What a process or a workload has used of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Used {
    pub held: Duration,
    pub busy_nanos: Option<u64>,
    pub energy_microjoules: Option<u64>,
}

impl Used {
    pub fn plus(self, other: Self) -> Self {
        Self {
            held: self.held + other.held,
            busy_nanos: both(self.busy_nanos, other.busy_nanos),
            energy_microjoules: both(self.energy_microjoules, other.energy_microjoules),
        }
    }
}

/// A stretch of one process's use of GPUs. Its amounts are its own, so segments can be summed.
#[derive(Debug)]
pub struct Segment {
    pub workload: Arc<Workload>,
    pub names: Arc<Names>,
    pub run: Option<Arc<Names>>,
    pub process: ProcessId,
    pub name: String,
    pub slurm_step: Option<String>,
    pub index: u32,
    pub start: Moment,
    pub end: Moment,
    pub gpus: Vec<(Uuid, Used)>,
    pub peak_memory_bytes: Option<u64>,
    pub calls: Durations,
    /// How many there were of each kind, for the first kinds that it made.
    pub calls_by_kind: Vec<(Option<Uuid>, CallKind, u64)>,
    /// No segment follows in this run of the agent.
    pub is_last: bool,
    pub exit: Option<ExitStatus>,
}

/// A workload's totals so far on one GPU, or its calls that name none.
#[derive(Debug)]
pub struct Usage {
    pub workload: Arc<Workload>,
    pub names: Arc<Names>,
    pub gpu: Option<Uuid>,
    pub sequence: u64,
    pub since: Moment,
    pub at: Moment,
    pub ended: bool,
    pub amounts: UsageAmounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UsageAmounts {
    /// `None` if it only made calls.
    pub used: Option<Used>,
    pub billed: Billed,
    pub calls: u64,
    pub call_time: Duration,
}
