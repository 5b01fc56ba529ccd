//! What must hold of any export, and how an export is compared with the simulator's truth.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use gpuledger_sim::{
    Truth,
    scenario::Style,
    truth::{Exit, Workload},
};

use crate::telemetry::{Attributes, Latest, Point, Span, Telemetry};

pub const BUSY: &str = "gpuledger.workload.busy.time";
pub const HELD: &str = "gpuledger.workload.held.time";
pub const SHARE: &str = "gpuledger.workload.share.time";
pub const ASSIGNED: &str = "gpuledger.workload.assigned.time";
pub const IDLE: &str = "gpuledger.workload.idle.time";
pub const MEMORY_TIME: &str = "gpuledger.workload.memory.time";
pub const ENERGY: &str = "gpuledger.workload.energy";
pub const MEMORY: &str = "gpuledger.workload.memory.usage";
pub const CALLS: &str = "gpuledger.workload.driver.calls";
pub const DURATION: &str = "gpuledger.workload.driver.duration";
pub const DEVICE_BUSY: &str = "gpuledger.device.busy.time";

#[track_caller]
pub fn assert_near(what: &str, found: Option<f64>, expected: f64, tolerance: f64) {
    assert!(
        found.is_some_and(|found| (found - expected).abs() <= tolerance),
        "{what}: {found:?}, not {expected} ± {tolerance}"
    );
}

/// A card that is passed through goes by its PCI address.
pub fn as_the_host_names_it(mut truth: Truth) -> Truth {
    for gpu in truth.gpus.iter_mut().filter(|gpu| !gpu.is_listed) {
        let uuid = std::mem::replace(&mut gpu.uuid, format!("PCI-{}", gpu.pci_address));
        for Workload { gpus, .. } in &mut truth.workloads {
            if let Some(used) = gpus.remove(&uuid) {
                gpus.insert(gpu.uuid.clone(), used);
            }
        }
    }
    truth
}

/// The design's promises that need no truth to check.
pub fn assert_promises(telemetry: &Telemetry) {
    assert_adds_up(telemetry);
    assert_names_are_only_added(telemetry);
    assert_counters_rise_from_zero(telemetry);
    assert_exemplars_resolve(telemetry);
    assert!(
        telemetry
            .points
            .iter()
            .all(|point| point.attributes.get("process.pid").is_none())
    );
    let resources: BTreeSet<&Attributes> = telemetry
        .points
        .iter()
        .map(|point| &*point.resource)
        .collect();
    let others = telemetry
        .spans
        .iter()
        .map(|span| &span.resource)
        .chain(telemetry.events.iter().map(|event| &event.resource));
    for resource in others {
        assert!(
            resources.contains(&**resource),
            "no metrics have the Resource {resource:?}"
        );
    }
}

/// A Resource may gain attributes, but none changes or goes, and `service.*` is whole at once.
fn assert_names_are_only_added(telemetry: &Telemetry) {
    let points = telemetry.points.iter();
    let points = points.map(|point| ("metrics", &point.sent_with, &point.resource));
    let spans = telemetry.spans.iter();
    let spans = spans.map(|span| ("spans", &span.sent_with, &span.resource));
    let events = telemetry.events.iter();
    let events = events.map(|event| ("events", &event.sent_with, &event.resource));
    // Each signal has its own queue, so only its own order counts.
    let mut last = BTreeMap::new();
    for (signal, sent, all) in points.chain(spans).chain(events) {
        let before = last.insert((signal, sent.instance()), sent);
        if before.is_some_and(|before| Rc::ptr_eq(before, sent)) {
            continue;
        }
        assert!(
            before.is_none_or(|before| sent.includes(before)),
            "in {signal}, {before:?} became {sent:?}"
        );
        let mut service = all.0.keys().filter(|key| key.starts_with("service."));
        assert!(
            all.includes(sent) && service.all(|key| sent.0.contains_key(key)),
            "in {signal}, {sent:?} disagrees with {all:?}"
        );
    }
}

