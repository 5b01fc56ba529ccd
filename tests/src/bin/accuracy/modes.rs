//! The modes, and how they are put side by side on the cards of a few simulated machines.

use std::ops::Range;

use gpuledger_sim::Scenario;

/// The usual size of a node. With more, the peer's round could outlast its interval.
const CARDS_IN_A_MACHINE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    Truth,
    Samples,
}

#[derive(Clone, Copy)]
pub struct Mode {
    /// Also its file in `tests/scenarios/accuracy`.
    pub name: &'static str,
    /// By which of its errors the agent must beat the peer, if it must.
    pub contest: Option<Reference>,
}

const fn plain(name: &'static str) -> Mode {
    Mode {
        name,
        contest: None,
    }
}

const fn contested(name: &'static str, reference: Reference) -> Mode {
    Mode {
        name,
        contest: Some(reference),
    }
}

pub const MODES: [Mode; 16] = [
    plain("alone"),
    plain("time-slicing"),
    plain("several-processes"),
    plain("several-gpus"),
    plain("graphics"),
    contested("bursty", Reference::Truth),
    // Both read the same samples, whose own error is chance here and outweighs either's.
    contested("bursty-shared", Reference::Samples),
    contested("short-jobs", Reference::Truth),
    plain("mig"),
    plain("mig-replaced"),
    plain("mps"),
    plain("vgpu-host"),
    plain("vgpu-guest"),
    plain("geforce"),
    plain("unified-memory"),
    plain("driver-470"),
];

pub struct Machine {
    pub scenario: Scenario,
    /// Each with its cards, by their positions in the scenario.
    pub modes: Vec<(Mode, Range<usize>)>,
}

fn cards(scenario: &Scenario) -> usize {
    scenario.gpus.iter().map(|gpus| gpus.count).sum()
}

pub fn machines(modes: impl IntoIterator<Item = Mode>, seed: u64) -> Vec<Machine> {
    let mut machines: Vec<Machine> = Vec::new();
    for mode in modes {
        let part = gpuledger_tests::scenario(&format!("accuracy/{}", mode.name));
        let fits = |machine: &Machine| {
            machine.scenario.driver == part.driver
                && cards(&machine.scenario) + cards(&part) <= CARDS_IN_A_MACHINE
        };
        let position = machines.iter().position(fits).unwrap_or_else(|| {
            let scenario = Scenario {
                driver: part.driver.clone(),
                seed,
                gpus: Vec::new(),
                ..Scenario::default()
            };
            machines.push(Machine {
                scenario,
                modes: Vec::new(),
            });
            machines.len() - 1
        });
        machines[position].add(mode, part);
    }
    machines
}

impl Machine {
    fn add(&mut self, mode: Mode, mut part: Scenario) {
        let first = cards(&self.scenario);
        self.modes.push((mode, first..first + cards(&part)));
        let workloads = part
            .workloads
            .iter_mut()
            .map(|one| (&mut one.name, &mut one.gpus));
        let bursts = part
            .bursts
            .iter_mut()
            .map(|one| (&mut one.name, &mut one.gpus));
        for (name, gpus) in workloads.chain(bursts) {
            *name = format!("{}-{name}", mode.name);
            gpus.iter_mut().for_each(|gpu| *gpu += first);
        }
        self.scenario.gpus.extend(part.gpus);
        self.scenario.workloads.extend(part.workloads);
        self.scenario.bursts.extend(part.bursts);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_scenario_is_a_mode_whose_workloads_stay_on_its_own_cards() {
        let folder = gpuledger_rig::workspace_root().join("tests/scenarios/accuracy");
        assert_eq!(folder.read_dir().unwrap().count(), MODES.len());
        let machines = machines(MODES, 1);
        assert_eq!(machines.len(), 3);
        for Machine { scenario, modes } in machines {
            let workloads = scenario.workloads.iter().map(|one| (&one.name, &one.gpus));
            for (name, gpus) in
                workloads.chain(scenario.bursts.iter().map(|one| (&one.name, &one.gpus)))
            {
                let is_its_mode = |(mode, cards): &(Mode, Range<usize>)| {
                    name.starts_with(mode.name) && gpus.iter().all(|gpu| cards.contains(gpu))
                };
                assert!(modes.iter().any(is_its_mode), "{name}");
            }
        }
    }
}
