//! Shares out a card's wall time. Each moment goes to the workloads that it is assigned to, by
//! their fractions, and what is left in equal parts to the others that hold it. Under MIG that is
//! done for each instance, by its size.

use std::collections::BTreeMap;

use super::{
    account::{Account, Place, Seat},
    card::Card,
    split::fraction,
};
use crate::observation::{MILLION, Moment, nanos};

type Present<'a> = Vec<(&'a Seat, &'a mut Account)>;

impl Card {
    /// Books the time up to `now`. It must precede any change in who holds or is given what.
    pub fn advance(&mut self, now: Moment) {
        let from = self.advanced;
        if now <= from {
            return;
        }
        self.advanced = now;
        let listed_nanos = self
            .list_good_until()
            .map_or(0, |end| nanos(end.min(now) - from));

        let mut places: BTreeMap<&Place, Present> = BTreeMap::new();
        for (seat, account) in &mut self.accounts {
            account.keep_memory_for(listed_nanos);
            if account.held.holds() > 0 || account.grant.is_some() {
                places.entry(&seat.place).or_default().push((seat, account));
            } else {
                account.alone_since = None;
            }
        }
        let wall = if self.is_gone { 0 } else { nanos(now - from) };
        let mut unbilled = wall;
        for (place, present) in places {
            let time = match place {
                Some(instance) if self.instances.contains_key(instance) => instance.weigh(wall),
                None if self.instances.is_empty() => wall,
                _ => 0,
            };
            unbilled -= share_out(time.min(unbilled), present, from);
        }
        self.wall.total += wall;
        self.wall.unbilled += unbilled;
    }
}

/// Returns how much of `time` was billed.
fn share_out(time: u64, mut present: Present, from: Moment) -> u64 {
    // An MPS server holds the card only for its clients.
    let has_clients = present.iter().any(|(_, account)| account.mps_clients > 0);
    let is_user = |account: &Account| {
        account.held.holds() > 0 && !(has_clients && account.is_only_an_mps_server())
    };
    let users = present
        .iter()
        .filter(|(_, account)| is_user(account))
        .count();

    let granted: u64 = present
        .iter()
        .filter_map(|(_, account)| account.grant)
        .map(u64::from)
        .sum();
    let mut assignees = Vec::new();
    let mut left = time;
    for (seat, account) in &mut present {
        account.alone_since = account
            .alone_since
            .or(Some(from))
            .filter(|_| users == 1 && is_user(account));
        if let Some(millionths) = account.grant {
            let share = fraction(time, millionths.into(), granted.max(MILLION.into()));
            account.share_nanos += share;
            left -= share;
            assignees.push(*seat);
        }
    }
    present.retain(|(seat, account)| {
        is_user(account) && !assignees.iter().any(|assignee| assignee.covers(seat))
    });
    let each = left.checked_div(present.len() as u64).unwrap_or(0);
    for (_, account) in present {
        account.share_nanos += each;
        left -= each;
    }
    time - left
}
