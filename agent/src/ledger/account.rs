//! One workload's books on one GPU, or on one MIG instance of it.

use std::{sync::Arc, time::Duration};

use super::{
    Billed, Engine, Method, Tally, Used, WorkloadRef,
    idle::Idleness,
    stopwatch::Stopwatch,
    sum,
    window::{Means, Window},
};
use crate::observation::{Instance, Moment, Scheduler, Throttle, nanos};

/// `None` is the whole card.
pub type Place = Option<Arc<Instance>>;

/// What an account is kept under.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat {
    pub workload: WorkloadRef,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// The driver credits its work to its own pid.
    #[default]
    Own,
    MpsClient,
    MpsServer,
}

/// What one process's hold adds to an account.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Presence {
    pub seat: Seat,
    pub role: Role,
    pub memory_bytes: Option<u64>,
}

#[derive(Default)]
pub struct Account {
    pub held: Stopwatch,
    /// By processes that have no part in MPS.
    pub held_outside_mps: Stopwatch,
    pub mps_clients: u32,
    /// Since when no other workload has held its card or instance.
    pub alone_since: Option<Moment>,
    /// The millionths of its card or instance that it is assigned now.
    pub grant: Option<u32>,
    /// `None` until a scheduler has answered for it.
    pub assigned: Option<Stopwatch>,
    /// The scheduler whose last answer showed that it has no claim here.
    pub unassigned_by: Option<Scheduler>,
    pub was_reported: bool,
    pub share_nanos: u64,
    pub share_at_last_reading: u64,
    pub busy: Tally<Method>,
    pub energy: Tally<Method>,
    pub idleness: Idleness,
    /// Over the processes whose memory is known, and how many those are.
    memory: (u128, u32),
    memory_byte_nanos: Option<u128>,
    pub throttle: Tally<Throttle>,
    pub held_at_last_vitals: Duration,
    /// Nanoseconds of work.
    pub busy_window: Window<u64>,
    /// Whether some of its work may be missing from that.
    pub unsure_window: Window<bool>,
    pub engine_window: Window<Tally<Engine>>,
    pub has_used_video: bool,
    pub activity: Means,
}

impl Account {
    pub fn enter(&mut self, presence: &Presence, since: Moment) {
        self.idleness.begin(since);
        self.held.start(since);
        match presence.role {
            Role::Own => self.held_outside_mps.start(since),
            Role::MpsClient => self.mps_clients += 1,
            Role::MpsServer => {}
        }
        if let Some(bytes) = presence.memory_bytes {
            self.memory = (self.memory.0 + u128::from(bytes), self.memory.1 + 1);
        }
    }

    /// Undoes [`enter`](Self::enter).
    pub fn leave(&mut self, presence: &Presence, now: Moment) {
        self.held.stop(now);
        match presence.role {
            Role::Own => self.held_outside_mps.stop(now),
            Role::MpsClient => self.mps_clients -= 1,
            Role::MpsServer => {}
        }
        if let Some(bytes) = presence.memory_bytes {
            self.memory = (self.memory.0 - u128::from(bytes), self.memory.1 - 1);
        }
    }

    pub fn is_only_an_mps_server(&self) -> bool {
        self.held_outside_mps.holds() == 0 && self.mps_clients == 0
    }

    /// `None` if the driver has told it for none of its processes.
    pub fn memory_bytes(&self) -> Option<u64> {
        let (bytes, known) = self.memory;
        (known > 0).then(|| bytes.try_into().unwrap_or(u64::MAX))
    }

    pub fn keep_memory_for(&mut self, nanos: u64) {
        if let Some(bytes) = self.memory_bytes() {
            let total = self.memory_byte_nanos.get_or_insert(0);
            *total = total.saturating_add(u128::from(bytes) * u128::from(nanos));
        }
    }

    pub fn close_window(&mut self) {
        self.busy_window.close();
        self.unsure_window.close();
        self.engine_window.close();
        self.activity.close();
    }

    pub fn used(&self, now: Moment) -> Used {
        Used {
            held: self.held.total(now),
            busy_nanos: sum(&self.busy),
            energy_microjoules: sum(&self.energy),
        }
    }

    pub fn billed(&self, now: Moment) -> Billed {
        let coarse = |fine: u128| {
            (fine / (1024 * 1_000_000_000))
                .try_into()
                .unwrap_or(u64::MAX)
        };
        Billed {
            share_nanos: self.share_nanos,
            assigned_nanos: self
                .assigned
                .as_ref()
                .map(|assigned| nanos(assigned.total(now))),
            idle_nanos: self.idleness.total_nanos,
            memory_kibibyte_seconds: self.memory_byte_nanos.map(coarse),
        }
    }
}
