//! Shares out a GPU's energy, card by card.
//!
//! The idle floor is what the card would have drawn with no work. It goes to those who held the
//! card, by time, and to nobody while it was free. The rest follows busy time.

use std::collections::BTreeMap;

use super::{
    Balance, CardIndex, Method, Remainder, WorkloadRef, add,
    busy::{Owner, Shares},
    card::{Card, Stretch},
    process::{self, Processes},
    split::{fraction, split},
};
use crate::observation::Reading;

/// No GPU comes near this, so a counter that says more has jumped.
const MAX_MILLIWATTS: u32 = 10_000_000;
/// The counter moves in steps, so a short stretch may show the energy of a longer one.
const COUNTER_STEP_NANOS: u64 = 2_000_000_000;
/// Power read this far apart says too little about the time between.
const MAX_INTEGRATED_NANOS: u64 = 10_000_000_000;

const REMAINDERS: [Remainder; 4] = [
    Remainder::Idle,
    Remainder::NoOwner,
    Remainder::UnknownProcess,
    Remainder::Late,
];

pub fn attribute(
    card: &mut Card,
    index: CardIndex,
    reading: &Reading,
    stretch: &Stretch,
    busy: &Shares,
    processes: &mut Processes,
    late: bool,
) {
    let Some((total, counted)) = drawn(card, reading, stretch) else {
        return;
    };
    let busy_nanos: u64 = busy.iter().map(|(_, part)| part).sum();
    let rested = reading
        .busy
        .is_ok_and(|busy| busy.time.is_zero() && !busy.window.is_zero());
    if let (true, Ok(power @ 1..)) = (rested, reading.gauges.power_milliwatts) {
        card.idle_milliwatts = Some(card.idle_milliwatts.map_or(power, |least| least.min(power)));
    }

    let shares = if late {
        vec![(Owner::Nobody(Remainder::Late), total)]
    } else {
        let floor = match card.idle_milliwatts {
            _ if busy_nanos == 0 => total,
            Some(idle) => total.min(microjoules(idle, stretch.nanos)),
            // Never seen at rest: only the time without work can be told apart.
            None => total - fraction(total, busy_nanos, stretch.nanos),
        };
        let mut shares = floor_shares(floor, stretch);
        shares.extend(split(total - floor, busy.iter().cloned()));
        shares
    };

    let method = if counted && is_one_workloads(&shares) {
        Method::Exclusive
    } else {
        Method::Estimated
    };
    let mut balance = card
        .energy
        .take()
        .unwrap_or_else(|| Balance::with_remainders(&REMAINDERS));
    balance.total += total;
    let mut common: BTreeMap<WorkloadRef, u64> = BTreeMap::new();
    for (owner, part) in shares {
        match owner {
            Owner::Nobody(why) => add(&mut balance.unattributed, why, part),
            Owner::Workload(workload, id) => {
                add(&mut card.account(&workload).energy, method, part);
                match id.and_then(|id| processes.get_mut(&id)) {
                    Some(process) => process.on(index).add_energy(part),
                    None => *common.entry(workload).or_default() += part,
                }
            }
        }
    }
    card.energy = Some(balance);
    process::share_energy(processes, index, common, stretch.end);
}

/// Microjoules since the last reading, and whether the card's own counter gave them.
fn drawn(card: &Card, reading: &Reading, stretch: &Stretch) -> Option<(u64, bool)> {
    let (before, after) = (&card.gauges, &reading.gauges);
    if card.read_at.is_none() {
        return (after.energy_millijoules.is_ok() || after.power_milliwatts.is_ok())
            .then_some((0, true));
    }
    let most = microjoules(
        MAX_MILLIWATTS,
        stretch.nanos.saturating_add(COUNTER_STEP_NANOS),
    );
    let counted = before
        .energy_millijoules
        .ok()
        .zip(after.energy_millijoules.ok());
    // The counter starts again when the driver is loaded again.
    let counted = counted.and_then(|(before, after)| after.checked_sub(before)?.checked_mul(1000));
    if let Some(counted) = counted.filter(|&counted| counted <= most) {
        return Some((counted, true));
    }
    let power = after.power_milliwatts.ok()?;
    let mean = before
        .power_milliwatts
        .map_or(power, |before| before.midpoint(power));
    (mean <= MAX_MILLIWATTS && stretch.nanos <= MAX_INTEGRATED_NANOS)
        .then(|| (microjoules(mean, stretch.nanos), false))
}

fn microjoules(milliwatts: u32, nanos: u64) -> u64 {
    u64::try_from(u128::from(milliwatts) * u128::from(nanos) / 1_000_000).unwrap_or(u64::MAX)
}

fn floor_shares(floor: u64, stretch: &Stretch) -> Shares {
    let holders = stretch.holders.iter().map(|(holder, held)| {
        let owner = holder
            .clone()
            .map(|workload| Owner::Workload(workload, None));
        (owner.unwrap_or(Owner::Nobody(Remainder::Late)), *held)
    });
    let mut shares = split(
        fraction(floor, stretch.occupied_nanos, stretch.nanos),
        holders,
    );
    let held: u64 = shares.iter().map(|(_, part)| part).sum();
    shares.push((Owner::Nobody(Remainder::Idle), floor - held));
    shares
}

/// Whether one workload has it all, so that nothing was divided.
fn is_one_workloads(shares: &Shares) -> bool {
    let mut owners = shares
        .iter()
        .filter(|(_, part)| *part > 0)
        .map(|(owner, _)| match owner {
            Owner::Workload(workload, _) => Some(workload),
            Owner::Nobody(_) => None,
        });
    owners
        .next()
        .flatten()
        .is_some_and(|first| owners.all(|other| other == Some(first)))
}
