//! Where `nvidia-smi` prints each of a card's values.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::tree::Node;
use crate::scenario::Key::{self, *};

const MIB: f64 = (1 << 20) as f64;

/// Each with the factor from its printed unit.
#[rustfmt::skip]
const PLAIN: &[(Key, &str, f64)] = &[
    (GpuPercent, "utilization/gpu_util|gpu", 1.0),
    (MemoryPercent, "utilization/memory_util|memory", 1.0),
    (EncoderPercent, "utilization/encoder_util|encoder", 1.0),
    (DecoderPercent, "utilization/decoder_util|decoder", 1.0),
    (MemoryUsedBytes, "fb_memory_usage/used", MIB),
    (Celsius, "temperature/gpu_temp|gpu_current_temp", 1.0),
    (MemoryCelsius, "temperature/memory_temp|memory_current_temp", 1.0),
    (GraphicsMhz, "clocks/graphics_clock|graphics", 1.0),
    (SmMhz, "clocks/sm_clock|sm", 1.0),
    (MemoryMhz, "clocks/mem_clock|memory", 1.0),
    (VideoMhz, "clocks/video_clock|video", 1.0),
    (RemappedCorrectable, "remapped_rows/remapped_row_corr|correctable_error", 1.0),
    (RemappedUncorrectable, "remapped_rows/remapped_row_unc|uncorrectable_error", 1.0),
    (RemapPending, "remapped_rows/remapped_row_pending|pending", 1.0),
    (RemapFailed, "remapped_rows/remapped_row_failure|remapping_failure_occurred", 1.0),
    (PcieReplays, "pci/replay_counter|replays_since_reset", 1.0),
    (PcieTxKbPerSecond, "pci/tx_util|tx_throughput", 1.0),
    (PcieRxKbPerSecond, "pci/rx_util|rx_throughput", 1.0),
    (MigMode, "mig_mode/current_mig|current", 1.0),
];

const LINK: [(Key, &str); 4] = [
    (
        PcieGeneration,
        "pcie_gen|pcie_generation/current_link_gen|current",
    ),
    (
        PcieMaxGeneration,
        "pcie_gen|pcie_generation/max_link_gen|max",
    ),
    (
        PcieWidth,
        "link_widths|link_width/current_link_width|current",
    ),
    (PcieMaxWidth, "link_widths|link_width/max_link_width|max"),
];

/// In µs, as the ends of the XML's names, and as the text's.
const THROTTLE_TIMES: [(Key, &str, &str); 5] = [
    (PowerCapNs, "sw_power_cap", "sw_power_capping"),
    (SyncBoostNs, "sync_boost", "sync_boost"),
    (SwThermalNs, "sw_therm_slowdown", "sw_thermal_slowdown"),
    (HwThermalNs, "hw_therm_slowdown", "hw_thermal_slowdown"),
    (PowerBrakeNs, "hw_power_brake", "hw_power_braking"),
];

/// Parts of the reasons' names, in the order of their bits.
const REASONS: [&str; 9] = [
    "idle",
    "applications",
    "sw_power_cap",
    "hw_slowdown",
    "sync_boost",
    "sw_thermal",
    "hw_thermal",
    "hw_power_brake",
    "display",
];

/// `None` for `N/A`, and for what this version of `nvidia-smi` doesn't print.
pub fn read(gpu: &Node) -> Result<BTreeMap<Key, Option<u64>>> {
    let mut values = BTreeMap::new();
    for &(key, path, scale) in PLAIN {
        values.insert(key, gpu.get(path)?.scaled(scale)?);
    }
    let link = gpu.get("pci/pci_gpu_link_info|gpu_link_info")?;
    for (key, path) in LINK {
        values.insert(key, link.get(path)?.number()?);
    }
    let counters = gpu.find("clocks_event_reasons_counters");
    for (key, xml, text) in THROTTLE_TIMES {
        let path = format!("clocks_event_reasons_counters_{xml}|{text}");
        let time = counters.map(|counters| counters.get(&path)?.scaled(1e3));
        values.insert(key, time.transpose()?.flatten());
    }
    values.insert(
        ClockReasons,
        reasons(gpu.get("clocks_event_reasons|clocks_throttle_reasons")?)?,
    );
    values.extend(
        [PowerMw, PowerLimitMw]
            .into_iter()
            .zip(power(gpu.get("gpu_power_readings|power_readings")?)?),
    );
    values.extend(
        [EccCorrected, EccUncorrected]
            .into_iter()
            .zip(ecc(gpu.get("ecc_errors/volatile")?)?),
    );
    let aggregate = ecc(gpu.get("ecc_errors/aggregate")?)?;
    values.extend(
        [EccCorrectedAggregate, EccUncorrectedAggregate]
            .into_iter()
            .zip(aggregate),
    );
    let mode = match gpu
        .get("gpu_virtualization_mode/virtualization_mode")?
        .text
        .as_str()
    {
        "None" => 0,
        "Pass-Through" => 1,
        "VGPU" => 2,
        other => bail!("the virtualization mode is {other:?}"),
    };
    values.insert(Virtualization, Some(mode));
    let license = gpu.find("vgpu_software_licensed_product/license_status");
    values.insert(
        Licensed,
        license.map(|status| status.text.starts_with("Licensed").into()),
    );
    Ok(values)
}

fn reasons(section: &Node) -> Result<Option<u64>> {
    if section.is_absent() {
        return Ok(None);
    }
    let mut mask = 0;
    for reason in section.descendants() {
        let Some(bit) = REASONS.iter().position(|part| reason.name.contains(part)) else {
            bail!("{} is no known reason", reason.name);
        };
        mask |= reason.number()?.unwrap_or(0) << bit;
    }
    Ok(Some(mask))
}

/// The draw and the limit. `nvmlDeviceGetPowerUsage` gives the average where a card has one.
fn power(section: &Node) -> Result<[Option<u64>; 2]> {
    let draw = match section.find("average_power_draw") {
        Some(average) if !average.is_absent() => average,
        _ => section.get("instant_power_draw|instantaneous_power_draw|power_draw")?,
    };
    let limits = section.find("gpu_ceiling_power_limit").unwrap_or(section);
    let limit = limits.get("current_power_limit|enforced_power_limit")?;
    Ok([draw.scaled(1e3)?, limit.scaled(1e3)?])
}

/// Corrected and uncorrected errors. Newer drivers print no totals, only their parts.
fn ecc(section: &Node) -> Result<[Option<u64>; 2]> {
    let total = |old: &str, part: &str| -> Result<Option<u64>> {
        if let Some(total) = section.find(&format!("{old}/total")) {
            return total.number();
        }
        section.get(&format!("dram{part}"))?;
        let parts = section
            .children
            .iter()
            .filter(|child| child.name.contains(part));
        let counts = parts.map(Node::number).collect::<Result<Vec<_>>>()?;
        Ok(counts.into_iter().flatten().reduce(|a, b| a + b))
    };
    Ok([
        total("single_bit", "_correctable")?,
        total("double_bit", "_uncorrectable")?,
    ])
}
