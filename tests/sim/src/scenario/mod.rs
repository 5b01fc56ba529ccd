//! The format of scenario files. Times are written like `"5ms"` or `"1.5s"`.

mod burst;
mod call;
mod gpu;
mod mig;
mod nvml;
mod workload;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpuledger_sim_nvml::board;
pub use gpuledger_sim_nvml::values::Key;
use serde::Deserialize;

pub use self::burst::Burst;
pub use self::call::{Call, CallKind};
pub use self::gpu::{Change, Gpus, Kind, Setting};
pub use self::mig::{Instance, Profile, SLICES};
pub use self::nvml::{Effect, Fault, Nvml};
pub use self::workload::{AllocLayout, Ending, Family, Mps, Style, Workload};
use crate::abi::Version;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    /// Decides the structures' layouts and the library's symbols.
    pub driver: String,
    pub seed: u64,
    /// Workloads and faults name a GPU by its position here, which is none of its real numbers.
    #[serde(rename = "gpu")]
    pub gpus: Vec<Gpus>,
    #[serde(rename = "workload")]
    pub workloads: Vec<Workload>,
    #[serde(rename = "burst")]
    pub bursts: Vec<Burst>,
    pub nvml: Nvml,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            driver: "580.105.08".into(),
            seed: 1,
            gpus: vec![Gpus::default()],
            workloads: Vec::new(),
            bursts: Vec::new(),
            nvml: Nvml::default(),
        }
    }
}

impl Scenario {
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("scenario {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let scenario: Self = toml::from_str(text)?;
        scenario.check()?;
        Ok(scenario)
    }

    /// Refuses what can't be played as it is written.
    pub(crate) fn check(&self) -> Result<()> {
        Version::parse(&self.driver)?;
        let cards = self.cards();
        ensure!(
            cards.len() <= board::MAX_GPUS,
            "at most {} GPUs",
            board::MAX_GPUS
        );
        self.gpus.iter().try_for_each(Gpus::check)?;
        let mut names = std::collections::HashSet::new();
        let jobs = self
            .bursts
            .iter()
            .map(Burst::checked_job)
            .collect::<Result<Vec<_>>>()?;
        for workload in self.workloads.iter().chain(&jobs) {
            let name = &workload.name;
            ensure!(names.insert(name), "two workloads are named {name:?}");
            workload
                .check(&cards, &self.workloads)
                .with_context(|| format!("workload {name:?}"))?;
        }
        self.nvml.check(cards.len())
    }

    /// One for each card, in the scenario's order.
    pub(crate) fn cards(&self) -> Vec<&Gpus> {
        let cards = self
            .gpus
            .iter()
            .flat_map(|spec| std::iter::repeat_n(spec, spec.count));
        cards.collect()
    }
}
