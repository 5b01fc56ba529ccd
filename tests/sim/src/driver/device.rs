//! All that the driver keeps for one card.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use gpuledger_sim_nvml::board::{Board, Gpu};
use gpuledger_sim_nvml::values::Key;

use super::engine::{Engine, Sight};
use super::gauges::Gauges;
use super::holder::Holder;
use super::instances::{self, Life};
use super::{Clock, publish};
use crate::hardware::Card;

/// Memory in use that belongs to no process.
const OVERHEAD_BYTES: u64 = 5 << 20;

pub struct Device {
    card: Card,
    pub engine: Engine,
    gauges: Gauges,
    /// Of its MIG instances, in the scenario's order.
    pub lives: Vec<Life>,
    pub used_bytes: u64,
}

impl Device {
    pub fn new(card: &Card, board: &Board, ownerless: f64, rng: Rng) -> Self {
        let gpu = &board.gpus[card.index as usize];
        let mut gauges = Gauges::new(card, gpu);
        gauges.advance(None, card, board);
        let sight = if card.is_listed() && gpu.values.get(Key::GpuPercent).is_some() {
            Sight::Samples
        } else if gpu.has_gpm != 0 {
            Sight::Gpm
        } else {
            Sight::Nothing
        };
        Self {
            card: card.clone(),
            engine: Engine::new(&card.spec, sight, ownerless, rng),
            gauges,
            lives: vec![Life::Planned; card.spec.instances.len()],
            used_bytes: 0,
        }
    }

    fn gpu<'a>(&self, board: &'a Board) -> &'a Gpu {
        &board.gpus[self.card.index as usize]
    }

    /// `is_needed` says whether a workload uses, or is about to use, the instance of that name.
    pub fn advance(
        &mut self,
        board: &Board,
        clock: &Clock,
        now: Duration,
        is_needed: impl Fn(&str) -> bool,
    ) {
        let gpu = self.gpu(board);
        for sample in self.engine.advance(now) {
            self.gauges.follow_sample(gpu, &sample);
            publish::sample(gpu, &sample, clock.unix_us(sample.time));
        }
        let time = clock.since_zero(now);
        self.gauges.advance(time, &self.card, board);

        let (plans, engine) = (&self.card.spec.instances, &self.engine);
        let before = self.lives.clone();
        instances::advance(plans, &mut self.lives, time, |position| {
            is_needed(&plans[position].name) || engine.has_holder_in(position)
        });
        let lasting = plans.iter().zip(before.iter().zip(&self.lives));
        let lasting = lasting.filter(|(_, (before, after))| before.exists() && after.exists());
        self.engine
            .keep_counters(&BTreeSet::from_iter(lasting.map(|(plan, _)| plan.id)));
        publish::instances(gpu, plans, &self.lives, &self.engine, clock.unix_us(now));
    }

    /// When it next has something to do.
    pub fn next_event(&self, clock: &Clock, now: Duration) -> Duration {
        let change = clock.zero.and_then(|zero| {
            let instance = instances::next_change(&self.card.spec.instances, now - zero);
            Some(
                zero + [self.gauges.next_change(), instance]
                    .into_iter()
                    .flatten()
                    .min()?,
            )
        });
        change
            .unwrap_or(Duration::MAX)
            .min(self.engine.next_sample())
    }

    /// `bytes` also counts the memory of processes that have no context.
    pub fn set_holders(&mut self, board: &Board, holders: Vec<Holder>, bytes: u64) {
        let gpu = self.gpu(board);
        self.used_bytes = OVERHEAD_BYTES + bytes;
        self.gauges
            .follow(gpu, Key::MemoryUsedBytes, self.used_bytes);
        publish::processes(gpu, &holders, &self.card.spec.instances);
        self.engine.set_holders(holders);
    }
}
