//! The clocks. The agent keeps monotonic time, and turns it into wall time only to export it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use gpuledger_ebpf::NANOS_PER_TICK;
use nix::time::{ClockId, clock_gettime};

use crate::observation::{Moment, nanos};

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock)
        .expect("every Linux has this clock")
        .into()
}

pub fn now() -> Moment {
    Moment(nanos(read(ClockId::CLOCK_MONOTONIC)))
}

pub fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// The relation of the monotonic and boot clocks to the wall clock.
#[derive(Clone, Copy, Debug)]
pub struct WallClock {
    monotonic_zero: SystemTime,
    boot: SystemTime,
}

impl WallClock {
    pub fn now() -> Self {
        let wall = since_epoch(SystemTime::now());
        let zero = |clock| UNIX_EPOCH + wall.saturating_sub(read(clock));
        Self {
            monotonic_zero: zero(ClockId::CLOCK_MONOTONIC),
            boot: zero(ClockId::CLOCK_BOOTTIME),
        }
    }

    /// Follows a step of the wall clock. The jitter of reading two clocks is ignored, so that a
    /// moment keeps one timestamp.
    pub fn follow_steps(&mut self) {
        let now = Self::now();
        let step = since_epoch(now.monotonic_zero).abs_diff(since_epoch(self.monotonic_zero));
        if step > Duration::from_secs(1) {
            *self = now;
        }
    }

    pub fn time(&self, moment: Moment) -> SystemTime {
        self.monotonic_zero + Duration::from_nanos(moment.0)
    }

    pub fn process_start(&self, ticks: u64) -> SystemTime {
        self.boot + Duration::from_nanos(ticks.saturating_mul(NANOS_PER_TICK))
    }
}
