//! Shares out a GPU's energy, card by card.
//!
//! The idle floor is what the card would have drawn with no work. It goes to those who held the
//! card, by time, and to nobody while it was free. The rest follows busy time.

use std::collections::BTreeMap;

use super::{
    Balance, CardIndex, Method, Remainder, WorkloadRef, add,
    busy::{Owner, Shares},
    card::{Card, Stretch},
    meter::microjoules,
    process::{self, Processes},
    split::{fraction, split},
};
use crate::observation::Reading;

/// The driver keeps samples no longer, so of a longer stretch only the end is known.
const LONGEST_SAMPLED_NANOS: u64 = 10_000_000_000;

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
    let Some(drawn) = card.meter.read(&reading.gauges, stretch.nanos) else {
        return;
    };
    let total = drawn.microjoules;
    let busy_nanos: u64 = busy.iter().map(|(_, part)| part).sum();
    let rested = reading
        .busy
        .is_ok_and(|busy| busy.time.is_zero() && !busy.window.is_zero());
    if let (true, Ok(power @ 1..)) = (rested, reading.gauges.power_milliwatts) {
        card.idle_milliwatts = Some(card.idle_milliwatts.map_or(power, |least| least.min(power)));
    }

    let idle = card
        .idle_milliwatts
        .map(|idle| total.min(microjoules(idle, stretch.nanos)));
    let is_shared = !matches!(stretch.holders[..], [] | [(Some(_), _)]);
    let shares = if late {
        vec![(Owner::Nobody(Remainder::Late), total)]
    } else if is_shared && reading.busy.is_ok() && stretch.nanos > LONGEST_SAMPLED_NANOS {
        // Whoever worked last would pay for all who worked before.
        let floor = idle.unwrap_or(0);
        [
            floor_shares(floor, stretch),
            vec![(Owner::Nobody(Remainder::Late), total - floor)],
        ]
        .concat()
    } else {
        // If it was never seen at rest, only the time without work can be told apart.
        let without_work = || total - fraction(total, busy_nanos, stretch.nanos);
        let floor = if busy_nanos == 0 {
            total
        } else {
            idle.unwrap_or_else(without_work)
        };
        [
            floor_shares(floor, stretch),
            split(total - floor, busy.iter().cloned()),
        ]
        .concat()
    };

    let method = if drawn.is_counted && is_one_workloads(&shares) {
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
