//! The accounts. Observations and a time go in; snapshots, spans and usage records come out.
//!
//! There is no I/O, clock or OpenTelemetry type here, and all amounts are integers, so the books
//! balance exactly and any history can be replayed.

mod account;
mod activity;
mod assignment;
mod busy;
mod card;
mod energy;
mod holds;
mod idle;
mod meter;
mod naming;
mod odometer;
mod ports;
mod process;
pub mod recording;
mod share;
mod split;
mod stopwatch;
mod stretch;
mod surroundings;
#[cfg(test)]
mod tests;
mod totals;
mod view;
mod vitals;
mod window;
mod workload;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use totals::*;

use self::{
    assignment::Schedulers,
    card::Card,
    ports::Ports,
    process::{Process, Processes},
    stretch::Stretch,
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
    /// How long a stretch without work must last to count as idle time.
    idle_after: Duration,
    /// Time up to here is in the books, and is not looked at again.
    settled: Moment,
    pending: Vec<Observation>,
    cards: Vec<Card>,
    processes: Processes,
    workloads: Workloads,
    schedulers: Schedulers,
    ports: Ports,
    next_usage: Moment,
    records: Records,
    dropped: Dropped,
}

impl Ledger {
    pub fn new(started: Moment, idle_after: Duration) -> Self {
        Self {
            started,
            idle_after,
            ports: Ports::default(),
            schedulers: Schedulers::default(),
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
            self.apply(observation.fact, observation.at);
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
        self.take_records()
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
        self.take_records()
    }

    /// They get the names that are known by now, whenever they were made.
    fn take_records(&mut self) -> Records {
        let mut records = std::mem::take(&mut self.records);
        let spans = records
            .spans
            .iter_mut()
            .map(|span| (&span.workload, &mut span.names));
        let usage = records
            .usage
            .iter_mut()
            .map(|usage| (&usage.workload, &mut usage.names));
        let events = records
            .events
            .iter_mut()
            .map(|event| (&event.workload, &mut event.names));
        for (workload, names) in spans.chain(usage).chain(events) {
            *names = self.workloads.show_names(workload);
        }
        records
    }

    /// The totals as of the settled time. Each call is one export: it starts a new window for
    /// utilization, and workloads whose last values have been shown move to their GPUs' `ended`.
    pub fn snapshot(&mut self) -> Snapshot {
        let now = self.settled;
        self.workloads
            .remove_shown(&mut self.cards, now, &mut self.dropped);
        for card in &mut self.cards {
            card.end_window();
            self.dropped.observations += std::mem::take(&mut card.vitals.dropped);
        }
        Snapshot {
            started: self.started,
            at: now,
            devices: self.cards.iter().map(|card| card.totals(now)).collect(),
            workloads: self
                .workloads
                .show(&self.cards, &self.processes, &self.schedulers, now),
            ports: self.ports.show(now),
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
            self.settled = self.settled.max(at);
            self.apply(fact, at);
        }
        self.settled = self.settled.max(until);
        self.cards
            .iter_mut()
            .for_each(|card| card.advance(self.settled));
    }

    fn apply(&mut self, fact: Fact, at: Moment) {
        let now = self.settled;
        let applied = match fact {
            Fact::Gpu(gpu) => self.add_gpu(gpu),
            Fact::GpuGone(uuid) => card::find(&self.cards, &uuid).map(|index| {
                let card = &mut self.cards[index];
                card.advance(now);
                card.is_gone = true;
                holds::follow_list(&mut self.processes, card, index, &[], now);
            }),
            Fact::Reading { uuid, reading } => self.read(&uuid, &reading, at),
            Fact::Named { workload, names } => {
                self.workloads.learn_names(&workload, &names);
                Some(())
            }
            Fact::Run { id, names } => {
                // A slow read may come after the process's last span.
                if let Some(process) = self.processes.get_mut(&id) {
                    process.run = Some(names);
                }
                Some(())
            }
            Fact::Assigned(answer) => {
                let followed =
                    self.schedulers
                        .follow(&answer, &mut self.cards, &mut self.workloads, now);
                // With a grant missing, the answer is not whole, and accuses nobody.
                followed.map(|()| {
                    self.records.events.extend(assignment::judge(
                        &answer,
                        &mut self.cards,
                        &self.processes,
                        now,
                    ))
                })
            }
            Fact::Ports(ports) => self.ports.read(ports, now),
            Fact::Moved { id, identity } => self.move_process(id, &identity),
            Fact::Surroundings { id, cpus, cgroup } => self.processes.get_mut(&id).map(|process| {
                process.cpus = cpus;
                if let Some(cgroup) = cgroup {
                    self.workloads.read_cgroup(&process.workload, *cgroup, now);
                }
            }),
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
        // Under another driver, one card has another id.
        for card in self
            .cards
            .iter_mut()
            .filter(|card| gpu.pci.is_some() && card.gpu.pci == gpu.pci)
        {
            card.is_gone = true;
        }
        match card::find(&self.cards, &gpu.uuid) {
            Some(index) => {
                let card = &mut self.cards[index];
                (card.gpu, card.is_gone) = (Arc::new(gpu), false);
            }
            None if self.cards.len() < MAX_CARDS => self.cards.push(Card::new(gpu, self.settled)),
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

    /// What it has used so far stays with the workload that it leaves.
    fn move_process(&mut self, id: ProcessId, identity: &Identity) -> Option<()> {
        let (process, now) = (self.processes.get_mut(&id)?, self.settled);
        if process.exit.is_none() && *process.workload != identity.workload {
            self.records
                .spans
                .extend(process.segment_so_far(now, &self.cards));
            self.workloads.process_left(&process.workload);
            process.workload = self.workloads.process_joined(&identity.workload, now);
            holds::follow_move(process, &mut self.cards, now);
        }
        process.slurm_step.clone_from(&identity.slurm_step);
        Some(())
    }

    fn read(&mut self, uuid: &Uuid, reading: &Reading, at: Moment) -> Option<()> {
        let index = card::find(&self.cards, uuid)?;
        let (card, processes, now) = (&mut self.cards[index], &mut self.processes, self.settled);
        if card.polled_at.is_some_and(|last| at <= last) {
            // A repeat would count twice, and its counter is behind the one already booked.
            return None;
        }
        card.polled_at = Some(at);
        card.advance(now);
        card.follow_layout(reading);
        // A list for time that has been booked may be out of date.
        let is_on_time = at == now;
        let holders = reading
            .holders
            .as_ref()
            .and_then(|holders| holders.as_ref().ok());
        if let Some(holders) = holders.filter(|_| is_on_time) {
            holds::follow_details(processes, card, index, holders, now);
        }
        if let Some(vitals) = &reading.vitals {
            vitals::follow(card, vitals, at, now);
            if let Some(what) = card.vitals.newly_degraded_link(reading) {
                let holders = processes.values().filter(|process| process.holds(index));
                let one_each: BTreeMap<_, _> = holders
                    .map(|process| (&process.workload, process))
                    .collect();
                self.records.events.extend(
                    one_each
                        .into_values()
                        .map(|process| process.event(card, what, now)),
                );
            }
        }
        activity::follow(card, reading, at);
        if !card.is_between_samples(reading, at) {
            let stretch = Stretch::end(card, index, processes, at, now);
            let work = busy::attribute(card, reading, &stretch, processes, self.idle_after);
            energy::attribute(card, reading, &stretch, &work, processes);
            card.remember(reading, stretch);
        }
        match (holders, &reading.rows) {
            _ if !is_on_time => {}
            (Some(holders), _) => holds::follow_list(processes, card, index, holders, now),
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
