//! The series of a GPU's slow values.

use super::{
    Value,
    device::{Device, Label, OF_TYPE, SENSOR},
};
use crate::{
    export::{
        catalogue::{self as names, DIRECTION, ERROR_TYPE, Metric, REASON, TASK},
        words::Word,
    },
    ledger::DeviceTotals,
    observation::{Count, Level},
};

const LINK: &str = "gpuledger.nvlink";

pub fn add(device: &mut Device, totals: &DeviceTotals) {
    for &(level, value) in &totals.levels {
        let (metric, label, unit) = of_level(level);
        // The reason for these metrics is that of their general series.
        if value.is_err() && metric.name.starts_with("hw.") {
            continue;
        }
        if let (Some(series), Level::IsNvLinkUp(link)) = (
            device.show(metric, label.as_slice(), value.map(unit)),
            level,
        ) {
            series.with(LINK, Some(link));
        }
    }
    for &(count, total, state) in &totals.counts {
        let (metric, labels, number): (_, &[_], _) = match count {
            Count::ThrottleNanos(why) => {
                (names::DEVICE_THROTTLE_TIME, &[(REASON, why.word())], None)
            }
            Count::EccErrors(kind) => (
                names::HW_ERRORS,
                &[OF_TYPE, (ERROR_TYPE, kind.word())],
                None,
            ),
            Count::LinkDegradations => (names::PCIE_DEGRADATIONS, &[], None),
            Count::PcieReplays => (names::PCIE_REPLAYS, &[], None),
            Count::PcieBytes(way) => (names::HW_IO, &[(DIRECTION, way.word())], None),
            Count::NvLinkBytes(link, way) => (
                names::NVLINK_IO,
                &[(DIRECTION, way.word())],
                Some((LINK, link.into())),
            ),
            Count::NvLinkErrors(link, kind) => (
                names::NVLINK_ERRORS,
                &[(ERROR_TYPE, kind.word())],
                Some((LINK, link.into())),
            ),
            Count::Xids(code) => (names::XIDS, &[], Some(("gpuledger.xid", code))),
        };
        // GPM says whether this one has stopped.
        if !matches!(count, Count::PcieBytes(_)) {
            device.note(metric, &state);
        }
        let value = match (count, total) {
            // Eight healthy cards would have hundreds of these, all zero.
            (_, None) | (Count::NvLinkErrors(..), Some(0)) => continue,
            (Count::ThrottleNanos(_), Some(nanos)) => Value::seconds(nanos),
            (_, Some(total)) => Value::Integer(total),
        };
        let series = device.add(metric, labels, value);
        if let Some((key, number)) = number {
            series.with(key, Some(number));
        }
    }
}

type Unit = fn(u64) -> Value;

fn of_level(level: Level) -> (&'static Metric, Option<Label<'static>>, Unit) {
    let plain: Unit = Value::Integer;
    let percent: Unit = |percent| Value::divided(percent, 100.0);
    match level {
        Level::ClockMegahertz(clock) => (
            names::CLOCK,
            Some(("gpuledger.clock", clock.word())),
            |megahertz| Value::Integer(megahertz.saturating_mul(1_000_000)),
        ),
        Level::IsThrottled(why) => (names::THROTTLED, Some((REASON, why.word())), plain),
        Level::MemoryCelsius => (names::HW_TEMPERATURE, Some((SENSOR, "memory")), |degrees| {
            Value::Real(degrees as f64)
        }),
        Level::PowerLimitMilliwatts => {
            (names::POWER_LIMIT, None, |power| Value::divided(power, 1e3))
        }
        Level::EncoderPercent => (names::HW_UTILIZATION, Some((TASK, "encoder")), percent),
        Level::DecoderPercent => (names::HW_UTILIZATION, Some((TASK, "decoder")), percent),
        Level::LifetimeEccErrors(kind) => (
            names::LIFETIME_ECC_ERRORS,
            Some((ERROR_TYPE, kind.word())),
            plain,
        ),
        Level::RemappedRows(kind) => (names::REMAPPED_ROWS, Some((ERROR_TYPE, kind.word())), plain),
        Level::IsRemapPending => (names::REMAP_PENDING, None, plain),
        Level::HasRemapFailed => (names::REMAP_FAILED, None, plain),
        Level::PcieGeneration => (names::PCIE_GENERATION, None, plain),
        Level::PcieMaxGeneration => (names::PCIE_MAX_GENERATION, None, plain),
        Level::PcieWidth => (names::PCIE_WIDTH, None, plain),
        Level::PcieMaxWidth => (names::PCIE_MAX_WIDTH, None, plain),
        Level::PcieBytesPerSecond(way) => {
            (names::PCIE_THROUGHPUT, Some((DIRECTION, way.word())), plain)
        }
        Level::IsNvLinkUp(_) => (names::NVLINK_UP, None, plain),
        Level::IsLicensed => (names::LICENSED, None, plain),
    }
}
