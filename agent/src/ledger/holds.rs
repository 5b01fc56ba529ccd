//! Who holds which GPU. The probes say when; NVML's process list corrects them.

use std::{collections::BTreeMap, time::Duration};

use super::{
    CardIndex,
    account::{Presence, Role, Seat},
    both,
    card::Card,
    process::{self, Hold, Process, Processes},
};
use crate::observation::{ContextKind, Holder, Moment, ProcessId, Row};

/// Making or ending a context takes many calls, and NVML's list changes at one of them. For this
/// long after the probes saw a change, they are believed over the list.
const LIST_DELAY: Duration = Duration::from_secs(2);

/// `nvidia-cuda-mps-server`, as far as the kernel keeps a name.
const MPS_SERVER: &str = "nvidia-cuda-mps";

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
    change(process, &mut cards[index], index, now, |hold| {
        hold.signs = Signs { listed, ..signs }
    });
}

/// Each process once, with the memory of all its entries.
fn by_process(processes: &Processes, holders: &[Holder]) -> BTreeMap<ProcessId, Holder> {
    let mut listed: BTreeMap<_, Holder> = BTreeMap::new();
    for holder in holders {
        if let Some(process) = process::latest(processes, holder.pid) {
            let more = |known: &mut Holder| {
                known.memory_bytes = both(known.memory_bytes, holder.memory_bytes)
            };
            listed.entry(process.id).and_modify(more).or_insert(*holder);
        }
    }
    listed
}

/// Takes from the list what only it tells: a process's instance, memory and part in MPS.
/// That holds for the stretch that the same reading ends, so it comes before the attribution.
pub fn follow_details(
    processes: &mut Processes,
    card: &mut Card,
    index: CardIndex,
    holders: &[Holder],
    now: Moment,
) {
    for (id, holder) in by_process(processes, holders) {
        if let Some(process) = processes
            .get_mut(&id)
            .filter(|process| process.holds(index))
        {
            describe(process, card, index, &holder, None, now);
        }
    }
}

fn describe(
    process: &mut Process,
    card: &mut Card,
    index: CardIndex,
    holder: &Holder,
    signs: Option<Signs>,
    now: Moment,
) {
    let role = match holder.is_mps_client {
        true => Role::MpsClient,
        false if process.name == MPS_SERVER => Role::MpsServer,
        false => Role::Own,
    };
    let place = card
        .instances
        .keys()
        .find(|instance| Some(instance.id) == holder.instance)
        .cloned();
    change(process, card, index, now, |hold| {
        hold.signs = signs.unwrap_or(hold.signs);
        (hold.role, hold.place, hold.memory_bytes) = (role, place, holder.memory_bytes);
        hold.is_described = true;
    });
}

pub fn follow_list(
    processes: &mut Processes,
    card: &mut Card,
    index: CardIndex,
    holders: &[Holder],
    now: Moment,
) {
    let listed = by_process(processes, holders);
    // The driver lists a process until it has cleaned up after it.
    for process in processes
        .values_mut()
        .filter(|process| process.exit.is_none())
    {
        let holder = listed.get(&process.id);
        if holder.is_none() && !process.gpus.contains_key(&index) {
            continue;
        }
        let hold = process.on(index);
        if hold.probed_at.is_some_and(|at| now - at < LIST_DELAY) {
            continue;
        }
        let signs = Signs {
            listed: true,
            ..hold.signs
        };
        match holder {
            Some(holder) => describe(process, card, index, holder, Some(signs), now),
            None => change(process, card, index, now, |hold| {
                hold.signs = Signs::default()
            }),
        }
    }
}

/// With no list to be had, a row is the only sign of a context that the probes did not see begin.
pub fn follow_rows(
    processes: &mut Processes,
    card: &mut Card,
    index: CardIndex,
    rows: &[Row],
    now: Moment,
) {
    for &Row { pid, .. } in rows {
        let id = process::by_pid(processes, pid, index).map(|process| process.id);
        if let Some(process) = id.and_then(|id| processes.get_mut(&id))
            && process.exit.is_none()
            && process.on(index).probed_at.is_none()
        {
            change(process, card, index, now, |hold| hold.signs.listed = true);
        }
    }
}

pub fn release_all(process: &mut Process, cards: &mut [Card], now: Moment) {
    change_all(process, cards, now, |hold| {
        (hold.signs, hold.probed_at) = (Signs::default(), Some(now))
    });
}

/// Brings the accounts in line with the process, after it has changed its workload.
pub fn follow_move(process: &mut Process, cards: &mut [Card], now: Moment) {
    change_all(process, cards, now, |hold| hold.since = now);
}

fn change_all(process: &mut Process, cards: &mut [Card], now: Moment, edit: impl Fn(&mut Hold)) {
    for index in process.gpus.keys().copied().collect::<Vec<_>>() {
        change(process, &mut cards[index], index, now, &edit);
    }
}

/// The one way to change a hold, which keeps the card's accounts true to it.
fn change(
    process: &mut Process,
    card: &mut Card,
    index: CardIndex,
    now: Moment,
    edit: impl FnOnce(&mut Hold),
) {
    let workload = process.workload.clone();
    let hold = process.on(index);
    let was_held = hold.signs.any();
    edit(hold);
    let is_held = hold.signs.any();
    if !was_held && !is_held {
        return;
    }
    if !was_held {
        hold.start(now);
        if !hold.is_described {
            (hold.place, hold.role) = (card.usual_place(&workload), Role::Own);
        }
    }
    let presence = Presence {
        seat: Seat {
            workload,
            place: hold.place.clone(),
        },
        role: hold.role,
        memory_bytes: hold.memory_bytes,
    };
    // Only the list names a process's instance, so its held time waits for that, or for its end.
    let awaits_place = hold.place.is_none()
        && !hold.is_described
        && !card.instances.is_empty()
        && card.list_state.is_ok();
    let since = match &hold.presence {
        Some(entered) if *entered == presence => None,
        Some(entered) => {
            card.leave(entered, now);
            Some(now)
        }
        None if awaits_place && is_held => return,
        None => Some(hold.since),
    };
    if let Some(since) = since {
        card.enter(&presence, since, now);
    }
    if is_held {
        hold.presence = Some(presence);
    } else {
        card.leave(&presence, now);
        hold.stop(now);
    }
    process.note_memory();
}