/// Returns how many balances there were.
pub fn assert_adds_up(telemetry: &Telemetry) -> usize {
    let mut balances: BTreeMap<(u64, &str, &str), (f64, Option<f64>)> = BTreeMap::new();
    for point in &telemetry.points {
        let (quantity, is_total) = match point.name.as_str() {
            DEVICE_BUSY => ("busy", true),
            BUSY
            | "gpuledger.device.ended.busy.time"
            | "gpuledger.device.unattributed.busy.time" => ("busy", false),
            "gpuledger.device.observed.time" => ("wall", true),
            SHARE | "gpuledger.device.ended.share.time" | "gpuledger.device.unbilled.time" => {
                ("wall", false)
            }
            "hw.energy" => ("energy", true),
            ENERGY | "gpuledger.device.ended.energy" | "gpuledger.device.unattributed.energy" => {
                ("energy", false)
            }
            _ => continue,
        };
        let gpu = point.attributes.get("hw.id").expect("a GPU");
        let (parts, total) = balances.entry((point.time, gpu, quantity)).or_default();
        if is_total {
            assert!(
                total.replace(point.value).is_none(),
                "{point:?} is repeated"
            );
        } else {
            *parts += point.value;
        }
    }
    for (key, (parts, total)) in &balances {
        assert_near(
            &format!("the parts of {key:?}"),
            Some(*parts),
            total.unwrap_or(0.0),
            1e-6,
        );
    }
    balances
        .values()
        .filter(|(_, total)| total.is_some())
        .count()
}

fn assert_counters_rise_from_zero(telemetry: &Telemetry) {
    let mut last: BTreeMap<_, &Point> = BTreeMap::new();
    for point in telemetry
        .points
        .iter()
        .filter(|point| point.is_counter && !point.is_delta)
    {
        assert!(point.start <= point.time, "{point:?}");
        match last.insert(
            (&point.resource, &point.name, &point.attributes, point.start),
            point,
        ) {
            None => assert_eq!(point.value, 0.0, "{point:?} has no zero before it"),
            Some(before) => {
                let is_later = point.time / 1_000_000 > before.time / 1_000_000;
                assert!(
                    is_later && point.value >= before.value,
                    "{point:?} follows {before:?}"
                );
            }
        }
    }
}

fn assert_exemplars_resolve(telemetry: &Telemetry) {
    let spans: BTreeMap<_, &Span> = telemetry
        .spans
        .iter()
        .map(|span| (&span.ids, span))
        .collect();
    assert_eq!(
        spans.len(),
        telemetry.spans.len(),
        "two spans share their ids"
    );
    for point in &telemetry.points {
        for ids in &point.exemplars {
            let span = spans
                .get(ids)
                .unwrap_or_else(|| panic!("{point:?} points at no span"));
            assert!(
                span.line < point.line && span.resource == point.resource,
                "{point:?} points at {span:?}"
            );
        }
    }
}

/// What must be exact: who appears, every call, every process's span and exit, and that the
/// usage records agree with the metrics.
pub fn assert_exact(telemetry: &Telemetry, truth: &Truth) {
    let (latest, usage) = (telemetry.latest(), telemetry.usage());
    let users: Vec<&Workload> = truth
        .workloads
        .iter()
        .filter(|workload| workload.style != Style::Bystander)
        .collect();
    for resource in latest.keys().filter(|resource| resource.is_workload()) {
        assert!(
            users.iter().any(|workload| resource.is(workload)),
            "{resource:?} never touched the driver"
        );
    }
    for workload in users {
        let found = latest.iter().find(|(resource, _)| resource.is(workload));
        let (resource, metrics) = found.unwrap_or_else(|| panic!("{} is missing", workload.name));
        assert_calls(metrics, workload);
        assert_spans(&telemetry.spans_of(workload), workload);
        let held: BTreeSet<_> = metrics
            .points(HELD, &[])
            .iter()
            .map(|point| point.attributes.get("hw.id").unwrap())
            .collect();
        assert_eq!(
            held,
            workload.gpus.keys().map(String::as_str).collect(),
            "the GPUs of {}",
            workload.name
        );
        for name in [BUSY, HELD, ENERGY, CALLS, SHARE, IDLE, MEMORY_TIME] {
            let recorded: f64 = usage[resource]
                .iter()
                .filter_map(|record| record.number(name))
                .sum();
            assert_near(
                &format!("{name} in {}'s usage", workload.name),
                Some(recorded),
                metrics.sum(name, &[]).unwrap_or(0.0),
                1e-6,
            );
        }
    }
    for point in telemetry.host().points("gpuledger.agent.dropped", &[]) {
        let is_nvml_garbage = point.attributes.has(&[("gpuledger.item", "nvml_sample")]);
        assert!(point.value == 0.0 || is_nvml_garbage, "{point:?}");
    }
}

