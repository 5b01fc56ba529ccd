//! The accounts. Observations and a time go in; snapshots, spans and usage records come out.
//!
//! There is no I/O, clock or OpenTelemetry type here, and all amounts are integers, so the books
//! balance exactly and any history can be replayed.

mod busy;
mod card;
mod energy;
mod holds;
mod meter;
mod process;
mod split;
mod stopwatch;
#[cfg(test)]
mod tests;
mod totals;
mod workload;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use totals::*;

use self::{
    card::Card,
    process::{Process, Processes},
    workload::Workloads,
};
use crate::{
    identity::{Identity, Workload},
    observation::{Fact, Gpu, Moment, Observation, ProcessId, Reading, Uuid},
};

const MAX_PENDING: usize = 65_536;
const MAX_PROCESSES: usize = 16_384;
const MAX_CARDS: usize = 256;
const USAGE_PERIOD: Duration = Duration::from_secs(300);

/// Where a GPU is in [`Ledger::cards`]. Cards are never removed.
type CardIndex = usize;
type WorkloadRef = Arc<Workload>;

pub struct Ledger {
    started: Moment,
    /// Time up to here is in the books, and is not looked at again.
    settled: Moment,
    pending: Vec<Observation>,
    cards: Vec<Card>,
    processes: Processes,
    workloads: Workloads,
    next_usage: Moment,
    records: Records,
    dropped: Dropped,
}

impl Ledger {
    pub fn new(started: Moment) -> Self {
        Self {
            started,
            settled: started,
            pending: Vec::new(),
            cards: Vec::new(),
            processes: BTreeMap::new(),
            workloads: Workloads::default(),
            next_usage: started + USAGE_PERIOD,
            records: Records::default(),
            dropped: Dropped::default(),
        }
    }

    /// Takes observations in any order. They count once their time is settled.
    pub fn observe(&mut self, observation: Observation) {
        // A lost count costs only itself. A lost exit would keep its process here for good.
        let room = if matches!(observation.fact, Fact::Calls { .. }) {
            MAX_PENDING / 2
        } else {
            MAX_PENDING
        };
        if matches!(observation.fact, Fact::Gpu(_)) {
            // It was there all along, and the facts that are waiting may name it.
            self.apply(observation.fact, observation.at, false);
        } else if self.pending.len() < room {
            self.pending.push(observation);
        } else {
            self.dropped.observations += 1;
        }
    }

    /// Books all that happened up to `until`, and returns the spans and records that fell due.
    pub fn settle(&mut self, until: Moment) -> Records {
        self.book(until);
        self.cut_and_retire_processes();
        self.workloads
            .close_ended(&mut self.cards, self.settled, &mut self.records.usage);
        if self.settled >= self.next_usage {
            self.next_usage = self.settled + USAGE_PERIOD;
            self.workloads
                .record_running(&self.cards, self.settled, &mut self.records.usage);
        }
        std::mem::take(&mut self.records)
    }

    /// Like [`settle`](Self::settle), as the agent stops: nothing is left unreported.
    pub fn close(&mut self, at: Moment) -> Records {
        self.book(at);
        for process in self.processes.values_mut() {
            self.records
                .spans
                .extend(process.last_segment(self.settled, &self.cards));
            if process.exit.is_some() {
                self.workloads.process_left(&process.workload);
            }
        }
        self.workloads
            .close_ended(&mut self.cards, self.settled, &mut self.records.usage);
        self.workloads
            .record_running(&self.cards, self.settled, &mut self.records.usage);
        std::mem::take(&mut self.records)
    }

    /// The totals as of the settled time. Each call is one export: it starts a new window for
    /// utilization, and workloads whose last values have been shown move to their GPUs' `ended`.
    pub fn snapshot(&mut self) -> Snapshot {
        let now = self.settled;
        self.workloads
            .remove_shown(&mut self.cards, now, &mut self.dropped);
        for card in &mut self.cards {
            card.end_window();
        }
        Snapshot {
            started: self.started,
            at: now,
            devices: self.cards.iter().map(|card| card.totals(now)).collect(),
            workloads: self.workloads.show(&self.cards, &self.processes, now),
            dropped: self.dropped,
        }
    }

    /// Whether the next snapshot should be taken now, to keep the number of workloads bounded.
    pub fn is_crowded(&self) -> bool {
        self.workloads.is_crowded()
    }

