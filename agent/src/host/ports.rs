//! InfiniBand and RoCE ports, from sysfs. Reading a counter is a command to the adapter's
//! firmware, which can be slow or hang, so a thread does it.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::{errand::Errand, names, read, read_number};
use crate::{
    clock,
    identity::printable,
    observation::{Direction, Fact, Moment, Observation, Port, PortCount, PortReading},
};

const PERIOD: Duration = Duration::from_secs(10);
const LAST_WAIT: Duration = Duration::from_millis(300);
/// One more than the ledger keeps, so that it counts the excess.
const MAX_PORTS: usize = 513;
/// The data counters count in words.
const WORD_BYTES: u64 = 4;
const ERRORS: [(&str, &str); 12] = [
    ("counters", "symbol_error"),
    ("counters", "link_downed"),
    ("counters", "link_error_recovery"),
    ("counters", "local_link_integrity_errors"),
    ("counters", "excessive_buffer_overrun_errors"),
    ("counters", "port_rcv_errors"),
    ("counters", "port_xmit_discards"),
    ("hw_counters", "local_ack_timeout_err"),
    ("hw_counters", "out_of_buffer"),
    ("hw_counters", "out_of_sequence"),
    ("hw_counters", "packet_seq_err"),
    ("hw_counters", "rnr_nak_retry_err"),
];

pub struct Ports {
    class: PathBuf,
    due: Moment,
    /// Started once there is a port.
    reader: Option<Errand<Observation>>,
}

impl Ports {
    pub fn new(host_root: &Path) -> Self {
        Self {
            class: host_root.join("sys/class/infiniband"),
            due: Moment(0),
            reader: None,
        }
    }

    pub fn poll(&mut self, now: Moment) {
        if now >= self.due {
            self.due = now + PERIOD;
            self.ask();
        }
    }

    pub fn receive(&self) -> Option<Observation> {
        self.reader.as_ref()?.answer(Duration::ZERO)
    }

    pub fn read_last(&mut self) -> Option<Observation> {
        self.ask();
        self.reader.as_ref()?.answer(LAST_WAIT)
    }

    fn ask(&mut self) {
        if self.reader.is_none() && self.class.exists() {
            let class = self.class.clone();
            self.reader = Errand::start("ports", move || {
                let fact = Fact::Ports(read_all(&class));
                Observation {
                    at: clock::now(),
                    fact,
                }
            });
        }
        self.reader.iter().for_each(Errand::ask);
    }
}

fn read_all(class: &Path) -> Vec<PortReading> {
    let ports = names(class).flat_map(|device| {
        let ports = class.join(&device).join("ports");
        names(ports.clone()).filter_map(move |number| {
            Some(read_port(
                &device,
                number.parse().ok()?,
                &ports.join(number),
            ))
        })
    });
    ports.take(MAX_PORTS).collect()
}

fn read_port(device: &str, number: u32, directory: &Path) -> PortReading {
    let data = [
        (Direction::Transmit, "port_xmit_data"),
        (Direction::Receive, "port_rcv_data"),
    ];
    let bytes = data.into_iter().filter_map(|(direction, file)| {
        let words: u64 = read_number(directory.join("counters").join(file))?;
        Some((PortCount::Bytes(direction), words.wrapping_mul(WORD_BYTES)))
    });
    let errors = ERRORS.into_iter().filter_map(|(group, file)| {
        Some((
            PortCount::Errors(file.into()),
            read_number(directory.join(group).join(file))?,
        ))
    });
    let is_ethernet =
        read(directory.join("link_layer")).is_some_and(|layer| layer.trim() == "Ethernet");
    PortReading {
        port: Port {
            device: printable(device),
            number,
            is_ethernet,
        }
        .into(),
        is_up: read(directory.join("state")).map(|state| state.contains("ACTIVE")),
        counts: bytes.chain(errors).collect(),
    }
}
