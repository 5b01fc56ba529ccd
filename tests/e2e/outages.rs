//! A runtime or kubelet that is away, slow or wrong costs names for a while, and nothing else.

use std::{collections::BTreeSet, sync::Arc, thread, time::Duration};

use gpuledger_rig::Collector;
use gpuledger_tests::{
    Stage, Telemetry,
    agent::wait_for,
    checks::{ASSIGNED, BUSY, CALLS, DEVICE_BUSY, ENERGY, HELD, SHARE, assert_near},
    prometheus::Prometheus,
    standins::{
        CONTAINERD_SOCKET, DOCKER_SOCKET, Device, KUBELET_SOCKET, Mood, Pod, Runtime,
        docker::{self, Container},
    },
    watch::{HOST, OBSERVED},
};

const UP: &str = "gpuledger.agent.source.up";
const SOURCE: &str = "gpuledger.source";

fn is_up(telemetry: &Telemetry, source: &str) -> bool {
    let points = telemetry.current(HOST, UP, &[(SOURCE, source)]);
    matches!(points[..], [point] if point.value == 1.0)
}

fn is_down(telemetry: &Telemetry, source: &str, reason: &str) -> bool {
    let series = [(SOURCE, source), ("gpuledger.reason", reason)];
    matches!(telemetry.current(HOST, UP, &series)[..], [point] if point.value == 0.0)
}

/// `None` is a crash and a restart.
fn names_are_late_and_nothing_is_lost(mood: Option<Mood>, reason: &str) {
    const SOURCES: [&str; 3] = ["cri", "docker", "kubelet"];
    // On a card of its own, a process's busy time does not depend on whom the samples name.
    let stage = Stage::with_gpus(3);
    let containers = ["early", "late"].map(Container::new);
    let serve = || {
        [
            stage.node.serve_cri(Runtime::CriO, "run/crio/crio.sock"),
            docker::serve(&stage.root().join(DOCKER_SOCKET), &containers),
            stage.node.serve_kubelet(KUBELET_SOCKET),
        ]
    };
    let mut sockets = Vec::from(serve());
    let mut agent = stage.launch().start();
    let start = |container: &Container, gpus: [usize; 2]| {
        let pod = Pod::new("vision", &container.name);
        stage.admit(&pod);
        [
            stage.hold(&pod.cgroup(Runtime::CriO), gpus[0], 0.2),
            stage.hold(&container.cgroup(), gpus[1], 0.2),
        ]
    };
    let names = |name| [[("k8s.pod.name", name)], [("container.name", name)]];
    let _early = start(&containers[0], [0, 0]);
    agent.until("the first names", |seen| {
        names("early").iter().all(|who| seen.knows(who))
    });

    match mood {
        Some(mood) => sockets.iter().for_each(|socket| socket.set(mood)),
        None => sockets.clear(),
    }
    let late = start(&containers[1], [1, 2]);
    let during = agent.until(reason, |seen| {
        SOURCES.iter().all(|source| is_down(seen, source, reason))
            && seen.total(&[], "gpuledger.workload.processes", &[]) == Some(4.0)
    });
    assert!(names("late").iter().all(|who| !during.knows(who)));
    match mood {
        Some(_) => sockets.iter().for_each(|socket| socket.set(Mood::Well)),
        None => sockets.extend(serve()),
    }
    agent.until("the late names", |seen| {
        names("late").iter().all(|who| seen.knows(who))
            && SOURCES.iter().all(|source| is_up(seen, source))
    });
    let held = late.map(|process| process.end());
    agent.until("their usage records", |seen| seen.usage().len() == 2);

    let telemetry = agent.finish();
    for (who, seconds) in names("late").iter().zip(held) {
        let total = |name| telemetry.total(who, name, &[]);
        assert_near("held time", total(HELD), seconds, 0.5);
        assert_near("busy time", total(BUSY), 0.2 * seconds, 0.1);
        let service = telemetry.resource(who).get("service.name");
        assert!(service.unwrap().starts_with("container-"), "{service:?}");
    }
    let card = [("hw.id", stage.uuid(0))];
    let ticks = telemetry
        .points
        .iter()
        .filter(|it| it.name == OBSERVED && it.attributes.has(&card));
    let times = Vec::from_iter(ticks.map(|point| point.time));
    let gap = times.windows(2).map(|pair| pair[1] - pair[0]).max();
    assert!(gap < Some(3_000_000_000), "no export for {gap:?} ns");
    for source in SOURCES {
        let series = [(SOURCE, source)];
        let failures = telemetry.total(HOST, "gpuledger.agent.source.failures", &series);
        assert!(failures >= Some(1.0), "{source} has {failures:?} failures");
    }
    let complaints = agent.complaints();
    for socket in ["crio.sock", "docker.sock", "kubelet.sock"] {
        let about_it = complaints.iter().filter(|line| line.contains(socket));
        assert_eq!(about_it.count(), 1, "{socket} in {complaints:#?}");
    }
}

