//! What waits to be sent to one destination, within a bound.

use std::{collections::VecDeque, sync::Arc};

use super::{Report, events::Event, signal::Signal, spans::Span, usage::Record};

const CAPACITY_BYTES: usize = 20 << 20;

#[derive(Default)]
pub struct Outbox {
    pub reports: Queue<Report>,
    pub spans: Queue<Span>,
    pub events: Queue<Event>,
    pub usage: Queue<Record>,
    pub failures: u64,
    /// Nothing more will come.
    pub is_closed: bool,
}

pub struct Queue<T> {
    items: VecDeque<Arc<T>>,
    bytes: usize,
    pub dropped: u64,
}

/// About how much memory an item keeps alive.
pub trait Size {
    fn bytes(&self) -> usize;
}

#[derive(Clone, Copy, Debug)]
pub struct Stats {
    pub bytes: usize,
    pub failures: u64,
    pub dropped: Dropped,
}

#[derive(Clone, Copy, Debug)]
pub struct Dropped {
    reports: u64,
    spans: u64,
    events: u64,
    usage: u64,
}

impl Dropped {
    pub fn by_item(self) -> [(&'static str, u64); 4] {
        [
            ("metric_export", self.reports),
            ("span", self.spans),
            ("event", self.events),
            ("usage_record", self.usage),
        ]
    }
}

impl Outbox {
    /// Later counters make up for old snapshots, so those go first, and the exact books last.
    /// The newest snapshot always stays.
    pub fn trim(&mut self) {
        while self.bytes() > CAPACITY_BYTES
            && (self.reports.drop_oldest(1)
                || self.spans.drop_oldest(0)
                || self.events.drop_oldest(0)
                || self.usage.drop_oldest(0))
        {}
    }

    pub fn count(&self, signal: Signal) -> usize {
        match signal {
            Signal::Metrics => self.reports.items.len(),
            Signal::Traces => self.spans.items.len(),
            Signal::Logs => self.events.items.len() + self.usage.items.len(),
        }
    }

    pub fn stats(&self) -> Stats {
        let dropped = Dropped {
            reports: self.reports.dropped,
            spans: self.spans.dropped,
            events: self.events.dropped,
            usage: self.usage.dropped,
        };
        Stats {
            bytes: self.bytes(),
            failures: self.failures,
            dropped,
        }
    }

    fn bytes(&self) -> usize {
        self.reports.bytes + self.spans.bytes + self.events.bytes + self.usage.bytes
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            items: VecDeque::new(),
            bytes: 0,
            dropped: 0,
        }
    }
}

impl<T: Size> Queue<T> {
    pub fn add(&mut self, items: &[Arc<T>]) {
        self.bytes += items.iter().map(|item| item.bytes()).sum::<usize>();
        self.items.extend(items.iter().cloned());
    }

    /// Takes out the oldest.
    pub fn take(&mut self, most: usize) -> Vec<Arc<T>> {
        let taken: Vec<_> = self.items.drain(..most.min(self.items.len())).collect();
        self.bytes -= taken.iter().map(|item| item.bytes()).sum::<usize>();
        taken
    }

    pub fn put_back(&mut self, items: &[Arc<T>]) {
        self.add(items);
        self.items.rotate_right(items.len());
    }

    fn drop_oldest(&mut self, keep: usize) -> bool {
        let dropped = self.items.len() > keep && !self.take(1).is_empty();
        self.dropped += u64::from(dropped);
        dropped
    }
}

/// A workload's own strings, which may outlive it in here.
const WORKLOAD_BYTES: usize = 256;

impl Size for Report {
    fn bytes(&self) -> usize {
        let workloads = self.snapshot.workloads.iter().map(|totals| {
            // Each use of a GPU has a few small trees and lists.
            size_of_val(totals)
                + totals.names.bytes()
                + size_of_val(&totals.calls[..])
                + size_of_val(&totals.gpus[..])
                + totals.gpus.len() * 512
                + WORKLOAD_BYTES
        });
        let devices = self.snapshot.devices.iter().map(|device| {
            1024 + size_of_val(&device.levels[..])
                + size_of_val(&device.counts[..])
                + device.instances.len() * 256
        });
        1024 + self.snapshot.ports.len() * 512 + devices.chain(workloads).sum::<usize>()
    }
}

impl Size for Span {
    fn bytes(&self) -> usize {
        let segment = &self.segment;
        size_of::<Self>()
            + segment.names.bytes()
            + size_of_val(&segment.gpus[..])
            + size_of_val(&segment.calls_by_kind[..])
            + WORKLOAD_BYTES
    }
}

impl Size for Event {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.what.names.bytes() + WORKLOAD_BYTES
    }
}

impl Size for Record {
    fn bytes(&self) -> usize {
        // A workload has two records as a rule.
        size_of::<Self>() + (WORKLOAD_BYTES + self.usage.names.bytes()) / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        clock::WallClock,
        health::Health,
        identity::identify,
        ledger::{Ledger, Usage, UsageAmounts},
        observation::Moment,
    };

    fn report() -> Arc<Report> {
        let snapshot = Ledger::new(Moment(0), std::time::Duration::ZERO).snapshot();
        Arc::new(Report {
            snapshot,
            health: Health::default(),
            destinations: Vec::new(),
            clock: WallClock::now(),
        })
    }

    fn record(sequence: u64) -> Arc<Record> {
        let (workload, at) = (Arc::new(identify(&[]).workload), Moment(0));
        let usage = Usage {
            workload,
            names: Arc::default(),
            gpu: None,
            sequence,
            since: at,
            at,
            ended: true,
            amounts: UsageAmounts::default(),
        };
        Arc::new(Record {
            usage,
            clock: WallClock::now(),
        })
    }

    #[test]
    fn old_snapshots_are_dropped_before_any_usage_record() {
        let mut outbox = Outbox::default();
        outbox.reports.add(&vec![report(); 100]);
        let fitting = (CAPACITY_BYTES - report().bytes()) / record(0).bytes();
        outbox.usage.add(&vec![record(0); fitting]);
        outbox.trim();
        assert_eq!(
            outbox.stats().dropped.by_item().map(|(_, count)| count),
            [99, 0, 0, 0]
        );
        outbox.usage.add(&vec![record(0); 5]);
        outbox.trim();
        assert_eq!(
            outbox.stats().dropped.by_item().map(|(_, count)| count),
            [99, 0, 0, 5]
        );
        assert!(fitting >= 50_000, "only {fitting} records fit");
    }

    #[test]
    fn what_is_put_back_keeps_its_place() {
        let mut queue = Queue::default();
        queue.add(&[1, 2, 3].map(record));
        let taken = queue.take(2);
        queue.add(&[record(4)]);
        queue.put_back(&taken);
        assert_eq!(
            queue
                .take(9)
                .iter()
                .map(|record| record.usage.sequence)
                .collect::<Vec<_>>(),
            [1, 2, 3, 4]
        );
        assert_eq!(queue.bytes, 0);
    }
}
