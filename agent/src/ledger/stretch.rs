//! The time between two readings of a card, and who held it meanwhile.

use super::{
    CardIndex, WorkloadRef,
    account::{Account, Place, Role, Seat},
    card::Card,
    process::Processes,
};
use crate::observation::{Moment, ProcessId, nanos};

pub struct Stretch {
    pub card: CardIndex,
    pub end: Moment,
    pub nanos: u64,
    pub occupied_nanos: u64,
    pub tenancies: Vec<Tenancy>,
    /// Every process that has had a context on the card, and is still in the books.
    pub visits: Vec<Visit>,
    /// Its time had been booked when its reading came.
    pub is_late: bool,
}

/// One account's part in a stretch. A workload that is only assigned the card has no held time.
#[derive(Clone)]
pub struct Tenancy {
    /// `None` for workloads that have ended.
    pub workload: Option<WorkloadRef>,
    pub place: Place,
    pub held_nanos: u64,
    pub share_nanos: u64,
    pub is_outside_mps: bool,
}

pub struct Visit {
    pub id: ProcessId,
    pub seat: Seat,
    pub role: Role,
    pub held_nanos: u64,
    pub has_exited: bool,
}

impl Tenancy {
    /// What the account has gained since this was last called.
    pub fn take(seat: &Seat, account: &mut Account, now: Moment) -> Option<Self> {
        let held_nanos = nanos(account.held.lap(now));
        let earlier = std::mem::replace(&mut account.share_at_last_reading, account.share_nanos);
        (held_nanos > 0 || account.share_nanos > earlier).then(|| Self {
            workload: Some(seat.workload.clone()),
            place: seat.place.clone(),
            held_nanos,
            share_nanos: account.share_nanos - earlier,
            is_outside_mps: !account.held_outside_mps.lap(now).is_zero(),
        })
    }

    pub fn seat(&self) -> Option<Seat> {
        Some(Seat {
            workload: self.workload.clone()?,
            place: self.place.clone(),
        })
    }
}

impl Stretch {
    /// `at` is when the reading was taken, and `now` when it is booked.
    pub fn end(
        card: &mut Card,
        index: CardIndex,
        processes: &mut Processes,
        at: Moment,
        now: Moment,
    ) -> Self {
        let accounts = card.accounts.iter_mut();
        let tenancies = accounts.filter_map(|(seat, account)| Tenancy::take(seat, account, now));
        let visits = processes.values_mut().filter_map(|process| {
            let hold = process.gpus.get_mut(&index)?;
            Some(Visit {
                id: process.id,
                seat: Seat {
                    workload: process.workload.clone(),
                    place: hold.place.clone(),
                },
                role: hold.role,
                held_nanos: hold.held_since_last_reading(now),
                has_exited: process.exit.is_some(),
            })
        });
        Self {
            card: index,
            end: at,
            nanos: card.read_at.map_or(0, |last| nanos(at - last)),
            occupied_nanos: nanos(card.occupied.lap(now)),
            tenancies: tenancies.chain(card.ended_tenancies.drain(..)).collect(),
            visits: visits.collect(),
            is_late: at < now,
        }
    }
}
