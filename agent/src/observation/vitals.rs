//! A card's values that change slowly or cost much to read.

use serde::{Deserialize, Serialize};

use super::{Direction, Known};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Vitals {
    pub levels: Vec<(Level, Known<u64>)>,
    /// As the driver has them: they start where they please, and may start again.
    pub counts: Vec<(Count, Known<u64>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    ClockMegahertz(Clock),
    IsThrottled(Throttle),
    MemoryCelsius,
    PowerLimitMilliwatts,
    EncoderPercent,
    DecoderPercent,
    LifetimeEccErrors(Ecc),
    RemappedRows(Ecc),
    IsRemapPending,
    HasRemapFailed,
    PcieGeneration,
    PcieMaxGeneration,
    PcieWidth,
    PcieMaxWidth,
    PcieBytesPerSecond(Direction),
    IsNvLinkUp(u8),
    IsLicensed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Count {
    ThrottleNanos(Throttle),
    EccErrors(Ecc),
    PcieReplays,
    /// The ledger counts these itself.
    LinkDegradations,
    PcieBytes(Direction),
    NvLinkBytes(u8, Direction),
    NvLinkErrors(u8, LinkError),
    /// Unlike the others, the number since the last reading.
    Xids(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Clock {
    Graphics,
    Sm,
    Memory,
    Video,
}

/// Why clocks are held down. Having no work is not among the reasons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Throttle {
    ApplicationClocks,
    PowerCap,
    HardwareSlowdown,
    SyncBoost,
    SoftwareThermal,
    HardwareThermal,
    PowerBrake,
    DisplayClocks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ecc {
    Corrected,
    Uncorrected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LinkError {
    Replay,
    Recovery,
    Crc,
}
