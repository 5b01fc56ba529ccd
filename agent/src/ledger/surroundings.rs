//! What a workload has of the host, set against the GPUs that it holds.

use std::time::Duration;

use super::{CardIndex, HostUse, Ratio, odometer::Odometers, process::Process};
use crate::observation::{CgroupReading, CpuSet, Moment, NumaNode, Stall, nanos};

/// Three of their periods.
const READING_LIFE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Surroundings {
    stalls: Odometers<Stall>,
    latest: Option<(Moment, CgroupReading)>,
    /// CPU time over wall time, between the last two readings.
    cores_used: Option<Ratio>,
}

impl Surroundings {
    pub fn read(&mut self, cgroup: CgroupReading, now: Moment) {
        for &(stall, nanos) in &cgroup.stall_nanos {
            self.stalls.read(stall, nanos, u64::MAX);
        }
        let before = self.latest.take();
        self.cores_used = before.and_then(|(at, before)| {
            Ratio::new(
                cgroup.cpu_nanos?.checked_sub(before.cpu_nanos?)?,
                nanos(now - at),
            )
        });
        self.latest = Some((now, cgroup));
    }

    fn fresh(&self, now: Moment) -> Option<&CgroupReading> {
        let (at, cgroup) = self.latest.as_ref()?;
        (now - *at <= READING_LIFE).then_some(cgroup)
    }

    /// `holders` are its processes that hold any of its `gpus`.
    pub fn show(&self, holders: &[&Process], gpus: u64, now: Moment) -> HostUse {
        let cgroup = self.fresh(now);
        let mut cpus = CpuSet::default();
        holders
            .iter()
            .filter_map(|process| process.cpus.as_ref())
            .for_each(|more| cpus.add(more));
        let by_affinity = Some(cpus.count() * 1000).filter(|&millicores| millicores > 0);
        let by_quota = cgroup.and_then(|cgroup| cgroup.cpu_quota_millicores);
        let per_gpu =
            |amount: Option<u64>, unit: u64| Ratio::new(amount?, unit.saturating_mul(gpus));
        HostUse {
            stall_nanos: self.stalls.totals(),
            cores_used: cgroup
                .and(self.cores_used)
                .and_then(|used| per_gpu(Some(used.part), used.whole)),
            cores_allowed: per_gpu(by_affinity.into_iter().chain(by_quota).min(), 1000),
            bytes_used: per_gpu(cgroup.and_then(|cgroup| cgroup.memory_bytes), 1),
            bytes_allowed: per_gpu(cgroup.and_then(|cgroup| cgroup.memory_limit_bytes), 1),
        }
    }

    pub fn local_memory(&self, node: &NumaNode, now: Moment) -> Option<Ratio> {
        let by_node = &self.fresh(now)?.memory_by_node;
        let on = |wanted: Option<u32>| {
            let there = by_node
                .iter()
                .filter(|(id, _)| wanted.is_none_or(|wanted| wanted == *id));
            there
                .map(|(_, amount)| *amount)
                .fold(0, u64::saturating_add)
        };
        Ratio::new(on(Some(node.id)), on(None))
    }
}

/// By process, since the ranks of one job may each be pinned beside their own GPU.
pub fn local_cpus(holders: &[&Process], card: CardIndex, node: &NumaNode) -> Option<Ratio> {
    let on_card = holders.iter().filter(|process| process.holds(card));
    let sets = on_card.filter_map(|process| process.cpus.as_ref());
    let (local, all) = sets.fold((0, 0), |(local, all), cpus| {
        (local + cpus.count_in(&node.cpus), all + cpus.count())
    });
    Ratio::new(local, all)
}
