//! One poll of one GPU.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Uuid, Vitals, nanos};

/// Why the driver gave no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Absence {
    NotSupported,
    NoPermission,
    GpuLost,
    /// NVML failed, or gave a value that cannot be true.
    Failed,
    /// NVML is missing, or has not answered for this GPU lately.
    NoAnswer,
    /// Under MIG only GPM tells busy time, and this card has none.
    MigWithoutGpm,
    TurnedOff,
    /// A virtual machine has the whole card, and the host's driver cannot see it.
    Passthrough,
}

pub type Known<T> = Result<T, Absence>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub mode: Mode,
    pub busy: Known<Busy>,
    pub rows: Known<Vec<Row>>,
    /// NVML's process list, when it was read.
    pub holders: Option<Known<Vec<Holder>>>,
    pub gauges: Gauges,
    pub profile: Known<Profile>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<InstanceReading>,
    /// When the slow values were read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vitals: Option<Vitals>,
}

impl Reading {
    pub fn absent(mode: Mode, why: Absence) -> Self {
        Self {
            mode,
            busy: Err(why),
            rows: Err(why),
            holders: None,
            gauges: Gauges::absent(why),
            profile: Err(why),
            instances: Vec::new(),
            vitals: None,
        }
    }
}

/// How a card is divided, as far as its driver is concerned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    Whole,
    Mig,
    VgpuHost,
    VgpuGuest,
    Passthrough,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Busy {
    /// Time spent executing since the last reading.
    pub time: Duration,
    /// The time that this was measured over.
    pub window: Duration,
    /// It rests on something weaker than the driver's samples of this window.
    pub estimated: bool,
}

/// One pid's use of each engine over the window, in percent. `general` serves only as a weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub pid: u32,
    pub general: u32,
    pub memory: u32,
    pub encoder: u32,
    pub decoder: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub pid: u32,
    pub memory_bytes: Option<u64>,
    /// The id of its MIG instance.
    pub instance: Option<u32>,
    pub is_mps_client: bool,
}

/// The values that a GPU shows at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gauges {
    /// Since the driver was loaded.
    pub energy_millijoules: Known<u64>,
    pub power_milliwatts: Known<u32>,
    pub temperature_celsius: Known<u32>,
    pub memory: Known<Memory>,
    /// How much of the time its memory was being read or written.
    pub memory_percent: Known<u32>,
}

impl Gauges {
    pub fn absent(why: Absence) -> Self {
        Self {
            energy_millijoules: Err(why),
            power_milliwatts: Err(why),
            temperature_celsius: Err(why),
            memory: Err(why),
            memory_percent: Err(why),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub used_bytes: u64,
    pub free_bytes: u64,
    pub total_bytes: u64,
    /// Before driver 510 it can't be told from the used part.
    pub reserved_bytes: Option<u64>,
}

/// A MIG GPU instance. Its id is reused once it is gone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Instance {
    pub id: u32,
    pub uuid: Uuid,
    /// Such as `3g.40gb`.
    pub profile: String,
    pub slices: u32,
    pub card_slices: u32,
}

impl Instance {
    /// Time of this instance, as time of the whole card.
    pub fn weigh(&self, nanos: u64) -> u64 {
        let slices = self.slices.min(self.card_slices);
        let weighed = (u128::from(nanos) * u128::from(slices)).checked_div(self.card_slices.into());
        weighed.map_or(0, |weighed| weighed as u64)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstanceReading {
    pub instance: Arc<Instance>,
    pub memory: Known<Memory>,
    pub profile: Known<Profile>,
}

impl InstanceReading {
    /// False if its last sample was only just taken, so that the next will cover this time.
    pub fn is_due(&self) -> bool {
        !self
            .profile
            .as_ref()
            .is_ok_and(|profile| profile.window.is_zero())
    }

    /// In time of the whole card.
    pub fn busy(&self) -> Known<Busy> {
        let Profile {
            window, activity, ..
        } = self.profile.as_ref().map_err(|why| *why)?;
        let engine = activity.iter().find(|(kind, _)| *kind == Activity::Engine);
        let millionths = engine.map_or(Err(Absence::NoAnswer), |(_, value)| *value)?;
        let own = u128::from(nanos(*window)) * u128::from(millionths.min(MILLION));
        Ok(Busy {
            time: Duration::from_nanos(self.instance.weigh((own / u128::from(MILLION)) as u64)),
            window: *window,
            estimated: false,
        })
    }
}

pub const MILLION: u32 = 1_000_000;

/// What GPM measured on a card or an instance. Empty if its last sample was only just taken.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    pub window: Duration,
    /// In millionths of the most that there can be.
    pub activity: Vec<(Activity, Known<u32>)>,
    pub pcie_bytes: Vec<(Direction, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Activity {
    Engine,
    Sm,
    Occupancy,
    Tensor,
    Dram,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Direction {
    Transmit,
    Receive,
}
