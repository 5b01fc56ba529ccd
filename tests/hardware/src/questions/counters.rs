//! How the card's counters move.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nvml_wrapper::Device;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper_sys::bindings::field_id::NVML_FI_DEV_PCIE_COUNT_RX_BYTES;

use super::Answer;
use crate::exported::median;
use crate::nvml;
use crate::process::PATIENCE;
use crate::work::Order;
use crate::worker::Worker;

const WATCH: Duration = Duration::from_millis(1200);
const POLL: Duration = Duration::from_millis(1);
/// More than 32 bits can count.
const UPLOAD_MIB: usize = 5 << 10;

pub fn energy_step(device: &Device) -> Answer {
    let start = Instant::now();
    let mut readings = Vec::new();
    while start.elapsed() < WATCH {
        readings.push((device.total_energy_consumption()?, start.elapsed()));
        sleep(POLL);
    }
    let reads = readings.len();
    readings.dedup_by_key(|(millijoules, _)| *millijoules);
    // The first reading is not at a change.
    let steps = || readings.windows(2).skip(1);
    let size = median(steps().map(|pair| pair[1].0 as f64 - pair[0].0 as f64));
    let time = median(steps().map(|pair| (pair[1].1 - pair[0].1).as_secs_f64() * 1e3));
    let (size, time) = size
        .zip(time)
        .with_context(|| format!("it moved less than twice in {WATCH:?}"))?;
    Ok(format!(
        "{size:.0} mJ every {time:.1} ms; it moved in {} of {reads} reads",
        readings.len() - 1
    ))
}

pub fn pcie_width(device: &Device, worker: &mut Worker) -> Answer {
    let read = || -> Result<u64> {
        let mut fields = device.field_values_for(&[FieldId(NVML_FI_DEV_PCIE_COUNT_RX_BYTES)])?;
        Ok(nvml::number(
            &fields.pop().context("no field came back")??.value?,
        ))
    };
    let mut values = vec![read()?];
    worker.order(&Order::Upload { mib: UPLOAD_MIB })?;
    let start = Instant::now();
    while worker.answer_within(POLL)?.is_none() {
        ensure!(start.elapsed() < PATIENCE, "the upload does not finish");
        values.extend(read().ok());
    }
    values.push(read()?);
    width(&values)
}

fn width(values: &[u64]) -> Answer {
    let highest = values.iter().max().context("no readings")?;
    let bits = u64::BITS - highest.leading_zeros();
    let falls = values.windows(2).filter(|pair| pair[1] < pair[0]).count();
    let seen =
        format!("while {UPLOAD_MIB} MiB went by it reached {highest} and fell {falls} times");
    ensure!(
        falls > 0 || bits > 32,
        "it does not count the upload: {seen}"
    );
    let bound = if falls == 0 { "At least " } else { "" };
    Ok(format!("{bound}{bits} bits: {seen}"))
}

#[cfg(test)]
mod tests {
    use super::width;

    #[test]
    fn a_wrap_gives_the_width_and_none_a_bound() {
        assert!(width(&[7, 0xf000_0000, 9]).unwrap().starts_with("32 bits"));
        assert!(
            width(&[7, 5 << 30])
                .unwrap()
                .starts_with("At least 33 bits")
        );
        assert!(width(&[7, 7]).is_err());
    }
}
