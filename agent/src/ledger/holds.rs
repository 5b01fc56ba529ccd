//! Who holds which GPU. The probes say when; NVML's process list corrects them.

use std::{collections::BTreeMap, time::Duration};

use super::{
    CardIndex,
    card::Card,
    process::{self, Process, Processes},
};
use crate::observation::{ContextKind, Holder, Moment};

/// Making or ending a context takes many calls, and NVML's list changes at one of them. For this
/// long after the probes saw a change, they are believed over the list.
const LIST_DELAY: Duration = Duration::from_secs(2);

/// The signs that a process holds a GPU. Any one is enough.
#[derive(Clone, Copy, Default)]
pub struct Signs {
    channel: bool,
    address_space: bool,
    listed: bool,
}

impl Signs {
    pub fn any(self) -> bool {
        self.channel || self.address_space || self.listed
    }
}

pub fn follow_context(
    process: &mut Process,
    cards: &mut [Card],
    on: &ContextKind,
    open: bool,
    now: Moment,
) {
    if process.exit.is_some() {
        return;
    }
    process.had_context |= open;
    let index = cards.iter().rposition(|card| card.gpu.is_named_by(on));
    // Where the probes can't tell the GPU, NVML's list will.
    let may_be_the_only_card = match (&*cards, on) {
        ([only], ContextKind::Channel(id)) => id.is_none() || only.gpu.pci.is_none(),
        _ => false,
    };
    let Some(index) = index.or(may_be_the_only_card.then_some(0)) else {
        return;
    };
    if !open && !process.gpus.contains_key(&index) {
        return;
    }
    let hold = process.on(index);
    hold.probed_at = Some(now);
    let signs = match on {
        ContextKind::Channel(_) => Signs {
            channel: open,
            ..hold.signs
        },
        ContextKind::AddressSpace(_) => Signs {
            address_space: open,
            ..hold.signs
        },
    };
    let listed = signs.listed && open;
    set(
        process,
        &mut cards[index],
        index,
        Signs { listed, ..signs },
        now,
    );
}

pub fn follow_list(
    processes: &mut Processes,
    card: &mut Card,
    index: CardIndex,
    holders: &[Holder],
    now: Moment,
) {
    let listed: BTreeMap<_, _> = holders
        .iter()
        .filter_map(|holder| {
            Some((
                process::latest(processes, holder.pid)?.id,
                holder.memory_bytes,
            ))
        })
        .collect();
    // The driver lists a process until it has cleaned up after it.
    for process in processes
        .values_mut()
        .filter(|process| process.exit.is_none())
    {
        let memory = listed.get(&process.id);
        if memory.is_none() && !process.gpus.contains_key(&index) {
            continue;
        }
        let hold = process.on(index);
        if hold.probed_at.is_none_or(|at| now - at >= LIST_DELAY) {
            let signs = memory.map_or(Signs::default(), |_| Signs {
                listed: true,
                ..hold.signs
            });
            set(process, card, index, signs, now);
        }
        if let (Some(&bytes), true) = (memory, process.on(index).signs.any()) {
            process.set_memory(index, bytes);
        }
    }
}

/// With no list to be had, a row is the only sign of a context that the probes did not see begin.
pub fn follow_rows(
    processes: &mut Processes,
    card: &mut Card,
    index: CardIndex,
    rows: &[(u32, u32)],
    now: Moment,
) {
    for &(pid, _) in rows {
        let id = process::by_pid(processes, pid, index).map(|process| process.id);
        if let Some(process) = id.and_then(|id| processes.get_mut(&id))
            && process.exit.is_none()
            && process.on(index).probed_at.is_none()
        {
            set(
                process,
                card,
                index,
                Signs {
                    listed: true,
                    ..Signs::default()
                },
                now,
            );
        }
    }
}

pub fn release_all(process: &mut Process, cards: &mut [Card], now: Moment) {
    for index in process.gpus.keys().copied().collect::<Vec<_>>() {
        process.on(index).probed_at = Some(now);
        set(process, &mut cards[index], index, Signs::default(), now);
    }
}

fn set(process: &mut Process, card: &mut Card, index: CardIndex, signs: Signs, now: Moment) {
    let workload = process.workload.clone();
    let hold = process.on(index);
    let held = std::mem::replace(&mut hold.signs, signs).any();
    if !held && signs.any() {
        hold.start(now);
        card.occupied.start(now);
        card.account(&workload).held.start(now);
    } else if held && !signs.any() {
        hold.stop(now);
        card.occupied.stop(now);
        card.account(&workload).held.stop(now);
    }
}
