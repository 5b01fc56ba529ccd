//! `otel-config/collector.yaml` does what it says, checked without the agent.

use std::net::TcpStream;
use std::time::{SystemTime, UNIX_EPOCH};

use gpuledger_rig::{Collector, Ports};
use serde_json::{Value, json};

const TRACE_ID: &str = "0123456789abcdef0123456789abcdef";
const SPAN_ID: &str = "0123456789abcdef";

fn post(collector: &Collector, signal: &str, request: &Value) {
    let response = minreq::post(format!("{}/v1/{signal}", collector.http_endpoint()))
        .with_header("Content-Type", "application/json")
        .with_body(request.to_string())
        .send()
        .unwrap();
    assert_eq!(response.status_code, 200, "{:?}", response.as_str());
}

fn counter_with_exemplar(resource_keys: &[&str]) -> Value {
    let now = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_nanos()
        .to_string();
    let attributes: Vec<_> = resource_keys
        .iter()
        .map(|key| json!({"key": key, "value": {"stringValue": "x"}}))
        .collect();
    let exemplar =
        json!({"timeUnixNano": now, "asDouble": 1, "traceId": TRACE_ID, "spanId": SPAN_ID});
    let point = json!({"timeUnixNano": now, "asDouble": 2, "exemplars": [exemplar]});
    let sum = json!({"aggregationTemporality": 2, "isMonotonic": true, "dataPoints": [point]});
    json!({"resourceMetrics": [{
        "resource": {"attributes": attributes},
        "scopeMetrics": [{"metrics": [{"name": "busy", "sum": sum}]}],
    }]})
}

#[test]
fn a_scrape_has_workload_labels_and_exemplars() {
    let labels = ["container.id", "systemd.unit"];
    // As labels, these would split a series when they arrive late.
    let late = ["k8s.pod.uid", "slurm.job.id", "vm.name"];
    let collector = Collector::start();
    post(
        &collector,
        "metrics",
        &counter_with_exemplar(&[&labels[..], &late].concat()),
    );

    let scrape = collector.prometheus_text();
    let series = scrape
        .lines()
        .find(|line| line.starts_with("busy_total{"))
        .expect(&scrape);
    for label in labels {
        assert!(
            series.contains(&format!("{}=\"x\"", label.replace('.', "_"))),
            "{series}"
        );
    }
    for name in late {
        assert!(!series.contains(&name.replace('.', "_")), "{series}");
    }
    assert!(
        series.contains(&format!("trace_id=\"{TRACE_ID}\"")),
        "{series}"
    );
}

#[test]
fn each_request_of_each_signal_is_a_line_in_the_file() {
    let span = json!({"name": "span", "traceId": TRACE_ID, "spanId": SPAN_ID});
    let traces = json!({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]});
    let logs = json!({"resourceLogs": [{"scopeLogs": [{"logRecords": [{"eventName": "event"}]}]}]});
    let collector = Collector::start();
    post(&collector, "metrics", &counter_with_exemplar(&[]));
    post(&collector, "traces", &traces);
    post(&collector, "logs", &logs);
    post(&collector, "logs", &logs);

    let file = collector.stop();
    let signals: Vec<_> = file
        .lines()
        .map(|line| line.split('"').nth(1).unwrap())
        .collect();
    assert_eq!(
        signals,
        [
            "resourceMetrics",
            "resourceSpans",
            "resourceLogs",
            "resourceLogs"
        ]
    );
}

#[test]
fn it_listens_on_ports_chosen_earlier_until_dropped() {
    let ports = Ports::free();
    let listening = || {
        [ports.grpc_endpoint(), ports.http_endpoint()]
            .map(|endpoint| TcpStream::connect(endpoint.trim_start_matches("http://")).is_ok())
    };
    assert_eq!(listening(), [false; 2]);
    let collector = Collector::start_on(ports);
    assert_eq!(listening(), [true; 2]);
    drop(collector);
    assert_eq!(listening(), [false; 2]);
}
