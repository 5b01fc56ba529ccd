//! The slow reads: clocks, throttling, memory faults and links.

use nvml_wrapper::{
    Device,
    enum_wrappers::device::{Clock as ClockType, PcieUtilCounter},
};
use nvml_wrapper_sys::bindings::{field_id::*, *};

use super::raw::{get, known, number, or_else, status, symbol};
use crate::{
    driver::Version,
    observation::{
        Absence, Clock, Count, Direction, Ecc, Known, Level, LinkError, Profile, Throttle, Vitals,
        nanos,
    },
};

/// Twice the most that a card has so far.
const MAX_LINKS: u64 = 36;

/// Many values in one call, each by its id and scope. nvml-wrapper can't set the scope.
fn fields<const N: usize>(device: &Device, scopes: u32, ids: [u32; N]) -> Vec<[Known<u64>; N]> {
    let ask = |scope, id| {
        // SAFETY: it is plain numbers.
        let empty = unsafe { std::mem::zeroed() };
        // A driver may leave alone an entry that it doesn't know.
        let unanswered = nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED;
        nvmlFieldValue_t {
            fieldId: id,
            scopeId: scope,
            nvmlReturn: unanswered,
            ..empty
        }
    };
    let mut values: Vec<_> = (0..scopes)
        .map(|scope| ids.map(|id| ask(scope, id)))
        .collect();
    let all = values.as_flattened_mut();
    let outcome = symbol(&device.nvml().lib().nvmlDeviceGetFieldValues).and_then(|call| {
        // SAFETY: the handle is live, and the count is the array's.
        status(unsafe { call(device.handle(), all.len() as i32, all.as_mut_ptr()) })
    });
    let read = |field: nvmlFieldValue_t| {
        outcome?;
        // That is how a driver answers an id that is newer than itself.
        if field.nvmlReturn == nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT {
            return Err(Absence::NotSupported);
        }
        status(field.nvmlReturn)?;
        number(field.value, field.valueType).ok_or(Absence::Failed)
    };
    values.into_iter().map(|scope| scope.map(read)).collect()
}

fn card_fields<const N: usize>(device: &Device, ids: [u32; N]) -> [Known<u64>; N] {
    fields(device, 1, ids)[0]
}

/// Where there is no sensor, as in a vGPU guest, some drivers answer 0.
pub fn above_zero<T: Default + PartialEq>(value: Known<T>) -> Known<T> {
    value.and_then(|value| {
        if value == T::default() {
            Err(Absence::NotSupported)
        } else {
            Ok(value)
        }
    })
}

/// `profile` is what GPM has just measured.
pub fn read(device: &Device, version: Option<Version>, profile: &Known<Profile>) -> Vitals {
    let mut vitals = Vitals::default();
    speeds(&mut vitals, device);
    throttling(&mut vitals, device, version);
    memory(&mut vitals, device);
    pcie(&mut vitals, device, profile);
    nvlink(&mut vitals, device);
    vitals
}

impl Vitals {
    pub fn level(&mut self, level: Level, value: Known<impl Into<u64>>) {
        self.levels.push((level, value.map(Into::into)));
    }
}

fn speeds(vitals: &mut Vitals, device: &Device) {
    for (clock, kind) in [
        (Clock::Graphics, ClockType::Graphics),
        (Clock::Sm, ClockType::SM),
        (Clock::Memory, ClockType::Memory),
        (Clock::Video, ClockType::Video),
    ] {
        vitals.level(
            Level::ClockMegahertz(clock),
            above_zero(known(device.clock_info(kind))),
        );
    }
    vitals.level(
        Level::PowerLimitMilliwatts,
        above_zero(known(device.enforced_power_limit())),
    );
    for (level, used) in [
        (Level::EncoderPercent, device.encoder_utilization()),
        (Level::DecoderPercent, device.decoder_utilization()),
    ] {
        let checked = |percent| {
            if percent <= 100 {
                Ok(percent)
            } else {
                Err(Absence::Failed)
            }
        };
        vitals.level(
            level,
            known(used).and_then(|used| checked(used.utilization)),
        );
    }
}

