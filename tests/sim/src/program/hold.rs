//! Holds GPUs from a process that the simulation did not start: a real container, or a Slurm job.
//!
//! It needs only `nvidiactl`, `nvidia-uvm` and the nodes of the cards that it names. It has no place
//! in the [`Truth`](crate::Truth), and can't use a MIG instance.
//!
//! ```sh
//! gpuledger-sim hold --gpu 2 --busy 0.5 --memory-mib 1024 --for 5s
//! gpuledger-sim hold --gpu GPU-… --until /shared/stop    # until that file exists
//! ```

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use humantime_serde::re::humantime::parse_duration;

use super::Plan;
use super::session::Session;
use crate::abi::Inventory;
use crate::hardware::uuid_text;
use crate::scenario::Workload;

#[derive(clap::Args)]
pub struct Hold {
    /// Minor numbers or UUIDs
    #[arg(long = "gpu", required = true, value_delimiter = ',')]
    gpus: Vec<String>,
    /// The share of each that it wants, from 0 to 1
    #[arg(long, default_value_t = 0.0)]
    busy: f64,
    /// On each
    #[arg(long, default_value_t = 512)]
    memory_mib: u64,
    /// Let go after this long, such as 5s
    #[arg(long = "for", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Let go once this file exists
    #[arg(long)]
    until: Option<PathBuf>,
    /// Where the device files are
    #[arg(long, default_value = "/dev")]
    dev: PathBuf,
    /// Only for those who read its command line
    #[arg(last = true)]
    disguise: Vec<String>,
}

impl Hold {
    /// Prints `holding` once it has its contexts.
    pub fn run(&self) -> Result<()> {
        ensure!((0.0..=1.0).contains(&self.busy), "busy must be from 0 to 1");
        let plan = self.plan()?;
        let mut session = Session::open(&plan)?;
        session.declare_busy(self.busy)?;
        println!("holding");
        let start = Instant::now();
        while self.duration.is_none_or(|limit| start.elapsed() < limit)
            && !self.until.as_ref().is_some_and(|file| file.exists())
        {
            let left = self.duration.map(|all| all.saturating_sub(start.elapsed()));
            sleep(
                left.unwrap_or(Duration::MAX)
                    .min(Duration::from_millis(200)),
            );
        }
        Ok(session.release()?)
    }

    fn plan(&self) -> Result<Plan> {
        let control = self.dev.join("nvidiactl");
        let text = fs::read(&control).with_context(|| format!("reading {}", control.display()))?;
        let Inventory { driver, cards } = serde_json::from_slice(&text)?;
        let find = |name: &String| {
            let card = cards.iter().find(|card| {
                *name == card.minor.to_string() || *name == format!("GPU-{}", uuid_text(card.uuid))
            });
            let card = card.with_context(|| format!("there is no GPU {name}"))?;
            Ok((card.id, card.uuid))
        };
        Ok(Plan {
            dev: self.dev.clone(),
            driver,
            gpus: self.gpus.iter().map(find).collect::<Result<_>>()?,
            vfio: Vec::new(),
            workload: Workload {
                gpus: (0..self.gpus.len()).collect(),
                memory_mib: self.memory_mib,
                ..Workload::default()
            },
        })
    }
}
