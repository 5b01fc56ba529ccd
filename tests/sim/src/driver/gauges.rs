//! Keeps a card's values on the board: as they follow its work, and as the scenario changes them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use gpuledger_sim_nvml::activity;
use gpuledger_sim_nvml::board::{Board, Gpu, NO_INSTANCE};
use gpuledger_sim_nvml::values::{Key, MAX_LINKS};

use super::defaults;
use super::engine::Sample;
use crate::hardware::Card;
use crate::scenario::{Change, Kind};

/// `nvmlClocksEventReasonGpuIdle`
const IDLE: u64 = 0x1;

pub struct Gauges {
    /// Those that no longer follow the work.
    pinned: BTreeSet<Key>,
    /// In the order of their times.
    changes: VecDeque<Change>,
    millijoules: u64,
}

fn links(key: Key, link: Option<usize>) -> std::ops::Range<usize> {
    match link {
        _ if !key.is_per_link() => 0..1,
        Some(link) => link..link + 1,
        None => 0..MAX_LINKS,
    }
}

impl Gauges {
    pub fn new(card: &Card, gpu: &Gpu) -> Self {
        gpu.values.clear();
        for (key, value) in defaults::values(&card.spec) {
            links(key, None).for_each(|link| gpu.values.set(key, link, Some(value)));
        }
        let first = Change {
            set: card.spec.values.clone(),
            ..Change::default()
        };
        let mut changes = [&[first], &card.spec.changes[..]].concat();
        changes.sort_by_key(|change| change.at);
        // A guest's temperature reads 0.
        let pinned = (card.spec.kind == Kind::VgpuGuest).then_some(Key::Celsius);
        Self {
            pinned: pinned.into_iter().collect(),
            changes: changes.into(),
            millijoules: 0,
        }
    }

    pub fn next_change(&self) -> Option<Duration> {
        self.changes.front()?.at
    }

    /// Makes the changes that are due. `None` is the time before zero.
    pub fn advance(&mut self, time: Option<Duration>, card: &Card, board: &Board) {
        let gpu = &board.gpus[card.index as usize];
        while let Some(change) = self.changes.pop_front_if(|change| change.at <= time) {
            for (&key, setting) in &change.set {
                self.pinned.insert(key);
                links(key, change.link).for_each(|link| gpu.values.set(key, link, setting.0));
            }
            for (&key, &gain) in &change.add {
                links(key, change.link).for_each(|link| gpu.values.add(key, link, gain));
            }
            if let Some(number) = change.xid {
                let instance = change
                    .instance
                    .and_then(|name| card.spec.instance(&name).ok());
                let xid = &gpu.xids[gpu.xid_count.load(Relaxed) as usize];
                xid.number.store(number, Relaxed);
                xid.gpu_instance
                    .store(instance.map_or(NO_INSTANCE, |one| one.id), Relaxed);
                xid.compute_instance
                    .store(instance.map_or(NO_INSTANCE, |one| one.compute_id), Relaxed);
                gpu.xid_count.fetch_add(1, Release);
                board.bell.ring();
            }
        }
    }

    pub fn follow(&self, gpu: &Gpu, key: Key, value: u64) {
        if !self.pinned.contains(&key) && gpu.values.get(key).is_some() {
            gpu.values.set(key, 0, Some(value));
        }
    }

    pub fn follow_sample(&mut self, gpu: &Gpu, sample: &Sample) {
        let [busy, encoder, decoder] = sample.percent.map(u64::from);
        let kib = |mib_when_busy: f64| (mib_when_busy * 1024.0) as u64 * busy / 100;
        for (key, value) in [
            (Key::GpuPercent, busy),
            (
                Key::MemoryPercent,
                (busy as f64 * activity::DRAM).round() as u64,
            ),
            (Key::EncoderPercent, encoder),
            (Key::DecoderPercent, decoder),
            (Key::PowerMw, (sample.watts * 1000.0).round() as u64),
            (Key::Celsius, 32 + busy * 2 / 5),
            (Key::ClockReasons, if busy == 0 { IDLE } else { 0 }),
            (
                Key::PcieTxKbPerSecond,
                kib(activity::PCIE_TX_MIB_PER_SECOND),
            ),
            (
                Key::PcieRxKbPerSecond,
                kib(activity::PCIE_RX_MIB_PER_SECOND),
            ),
        ] {
            self.follow(gpu, key, value);
        }
        let millijoules = (sample.joules * 1000.0) as u64;
        gpu.values
            .add(Key::EnergyMj, 0, millijoules - self.millijoules);
        self.millijoules = millijoules;
    }
}