    /// Books all that happened up to `until`, and no more.
    pub fn book(&mut self, until: Moment) {
        // Stable, so a source's facts of one moment keep their order.
        self.pending.sort_by_key(|observation| observation.at);
        let later = self
            .pending
            .split_off(self.pending.partition_point(|next| next.at <= until));
        for Observation { at, fact } in std::mem::replace(&mut self.pending, later) {
            let late = at < self.settled;
            self.settled = self.settled.max(at);
            self.apply(fact, at, late);
        }
        self.settled = self.settled.max(until);
    }

    fn apply(&mut self, fact: Fact, at: Moment, late: bool) {
        let now = self.settled;
        let applied = match fact {
            Fact::Gpu(gpu) => self.add_gpu(gpu),
            Fact::Reading { uuid, reading } => self.read(&uuid, &reading, at, late),
            Fact::Process { id, name, identity } => self.add_process(id, name, &identity),
            Fact::Exec { id, name } => self.processes.get_mut(&id).map(|process| {
                holds::release_all(process, &mut self.cards, now);
                process.name = name;
            }),
            Fact::Exit { id, status } => {
                // The probes and `/proc` may both report an exit, the second after its retirement.
                if let Some(process) = self.processes.get_mut(&id) {
                    holds::release_all(process, &mut self.cards, now);
                    process.exited(now, status);
                }
                Some(())
            }
            Fact::Context { id, on, open } => self.processes.get_mut(&id).map(|process| {
                holds::follow_context(process, &mut self.cards, &on, open, now);
            }),
            Fact::Calls {
                id,
                minor,
                kind,
                durations,
            } => self.processes.get_mut(&id).map(|process| {
                let card = minor.and_then(|minor| {
                    self.cards
                        .iter()
                        .rposition(|card| card.gpu.minor == Some(minor))
                });
                process.count_calls(card, kind, durations);
                self.workloads
                    .count_calls(&process.workload, card, kind, durations);
            }),
        };
        if applied.is_none() {
            self.dropped.observations += 1;
        }
    }

    fn add_gpu(&mut self, gpu: Gpu) -> Option<()> {
        match card::find(&self.cards, &gpu.uuid) {
            Some(index) => self.cards[index].gpu = Arc::new(gpu),
            None if self.cards.len() < MAX_CARDS => self.cards.push(Card::new(gpu)),
            None => return None,
        }
        Some(())
    }

    fn add_process(&mut self, id: ProcessId, name: String, identity: &Identity) -> Option<()> {
        if !self.processes.contains_key(&id) {
            if self.processes.len() >= MAX_PROCESSES {
                return None;
            }
            let workload = self
                .workloads
                .process_joined(&identity.workload, self.settled);
            let step = identity.slurm_step.clone();
            self.processes
                .insert(id, Process::new(id, name, workload, step, self.settled));
        }
        Some(())
    }

    fn read(&mut self, uuid: &Uuid, reading: &Reading, at: Moment, late: bool) -> Option<()> {
        let index = card::find(&self.cards, uuid)?;
        let (card, now) = (&mut self.cards[index], self.settled);
        if card.read_at.is_some_and(|last| at <= last) {
            // A repeat would count twice, and its counter is behind the one already booked.
            return None;
        }
        let processes = &mut self.processes;
        if !card.is_between_samples(reading, at) {
            let stretch = card.end_stretch(at, now);
            let shares = busy::attribute(card, index, reading, &stretch, processes, late);
            energy::attribute(card, index, reading, &stretch, &shares, processes, late);
            card.remember(reading, stretch);
        }
        if let Some(holders) = &reading.holders {
            card.list_state = card::state(holders);
        }
        match (&reading.holders, &reading.weights) {
            _ if late => {}
            (Some(Ok(holders)), _) => holds::follow_list(processes, card, index, holders, now),
            (_, Ok(rows)) if card.list_state.is_err() => {
                holds::follow_rows(processes, card, index, rows, now)
            }
            _ => {}
        }
        Some(())
    }

    fn cut_and_retire_processes(&mut self) {
        let now = self.settled;
        self.processes.retain(|_, process| {
            let retires = process.is_fully_counted(now, &self.cards);
            if retires {
                self.records
                    .spans
                    .extend(process.last_segment(now, &self.cards));
                self.workloads.process_left(&process.workload);
            } else {
                self.records
                    .spans
                    .extend(process.due_segment(now, &self.cards));
            }
            !retires
        });
    }
}
