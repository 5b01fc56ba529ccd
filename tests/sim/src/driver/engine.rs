//! One GPU's work: who keeps it busy, and what the driver's samples and counters make of that.
//!
//! Time is passed in, and samples fall on exact multiples of the period, so a late thread delays
//! them but doesn't distort them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;

use super::holder::{Holder, PerEngine};
use crate::scenario::{Gpus, Mps, SLICES};
use crate::truth::{Usage, Video};

/// How the driver tells busy time.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Sight {
    Samples,
    /// Exactly, but only for a whole GPU instance.
    Gpm,
    #[default]
    Nothing,
}

pub struct Sample {
    pub time: Duration,
    pub owners: PerEngine<Option<u32>>,
    pub percent: PerEngine<u32>,
    pub watts: f64,
    /// Since the engine started.
    pub joules: f64,
}

#[derive(Default)]
pub struct Books {
    pub sight: Sight,
    /// Its `held_seconds` and `memory_bytes` stay 0.
    pub card: Usage,
    /// By role.
    pub usage: BTreeMap<usize, Usage>,
    /// Busy card-seconds, by position among the MIG instances.
    pub instances: BTreeMap<usize, f64>,
}

/// Whom a sample names, and the workload that this stands for. There is none where the name hides
/// who did the work, as an MPS server's does.
type Credit = (u32, Option<usize>);

pub struct Engine {
    spec: Gpus,
    sight: Sight,
    ownerless: f64,
    rng: Rng,
    now: Duration,
    zero: Duration,
    next_sample: Duration,
    holders: Vec<Holder>,
    /// Busy seconds since the last sample.
    work: PerEngine<BTreeMap<Credit, f64>>,
    /// Seconds held since the last sample, by each workload whose work is hidden.
    hidden: BTreeMap<usize, f64>,
    /// Busy card-seconds, of the card and by GPU instance.
    counters: BTreeMap<Option<u32>, f64>,
    joules: f64,
    /// Nothing works, and nothing is booked, outside the play.
    books: Option<Books>,
}

/// The true and the sampled seconds of one engine.
fn columns(usage: &mut Usage, engine: usize) -> (&mut f64, &mut f64) {
    let Video {
        seconds,
        sampled_seconds,
    } = match engine {
        0 => return (&mut usage.busy_seconds, &mut usage.sampled_busy_seconds),
        1 => &mut usage.encoder,
        _ => &mut usage.decoder,
    };
    (seconds, sampled_seconds)
}

impl Books {
    /// Splits what the driver tells only of a group, by the time for which each member was in it.
    fn split(&mut self, engine: usize, seconds: f64, group: &BTreeMap<usize, f64>) {
        let sum: f64 = group.values().sum();
        for (&role, held) in group {
            let usage = self.usage.entry(role).or_default();
            *columns(usage, engine).1 += seconds * held / sum;
            usage.is_split |= group.len() > 1 && seconds > 0.0;
        }
    }
}

impl Engine {
    pub fn new(spec: &Gpus, sight: Sight, ownerless: f64, rng: Rng) -> Self {
        Self {
            spec: spec.clone(),
            sight,
            ownerless,
            rng,
            now: Duration::ZERO,
            zero: Duration::ZERO,
            next_sample: Duration::ZERO,
            holders: Vec::new(),
            work: Default::default(),
            hidden: BTreeMap::new(),
            counters: BTreeMap::new(),
            joules: 0.0,
            books: None,
        }
    }

    pub fn next_sample(&self) -> Duration {
        self.next_sample
    }

    pub fn set_holders(&mut self, holders: Vec<Holder>) {
        self.holders = holders;
    }

    pub fn has_holder_in(&self, instance: usize) -> bool {
        self.holders
            .iter()
            .any(|holder| holder.instance == Some(instance))
    }

    /// Busy card-seconds so far, of a GPU instance or of the card.
    pub fn counted(&self, gpu_instance: Option<u32>) -> f64 {
        self.counters.get(&gpu_instance).copied().unwrap_or(0.0)
    }

    /// Restarts the counters of all other GPU instances.
    pub fn keep_counters(&mut self, gpu_instances: &BTreeSet<u32>) {
        self.counters
            .retain(|id, _| id.is_none_or(|id| gpu_instances.contains(&id)));
    }

