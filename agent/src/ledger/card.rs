//! One GPU's books: its totals, and an account for each workload that has used it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    Balance, CardIndex, WallTime, WorkloadRef,
    account::{Account, Place, Presence, Seat},
    activity::Profiler,
    meter::Meter,
    stopwatch::Stopwatch,
    stretch::{Stretch, Tenancy},
    sum,
    vitals::VitalSigns,
    window::Window,
};
use crate::observation::{
    Absence, Gauges, Gpu, Instance, Known, Memory, Mode, Moment, Reading, nanos,
};

/// A gauge older than this is unknown, not its last value.
const GAUGE_LIFE: Duration = Duration::from_secs(5);
const LONGEST_SAMPLE_WAIT: Duration = Duration::from_secs(3);

pub struct Card {
    pub gpu: Arc<Gpu>,
    pub is_gone: bool,
    pub mode: Option<Mode>,
    pub instances: BTreeMap<Arc<Instance>, (Known<Memory>, Profiler)>,
    pub accounts: BTreeMap<Seat, Account>,
    /// Runs while anyone holds the card.
    pub occupied: Stopwatch,
    /// Wall time is shared out up to here.
    pub advanced: Moment,
    pub wall: WallTime,
    pub busy: Option<Balance>,
    pub energy: Option<Balance>,
    /// The least power that the card drew while it did no work.
    pub idle_milliwatts: Option<u32>,
    pub meter: Meter,
    pub vitals: VitalSigns,
    pub profiler: Profiler,
    /// The last reading of any kind, the last that ended a stretch, and the last with busy time.
    pub polled_at: Option<Moment>,
    pub read_at: Option<Moment>,
    pub busy_read_at: Option<Moment>,
    pub gauges: Gauges,
    /// Who held the card in the stretch before the last reading.
    pub earlier_tenancies: Vec<Tenancy>,
    /// Since the last reading, one for each place.
    pub ended_tenancies: Vec<Tenancy>,
    /// Nanoseconds of work, and those that it was measured over.
    pub busy_window: Window<u64>,
    pub window_length: Window<u64>,
    pub busy_state: Known<()>,
    pub rows_state: Known<()>,
    pub list_state: Known<()>,
    pub listed_memory_state: Known<()>,
}

pub fn find(cards: &[Card], uuid: &str) -> Option<CardIndex> {
    cards.iter().position(|card| *card.gpu.uuid == *uuid)
}

impl Card {
    pub fn new(gpu: Gpu, now: Moment) -> Self {
        Self {
            gpu: Arc::new(gpu),
            is_gone: false,
            mode: None,
            instances: BTreeMap::new(),
            accounts: BTreeMap::new(),
            occupied: Stopwatch::default(),
            advanced: now,
            wall: WallTime::default(),
            busy: None,
            energy: None,
            idle_milliwatts: None,
            meter: Meter::default(),
            vitals: VitalSigns::default(),
            profiler: Profiler::default(),
            polled_at: None,
            read_at: None,
            busy_read_at: None,
            gauges: Gauges::absent(Absence::NoAnswer),
            earlier_tenancies: Vec::new(),
            ended_tenancies: Vec::new(),
            busy_window: Window::default(),
            window_length: Window::default(),
            busy_state: Err(Absence::NoAnswer),
            rows_state: Err(Absence::NoAnswer),
            list_state: Err(Absence::NoAnswer),
            listed_memory_state: Ok(()),
        }
    }

    pub fn account(&mut self, seat: &Seat) -> &mut Account {
        self.accounts.entry(seat.clone()).or_default()
    }