fn throttling(vitals: &mut Vitals, device: &Device, version: Option<Version>) {
    let lib = device.nvml().lib();
    let reasons = |loaded| {
        let call: unsafe extern "C" fn(nvmlDevice_t, *mut u64) -> nvmlReturn_t = symbol(loaded)?;
        // SAFETY: the handle is live, and the pointer is to a number.
        unsafe { get(|bits| call(device.handle(), bits)) }
    };
    let bits = or_else(reasons(&lib.nvmlDeviceGetCurrentClocksEventReasons), || {
        reasons(&lib.nvmlDeviceGetCurrentClocksThrottleReasons)
    });
    for (why, bit) in [
        (Throttle::ApplicationClocks, 0x2),
        (Throttle::PowerCap, 0x4),
        (Throttle::HardwareSlowdown, 0x8),
        (Throttle::SyncBoost, 0x10),
        (Throttle::SoftwareThermal, 0x20),
        (Throttle::HardwareThermal, 0x40),
        (Throttle::PowerBrake, 0x80),
        (Throttle::DisplayClocks, 0x100),
    ] {
        vitals.level(Level::IsThrottled(why), bits.map(|bits| bits & bit != 0));
    }

    let ids = [
        NVML_FI_DEV_PERF_POLICY_POWER,
        NVML_FI_DEV_PERF_POLICY_SYNC_BOOST,
        NVML_FI_DEV_PERF_POLICY_THERMAL,
    ];
    let [power, sync_boost, thermal_policy] = card_fields(device, ids);
    // These three came with 575 and then moved. On other drivers their ids mean other things.
    let from = |first| card_fields(device, [first, first + 1, first + 2]);
    let [software, hardware, brake] = match version {
        Some(version) if version >= Version([580, 82, 0]) => from(269),
        Some(version) if version >= Version([575, 0, 0]) => from(251),
        _ => [Err(Absence::NotSupported); 3],
    };
    let times = [
        (Throttle::PowerCap, power),
        (Throttle::SyncBoost, sync_boost),
        (
            Throttle::SoftwareThermal,
            or_else(software, || thermal_policy),
        ),
        (Throttle::HardwareThermal, hardware),
        (Throttle::PowerBrake, brake),
    ];
    vitals
        .counts
        .extend(times.map(|(why, time)| (Count::ThrottleNanos(why), time)));
}

fn memory(vitals: &mut Vitals, device: &Device) {
    let ids = [
        NVML_FI_DEV_MEMORY_TEMP,
        NVML_FI_DEV_ECC_SBE_VOL_TOTAL,
        NVML_FI_DEV_ECC_DBE_VOL_TOTAL,
        NVML_FI_DEV_ECC_SBE_AGG_TOTAL,
        NVML_FI_DEV_ECC_DBE_AGG_TOTAL,
    ];
    let [
        celsius,
        corrected,
        uncorrected,
        ever_corrected,
        ever_uncorrected,
    ] = card_fields(device, ids);
    vitals.level(Level::MemoryCelsius, above_zero(celsius));
    vitals
        .counts
        .push((Count::EccErrors(Ecc::Corrected), corrected));
    vitals
        .counts
        .push((Count::EccErrors(Ecc::Uncorrected), uncorrected));
    vitals.level(Level::LifetimeEccErrors(Ecc::Corrected), ever_corrected);
    vitals.level(Level::LifetimeEccErrors(Ecc::Uncorrected), ever_uncorrected);

    let rows = symbol(&device.nvml().lib().nvmlDeviceGetRemappedRows).and_then(|call| {
        let mut rows = [0; 4];
        let [corrected, uncorrected, pending, failed] = &mut rows;
        // SAFETY: the handle is live, and each pointer is to a number.
        status(unsafe { call(device.handle(), corrected, uncorrected, pending, failed) })
            .map(|()| rows)
    });
    vitals.level(
        Level::RemappedRows(Ecc::Corrected),
        rows.map(|rows| rows[0]),
    );
    vitals.level(
        Level::RemappedRows(Ecc::Uncorrected),
        rows.map(|rows| rows[1]),
    );
    vitals.level(Level::IsRemapPending, rows.map(|rows| rows[2] != 0));
    vitals.level(Level::HasRemapFailed, rows.map(|rows| rows[3] != 0));
}

