//! Long stretches without work. Where work can't be ruled out, nobody is called idle.

use std::time::Duration;

use crate::observation::{Moment, nanos};

/// What one reading says of one workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Worked,
    Rested,
    MayHaveWorked,
}

#[derive(Default)]
pub struct Idleness {
    /// When it last worked or may have, else when it first held the GPU.
    since: Option<Moment>,
    /// Held time since then, and how much of that is in the total.
    rested_nanos: u64,
    counted_nanos: u64,
    pub total_nanos: Option<u64>,
    is_known: bool,
}

impl Idleness {
    pub fn begin(&mut self, at: Moment) {
        self.since.get_or_insert(at);
    }

    /// A stretch counts from its beginning, once it has lasted `idle_after`.
    pub fn follow(&mut self, verdict: Verdict, held_nanos: u64, at: Moment, idle_after: Duration) {
        if verdict == Verdict::Rested {
            self.rested_nanos += held_nanos;
        } else {
            (self.since, self.rested_nanos, self.counted_nanos) = (Some(at), 0, 0);
        }
        self.is_known = verdict != Verdict::MayHaveWorked;
        if self.is_known {
            let total = self.total_nanos.get_or_insert(0);
            if self.rested_nanos >= nanos(idle_after) {
                *total += self.rested_nanos - self.counted_nanos;
                self.counted_nanos = self.rested_nanos;
            }
        }
    }

    pub fn has_just_worked(&self) -> bool {
        self.is_known && self.rested_nanos == 0
    }

    /// As of the card's last reading, since nothing is known of the time after it.
    pub fn duration(&self, read_at: Moment) -> Option<Duration> {
        self.since
            .filter(|_| self.is_known)
            .map(|since| read_at - since)
    }
}