    pub fn accounts_of<'a>(
        &'a self,
        workload: &'a WorkloadRef,
    ) -> impl Iterator<Item = (&'a Seat, &'a Account)> {
        let first = Seat {
            workload: workload.clone(),
            place: None,
        };
        self.accounts
            .range(first..)
            .take_while(move |(seat, _)| seat.workload == *workload)
    }

    fn seats_of(&self, workload: &WorkloadRef) -> Vec<Seat> {
        self.accounts_of(workload)
            .map(|(seat, _)| seat.clone())
            .collect()
    }

    /// The one present instance that the workload has used, if it has used just one.
    pub fn usual_place(&self, workload: &WorkloadRef) -> Place {
        let used = self
            .accounts_of(workload)
            .filter_map(|(seat, _)| seat.place.as_ref());
        let mut present = used.filter(|instance| self.instances.contains_key(*instance));
        present.next().filter(|_| present.next().is_none()).cloned()
    }

    /// Held time counts from `since`; all else from `now`.
    pub fn enter(&mut self, presence: &Presence, since: Moment, now: Moment) {
        self.advance(now);
        self.occupied.start(since);
        self.account(&presence.seat).enter(presence, since);
    }

    pub fn leave(&mut self, presence: &Presence, now: Moment) {
        self.advance(now);
        self.occupied.stop(now);
        self.account(&presence.seat).leave(presence, now);
    }

    /// Whether a reading fell between two samples. It says nothing of who worked, so its stretch
    /// is left to go on until the next sample.
    pub fn is_between_samples(&self, reading: &Reading, at: Moment) -> bool {
        reading
            .busy
            .is_ok_and(|busy| busy.window.is_zero() && busy.time.is_zero())
            && self
                .read_at
                .is_some_and(|last| at - last < LONGEST_SAMPLE_WAIT)
    }

    pub fn follow_layout(&mut self, reading: &Reading) {
        self.mode = Some(reading.mode);
        let mut before = std::mem::take(&mut self.instances);
        for read in &reading.instances {
            let profiler = before.remove(&read.instance).map(|(_, profiler)| profiler);
            self.instances.insert(
                read.instance.clone(),
                (read.memory, profiler.unwrap_or_default()),
            );
        }
        if let Some(holders) = &reading.holders {
            self.list_state = state(holders);
        }
        let listed = reading.holders.iter().flatten().flatten();
        if reading.mode == Mode::Passthrough {
            self.listed_memory_state = Err(Absence::Passthrough);
        } else if let Some(has_bytes) = listed.map(|holder| holder.memory_bytes.is_some()).max() {
            self.listed_memory_state = has_bytes.then_some(()).ok_or(Absence::NotSupported);
        }
    }

    pub fn remember(&mut self, reading: &Reading, stretch: Stretch) {
        self.read_at = Some(stretch.end);
        self.earlier_tenancies = stretch.tenancies;
        self.gauges = reading.gauges.clone();
        self.busy_state = state(&reading.busy);
        self.rows_state = state(&reading.rows);
        if let Ok(busy) = reading.busy {
            self.busy_read_at = Some(stretch.end);
            self.window_length.open += nanos(busy.window.max(busy.time));
        }
    }

    /// Exports may come faster than samples; then the last window stands.
    pub fn end_window(&mut self) {
        if self.window_length.open > 0 {
            self.window_length.close();
            self.busy_window.close();
            self.accounts.values_mut().for_each(Account::close_window);
        }
        self.profiler.end_window();
        self.instances
            .values_mut()
            .for_each(|(_, profiler)| profiler.end_window());
    }

    /// An ended workload's usage record is final, so a reading that is still to come, from a card
    /// that has been silent, must credit it with nothing more.
    pub fn stop_crediting(&mut self, workload: &WorkloadRef, now: Moment) {
        for seat in self.seats_of(workload) {
            let Some(last) = Tenancy::take(&seat, self.account(&seat), now) else {
                continue;
            };
            match self
                .ended_tenancies
                .iter_mut()
                .find(|ended| ended.place == last.place)
            {
                Some(ended) => {
                    ended.held_nanos += last.held_nanos;
                    ended.share_nanos += last.share_nanos;
                    ended.is_outside_mps |= last.is_outside_mps;
                }
                None => self.ended_tenancies.push(Tenancy {
                    workload: None,
                    ..last
                }),
            }
        }
        for tenancy in &mut self.earlier_tenancies {
            tenancy.workload.take_if(|holder| holder == workload);
        }
    }

    /// Moves a workload's part into `ended`.
    pub fn close_accounts(&mut self, workload: &WorkloadRef) {
        for seat in self.seats_of(workload) {
            let account = self.accounts.remove(&seat).unwrap_or_default();
            self.wall.ended += account.share_nanos;
            for (balance, part) in [
                (&mut self.busy, account.busy),
                (&mut self.energy, account.energy),
            ] {
                if let Some(balance) = balance {
                    balance.ended += sum(&part).unwrap_or(0);
                }
            }
        }
    }

    /// Until when the last process list can be taken for true.
    pub fn list_good_until(&self) -> Option<Moment> {
        self.list_state
            .ok()
            .and(self.read_at)
            .map(|at| at + GAUGE_LIFE)
    }

    pub fn freshness(&self, now: Moment) -> Known<()> {
        self.read_at
            .filter(|&at| now - at <= GAUGE_LIFE)
            .map(drop)
            .ok_or(Absence::NoAnswer)
    }
}

pub fn state<T>(value: &Known<T>) -> Known<()> {
    value.as_ref().map(drop).map_err(|why| *why)
}