fn pcie(vitals: &mut Vitals, device: &Device, profile: &Known<Profile>) {
    for (level, value) in [
        (Level::PcieGeneration, device.current_pcie_link_gen()),
        (Level::PcieMaxGeneration, device.max_pcie_link_gen()),
        (Level::PcieWidth, device.current_pcie_link_width()),
        (Level::PcieMaxWidth, device.max_pcie_link_width()),
    ] {
        vitals.level(level, above_zero(known(value)));
    }
    vitals.counts.push((
        Count::PcieReplays,
        known(device.pcie_replay_counter()).map(u64::from),
    ));
    // GPM will tell next time, without blocking.
    if profile.as_ref().map_or_else(
        |why| *why == Absence::NoAnswer,
        |profile| profile.window.is_zero(),
    ) {
        return;
    }
    for (direction, counter) in [
        (Direction::Transmit, PcieUtilCounter::Send),
        (Direction::Receive, PcieUtilCounter::Receive),
    ] {
        let by_gpm = profile.as_ref().ok().and_then(|profile| {
            let (_, bytes) = profile
                .pcie_bytes
                .iter()
                .find(|(way, _)| *way == direction)?;
            let rate =
                (u128::from(*bytes) * 1_000_000_000).checked_div(nanos(profile.window).into())?;
            rate.try_into().ok()
        });
        // This call blocks for the 20 ms that it measures.
        let by_sampling =
            || known(device.pcie_throughput(counter)).map(|kibibytes| u64::from(kibibytes) * 1024);
        vitals.level(
            Level::PcieBytesPerSecond(direction),
            by_gpm.map_or_else(by_sampling, Ok),
        );
    }
}

fn nvlink(vitals: &mut Vitals, device: &Device) {
    let [links] = card_fields(device, [NVML_FI_DEV_NVLINK_LINK_COUNT]);
    let links = match above_zero(links) {
        Ok(links) => links.min(MAX_LINKS) as u32,
        Err(why) => return vitals.levels.push((Level::IsNvLinkUp(0), Err(why))),
    };
    let ids = [
        NVML_FI_DEV_NVLINK_GET_STATE,
        NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
        NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
        NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
        NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
        NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
    ];
    // NVLink 5 counts in bytes, under other ids.
    let newer = std::cell::LazyCell::new(|| {
        fields(
            device,
            links,
            [
                NVML_FI_DEV_NVLINK_COUNT_XMIT_BYTES,
                NVML_FI_DEV_NVLINK_COUNT_RCV_BYTES,
            ],
        )
    });
    for (link, values) in (0u8..).zip(fields(device, links, ids)) {
        let [state, sent, received, replays, recoveries, crc_errors] = values;
        // A link that sleeps to save power, state 2, is no fault.
        let is_up = or_else(state.map(|state| state != 0), || {
            known(device.link_wrapper_for(link.into()).is_active())
        });
        vitals.level(Level::IsNvLinkUp(link), is_up);
        for (column, (direction, kibibytes)) in
            [(Direction::Transmit, sent), (Direction::Receive, received)]
                .into_iter()
                .enumerate()
        {
            let bytes = kibibytes.map(|kibibytes| kibibytes.wrapping_mul(1024));
            vitals.counts.push((
                Count::NvLinkBytes(link, direction),
                or_else(bytes, || newer[usize::from(link)][column]),
            ));
        }
        let errors = [
            (LinkError::Replay, replays),
            (LinkError::Recovery, recoveries),
            (LinkError::Crc, crc_errors),
        ];
        vitals
            .counts
            .extend(errors.map(|(kind, count)| (Count::NvLinkErrors(link, kind), count)));
    }
}
