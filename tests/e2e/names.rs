//! The names of pods, containers, machines and users, as `docs/names.md` gives them.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::chown, net::UnixListener},
    path::Path,
    process::Command,
    thread,
};

use gpuledger_tests::{
    Stage,
    checks::{ASSIGNED, HELD, SHARE},
    standins::{
        CONTAINERD_SOCKET, DOCKER_SOCKET, Device, KUBELET_SOCKET, Pod, Runtime, containerd,
        docker::{self, Container},
        files,
    },
    watch::{ASSIGNMENT, Wanted},
};

const POD_IMAGE: [(&str, &str); 2] = [
    ("container.image.name", "registry.example:5000/ml/torch"),
    ("container.image.tags", "2.4"),
];
const IMAGE: [(&str, &str); 2] = [
    ("container.image.name", "nvcr.io/nvidia/pytorch"),
    ("container.image.tags", "24.05-py3"),
];
const USER_SLICE: &str = "user.slice/user-1000.slice/user@1000.service/user.slice";

fn pod_names(pod: &Pod) -> [(&str, &str); 6] {
    [
        ("service.name", &pod.name),
        ("service.namespace", &pod.namespace),
        ("k8s.pod.name", &pod.name),
        ("k8s.namespace.name", &pod.namespace),
        ("k8s.pod.uid", &pod.uid),
        ("k8s.container.name", "main"),
    ]
}

fn by_id(id: &str) -> [(&str, &str); 1] {
    [("container.id", id)]
}

/// Gives a user all from `top` down to `path`.
fn give(top: &Path, path: &Path, user: u32) {
    for part in path.ancestors().filter(|part| part.starts_with(top)) {
        chown(part, Some(user), Some(user)).unwrap();
    }
}

fn a_pod_is_named_and_assigned(runtime: Runtime, cri: &str, kubelet_root: &str) {
    let stage = Stage::with_gpus(1);
    // Docker's containerd takes the first place, and serves no CRI.
    let _dockers = (cri != CONTAINERD_SOCKET)
        .then(|| containerd::serve(&stage.root().join(CONTAINERD_SOCKET), "moby", &[]));
    let sockets = [
        stage.node.serve_cri(runtime, cri),
        stage
            .node
            .serve_kubelet(&format!("{kubelet_root}/pod-resources/kubelet.sock")),
    ];
    stage.node.offer([Device::gpu(stage.uuid(0))]);
    stage.admit(&Pod::new("kube-system", "bystander"));
    let mut agent = stage.launch().args(&["--labels", "team,absent"]).start();
    let pod = Pod::new("vision", "notebook")
        .labelled(&[("team", "a")])
        .given(Device::gpu(stage.uuid(0)));
    stage.admit(&pod);
    let _process = stage.hold(&pod.cgroup(runtime), 0, 0.5);
    let who = by_id(pod.id());
    agent.until("its assignment", |seen| {
        seen.judges(&who, "assigned") && seen.total(&who, HELD, &[]) > Some(0.0)
    });

    let telemetry = agent.finish();
    telemetry.assert_named(&who, &pod_names(&pod));
    telemetry.assert_named(&who, &POD_IMAGE);
    let labels = [("k8s.pod.label.team", "a"), ("k8s.pod.label.absent", "")];
    telemetry.assert_named(&who, &labels);
    assert!(!telemetry.knows(&[("k8s.pod.name", "bystander")]));
    assert_eq!(agent.complaints(), [""; 0]);
    for request in sockets.iter().flat_map(|socket| socket.requests()) {
        let method = request.rsplit('/').next().unwrap();
        let is_query = ["Get", "List", "Version"].map(|verb| method.starts_with(verb));
        assert!(
            is_query.contains(&true) || method.ends_with("Status"),
            "{request}"
        );
    }
}

