//! Puts the truth together from the driver's books and the processes' ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::cast::Role;
use crate::driver::{Books, Life, Record, Sight};
use crate::hardware::Card;
use crate::truth::{self, Truth};

pub fn truth(
    cards: &[Card],
    roles: &[Arc<Role>],
    mut record: Record,
    ended: BTreeMap<usize, Vec<truth::Process>>,
) -> Truth {
    let books = || cards.iter().zip(&record.books);
    let gpus = books()
        .zip(&record.lives)
        .map(|((card, books), lives)| gpu(card, books, lives, record.seconds));
    let workloads = ended.into_iter().map(|(number, processes)| {
        let Role {
            workload,
            group,
            attributes,
            vm_id,
            ..
        } = &*roles[number];
        let used = books().filter_map(|(card, books)| {
            let usage = truth::Usage {
                instance: workload.instance.clone(),
                ..books.usage.get(&number)?.clone()
            };
            Some((card.uuid_text(), usage))
        });
        truth::Workload {
            name: workload.name.clone(),
            group: group.clone(),
            style: workload.style,
            mps: workload.mps,
            vm_id: vm_id.clone(),
            attributes: attributes.clone(),
            processes,
            calls: record.calls.remove(&number).unwrap_or_default(),
            gpus: used.collect(),
        }
    });
    Truth {
        started_unix_us: record.started_unix_us,
        seconds: record.seconds,
        gpus: gpus.collect(),
        workloads: workloads.collect(),
        nvml_calls: record.nvml_calls,
    }
}

fn gpu(card: &Card, books: &Books, lives: &[Life], seconds: f64) -> truth::Gpu {
    let instances = card.spec.instances.iter().zip(lives).enumerate();
    let instances = instances.map(|(position, (plan, life))| {
        let (since, until) = match *life {
            Life::Planned => (None, None),
            Life::Exists { since } => (since, None),
            Life::Destroyed { since, at } => (since, Some(at)),
        };
        truth::Instance {
            name: plan.name.clone(),
            uuid: card.instance_uuid_text(position),
            profile: plan.profile.text.clone(),
            id: plan.id,
            compute_id: plan.compute_id,
            slices: plan.profile.slices,
            compute_slices: plan.profile.compute_slices,
            memory_bytes: plan.memory_bytes(),
            from_seconds: since.map(|time| time.as_secs_f64()),
            until_seconds: until.map(|time| time.as_secs_f64()),
            busy_seconds: books.instances.get(&position).copied().unwrap_or(0.0),
        }
    });
    truth::Gpu {
        uuid: card.uuid_text(),
        model: card.spec.model.clone(),
        pci_address: card.pci_address(),
        is_listed: card.is_listed(),
        index: card.index,
        minor: card.minor,
        instance: card.instance,
        busy_is_known: books.sight != Sight::Nothing,
        busy_seconds: books.card.busy_seconds,
        sampled_busy_seconds: books.card.sampled_busy_seconds,
        encoder: books.card.encoder,
        decoder: books.card.decoder,
        idle_watts: card.spec.idle_watts,
        active_joules: books.card.active_joules,
        energy_joules: books.card.active_joules + card.spec.idle_watts * seconds,
        instances: instances.collect(),
    }
}
