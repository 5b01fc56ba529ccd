//! What must hold of every snapshot, and from one to the next.

use super::*;

#[derive(Default)]
pub struct Auditor {
    counters: BTreeMap<String, u128>,
}

impl Auditor {
    pub fn check(&mut self, snapshot: &Snapshot) {
        assert_adds_up(snapshot);
        for totals in &snapshot.workloads {
            for used in &totals.gpus {
                let held = nanos(used.held);
                assert!(used.held <= snapshot.at - totals.since, "{used:?}");
                assert!(
                    used.billed.share_nanos <= held + used.billed.assigned_nanos.unwrap_or(0)
                        && used.billed.idle_nanos <= Some(held),
                    "{used:?}"
                );
                assert!(
                    used.throttle_nanos.iter().all(|(_, nanos)| *nanos <= held),
                    "{used:?}"
                );
                assert!(
                    used.activity
                        .iter()
                        .all(|(_, ratio)| ratio.part <= ratio.whole),
                    "{used:?}"
                );
            }
        }
        let before = std::mem::replace(&mut self.counters, counters(snapshot));
        for (name, value) in &self.counters {
            assert!(
                before.get(name).is_none_or(|earlier| earlier <= value),
                "{name} fell"
            );
        }
    }
}

fn assert_adds_up(snapshot: &Snapshot) {
    for device in &snapshot.devices {
        let all = snapshot.workloads.iter().flat_map(|totals| &totals.gpus);
        let uses = all.filter(|used| used.gpu == device.gpu.uuid);
        let busy: u64 = uses.clone().filter_map(|used| sum(&used.busy_nanos)).sum();
        let energy: u64 = uses
            .clone()
            .filter_map(|used| sum(&used.energy_microjoules))
            .sum();
        for (workloads, balance) in [
            (busy, &device.busy_nanos),
            (energy, &device.energy_microjoules),
        ] {
            let balance = balance.clone().unwrap_or_default();
            assert_eq!(
                workloads + balance.ended + sum(&balance.unattributed).unwrap_or(0),
                balance.total
            );
        }
        let WallTime {
            total,
            ended,
            unbilled,
        } = device.wall_nanos;
        assert_eq!(
            uses.map(|used| used.billed.share_nanos).sum::<u64>() + ended + unbilled,
            total
        );
        assert!(total <= nanos(snapshot.at - snapshot.started));
    }
}

/// The latest usage records and the remainders are the whole of each device too.
pub fn assert_records_add_up(records: &[Usage], last: &Snapshot) {
    let latest: BTreeMap<_, _> = records
        .iter()
        .map(|usage| ((&usage.workload, usage.since, &usage.gpu), usage.amounts))
        .collect();
    for device in &last.devices {
        let on_it = latest
            .iter()
            .filter(|((.., gpu), _)| gpu.as_ref() == Some(&device.gpu.uuid));
        let used = on_it
            .clone()
            .filter_map(|(_, amounts)| amounts.used)
            .fold(Used::default(), Used::plus);
        for (recorded, balance) in [
            (used.busy_nanos, &device.busy_nanos),
            (used.energy_microjoules, &device.energy_microjoules),
        ] {
            let balance = balance.clone().unwrap_or_default();
            assert_eq!(
                recorded.unwrap_or(0) + sum(&balance.unattributed).unwrap_or(0),
                balance.total
            );
        }
        let billed: u64 = on_it.map(|(_, amounts)| amounts.billed.share_nanos).sum();
        assert_eq!(billed + device.wall_nanos.unbilled, device.wall_nanos.total);
    }
}

/// Every counter of a snapshot, by a name that tells it from the others.
fn counters(snapshot: &Snapshot) -> BTreeMap<String, u128> {
    let mut counters = BTreeMap::new();
    let mut note = |owner: &str, what: &dyn std::fmt::Debug, amount: Option<u64>| {
        counters.extend(amount.map(|amount| (format!("{owner} {what:?}"), amount.into())));
    };
    for device in &snapshot.devices {
        let gpu = &*device.gpu.uuid;
        for (quantity, balance) in [
            ("busy", &device.busy_nanos),
            ("energy", &device.energy_microjoules),
        ] {
            let Some(balance) = balance else { continue };
            note(gpu, &(quantity, "total"), Some(balance.total));
            note(gpu, &(quantity, "ended"), Some(balance.ended));
            for (why, &amount) in &balance.unattributed {
                note(gpu, &(quantity, why), Some(amount));
            }
        }
        note(gpu, &"unbilled", Some(device.wall_nanos.unbilled));
        note(gpu, &"ended share", Some(device.wall_nanos.ended));
        for (count, total, _) in &device.counts {
            note(gpu, count, *total);
        }
    }
    for totals in &snapshot.workloads {
        let workload = format!("{:?} {:?}", totals.workload, totals.since);
        for (stall, nanos) in &totals.host.stall_nanos {
            note(&workload, stall, Some(*nanos));
        }
        for used in &totals.gpus {
            let owner = &format!("{workload} {} {:?}", used.gpu, used.instance);
            note(owner, &"held", Some(nanos(used.held)));
            note(owner, &"share", Some(used.billed.share_nanos));
            note(owner, &"assigned", used.billed.assigned_nanos);
            note(owner, &"idle", used.billed.idle_nanos);
            note(owner, &"memory", used.billed.memory_kibibyte_seconds);
            for (why, nanos) in &used.throttle_nanos {
                note(owner, why, Some(*nanos));
            }
            for (quantity, tally) in [
                ("busy", &used.busy_nanos),
                ("energy", &used.energy_microjoules),
            ] {
                tally
                    .iter()
                    .for_each(|(method, &amount)| note(owner, &(quantity, method), Some(amount)));
            }
        }
    }
    counters
}
