//! Who has a share in a GPU, and what it wants of it.

use std::time::Duration;

use gpuledger_sim_nvml::board::Process;

use super::objects::Presence;
use crate::cast::Role;
use crate::hardware::Card;
use crate::scenario::{Mps, Workload};

/// One for each engine: graphics and compute, encoder, decoder.
pub type PerEngine<T> = [T; 3];

/// A process that has a context on the GPU, or a virtual machine that has it or a part of it.
#[derive(Default)]
pub struct Holder {
    /// Its pid, or its vGPU instance.
    pub id: u32,
    /// Its workload; none for a process that the scenario didn't start.
    pub role: Option<usize>,
    /// As [`Process::lists`].
    pub lists: u32,
    pub demand: PerEngine<f64>,
    pub bursts: Option<Bursts>,
    pub bytes: u64,
    /// A position among the card's MIG instances.
    pub instance: Option<usize>,
    pub mps: Option<Mps>,
    pub vm_id: Option<String>,
}

/// Work that comes in the first part of each period.
#[derive(Clone, Copy)]
pub struct Bursts {
    /// From time zero.
    pub start: Duration,
    pub period: Duration,
    pub on: Duration,
}

impl Bursts {
    /// Whether it works at that time, and for how long that stays so.
    pub fn at(self, time: Duration) -> (bool, Duration) {
        let Some(since) = time.checked_sub(self.start) else {
            return (false, self.start - time);
        };
        let phase = Duration::from_nanos((since.as_nanos() % self.period.as_nanos()) as u64);
        let is_on = phase < self.on;
        (is_on, if is_on { self.on } else { self.period } - phase)
    }
}

impl Holder {
    fn of(role: &Role, card: &Card) -> Self {
        let Workload {
            busy,
            encoder,
            decoder,
            processes,
            start,
            period,
            duty,
            mps,
            ..
        } = role.workload;
        let mut instances = card.spec.instances.iter();
        Self {
            role: Some(role.number),
            demand: [busy, encoder, decoder].map(|share| share / processes as f64),
            bursts: period.map(|period| Bursts {
                start,
                period,
                on: period.mul_f64(duty),
            }),
            instance: instances.position(|one| Some(&one.name) == role.workload.instance.as_ref()),
            mps,
            ..Self::default()
        }
    }

    pub fn process(pid: u32, presence: &Presence, role: Option<&Role>, card: &Card) -> Self {
        let holder = role.map(|role| Self::of(role, card)).unwrap_or_default();
        let lists = [
            (presence.computes, Process::COMPUTE),
            (presence.draws, Process::GRAPHICS),
            (holder.mps == Some(Mps::Client), Process::MPS),
        ];
        Self {
            id: pid,
            lists: lists
                .iter()
                .map(|&(is_in, list)| u32::from(is_in) * list)
                .sum(),
            bytes: presence.bytes,
            ..holder
        }
    }

    pub fn guest(role: &Role, card: &Card) -> Self {
        Self {
            id: card.vgpu_instance(role.number),
            lists: Process::VGPU,
            bytes: role.workload.memory_mib << 20,
            vm_id: role.vm_id.clone(),
            ..Self::of(role, card)
        }
    }
}
