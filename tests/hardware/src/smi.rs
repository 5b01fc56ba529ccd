//! What `nvidia-smi` says about the card.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Result, bail};

use crate::nvml::{self, Micros};
use crate::process::Process;
use crate::site::Site;

const CARD: &str =
    "--query-gpu=utilization.gpu,memory.used,memory.total,power.draw,temperature.gpu";
const PROCESSES: &str = "--query-compute-apps=pid,used_gpu_memory";

/// `None` stands for `N/A`.
#[derive(Debug, PartialEq)]
pub struct Reading {
    pub at: Micros,
    pub percent: Option<f64>,
    pub used_mib: Option<f64>,
    pub total_mib: Option<f64>,
    pub watts: Option<f64>,
    pub celsius: Option<f64>,
    pub mib_by_pid: BTreeMap<u32, f64>,
}

impl Reading {
    pub fn take(site: &Site) -> Result<Self> {
        let ask = |query| {
            let mut command = Command::new(&site.installation.smi);
            command
                .args([query, "--format=csv,noheader,nounits"])
                .arg(format!("--id={}", site.card.uuid))
                .envs(site.installation.library_path());
            Process::read("nvidia-smi", &mut command)
        };
        Self::parse(nvml::now(), &ask(CARD)?, &ask(PROCESSES)?)
    }

    fn parse(at: Micros, card: &str, processes: &str) -> Result<Self> {
        let first_line = card.lines().next().unwrap_or_default();
        let fields: Vec<_> = first_line
            .split(',')
            .map(|field| field.trim().parse().ok())
            .collect();
        let [percent, used_mib, total_mib, watts, celsius] = fields[..] else {
            bail!("nvidia-smi printed {card:?}, not five values");
        };
        let mib_by_pid = processes.lines().filter_map(|line| {
            let (pid, mib) = line.split_once(',')?;
            Some((pid.trim().parse().ok()?, mib.trim().parse().ok()?))
        });
        Ok(Self {
            at,
            percent,
            used_mib,
            total_mib,
            watts,
            // In a vGPU guest, zero stands for no sensor.
            celsius: celsius.filter(|&celsius| celsius > 0.0),
            mib_by_pid: mib_by_pid.collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_available_is_unknown_and_a_complaint_is_an_error() {
        let card = "99, 2566, 81559, [N/A], [Not Supported]\n";
        let reading = Reading::parse(0, card, "11327, 2566\n11328, [N/A]\n").unwrap();
        assert_eq!(
            (reading.percent, reading.watts, reading.celsius),
            (Some(99.0), None, None)
        );
        assert_eq!(reading.mib_by_pid, [(11327, 2566.0)].into());
        assert!(Reading::parse(0, "No devices were found\n", "").is_err());
    }
}
