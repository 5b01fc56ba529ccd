//! What the kubelet assigned against what was used, as `docs/assignment.md` gives it.

use gpuledger_tests::{
    Stage, Telemetry,
    checks::{ASSIGNED, BUSY, HELD, SHARE, assert_near},
    standins::{
        CONTAINERD_SOCKET, Container, Device, KUBELET_SOCKET, Mood, Pod, Runtime, Socket, files,
    },
    watch::{ASSIGNMENT, HOST, Window},
};

const UNBILLED: &str = "gpuledger.device.unbilled.time";
const HAMI: &str = "hami.io/vgpu-devices-allocated";

/// The runtime's socket and the kubelet's.
fn serve(stage: &Stage) -> [Socket; 2] {
    let cri = stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET);
    [cri, stage.node.serve_kubelet(KUBELET_SOCKET)]
}

fn offer_whole_cards(stage: &Stage) -> Vec<Device> {
    let cards = Vec::from_iter(stage.gpus.iter().map(|gpu| Device::gpu(&gpu.uuid)));
    stage.node.offer(cards.clone());
    cards
}

fn pod(name: &str) -> Pod {
    Pod::new("vision", name)
}

fn named(name: &str) -> [(&str, &str); 1] {
    [("k8s.pod.name", name)]
}

fn has_assigned_time(telemetry: &Telemetry, name: &str) -> bool {
    telemetry.total(&named(name), ASSIGNED, &[]) > Some(0.0)
}

/// The pod has that card and no other, and pays for that part of it.
#[track_caller]
fn assert_has(window: &Window, name: &str, uuid: &str, fraction: f64) {
    let (who, card) = (named(name), [("hw.id", uuid)]);
    window.assert_rate(&who, ASSIGNED, &card, 1.0);
    window.assert_rate(&who, ASSIGNED, &[], 1.0);
    window.assert_rate(&who, SHARE, &card, fraction);
}

#[test]
fn device_plugin_ids_resolve_whatever_the_resource_is_called() {
    let stage = Stage::with_gpus(5);
    let _sockets = serve(&stage);
    let gke = |gpu: usize| format!("nvidia{}", stage.gpus[gpu].minor);
    let shared = |n| Device::plugin("nvidia.com/gpu.shared", format!("{}::{n}", stage.uuid(1)));
    let vgpu = |n| Device::gpu(format!("{}/vgpu{n}", gke(3)));
    let whole = Device::gpu(stage.uuid(0));
    let renamed = Device::plugin("example.com/h100", stage.uuid(4));
    let offered = [whole.clone(), Device::gpu(gke(2)), renamed.clone()];
    let replicas = (0..4).map(shared).chain((0..2).map(vgpu));
    stage.node.offer(replicas.chain(offered));
    let cases = [
        (pod("whole").given(whole), 0, 1.0),
        (pod("replica").given(shared(2)), 1, 0.25),
        (pod("replicas").given(shared(0)).given(shared(3)), 1, 0.5),
        (pod("gke").given(Device::gpu(gke(2))), 2, 1.0),
        (pod("gke-shared").given(vgpu(1)), 3, 0.5),
        (pod("renamed").given(renamed), 4, 1.0),
    ];
    let _processes = cases
        .each_ref()
        .map(|(pod, gpu, _)| stage.run_pod(pod, *gpu, 0.3));
    stage.admit(&pod("network").given(Device::plugin("rdma/hca", "0")));
    let mut agent = stage.launch().start();
    agent.until("all assignments", |seen| {
        let mut names = cases.iter().map(|case| &case.0.name);
        names.all(|name| has_assigned_time(seen, name))
    });
    let window = agent.window(2.0);

    let telemetry = agent.finish();
    for (pod, gpu, fraction) in &cases {
        assert_has(&window, &pod.name, stage.uuid(*gpu), *fraction);
        assert!(
            window
                .after
                .judges(&[("container.id", pod.id())], "assigned")
        );
    }
    for (gpu, left) in [0.0, 0.25, 0.0, 0.5, 0.0].into_iter().enumerate() {
        window.assert_rate(HOST, UNBILLED, &[("hw.id", stage.uuid(gpu))], left);
    }
    assert!(!telemetry.knows(&named("network")));
    telemetry.assert_nobody_is_accused();
    assert_eq!(agent.complaints(), [""; 0]);
}

