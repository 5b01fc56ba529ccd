//! A workload's life in the books: it joins, ends, is shown a last time, and may return.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    CardIndex, Dropped, HostUse, Usage, UsageAmounts, WorkloadRef, WorkloadTotals,
    assignment::Schedulers,
    card::Card,
    naming::Naming,
    process::{Process, Processes},
    surroundings::{self, Surroundings},
};
use crate::{
    identity::Workload,
    observation::{CallKind, CgroupReading, Durations, Moment, Names, OTHER},
};

/// An ended workload stays in the export this long, so a run of short processes is one series.
const LINGER: Duration = Duration::from_secs(30);
/// Past this many, ended workloads leave as soon as their last values have been exported.
const MAX_LINGERING: usize = 128;
/// Past this many kinds in one workload, calls are counted as `_OTHER`.
const MAX_CALL_KINDS: usize = 256;
const MAX_HISTORIES: usize = 4096;

#[derive(Default)]
pub struct Workloads {
    present: BTreeMap<WorkloadRef, Entry>,
    /// Workloads that left the export. Should one return, its metrics start again, but its usage
    /// records go on from here, because a reader keeps only the latest.
    departed: BTreeMap<WorkloadRef, History>,
    sequence: u64,
}

struct Entry {
    since: Moment,
    /// And schedulers that have given it something.
    processes: usize,
    calls: BTreeMap<(Option<CardIndex>, CallKind), Durations>,
    ended: Option<Moment>,
    shown_since_end: bool,
    surroundings: Surroundings,
    history: History,
}

struct History {
    since: Moment,
    left: Moment,
    naming: Naming,
    amounts: Vec<(Option<CardIndex>, UsageAmounts)>,
}

impl Workloads {
    pub fn process_joined(&mut self, workload: &Workload, now: Moment) -> WorkloadRef {
        let known = self
            .present
            .get_key_value(workload)
            .map(|(key, _)| key.clone());
        let key = known.unwrap_or_else(|| Arc::new(workload.clone()));
        let entry = self.present.entry(key.clone()).or_insert_with(|| Entry {
            since: now,
            processes: 0,
            calls: BTreeMap::new(),
            ended: None,
            shown_since_end: false,
            surroundings: Surroundings::default(),
            history: self.departed.remove(workload).unwrap_or(History {
                since: now,
                left: now,
                naming: Naming::default(),
                amounts: Vec::new(),
            }),
        });
        entry.processes += 1;
        entry.ended = None;
        entry.shown_since_end = false;
        key
    }

    pub fn process_left(&mut self, workload: &WorkloadRef) {
        if let Some(entry) = self.present.get_mut(workload) {
            entry.processes = entry.processes.saturating_sub(1);
        }
    }

    /// An ended workload is ended once more, so that its last records have the new names.
    pub fn learn_names(&mut self, workload: &Workload, names: &Arc<Names>) {
        if let Some(entry) = self.present.get_mut(workload)
            && entry.history.naming.learn(names)
        {
            (entry.ended, entry.shown_since_end) = (None, false);
        }
    }

    pub fn show_names(&mut self, workload: &WorkloadRef) -> Arc<Names> {
        let entry = self.present.get_mut(workload);
        entry
            .map(|entry| entry.history.naming.show())
            .unwrap_or_default()
    }

    pub fn read_cgroup(&mut self, workload: &WorkloadRef, cgroup: CgroupReading, now: Moment) {
        if let Some(entry) = self.present.get_mut(workload) {
            entry.surroundings.read(cgroup, now);
        }
    }

    pub fn count_calls(
        &mut self,
        workload: &WorkloadRef,
        card: Option<CardIndex>,
        kind: CallKind,
        durations: Durations,
    ) {
        let Some(Entry { calls, .. }) = self.present.get_mut(workload) else {
            return;
        };
        let fits = calls.len() < MAX_CALL_KINDS || calls.contains_key(&(card, kind));
        let kind = if fits {
            kind
        } else {
            CallKind {
                operation: OTHER,
                error: kind.error.and(Some(OTHER)),
            }
        };
        *calls.entry((card, kind)).or_default() += durations;
    }

    /// Ends the workloads that have no process left, each with its usage records.
    pub fn close_ended(&mut self, cards: &mut [Card], now: Moment, records: &mut Vec<Usage>) {
        for (workload, entry) in &mut self.present {
            if entry.processes == 0 && entry.ended.is_none() {
                entry.ended = Some(now);
                cards
                    .iter_mut()
                    .for_each(|card| card.stop_crediting(workload, now));
                entry.record(workload, cards, now, &mut self.sequence, records);
            }
        }
    }

    pub fn record_running(&mut self, cards: &[Card], now: Moment, records: &mut Vec<Usage>) {
        for (workload, entry) in self
            .present
            .iter()
            .filter(|(_, entry)| entry.ended.is_none())
        {
            entry.record(workload, cards, now, &mut self.sequence, records);
        }
    }

    /// Whether so many workloads await their last export that it should come early.
    pub fn is_crowded(&self) -> bool {
        const MAX_AWAITING_EXPORT: usize = 1024;
        self.present.len() >= MAX_AWAITING_EXPORT
            && self
                .present
                .values()
                .filter(|entry| entry.ended.is_some() && !entry.shown_since_end)
                .count()
                >= MAX_AWAITING_EXPORT
    }

