//! Shares out a card's wall time: each moment goes, in equal parts, to the workloads that hold it.
//! Under MIG that is done for each instance, by its size.

use std::collections::BTreeMap;

use super::{
    account::{Account, Place},
    card::Card,
};
use crate::observation::{Moment, nanos};

impl Card {
    /// Books the time up to `now`. It must precede any change in who holds what.
    pub fn advance(&mut self, now: Moment) {
        let from = self.advanced;
        if now <= from {
            return;
        }
        self.advanced = now;
        let elapsed = nanos(now - from);
        let listed_nanos = self
            .list_good_until()
            .map_or(0, |end| nanos(end.min(now) - from));

        let mut holders: BTreeMap<&Place, Vec<&mut Account>> = BTreeMap::new();
        for (seat, account) in &mut self.accounts {
            if account.held.holds() == 0 {
                account.alone_since = None;
            } else {
                account.keep_memory_for(listed_nanos);
                holders.entry(&seat.place).or_default().push(account);
            }
        }
        let wall = if self.is_gone { 0 } else { elapsed };
        let mut unbilled = wall;
        for (place, mut payers) in holders {
            if payers.iter().any(|account| account.mps_clients > 0) {
                // The server holds the card only for its clients.
                let servers = payers.extract_if(.., |account| account.is_only_an_mps_server());
                servers.for_each(|server| server.alone_since = None);
            }
            let time = match place {
                Some(instance) if self.instances.contains_key(instance) => instance.weigh(wall),
                None if self.instances.is_empty() => wall,
                _ => 0,
            };
            let (each, is_alone) = (time.min(unbilled) / payers.len() as u64, payers.len() == 1);
            for account in payers {
                account.share_nanos += each;
                unbilled -= each;
                account.alone_since = account.alone_since.or(Some(from)).filter(|_| is_alone);
            }
        }
        self.wall.total += wall;
        self.wall.unbilled += unbilled;
    }
}
