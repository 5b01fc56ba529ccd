//! Makes and destroys a card's MIG instances.

use std::time::Duration;

use crate::scenario::Instance;

/// From time zero; `None` is the time before it.
type Time = Option<Duration>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    Planned,
    Exists { since: Time },
    Destroyed { since: Time, at: Duration },
}

impl Life {
    pub fn exists(self) -> bool {
        matches!(self, Self::Exists { .. })
    }
}

/// Moves each on, as far as the time and its users allow.
pub fn advance(
    plans: &[Instance],
    lives: &mut [Life],
    time: Time,
    is_needed: impl Fn(usize) -> bool,
) {
    for (position, (plan, life)) in plans.iter().zip(&mut *lives).enumerate() {
        if let (Life::Exists { since }, Some(at)) = (*life, time)
            && !plan.is_planned_at(time)
            && !is_needed(position)
        {
            *life = Life::Destroyed { since, at };
        }
    }
    for (position, plan) in plans.iter().enumerate() {
        let mut others = plans.iter().zip(&*lives);
        // What should have gone by its start may still have its slot, its id or its slices.
        let is_blocked = |(other, life): (&Instance, &Life)| {
            other.until.is_some()
                && other.until <= plan.from
                && !matches!(life, Life::Destroyed { .. })
        };
        if lives[position] == Life::Planned && plan.from <= time && !others.any(is_blocked) {
            lives[position] = Life::Exists { since: time };
        }
    }
}

/// The next planned change after `time`.
pub fn next_change(plans: &[Instance], time: Duration) -> Option<Duration> {
    let times = plans
        .iter()
        .flat_map(|plan| [plan.from, plan.until])
        .flatten();
    times.filter(|&at| at > time).min()
}
