//! The check from start to end.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuledger_rig::hardware::Options;
use nix::unistd::geteuid;
use serde_json::json;

use crate::agent::Agent;
use crate::exported::Exported;
use crate::installation::Installation;
use crate::phase::{JOBS, Phase};
use crate::process::wait_for;
use crate::results::Results;
use crate::scratch::Scratch;
use crate::site::Site;
use crate::verdict::{Outcome, Verdict};
use crate::{card, judge, nvml, questions};

/// Returns whether nothing missed.
pub fn run(options: &Options) -> Result<bool> {
    options.require_driver()?;
    ensure!(
        geteuid().is_root(),
        "root is needed to load the probes and make cgroups"
    );
    let installation = Installation::find(&options.driver_root)?;
    let nvml =
        nvml::load(&installation.nvml).context("no usable NVIDIA GPU: NVML does not start")?;
    let card = card::choose(&nvml, options.gpu.as_deref())?;
    let driver = nvml.sys_driver_version()?;
    let results = Results::create(options.out.as_deref(), &card.model, &driver)?;
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    results.say(&format!(
        "{}, {}, driver {driver}, Linux {}",
        card.model,
        card.uuid,
        kernel.trim()
    ))?;
    let site = Site {
        installation,
        card,
        scratch: Scratch::create()?,
    };
    let outcome = measure(&site, &results, Duration::from_secs(options.seconds.into()));
    if let Err(error) = &outcome {
        results.note(&format!("error: {error:#}"))?;
    }
    println!("Report:  {}", results.path("report.txt").display());
    if outcome.is_ok() {
        println!("Fixture: {}", results.fixture.display());
    }
    outcome
}

fn measure(site: &Site, results: &Results, length: Duration) -> Result<bool> {
    let cgroups = [site.scratch.cgroup()?, site.scratch.cgroup()?];
    let jobs: Vec<_> = JOBS.iter().zip(&cgroups).collect();
    let mut agent = Agent::start(site, results)?;
    let mut from = wait_for("an export", || agent.export_after(0))?;
    let mut phases = Vec::new();
    for cast in [&jobs[..1], &jobs[1..], &jobs[..]] {
        let plans = cast.iter().map(|(job, _)| {
            format!(
                "{} at {:.0}% with {} MiB",
                job.name,
                100.0 * job.duty,
                job.mib
            )
        });
        results.say(&format!(
            "Running for {length:?}: {}",
            Vec::from_iter(plans).join(" and ")
        ))?;
        let phase = Phase::run(site, &mut agent, cast, length, from)?;
        from = phase.until;
        phases.push(phase);
    }
    let telemetry = agent.stop()?;
    save_looks(results, &phases)?;

    let exported = Exported {
        telemetry: &telemetry,
        uuid: &site.card.uuid,
    };
    let mut outcomes = Vec::new();
    let mut tell = |title: &str, verdicts: Vec<Verdict>| {
        results.say(&format!("\n{title}"))?;
        outcomes.extend(verdicts.iter().map(|verdict| verdict.outcome));
        verdicts
            .iter()
            .try_for_each(|verdict| results.say(&verdict.to_string()))
    };
    for phase in &phases {
        tell(
            &format!("Phase: {}", phase.title()),
            judge::phase(&exported, phase),
        )?;
    }
    tell(
        "The whole run",
        judge::whole_run(&exported, &results.fixture),
    )?;

    results.say("\nOpen questions about NVML")?;
    if let Err(why) = questions::ask(site, &cgroups[0], &phases, results) {
        results.say(&format!("  The rest are not answered: {why:#}"))?;
    }
    let [passed, missed, unchecked] =
        [Outcome::Pass, Outcome::Miss, Outcome::Unchecked].map(|wanted| {
            outcomes
                .iter()
                .filter(|&&outcome| outcome == wanted)
                .count()
        });
    results.say(&format!(
        "\n{passed} passed, {missed} missed, {unchecked} unchecked"
    ))?;
    Ok(missed == 0)
}

/// The raw samples and rows, for questions that nobody has thought of yet.
fn save_looks(results: &Results, phases: &[Phase]) -> Result<()> {
    let mut text = String::new();
    for phase in phases {
        for look in phase.looks.iter().chain(&phase.long_looks) {
            text += &format!("{}\n", json!({ "phase": phase.title(), "look": look }));
        }
    }
    Ok(fs::write(results.path("nvml.jsonl"), text)?)
}
