//! The few variables that are taken from a process. All others are dropped as they are read.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read},
};

use super::slurm;
use crate::{
    observation::{Names, ProcessId},
    processes,
};

/// Linux allows a program no more, with the usual stack.
const MAX_BYTES: u64 = 2 << 20;
/// Room for the UUIDs of a hundred GPUs.
const MAX_VALUE_BYTES: usize = 4096;

/// Where several give one attribute, the first that is set wins.
const RUN: [(&str, &str); 13] = [
    ("RANK", "gpuledger.rank"),
    ("OMPI_COMM_WORLD_RANK", "gpuledger.rank"),
    ("PMI_RANK", "gpuledger.rank"),
    ("SLURM_PROCID", "gpuledger.rank"),
    ("JOB_COMPLETION_INDEX", "gpuledger.rank"),
    ("LOCAL_RANK", "gpuledger.local_rank"),
    ("WORLD_SIZE", "gpuledger.world_size"),
    ("MLFLOW_RUN_ID", "mlflow.run.id"),
    ("MLFLOW_EXPERIMENT_ID", "mlflow.experiment.id"),
    ("WANDB_RUN_ID", "wandb.run.id"),
    ("WANDB_PROJECT", "wandb.project"),
    ("TORCHELASTIC_RUN_ID", "torchelastic.run.id"),
    ("RAY_JOB_ID", "ray.job.id"),
];

#[derive(Clone, Debug, Default)]
pub struct Variables(BTreeMap<&'static str, String>);

impl Variables {
    /// From `NAME=value` entries that each end in a NUL. As for a program, the first of a name wins.
    pub fn parse(entries: impl Read) -> Self {
        let mut variables = BTreeMap::new();
        for entry in BufReader::new(entries.take(MAX_BYTES))
            .split(0)
            .map_while(Result::ok)
        {
            let mut known = RUN.iter().map(|(name, _)| *name).chain(slurm::VARIABLES);
            let found = known.find_map(|name| {
                Some((
                    name,
                    entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?,
                ))
            });
            if let Some((name, value)) =
                found.filter(|(_, value)| (1..=MAX_VALUE_BYTES).contains(&value.len()))
            {
                variables
                    .entry(name)
                    .or_insert_with(|| String::from_utf8_lossy(value).into_owned());
            }
        }
        Self(variables)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn is_of_slurm(&self) -> bool {
        self.0.keys().any(|name| name.starts_with("SLURM_JOB_"))
    }

    pub fn run(&self) -> Names {
        let mut names = Names::default();
        for (variable, key) in RUN {
            let is_number = |value: &str| value.parse::<u32>().is_ok();
            // torchrun's default says only that no id was given.
            let is_fit = |value: &&str| {
                if key.starts_with("gpuledger.") {
                    is_number(value)
                } else {
                    *value != "none"
                }
            };
            names.add(key, self.get(variable).filter(is_fit).unwrap_or_default());
        }
        names
    }
}

/// What is read from a process. That takes its memory's lock, which can be held for long.
#[derive(Clone, Debug, Default)]
pub struct Inside {
    pub variables: Variables,
    pub uid: Option<u32>,
}

/// `start_ticks` tells the process from a later one with its pid.
pub fn read(pid: u32, start_ticks: Option<u64>, with_variables: bool) -> Option<Inside> {
    let process = processes::open(pid).ok()?;
    if start_ticks.is_some_and(|ticks| process.stat().map_or(true, |stat| stat.starttime != ticks))
    {
        return None;
    }
    let file = with_variables
        .then(|| process.open_relative("environ").ok())
        .flatten();
    Some(Inside {
        variables: file.map(Variables::parse).unwrap_or_default(),
        uid: process.status().ok().map(|status| status.ruid),
    })
}

/// From qemu's `-name guest=NAME,…`. libvirt shortens the name for the cgroup.
pub fn machine_name(id: ProcessId) -> Option<String> {
    let value = crate::host::option_of(id.pid, "-name")?;
    // A comma in the name is doubled.
    let value = value
        .strip_prefix("guest=")
        .unwrap_or(&value)
        .replace(",,", "\0");
    Some(value.split(',').next()?.replace('\0', ","))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn only_exact_names_are_read(before in "[A-Z_ =\n]{1,3}", after in "[A-Z_ ]{1,3}", known in 0..RUN.len(), noise: Vec<u8>) {
            let name = RUN[known].0;
            let entries = format!("{before}{name}=secret\0{name}{after}=secret\0{name}=7\0{name}=secret\0");
            let variables = Variables::parse([entries.as_bytes(), &noise].concat().as_slice());
            prop_assert_eq!(variables.run().iter().map(|(_, value)| value.to_owned()).collect::<Vec<_>>(), ["7"]);
        }
    }
}
