//! `cargo xtask bench accuracy`: the error of busy time in each mode, beside nvitop-exporter's.

mod figures;
mod modes;
mod peer;
mod score;
mod table;

use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use fastrand::Rng;
use gpuledger_sim::{Devices, Scenario};
use gpuledger_tests::{Launch, simulate};

use self::figures::Card;
use self::modes::{MODES, Machine};
use self::score::Score;

/// Lets the peer show its last values for as long as it showed the others.
const AFTERMATH: Duration = Duration::from_secs(3);

/// Measure the error of busy time on the simulator, beside nvitop-exporter's
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench accuracy")]
struct Options {
    /// Only these [default: all]
    #[arg(value_parser = PossibleValuesParser::new(MODES.map(|mode| mode.name)))]
    modes: Vec<String>,
    /// Decides whom the driver's samples name, and when between two polls the work begins
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Also print each workload's busy seconds
    #[arg(long)]
    workloads: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let wanted = MODES.into_iter().filter(|mode| {
        options.modes.is_empty() || options.modes.iter().any(|name| name == mode.name)
    });
    println!(
        "gpuledger beside nvitop-exporter {}, on a simulated driver.",
        gpuledger_rig::peer::VERSION
    );
    let mut scores = Vec::new();
    for Machine { scenario, modes } in modes::machines(wanted, options.seed) {
        let names: Vec<_> = modes.iter().map(|(mode, _)| mode.name).collect();
        println!("For a minute: {}", names.join(", "));
        let cards = measure(&scenario);
        if options.workloads {
            table::print_workloads(&cards);
        }
        scores.extend(
            modes
                .into_iter()
                .map(|(mode, own)| (mode, Score::of(&cards[own]))),
        );
    }
    table::print_scores(&scores);

    println!();
    let mut outcome = ExitCode::SUCCESS;
    for (mode, score) in &scores {
        for miss in score.misses(mode.contest) {
            println!("MISS {}: {miss}", mode.name);
            outcome = ExitCode::FAILURE;
        }
    }
    if outcome == ExitCode::SUCCESS {
        println!("Every target is met.");
    }
    outcome
}

fn measure(scenario: &Scenario) -> Vec<Card> {
    let simulation = simulate(scenario, Devices::Fuse);
    let mut agent = Launch::on(&simulation).to_file().start();
    let (truth, peer) = peer::during(simulation.driver_root(), || {
        // Begun at once, the work would always end at the same point of the peer's interval.
        sleep(Duration::from_secs_f64(Rng::with_seed(scenario.seed).f64()));
        let truth = simulation.play();
        sleep(AFTERMATH);
        truth
    });
    agent.stop();
    agent
        .complaints()
        .iter()
        .for_each(|line| println!("gpuledger: {line}"));
    figures::cards(&truth, &agent.telemetry(), &peer)
}
