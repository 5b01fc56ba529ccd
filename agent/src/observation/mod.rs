//! What the sources tell the ledger.

mod host;
mod names;
mod reading;
mod vitals;

use std::{
    ops::{Add, AddAssign, Sub},
    sync::Arc,
    time::Duration,
};

use gpuledger_ebpf::DURATION_BUCKETS;
use serde::{Deserialize, Serialize};

pub use self::{host::*, names::*, reading::*, vitals::*};
use crate::identity::{Identity, Workload};

/// Nanoseconds of the monotonic clock, which the probes use too. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub u64);

/// A duration in nanoseconds; the 584 years that fit are enough.
pub fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

impl Add<Duration> for Moment {
    type Output = Self;
    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(nanos(later)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;
    fn sub(self, earlier: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(earlier)))
    }
}

impl Sub for Moment {
    type Output = Duration;
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(Deserialize))]
pub struct Observation {
    pub at: Moment,
    pub fact: Fact,
}

#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(Deserialize))]
pub enum Fact {
    Gpu(Gpu),
    /// The card is no longer there under this id.
    GpuGone(Uuid),
    Reading {
        uuid: Uuid,
        reading: Box<Reading>,
    },
    /// A process uses the driver. It comes before any other fact about that process.
    Process {
        id: ProcessId,
        name: String,
        identity: Arc<Identity>,
    },
    /// The process has been put in another workload's cgroup.
    Moved {
        id: ProcessId,
        identity: Arc<Identity>,
    },
    /// The CPUs that a process may use, and now and then its workload's cgroup.
    Surroundings {
        id: ProcessId,
        cpus: Option<CpuSet>,
        cgroup: Option<Box<CgroupReading>>,
    },
    /// More names for a workload that the ledger has.
    Named {
        workload: Workload,
        names: Arc<Names>,
    },
    /// The run that a process is part of, by its environment.
    Run {
        id: ProcessId,
        names: Arc<Names>,
    },
    Assigned(Box<Answer>),
    /// Every port of the host.
    Ports(Vec<PortReading>),
    /// The process runs another program, which ends its contexts.
    Exec {
        id: ProcessId,
        name: String,
    },
    Exit {
        id: ProcessId,
        status: Option<ExitStatus>,
    },
    Context {
        id: ProcessId,
        on: ContextKind,
        open: bool,
    },
    /// Calls since the last such fact. `minor` is the N of `/dev/nvidiaN`.
    Calls {
        id: ProcessId,
        minor: Option<u32>,
        kind: CallKind,
        durations: Durations,
    },
}

/// A pid alone is reused; with the start time it is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// As in `/proc/PID/stat`.
    pub start_ticks: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitStatus {
    Code(u8),
    Signal(u8),
}

/// The two signs of a context, each with its own way to name the GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ContextKind {
    /// By the driver's GPU id, if the probes saw it.
    Channel(Option<u32>),
    AddressSpace(Uuid),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct CallKind {
    pub operation: &'static str,
    pub error: Option<&'static str>,
}

/// The name of an operation or an error that has none.
pub const OTHER: &str = "_OTHER";

/// A histogram over [`gpuledger_ebpf::DURATION_BOUNDS_NANOS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Durations {
    pub buckets: [u64; DURATION_BUCKETS],
    pub total: Duration,
}

impl Durations {
    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }
}

impl AddAssign for Durations {
    fn add_assign(&mut self, other: Self) {
        for (bucket, more) in self.buckets.iter_mut().zip(other.buckets) {
            *bucket += more;
        }
        self.total += other.total;
    }
}

/// A GPU's UUID as NVML prints it.
pub type Uuid = Arc<str>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: Uuid,
    pub index: Option<u32>,
    pub minor: Option<u32>,
    pub pci: Option<PciAddress>,
    pub model: Option<String>,
    pub driver_version: Option<String>,
    pub numa_node: Option<NumaNode>,
}

impl Gpu {
    pub fn is_named_by(&self, context: &ContextKind) -> bool {
        match context {
            ContextKind::AddressSpace(uuid) => self.uuid.eq_ignore_ascii_case(uuid),
            ContextKind::Channel(id) => id.is_some() && self.pci.map(PciAddress::gpu_id) == *id,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
}

impl std::fmt::Display for PciAddress {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            domain,
            bus,
            device,
        } = self;
        write!(formatter, "{domain:04x}:{bus:02x}:{device:02x}.0")
    }
}

impl PciAddress {
    /// From `0000:1b:00.0`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split([':', '.']);
        Some(Self {
            domain: u32::from_str_radix(parts.next()?, 16).ok()?,
            bus: u8::from_str_radix(parts.next()?, 16).ok()?,
            device: u8::from_str_radix(parts.next()?, 16).ok()?,
        })
    }

    /// The id that the driver gives the GPU at this address (`gpuGenerate32BitId`).
    fn gpu_id(self) -> u32 {
        (self.domain & 0xffff) << 16 | u32::from(self.bus) << 8 | u32::from(self.device)
    }
}
