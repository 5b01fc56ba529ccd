//! Names from a real containerd: pods through CRI, and containers that nerdctl started.

mod cri;
mod messages;

use std::{fs, process::Command, time::Duration};

use gpuledger_rig::{
    setup::command::Checked,
    vm::{self, Cgroups, Machine, Software},
};
use gpuledger_tests::{
    Agent, Telemetry,
    checks::{BUSY, HELD},
    standins::SECRET,
    watch::{HOST, Wanted},
};

use self::cri::{Container, NAMESPACE, Pod};
use crate::exports::{latest, until};
use crate::node::{
    IMAGE, IMAGE_NAMES, Node, SHARED, await_hold, behind_the_back_of, device_files, hold, shared,
};

const SERVER: &str = "server-7d9c5b6f4-x2k8p";

#[test]
#[ignore = "slow: runs with --full"]
fn containers_are_named_through_restarts_and_without_sockets() {
    let machine = Machine {
        cgroups: Cgroups::V1,
        software: &[Software::CONTAINERD, Software::Nerdctl],
        timeout: Duration::from_secs(1200),
        ..Machine::default()
    };
    vm::run_this_test(machine, || {
        let mut node = Node::start(1, &["k8s.io", "default"]);
        let mut agent = node.agent(&[]);
        let server = a_deployments_pod_has_all_its_names(&node, &agent);
        let notebook = nerdctls_container_has_all_its_names(&node, &agent);
        a_jobs_containers_are_named_after_they_have_gone(&node, &agent);
        a_restart_only_delays_labels(&mut node, &agent);

        let telemetry = agent.finish();
        assert!(telemetry.total(&server.who(), BUSY, &[]) > Some(0.0));
        let mut spans = telemetry.spans.iter();
        let span = spans.find(|span| span.resource.has(&server.who())).unwrap();
        let run = [("gpuledger.rank", "3"), ("wandb.run.id", "k3x9")];
        assert!(span.attributes.has(&run), "{span:#?}");
        assert_eq!(telemetry.verdicts(&[]), [].into(), "there is no scheduler");

        bundles_give_names_without_sockets(&node, &server, &notebook);
    });
}

#[track_caller]
fn until_it_has(agent: &Agent, who: Wanted, key: &str) -> Telemetry {
    until(agent, &format!("{key} of {who:?}"), |telemetry| {
        let mut found = telemetry.resources(who).into_iter();
        found.any(|resource| resource.get(key).is_some())
    })
}

fn a_deployments_pod_has_all_its_names(node: &Node, agent: &Agent) -> Container {
    let gpu = &node.gpus[0];
    let labels = [
        ("pod-template-hash", "7d9c5b6f4"),
        ("team", "vision"),
        ("project", "atlas"),
        ("unlisted", SECRET),
    ];
    let pod = Pod::run(SERVER, &labels);
    let container = pod.start("model", gpu, &hold("server", &gpu.uuid, "--busy 0.5"));
    await_hold("server");
    let who = container.who();
    let telemetry = until_it_has(agent, &who, "gpuledger.team");
    telemetry.assert_named(&who, IMAGE_NAMES);
    telemetry.assert_named(
        &who,
        &[
            ("k8s.namespace.name", NAMESPACE),
            ("k8s.pod.name", SERVER),
            ("k8s.pod.uid", pod.uid()),
            ("k8s.container.name", "model"),
            ("k8s.deployment.name", "server"),
            ("k8s.pod.label.team", "vision"),
            ("k8s.pod.label.project", "atlas"),
            ("gpuledger.team", "vision"),
            ("gpuledger.job.id", ""),
            ("service.name", SERVER),
            ("service.namespace", NAMESPACE),
        ],
    );
    container
}

/// Returns its id.
fn nerdctls_container_has_all_its_names(node: &Node, agent: &Agent) -> String {
    let gpu = &node.gpus[0];
    let id = Command::new("nerdctl")
        .args(["run", "--detach", "--name=notebook", "--network=none"])
        .args(["--pull=never", "--label=team=speech"])
        .arg(format!("--label=unlisted={SECRET}"))
        .arg(format!("--env=JUPYTER_TOKEN={SECRET}"))
        .arg(format!("--volume={SHARED}:{SHARED}"))
        .args(device_files(gpu).map(|file| format!("--device={file}")))
        .args([IMAGE, "sh", "-c", &hold("notebook", &gpu.uuid, "")])
        .read()
        .unwrap();
    await_hold("notebook");
    let who = [("container.id", &*id)];
    let telemetry = until_it_has(agent, &who, "gpuledger.team");
    telemetry.assert_named(&who, IMAGE_NAMES);
    telemetry.assert_named(
        &who,
        &[
            ("container.name", "notebook"),
            ("container.label.team", "speech"),
            ("gpuledger.team", "speech"),
            ("service.name", "notebook"),
            ("k8s.pod.name", ""),
        ],
    );
    id
}

