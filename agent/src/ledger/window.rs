//! Gauges that are averaged from one export to the next.

use std::collections::BTreeMap;

use super::Ratio;
use crate::observation::{Activity, MILLION, Profile, nanos};

/// What has gathered since the last export, and what did in the window before.
#[derive(Default)]
pub struct Window<T> {
    pub open: T,
    pub closed: T,
}

impl<T: Default> Window<T> {
    pub fn close(&mut self) {
        self.closed = std::mem::take(&mut self.open);
    }
}

/// For each activity, its nanoseconds at full strength, and those that were measured.
pub type Means = Window<BTreeMap<Activity, (u64, u64)>>;

impl Means {
    pub fn add(&mut self, profile: &Profile) {
        let window = nanos(profile.window);
        for &(activity, millionths) in &profile.activity {
            if let Ok(millionths) = millionths {
                let (active, measured) = self.open.entry(activity).or_default();
                *active += super::split::fraction(window, millionths.into(), MILLION.into());
                *measured += window;
            }
        }
    }

    pub fn mean(&self, activity: Activity) -> Option<Ratio> {
        let &(active, measured) = self.closed.get(&activity)?;
        Ratio::new(active, measured)
    }
}
