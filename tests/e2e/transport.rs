//! Requests and retries, against a server that answers as no real collector would on demand.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use gpuledger_sim::{Devices, Simulation};
use gpuledger_tests::{
    Launch, Telemetry,
    agent::wait_for,
    receiver::{Receiver, Request},
    simulate,
};

use crate::{assert_one_complaint, inline};

type Received = Arc<Mutex<Vec<(Instant, Request)>>>;

/// `answer` is given the request, and how many came before it.
fn serve(answer: fn(&Request, usize) -> &'static str) -> (String, Received) {
    let received = Received::default();
    let log = received.clone();
    let receiver = Receiver::start(move |request| {
        let mut log = log.lock().unwrap();
        let answer = answer(&request, log.len());
        log.push((Instant::now(), request));
        answer.to_owned()
    });
    (receiver.endpoint, received)
}

fn one_short_job() -> Simulation {
    simulate(
        &inline("[[workload]]\nname = 'job'\nduration = '100ms'"),
        Devices::Fuse,
    )
}

fn telemetry(received: &Received) -> Telemetry {
    let lines: Vec<String> = received
        .lock()
        .unwrap()
        .iter()
        .map(|(_, request)| String::from_utf8(request.body.clone()).unwrap())
        .collect();
    Telemetry::parse(&lines.join("\n"))
}

#[test]
fn headers_are_sent_and_never_logged() {
    let (endpoint, received) = serve(|_, _| "401 Unauthorized");
    let simulation = one_short_job();
    let launch = Launch::on(&simulation)
        .to_endpoint(&format!("{endpoint}/base/?token=s3cret"))
        .env("OTEL_LOG_LEVEL", "trace");
    let mut agent = launch
        .env(
            "OTEL_EXPORTER_OTLP_HEADERS",
            "authorization=Bearer%20s3cret, x-team = a=b",
        )
        .start();
    let child_environment =
        std::fs::read(format!("/proc/{}/environ", agent.children()[0])).unwrap();
    agent.stop();
    assert_one_complaint(&agent, &["401", "OTEL_EXPORTER_OTLP_HEADERS"]);
    assert!(
        !agent.log().contains("s3cret")
            && !String::from_utf8_lossy(&child_environment).contains("s3cret")
    );
    let head = &received.lock().unwrap()[0].1.head;
    for expected in [
        "post /base/v1/metrics?token=s3cret ",
        "authorization: bearer s3cret\r",
        "x-team: a=b\r",
        "content-type: application/x-protobuf\r",
    ] {
        assert!(head.contains(expected), "{expected} is not in {head}");
    }
}

#[test]
fn a_throttled_request_is_sent_again_no_sooner_than_asked() {
    let (endpoint, received) = serve(|_, before| {
        if before == 0 {
            "429 Too Many Requests\r\nretry-after: 2"
        } else {
            "200 OK"
        }
    });
    let simulation = one_short_job();
    let mut agent = Launch::on(&simulation).to_endpoint(&endpoint).start();
    wait_for("the retry", || {
        agent.log().contains("works again").then_some(())
    });
    agent.stop();
    let received = received.lock().unwrap();
    assert_eq!(received[0].1.body, received[1].1.body);
    assert!(received[1].0 - received[0].0 >= Duration::from_secs(2));
}

#[test]
fn no_exemplar_points_at_a_span_that_was_refused_or_not_sampled() {
    for (sampler, spans_offered) in [("always_on", 1), ("always_off", 0)] {
        let (endpoint, received) = serve(|request, _| {
            if request.head.contains("/v1/traces") {
                "400 Bad Request"
            } else {
                "200 OK"
            }
        });
        let simulation = one_short_job();
        let launch = Launch::on(&simulation)
            .to_endpoint(&endpoint)
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json");
        let mut agent = launch.env("OTEL_TRACES_SAMPLER", sampler).start();
        let truth = simulation.play();
        agent.stop();
        let telemetry = telemetry(&received);
        assert_eq!(telemetry.spans.len(), spans_offered);
        assert!(
            telemetry
                .workload(truth.workload("job"))
                .0
                .values()
                .all(|point| point.exemplars.is_empty())
        );
    }
}

#[test]
fn with_an_output_file_only_signals_that_have_an_endpoint_are_pushed() {
    let (endpoint, received) = serve(|_, _| "200 OK");
    let simulation = one_short_job();
    let launch = Launch::on(&simulation).to_file().env(
        "OTEL_EXPORTER_OTLP_LOGS_ENDPOINT",
        &format!("{endpoint}/books"),
    );
    let mut agent = launch.env("OTEL_TRACES_EXPORTER", "none").start();
    simulation.play();
    agent.stop();
    assert_eq!(agent.complaints(), [""; 0]);
    let received = received.lock().unwrap();
    assert!(
        !received.is_empty()
            && received
                .iter()
                .all(|(_, request)| request.head.starts_with("post /books "))
    );
    let written = agent.telemetry();
    assert!(written.spans.is_empty() && !written.events.is_empty() && !written.points.is_empty());
}

#[test]
fn a_silent_collector_does_not_keep_the_agent_from_stopping() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let simulation = one_short_job();
    let launch =
        Launch::on(&simulation).to_endpoint(&format!("http://{}", listener.local_addr().unwrap()));
    let mut agent = launch
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "0")
        .to_file()
        .start();
    agent.stop();
    assert_one_complaint(&agent, &["did not finish", "collector"]);
    assert!(
        !agent.telemetry().points.is_empty(),
        "the file does not wait for the collector"
    );
}
