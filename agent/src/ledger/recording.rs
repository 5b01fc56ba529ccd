//! The format of `--record`: all that was done to a ledger, one JSON value a line. Playing the
//! lines to a new ledger gives the same books, with no kernel and no clock.

use std::time::Duration;

use serde::Serialize;

use crate::observation::{Moment, Observation};

pub const VERSION: u32 = 1;

/// Each but the first is a call of the ledger's method of that name.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(serde::Deserialize))]
pub enum Entry {
    Start {
        version: u32,
        at: Moment,
        idle_after: Duration,
    },
    Observe(Observation),
    Book(Moment),
    Settle(Moment),
    Snapshot,
    Close(Moment),
}
