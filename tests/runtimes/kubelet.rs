//! Assignments from a real kubelet, on a real containerd.

mod plugin;
mod standalone;

use std::{fs, time::Duration};

use gpuledger_rig::vm::{self, Machine, Software};
use gpuledger_tests::{
    Agent, Telemetry,
    agent::wait_for,
    checks::{ASSIGNED, BUSY, HELD, SHARE, assert_near},
    watch::{HOST, Wanted},
};
use serde_json::json;

use self::{
    plugin::Offer,
    standalone::{NAMESPACE, add_pod, delete_pod},
};
use crate::exports::{Window, latest, until};
use crate::node::{IMAGE_NAMES, Node, SHARED, await_hold, behind_the_back_of, hold, shared};

const WHOLE: &str = "nvidia.com/gpu";
const SLICE: &str = "nvidia.com/gpu.shared";
const UNBILLED: &str = "gpuledger.device.unbilled.time";
const IDLE_FOR: &str = "gpuledger.workload.idle.duration";
const GIVEN: &str = "$NVIDIA_VISIBLE_DEVICES";

/// Until its container exists, a pod is a workload of its own.
const CONTAINER: (&str, &str) = ("gpuledger.workload.kind", "container");
// The kubelet adds the node's name to a static pod's.
const TRAINER: Wanted = &[("k8s.pod.name", "trainer-guest"), CONTAINER];
const NOTEBOOK: Wanted = &[("k8s.pod.name", "notebook-guest"), CONTAINER];
const QUARTER: Wanted = &[("k8s.pod.name", "quarter-guest"), CONTAINER];
const HALF: Wanted = &[("k8s.pod.name", "half-guest"), CONTAINER];
const INTRUDER: Wanted = &[("k8s.pod.name", "intruder-guest"), CONTAINER];

/// The cards' UUIDs, by what the kubelet did with them.
struct Cards {
    used: String,
    idle: String,
    sliced: String,
}

#[test]
#[ignore = "slow: runs with --full"]
fn pods_are_billed_for_what_they_were_given() {
    let machine = Machine {
        software: &[Software::CONTAINERD, Software::Kubelet],
        timeout: Duration::from_secs(1200),
        ..Machine::default()
    };
    vm::run_this_test(machine, || {
        let node = Node::start(3, &["k8s.io"]);
        let resources = two_whole_cards_and_four_replicas(&node);
        let kubelet = standalone::start(&resources);
        let mut agent = node.agent(&[]);

        let cards = start_pods(&node);
        shares_follow_assignments(&agent, &cards);
        use_without_asking_is_reported(&agent, &cards);

        let before = latest(&agent);
        drop(kubelet);
        until_kubelet_is(&agent, 0.0);
        let _kubelet = standalone::start(&resources);
        until_kubelet_is(&agent, 1.0);
        a_deleted_pod_stops_paying(&agent, &cards);

        let telemetry = agent.finish();
        only_the_intruder_was_accused_and_once(&telemetry, &cards);
        logs_name_a_finished_pod_without_sockets(&node);
        the_restart_interrupted_nothing(&before, &telemetry);
    });
}

