//! One GPU's books: its totals, and an account for each workload that has used it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    Balance, CardIndex, DeviceTotals, GpuUse, Method, Tally, Used, Utilization, WorkloadRef,
    meter::Meter, stopwatch::Stopwatch, sum,
};
use crate::observation::{Absence, Gauges, Gpu, Known, Moment, Reading, nanos};

/// A gauge older than this is unknown, not its last value.
const GAUGE_LIFE: Duration = Duration::from_secs(5);
const LONGEST_SAMPLE_WAIT: Duration = Duration::from_secs(3);

pub struct Card {
    pub gpu: Arc<Gpu>,
    pub accounts: BTreeMap<WorkloadRef, Account>,
    /// Runs while anyone holds the card.
    pub occupied: Stopwatch,
    pub busy: Option<Balance>,
    pub energy: Option<Balance>,
    /// The least power that the card drew while it did no work.
    pub idle_milliwatts: Option<u32>,
    pub read_at: Option<Moment>,
    pub meter: Meter,
    gauges: Gauges,
    /// Who held the card in the stretch before the last reading.
    pub earlier_holders: Vec<Option<WorkloadRef>>,
    /// Held time since the last reading, of workloads whose books have been closed.
    ended_holders_nanos: u64,
    pub window: Window,
    window_length: Window,
    busy_state: Known<()>,
    weights_state: Known<()>,
    pub list_state: Known<()>,
}

#[derive(Default)]
pub struct Account {
    pub held: Stopwatch,
    pub busy: Tally<Method>,
    pub energy: Tally<Method>,
    pub window: Window,
}

/// Nanoseconds gathered since the last export, and those of the window before.
#[derive(Default)]
pub struct Window {
    pub open: u64,
    closed: u64,
}

impl Window {
    fn close(&mut self) {
        self.closed = std::mem::take(&mut self.open);
    }
}

/// The time between two readings.
pub struct Stretch {
    pub end: Moment,
    pub nanos: u64,
    pub occupied_nanos: u64,
    /// For how many nanoseconds each workload held the card; `None` for those that have ended.
    pub holders: Vec<(Option<WorkloadRef>, u64)>,
}

pub fn find(cards: &[Card], uuid: &str) -> Option<CardIndex> {
    cards.iter().position(|card| *card.gpu.uuid == *uuid)
}

impl Card {
    pub fn new(gpu: Gpu) -> Self {
        Self {
            gpu: Arc::new(gpu),
            accounts: BTreeMap::new(),
            occupied: Stopwatch::default(),
            busy: None,
            energy: None,
            idle_milliwatts: None,
            read_at: None,
            meter: Meter::default(),
            gauges: Gauges::absent(Absence::NoAnswer),
            earlier_holders: Vec::new(),
            ended_holders_nanos: 0,
            window: Window::default(),
            window_length: Window::default(),
            busy_state: Err(Absence::NoAnswer),
            weights_state: Err(Absence::NoAnswer),
            list_state: Err(Absence::NoAnswer),
        }
    }

