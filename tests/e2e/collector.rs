//! Through the real OpenTelemetry Collector, started with `otel-config/collector.yaml`.

use gpuledger_rig::{Collector, Ports};
use gpuledger_sim::{Devices, Truth};
use gpuledger_tests::{
    Launch, Telemetry,
    agent::wait_for,
    checks::{self, BUSY, CALLS, DEVICE_BUSY, ENERGY, HELD, MEMORY, assert_near},
    scenario, simulate,
};

use crate::{assert_one_complaint, inline};

/// What the collector wrote, what it shows Prometheus, and the truth.
fn through_collector(protocol: &str, variables: &[(&str, &str)]) -> (Telemetry, String, Truth) {
    let collector = Collector::start();
    let endpoint = if protocol == "grpc" {
        collector.grpc_endpoint()
    } else {
        collector.http_endpoint()
    };
    let simulation = simulate(&scenario("mixed"), Devices::Fuse);
    let launch = Launch::on(&simulation)
        .to_endpoint(&endpoint)
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
    let mut agent = variables
        .iter()
        .fold(launch, |launch, (name, value)| launch.env(name, value))
        .start();
    let truth = simulation.play();
    agent.stop();
    assert_eq!(agent.complaints(), [""; 0]);
    let scrape = collector.prometheus_text();
    (Telemetry::parse(&collector.stop()), scrape, truth)
}

fn assert_the_truth_arrives(protocol: &str, variables: &[(&str, &str)]) {
    let (telemetry, scrape, truth) = through_collector(protocol, variables);
    checks::assert_promises(&telemetry);
    checks::assert_exact(&telemetry, &truth);
    checks::assert_amounts(&telemetry, &truth);
    assert!(checks::assert_adds_up(&telemetry) >= 4 * 2 * truth.gpus.len());

    for workload in truth
        .workloads
        .iter()
        .filter(|workload| !workload.gpus.is_empty())
    {
        let metrics = telemetry.workload(workload);
        for (gpu, expected) in &workload.gpus {
            assert_near(
                "held time",
                metrics.sum(HELD, &[("hw.id", gpu)]),
                expected.held_seconds,
                0.25,
            );
            let peak = telemetry
                .history(workload, MEMORY)
                .into_iter()
                .reduce(f64::max);
            assert_eq!(
                peak,
                Some(expected.memory_bytes as f64),
                "the memory of {}",
                workload.name
            );
        }
        assert_eq!(metrics.sum("gpuledger.workload.processes", &[]), Some(0.0));
        for name in [BUSY, HELD, ENERGY, CALLS] {
            assert!(
                metrics
                    .points(name, &[])
                    .iter()
                    .any(|point| !point.exemplars.is_empty()),
                "{name} has no exemplar"
            );
        }
    }
    let job = truth.workload("job");
    assert!(
        telemetry
            .history(job, "gpuledger.workload.processes")
            .contains(&2.0)
    );
    assert!(
        telemetry
            .spans_of(job)
            .iter()
            .all(|span| span.attributes.get("slurm.step").is_some())
    );

    let alone = truth.workload("alone");
    let mut utilization = telemetry.history(alone, "gpuledger.workload.utilization");
    utilization.sort_by(f64::total_cmp);
    assert_near(
        "the median utilization",
        utilization.get(utilization.len() / 2).copied(),
        0.6,
        0.02,
    );

    let is_its_busy_time = |line: &&str| {
        line.starts_with("gpuledger_workload_busy_time_seconds_total{")
            && line.contains(&alone.attributes["container.id"])
    };
    let line = scrape
        .lines()
        .find(is_its_busy_time)
        .unwrap_or_else(|| panic!("{scrape}"));
    assert!(
        line.contains(&telemetry.spans_of(alone)[0].ids.0),
        "no exemplar in {line}"
    );
}

#[test]
fn the_truth_arrives_over_grpc() {
    assert_the_truth_arrives("grpc", &[]);
}