    /// Makes the present time zero.
    pub fn open_books(&mut self) {
        self.zero = self.now;
        self.books = Some(Books {
            sight: self.sight,
            ..Books::default()
        });
    }

    pub fn close_books(&mut self) -> Books {
        self.books.take().unwrap_or_default()
    }

    /// Returns the samples that fell due.
    pub fn advance(&mut self, to: Duration) -> Vec<Sample> {
        let mut samples = Vec::new();
        while self.next_sample <= to {
            self.run_until(self.next_sample);
            samples.push(self.sample());
            self.next_sample += self.spec.sample_period;
        }
        self.run_until(to);
        samples
    }

    fn run_until(&mut self, time: Duration) {
        while self.now < time {
            let mut steady = time - self.now;
            let mut demand = |holder: &Holder| {
                let Some(bursts) = holder.bursts else {
                    return holder.demand;
                };
                let (is_on, lasts) = bursts.at(self.now - self.zero);
                steady = steady.min(lasts);
                if is_on { holder.demand } else { [0.0; 3] }
            };
            let demands: Vec<_> = self.holders.iter().map(&mut demand).collect();
            self.run(steady.as_secs_f64(), &demands);
            self.now += steady;
        }
    }

    /// A stretch in which no holder's demand changes.
    fn run(&mut self, seconds: f64, demands: &[PerEngine<f64>]) {
        self.joules += seconds * self.spec.idle_watts;
        // Only those in the same instance compete.
        let mut wanted = BTreeMap::<_, f64>::new();
        for (holder, demand) in self.holders.iter().zip(demands) {
            for (engine, share) in demand.iter().enumerate() {
                *wanted.entry((holder.instance, engine)).or_default() += share;
            }
        }
        // A process that the scenario didn't start works with or without a play, and is in no books.
        for (holder, &[share, ..]) in self.holders.iter().zip(demands) {
            if holder.role.is_none() && share > 0.0 {
                let busy = seconds * share / wanted[&(None, 0)].max(1.0);
                let id = if self.spec.process_rows { holder.id } else { 0 };
                *self.work[0].entry((id, None)).or_default() += busy;
                *self.counters.entry(None).or_default() += busy;
                self.joules += busy * (self.spec.busy_watts - self.spec.idle_watts);
            }
        }
        let Some(books) = &mut self.books else { return };
        let server = self
            .holders
            .iter()
            .find(|holder| holder.mps == Some(Mps::Server));
        let mut held = BTreeMap::<usize, u64>::new();
        let mut hidden = BTreeSet::new();
        // For each GPU instance, or the card: its busy time, and who is in it.
        let mut groups = BTreeMap::<_, (f64, BTreeMap<usize, f64>)>::new();
        for (holder, demand) in self.holders.iter().zip(demands) {
            let Some(role) = holder.role else { continue };
            let instance = holder
                .instance
                .map(|position| &self.spec.instances[position]);
            let slices = instance.map_or(SLICES, |instance| instance.profile.compute_slices);
            let card_seconds = seconds * f64::from(slices) / f64::from(SLICES);
            let credit = match holder.mps {
                _ if !self.spec.process_rows => (0, None),
                Some(Mps::Client) => (server.map_or(0, |server| server.id), None),
                _ => (holder.id, Some(role)),
            };
            let usage = books.usage.entry(role).or_default();
            let done: PerEngine<f64> = std::array::from_fn(|engine| {
                card_seconds * demand[engine] / wanted[&(holder.instance, engine)].max(1.0)
            });
            for (engine, done) in done.into_iter().enumerate().filter(|&(_, done)| done > 0.0) {
                *columns(usage, engine).0 += done;
                *columns(&mut books.card, engine).0 += done;
                *self.work[engine].entry(credit).or_default() += done;
            }
            let [busy, ..] = done;
            let joules = busy * (self.spec.busy_watts - self.spec.idle_watts);
            usage.active_joules += joules;
            books.card.active_joules += joules;
            self.joules += joules;
            *self.counters.entry(None).or_default() += busy;
            if let (Some(position), Some(instance)) = (holder.instance, instance) {
                *books.instances.entry(position).or_default() += busy;
                *self.counters.entry(Some(instance.id)).or_default() += busy;
            }
            *held.entry(role).or_default() += holder.bytes;
            if holder.mps != Some(Mps::Server) {
                let group = groups
                    .entry(instance.map(|instance| instance.id))
                    .or_default();
                group.0 += busy;
                group.1.insert(role, seconds);
                hidden.extend(credit.1.is_none().then_some(role));
            }
        }
        for (role, bytes) in held {
            let usage = books.usage.entry(role).or_default();
            usage.held_seconds += seconds;
            usage.memory_bytes = usage.memory_bytes.max(bytes);
        }
        for role in hidden {
            *self.hidden.entry(role).or_default() += seconds;
        }
        if self.sight == Sight::Gpm {
            for (busy, members) in groups.into_values() {
                books.card.sampled_busy_seconds += busy;
                books.split(0, busy, &members);
            }
        }
    }

