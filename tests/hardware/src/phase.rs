//! One phase: workers start, work and end, while the check watches through NVML and `nvidia-smi`.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::agent::Agent;
use crate::cgroups::Cgroup;
use crate::cuda::Totals;
use crate::nvml::{self, Look, Micros};
use crate::process::{PATIENCE, wait_for};
use crate::site::Site;
use crate::smi;
use crate::work::Order;
use crate::worker::Worker;

const POLL: Duration = Duration::from_millis(500);
/// The agent polls each second, and books what it read a moment later.
const AGENT_LAG: Micros = 1_400_000;
const LOOK_BACK: Micros = 3_000_000;

pub struct Job {
    pub name: &'static str,
    pub duty: f64,
    pub period: Duration,
    pub mib: usize,
}

/// The periods are primes: kernels then overlap in every way, and never keep step with the samples.
pub const JOBS: [Job; 2] = [
    Job {
        name: "heavy",
        duty: 0.6,
        period: Duration::from_millis(31),
        mib: 512,
    },
    Job {
        name: "light",
        duty: 0.25,
        period: Duration::from_millis(23),
        mib: 256,
    },
];

/// One job's part in a phase.
pub struct Part<'a> {
    pub job: &'a Job,
    pub cgroup: &'a Cgroup,
    pub pids: BTreeSet<u32>,
    pub totals: Totals,
    /// Its context began between these times.
    pub started: Micros,
    pub ready: Micros,
}

pub struct Phase<'a> {
    pub parts: Vec<Part<'a>>,
    /// The times of two exports, made while the card was at rest before and after.
    pub from: Micros,
    pub until: Micros,
    pub work_began: Micros,
    pub work_ended: Micros,
    /// When all its processes were gone.
    pub emptied: Micros,
    /// Each begins where the one before ends.
    pub looks: Vec<Look>,
    /// Each reaches a few seconds back, whatever has been read before.
    pub long_looks: Vec<Look>,
    pub smi: Vec<smi::Reading>,
}

impl<'a> Phase<'a> {
    pub fn run(
        site: &Site,
        agent: &mut Agent,
        jobs: &[(&'a Job, &'a Cgroup)],
        length: Duration,
        from: Micros,
    ) -> Result<Self> {
        let mut phase = Self {
            parts: Vec::new(),
            from,
            until: from,
            work_began: from,
            work_ended: from,
            emptied: from,
            looks: Vec::new(),
            long_looks: Vec::new(),
            smi: Vec::new(),
        };
        phase.watch(site)?;
        let mut workers = Vec::new();
        for &(job, cgroup) in jobs {
            let started = nvml::now();
            workers.push(Worker::start(site, cgroup, job.mib)?);
            let (pids, totals, ready) = (BTreeSet::new(), Totals::default(), nvml::now());
            phase.parts.push(Part {
                job,
                cgroup,
                pids,
                totals,
                started,
                ready,
            });
        }
        phase.work(site, &mut workers, length)?;
        workers.into_iter().try_for_each(Worker::finish)?;
        phase.settle(site, agent)?;
        Ok(phase)
    }

    fn work(&mut self, site: &Site, workers: &mut [Worker], length: Duration) -> Result<()> {
        self.work_began = nvml::now();
        for (worker, part) in workers.iter_mut().zip(&self.parts) {
            let &Job { duty, period, .. } = part.job;
            worker.order(&Order::Spin {
                duty,
                period,
                length,
            })?;
        }
        let deadline = Instant::now() + length + PATIENCE;
        for (index, worker) in workers.iter().enumerate() {
            self.parts[index].totals = loop {
                if let Some(totals) = worker.answer_within(POLL)? {
                    break totals;
                }
                ensure!(
                    Instant::now() < deadline,
                    "a worker's kernels do not finish"
                );
                self.watch(site)?;
            };
        }
        self.work_ended = nvml::now();
        Ok(())
    }

    /// Watches on until an export has all of this phase's work in it.
    fn settle(&mut self, site: &Site, agent: &mut Agent) -> Result<()> {
        wait_for("the workers' cgroups to empty", || {
            let pids: Result<Vec<_>> = self.parts.iter().map(|part| part.cgroup.pids()).collect();
            Ok(pids?.concat().is_empty().then_some(()))
        })?;
        self.emptied = nvml::now();
        let earliest = self.emptied + self.lag();
        self.until = wait_for("an export", || {
            sleep(POLL / 2);
            self.watch(site)?;
            agent.export_after(earliest)
        })?;
        Ok(())
    }

    fn watch(&mut self, site: &Site) -> Result<()> {
        for part in &mut self.parts {
            part.pids.extend(part.cgroup.pids()?);
        }
        site.require_only(|pid| self.parts.iter().any(|part| part.pids.contains(pid)))?;
        let device = &site.card.device;
        let newest = self
            .looks
            .iter()
            .rev()
            .find_map(|look| look.samples.keys().next_back());
        self.looks
            .push(Look::take(device, newest.copied().unwrap_or(self.from)));
        self.long_looks
            .push(Look::take(device, nvml::now() - LOOK_BACK));
        self.smi.push(smi::Reading::take(site)?);
        Ok(())
    }

    /// The time between the driver's samples.
    pub fn period(&self) -> Micros {
        nvml::period(&self.looks).unwrap_or(nvml::LONGEST_PERIOD)
    }

    /// How long after a change an export is sure to show it.
    pub fn lag(&self) -> Micros {
        self.period() + AGENT_LAG
    }

    pub fn title(&self) -> String {
        match &self.parts[..] {
            [only] => format!("{} alone", only.job.name),
            _ => "together".to_owned(),
        }
    }
}
