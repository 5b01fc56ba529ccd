//! What GPM measures. It knows no processes, so only a workload that is alone gets its figures.

use std::collections::BTreeMap;

use super::{
    Activities,
    card::{self, Card},
    window::Means,
};
use crate::observation::{Activity, Count, Known, Moment, Profile, Reading};

pub const ACTIVITIES: [Activity; 5] = [
    Activity::Engine,
    Activity::Sm,
    Activity::Occupancy,
    Activity::Tensor,
    Activity::Dram,
];

/// Of a card or an instance.
#[derive(Default)]
pub struct Profiler {
    means: Means,
    /// How the last try went.
    states: BTreeMap<Activity, Known<()>>,
}

impl Profiler {
    fn read(&mut self, profile: &Known<Profile>) {
        match profile {
            Ok(profile) => {
                self.means.add(profile);
                let states = profile.activity.iter();
                self.states
                    .extend(states.map(|(activity, value)| (*activity, card::state(value))));
            }
            Err(why) => self.states = ACTIVITIES.map(|activity| (activity, Err(*why))).into(),
        }
    }

    pub fn end_window(&mut self) {
        if !self.means.open.is_empty() {
            self.means.close();
        }
    }

    pub fn show(&self, freshness: Known<()>) -> Activities {
        let shown = self.states.iter().filter_map(|(&activity, &state)| {
            let mean = freshness.and(state).map(|()| self.means.mean(activity));
            Some((activity, mean.transpose()?))
        });
        shown.collect()
    }
}

pub fn follow(card: &mut Card, reading: &Reading, at: Moment) {
    card.profiler.read(&reading.profile);
    for &(direction, bytes) in reading
        .profile
        .iter()
        .flat_map(|profile| &profile.pcie_bytes)
    {
        card.vitals.add(Count::PcieBytes(direction), bytes);
    }
    for read in &reading.instances {
        if let Some((_, profiler)) = card.instances.get_mut(&read.instance) {
            profiler.read(&read.profile);
        }
    }
    for (seat, account) in &mut card.accounts {
        let profile = match &seat.place {
            None => reading.instances.is_empty().then_some(&reading.profile),
            Some(instance) => {
                let read = reading
                    .instances
                    .iter()
                    .find(|read| read.instance == *instance);
                read.map(|read| &read.profile)
            }
        };
        if let (Some(Ok(profile)), Some(since)) = (profile, account.alone_since)
            && since <= at - profile.window
        {
            account.activity.add(profile);
        }
    }
}
