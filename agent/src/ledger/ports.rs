//! The host's InfiniBand and RoCE ports.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{PortTotals, odometer::Odometers};
use crate::observation::{Moment, Port, PortCount, PortReading};

/// Three of their periods.
const STATE_LIFE: Duration = Duration::from_secs(30);
/// Ports that have gone are kept, so that their counters go on if they return.
const MAX_PORTS: usize = 512;

#[derive(Default)]
pub struct Ports(BTreeMap<Arc<Port>, State>);

#[derive(Default)]
struct State {
    read_at: Moment,
    is_up: Option<bool>,
    counts: Odometers<PortCount>,
}

impl Ports {
    /// `None` if there was no room for one of them.
    pub fn read(&mut self, readings: Vec<PortReading>, now: Moment) -> Option<()> {
        let mut all_fit = Some(());
        for PortReading {
            port,
            is_up,
            counts,
        } in readings
        {
            if self.0.len() >= MAX_PORTS && !self.0.contains_key(&port) {
                all_fit = None;
                continue;
            }
            let state = self.0.entry(port).or_default();
            (state.read_at, state.is_up) = (now, is_up);
            for (count, value) in counts {
                state.counts.read(count, value, u64::MAX);
            }
        }
        all_fit
    }

    pub fn show(&self, now: Moment) -> Vec<PortTotals> {
        let totals = self.0.iter().map(|(port, state)| PortTotals {
            port: port.clone(),
            is_up: state.is_up.filter(|_| now - state.read_at <= STATE_LIFE),
            counts: state.counts.totals(),
        });
        totals.collect()
    }
}