#[test]
fn a_source_that_fails_costs_only_names_and_says_why() {
    let troubles = [
        (Some(Mood::Slow(Duration::MAX)), "timeout"),
        (None, "unreachable"),
        (Some(Mood::Refusing), "refused"),
        (Some(Mood::Garbled), "nonsense"),
        (Some(Mood::Oversize), "nonsense"),
    ];
    // They mostly wait, so several can share the machine.
    for some in troubles.chunks(3) {
        thread::scope(|scope| {
            for &(mood, reason) in some {
                let check = move || names_are_late_and_nothing_is_lost(mood, reason);
                let named = thread::Builder::new().name(format!("{mood:?}"));
                named.spawn_scoped(scope, check).unwrap();
            }
        });
    }
}

#[test]
fn a_6_mib_reply_is_read_and_an_absent_kubelet_changes_no_total() {
    let stage = Stage::with_gpus(2);
    let cards = [0, 1].map(|gpu| Device::gpu(stage.uuid(gpu)));
    stage.node.offer(cards.clone());
    // Other plugins hand out devices by the thousand. These come first in the reply.
    let mut crowd = Pod::new("storage", "crowd");
    let device = |n| Device::plugin("example.com/memory", format!("{n:01000}"));
    crowd.containers[0].devices = (0..(6 << 20) / 1000).map(device).collect();
    stage.admit(&crowd);
    let [old, new] = [("old", 0), ("new", 1)]
        .map(|(name, gpu)| Pod::new("vision", name).given(cards[gpu].clone()));
    let serve = || {
        let cri = stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET);
        [cri, stage.node.serve_kubelet(KUBELET_SOCKET)]
    };
    let sockets = serve();
    let _old = stage.run_pod(&old, 0, 0.5);
    let mut agent = stage.launch().start();
    let [old_one, new_one] = [&old, &new].map(|pod| [("k8s.pod.uid", pod.uid.as_str())]);
    agent.until("the first pod", |seen| seen.judges(&old_one, "assigned"));

    sockets.into_iter().for_each(|socket| socket.shut_down());
    let process = stage.run_pod(&new, 1, 0.3);
    agent.until("the new pod, by its uid", |seen| {
        is_down(seen, "kubelet", "unreachable") && seen.judges(&new_one, "unknown")
    });
    let away = agent.window(2.0);
    away.after.assert_named(&new_one, &[("k8s.pod.name", "")]);
    away.assert_rate(&old_one, ASSIGNED, &[], 1.0);
    away.assert_rate(&old_one, BUSY, &[], 0.5);
    away.assert_rate(&new_one, BUSY, &[], 0.3);
    away.assert_rate(&new_one, SHARE, &[], 1.0);

    let _sockets = serve();
    let named = [("k8s.pod.name", "new"), ("container.id", new.id())];
    agent.until("its name", |seen| seen.judges(&named, "assigned"));
    let seconds = process.end();
    agent.after(2.0);
    let telemetry = agent.finish();
    telemetry.assert_named(&old_one, &[("k8s.pod.name", "old")]);
    let total = |name| telemetry.total(&new_one, name, &[]);
    assert_near("held time", total(HELD), seconds, 0.5);
    assert_near("busy time", total(BUSY), 0.3 * seconds, 0.03 * seconds);
    assert!(!telemetry.knows(&[("k8s.pod.name", "crowd")]));
    telemetry.assert_nobody_is_accused();
}