fn assert_calls(metrics: &Latest, workload: &Workload) {
    let found = metrics.points(CALLS, &[]).into_iter().map(
        |Point {
             attributes, value, ..
         }| {
            let operation = attributes
                .get("gpuledger.driver.operation")
                .expect("an operation");
            (
                (
                    operation,
                    attributes.get("hw.id"),
                    attributes.get("error.type"),
                ),
                *value as u64,
            )
        },
    );
    let expected = workload.calls.iter().map(|calls| {
        (
            (
                &*calls.operation,
                calls.gpu.as_deref(),
                calls.error.as_deref(),
            ),
            calls.count,
        )
    });
    assert_eq!(
        found.collect::<BTreeMap<_, _>>(),
        expected.collect(),
        "the calls of {}",
        workload.name
    );
    assert_eq!(
        metrics.sum(DURATION, &[]).unwrap_or(0.0),
        workload.total_calls() as f64
    );
}

fn assert_spans(spans: &[&Span], workload: &Workload) {
    if workload.style == Style::Monitor {
        return assert!(
            spans.is_empty(),
            "the monitor {} has {spans:?}",
            workload.name
        );
    }
    let exits = spans.iter().filter_map(|span| {
        assert_eq!(span.name, "gpu.process");
        let number = |key| span.attributes.number(key).map(|number| number as i32);
        let exit = number("process.exit.code")
            .map(Exit::Code)
            .or(number("gpuledger.exit.signal").map(Exit::Signal))?;
        assert_eq!(span.is_error, exit != Exit::Code(0));
        Some((number("process.pid").expect("a pid") as u32, exit))
    });
    let expected = workload
        .processes
        .iter()
        .map(|process| (process.pid, process.exit));
    assert_eq!(
        exits.collect::<BTreeMap<_, _>>(),
        expected.collect(),
        "the exits of {}",
        workload.name
    );
    let calls: f64 = spans
        .iter()
        .filter_map(|span| span.attributes.number(CALLS))
        .sum();
    assert_eq!(
        calls,
        workload.total_calls() as f64,
        "the calls in {}'s spans",
        workload.name
    );
}

/// Busy time and energy against what the driver's samples and counter say.
pub fn assert_amounts(telemetry: &Telemetry, truth: &Truth) {
    let host = telemetry.host();
    for gpu in &truth.gpus {
        let on_it = [("hw.id", gpu.uuid.as_str())];
        assert_near(
            "the device's busy time",
            host.sum(DEVICE_BUSY, &on_it),
            gpu.sampled_busy_seconds,
            0.005 * gpu.sampled_busy_seconds + 0.001,
        );
        let energy = host.points("hw.energy", &on_it)[0];
        let idle_joules = gpu.idle_watts * (energy.time - energy.start) as f64 / 1e9;
        // The first reading comes a little after the start, and the counter moves in steps.
        assert_near(
            "the device's energy",
            Some(energy.value),
            idle_joules + gpu.active_joules,
            2.0 * gpu.idle_watts,
        );

        let users: Vec<_> = truth
            .workloads
            .iter()
            .filter_map(|workload| Some((workload, workload.gpus.get(&gpu.uuid)?)))
            .collect();
        for (workload, expected) in users.iter().filter(|(_, usage)| usage.held_seconds > 2.0) {
            let metrics = telemetry.workload(workload);
            // On a shared card the rows are rounded to whole percent, poll by poll.
            let busy = expected.sampled_busy_seconds;
            let tolerance = if users.len() == 1 {
                0.02 * busy
            } else {
                0.02 * truth.seconds
            };
            assert_near(
                &format!("{}'s busy time", workload.name),
                metrics.sum(BUSY, &on_it),
                busy,
                tolerance,
            );
        }
    }
}
