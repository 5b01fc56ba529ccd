//! What NVIDIA's documents leave open about NVML, asked of the card itself. No answer is a miss.

mod costs;
mod counters;
pub mod gpm;
mod memory;
mod rows;

use std::time::Duration;

use anyhow::Result;

use crate::cgroups::Cgroup;
use crate::phase::{JOBS, Phase};
use crate::results::Results;
use crate::site::Site;
use crate::work::Order;
use crate::worker::Worker;

const WORKER_MIB: usize = 64;
/// How long the card is kept busy for the questions that need it so.
const LOAD: Duration = Duration::from_millis(1500);

/// An error says why there is no answer.
type Answer = Result<String>;

/// The agent has stopped by now, so these calls disturb none of its figures.
pub fn ask(site: &Site, cgroup: &Cgroup, phases: &[Phase], results: &Results) -> Result<()> {
    let tell = |question: &str, answer: Answer| {
        results.say(&match answer {
            Ok(answer) => format!("  {question}\n    {answer}"),
            Err(why) => format!("  {question}\n    Not answered: {why:#}"),
        })
    };
    let device = &site.card.device;
    tell("How often does the driver sample?", rows::period(phases))?;
    tell("Which sample stamps a process's row?", rows::stamp(phases))?;
    tell("How is a row averaged?", rows::average(phases))?;
    tell("Are there rows for the clients of MPS?", rows::under_mps())?;
    tell(
        "Are there rows in a vGPU guest?",
        rows::in_guest(device, phases),
    )?;

    site.require_only(|_| false)?;
    let mut worker = Worker::start(site, cgroup, WORKER_MIB)?;
    worker.order(&Order::Spin {
        duty: JOBS[0].duty,
        period: JOBS[0].period,
        length: LOAD,
    })?;
    for (call, cost) in costs::measure(device) {
        tell(&format!("What does {call} cost?"), cost)?;
    }
    tell(
        "In what steps does the energy counter move?",
        counters::energy_step(device),
    )?;
    worker.answer()?;
    tell("Does GPM need privileges?", gpm::needs_privileges(site))?;
    tell(
        "How wide is the PCIe counter?",
        counters::pcie_width(device, &mut worker),
    )?;
    // Last, since a card without managed memory ends the worker.
    tell(
        "Does managed memory count in a process's bytes?",
        memory::managed_counts(device, cgroup, &mut worker),
    )
}
