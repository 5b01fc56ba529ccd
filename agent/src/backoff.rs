//! When to try again something that failed.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use crate::observation::Moment;

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
    retry_at: Moment,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            failures: 0,
            retry_at: Moment(0),
        }
    }

    pub fn retry_at(&self) -> Moment {
        self.retry_at
    }

    pub fn is_failing(&self) -> bool {
        self.failures > 0
    }

    pub fn is_due(&self, now: Moment) -> bool {
        now >= self.retry_at
    }

    /// Returns whether this is the first failure in a row.
    pub fn failed(&mut self, now: Moment) -> bool {
        let wait = self
            .first
            .saturating_mul(2u32.saturating_pow(self.failures))
            .min(self.longest);
        // Up to a quarter less, so that a fleet does not retry in step.
        let jitter = wait / 1024 * u32::from(RandomState::new().hash_one(now.0) as u8);
        self.retry_at = now + (wait - jitter);
        self.failures = self.failures.saturating_add(1);
        self.failures == 1
    }

    pub fn wait_until(&mut self, earliest: Moment) {
        self.retry_at = self.retry_at.max(earliest);
    }

    /// Returns whether it had been failing.
    pub fn succeeded(&mut self) -> bool {
        self.retry_at = Moment(0);
        std::mem::take(&mut self.failures) > 0
    }
}