#[test]
fn mig_instances_resolve_by_uuid_by_gkes_id_and_by_profile() {
    let stage = Stage::of(
        "[[gpu]]
        instance = [
            { name = 'a', profile = '3g.40gb', id = 2, slot = 0 },
            { name = 'b', profile = '2g.20gb', id = 3, slot = 1 },
            { name = 'c', profile = '1g.10gb', id = 9, slot = 2 },
            { name = 'd', profile = '1g.10gb', id = 10, slot = 3 },
        ]
        [[gpu]]
        instance = [
            { name = 'e', profile = '4g.40gb', id = 1, slot = 0 },
            { name = 'f', profile = '1g.10gb', id = 11, slot = 1 },
            { name = 'g', profile = '1g.10gb', id = 12, slot = 2 },
        ]",
    );
    let _sockets = serve(&stage);
    let truth = stage.simulation.play();
    let mig = |gpu: usize, name| truth.gpus[gpu].mig(name);
    let [first, second] = [0, 1].map(|gpu| stage.gpus[gpu].minor);
    let plugin = |id: String| Device::plugin("nvidia.com/mig-any", id);
    let by_uuid = plugin(mig(0, "a").uuid.clone());
    let replica = |n| plugin(format!("{}::{n}", mig(0, "b").uuid));
    let gke = plugin(format!("nvidia{first}/gi9"));
    let gke_shared = |n| plugin(format!("nvidia{first}/gi10/vgpu{n}"));
    let offered = (0..2).map(replica).chain((0..4).map(gke_shared));
    stage
        .node
        .offer(offered.chain([by_uuid.clone(), gke.clone()]));
    let claim = |rest| Device::claim(rest, format!("gpu-{second}-mig-{rest}"));
    let cases = [
        ("uuid", by_uuid, 0, "a", 1.0),
        ("replica", replica(1), 0, "b", 0.5),
        ("gke", gke, 0, "c", 1.0),
        ("gke-shared", gke_shared(3), 0, "d", 0.25),
        ("claim", claim("4g40gb-5-0"), 1, "e", 1.0),
    ];
    for (name, device, ..) in &cases {
        stage.admit(&pod(name).given(device.clone()));
    }
    stage.admit(&pod("ambiguous").given(claim("1g10gb-19-4")));
    let mut agent = stage.launch().start();
    agent.until("all assignments", |seen| {
        cases.iter().all(|case| has_assigned_time(seen, case.0))
    });
    let window = agent.window(2.0);

    agent.finish();
    for (name, _, gpu, instance, part) in cases {
        let instance = mig(gpu, instance);
        let fraction = part * f64::from(instance.slices) / 7.0;
        assert_has(&window, name, stage.uuid(gpu), fraction);
        let on_it = [("gpuledger.mig.uuid", instance.uuid.as_str())];
        window.assert_rate(&named(name), ASSIGNED, &on_it, 1.0);
    }
    assert!(window.after.judges(&named("ambiguous"), "unresolved"));
    assert!(!has_assigned_time(&window.after, "ambiguous"));
}

#[test]
fn a_dra_claim_is_named_and_an_unresolved_one_is_never_unassigned() {
    let stage = Stage::with_gpus(3);
    let _sockets = serve(&stage);
    let claim = |name, gpu: usize| Device::claim(name, format!("gpu-{}", stage.gpus[gpu].minor));
    let foreign = Device::Claim {
        claim: "nic".into(),
        driver: "dra.net".into(),
        name: format!("gpu-{}", stage.gpus[2].minor),
    };
    stage.admit(&pod("foreign").given(foreign));
    let _processes = [
        stage.run_pod(&pod("alone").given(claim("own", 0)), 0, 0.4),
        stage.run_pod(&pod("left").given(claim("shared", 1)), 1, 0.1),
        stage.run_pod(&pod("right").given(claim("shared", 1)), 1, 0.1),
        stage.run_pod(&pod("lost").given(Device::claim("odd", "gpu-77")), 2, 0.2),
    ];
    let mut agent = stage.launch().start();
    agent.until("all claims", |seen| {
        let has = |name| has_assigned_time(seen, name);
        ["alone", "left", "right"].map(has) == [true; 3]
    });
    // Long enough for the kubelet to be asked twice more.
    let window = agent.window(5.0);

    let telemetry = agent.finish();
    assert_has(&window, "alone", stage.uuid(0), 1.0);
    window.assert_rate(&named("alone"), BUSY, &[], 0.4);
    assert_has(&window, "left", stage.uuid(1), 0.5);
    assert_has(&window, "right", stage.uuid(1), 0.5);
    let unresolved = [("gpuledger.assignment", "unresolved")];
    let points = window
        .after
        .current(&named("lost"), ASSIGNMENT, &unresolved);
    assert!(matches!(points[..], [point] if point.attributes.get("hw.id").is_none()));
    assert!(window.after.judges(&named("lost"), "unknown"));
    window.assert_rate(&named("lost"), BUSY, &[], 0.2);
    assert!(!telemetry.knows(&named("foreign")));
    telemetry.assert_nobody_is_accused();
}