#[test]
fn pods_are_named_on_each_distribution_without_configuration() {
    use Runtime::{Containerd, CriDockerd, CriO};
    const USUAL: &str = "var/lib/kubelet";
    let distributions = [
        (Containerd, CONTAINERD_SOCKET, USUAL),
        (Containerd, "run/k3s/containerd/containerd.sock", USUAL),
        (Containerd, "run/k0s/containerd.sock", "var/lib/k0s/kubelet"),
        (
            Containerd,
            "var/snap/microk8s/common/run/containerd.sock",
            "var/snap/microk8s/common/var/lib/kubelet",
        ),
        (CriO, "run/crio/crio.sock", USUAL),
        (CriDockerd, "run/cri-dockerd.sock", USUAL),
    ];
    // They mostly wait, so several can share the machine.
    for some in distributions.chunks(3) {
        thread::scope(|scope| {
            for &(runtime, cri, kubelet) in some {
                let check = move || a_pod_is_named_and_assigned(runtime, cri, kubelet);
                let named = thread::Builder::new().name(cri.into());
                named.spawn_scoped(scope, check).unwrap();
            }
        });
    }
}

#[test]
fn a_pods_labels_give_its_owner_team_and_job() {
    const OWNERS: [&str; 4] = [
        "k8s.deployment.name",
        "k8s.statefulset.name",
        "k8s.daemonset.name",
        "k8s.job.name",
    ];
    const TEAM: &str = "gpuledger.team";
    const JOB: &str = "gpuledger.job.id";
    let cases: [(&str, &str, Wanted, Wanted); 8] = [
        (
            "vision-dev",
            "web-api-7d4b9c8f6d-x2k9p",
            &[("pod-template-hash", "7d4b9c8f6d")],
            &[(OWNERS[0], "web-api"), (TEAM, "vision"), (JOB, "")],
        ),
        (
            "vision-dev",
            "vector-db-12",
            &[
                ("statefulset.kubernetes.io/pod-name", "vector-db-12"),
                ("controller-revision-hash", "vector-db-6b8f9d7c54"),
                ("team", "search"),
            ],
            &[(OWNERS[1], "vector-db"), (TEAM, "search")],
        ),
        (
            "ops",
            "gpu-burn-q7x4z",
            &[
                ("controller-revision-hash", "5c6d7f8b9"),
                ("pod-template-generation", "3"),
            ],
            &[(OWNERS[2], "gpu-burn"), (TEAM, "ops")],
        ),
        (
            "nlp",
            "tune-3-b5n8w",
            &[
                ("batch.kubernetes.io/job-name", "tune"),
                ("job-name", "tune"),
            ],
            &[(OWNERS[3], "tune"), (JOB, "job/nlp/tune")],
        ),
        (
            "nlp",
            "llm-workers-0-1-m4c7t",
            &[
                ("batch.kubernetes.io/job-name", "llm-workers-0"),
                ("jobset.sigs.k8s.io/jobset-name", "llm"),
            ],
            &[(OWNERS[3], "llm-workers-0"), (JOB, "jobset/nlp/llm")],
        ),
        (
            "nlp",
            "bert-worker-1",
            &[
                ("training.kubeflow.org/job-name", "bert"),
                ("training.kubeflow.org/replica-type", "worker"),
            ],
            &[(JOB, "kubeflow/nlp/bert")],
        ),
        (
            "rl",
            "agents-gpu-worker-z9d2f",
            &[("ray.io/cluster", "agents"), ("team", "vision-dev")],
            &[(JOB, "ray/rl/agents"), (TEAM, "vision")],
        ),
        // A name that only looks like a Deployment's.
        ("rl", "bare-7d4b9c8f6d-x2k9p", &[], &[(JOB, "")]),
    ];
    let stage = Stage::with_gpus(1);
    let _cri = stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET);
    let settings = "[team]\nfrom = ['label:team', 'namespace']\nrename = { vision-dev = 'vision' }";
    let file = files::write(stage.root(), "gpuledger.toml", settings);
    let flags = ["--config", file.to_str().unwrap()];
    let mut agent = stage.launch().args(&flags).start();
    let _processes = cases.map(|(namespace, name, labels, _)| {
        stage.run_pod(&Pod::new(namespace, name).labelled(labels), 0, 0.0)
    });
    agent.until("all pods", |seen| {
        seen.resources(&POD_IMAGE).len() == cases.len()
    });

    let telemetry = agent.finish();
    for (_, name, _, expected) in cases {
        let who = [("k8s.pod.name", name)];
        telemetry.assert_named(&who, expected);
        let others = OWNERS.iter().filter(|&&key| key != expected[0].0);
        telemetry.assert_named(&who, &Vec::from_iter(others.map(|&key| (key, ""))));
        // A label that decides the team is exported only if it is listed too.
        telemetry.assert_named(&who, &[("k8s.pod.label.team", "")]);
    }
}

