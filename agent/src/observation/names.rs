//! What the node calls a workload, and what its schedulers have given it.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Moment, Uuid};
use crate::identity::{Workload, printable};

/// Attributes by their exported names. The first value for a name stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Names(Vec<(Cow<'static, str>, Box<str>)>);

/// A comma-separated list, and the one value that may grow.
pub const UNVERIFIED: &str = "gpuledger.unverified";

impl Names {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter()
            .find(|(name, _)| *name == key)
            .map(|(_, value)| value)
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// An empty value is none.
    pub fn add(&mut self, key: impl Into<Cow<'static, str>>, value: &str) {
        let key = key.into();
        if !value.is_empty() && !self.has(&key) {
            self.0.push((key, printable(value).into()));
        }
    }

    pub fn add_from(&mut self, other: &Self, is_wanted: impl Fn(&str) -> bool) {
        for (key, value) in other.0.iter().filter(|(key, _)| is_wanted(key)) {
            if let Some((_, known)) = self
                .0
                .iter_mut()
                .find(|(name, _)| name == key && key == UNVERIFIED)
            {
                let more = value
                    .split(',')
                    .filter(|item| known.split(',').all(|listed| listed != *item));
                *known = [&**known]
                    .into_iter()
                    .chain(more)
                    .collect::<Vec<_>>()
                    .join(",")
                    .into();
            }
            self.add(key.clone(), value);
        }
        self.0.shrink_to_fit();
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
            + self
                .iter()
                .map(|(_, value)| value.len() + 16)
                .sum::<usize>()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scheduler {
    Kubernetes,
    Slurm,
    Passthrough,
}

/// All that one scheduler has given out. It replaces that scheduler's last answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub scheduler: Scheduler,
    pub asked_at: Moment,
    pub grants: Vec<Grant>,
    /// They were given a device that matches no card.
    pub unresolved: Vec<Workload>,
    /// The scheduler's own workloads, of which it is sure that they have no other grant.
    pub members: Vec<Workload>,
    /// Workloads that are none of its own, and so have no claim on the `managed` cards.
    pub outsiders: Vec<Workload>,
    pub managed: Vec<Uuid>,
}

impl Answer {
    pub fn empty(scheduler: Scheduler, asked_at: Moment) -> Self {
        Self {
            scheduler,
            asked_at,
            grants: Vec::new(),
            unresolved: Vec::new(),
            members: Vec::new(),
            outsiders: Vec::new(),
            managed: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    pub workload: Workload,
    pub gpu: Uuid,
    /// A MIG instance's UUID.
    pub instance: Option<Uuid>,
    /// Of the card or the instance.
    pub millionths: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_list_of_what_is_unverified_grows() {
        let names = |value| {
            Names(
                [UNVERIFIED, "other"]
                    .map(|key| (key.into(), Box::from(value)))
                    .into(),
            )
        };
        let mut known = names("a,b");
        known.add_from(&names("b,c"), |_| true);
        assert_eq!(
            [known.get(UNVERIFIED), known.get("other")],
            [Some("a,b,c"), Some("a,b")]
        );
    }
}