#[test]
fn hami_pods_pay_for_their_part_of_the_card_in_the_annotation() {
    let stage = Stage::with_gpus(3);
    let _sockets = serve(&stage);
    // The kubelet's ids name a card that none of them was given.
    let slot = |gpu, n| Device::gpu(format!("{}-{n}", stage.uuid(gpu)));
    let slots = (0..3).flat_map(|gpu| (0..10).map(move |n| (gpu, n)));
    stage.node.offer(slots.map(|(gpu, n)| slot(gpu, n)));
    let granted = |name, n, gpu, mib: u32, cores: u32| {
        let grant = format!("{},NVIDIA,{mib},{cores}:;", stage.uuid(gpu));
        pod(name).annotated(HAMI, &grant).given(slot(2, n))
    };
    let quarters = [("a1", 0), ("a2", 1), ("a3", 2), ("b1", 3)];
    let _quarters = quarters.map(|(name, n)| {
        let pod = granted(name, n, 0, 4000, 25).labelled(&[("team", &name[..1])]);
        stage.run_pod(&pod, 0, 0.05 * f64::from(n))
    });
    let _by_memory = stage.run_pod(&granted("memory", 4, 1, 81_559 / 5, 0), 1, 0.9);
    let mut agent = stage.launch().args(&["--team-from", "label:team"]).start();
    agent.until("all grants", |seen| {
        let names = ["a1", "a2", "a3", "b1", "memory"];
        names.iter().all(|name| has_assigned_time(seen, name))
    });
    let window = agent.window(2.0);

    let telemetry = agent.finish();
    for (name, _) in quarters {
        assert_has(&window, name, stage.uuid(0), 0.25);
    }
    window.assert_rate(&[("gpuledger.team", "a")], SHARE, &[], 0.75);
    assert_has(&window, "memory", stage.uuid(1), 0.2);
    for (gpu, left) in [0.0, 0.8, 1.0].into_iter().enumerate() {
        window.assert_rate(HOST, UNBILLED, &[("hw.id", stage.uuid(gpu))], left);
    }
    telemetry.assert_nobody_is_accused();
}

#[test]
fn a_card_that_is_assigned_and_never_opened_has_a_row_of_zeros() {
    let stage = Stage::with_gpus(2);
    let _sockets = serve(&stage);
    let cards = offer_whole_cards(&stage);
    let mut agent = stage.launch().start();
    let began = agent.after(0.5).seconds();
    let both = pod("both").given(cards[0].clone()).given(cards[1].clone());
    let process = stage.run_pod(&both, 0, 0.25);
    let (who, untouched) = (named("both"), [("hw.id", stage.uuid(1))]);
    agent.until("its assignment", |seen| has_assigned_time(seen, "both"));
    let window = agent.window(3.0);
    window.assert_rate(&who, ASSIGNED, &[], 2.0);
    window.assert_rate(&who, SHARE, &[], 2.0);
    window.assert_rate(&who, BUSY, &[], 0.25);
    for name in [BUSY, HELD] {
        assert_eq!(
            window.after.total(&who, name, &untouched),
            Some(0.0),
            "{name}"
        );
    }
    let so_far = |name| window.after.total(&who, name, &untouched);
    let idle = so_far("gpuledger.workload.idle.duration");
    assert_near("idle duration", idle, so_far(ASSIGNED).unwrap(), 1.0);

    stage.node.remove(&both);
    let seconds = process.end();
    let ended = agent.until("its usage records", |seen| !seen.usage().is_empty());
    assert!(ended.seconds() > began + seconds);
    let telemetry = agent.finish();
    let assigned = telemetry.total(&who, ASSIGNED, &untouched);
    assert_near("assigned time", assigned, seconds, 2.5);
    let records = &telemetry.usage()[telemetry.resource(&who)];
    let record = records.iter().find(|record| record.has(&untouched));
    let recorded = record.and_then(|record| record.number(ASSIGNED));
    assert_near("its record", recorded, assigned.unwrap(), 1e-6);
}

