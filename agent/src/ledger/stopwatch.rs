//! Wall time during which at least one of several holds lasts.

use std::time::Duration;

use crate::observation::Moment;

#[derive(Debug, Default)]
pub struct Stopwatch {
    holds: u32,
    since: Moment,
    total: Duration,
    at_last_lap: Duration,
}

impl Stopwatch {
    pub fn holds(&self) -> u32 {
        self.holds
    }

    /// `since` may be in the past, but counts only from the last start or stop.
    pub fn start(&mut self, since: Moment) {
        let since = since.max(self.since);
        self.total = self.total(since);
        self.since = since;
        self.holds += 1;
    }

    pub fn stop(&mut self, now: Moment) {
        self.total = self.total(now);
        self.since = now;
        self.holds = self.holds.saturating_sub(1);
    }

    pub fn total(&self, now: Moment) -> Duration {
        if self.holds > 0 {
            self.total + (now - self.since)
        } else {
            self.total
        }
    }

    /// The time since the last lap.
    pub fn lap(&mut self, now: Moment) -> Duration {
        let total = self.total(now);
        total.saturating_sub(std::mem::replace(&mut self.at_last_lap, total))
    }
}
