//! MIG instances.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpuledger_sim_nvml::board::{MAX_MIG_DEVICES, MIG_SLOTS};
use serde::Deserialize;

/// A whole card's compute slices.
pub const SLICES: u32 = 7;

/// A MIG device: one compute instance. Those with the same `id` at the same time share a GPU
/// instance. Each has a UUID of its own.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Instance {
    /// What workloads call it.
    pub name: String,
    pub profile: Profile,
    /// The GPU instance's id.
    pub id: u32,
    #[serde(default)]
    pub compute_id: u32,
    /// Its index among the card's MIG devices, from 0 to 6.
    pub slot: u32,
    /// If absent, it exists before time zero too.
    #[serde(default, with = "humantime_serde")]
    pub from: Option<Duration>,
    /// Like a real one it stays while it is in use, and its successors wait.
    #[serde(default, with = "humantime_serde")]
    pub until: Option<Duration>,
    /// By default, 256 MiB less than its profile says.
    pub memory_mib: Option<u64>,
    /// Memory in use that belongs to no process.
    #[serde(default)]
    pub overhead_mib: u64,
}

/// Such as `3g.40gb`, or `1c.3g.40gb` for a part of that.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Profile {
    pub text: String,
    pub slices: u32,
    pub compute_slices: u32,
    pub gigabytes: u32,
}

impl TryFrom<String> for Profile {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let number = |part: &str, unit| {
            let number = part
                .strip_suffix(unit)
                .and_then(|number| number.parse::<u32>().ok());
            number
                .filter(|&number| number > 0)
                .with_context(|| format!("{text:?} is not a MIG profile"))
        };
        let (compute_slices, slices, memory) = match text.split('.').collect::<Vec<_>>()[..] {
            [gpu, memory] => (number(gpu, "g")?, number(gpu, "g")?, memory),
            [compute, gpu, memory] => (number(compute, "c")?, number(gpu, "g")?, memory),
            _ => bail!("{text:?} is not a MIG profile"),
        };
        let gigabytes = number(memory, "gb")?;
        ensure!(
            compute_slices <= slices,
            "{text} is more than its GPU instance"
        );
        Ok(Self {
            text,
            slices,
            compute_slices,
            gigabytes,
        })
    }
}

impl Instance {
    pub(crate) fn memory_bytes(&self) -> u64 {
        self.memory_mib
            .unwrap_or(u64::from(self.profile.gigabytes) * 1024 - 256)
            << 20
    }

    /// `None` is the time before zero.
    pub(crate) fn is_planned_at(&self, time: Option<Duration>) -> bool {
        self.from <= time && self.until.is_none_or(|until| time < Some(until))
    }
}

pub(super) fn check(instances: &[Instance]) -> Result<()> {
    ensure!(
        instances.len() <= MAX_MIG_DEVICES,
        "at most {MAX_MIG_DEVICES} instances"
    );
    for (at, one) in instances.iter().enumerate() {
        let name = &one.name;
        ensure!(
            instances[..at].iter().all(|other| other.name != *name),
            "two instances are named {name:?}"
        );
        ensure!(
            one.slot < MIG_SLOTS,
            "instance {name:?}: slots end at {}",
            MIG_SLOTS - 1
        );
        ensure!(
            one.is_planned_at(one.from),
            "instance {name:?} ends before it begins"
        );
        let others = instances
            .iter()
            .filter(|other| other.name != *name && other.is_planned_at(one.from));
        let mut slices = one.profile.compute_slices;
        for other in others {
            let clashes = other.slot == one.slot
                || other.id == one.id
                    && (other.compute_id == one.compute_id
                        || other.profile.slices != one.profile.slices);
            ensure!(
                !clashes,
                "instances {name:?} and {:?} can't exist together",
                other.name
            );
            slices += other.profile.compute_slices;
        }
        ensure!(
            slices <= SLICES,
            "there are no slices left for instance {name:?}"
        );
    }
    Ok(())
}