#[test]
fn the_truth_arrives_over_http_protobuf() {
    assert_the_truth_arrives("http/protobuf", &[]);
}

#[test]
fn the_truth_arrives_over_http_json_with_gzip() {
    assert_the_truth_arrives("http/json", &[("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")]);
}

#[test]
fn deltas_sum_to_the_truth() {
    let variables = [
        ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
    ];
    let (telemetry, _, truth) = through_collector("grpc", &variables);
    assert!(
        telemetry
            .points
            .iter()
            .all(|point| point.is_delta == point.is_counter)
    );
    checks::assert_adds_up(&telemetry);
    for workload in &truth.workloads {
        assert_eq!(
            telemetry.history(workload, CALLS).iter().sum::<f64>(),
            workload.total_calls() as f64
        );
    }
    let busy = telemetry
        .points
        .iter()
        .filter(|point| point.name == DEVICE_BUSY)
        .map(|point| point.value)
        .sum();
    assert_near(
        "busy time",
        Some(busy),
        truth.gpus.iter().map(|gpu| gpu.sampled_busy_seconds).sum(),
        0.05,
    );
}

#[test]
fn a_collector_that_starts_late_gets_everything() {
    let ports = Ports::free();
    let simulation = simulate(
        &inline("[[workload]]\nname = 'early'\nbusy = 0.5"),
        Devices::Fuse,
    );
    let mut agent = Launch::on(&simulation)
        .to_endpoint(&ports.http_endpoint())
        .to_file()
        .start();
    let truth = simulation.play();
    wait_for("its usage record", || {
        (!agent.telemetry().events.is_empty()).then_some(())
    });
    let collector = Collector::start_on(ports);
    wait_for("the export to recover", || {
        agent.log().contains("works again").then_some(())
    });
    agent.stop();
    assert_one_complaint(
        &agent,
        &["cannot export", "refused", "OTEL_EXPORTER_OTLP_ENDPOINT"],
    );

    let telemetry = Telemetry::parse(&collector.stop());
    checks::assert_promises(&telemetry);
    checks::assert_exact(&telemetry, &truth);
    assert_eq!(telemetry.points.len(), agent.telemetry().points.len());
}

#[test]
fn the_wrong_port_or_path_is_explained_once() {
    let collector = Collector::start();
    let simulation = simulate(&inline(""), Devices::Fuse);
    for (protocol, endpoint, words) in [
        (
            "grpc",
            collector.http_endpoint(),
            ["OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf", "4317"],
        ),
        (
            "http/protobuf",
            collector.grpc_endpoint(),
            ["OTEL_EXPORTER_OTLP_PROTOCOL=grpc", "4318"],
        ),
        (
            "http/protobuf",
            collector.http_endpoint() + "/v1/metrics",
            ["404", "/v1/metrics/v1/metrics"],
        ),
    ] {
        let launch = Launch::on(&simulation)
            .to_endpoint(&endpoint)
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        let mut agent = launch.args(&["--duration", "3s"]).start();
        assert!(agent.wait().success());
        assert_one_complaint(&agent, &words);
    }
}

#[test]
fn an_export_too_large_for_one_request_arrives_whole() {
    let collector = Collector::start();
    let simulation = simulate(
        &inline("[[gpu]]\ncount = 8\n[[burst]]\njobs = 700"),
        Devices::Fuse,
    );
    let launch = Launch::on(&simulation)
        .to_endpoint(&collector.grpc_endpoint())
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    let mut agent = launch.interval("1h").start();
    let truth = simulation.play();
    agent.stop();
    assert_eq!(agent.complaints(), [""; 0]);
    let telemetry = Telemetry::parse(&collector.stop());
    assert_ne!(
        telemetry.points[0].line,
        telemetry.points.last().unwrap().line,
        "it fitted in one request"
    );
    checks::assert_promises(&telemetry);
    checks::assert_exact(&telemetry, &truth);
}
