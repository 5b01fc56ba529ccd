//! What the schedulers have given out, and who holds a GPU without that.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    CardIndex, Event, Happening, Standing, WorkloadRef,
    account::{Account, Role, Seat},
    card::{self, Card},
    process::Processes,
    workload::Workloads,
};
use crate::observation::{Answer, MILLION, Moment, Scheduler};

/// For each scheduler.
const MAX_ASSIGNEES: usize = 4096;

#[derive(Default)]
pub struct Schedulers(BTreeMap<Scheduler, Given>);

#[derive(Default)]
struct Given {
    grants: BTreeMap<(CardIndex, Seat), u32>,
    unresolved: BTreeSet<WorkloadRef>,
    /// Each is kept in the books as if by one more process.
    assignees: BTreeSet<WorkloadRef>,
}

impl Schedulers {
    /// `None` if something in it had no room, or named a GPU that the ledger doesn't have.
    pub fn follow(
        &mut self,
        answer: &Answer,
        cards: &mut [Card],
        workloads: &mut Workloads,
        now: Moment,
    ) -> Option<()> {
        let mut given = Given::default();
        let mut admit = |workload| {
            if let Some(known) = given.assignees.get(workload) {
                return Some(known.clone());
            }
            let joined = (given.assignees.len() < MAX_ASSIGNEES)
                .then(|| workloads.process_joined(workload, now))?;
            given.assignees.insert(joined.clone());
            Some(joined)
        };
        let mut is_whole = true;
        for grant in &answer.grants {
            let seat = card::find(cards, &grant.gpu).and_then(|index| {
                let mut instances = cards[index].instances.keys();
                let place = match &grant.instance {
                    Some(uuid) => Some(instances.find(|instance| instance.uuid == *uuid)?.clone()),
                    None => None,
                };
                Some((
                    index,
                    Seat {
                        workload: admit(&grant.workload)?,
                        place,
                    },
                ))
            });
            is_whole &= seat.is_some();
            if let Some(seat) = seat {
                let millionths = given.grants.entry(seat).or_default();
                *millionths = millionths.saturating_add(grant.millionths).min(MILLION);
            }
        }
        given.unresolved = answer.unresolved.iter().filter_map(admit).collect();

        let before = self.0.remove(&answer.scheduler).unwrap_or_default();
        for (index, seat) in before
            .grants
            .keys()
            .filter(|seat| !given.grants.contains_key(seat))
        {
            cards[*index].grant(seat, None, now);
        }
        for ((index, seat), &millionths) in &given.grants {
            cards[*index].grant(seat, Some(millionths), now);
        }
        before
            .assignees
            .iter()
            .for_each(|workload| workloads.process_left(workload));
        self.0.insert(answer.scheduler, given);
        is_whole.then_some(())
    }

    pub fn is_unresolved(&self, workload: &WorkloadRef) -> bool {
        self.0
            .values()
            .any(|given| given.unresolved.contains(workload))
    }

    pub fn standing(&self, card: &Card, seat: &Seat, account: &Account) -> Option<Standing> {
        let is_scheduled = self
            .0
            .keys()
            .any(|&scheduler| scheduler != Scheduler::Passthrough);
        match (account.grant, account.held.holds()) {
            (Some(_), _) => Some(Standing::Assigned),
            (None, 0) => None,
            _ if card.is_granted_to_kin_of(seat) => Some(Standing::Assigned),
            _ if account.unassigned_by.is_some() => Some(Standing::Unassigned),
            _ => is_scheduled.then_some(Standing::Unknown),
        }
    }
}

impl Card {
    fn grant(&mut self, seat: &Seat, millionths: Option<u32>, now: Moment) {
        self.advance(now);
        let account = self.account(seat);
        match (
            std::mem::replace(&mut account.grant, millionths),
            millionths,
        ) {
            (None, Some(_)) => {
                account.idleness.begin(now);
                account.assigned.get_or_insert_default().start(now);
            }
            (Some(_), None) => account.assigned.get_or_insert_default().stop(now),
            _ => {}
        }
    }

    /// A pod's containers have one payer, as have a job and the containers in it.
    pub fn is_granted_to_kin_of(&self, seat: &Seat) -> bool {
        self.accounts
            .iter()
            .any(|(other, account)| account.grant.is_some() && other.covers(seat))
    }
}

impl Seat {
    pub fn covers(&self, other: &Self) -> bool {
        // A hold whose instance is not known may be on the right one.
        (self.place == other.place || self.place.is_none() || other.place.is_none())
            && self.workload.is_kin_of(&other.workload)
    }
}

/// Only a hold that began before the scheduler was asked, and lasts still, can be judged.
pub fn judge(
    answer: &Answer,
    cards: &mut [Card],
    processes: &Processes,
    now: Moment,
) -> Vec<Event> {
    for account in cards.iter_mut().flat_map(|card| card.accounts.values_mut()) {
        account.unassigned_by.take_if(|by| *by == answer.scheduler);
    }
    let (members, outsiders) = (
        BTreeSet::from_iter(&answer.members),
        BTreeSet::from_iter(&answer.outsiders),
    );
    let mut events = Vec::new();
    for process in processes.values() {
        for (&index, hold) in process
            .gpus
            .iter()
            .filter(|(_, hold)| hold.since < answer.asked_at)
        {
            let card = &mut cards[index];
            let is_answered = members.contains(&*process.workload)
                || (outsiders.contains(&*process.workload)
                    && answer.managed.contains(&card.gpu.uuid));
            let Some(presence) = hold
                .presence
                .as_ref()
                .filter(|presence| is_answered && presence.role != Role::MpsServer)
            else {
                continue;
            };
            let is_assigned = card.is_granted_to_kin_of(&presence.seat);
            let account = card.account(&presence.seat);
            account.assigned.get_or_insert_default();
            if is_assigned {
                continue;
            }
            account.unassigned_by = Some(answer.scheduler);
            if !std::mem::replace(&mut account.was_reported, true) {
                events.push(process.event(card, Happening::UnassignedUse(answer.scheduler), now));
            }
        }
    }
    events
}
