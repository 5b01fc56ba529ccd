//! One GPU's work: who keeps it busy, and what the driver's samples make of that.
//!
//! Time is passed in, and samples fall on exact multiples of the period, so a late thread delays
//! them but doesn't distort them.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use crate::scenario::Gpus;
use crate::truth::Usage;

/// A process that has a context on the GPU.
pub struct Holder {
    pub pid: u32,
    /// Its workload; none for a process that the scenario didn't start.
    pub role: Option<usize>,
    pub demand: f64,
    pub bytes: u64,
}

pub struct Sample {
    pub time: Duration,
    pub pid: Option<u32>,
    pub percent: u32,
    pub watts: f64,
    /// Since the engine started.
    pub joules: f64,
}

#[derive(Default)]
pub struct Books {
    pub busy_seconds: f64,
    pub sampled_busy_seconds: f64,
    pub usage: BTreeMap<usize, Usage>,
}

pub struct Engine {
    spec: Gpus,
    ownerless: f64,
    rng: Rng,
    now: Duration,
    next_sample: Duration,
    holders: Vec<Holder>,
    /// Busy seconds since the last sample, by pid and workload.
    work: BTreeMap<(u32, usize), f64>,
    joules: f64,
    /// Nothing works, and nothing is booked, outside the play.
    books: Option<Books>,
}

impl Engine {
    pub fn new(spec: &Gpus, ownerless: f64, rng: Rng) -> Self {
        Self {
            spec: spec.clone(),
            ownerless,
            rng,
            now: Duration::ZERO,
            next_sample: Duration::ZERO,
            holders: Vec::new(),
            work: BTreeMap::new(),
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

    pub fn open_books(&mut self) {
        self.books = Some(Books::default());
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
        let seconds = (time - self.now).as_secs_f64();
        self.now = time;
        self.joules += seconds * self.spec.idle_watts;
        let Some(books) = &mut self.books else { return };
        let overbooking = self
            .holders
            .iter()
            .map(|holder| holder.demand)
            .sum::<f64>()
            .max(1.0);
        let mut held = BTreeMap::<usize, u64>::new();
        for holder in &self.holders {
            let Some(role) = holder.role else { continue };
            let busy = seconds * holder.demand / overbooking;
            let joules = busy * (self.spec.busy_watts - self.spec.idle_watts);
            let usage = books.usage.entry(role).or_default();
            usage.busy_seconds += busy;
            usage.active_joules += joules;
            books.busy_seconds += busy;
            self.joules += joules;
            *self.work.entry((holder.pid, role)).or_default() += busy;
            *held.entry(role).or_default() += holder.bytes;
        }
        for (role, bytes) in held {
            let usage = books.usage.entry(role).or_default();
            usage.held_seconds += seconds;
            usage.memory_bytes = usage.memory_bytes.max(bytes);
        }
    }

    /// The whole sample goes to one process, drawn by its share of the period's work.
    fn sample(&mut self) -> Sample {
        let work = std::mem::take(&mut self.work);
        let period = self.spec.sample_period.as_secs_f64();
        let busy: f64 = work.values().sum();
        let percent = (100.0 * busy / period).round() as u32;
        let mut draw = self.rng.f64() * busy;
        let owner = work.into_iter().find_map(|(owner, seconds)| {
            draw -= seconds;
            (draw < 0.0).then_some(owner)
        });
        let owner = owner.filter(|_| percent > 0 && self.rng.f64() >= self.ownerless);
        if let Some(books) = &mut self.books {
            let credit = period * f64::from(percent) / 100.0;
            books.sampled_busy_seconds += credit;
            if let Some((_, role)) = owner {
                books.usage.entry(role).or_default().sampled_busy_seconds += credit;
            }
        }
        let Gpus {
            idle_watts,
            busy_watts,
            ..
        } = self.spec;
        Sample {
            time: self.now,
            pid: owner.map(|(pid, _)| pid),
            percent,
            watts: idle_watts + (busy_watts - idle_watts) * busy / period,
            joules: self.joules,
        }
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
        let mut engine = Engine::new(&spec, ownerless, Rng::with_seed(7));
        let holder = |(n, &demand)| Holder {
            pid: n as u32 + 1,
            role: Some(n),
            demand,
            bytes: 1 << 20,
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
        assert!(samples[1..].iter().all(|sample| sample.percent == 100));
        assert!((books.usage[&0].busy_seconds - 200.0 / 3.0).abs() < 1e-6);
        assert!((books.usage[&0].sampled_busy_seconds - 200.0 / 3.0).abs() < 5.0);
        assert!((books.usage[&2].held_seconds - 100.0).abs() < 1e-6);
        assert_eq!(books.usage[&2].sampled_busy_seconds, 0.0);
        assert!((samples[1000].joules - 70_000.0).abs() < 1e-3);
    }

    #[test]
    fn samples_round_to_whole_percent_and_can_lack_an_owner() {
        let (_, books) = play(&[0.104], 1.0);
        assert!((books.busy_seconds - 10.4).abs() < 1e-6);
        assert!((books.sampled_busy_seconds - 10.0).abs() < 1e-6);
        assert_eq!(books.usage[&0].sampled_busy_seconds, 0.0);
    }
}