#[test]
fn containers_are_named_under_docker_compose_podman_and_nerdctl() {
    const ACCESS: &str = "gpuledger.gpu.access";
    const UNVERIFIED: &str = "gpuledger.unverified";
    let stage = Stage::with_gpus(2);
    let (root, uuid) = (stage.root(), stage.uuid(0));
    let new = |name| Container::new(name).labelled(&[("team", "vision")]);
    let dockers = [
        new("everything").with_gpus(-1, &[]),
        new("counted").with_gpus(2, &[]),
        new("chosen").with_gpus(0, &[uuid]),
        new("cdi").with_cdi("nvidia.com/gpu=1"),
        new("shop-ranker-1").labelled(&[
            ("com.docker.compose.project", "shop"),
            ("com.docker.compose.service", "ranker"),
        ]),
    ];
    let [rootful, rootless, nerdctl] = ["rootful", "rootless", "nerd"].map(|name| [new(name)]);
    let users_socket = root.join("run/user/1000/podman/podman.sock");
    let apis = [
        docker::serve(&root.join(DOCKER_SOCKET), &dockers),
        docker::serve(&root.join("run/podman/podman.sock"), &rootful),
        docker::serve(&users_socket, &rootless),
    ];
    give(&root.join("run/user/1000"), &users_socket, 1000);
    let _containerd = containerd::serve(&root.join(CONTAINERD_SOCKET), "default", &nerdctl);
    files::nerdctl_bundle(root, "default", &nerdctl[0]);
    files::passwd(root, &[("ada", 1000)]);

    let flags = ["--labels", "team", "--team-from", "label:team"];
    let mut agent = stage.launch().args(&flags).start();
    let cgroups = dockers.iter().map(Container::cgroup).chain([
        format!("machine.slice/libpod-{}.scope/container", rootful[0].id),
        format!("{USER_SLICE}/libpod-{}.scope/container", rootless[0].id),
        format!("system.slice/nerdctl-{}.scope", nerdctl[0].id),
    ]);
    let processes = Vec::from_iter(cgroups.map(|cgroup| stage.hold(&cgroup, 0, 0.0)));
    let labelled = [("container.label.team", "vision")];
    agent.until("all containers", |seen| {
        seen.resources(&labelled).len() == processes.len()
    });

    let telemetry = agent.finish();
    let particulars: [Wanted; 8] = [
        &[(ACCESS, "all"), (UNVERIFIED, "")],
        &[(ACCESS, "0,1")],
        &[(ACCESS, uuid)],
        &[(ACCESS, "1")],
        // Images preset NVIDIA_VISIBLE_DEVICES, so it proves nothing.
        &[
            (ACCESS, ""),
            ("gpuledger.compose.project", "shop"),
            ("gpuledger.compose.service", "ranker"),
        ],
        &[(UNVERIFIED, ""), ("user.id", "")],
        &[("user.id", "1000"), ("user.name", "ada")],
        &[(UNVERIFIED, "")],
    ];
    let all = [&dockers[..], &rootful, &rootless, &nerdctl].concat();
    for (container, particular) in all.iter().zip(particulars) {
        let (who, name) = (by_id(&container.id), container.name.as_str());
        telemetry.assert_named(&who, &[("service.name", name), ("container.name", name)]);
        telemetry.assert_named(&who, &[("gpuledger.team", "vision")]);
        telemetry.assert_named(&who, &IMAGE);
        telemetry.assert_named(&who, particular);
    }
    let doubts = telemetry.resource(&by_id(&rootless[0].id)).get(UNVERIFIED);
    assert!(
        doubts.is_some_and(|list| list.contains("team")),
        "{doubts:?}"
    );
    // Access reserves nothing, and this host has no scheduler.
    assert_eq!(telemetry.total(&[], ASSIGNED, &[]), None);
    assert_eq!(telemetry.total(&[], ASSIGNMENT, &[]), None);
    let requests = Vec::from_iter(apis.iter().flat_map(|api| api.requests()));
    assert!(requests.iter().all(|request| request.starts_with("GET ")));
    assert_eq!(agent.complaints(), [""; 0]);
}

