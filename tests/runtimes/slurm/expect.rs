//! What the export must say of each job.

use std::collections::BTreeSet;

use gpuledger_tests::{
    Telemetry,
    checks::{ASSIGNED, BUSY, HELD, SHARE},
    telemetry::{Attributes, Latest},
};

use super::jobs::Job;
use crate::watch::{assert_has, workload};

pub fn used_as_assigned<'a>(telemetry: &'a Telemetry, job: &Job) -> &'a Attributes {
    let (resource, metrics) = verified(telemetry, job);
    assert_eq!(cards_with(&metrics, BUSY), cards_of(job));
    assert!(states(telemetry, job, &job.cards[0]).contains("assigned"));
    assert_has(resource, &[("slurm.job.name", "resnet")]);
    resource
}

pub fn steps(telemetry: &Telemetry, job: &Job) {
    let resource = used_as_assigned(telemetry, job);
    assert_eq!(resource.get("slurm.array.job.id"), None);
    let spans = telemetry.spans.iter();
    let ranks: BTreeSet<_> = spans
        .filter(|span| *span.resource == *resource)
        .map(|span| ["slurm.step", "gpuledger.rank"].map(|key| span.attributes.get(key)))
        .collect();
    let expected = [["0", "0"], ["0", "1"], ["1", "0"]];
    assert_eq!(ranks, expected.map(|pair| pair.map(Some)).into());
}

pub fn array(telemetry: &Telemetry, tasks: &[Job; 2]) {
    for (job, task) in tasks.iter().zip(["5", "6"]) {
        assert_has(
            used_as_assigned(telemetry, job),
            &[
                ("slurm.array.job.id", &tasks[1].id),
                ("slurm.array.task.id", task),
            ],
        );
    }
}

pub fn idle(telemetry: &Telemetry, job: &Job) {
    let (_, metrics) = verified(telemetry, job);
    assert_eq!(cards_with(&metrics, SHARE), cards_of(job));
    for card in &job.cards {
        for name in [HELD, BUSY] {
            assert_eq!(metrics.sum(name, &[("hw.id", card)]), Some(0.0), "{name}");
        }
    }
}

pub fn the_only_trespass(telemetry: &Telemetry, job: &Job, taken: &str) {
    let (resource, metrics) = verified(telemetry, job);
    assert_eq!(cards_with(&metrics, BUSY), [taken].into());
    assert!(states(telemetry, job, taken).contains("unassigned"));
    let events = telemetry.events.iter();
    let events: Vec<_> = events
        .filter(|event| event.name == "gpuledger.unassigned_use")
        .collect();
    assert_eq!(events.len(), 1, "{events:#?}");
    assert_eq!(*events[0].resource, *resource);
    assert_has(
        &events[0].attributes,
        &[("hw.id", taken), ("gpuledger.scheduler", "slurm")],
    );
}

pub fn unverified(telemetry: &Telemetry, job: &Job) {
    let (resource, metrics) = workload(telemetry, "slurm.job.id", &job.id);
    assert_has(resource, &[("user.id", "1000"), ("user.name", "alice")]);
    // The agent may have read the environment before the job altered it.
    let account = resource.get("slurm.account");
    assert!(matches!(account, Some("vision" | "physics")), "{account:?}");
    let marks = resource.get("gpuledger.unverified").unwrap_or_default();
    for mark in ["slurm.account", "slurm.partition"] {
        assert!(marks.split(',').any(|one| one == mark), "{resource:#?}");
    }
    assert_eq!(cards_with(&metrics, ASSIGNED), cards_of(job));
    let used = cards_with(&metrics, BUSY).pop_first().unwrap();
    assert_eq!(states(telemetry, job, used), ["unknown"].into());
}

/// Requires the names and cards that the prolog recorded.
#[track_caller]
fn verified<'a>(telemetry: &'a Telemetry, job: &Job) -> (&'a Attributes, Latest<'a>) {
    let (resource, metrics) = workload(telemetry, "slurm.job.id", &job.id);
    assert_has(
        resource,
        &[
            ("gpuledger.workload.kind", "slurm_job"),
            ("service.name", &format!("slurm-{}", job.id)),
            ("gpuledger.job.id", &format!("slurm/{}", job.id)),
            ("user.id", "1000"),
            ("user.name", "alice"),
            ("slurm.account", "vision"),
            ("slurm.partition", "train"),
            ("gpuledger.team", "vision"),
        ],
    );
    assert_eq!(resource.get("gpuledger.unverified"), None, "{resource:#?}");
    assert_eq!(cards_with(&metrics, ASSIGNED), cards_of(job));
    (resource, metrics)
}

fn cards_of(job: &Job) -> BTreeSet<&str> {
    job.cards.iter().map(String::as_str).collect()
}

fn cards_with<'a>(metrics: &Latest<'a>, name: &str) -> BTreeSet<&'a str> {
    let points = metrics.points(name, &[]).into_iter();
    points
        .filter(|point| point.value > 0.0)
        .filter_map(|point| point.attributes.get("hw.id"))
        .collect()
}

/// Every value that `gpuledger.assignment` had.
fn states<'a>(telemetry: &'a Telemetry, job: &Job, card: &str) -> BTreeSet<&'a str> {
    let points = telemetry.points.iter();
    points
        .filter(|point| point.name == "gpuledger.workload.assignment" && point.value == 1.0)
        .filter(|point| point.resource.has(&[("slurm.job.id", &job.id)]))
        .filter(|point| point.attributes.has(&[("hw.id", card)]))
        .filter_map(|point| point.attributes.get("gpuledger.assignment"))
        .collect()
}