#[test]
fn a_pod_has_its_card_before_its_container_exists_and_not_once_it_has_finished() {
    let stage = Stage::with_gpus(1);
    let _sockets = serve(&stage);
    let card = offer_whole_cards(&stage).remove(0);
    // An older kubelet lists it still, with the card that has gone to the next.
    let mut finished = pod("finished").given(card.clone());
    finished.is_finished = true;
    stage.node.put(&finished);
    let mut pulling = pod("pulling").given(card);
    pulling.containers[0].is_created = false;
    stage.admit(&pulling);
    let mut agent = stage.launch().start();
    agent.until("its assignment", |seen| has_assigned_time(seen, "pulling"));
    let waiting = agent.window(1.0);
    assert_has(&waiting, "pulling", stage.uuid(0), 1.0);
    let kind = [
        ("gpuledger.workload.kind", "pod"),
        ("service.name", "pulling"),
    ];
    waiting.after.assert_named(&named("pulling"), &kind);

    pulling.containers[0].is_created = true;
    let _process = stage.run_pod(&pulling, 0, 0.5);
    let container = [("container.id", pulling.id())];
    agent.until("its container", |seen| {
        seen.total(&container, ASSIGNED, &[]) > Some(0.0)
    });
    let running = agent.window(1.0);
    let telemetry = agent.finish();
    running.assert_rate(&container, ASSIGNED, &[], 1.0);
    // The handover neither doubles nor drops a moment.
    let [earlier, later] = [&waiting.after, &running.after]
        .map(|seen| seen.seconds() - seen.total(&named("pulling"), ASSIGNED, &[]).unwrap());
    assert_near("time without the assignment", Some(later), earlier, 0.01);
    assert!(!telemetry.knows(&named("finished")));
    telemetry.assert_nobody_is_accused();
}

#[test]
fn use_of_a_card_given_to_another_or_to_nobody_raises_one_event() {
    let stage = Stage::with_gpus(2);
    let _sockets = serve(&stage);
    let cards = offer_whole_cards(&stage);
    let mut owner = pod("owner").given(cards[0].clone());
    owner.containers.push(Container::new("sidecar"));
    stage.admit(&owner);
    let mut agent = stage.launch().start();
    let sidecar = Runtime::Containerd.scope(&owner.containers[1].id);
    let _sidecar = stage.hold(&format!("{}/{sidecar}", owner.slice()), 0, 0.0);
    let thief = pod("thief");
    let outsider = [("systemd.unit", "miner.service")];
    let culprits = [
        (named("thief"), 0, stage.run_pod(&thief, 0, 0.3)),
        (named("stray"), 1, stage.run_pod(&pod("stray"), 1, 0.0)),
        (
            outsider,
            1,
            stage.hold("system.slice/miner.service", 1, 0.0),
        ),
    ];
    agent.until("three accusations", |seen| {
        let mut all = culprits.iter();
        all.all(|(who, ..)| seen.judges(who, "unassigned"))
    });
    // Neither a second process nor more answers from the kubelet bring a second event.
    let _again = stage.run_pod(&thief, 0, 0.0);
    let window = agent.window(4.0);

    let telemetry = agent.finish();
    window.assert_rate(&named("thief"), BUSY, &[], 0.3);
    window.assert_rate(&named("thief"), SHARE, &[], 0.0);
    window.assert_rate(&named("stray"), SHARE, &[], 0.5);
    assert!(!has_assigned_time(&telemetry, "thief"));
    assert_has(&window, "owner", stage.uuid(0), 1.0);
    assert_eq!(telemetry.total(&named("owner"), BUSY, &[]), Some(0.0));
    let helper = [("k8s.container.name", "sidecar")];
    assert!(window.after.judges(&helper, "assigned"));
    let events = telemetry.accusations();
    assert_eq!(events.len(), culprits.len(), "{events:#?}");
    for (who, gpu, process) in &culprits {
        let pid = process.pid().to_string();
        let expected = [
            ("process.pid", pid.as_str()),
            ("hw.id", stage.uuid(*gpu)),
            ("gpuledger.scheduler", "kubernetes"),
        ];
        let event = events.iter().find(|event| event.resource.has(who));
        assert!(
            event.is_some_and(|it| it.attributes.has(&expected)),
            "{event:#?}"
        );
        let count = telemetry.total(who, "gpuledger.workload.unassigned_uses", &[]);
        assert_eq!(count, Some(1.0));
        let spans = telemetry.spans.iter();
        let its_own = spans.filter(|span| span.attributes.has(&expected[..1]));
        let copies = Vec::from_iter(its_own.flat_map(|span| &span.events));
        assert_eq!(copies, ["gpuledger.unassigned_use"]);
    }
}