#[test]
fn virtual_machines_are_named_and_assigned_the_cards_passed_through() {
    let stage = Stage::of("[[gpu]]\n[[gpu]]\nkind = 'passthrough'\ncount = 3");
    let _cri = stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET);
    let _kubelet = stage.node.serve_kubelet(KUBELET_SOCKET);
    let address = |gpu: usize| &stage.gpus[gpu].pci_address;
    let device = Device::plugin("nvidia.com/GH100_H100_SXM5_80GB", address(2));
    stage.node.offer([device.clone()]);
    let mut launcher = Pod::new("vdi", "virt-launcher-cad-seat-w8r5k")
        .labelled(&[
            ("kubevirt.io", "virt-launcher"),
            ("vm.kubevirt.io/name", "cad-seat"),
        ])
        .annotated("kubevirt.io/domain", "cad-seat")
        .given(device);
    launcher.containers[0].name = "compute".into();
    stage.admit(&launcher);
    let _machines = [
        // libvirt leaves the underscores out of the cgroup's name.
        stage.qemu(
            r"machine.slice/machine-qemu\x2d7\x2drenderfarm01.scope/libvirt/emulator",
            1,
            &["-name", "guest=render_farm_01,debug-threads=on"],
        ),
        stage.qemu(
            &launcher.cgroup(Runtime::Containerd),
            2,
            &["-name", "guest=vdi_cad-seat,debug-threads=on"],
        ),
    ];
    let mut agent = stage.launch().start();
    let machines = [(1, "render_farm_01"), (2, "cad-seat")].map(|(gpu, name)| {
        let card = format!("PCI-{}", address(gpu));
        (card, [("vm.name", name)])
    });
    agent.until("both machines", |seen| {
        let is_assigned = |who| seen.total(who, ASSIGNED, &[]) > Some(0.0);
        machines.iter().all(|(_, who)| is_assigned(who))
    });
    let window = agent.window(2.0);

    let telemetry = agent.finish();
    for (card, who) in &machines {
        window.assert_rate(who, ASSIGNED, &[("hw.id", card)], 1.0);
        window.assert_rate(who, SHARE, &[("hw.id", card)], 1.0);
        assert!(!telemetry.verdicts(who).contains("unresolved"));
    }
    window.assert_rate(&[], ASSIGNED, &[], 2.0);
    telemetry.assert_named(&machines[0].1, &[("service.name", "render_farm_01")]);
    let pod = [("k8s.pod.name", &*launcher.name)];
    telemetry.assert_named(&machines[1].1, &pod);
    telemetry.assert_nobody_is_accused();
}

#[test]
fn units_and_login_users_are_named() {
    let stage = Stage::with_gpus(1);
    files::passwd(stage.root(), &[("ada", 1000), ("grace", 1001)]);
    let mut agent = stage.launch().args(&["--team-from", "user"]).start();
    let cases = [
        ("user.slice/user-1000.slice/session-4.scope", "1000", "ada"),
        (
            "user.slice/user-1001.slice/user@1001.service/app.slice/jupyter.service",
            "1001",
            "grace",
        ),
        // One from a directory service, which the file does not have.
        ("user.slice/user-70001.slice/session-9.scope", "70001", ""),
        ("system.slice/ollama.service", "", ""),
    ];
    let lie = [("USER", "root"), ("LOGNAME", "root")];
    let _processes = cases.map(|(cgroup, ..)| stage.hold_with(cgroup, 0, 0.0, |it| it.envs(lie)));
    let units = [("gpuledger.workload.kind", "systemd_unit")];
    agent.until("all units", |seen| seen.resources(&units).len() == 4);

    let telemetry = agent.finish();
    for (cgroup, id, name) in cases {
        let who = [("systemd.unit", cgroup.rsplit('/').next().unwrap())];
        telemetry.assert_named(&who, &[("user.id", id), ("user.name", name)]);
    }
    telemetry.assert_named(&[("user.id", "1000")], &[("gpuledger.team", "ada")]);
}