#[test]
fn a_late_name_neither_doubles_nor_loses_a_total_in_prometheus() {
    const BUSY_SERIES: &str = "gpuledger_workload_busy_time_seconds_total";
    let collector = Arc::new(Collector::start());
    let prometheus = Prometheus::scraping(&collector);
    let stage = Stage::with_gpus(2);
    let cri = stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET);
    cri.set(Mood::Refusing);
    let launch = stage.launch().to_endpoint(&collector.http_endpoint());
    let mut agent = launch
        .args(&["--team-from", "label:team,namespace"])
        .start();
    let pods = ["ended", "running"].map(|name| Pod::new("ml", name).labelled(&[("team", "a")]));
    let [ended, running] = [0, 1].map(|n| stage.run_pod(&pods[n], n, 0.4));
    let busy_of = |pod: &Pod| format!("{BUSY_SERIES}{{instance=~'.*{}.*'}}", pod.id());
    for pod in &pods {
        wait_for("its busy time in Prometheus", || {
            let query = format!("sum({}) > 0.4", busy_of(pod));
            prometheus.query(&query).pop()
        });
    }
    let first_seconds = ended.end();
    let before = agent.until("a usage record", |seen| seen.usage().len() == 1);
    let in_team = [("gpuledger.team", "a")];
    assert!(!before.knows(&in_team));

    cri.set(Mood::Well);
    agent.until("both names", |seen| seen.resources(&in_team).len() == 2);
    let seconds = [first_seconds, running.end()];
    agent.until("both usage records", |seen| seen.usage().len() == 2);
    let telemetry = agent.finish();

    for (pod, seconds) in pods.iter().zip(seconds) {
        let who = [("k8s.pod.name", pod.name.as_str())];
        let total = |name| telemetry.total(&who, name, &[]).unwrap();
        assert_near("busy time", Some(total(BUSY)), 0.4 * seconds, 0.3);
        let resource = telemetry.resource(&who);
        let records = &telemetry.usage()[resource];
        for name in [BUSY, HELD, SHARE, ENERGY, CALLS] {
            let recorded = records.iter().filter_map(|record| record.number(name));
            assert_near(name, Some(recorded.sum()), total(name), 1e-6);
        }
        // A reader keeps the latest record, so that one must have the name.
        let mut events = telemetry.events.iter();
        let last = events.rfind(|event| *event.resource == *resource).unwrap();
        assert!(last.sent_with.has(&who) && last.sent_with.has(&in_team));
    }

    let in_export = telemetry.total(&in_team, BUSY, &[]).unwrap();
    let device = telemetry.total(HOST, DEVICE_BUSY, &[]);
    assert_near("the device's busy time", device, in_export, 0.2);
    let value = |query: &str| prometheus.query(query).pop().map(|(_, value)| value);
    wait_for("the last export in Prometheus", || {
        value(&format!("sum({BUSY_SERIES})")).filter(|&sum| sum >= in_export - 1e-6)
    });
    // Over all time, so a series that was replaced by another would count twice.
    let ever = format!("max_over_time({BUSY_SERIES}[10m])");
    assert_near(&ever, value(&format!("sum({ever})")), in_export, 1e-6);
    let team = "on (job, instance) group_left target_info{gpuledger_team='a'}";
    let by_team = format!("sum({} * {team})", busy_of(&pods[1]));
    let expected = telemetry.total(&[("k8s.pod.name", "running")], BUSY, &[]);
    assert_near(&by_team, value(&by_team), expected.unwrap(), 1e-6);
    let series = prometheus.query(&ever);
    let keys = series
        .iter()
        .map(|(it, _)| (it.get("job"), it.get("instance")));
    assert_eq!(BTreeSet::from_iter(keys).len(), pods.len(), "{series:#?}");
}

/// The collector takes `target_info` from any one of a workload's series, and keeps those that are
/// no longer sent. So it takes many pods to see whether each has its name there.
#[test]
fn a_late_name_reaches_target_info_for_pods_that_have_ended() {
    const PODS: usize = 64;
    let collector = Collector::start();
    let stage = Stage::with_gpus(1);
    let cri = stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET);
    cri.set(Mood::Refusing);
    let mut agent = stage
        .launch()
        .to_endpoint(&collector.http_endpoint())
        .start();
    let start = |n| stage.run_pod(&Pod::new("ml", &format!("pod-{n}")), 0, 0.0);
    let processes = Vec::from_iter((0..PODS).map(start));
    agent.until("all pods", |seen| {
        seen.current(&[], "gpuledger.workload.idle.duration", &[])
            .len()
            == PODS
    });
    for process in processes {
        process.end();
    }
    agent.until("their usage records", |seen| seen.usage().len() == PODS);
    cri.set(Mood::Well);
    let named = [("k8s.namespace.name", "ml")];
    agent.until("their names", |seen| seen.resources(&named).len() == PODS);
    let telemetry = agent.finish();

    let scrape = collector.prometheus_text();
    let is_named = |line: &&str| line.starts_with("target_info{") && line.contains("k8s_pod_name=");
    let latest = telemetry.latest();
    let points = latest.values().flat_map(|metrics| metrics.0.values());
    let stale = points.filter(|point| point.sent_with != point.resource);
    assert_eq!(
        scrape.lines().filter(is_named).count(),
        PODS,
        "these were last sent without the name: {:#?}",
        BTreeSet::from_iter(stale.map(|point| &point.name))
    );
}