    pub fn account(&mut self, workload: &WorkloadRef) -> &mut Account {
        self.accounts.entry(workload.clone()).or_default()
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

    /// `at` is when the reading was taken, and `now` when it is booked.
    pub fn end_stretch(&mut self, at: Moment, now: Moment) -> Stretch {
        let laps = self
            .accounts
            .iter_mut()
            .map(|(workload, account)| (Some(workload.clone()), nanos(account.held.lap(now))));
        let laps = laps.chain([(None, std::mem::take(&mut self.ended_holders_nanos))]);
        Stretch {
            end: at,
            nanos: self.read_at.map_or(0, |last| nanos(at - last)),
            holders: laps.filter(|(_, held)| *held > 0).collect(),
            occupied_nanos: nanos(self.occupied.lap(now)),
        }
    }

    pub fn remember(&mut self, reading: &Reading, stretch: Stretch) {
        self.read_at = Some(stretch.end);
        self.earlier_holders = stretch
            .holders
            .into_iter()
            .map(|(holder, _)| holder)
            .collect();
        self.gauges = reading.gauges.clone();
        self.busy_state = state(&reading.busy);
        self.weights_state = state(&reading.weights);
        if let Ok(busy) = reading.busy {
            self.window_length.open += nanos(busy.window.max(busy.time));
        }
    }

    /// Exports may come faster than samples; then the last window stands.
    pub fn end_window(&mut self) {
        if self.window_length.open > 0 {
            self.window_length.close();
            self.window.close();
            self.accounts
                .values_mut()
                .for_each(|account| account.window.close());
        }
    }

    /// An ended workload's usage record is final, so a reading that is still to come, from a card
    /// that has been silent, must credit it with nothing more.
    pub fn stop_crediting(&mut self, workload: &WorkloadRef, now: Moment) {
        if let Some(account) = self.accounts.get_mut(workload) {
            self.ended_holders_nanos += nanos(account.held.lap(now));
        }
        for holder in &mut self.earlier_holders {
            holder.take_if(|holder| holder == workload);
        }
    }

    /// Moves a workload's part into `ended`.
    pub fn close_account(&mut self, workload: &WorkloadRef) {
        let Some(account) = self.accounts.remove(workload) else {
            return;
        };
        for (balance, part) in [
            (&mut self.busy, account.busy),
            (&mut self.energy, account.energy),
        ] {
            if let Some(balance) = balance {
                balance.ended += sum(&part).unwrap_or(0);
            }
        }
    }

    pub fn totals(&self, now: Moment) -> DeviceTotals {
        let fresh = self.freshness(now);
        DeviceTotals {
            gpu: self.gpu.clone(),
            busy_nanos: self.busy.clone(),
            energy_microjoules: self.energy.clone(),
            gauges: fresh.map_or_else(Gauges::absent, |()| self.gauges.clone()),
            utilization: fresh
                .and(self.busy_state)
                .map(|()| self.utilization(&self.window)),
            process_weights: fresh.and(self.weights_state),
            process_list: fresh.and(self.list_state),
        }
    }

    /// `listed_bytes` is what NVML last listed for the workload's processes that hold the card.
    pub fn gpu_use(&self, account: &Account, listed_bytes: Option<u64>, now: Moment) -> GpuUse {
        let fresh = self.freshness(now);
        let processes = account.held.holds();
        let is_alone = self.occupied.holds() == processes;
        let knows_busy = fresh.and(self.busy_state).is_ok()
            && (self.weights_state.is_ok() || is_alone)
            && !account.busy.is_empty();
        let memory_bytes = if processes == 0 {
            Some(0)
        } else {
            listed_bytes
        };
        GpuUse {
            gpu: self.gpu.uuid.clone(),
            busy_nanos: account.busy.clone(),
            energy_microjoules: account.energy.clone(),
            held: account.held.total(now),
            utilization: self.utilization(&account.window).filter(|_| knows_busy),
            memory_bytes: memory_bytes.filter(|_| fresh.and(self.list_state).is_ok()),
            processes,
        }
    }

    fn freshness(&self, now: Moment) -> Known<()> {
        self.read_at
            .filter(|&at| now - at <= GAUGE_LIFE)
            .map(drop)
            .ok_or(Absence::NoAnswer)
    }

    fn utilization(&self, busy: &Window) -> Option<Utilization> {
        let window_nanos = self.window_length.closed;
        (window_nanos > 0).then_some(Utilization {
            busy_nanos: busy.closed,
            window_nanos,
        })
    }
}

impl Account {
    pub fn used(&self, now: Moment) -> Used {
        Used {
            held: self.held.total(now),
            busy_nanos: sum(&self.busy),
            energy_microjoules: sum(&self.energy),
        }
    }
}

pub fn state<T>(value: &Known<T>) -> Known<()> {
    value.as_ref().map(drop).map_err(|why| *why)
}