#[test]
fn spans_carry_the_rank_and_run_ids() {
    let cases: [(Wanted, Wanted); 6] = [
        (
            &[
                ("SLURM_PROCID", "1"),
                ("RANK", "11"),
                ("LOCAL_RANK", "3"),
                ("WORLD_SIZE", "16"),
                ("TORCHELASTIC_RUN_ID", "elastic-7"),
                ("MLFLOW_RUN_ID", "0f3a9c"),
                ("MLFLOW_EXPERIMENT_ID", "42"),
                ("WANDB_RUN_ID", "k3x9q1"),
                ("WANDB_PROJECT", "a=b c"),
                ("RAY_JOB_ID", "02000000"),
            ],
            &[
                ("gpuledger.rank", "11"),
                ("gpuledger.local_rank", "3"),
                ("gpuledger.world_size", "16"),
                ("torchelastic.run.id", "elastic-7"),
                ("mlflow.run.id", "0f3a9c"),
                ("mlflow.experiment.id", "42"),
                ("wandb.run.id", "k3x9q1"),
                ("wandb.project", "a=b c"),
                ("ray.job.id", "02000000"),
            ],
        ),
        (
            &[("PMI_RANK", "9"), ("OMPI_COMM_WORLD_RANK", "5")],
            &[("gpuledger.rank", "5")],
        ),
        (
            &[("PMI_RANK", "0"), ("SLURM_PROCID", "9")],
            &[("gpuledger.rank", "0")],
        ),
        (
            &[("JOB_COMPLETION_INDEX", "9"), ("SLURM_PROCID", "7")],
            &[("gpuledger.rank", "7")],
        ),
        (&[("JOB_COMPLETION_INDEX", "2")], &[("gpuledger.rank", "2")]),
        (&[("NODE_RANK", "4"), ("RANKS", "4"), ("rank", "4")], &[]),
    ];
    let stage = Stage::with_gpus(1);
    let mut agent = stage.launch().start();
    // They are one workload, so what tells them apart can only be on their spans.
    let processes = cases.map(|(variables, _)| {
        stage.hold_with("system.slice/train.service", 0, 0.0, |command| {
            command.envs(variables.iter().copied())
        })
    });
    agent.until("all processes", |seen| {
        seen.total(&[], "gpuledger.workload.processes", &[]) == Some(6.0)
    });

    let telemetry = agent.finish();
    for (process, (_, expected)) in processes.iter().zip(cases) {
        let pid = process.pid().to_string();
        let mut spans = telemetry.spans.iter();
        let span = spans.find(|span| span.attributes.has(&[("process.pid", &pid)]));
        let span = span.expect("each process has a span");
        for (key, _) in cases[0].1 {
            let value = expected.iter().find(|pair| pair.0 == *key);
            let value = value.map(|pair| pair.1);
            assert_eq!(span.attributes.get(key), value, "{key} in {span:#?}");
            assert_eq!(span.resource.get(key), None);
        }
    }
}

