//! What the agent and its NVML child say to each other, one JSON value a line.
//!
//! Each request is about one card, so the agent knows which card a hang or a crash belongs to.
//! The child keeps no history, so a new one can take over at any time.

use serde::{Deserialize, Serialize};

use crate::observation::{Gauges, Gpu, Holder, Known};

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with [`Started`].
    Start,
    /// Answered with [`Described`].
    Describe { index: u32 },
    /// Answered with [`RawReading`].
    Read(Read),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Read {
    pub index: u32,
    /// Only samples after this Unix time are wanted.
    pub cursor_micros: u64,
    /// The costly process list is skipped if the card's used memory is still this.
    pub skip_list_at_bytes: Option<Known<u64>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Started {
    Ready {
        cards: u32,
    },
    /// With the GPUs that the kernel module lists, so that the probes' findings still have a name.
    Failed {
        problem: Problem,
        gpus: Vec<Gpu>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Described {
    Found(Gpu),
    /// With the GPUs that the kernel module lists, this one among them.
    Failed {
        why: String,
        gpus: Vec<Gpu>,
    },
}

/// Why there is no NVML.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Problem {
    NoLibrary,
    DriverNotLoaded,
    NoPermission,
    VersionMismatch,
    Unresponsive,
    Other(String),
}

/// As NVML gave it, garbage included.
#[derive(Debug, Serialize, Deserialize)]
pub struct RawReading {
    pub percent_now: Known<u32>,
    pub samples: Known<Vec<Sample>>,
    pub rows: Known<Vec<Row>>,
    pub holders: Option<Known<Vec<Holder>>>,
    pub gauges: Gauges,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub unix_micros: u64,
    pub percent: u32,
}

/// One pid's utilization since the cursor.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Row {
    pub pid: u32,
    pub unix_micros: u64,
    pub percent: u32,
    /// The largest of the other engines' figures, by which garbage shows.
    pub other_percent: u32,
}
