//! A card's slow values, and the throttling that its holders suffered.

use std::{collections::BTreeMap, time::Duration};

use super::{
    Happening, add,
    card::{self, Card},
    odometer::Odometers,
    split::fraction,
};
use crate::observation::{Absence, Count, Known, Level, Moment, Reading, Vitals, nanos};

/// Three of their periods.
const LEVEL_LIFE: Duration = Duration::from_secs(30);
/// No card is throttled for longer than the time that has passed, but its counter moves in steps.
const THROTTLE_SLACK: Duration = Duration::from_secs(60);
/// Far more than any link carries or any fault gives, so that only garbage is above it.
const MOST_PER_SECOND: u64 = 10_000_000_000_000;
/// Room for every link's counters, and for hundreds of kinds of Xid.
const MAX_COUNTS: usize = 512;

#[derive(Default)]
pub struct VitalSigns {
    read_at: Option<Moment>,
    levels: Vec<(Level, Known<u64>)>,
    odometers: Odometers<Count>,
    /// How the last try went, and when it last worked.
    states: BTreeMap<Count, (Known<()>, Option<Moment>)>,
    is_link_degraded: bool,
    pub dropped: u64,
}

impl VitalSigns {
    fn has_room_for(&mut self, count: Count) -> bool {
        let has_room = self.states.len() < MAX_COUNTS || self.states.contains_key(&count);
        self.dropped += u64::from(!has_room);
        has_room
    }

    pub fn add(&mut self, count: Count, gain: u64) {
        if self.has_room_for(count) {
            self.odometers.add(count, gain);
            self.states.insert(count, (Ok(()), None));
        }
    }

    /// Returns the gain.
    fn read(&mut self, count: Count, value: Known<u64>, at: Moment) -> u64 {
        if let (Count::Xids(_), Ok(gain)) = (count, value) {
            self.add(count, gain);
            return gain;
        }
        if !self.has_room_for(count) {
            return 0;
        }
        let (state, last) = self.states.entry(count).or_insert((Ok(()), None));
        *state = card::state(&value);
        let Ok(value) = value else { return 0 };
        let elapsed = at - last.replace(at).unwrap_or(at);
        let most = match count {
            Count::ThrottleNanos(_) => nanos(elapsed + THROTTLE_SLACK),
            _ => MOST_PER_SECOND.saturating_mul(elapsed.as_secs() + 1),
        };
        self.odometers.read(count, value, most)
    }

    /// An idle card may narrow its link to save power, so only a working one is judged.
    pub fn newly_degraded_link(&mut self, reading: &Reading) -> Option<Happening> {
        let level = |wanted| {
            self.levels
                .iter()
                .find(|(level, _)| *level == wanted)?
                .1
                .ok()
        };
        let (width, max_width) = (level(Level::PcieWidth)?, level(Level::PcieMaxWidth)?);
        self.is_link_degraded &= width < max_width;
        let is_working = reading
            .busy
            .is_ok_and(|busy| !busy.time.is_zero() && busy.time >= busy.window / 2);
        let is_news = width < max_width && is_working && !self.is_link_degraded;
        self.is_link_degraded |= is_news;
        if width >= max_width || is_news {
            self.add(Count::LinkDegradations, is_news.into());
        }
        is_news.then_some(Happening::DegradedLink { width, max_width })
    }

    pub fn uses_video(&self) -> bool {
        self.levels.iter().any(|level| {
            matches!(
                level,
                (Level::EncoderPercent | Level::DecoderPercent, Ok(1..))
            )
        })
    }

    pub fn levels(&self, card: Known<()>, now: Moment) -> Vec<(Level, Known<u64>)> {
        let is_fresh = self.read_at.is_some_and(|at| now - at <= LEVEL_LIFE);
        let freshness = card.and(is_fresh.then_some(()).ok_or(Absence::NoAnswer));
        self.levels
            .iter()
            .map(|&(level, value)| (level, freshness.and(value)))
            .collect()
    }

    pub fn counts(&self, card: Known<()>) -> Vec<(Count, Option<u64>, Known<()>)> {
        let states = self.states.iter();
        states
            .map(|(count, (state, _))| (*count, self.odometers.total(count), card.and(*state)))
            .collect()
    }
}

pub fn follow(card: &mut Card, vitals: &Vitals, at: Moment, now: Moment) {
    let signs = &mut card.vitals;
    let elapsed = nanos(at - signs.read_at.replace(at).unwrap_or(at));
    signs.levels.clone_from(&vitals.levels);
    // That stands for the whole kind, and only while it can't be read.
    signs.states.remove(&Count::Xids(0));
    let mut throttled = Vec::new();
    for &(count, value) in &vitals.counts {
        if let (Count::ThrottleNanos(why), gain @ 1..) = (count, signs.read(count, value, at)) {
            throttled.push((why, gain.min(elapsed)));
        }
    }
    // Throttling is not divided: every holder suffers all of it, for as long as it holds the card.
    for account in card.accounts.values_mut() {
        let total = account.held.total(now);
        let held = nanos(total - std::mem::replace(&mut account.held_at_last_vitals, total));
        for &(why, gain) in throttled.iter().filter(|_| held > 0) {
            add(&mut account.throttle, why, fraction(gain, held, elapsed));
        }
    }
}
