//! What the agent and its NVML child say to each other, one JSON value a line.
//!
//! Each request is about one card, so the agent knows which card a hang or a crash belongs to.
//! The child keeps no history but GPM's last sample, so a new one can take over at any time.

use serde::{Deserialize, Serialize};

use crate::observation::{Gpu, Known, Reading, Row};

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with [`Started`].
    Start { use_gpm: bool },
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
    pub with_vitals: bool,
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
    pub rows: Known<Vec<StampedRow>>,
    pub has_gpm: Known<()>,
    /// On a vGPU host, when the holders were read.
    pub guests: Vec<Guest>,
    /// All but busy time and rows, which are made from the above.
    pub rest: Reading,
}

/// A vGPU, and the UUID of the virtual machine that has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guest {
    pub vgpu: u32,
    pub machine_id: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub unix_micros: u64,
    pub percent: u32,
}

/// One pid's utilization since the cursor.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StampedRow {
    pub unix_micros: u64,
    pub row: Row,
}