fn a_jobs_containers_are_named_after_they_have_gone(node: &Node, agent: &Agent) {
    let gpu = &node.gpus[0];
    let labels = [("batch.kubernetes.io/job-name", "sweep"), ("team", "nlp")];
    let pod = Pod::run("sweep-b5w7q", &labels);
    let [ended, removed] = behind_the_back_of(agent, || {
        let containers = ["ended", "removed"]
            .map(|name| pod.start(name, gpu, &hold(name, &gpu.uuid, "--for 5ms")));
        containers.iter().for_each(Container::await_success);
        containers[1].remove();
        containers
    });
    // Of one that was removed, only its pod is left.
    for (container, name) in [(&ended, "ended"), (&removed, "")] {
        let who = container.who();
        let telemetry = until_it_has(agent, &who, "gpuledger.team");
        telemetry.assert_named(
            &who,
            &[
                ("k8s.namespace.name", NAMESPACE),
                ("k8s.pod.name", "sweep-b5w7q"),
                ("k8s.container.name", name),
                ("k8s.job.name", "sweep"),
                ("gpuledger.job.id", "job/research/sweep"),
                ("gpuledger.team", "nlp"),
            ],
        );
        assert!(telemetry.total(&who, HELD, &[]) > Some(0.0));
    }
    latest(agent).assert_named(&ended.who(), IMAGE_NAMES);
}

fn a_restart_only_delays_labels(node: &mut Node, agent: &Agent) {
    let cri_is_up = |telemetry: &Telemetry| {
        let series = [("gpuledger.source", "cri")];
        let points = telemetry.current(HOST, "gpuledger.agent.source.up", &series);
        points.first().map(|point| point.value == 1.0)
    };
    assert_eq!(cri_is_up(&latest(agent)), Some(true));
    let gpu = &node.gpus[0];
    let labels = [
        ("training.kubeflow.org/job-name", "pretrain"),
        ("team", "audio"),
    ];
    let script = format!(
        "until [ -e {SHARED}/go ]; do sleep 1; done; {}",
        hold("worker", &gpu.uuid, "")
    );
    let container = Pod::run("pretrain-worker-0", &labels).start("pytorch", gpu, &script);
    let who = container.who();

    node.kill_containerd();
    fs::write(shared("go"), "").unwrap();
    await_hold("worker");
    until_it_has(agent, &who, "k8s.pod.name");
    let away = until(agent, "CRI to be shown as down", |telemetry| {
        cri_is_up(telemetry) == Some(false)
    });
    away.assert_named(
        &who,
        &[
            ("k8s.pod.name", "pretrain-worker-0"),
            ("k8s.container.name", "pytorch"),
            ("gpuledger.team", ""),
        ],
    );

    node.start_containerd();
    until_it_has(agent, &who, "gpuledger.team").assert_named(
        &who,
        &[
            ("gpuledger.team", "audio"),
            ("gpuledger.job.id", "kubeflow/research/pretrain"),
        ],
    );
    until(agent, "CRI to be shown as up", |telemetry| {
        cri_is_up(telemetry) == Some(true)
    });
}

fn bundles_give_names_without_sockets(node: &Node, server: &Container, notebook: &str) {
    let (server, notebook) = (server.who(), [("container.id", notebook)]);
    let mut agent = node.agent(&["--no-sockets"]);
    until_it_has(&agent, &server, "k8s.pod.name");
    until_it_has(&agent, &notebook, "container.name");
    let telemetry = agent.finish();
    telemetry.assert_named(&server, IMAGE_NAMES);
    telemetry.assert_named(
        &server,
        &[
            ("k8s.namespace.name", NAMESPACE),
            ("k8s.pod.name", SERVER),
            ("k8s.container.name", "model"),
            ("k8s.pod.label.team", ""),
        ],
    );
    telemetry.assert_named(&notebook, &[("container.name", "notebook")]);
}
