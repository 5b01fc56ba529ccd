//! The calls that each read one of a card's values.

use std::time::Duration;

use crate::board::Gpu;
use crate::calls::export;
use crate::ffi::{Error, Out, Outcome};
use crate::session::{Call, Handle, unix_us};
use crate::values::{Key, MAX_LINKS};

pub fn value(gpu: &Gpu, key: Key) -> Outcome<u64> {
    gpu.values.get(key).ok_or(Error::NotSupported)
}

pub fn link_count(gpu: &Gpu) -> Outcome<usize> {
    Ok(MAX_LINKS.min(value(gpu, Key::Nvlinks)? as usize))
}

pub fn link_value(gpu: &Gpu, key: Key, link: u32) -> Outcome<u64> {
    let link = link as usize;
    if link >= MAX_LINKS {
        return Err(Error::InvalidArgument);
    }
    let exists = link < link_count(gpu)?;
    let value = gpu.values.of_link(key, link).filter(|_| exists);
    value.ok_or(Error::NotSupported)
}

fn narrow(call: &Call, device: Handle, key: Key, out: &Out<u32>) -> Outcome {
    out.set(value(call.gpu(device)?, key)? as u32)
}

fn wide(call: &Call, device: Handle, key: Key, out: &Out<u64>) -> Outcome {
    out.set(value(call.gpu(device)?, key)?)
}

/// The key at the position that a C enumeration gives.
fn pick(keys: &[Key], position: u32) -> Outcome<Key> {
    keys.get(position as usize)
        .copied()
        .ok_or(Error::InvalidArgument)
}

export! {
    fn nvmlDeviceGetUtilizationRates(call, device: Handle, rates: Out<[u32; 2]>) {
        let gpu = call.gpu(device)?;
        rates.set([value(gpu, Key::GpuPercent)? as u32, value(gpu, Key::MemoryPercent)? as u32])
    }

    fn nvmlDeviceGetEncoderUtilization(call, device: Handle, percent: Out<u32>, us: Out<u32>) {
        narrow(&call, device, Key::EncoderPercent, &percent)?;
        us.set(call.gpu(device)?.sample_period_us)
    }

    fn nvmlDeviceGetDecoderUtilization(call, device: Handle, percent: Out<u32>, us: Out<u32>) {
        narrow(&call, device, Key::DecoderPercent, &percent)?;
        us.set(call.gpu(device)?.sample_period_us)
    }

    fn nvmlDeviceGetPowerUsage(call, device: Handle, milliwatts: Out<u32>) {
        narrow(&call, device, Key::PowerMw, &milliwatts)
    }

    fn nvmlDeviceGetEnforcedPowerLimit(call, device: Handle, milliwatts: Out<u32>) {
        narrow(&call, device, Key::PowerLimitMw, &milliwatts)
    }

    fn nvmlDeviceGetPowerManagementLimit(call, device: Handle, milliwatts: Out<u32>) {
        narrow(&call, device, Key::PowerLimitMw, &milliwatts)
    }

    fn nvmlDeviceGetTotalEnergyConsumption(call, device: Handle, millijoules: Out<u64>) {
        wide(&call, device, Key::EnergyMj, &millijoules)
    }

    fn nvmlDeviceGetTemperature(call, device: Handle, sensor: u32, celsius: Out<u32>) {
        narrow(&call, device, pick(&[Key::Celsius], sensor)?, &celsius)
    }

    fn nvmlDeviceGetFanSpeed(call, device: Handle, percent: Out<u32>) {
        narrow(&call, device, Key::FanPercent, &percent)
    }

    fn nvmlDeviceGetClockInfo(call, device: Handle, clock: u32, mhz: Out<u32>) {
        let clocks = [Key::GraphicsMhz, Key::SmMhz, Key::MemoryMhz, Key::VideoMhz];
        narrow(&call, device, pick(&clocks, clock)?, &mhz)
    }

    fn nvmlDeviceGetCurrentClocksEventReasons(call, device: Handle, mask: Out<u64>) {
        wide(&call, device, Key::ClockReasons, &mask)
    }

    fn nvmlDeviceGetCurrentClocksThrottleReasons(call, device: Handle, mask: Out<u64>) {
        wide(&call, device, Key::ClockReasons, &mask)
    }

    fn nvmlDeviceGetViolationStatus(call, device: Handle, policy: u32, times: Out<[u64; 2]>) {
        let gpu = call.gpu(device)?;
        let key = match policy {
            3..=5 | 10 | 11 => return Err(Error::NotSupported),
            _ => pick(&[Key::PowerCapNs, Key::SwThermalNs, Key::SyncBoostNs], policy)?,
        };
        times.set([unix_us(), value(gpu, key)?])
    }

    fn nvmlDeviceGetTotalEccErrors(call, device: Handle, kind: u32, counter: u32, count: Out<u64>) {
        let keys = match counter {
            0 => [Key::EccCorrected, Key::EccUncorrected],
            1 => [Key::EccCorrectedAggregate, Key::EccUncorrectedAggregate],
            _ => return Err(Error::InvalidArgument),
        };
        wide(&call, device, pick(&keys, kind)?, &count)
    }

    fn nvmlDeviceGetRemappedRows(
        call, device: Handle, correctable: Out<u32>, uncorrectable: Out<u32>, pending: Out<u32>,
        failed: Out<u32>
    ) {
        narrow(&call, device, Key::RemappedCorrectable, &correctable)?;
        narrow(&call, device, Key::RemappedUncorrectable, &uncorrectable)?;
        narrow(&call, device, Key::RemapPending, &pending)?;
        narrow(&call, device, Key::RemapFailed, &failed)
    }

    fn nvmlDeviceGetCurrPcieLinkGeneration(call, device: Handle, generation: Out<u32>) {
        narrow(&call, device, Key::PcieGeneration, &generation)
    }

    fn nvmlDeviceGetMaxPcieLinkGeneration(call, device: Handle, generation: Out<u32>) {
        narrow(&call, device, Key::PcieMaxGeneration, &generation)
    }

    fn nvmlDeviceGetCurrPcieLinkWidth(call, device: Handle, lanes: Out<u32>) {
        narrow(&call, device, Key::PcieWidth, &lanes)
    }

    fn nvmlDeviceGetMaxPcieLinkWidth(call, device: Handle, lanes: Out<u32>) {
        narrow(&call, device, Key::PcieMaxWidth, &lanes)
    }

    fn nvmlDeviceGetPcieReplayCounter(call, device: Handle, count: Out<u32>) {
        narrow(&call, device, Key::PcieReplays, &count)
    }

    fn nvmlDeviceGetPcieThroughput(call, device: Handle, direction: u32, rate: Out<u32>) {
        let key = pick(&[Key::PcieTxKbPerSecond, Key::PcieRxKbPerSecond], direction)?;
        narrow(&call, device, key, &rate)?;
        // The real call watches a byte counter for this long.
        std::thread::sleep(Duration::from_millis(20));
        Ok(())
    }

    fn nvmlDeviceGetNvLinkState(call, device: Handle, link: u32, is_active: Out<u32>) {
        is_active.set((link_value(call.gpu(device)?, Key::NvlinkState, link)? != 0).into())
    }

    fn nvmlDeviceGetVirtualizationMode(call, device: Handle, mode: Out<u32>) {
        narrow(&call, device, Key::Virtualization, &mode)
    }
}