#[test]
fn files_give_names_where_there_is_no_socket() {
    let stage = Stage::with_gpus(1);
    let root = stage.root();
    let long = "a-long-name.".repeat(15) + "x";
    let pods = ["logged", &long, "bundled", "crio"].map(|name| Pod::new("vision", name));
    files::kubelet_logs(root, &pods[0]);
    // Its link's name is cut short, in the middle of the container's id.
    files::kubelet_logs(root, &pods[1]);
    files::containerd_bundles(root, &pods[2]);
    files::crio_bundles(root, &pods[3]);
    let [stored, rootful, rootless, nerdctl] = ["stored", "rootful", "rootless", "nerd"]
        .map(|name| Container::new(name).labelled(&[("team", "a")]));
    files::docker_store(root, &stored);
    let other = Container::new("other");
    files::podman_store(root, "var/lib/containers/storage", &[&other, &rootful]);
    files::passwd(root, &[("ada", 1000)]);
    let storage = "home/ada/.local/share/containers/storage";
    let store = files::podman_store(root, storage, &[&rootless]);
    give(&root.join("home/ada"), &store, 1000);
    files::nerdctl_bundle(root, "default", &nerdctl);

    let mut agent = stage.launch().args(&["--labels", "team"]).start();
    let cgroups = [
        pods[0].cgroup(Runtime::Containerd),
        pods[1].cgroup(Runtime::CriDockerd),
        pods[2].cgroup(Runtime::Containerd),
        pods[3].cgroup(Runtime::CriO),
        stored.cgroup(),
        format!("machine.slice/libpod-{}.scope", rootful.id),
        format!("{USER_SLICE}/libpod-{}.scope", rootless.id),
        format!("default/{}", nerdctl.id),
    ];
    let processes = cgroups.map(|cgroup| stage.hold(&cgroup, 0, 0.0));
    let containers = [("gpuledger.workload.kind", "container")];
    agent.until("all containers", |seen| {
        seen.resources(&containers).len() == processes.len()
    });

    let telemetry = agent.finish();
    for pod in &pods {
        telemetry.assert_named(&by_id(pod.id()), &pod_names(pod));
    }
    for pod in &pods[2..] {
        telemetry.assert_named(&by_id(pod.id()), &POD_IMAGE);
    }
    for Container { id, name, .. } in [&stored, &rootful, &rootless, &nerdctl] {
        let names = [("service.name", &**name), ("container.name", name)];
        telemetry.assert_named(&by_id(id), &names);
    }
    for container in [&stored, &rootful, &rootless] {
        telemetry.assert_named(&by_id(&container.id), &IMAGE);
    }
    telemetry.assert_named(&by_id(&stored.id), &[("container.label.team", "a")]);
    assert_eq!(agent.complaints(), [""; 0]);
}

#[test]
fn a_container_that_is_gone_before_its_lookup_is_named_by_its_traces() {
    let stage = Stage::with_gpus(1);
    let root = stage.root();
    let _cri = stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET);
    let _docker = docker::serve(&root.join(DOCKER_SOCKET), &[]);
    let mut agent = stage.launch().start();
    let [mut exited, linked, unlinked, mut removed, traceless] =
        ["exited", "linked", "unlinked", "removed", "traceless"].map(|name| Pod::new("ci", name));
    exited.is_finished = true;
    stage.node.put(&exited);
    files::kubelet_logs(root, &linked);
    files::pod_logs(root, &unlinked);
    // Its sandbox outlives its container.
    removed.containers[0].is_created = false;
    stage.node.put(&removed);
    let stored = Container::new("stored");
    files::docker_store(root, &stored);
    let pods = [&exited, &linked, &unlinked, &removed, &traceless];
    let cgroups = pods.map(|pod| pod.cgroup(Runtime::Containerd));
    for cgroup in cgroups.iter().chain([&stored.cgroup()]) {
        let brief = stage.hold_with(cgroup, 0, 0.0, |it| it.args(["--for", "2ms"]));
        brief.wait();
    }
    agent.until("all usage records", |seen| seen.usage().len() == 6);

    let telemetry = agent.finish();
    for pod in [&exited, &linked] {
        telemetry.assert_named(&by_id(pod.id()), &pod_names(pod));
    }
    for pod in [&unlinked, &removed] {
        telemetry.assert_named(&by_id(pod.id()), &pod_names(pod)[..5]);
    }
    telemetry.assert_named(&by_id(&stored.id), &[("service.name", "stored")]);
    let fallback = format!("container-{}", &traceless.id()[..12]);
    let unnamed = [
        ("service.name", &*fallback),
        ("k8s.pod.uid", &traceless.uid),
        ("k8s.pod.name", ""),
    ];
    telemetry.assert_named(&by_id(traceless.id()), &unnamed);
    for span in &telemetry.spans {
        assert_eq!(span.sent_with, span.resource);
    }
    // A runtime that has no such container is well.
    assert_eq!(agent.complaints(), [""; 0]);
}

