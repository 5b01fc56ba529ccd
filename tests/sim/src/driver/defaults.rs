//! The values with which each kind of card starts.

use std::collections::BTreeMap;

use gpuledger_sim_nvml::values::Key::{self, *};

use crate::scenario::{Gpus, Kind};

/// An H100's. The clocks all differ, so that none passes for another, and some counters have run
/// since the driver was loaded, long before.
const DATACENTER: &[(Key, u64)] = &[
    (EnergyMj, 987_654_321_000),
    (MemoryCelsius, 45),
    (GraphicsMhz, 1980),
    (SmMhz, 1965),
    (MemoryMhz, 2619),
    (VideoMhz, 1545),
    (PowerCapNs, 7_000_000_000_000),
    (PcieGeneration, 5),
    (PcieMaxGeneration, 5),
    (PcieWidth, 16),
    (PcieMaxWidth, 16),
    (PcieReplays, 9),
    (Nvlinks, 18),
    (NvlinkState, 1),
    (NvlinkTxKib, 5_000_000_000),
    (NvlinkRxKib, 6_000_000_000),
];

const UTILIZATION: &[Key] = &[GpuPercent, MemoryPercent, EncoderPercent, DecoderPercent];
const POWER: &[Key] = &[PowerMw, PowerLimitMw, EnergyMj];
const THROTTLING: &[Key] = &[
    ClockReasons,
    PowerCapNs,
    SyncBoostNs,
    SwThermalNs,
    HwThermalNs,
    PowerBrakeNs,
];
const ECC: &[Key] = &[
    EccCorrected,
    EccUncorrected,
    EccCorrectedAggregate,
    EccUncorrectedAggregate,
];
const REMAPPING: &[Key] = &[
    RemappedCorrectable,
    RemappedUncorrectable,
    RemapPending,
    RemapFailed,
];
const PCIE: &[Key] = &[
    PcieGeneration,
    PcieMaxGeneration,
    PcieWidth,
    PcieMaxWidth,
    PcieReplays,
    PcieTxKbPerSecond,
    PcieRxKbPerSecond,
];
const LINK_ERRORS: &[Key] = &[NvlinkReplayErrors, NvlinkRecoveryErrors, NvlinkCrcErrors];
const DATACENTER_ONLY: &[Key] = &[MemoryCelsius, MigMode, Nvlinks];

/// What a card has at first. All else is absent.
pub fn values(spec: &Gpus) -> BTreeMap<Key, u64> {
    let other = &[MemoryUsedBytes, Celsius, MigMode, Virtualization];
    let zero = [
        UTILIZATION,
        POWER,
        THROTTLING,
        ECC,
        REMAPPING,
        PCIE,
        LINK_ERRORS,
        other,
    ]
    .concat();
    let mut values: BTreeMap<_, _> = zero.into_iter().map(|key| (key, 0)).collect();
    values.extend(DATACENTER.iter().copied());
    values.insert(PowerLimitMw, (spec.busy_watts * 1000.0) as u64);
    let (lacks, has): (&[&[Key]], &[(Key, u64)]) = match spec.kind {
        Kind::Datacenter if !spec.instances.is_empty() => {
            (&[UTILIZATION, REMAPPING, &[Nvlinks]], &[(MigMode, 1)])
        }
        Kind::Datacenter | Kind::Passthrough => (&[], &[]),
        Kind::Geforce => (&[ECC, REMAPPING, DATACENTER_ONLY], &[(FanPercent, 30)]),
        Kind::Unified => (&[ECC, REMAPPING, DATACENTER_ONLY, &[MemoryUsedBytes]], &[]),
        Kind::VgpuHost => (&[], &[(Virtualization, 3)]),
        Kind::VgpuGuest => (
            &[POWER, THROTTLING, PCIE, ECC, REMAPPING, DATACENTER_ONLY],
            &[
                (Virtualization, 2),
                (Licensed, 1),
                (GraphicsMhz, 0),
                (SmMhz, 0),
                (MemoryMhz, 0),
                (VideoMhz, 0),
            ],
        ),
    };
    values.retain(|key, _| !lacks.iter().any(|keys| keys.contains(key)));
    values.extend(has.iter().copied());
    values
}