    /// Takes out ended workloads whose last values have been exported.
    pub fn remove_shown(&mut self, cards: &mut [Card], now: Moment, dropped: &mut Dropped) {
        let mut shown: Vec<(Moment, WorkloadRef)> = self
            .present
            .iter()
            .filter(|(_, entry)| entry.shown_since_end)
            .filter_map(|(workload, entry)| Some((entry.ended?, workload.clone())))
            .collect();
        shown.sort();
        let excess = shown.len().saturating_sub(MAX_LINGERING);
        shown.truncate(
            shown
                .partition_point(|(ended, _)| now - *ended >= LINGER)
                .max(excess),
        );
        for (_, workload) in shown {
            let Some(entry) = self.present.remove(&workload) else {
                continue;
            };
            let amounts = entry.amounts(&workload, cards, now).into_iter().collect();
            cards
                .iter_mut()
                .for_each(|card| card.close_accounts(&workload));
            self.departed.insert(
                workload,
                History {
                    since: entry.history.since,
                    left: now,
                    naming: entry.history.naming.essence(),
                    amounts,
                },
            );
        }
        if self.departed.len() > MAX_HISTORIES {
            self.forget_oldest(dropped);
        }
    }

    /// Forgets a quarter at once, so that the sorting is rare.
    fn forget_oldest(&mut self, dropped: &mut Dropped) {
        let mut by_age: Vec<_> = self
            .departed
            .iter()
            .map(|(key, history)| (history.left, key.clone()))
            .collect();
        by_age.sort();
        by_age.truncate(by_age.len() - MAX_HISTORIES * 3 / 4);
        for (_, workload) in by_age {
            self.departed.remove(&workload);
            dropped.histories += 1;
        }
    }

    pub fn show(
        &mut self,
        cards: &[Card],
        processes: &Processes,
        schedulers: &Schedulers,
        now: Moment,
    ) -> Vec<WorkloadTotals> {
        let mut holders: BTreeMap<&WorkloadRef, Vec<&Process>> = BTreeMap::new();
        for process in processes.values() {
            if process.gpus.values().any(|hold| hold.signs.any()) {
                holders.entry(&process.workload).or_default().push(process);
            }
        }
        let totals = self.present.iter_mut().filter_map(|(workload, entry)| {
            entry.shown_since_end = entry.ended.is_some();
            let holders = holders.remove(workload).unwrap_or_default();
            let mut gpus = Vec::new();
            for (index, card) in cards.iter().enumerate() {
                for (seat, account) in card.accounts_of(workload) {
                    let mut used = card.gpu_use(seat, account, now);
                    used.standing = schedulers.standing(card, seat, account);
                    if let (Some(node), 1..) = (&card.gpu.numa_node, used.processes) {
                        used.local_cpus = surroundings::local_cpus(&holders, index, node);
                        used.local_memory = entry.surroundings.local_memory(node, now);
                    }
                    gpus.push(used);
                }
            }
            let held = gpus.iter().filter(|used| used.processes > 0).count();
            let host = if gpus.is_empty() {
                HostUse::default()
            } else {
                entry.surroundings.show(&holders, held as u64, now)
            };
            let calls = entry.calls.iter().map(|(&(card, kind), &durations)| {
                (
                    card.map(|index| cards[index].gpu.uuid.clone()),
                    kind,
                    durations,
                )
            });
            let is_unresolved = schedulers.is_unresolved(workload);
            // A process that only has the driver's files open has nothing to show.
            (is_unresolved || !gpus.is_empty() || !entry.calls.is_empty()).then(|| WorkloadTotals {
                workload: workload.clone(),
                names: entry.history.naming.show(),
                is_unresolved,
                since: entry.since,
                gpus,
                host,
                calls: calls.collect(),
            })
        });
        totals.collect()
    }
}

impl Entry {
    fn amounts(
        &self,
        workload: &WorkloadRef,
        cards: &[Card],
        now: Moment,
    ) -> BTreeMap<Option<CardIndex>, UsageAmounts> {
        let mut amounts: BTreeMap<_, _> = self.history.amounts.iter().copied().collect();
        for (index, card) in cards.iter().enumerate() {
            for (_, account) in card.accounts_of(workload) {
                let amounts = amounts.entry(Some(index)).or_default();
                amounts.used = Some(amounts.used.unwrap_or_default().plus(account.used(now)));
                amounts.billed = amounts.billed.plus(account.billed(now));
            }
        }
        for (&(card, _), durations) in &self.calls {
            let amounts = amounts.entry(card).or_default();
            amounts.calls += durations.count();
            amounts.call_time += durations.total;
        }
        amounts
    }

    fn record(
        &self,
        workload: &WorkloadRef,
        cards: &[Card],
        now: Moment,
        sequence: &mut u64,
        records: &mut Vec<Usage>,
    ) {
        for (card, amounts) in self.amounts(workload, cards, now) {
            *sequence += 1;
            records.push(Usage {
                workload: workload.clone(),
                names: Arc::default(),
                gpu: card.map(|index| cards[index].gpu.uuid.clone()),
                sequence: *sequence,
                since: self.history.since,
                at: now,
                ended: self.ended.is_some(),
                amounts,
            });
        }
    }
}
