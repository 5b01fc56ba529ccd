//! Shares out a GPU's energy, card by card.
//!
//! The idle floor is what the card would have drawn with no work. It follows the shares of wall
//! time, and goes to nobody while the card was free. The rest follows busy time.

use std::collections::BTreeMap;

use super::{
    Balance, Method, Remainder,
    account::Seat,
    add,
    busy::{LONGEST_SAMPLED, Owner, Shares, Work},
    card::Card,
    meter::microjoules,
    process::Processes,
    split::{fraction, split},
    stretch::{Stretch, Tenancy},
};
use crate::observation::{Mode, Reading, nanos};

const REMAINDERS: [Remainder; 4] = [
    Remainder::Idle,
    Remainder::NoOwner,
    Remainder::UnknownProcess,
    Remainder::Late,
];

pub fn attribute(
    card: &mut Card,
    reading: &Reading,
    stretch: &Stretch,
    work: &Work,
    processes: &mut Processes,
) {
    let Some(drawn) = card.meter.read(&reading.gauges, stretch.nanos) else {
        return;
    };
    let total = drawn.microjoules;
    let rested = match reading.busy {
        Ok(busy) => busy.time.is_zero() && !busy.window.is_zero() && work.video.is_empty(),
        // Such a card may never be free, and nothing tells when it rests: its least will do.
        Err(_) if reading.mode == Mode::Mig => true,
        Err(_) => stretch.nanos > 0 && stretch.occupied_nanos == 0 && card.list_state.is_ok(),
    };
    if let (true, Ok(power @ 1..)) = (rested, reading.gauges.power_milliwatts) {
        card.idle_milliwatts = Some(card.idle_milliwatts.map_or(power, |least| least.min(power)));
    }
    let floor = card
        .idle_milliwatts
        .map(|idle| total.min(microjoules(idle, stretch.nanos)));
    let shares = divide(total, floor, reading, stretch, work);

    let is_undivided = reading.mode != Mode::Mig && is_one_workloads(&shares);
    let method = if drawn.is_counted && is_undivided {
        Method::Exclusive
    } else {
        Method::Estimated
    };
    let mut balance = card
        .energy
        .take()
        .unwrap_or_else(|| Balance::with_remainders(&REMAINDERS));
    balance.total += total + drawn.overdue_microjoules;
    add(
        &mut balance.unattributed,
        Remainder::Late,
        drawn.overdue_microjoules,
    );
    let mut of_processes = Vec::new();
    let mut common: BTreeMap<Seat, u64> = BTreeMap::new();
    for (owner, part) in shares {
        match owner {
            Owner::Nobody(why) => add(&mut balance.unattributed, why, part),
            Owner::Workload(seat, id) => {
                add(&mut card.account(&seat).energy, method, part);
                match id {
                    Some(id) => of_processes.push((id, part)),
                    None => *common.entry(seat).or_default() += part,
                }
            }
        }
    }
    card.energy = Some(balance);

    // What is a workload's, but no one process's, goes by how long each held the card.
    let mut visits: BTreeMap<&Seat, Vec<_>> = BTreeMap::new();
    for visit in &stretch.visits {
        visits
            .entry(&visit.seat)
            .or_default()
            .push((visit.id, visit.held_nanos));
    }
    for (seat, amount) in common {
        of_processes.extend(split(amount, visits.remove(&seat).unwrap_or_default()));
    }
    for (id, part) in of_processes {
        if let Some(process) = processes.get_mut(&id) {
            process.on(stretch.card).add_energy(part);
        }
    }
}

/// `floor` is unknown until the card has been seen at rest.
fn divide(
    total: u64,
    floor: Option<u64>,
    reading: &Reading,
    stretch: &Stretch,
    work: &Work,
) -> Shares {
    let late = |amount| vec![(Owner::Nobody(Remainder::Late), amount)];
    if stretch.is_late {
        return late(total);
    }
    let sum = |shares: &Shares| shares.iter().map(|(_, part)| part).sum::<u64>();
    let workers = if sum(&work.general) > 0 {
        &work.general
    } else {
        &work.video
    };
    let is_shared = !matches!(
        stretch.tenancies[..],
        [] | [Tenancy {
            workload: Some(_),
            ..
        }]
    );
    let (floor, rest) = if reading.busy.is_err() {
        // Nothing says who worked, but it was one of those who held the card.
        let floor = floor.unwrap_or(0);
        let weight = |tenancy: &Tenancy| {
            if tenancy.held_nanos > 0 {
                tenancy.share_nanos.max(1)
            } else {
                0
            }
        };
        (
            floor,
            by_share(total - floor, stretch.occupied_nanos, stretch, weight),
        )
    } else if is_shared && stretch.nanos > nanos(LONGEST_SAMPLED) {
        // Whoever worked last would pay for all who worked before.
        let floor = floor.unwrap_or(0);
        (floor, late(total - floor))
    } else if sum(workers) == 0 {
        (total, Shares::new())
    } else {
        // If it was never seen at rest, only the time without work can be told apart.
        let floor = floor.unwrap_or_else(|| total - fraction(total, sum(workers), stretch.nanos));
        (floor, split(total - floor, workers.iter().cloned()))
    };
    let billed_nanos = stretch
        .tenancies
        .iter()
        .map(|tenancy| tenancy.share_nanos)
        .sum();
    [
        by_share(floor, billed_nanos, stretch, |tenancy| tenancy.share_nanos),
        rest,
    ]
    .concat()
}

/// Divides the part of `amount` that `nanos` are of the stretch. The rest is nobody's.
fn by_share(amount: u64, nanos: u64, stretch: &Stretch, weight: fn(&Tenancy) -> u64) -> Shares {
    let holders = stretch.tenancies.iter().map(|tenancy| {
        let owner = tenancy.seat().map(|seat| Owner::Workload(seat, None));
        (
            owner.unwrap_or(Owner::Nobody(Remainder::Late)),
            weight(tenancy),
        )
    });
    let mut shares = split(fraction(amount, nanos, stretch.nanos), holders);
    let divided: u64 = shares.iter().map(|(_, part)| part).sum();
    shares.push((Owner::Nobody(Remainder::Idle), amount - divided));
    shares
}

/// Whether one workload has it all, so that nothing was divided.
fn is_one_workloads(shares: &Shares) -> bool {
    let mut owners = shares
        .iter()
        .filter(|(_, part)| *part > 0)
        .map(|(owner, _)| match owner {
            Owner::Workload(seat, _) => Some(seat),
            Owner::Nobody(_) => None,
        });
    owners
        .next()
        .flatten()
        .is_some_and(|first| owners.all(|other| other == Some(first)))
}
