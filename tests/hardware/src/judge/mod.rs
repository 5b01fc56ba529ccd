//! Compares the agent's figures with each thing that knows better.

mod agent;
mod samples;
mod smi;
mod truth;

use std::ops::RangeInclusive;

pub use self::agent::whole_run;
use crate::exported::Exported;
use crate::nvml::{Micros, seconds};
use crate::phase::{Part, Phase};
use crate::verdict::Verdict;

const MIB: f64 = (1 << 20) as f64;

pub fn phase(exported: &Exported, phase: &Phase) -> Vec<Verdict> {
    let case = Case { exported, phase };
    [truth::judge, samples::judge, smi::judge]
        .iter()
        .flat_map(|judge| judge(&case))
        .collect()
}

struct Case<'a> {
    exported: &'a Exported<'a>,
    phase: &'a Phase<'a>,
}

impl Case<'_> {
    /// Of one job's counter, or with `None` the card's.
    fn increase(&self, part: Option<&Part>, name: &str) -> Option<f64> {
        let owner = part.map(|part| part.cgroup);
        self.exported
            .increase(owner, name, self.phase.from, self.phase.until)
    }

    /// While every source shows the work at its full size.
    fn steady_times(&self) -> RangeInclusive<Micros> {
        self.phase.work_began + self.phase.lag()..=self.phase.work_ended
    }

    fn steady(&self, part: Option<&Part>, name: &str) -> Option<f64> {
        self.exported
            .median(part.map(|part| part.cgroup), name, &self.steady_times())
    }

    /// Seconds of error to allow: so many points of card time, and one sample.
    fn allowance(&self, points: f64) -> f64 {
        points / 100.0 * seconds(self.phase.work_ended - self.phase.work_began)
            + seconds(self.phase.period())
    }
}
