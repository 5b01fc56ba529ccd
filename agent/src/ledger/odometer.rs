//! Counters that others keep, as totals that start at zero and never fall.

use std::collections::BTreeMap;

pub struct Odometers<Key>(BTreeMap<Key, Odometer>);

struct Odometer {
    last: u64,
    total: u64,
}

impl<Key> Default for Odometers<Key> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Key: Ord + Clone> Odometers<Key> {
    /// Returns the gain. A counter that fell, or gained over `most`, has been reset, has wrapped
    /// or is garbage. Those can't be told apart, so that one step counts as nothing.
    pub fn read(&mut self, key: Key, value: u64, most: u64) -> u64 {
        let odometer = self.0.entry(key).or_insert(Odometer {
            last: value,
            total: 0,
        });
        let gain = value.checked_sub(std::mem::replace(&mut odometer.last, value));
        let gain = gain.filter(|&gain| gain <= most).unwrap_or(0);
        odometer.total = odometer.total.saturating_add(gain);
        gain
    }

    /// For what is reported as gains already.
    pub fn add(&mut self, key: Key, gain: u64) {
        let odometer = self.0.entry(key).or_insert(Odometer { last: 0, total: 0 });
        odometer.total = odometer.total.saturating_add(gain);
    }

    pub fn total(&self, key: &Key) -> Option<u64> {
        self.0.get(key).map(|odometer| odometer.total)
    }

    pub fn totals(&self) -> Vec<(Key, u64)> {
        let totals = self.0.iter();
        totals
            .map(|(key, odometer)| (key.clone(), odometer.total))
            .collect()
    }
}