#[test]
fn a_stale_or_incomplete_answer_accuses_nobody() {
    let stage = Stage::of(
        "[[gpu]]
        count = 2
        [[workload]]
        name = 'mps'
        cgroup = 'systemd'
        mps = 'server'
        already_running = true",
    );
    let [_cri, kubelet] = serve(&stage);
    // The kubelet does not manage the second card.
    stage.node.offer([Device::gpu(stage.uuid(0))]);
    let mut init = pod("init");
    init.containers[0].is_init = true;
    init.containers.push(Container::new("app"));
    let mut unlisted = pod("unlisted");
    unlisted.is_listed = false;
    let odd = pod("odd").given(Device::gpu("GPU-00000000-0000-4000-8000-000000000000"));
    // With no annotation, HAMi's id says nothing of the card.
    let hami = pod("hami").given(Device::gpu(format!("{}-3", stage.uuid(1))));
    let mut agent = stage.launch().start();
    let _pods = [&init, &unlisted, &odd, &hami].map(|pod| stage.run_pod(pod, 0, 0.1));
    let _outsider = stage.hold("system.slice/display.service", 1, 0.1);
    let mut innocent = Vec::from(["init", "unlisted", "odd", "hami"].map(named));
    innocent.extend(["display.service", "mps.service"].map(|it| [("systemd.unit", it)]));
    // This one shows that the kubelet has been asked since they all began.
    let _control = stage.run_pod(&pod("control"), 0, 0.0);
    agent.until("the one accusation", |seen| !seen.accusations().is_empty());

    // Its last answer lists the pod without a card, but is older than the hold.
    let later = pod("later");
    stage.admit(&later);
    let asked = kubelet.requests().len();
    agent.until("two more questions", |_| {
        kubelet.requests().len() > asked + 1
    });
    kubelet.set(Mood::Refusing);
    let _later = stage.run_pod(&later, 0, 0.1);
    innocent.push(named("later"));
    let last = agent.after(6.0);

    let telemetry = agent.finish();
    for who in &innocent {
        assert!(
            last.judges(who, "unknown"),
            "{who:?} is {:?}",
            last.verdicts(who)
        );
        assert!(!telemetry.verdicts(who).contains("unassigned"), "{who:?}");
    }
    let events = telemetry.accusations();
    let is_control = matches!(events[..], [event] if event.resource.has(&named("control")));
    assert!(is_control, "{events:#?}");
}

#[test]
fn the_kubelet_and_its_logs_are_enough_without_a_runtime() {
    let stage = Stage::with_gpus(2);
    let _kubelet = stage.node.serve_kubelet(KUBELET_SOCKET);
    let cards = offer_whole_cards(&stage);
    let [busy, idle] =
        [("busy", 0), ("idle", 1)].map(|(name, gpu)| pod(name).given(cards[gpu].clone()));
    files::kubelet_logs(stage.root(), &busy);
    files::kubelet_logs(stage.root(), &idle);
    stage.admit(&idle);
    let _processes = [
        stage.run_pod(&busy, 0, 0.5),
        stage.idle(&idle.cgroup(Runtime::Containerd), &[]),
    ];
    let mut agent = stage.launch().start();
    agent.until("both assignments", |seen| {
        has_assigned_time(seen, "busy") && has_assigned_time(seen, "idle")
    });
    let window = agent.window(1.0);

    let telemetry = agent.finish();
    for (gpu, pod) in [busy, idle].iter().enumerate() {
        assert_has(&window, &pod.name, stage.uuid(gpu), 1.0);
        telemetry.assert_named(&named(&pod.name), &[("container.id", pod.id())]);
    }
    telemetry.assert_nobody_is_accused();
}