fn two_whole_cards_and_four_replicas(node: &Node) -> [(&'static str, Offer); 2] {
    let (sliced, whole) = node.gpus.split_last().unwrap();
    let whole = whole.iter().map(|gpu| (gpu.uuid.clone(), gpu.clone()));
    let replicas = (0..4).map(|n| (format!("{}::{n}", sliced.uuid), sliced.clone()));
    [(WHOLE, whole.collect()), (SLICE, replicas.collect())]
}

fn start_pods(node: &Node) -> Cards {
    let idles = format!("echo {GIVEN} >{SHARED}/notebook; exec sleep 1000000");
    add_pod("notebook", "vision", Some(json!({ WHOLE: 1 })), &idles);
    let sliced = &node.gpus[2].uuid;
    let users = [
        ("trainer", json!({ WHOLE: 1 }), GIVEN, "--busy 0.6"),
        ("quarter", json!({ SLICE: 1 }), sliced, "--busy 0.4"),
        ("half", json!({ SLICE: 2 }), sliced, ""),
    ];
    for (name, limits, gpu, options) in &users {
        add_pod(name, "nlp", Some(limits.clone()), &hold(name, gpu, options));
    }
    users.iter().for_each(|(name, ..)| await_hold(name));
    let idle = wait_for("the notebook to start", || {
        let said = fs::read_to_string(shared("notebook")).ok()?;
        said.strip_suffix('\n').map(str::to_owned)
    });
    let used = node.gpus.iter().find(|gpu| gpu.uuid != idle).unwrap();
    Cards {
        used: used.uuid.clone(),
        idle,
        sliced: sliced.clone(),
    }
}

fn on(uuid: &str) -> [(&str, &str); 1] {
    [("hw.id", uuid)]
}

fn shares_follow_assignments(agent: &Agent, cards: &Cards) {
    until(agent, "each pod's container to be assigned", |telemetry| {
        [TRAINER, NOTEBOOK, QUARTER, HALF]
            .iter()
            .all(|pod| telemetry.judges(pod, "assigned"))
    });
    let window = Window::of(agent, 11.0);
    for (pod, card, share, held, busy) in [
        (TRAINER, &cards.used, 1.0, 1.0, 0.6),
        (NOTEBOOK, &cards.idle, 1.0, 0.0, 0.0),
        (QUARTER, &cards.sliced, 0.25, 1.0, 0.4),
        (HALF, &cards.sliced, 0.5, 1.0, 0.0),
    ] {
        // On all cards, so that any on another card would show.
        window.assert_rate(pod, ASSIGNED, &[], 1.0);
        for (name, rate) in [(ASSIGNED, 1.0), (SHARE, share), (HELD, held), (BUSY, busy)] {
            window.assert_rate(pod, name, &on(card), rate);
        }
    }
    for (card, rate) in [
        (&cards.used, 0.0),
        (&cards.idle, 0.0),
        (&cards.sliced, 0.25),
    ] {
        window.assert_rate(HOST, UNBILLED, &on(card), rate);
    }
    for (pod, team) in [(TRAINER, "nlp"), (NOTEBOOK, "vision")] {
        window.after.assert_named(pod, IMAGE_NAMES);
        window.after.assert_named(
            pod,
            &[
                ("k8s.namespace.name", NAMESPACE),
                ("k8s.container.name", "main"),
                ("gpuledger.team", team),
            ],
        );
    }
}

fn use_without_asking_is_reported(agent: &Agent, cards: &Cards) {
    let script = hold("intruder", &cards.idle, "--busy 0.3");
    add_pod("intruder", "audio", None, &script);
    await_hold("intruder");
    until(agent, "the intruder to be judged", |telemetry| {
        telemetry.judges(INTRUDER, "unassigned")
    });
    let (window, card) = (Window::of(agent, 11.0), on(&cards.idle));
    window.assert_rate(INTRUDER, BUSY, &card, 0.3);
    window.assert_rate(NOTEBOOK, SHARE, &card, 1.0);
    let assigned = window.after.total(INTRUDER, ASSIGNED, &[]);
    assert_eq!(assigned.unwrap_or(0.0), 0.0);
    assert_eq!(window.after.total(NOTEBOOK, BUSY, &[]), Some(0.0));
}

#[track_caller]
fn until_kubelet_is(agent: &Agent, up: f64) {
    until(
        agent,
        &format!("source.up of the kubelet to be {up}"),
        |telemetry| {
            let series = [("gpuledger.source", "kubelet")];
            let points = telemetry.current(HOST, "gpuledger.agent.source.up", &series);
            points.iter().any(|point| point.value == up)
        },
    );
}

fn a_deleted_pod_stops_paying(agent: &Agent, cards: &Cards) {
    delete_pod("half");
    until(agent, "the deleted pod to lose its replicas", |telemetry| {
        let any_of_half = &HALF[..1];
        !telemetry.judges(any_of_half, "assigned")
            && [TRAINER, NOTEBOOK, QUARTER]
                .iter()
                .all(|pod| telemetry.judges(pod, "assigned"))
    });
    let window = Window::of(agent, 5.0);
    window.assert_rate(HOST, UNBILLED, &on(&cards.sliced), 0.75);
    window.assert_rate(QUARTER, SHARE, &[], 0.25);
    window.assert_rate(NOTEBOOK, SHARE, &[], 1.0);
    window.assert_rate(TRAINER, ASSIGNED, &[], 1.0);
}

fn only_the_intruder_was_accused_and_once(telemetry: &Telemetry, cards: &Cards) {
    let events = telemetry.accusations();
    let [event] = events[..] else {
        panic!("{events:#?}");
    };
    let expected = [
        ("hw.id", &*cards.idle),
        ("gpuledger.scheduler", "kubernetes"),
    ];
    assert!(
        event.resource.has(INTRUDER) && event.attributes.has(&expected),
        "{event:#?}"
    );
    let pid = event.attributes.get("process.pid").unwrap();
    let cgroup = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    assert!(cgroup.contains(event.resource.get("container.id").unwrap()));
    let uses = telemetry.total(&[], "gpuledger.workload.unassigned_uses", &[]);
    assert_eq!(uses, Some(1.0));
    for pod in [TRAINER, NOTEBOOK, QUARTER, HALF] {
        assert!(!telemetry.verdicts(pod).contains("unassigned"), "{pod:?}");
    }
}

/// A kubelet that has just started lists no pods for some seconds, though they run on.
fn the_restart_interrupted_nothing(before: &Telemetry, all: &Telemetry) {
    let points = all.points.iter();
    let idle = points.filter(|point| point.name == IDLE_FOR && point.resource.has(NOTEBOOK));
    let idle = Vec::from_iter(idle.map(|point| point.value));
    let seconds = all.seconds() - before.seconds();
    assert!(
        idle.is_sorted() && idle.last() > Some(&seconds),
        "the notebook was idle for {idle:.0?}"
    );
    for pod in [TRAINER, NOTEBOOK, QUARTER] {
        let [from, to] = [before, all].map(|then| then.total(pod, ASSIGNED, &[]).unwrap());
        assert_near(
            &format!("assigned time of {pod:?}"),
            Some(to - from),
            seconds,
            0.5,
        );
    }
}

fn logs_name_a_finished_pod_without_sockets(node: &Node) {
    let mut agent = node.agent(&["--no-sockets"]);
    let bundles = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";
    let count_bundles = || fs::read_dir(bundles).unwrap().count();
    behind_the_back_of(&agent, || {
        let before = count_bundles();
        let script = hold("blink", &node.gpus[2].uuid, "--for 5ms");
        add_pod("blink", "nlp", Some(json!({ SLICE: 1 })), &script);
        await_hold("blink");
        wait_for("its bundles to go", || {
            (count_bundles() <= before).then_some(())
        });
    });
    let blink = [("k8s.pod.name", "blink-guest")];
    until(&agent, "names from the node's files", |telemetry| {
        telemetry.knows(&blink) && telemetry.knows(TRAINER)
    });
    let telemetry = agent.finish();
    let names = [
        ("k8s.namespace.name", NAMESPACE),
        ("k8s.container.name", "main"),
    ];
    telemetry.assert_named(&blink, &names);
    telemetry.assert_named(TRAINER, &names);
    assert_eq!(telemetry.total(&[], ASSIGNED, &[]).unwrap_or(0.0), 0.0);
}
