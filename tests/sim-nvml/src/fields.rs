//! `nvmlDeviceGetFieldValues`, where each field has its own status and type.

use crate::board::Gpu;
use crate::calls::export;
use crate::ffi::{Array, Error, Outcome};
use crate::gauges::{link_count, link_value, value};
use crate::session::{Handle, unix_us};
use crate::values::Key;

/// Of `nvmlValueType_t`.
const UNSIGNED_INT: u32 = 1;
const UNSIGNED_LONG_LONG: u32 = 3;
/// Fills what is undefined, so that a caller who ignores the status or the type is found out.
const NOISE: u64 = 0xdead_beef_dead_beef;

#[derive(Clone, Copy)]
#[repr(C)]
struct Field {
    id: u32,
    scope: u32,
    unix_us: i64,
    latency_us: i64,
    kind: u32,
    status: u32,
    value: u64,
}

/// The versions are those of NVIDIA's Python bindings, release by release.
fn meaning(id: u32, driver: [u32; 2]) -> Option<(Key, u32)> {
    let narrow = |key| Some((key, UNSIGNED_INT));
    let wide = |key| Some((key, UNSIGNED_LONG_LONG));
    let (slowdowns, smoothing) = match driver[0] {
        _ if driver >= [580, 82] => (269..272, 251..269),
        575.. => (251..254, 256..274),
        570.. => (0..0, 251..269),
        _ => (0..0, 0..0),
    };
    match id {
        3 => wide(Key::EccCorrected),
        4 => wide(Key::EccUncorrected),
        5 => wide(Key::EccCorrectedAggregate),
        6 => wide(Key::EccUncorrectedAggregate),
        74 => wide(Key::PowerCapNs),
        75 => wide(Key::SwThermalNs),
        76 => wide(Key::SyncBoostNs),
        82 => narrow(Key::MemoryCelsius),
        83 => wide(Key::EnergyMj),
        91 => narrow(Key::Nvlinks),
        94 => narrow(Key::PcieReplays),
        138 => wide(Key::NvlinkTxKib),
        139 => wide(Key::NvlinkRxKib),
        142 => narrow(Key::RemappedCorrectable),
        143 => narrow(Key::RemappedUncorrectable),
        144 => narrow(Key::RemapPending),
        145 => narrow(Key::RemapFailed),
        161.. if driver[0] < 520 => None,
        161 => wide(Key::NvlinkReplayErrors),
        162 => wide(Key::NvlinkRecoveryErrors),
        163 => wide(Key::NvlinkCrcErrors),
        165 => narrow(Key::NvlinkState),
        _ if slowdowns.contains(&id) => {
            let keys = [Key::SwThermalNs, Key::HwThermalNs, Key::PowerBrakeNs];
            wide(keys[(id - slowdowns.start) as usize])
        }
        _ if smoothing.contains(&id) => narrow(Key::PowerSmoothing),
        _ => None,
    }
}

fn read(gpu: &Gpu, key: Key, scope: u32) -> Outcome<u64> {
    match key {
        Key::NvlinkTxKib | Key::NvlinkRxKib if scope == u32::MAX => {
            let count = link_count(gpu)?.max(1) as u32;
            (0..count).try_fold(0, |sum, link| {
                Ok(link_value(gpu, key, link)?.wrapping_add(sum))
            })
        }
        _ if key.is_per_link() => link_value(gpu, key, scope),
        _ => value(gpu, key),
    }
}

fn answer(gpu: &Gpu, driver: [u32; 2], asked: Field) -> Field {
    let found = meaning(asked.id, driver).ok_or(Error::NotSupported);
    let found = found.and_then(|(key, kind)| Ok((kind, read(gpu, key, asked.scope)?)));
    let (status, kind, value) = match found {
        Ok((UNSIGNED_INT, value)) => (0, UNSIGNED_INT, NOISE << 32 | u64::from(value as u32)),
        Ok((kind, value)) => (0, kind, value),
        Err(error) => (error as u32, UNSIGNED_LONG_LONG, NOISE),
    };
    Field {
        unix_us: unix_us() as i64,
        latency_us: 1,
        kind,
        status,
        value,
        ..asked
    }
}

export! {
    fn nvmlDeviceGetFieldValues(call, device: Handle, count: i32, fields: Array) {
        let gpu = call.gpu(device)?;
        let count = u32::try_from(count).or(Err(Error::InvalidArgument))?;
        fields.update(count, |asked| answer(gpu, call.board.driver, asked))
    }
}
