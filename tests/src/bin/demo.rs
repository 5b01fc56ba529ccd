//! `cargo xtask demo`: the shipped binary on a simulated node, beside what really happened.

use std::collections::BTreeMap;

use gpuledger_sim::{Devices, Truth, truth::Workload};
use gpuledger_tests::{
    Launch, Telemetry,
    checks::{self, BUSY, CALLS, DEVICE_BUSY, ENERGY, HELD, MEMORY},
    scenario, simulate,
    telemetry::ByResource,
};

const GIB: f64 = (1u64 << 30) as f64;

fn main() {
    println!("Running gpuledger beside a simulated NVIDIA driver for about 15 s...");
    let simulation = simulate(&scenario("demo"), Devices::Fuse);
    let mut agent = Launch::on(&simulation).to_file().start();
    let truth = simulation.play();
    agent.stop();
    agent
        .complaints()
        .iter()
        .for_each(|line| println!("{line}"));

    let telemetry = agent.telemetry();
    print_workloads(&telemetry, &truth);
    print_devices(&telemetry, &truth);
    let balances = checks::assert_adds_up(&telemetry);
    println!(
        "\nWorkloads and remainders add up to the device in all {balances} exported balances.\n\
         {} spans and {} usage records were exported too.",
        telemetry.spans.len(),
        telemetry.events.len()
    );
}

fn print_workloads(telemetry: &Telemetry, truth: &Truth) {
    println!("\nWho used what: gpuledger's figure, then (the truth)\n");
    println!(
        "{:<14} {:>3} {:>13} {:>13} {:>9} {:>13} {:>8} {:>13}",
        "workload", "GPU", "held s", "busy s", "[sampled]", "peak GiB", "energy J", "driver calls"
    );
    let latest = telemetry.latest();
    for members in truth.workloads.chunk_by(|a, b| a.group == b.group) {
        let name = match members {
            [only] => only.name.clone(),
            many => format!("{} x{}", many[0].group, many.len()),
        };
        let uses = || members.iter().flat_map(|workload| &workload.gpus);
        let gpu = truth
            .gpus
            .iter()
            .find(|gpu| uses().any(|(uuid, _)| *uuid == gpu.uuid));
        let true_sum = |amount: fn(&gpuledger_sim::truth::Usage) -> f64| {
            uses().map(|(_, usage)| amount(usage)).sum::<f64>()
        };
        let true_peak = uses()
            .map(|(_, usage)| usage.memory_bytes)
            .max()
            .unwrap_or(0) as f64;
        let peak = members
            .iter()
            .flat_map(|workload| telemetry.history(workload, MEMORY))
            .filter(|&bytes| bytes > 0.0)
            .reduce(f64::max);
        let found = |metric| sum(&latest, members, metric);
        println!(
            "{name:<14} {:>3} {:>13} {:>13} {:>9} {:>13} {:>8} {:>13}",
            gpu.map_or("-".to_owned(), |gpu| gpu.index.to_string()),
            beside(found(HELD), true_sum(|usage| usage.held_seconds), 2),
            beside(found(BUSY), true_sum(|usage| usage.busy_seconds), 2),
            format!("[{:.2}]", true_sum(|usage| usage.sampled_busy_seconds)),
            beside(peak.map(|bytes| bytes / GIB), true_peak / GIB, 1),
            figure(found(ENERGY), 0),
            beside(
                found(CALLS),
                members.iter().map(Workload::total_calls).sum::<u64>() as f64,
                0
            ),
        );
    }
    println!(
        "\n[sampled] is what the driver's samples credit: they name one process each, six times a second.\n\
         ? is unknown, which is never shown as zero: those jobs ended before NVML listed their memory."
    );
}

fn print_devices(telemetry: &Telemetry, truth: &Truth) {
    println!(
        "\n{:<3} {:<22} {:>13} {:>14} {:>8} {:>14}",
        "GPU", "model", "busy s", "unattributed s", "energy J", "unattributed J"
    );
    let host = telemetry.host();
    for gpu in truth
        .gpus
        .iter()
        .map(|gpu| (gpu.index, gpu))
        .collect::<BTreeMap<_, _>>()
        .values()
    {
        let found = |metric| host.sum(metric, &[("hw.id", &gpu.uuid)]);
        println!(
            "{:<3} {:<22} {:>13} {:>14} {:>8} {:>14}",
            gpu.index,
            gpu.model,
            beside(found(DEVICE_BUSY), gpu.busy_seconds, 2),
            figure(found("gpuledger.device.unattributed.busy.time"), 2),
            figure(found("hw.energy"), 0),
            figure(found("gpuledger.device.unattributed.energy"), 0),
        );
    }
}

fn sum(latest: &ByResource, members: &[Workload], metric: &str) -> Option<f64> {
    let theirs = latest
        .iter()
        .filter(|(resource, _)| members.iter().any(|workload| resource.is(workload)));
    theirs
        .filter_map(|(_, metrics)| metrics.sum(metric, &[]))
        .reduce(|a, b| a + b)
}

fn figure(found: Option<f64>, decimals: usize) -> String {
    found.map_or("?".to_owned(), |found| format!("{found:.decimals$}"))
}

fn beside(found: Option<f64>, truth: f64, decimals: usize) -> String {
    format!("{} ({truth:.decimals$})", figure(found, decimals))
}