#[test]
fn hostile_names_come_out_short_and_printable() {
    const RUDE: &str = "a\u{1b}[2J\r\n\0\u{9b}\"}\\ z";
    let stage = Stage::with_gpus(1);
    let root = stage.root();
    // Byte 512 is in the middle of a character.
    let long = "€".repeat(100_000);
    let mut pod = Pod::new(RUDE, &long).labelled(&[("team", RUDE), ("job-name", &long)]);
    pod.containers[0].name = RUDE.into();
    pod.containers[0].image = format!("{long}:{RUDE}");
    let twins = [RUDE; 2].map(|name| Container::new(name).labelled(&[("team", &long)]));
    let _cri = stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET);
    let _docker = docker::serve(&root.join(DOCKER_SOCKET), &twins);
    // A user's store that blocks whoever opens it, and a socket that never answers.
    files::passwd(root, &[("mallory", 1000)]);
    let storage = "home/mallory/.local/share/containers/storage";
    let store = files::podman_store(root, storage, &[]);
    fs::remove_file(&store).unwrap();
    let made = Command::new("mkfifo").arg(&store).status();
    assert!(made.unwrap().success());
    give(&root.join("home/mallory"), &store, 1000);
    let mute = root.join("run/user/1000/docker.sock");
    fs::create_dir_all(mute.parent().unwrap()).unwrap();
    let _mute = UnixListener::bind(&mute).unwrap();
    give(mute.parent().unwrap(), &mute, 1000);

    let flags = ["--labels", "team", "--team-from", "label:team,account"];
    let mut agent = stage.launch().args(&flags).start();
    let trap = format!("{USER_SLICE}/libpod-{}.scope", Container::new("").id);
    let job = "system.slice/slurmstepd.scope/job_9/step_0/user/task_0";
    let _processes = [
        stage.hold(&trap, 0, 0.0),
        stage.run_pod(&pod, 0, 0.0),
        stage.hold(&twins[0].cgroup(), 0, 0.0),
        stage.hold(&twins[1].cgroup(), 0, 0.0),
        stage.hold_with(job, 0, 0.0, |command| {
            command
                .env("SLURM_JOB_NAME", OsStr::from_bytes(b"\xff\xfe\x07name"))
                .env("SLURM_JOB_ACCOUNT", &long[..3000])
                .env("SLURM_JOB_GPUS", "0-99999999999,-1,")
                .env("WANDB_RUN_ID", format!("\x1b{}", &long[..3000]))
                .env("RANK", "99999999999999999999999\n")
        }),
    ];
    agent.until("the four with a team", |seen| {
        let resources = seen.resources(&[]).into_iter();
        resources.filter_map(|it| it.get("gpuledger.team")).count() == 4
    });

    let telemetry = agent.finish();
    let spans = telemetry.spans.iter().map(|span| &span.attributes);
    for attributes in telemetry.resources(&[]).into_iter().chain(spans) {
        for (key, value) in &attributes.0 {
            let is_fit = value.len() <= 512 && !value.contains(char::is_control);
            assert!(is_fit, "{key} is {} bytes: {value:?}", value.len());
        }
    }
    let cut = telemetry.resource(&by_id(pod.id())).get("k8s.pod.name");
    assert!(cut.is_some_and(|name| name.starts_with(&long[..480])));
    // One name does not make one workload, and one user's traps delay nobody else's name.
    let [first, second] = twins.map(|twin| telemetry.resource(&by_id(&twin.id)).clone());
    assert_ne!(first.instance(), second.instance());
    for name in [first, second].iter().map(|it| it.get("service.name")) {
        assert!(
            name.is_some_and(|name| name.ends_with("\"}\\ z")),
            "{name:?}"
        );
    }
    assert!(!agent.log().contains('\u{1b}'));
}
