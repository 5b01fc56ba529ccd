//! Shares out a GPU's busy time. The device gives the total; its rows give only the weights.

use super::{
    Balance, CardIndex, Method, Remainder, WorkloadRef, add,
    card::{Card, Stretch},
    process::{self, Processes},
    split::split,
};
use crate::observation::{ProcessId, Reading, nanos};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// With the process, where it is known.
    Workload(WorkloadRef, Option<ProcessId>),
    Nobody(Remainder),
}

/// Nanoseconds of work by owner.
pub type Shares = Vec<(Owner, u64)>;

const REMAINDERS: [Remainder; 3] = [
    Remainder::NoOwner,
    Remainder::UnknownProcess,
    Remainder::Late,
];

pub fn attribute(
    card: &mut Card,
    index: CardIndex,
    reading: &Reading,
    stretch: &Stretch,
    processes: &mut Processes,
    late: bool,
) -> Shares {
    let Ok(busy) = reading.busy else {
        return Shares::new();
    };
    let total = nanos(busy.time);
    let measured = |method| {
        if busy.estimated {
            Method::Estimated
        } else {
            method
        }
    };

    let rows = reading.weights.iter().flatten();
    let by_row = split(
        total,
        rows.map(|&(pid, weight)| (owner(processes, pid, index), weight.into())),
    );
    let sole_holder = sole_holder(card, stretch);
    let (method, shares) = match &sole_holder {
        _ if late => (
            Method::Estimated,
            vec![(Owner::Nobody(Remainder::Late), total)],
        ),
        _ if !by_row.is_empty() => (measured(Method::Sampled), by_row),
        _ if total == 0 && reading.weights.is_ok() => (measured(Method::Sampled), Shares::new()),
        Some(workload) => {
            let process = process::sole_user(processes, workload, index);
            (
                measured(Method::Exclusive),
                vec![(Owner::Workload(workload.clone(), process), total)],
            )
        }
        None => (
            measured(Method::Sampled),
            vec![(Owner::Nobody(Remainder::NoOwner), total)],
        ),
    };

    // A holder that no row names did no work, but only if the driver gives rows.
    if !late && reading.weights.is_ok() {
        for workload in stretch
            .holders
            .iter()
            .filter_map(|(holder, _)| holder.as_ref())
        {
            let account = card.account(workload);
            if account.busy.is_empty() {
                add(&mut account.busy, method, 0);
            }
        }
        process::know_busy(processes, index);
    }

    let mut balance = card
        .busy
        .take()
        .unwrap_or_else(|| Balance::with_remainders(&REMAINDERS));
    balance.total += total;
    card.window.open += total;
    for (owner, part) in &shares {
        match owner {
            Owner::Nobody(why) => add(&mut balance.unattributed, *why, *part),
            Owner::Workload(workload, id) => {
                let account = card.account(workload);
                add(&mut account.busy, method, *part);
                account.window.open += part;
                if let Some(process) = id.and_then(|id| processes.get_mut(&id)) {
                    *process.on(index).segment.busy_nanos.get_or_insert(0) += part;
                }
            }
        }
    }
    card.busy = Some(balance);
    shares
}

fn owner(processes: &Processes, pid: u32, card: CardIndex) -> Owner {
    match process::by_pid(processes, pid, card) {
        Some(process) => Owner::Workload(process.workload.clone(), Some(process.id)),
        None => Owner::Nobody(Remainder::UnknownProcess),
    }
}

/// A reading's oldest sample reaches back into the stretch before, so that one counts too.
fn sole_holder(card: &Card, stretch: &Stretch) -> Option<WorkloadRef> {
    let mut holders = stretch
        .holders
        .iter()
        .map(|(holder, _)| holder)
        .chain(&card.earlier_holders);
    let first = holders.next()?;
    first
        .clone()
        .filter(|_| holders.all(|other| other == first))
}
