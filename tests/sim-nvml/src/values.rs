//! A card's numbers, under the names that scenarios use for them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::Deserialize;

/// `NVML_NVLINK_MAX_LINKS`
pub const MAX_LINKS: usize = 18;
const KEYS: usize = Key::NvlinkCrcErrors as usize + 1;
const ABSENT: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Key {
    /// Without it there are no samples of any engine, and no per-process rows.
    GpuPercent,
    MemoryPercent,
    EncoderPercent,
    DecoderPercent,
    /// Without it the card has no memory figures at all.
    MemoryUsedBytes,
    PowerMw,
    PowerLimitMw,
    EnergyMj,
    Celsius,
    MemoryCelsius,
    FanPercent,
    GraphicsMhz,
    SmMhz,
    MemoryMhz,
    VideoMhz,
    /// A mask of `nvmlClocksEventReason` bits.
    ClockReasons,
    PowerCapNs,
    SyncBoostNs,
    /// Also the thermal policy's time, as `nvml.h` translates it.
    SwThermalNs,
    HwThermalNs,
    PowerBrakeNs,
    /// Any power smoothing field. Their ids and those of the last three times have swapped.
    PowerSmoothing,
    EccCorrected,
    EccUncorrected,
    EccCorrectedAggregate,
    EccUncorrectedAggregate,
    RemappedCorrectable,
    RemappedUncorrectable,
    RemapPending,
    RemapFailed,
    PcieGeneration,
    PcieMaxGeneration,
    PcieWidth,
    PcieMaxWidth,
    /// It has 32 bits, and so wraps.
    PcieReplays,
    PcieTxKbPerSecond,
    PcieRxKbPerSecond,
    MigMode,
    /// An `nvmlGpuVirtualizationMode_t`.
    Virtualization,
    /// Of a vGPU guest: 0 or 1.
    Licensed,
    Nvlinks,
    /// 0 is inactive, 1 active and 2 asleep. This and the rest exist once for each link.
    NvlinkState,
    NvlinkTxKib,
    NvlinkRxKib,
    NvlinkReplayErrors,
    NvlinkRecoveryErrors,
    NvlinkCrcErrors,
}

impl Key {
    pub fn is_per_link(self) -> bool {
        self >= Self::NvlinkState
    }
}

/// By link and key. What is not per link is kept with link 0.
#[repr(C)]
pub struct Values([[AtomicU64; KEYS]; MAX_LINKS]);

impl Values {
    pub fn get(&self, key: Key) -> Option<u64> {
        self.of_link(key, 0)
    }

    pub fn of_link(&self, key: Key, link: usize) -> Option<u64> {
        Some(self.0[link][key as usize].load(Relaxed)).filter(|&value| value != ABSENT)
    }

    pub fn set(&self, key: Key, link: usize, value: Option<u64>) {
        self.0[link][key as usize].store(value.unwrap_or(ABSENT), Relaxed);
    }

    /// What is absent stays so.
    pub fn add(&self, key: Key, link: usize, gain: u64) {
        let sum = self.of_link(key, link).map(|old| old.wrapping_add(gain));
        self.set(key, link, sum);
    }

    /// Makes them all absent.
    pub fn clear(&self) {
        for value in self.0.as_flattened() {
            value.store(ABSENT, Relaxed);
        }
    }
}