    fn sample(&mut self) -> Sample {
        let period = self.spec.sample_period.as_secs_f64();
        let busy = self.work[0].values().sum::<f64>() / period;
        let draws: PerEngine<_> = std::array::from_fn(|engine| self.draw(engine));
        self.hidden.clear();
        Sample {
            time: self.now,
            owners: draws.map(|(owner, _)| owner),
            percent: draws.map(|(_, percent)| percent),
            watts: self.spec.idle_watts + (self.spec.busy_watts - self.spec.idle_watts) * busy,
            joules: self.joules,
        }
    }

    /// An engine's whole sample goes to one owner, drawn by its share of the period's work.
    fn draw(&mut self, engine: usize) -> (Option<u32>, u32) {
        let work = std::mem::take(&mut self.work[engine]);
        if work.is_empty() {
            return (None, 0);
        }
        let period = self.spec.sample_period.as_secs_f64();
        let busy: f64 = work.values().sum();
        let percent = (100.0 * busy / period).round() as u32;
        let mut draw = self.rng.f64() * busy;
        let owner = work.into_iter().find_map(|(owner, seconds)| {
            draw -= seconds;
            (draw < 0.0).then_some(owner)
        });
        let owner = owner.filter(|_| percent > 0 && self.rng.f64() >= self.ownerless);
        if let (Some(books), Sight::Samples) = (&mut self.books, self.sight) {
            let credit = period * f64::from(percent) / 100.0;
            *columns(&mut books.card, engine).1 += credit;
            match owner {
                Some((_, Some(role))) => {
                    *columns(books.usage.entry(role).or_default(), engine).1 += credit
                }
                Some((_, None)) => books.split(engine, credit, &self.hidden),
                None => {}
            }
        }
        (owner.map(|(id, _)| id), percent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays 1,000 periods, with workload `n` as pid `n + 1`.
    fn play(demands: &[f64], ownerless: f64) -> (Vec<Sample>, Books) {
        let spec = Gpus {
            sample_period: Duration::from_millis(100),
            ..Gpus::default()
        };
        let mut engine = Engine::new(&spec, Sight::Samples, ownerless, Rng::with_seed(7));
        let holder = |(n, &demand)| Holder {
            id: n as u32 + 1,
            role: Some(n),
            demand: [demand, 0.0, 0.0],
            ..Holder::default()
        };
        engine.set_holders(demands.iter().enumerate().map(holder).collect());
        engine.open_books();
        (
            engine.advance(Duration::from_secs(100)),
            engine.close_books(),
        )
    }

    #[test]
    fn an_overbooked_gpu_is_shared_by_demand_and_sampled_by_lot() {
        let (samples, books) = play(&[1.0, 0.5, 0.0], 0.0);
        assert!(samples[1..].iter().all(|sample| sample.percent[0] == 100));
        assert!((books.usage[&0].busy_seconds - 200.0 / 3.0).abs() < 1e-6);
        assert!((books.usage[&0].sampled_busy_seconds - 200.0 / 3.0).abs() < 5.0);
        assert!((books.usage[&2].held_seconds - 100.0).abs() < 1e-6);
        assert_eq!(books.usage[&2].sampled_busy_seconds, 0.0);
        assert!((samples[1000].joules - 70_000.0).abs() < 1e-3);
    }

    #[test]
    fn samples_round_to_whole_percent_and_can_lack_an_owner() {
        let (_, books) = play(&[0.104], 1.0);
        assert!((books.card.busy_seconds - 10.4).abs() < 1e-6);
        assert!((books.card.sampled_busy_seconds - 10.0).abs() < 1e-6);
        assert_eq!(books.usage[&0].sampled_busy_seconds, 0.0);
    }
}
