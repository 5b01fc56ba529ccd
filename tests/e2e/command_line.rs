//! Flags and variables, good and bad.

use std::{fs, process::Command};

use gpuledger_rig::built;
use gpuledger_sim::Devices;
use gpuledger_tests::{Launch, Telemetry, simulate};

use crate::{BareHost, assert_one_complaint, inline};

#[test]
fn a_bad_flag_is_refused_with_its_fix() {
    let host = BareHost::new();
    let root = host.0.path().to_str().unwrap();
    let missing = format!("{root}/missing/file");
    for (flag, value, words) in [
        ("--interval", "5", "such as 500ms"),
        ("--interval", "0s", "above zero"),
        ("--interval", "-1s", "above zero"),
        ("--interval", "1ms", "at least 100ms"),
        ("--duration", "soon", "such as 500ms"),
        ("--duration", "99999999999y", "at most"),
        ("--intervall", "1s", "--interval"),
        ("--host-root", &missing, "no such directory"),
        ("--output", &missing, "a directory that exists"),
        ("--output", root, "Is a directory"),
    ] {
        let mut command = Command::new(built::agent());
        command
            .env_clear()
            .args(["run", flag, value, "--driver-root", root]);
        if flag != "--host-root" {
            command.args(["--host-root", root]);
        }
        let output = command.output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            matches!(output.status.code(), Some(1 | 2)),
            "{flag} {value}: {message}"
        );
        assert!(
            message.contains(flag)
                && message.contains(words)
                && message.matches("error:").count() == 1,
            "{message}"
        );
    }
}

#[test]
fn a_variable_that_would_send_data_astray_stops_the_agent() {
    let host = BareHost::new();
    let not_pem = host.write("not.pem", "s3cret");
    for (name, value, words) in [
        (
            "ENDPOINT",
            "localhost:4318",
            "such as http://localhost:4318",
        ),
        ("ENDPOINT", "ftp://localhost", "http or https"),
        ("ENDPOINT", "http://localhost:99999", "http or https"),
        ("ENDPOINT", "http://", "http or https"),
        ("TRACES_ENDPOINT", "not a url", "http or https"),
        (
            "ENDPOINT",
            "http://me:s3cret@localhost",
            "OTEL_EXPORTER_OTLP_HEADERS",
        ),
        ("HEADERS", "a=b,Bearer s3cret", "entry 2"),
        ("HEADERS", "a=s3cret%0Ab", "entry 1"),
        ("CERTIFICATE", not_pem.to_str().unwrap(), "PEM"),
        ("CLIENT_KEY", "s3cret", "set both"),
    ] {
        let name = format!("OTEL_EXPORTER_OTLP_{name}");
        let mut agent = host
            .launch()
            .to_endpoint("http://127.0.0.1:1")
            .env(&name, value)
            .spawn();
        assert_eq!(agent.wait().code(), Some(1), "{name}={value}");
        assert_one_complaint(&agent, &[&name, words]);
        assert!(!agent.log().contains("s3cret"));
    }
}

#[test]
fn any_other_bad_variable_is_ignored_with_one_warning() {
    let simulation = simulate(&inline(""), Devices::Fuse);
    let endpoint = gpuledger_tests::receiver::Receiver::start(|_| "200 OK".to_owned()).endpoint;
    for (name, value, words) in [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http", "http/protobuf, grpc"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s", "milliseconds"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd", "gzip, none"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "0", "at least"),
        ("OTEL_RESOURCE_ATTRIBUTES", "team", "key=value"),
        ("OTEL_TRACES_SAMPLER", "some", "always_on"),
        ("OTEL_SDK_DISABLED", "1", "true, false"),
        ("OTEL_LOG_LEVEL", "loud", "debug"),
    ] {
        let mut agent = Launch::on(&simulation)
            .to_endpoint(&endpoint)
            .env(name, value)
            .start();
        agent.stop();
        assert_one_complaint(&agent, &[name, value, words]);
    }
}

#[test]
fn given_attributes_reach_workloads_unless_they_describe_the_agent() {
    let simulation = simulate(
        &inline("[[workload]]\nname = 'job'\nduration = '100ms'"),
        Devices::Fuse,
    );
    fs::create_dir(simulation.host_root().join("etc")).unwrap();
    fs::write(
        simulation.host_root().join("etc/hostname"),
        "\u{feff}node-7\r\n",
    )
    .unwrap();
    let launch = Launch::on(&simulation)
        .to_file()
        .env("OTEL_SERVICE_NAME", "books");
    let mut agent = launch
        .env(
            "OTEL_RESOURCE_ATTRIBUTES",
            "k8s.cluster.name=eu%201,k8s.pod.uid=agent,service.name=x",
        )
        .start();
    simulation.play();
    agent.stop();
    let telemetry = agent.telemetry();
    let resources: Vec<_> = telemetry.latest().into_keys().collect();
    assert_eq!(resources.len(), 2);
    for resource in resources {
        assert!(
            resource.has(&[("k8s.cluster.name", "eu 1"), ("host.name", "node-7")]),
            "{resource:?}"
        );
        assert_eq!(
            resource.has(&[("k8s.pod.uid", "agent")]),
            !resource.is_workload()
        );
        assert_eq!(
            resource.has(&[("service.name", "books")]),
            !resource.is_workload()
        );
    }
}

#[test]
fn output_is_appended_even_after_a_torn_line() {
    let host = BareHost::new();
    let path = host.write("out.jsonl", "{\"torn");
    for _ in 0..2 {
        let mut agent = host
            .launch()
            .args(&["--duration", "200ms", "--output", path.to_str().unwrap()])
            .spawn();
        assert!(agent.wait().success());
    }
    let text = fs::read_to_string(path).unwrap();
    let exports = Telemetry::parse(text.strip_prefix("{\"torn\n").unwrap());
    assert_eq!(exports.points.last().unwrap().line, 1);
}

#[test]
fn a_full_disk_is_reported_once() {
    let simulation = simulate(&inline(""), Devices::Fuse);
    let mut agent = Launch::on(&simulation)
        .args(&["--duration", "3s", "--output", "/dev/full"])
        .start();
    assert!(agent.wait().success());
    assert_one_complaint(&agent, &["No space left", "--output"]);
}
