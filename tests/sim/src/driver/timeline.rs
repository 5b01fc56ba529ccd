//! Moves the cards through time, and tells them who holds them.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use gpuledger_sim_nvml::calls;

use super::holder::Holder;
use super::{Books, CallKey, Driver, Life};
use crate::cast::Role;
use crate::truth::Calls;

/// Its times count from the driver's start.
pub struct Clock {
    start: Instant,
    start_unix: Duration,
    /// None before the play.
    pub zero: Option<Duration>,
}

impl Clock {
    pub fn start() -> Result<Self> {
        Ok(Self {
            start: Instant::now(),
            start_unix: SystemTime::UNIX_EPOCH.elapsed()?,
            zero: None,
        })
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn since_zero(&self, time: Duration) -> Option<Duration> {
        time.checked_sub(self.zero?)
    }

    pub fn unix_us(&self, time: Duration) -> u64 {
        (self.start_unix + time).as_micros() as u64
    }
}

/// What the driver saw during a play.
pub struct Record {
    pub started_unix_us: u64,
    pub seconds: f64,
    /// By GPU.
    pub books: Vec<Books>,
    /// By GPU and MIG instance.
    pub lives: Vec<Vec<Life>>,
    /// By role.
    pub calls: BTreeMap<usize, Vec<Calls>>,
    pub nvml_calls: BTreeMap<String, u64>,
}

impl Driver {
    /// Brings the GPUs up to the present, which it returns.
    pub(super) fn advance(&mut self) -> Duration {
        let now = self.clock.now();
        for (gpu, device) in self.devices.iter_mut().enumerate() {
            let is_needed = |name: &str| {
                self.expected
                    .iter()
                    .any(|(on, instance, _)| *on == gpu && instance == name)
            };
            device.advance(&self.board, &self.clock, now, is_needed);
        }
        now
    }

    /// Does what is due, and says how long it is until more is.
    pub fn tick(&mut self) -> Duration {
        let now = self.advance();
        let events = self
            .devices
            .iter()
            .map(|device| device.next_event(&self.clock, now));
        events
            .min()
            .map_or(Duration::MAX, |next| next.saturating_sub(now))
    }

    /// To be called whenever the objects or the virtual machines have changed.
    pub(super) fn take_census(&mut self) {
        self.advance();
        let files = self.files.values();
        let tenants: HashMap<_, _> = files
            .filter_map(|file| Some((file.pid, file.tenant.as_deref()?)))
            .collect();
        let files = self.files.values();
        let declared: HashMap<_, _> = files
            .filter_map(|file| Some((file.pid, file.busy?)))
            .collect();
        let census = self.objects.census(self.cards.len());
        for (gpu, (card, present)) in self.cards.iter().zip(census).enumerate() {
            let is_guest = |role: &&Role| role.vm_id.is_some() && role.workload.gpus.contains(&gpu);
            let guests = self.tenants.values().map(AsRef::as_ref).filter(is_guest);
            let mut holders: Vec<_> = guests.map(|role| Holder::guest(role, card)).collect();
            holders.sort_by_key(|guest| guest.id);
            let bytes = holders.iter().map(|guest| guest.bytes);
            let bytes = bytes
                .chain(present.values().map(|presence| presence.bytes))
                .sum();
            for (&pid, presence) in present.iter().filter(|(_, presence)| presence.has_channel) {
                let mut holder = Holder::process(pid, presence, tenants.get(&pid).copied(), card);
                if let Some(&busy) = declared.get(&pid) {
                    holder.demand[0] = busy;
                }
                holders.push(holder);
            }
            self.devices[gpu].set_holders(&self.board, holders, bytes);
        }
    }

    /// Keeps the role's MIG instance from being destroyed until [`dismiss`](Self::dismiss).
    pub fn expect(&mut self, role: &Role) {
        let Some(name) = &role.workload.instance else {
            return;
        };
        let places = role
            .workload
            .gpus
            .iter()
            .map(|&gpu| (gpu, name.clone(), role.number));
        self.expected.extend(places);
    }

    pub fn dismiss(&mut self, role: &Role) {
        self.expected.retain(|(.., number)| *number != role.number);
    }

    /// Whether its MIG instance, if it has one, has been made.
    pub fn is_ready_for(&mut self, role: &Role) -> bool {
        let Some(name) = &role.workload.instance else {
            return true;
        };
        self.advance();
        role.workload.gpus.iter().all(|&gpu| {
            let mut instances = self.cards[gpu]
                .spec
                .instances
                .iter()
                .zip(&self.devices[gpu].lives);
            instances.any(|(plan, life)| plan.name == *name && life.exists())
        })
    }

    /// Makes the present time zero.
    pub fn begin_play(&mut self) {
        let zero = self.advance();
        self.clock.zero = Some(zero);
        self.board.zero_us.store(self.clock.unix_us(zero), Relaxed);
        self.calls.clear();
        self.devices
            .iter_mut()
            .for_each(|device| device.engine.open_books());
    }

    pub fn end_play(&mut self) -> Record {
        let zero = self.clock.zero.unwrap_or_default();
        let seconds = (self.advance() - zero).as_secs_f64();
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for (key, count) in std::mem::take(&mut self.calls) {
            let CallKey {
                role,
                operation,
                gpu,
                error,
            } = key;
            let gpu = gpu.map(|gpu| self.cards[gpu].uuid_text());
            calls.entry(role).or_default().push(Calls {
                operation: operation.into(),
                gpu,
                error,
                count,
            });
        }
        Record {
            started_unix_us: self.clock.unix_us(zero),
            seconds,
            books: self
                .devices
                .iter_mut()
                .map(|device| device.engine.close_books())
                .collect(),
            lives: self
                .devices
                .iter()
                .map(|device| device.lives.clone())
                .collect(),
            calls,
            nvml_calls: self.nvml_calls(),
        }
    }

    pub fn nvml_calls(&self) -> BTreeMap<String, u64> {
        let counts = self.board.calls.iter().map(|count| count.load(Relaxed));
        let named = calls::NAMES.into_iter().map(String::from).zip(counts);
        named.filter(|(_, count)| *count > 0).collect()
    }
}
