//! Gathers what the simulator, the agent and the peer each say about one card, in busy seconds.

use gpuledger_sim::Truth;
use gpuledger_sim::truth::Gpu;
use gpuledger_tests::Telemetry;
use gpuledger_tests::checks::{BUSY, DEVICE_BUSY};

use crate::peer::ByProcess;

pub struct Card {
    /// The length of the play.
    pub seconds: f64,
    pub sampled: f64,
    pub agent: Option<f64>,
    /// The last figure of every workload that the agent exported, those that have left included.
    pub attributed: f64,
    pub unattributed: f64,
    pub workloads: Vec<Workload>,
}

pub struct Workload {
    pub name: String,
    pub truth: f64,
    /// `None` where the driver tells only of a group that it was in.
    pub sampled: Option<f64>,
    pub agent: Option<f64>,
    pub peer: Option<f64>,
}

/// In the scenario's order.
pub fn cards(truth: &Truth, telemetry: &Telemetry, peer: &ByProcess) -> Vec<Card> {
    let (latest, host) = (telemetry.latest(), telemetry.host());
    let card = |gpu: &Gpu| {
        let on_it = [("hw.id", gpu.uuid.as_str())];
        let is_on_it =
            |uuid: &str| uuid == gpu.uuid || gpu.instances.iter().any(|one| one.uuid == uuid);
        let workloads = truth.workloads.iter().filter_map(|workload| {
            let usage = workload.gpus.get(&gpu.uuid)?;
            let ours = latest.iter().filter(|(resource, _)| resource.is(workload));
            let theirs = peer.iter().filter(|((uuid, pid), _)| {
                is_on_it(uuid) && workload.processes.iter().any(|process| process.pid == *pid)
            });
            Some(Workload {
                name: workload.name.clone(),
                truth: usage.busy_seconds,
                sampled: (!usage.is_split).then_some(usage.sampled_busy_seconds),
                agent: ours
                    .filter_map(|(_, metrics)| metrics.sum(BUSY, &on_it))
                    .reduce(|a, b| a + b),
                peer: theirs.map(|(_, seconds)| *seconds).reduce(|a, b| a + b),
            })
        });
        Card {
            seconds: truth.seconds,
            sampled: gpu.sampled_busy_seconds,
            agent: host.sum(DEVICE_BUSY, &on_it),
            attributed: latest
                .values()
                .filter_map(|metrics| metrics.sum(BUSY, &on_it))
                .sum(),
            unattributed: host
                .sum("gpuledger.device.unattributed.busy.time", &on_it)
                .unwrap_or(0.0),
            workloads: workloads.collect(),
        }
    };
    truth.gpus.iter().map(card).collect()
}
