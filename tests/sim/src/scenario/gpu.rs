//! Cards: what they are, what they report, and how that changes.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuledger_sim_nvml::board::MAX_XIDS;
use gpuledger_sim_nvml::values::{Key, MAX_LINKS};
use serde::Deserialize;

use super::mig::{self, Instance};

/// Identical cards; by default one H100.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpus {
    pub model: String,
    pub kind: Kind,
    pub count: usize,
    pub pci_device_id: u16,
    /// For sysfs; -1 on a machine without NUMA.
    pub numa_node: i32,
    pub local_cpulist: String,
    pub memory_mib: u64,
    pub reserved_mib: u64,
    pub idle_watts: f64,
    pub busy_watts: f64,
    #[serde(with = "humantime_serde")]
    pub sample_period: Duration,
    /// Only a `datacenter` card on driver 520 or later can have it.
    pub gpm: bool,
    /// The ids of GPM metrics whose status is NOT_SUPPORTED.
    pub gpm_missing: Vec<u32>,
    /// If false, per-process utilization gives NOT_SUPPORTED.
    pub process_rows: bool,
    /// If false, a process's memory is "not available".
    pub process_memory: bool,
    /// Replaces the defaults of its kind, such as `{ sm_mhz = 1500, memory_celsius = "n/a" }`.
    /// A gauge that is set no longer follows the work.
    pub values: BTreeMap<Key, Setting>,
    #[serde(rename = "change")]
    pub changes: Vec<Change>,
    /// MIG is on if there are any.
    #[serde(rename = "instance")]
    pub instances: Vec<Instance>,
}

impl Default for Gpus {
    fn default() -> Self {
        Self {
            model: "NVIDIA H100 80GB HBM3".into(),
            kind: Kind::Datacenter,
            count: 1,
            pci_device_id: 0x2330,
            numa_node: 0,
            local_cpulist: "0-1".into(),
            memory_mib: 81_559,
            reserved_mib: 480,
            idle_watts: 69.0,
            busy_watts: 700.0,
            sample_period: Duration::from_millis(167),
            gpm: true,
            gpm_missing: Vec::new(),
            process_rows: true,
            process_memory: true,
            values: BTreeMap::new(),
            changes: Vec::new(),
            instances: Vec::new(),
        }
    }
}

/// Decides which values a card has; `driver/defaults.rs` lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Datacenter,
    Geforce,
    /// Shares the host's memory, like a GB10.
    Unified,
    /// Its workloads are virtual machines, each with a vGPU.
    VgpuHost,
    VgpuGuest,
    /// Bound to `vfio-pci`, so only sysfs knows it. Its workloads are virtual machines.
    Passthrough,
}

/// A number, or `"n/a"` for NOT_SUPPORTED.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Setting(pub Option<u64>);

impl TryFrom<toml::Value> for Setting {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value {
            toml::Value::Integer(number @ 0..) => Ok(Self(Some(number as u64))),
            toml::Value::String(text) if text == "n/a" => Ok(Self(None)),
            _ => Err("a value is a whole number from 0, or \"n/a\""),
        }
    }
}

/// What happens to a card at one moment. The play lasts at least until then.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Change {
    /// If absent, before time zero.
    #[serde(with = "humantime_serde")]
    pub at: Option<Duration>,
    /// Setting a counter to 0 is a reset.
    pub set: BTreeMap<Key, Setting>,
    pub add: BTreeMap<Key, u64>,
    /// For the values that each link has; all links, if absent.
    pub link: Option<usize>,
    pub xid: Option<u32>,
    /// The MIG instance that the Xid error is blamed on.
    pub instance: Option<String>,
}

impl Gpus {
    pub(crate) fn instance(&self, name: &str) -> Result<&Instance> {
        let found = self.instances.iter().find(|instance| instance.name == name);
        found.with_context(|| format!("the card has no instance {name:?}"))
    }

    /// When the last change comes, to a value or to the instances.
    pub(crate) fn settles(&self) -> Duration {
        let changes = self.changes.iter().map(|change| change.at);
        let instances = self.instances.iter().map(|one| one.from.max(one.until));
        changes.chain(instances).flatten().max().unwrap_or_default()
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.sample_period >= Duration::from_millis(1),
            "sample_period is under 1ms"
        );
        ensure!(
            (0.0..=self.busy_watts).contains(&self.idle_watts),
            "idle_watts is out of range"
        );
        ensure!(
            self.gpm_missing.iter().all(|&id| id < 64),
            "gpm_missing has an unknown id"
        );
        ensure!(
            self.instances.is_empty() || self.kind == Kind::Datacenter,
            "only a datacenter card has MIG"
        );
        let xids = self.changes.iter().filter(|change| change.xid.is_some());
        ensure!(xids.count() <= MAX_XIDS, "at most {MAX_XIDS} Xid errors");
        for Change { link, instance, .. } in &self.changes {
            ensure!(
                link.is_none_or(|link| link < MAX_LINKS),
                "links end at {}",
                MAX_LINKS - 1
            );
            instance
                .as_ref()
                .map(|name| self.instance(name))
                .transpose()?;
        }
        mig::check(&self.instances)
    }
}
