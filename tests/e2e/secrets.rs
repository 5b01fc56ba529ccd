//! Secrets in environments, command lines, files and the runtimes' replies reach nothing that the
//! agent writes. The stand-ins hold one wherever the real thing could.

use std::fs;

use gpuledger_tests::{
    Stage,
    standins::{
        CONTAINERD_SOCKET, DOCKER_SOCKET, Device, KUBELET_SOCKET, Mood, Pod, Runtime, SECRET,
        containerd,
        docker::{self, Container},
        files,
    },
    watch::{HOST, assert_has_no_secret},
};

/// Most share a prefix or a suffix with a variable that is read.
const VARIABLES: [&str; 12] = [
    "AWS_SECRET_ACCESS_KEY",
    "MLFLOW_RUN_ID_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_URI",
    "MY_WANDB_RUN_ID",
    "RANK_KEY",
    "RAY_AUTH_TOKEN",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "SLURM_JOB_ACCOUNT_KEY",
    "SLURM_JWT",
    "WANDB_API_KEY",
    "wandb_run_id",
];

#[test]
fn no_secret_reaches_the_export_the_recording_or_the_log() {
    let stage = Stage::of("[[gpu]]\n[[gpu]]\nkind = 'passthrough'");
    let root = stage.root();
    let (served, nerdctl) = ([Container::new("served")], [Container::new("nerd")]);
    let sockets = [
        stage.node.serve_cri(Runtime::CriO, "run/crio/crio.sock"),
        stage.node.serve_kubelet(KUBELET_SOCKET),
        containerd::serve(&root.join(CONTAINERD_SOCKET), "default", &nerdctl),
        docker::serve(&root.join(DOCKER_SOCKET), &served),
    ];
    files::nerdctl_bundle(root, "default", &nerdctl[0]);
    let pod = Pod::new("a", "listed").given(Device::gpu(stage.uuid(0)));
    stage.admit(&pod);
    let (bundled, stored) = (Pod::new("a", "bundled"), Container::new("stored"));
    files::containerd_bundles(root, &bundled);
    files::kubelet_logs(root, &bundled);
    files::docker_store(root, &stored);
    let broken = Container::new("broken");
    let path = format!("var/lib/docker/containers/{}/config.v2.json", broken.id);
    files::write(root, &path, format!(r#"{{"Config":"{SECRET}"}}"#));
    let prolog = [("SLURM_JOB_ACCOUNT", "physics"), ("SLURM_JWT", SECRET)];
    files::slurm_prolog(root, "7", &prolog);
    files::write(
        root,
        "etc/passwd",
        format!("ada:{SECRET}:1000:1000:{SECRET}:/:\n"),
    );
    let key = format!("secret,id=key,data={SECRET}");
    let _machine = stage.qemu(
        r"machine.slice/machine-qemu\x2d1\x2dguest.scope",
        1,
        &["-name", "guest=guest", "-object", &key],
    );

    // The lower levels log a part of what this one does.
    let recording = root.join("recording.jsonl");
    let launch = stage.launch().env("OTEL_LOG_LEVEL", "trace");
    let flags = ["--labels", "team", "--record", recording.to_str().unwrap()];
    let mut agent = launch.args(&flags).start();
    let hold = |cgroup: &str| {
        stage.hold_with(cgroup, 0, 0.1, |command| {
            command
                .envs(VARIABLES.map(|name| (name, SECRET)))
                .env("NOTES", format!("x\nMLFLOW_RUN_ID={SECRET}"))
                .env("WANDB_RUN_ID", "public-run")
                .args(["--", "--api-key", SECRET])
        })
    };
    let cgroups = [
        pod.cgroup(Runtime::CriO),
        bundled.cgroup(Runtime::Containerd),
        served[0].cgroup(),
        stored.cgroup(),
        broken.cgroup(),
        format!("system.slice/nerdctl-{}.scope", nerdctl[0].id),
        "system.slice/slurmstepd.scope/job_7/step_0/user/task_0".into(),
        "system.slice/slurmstepd.scope/job_8/step_0/user/task_0".into(),
        "user.slice/user-1000.slice/session-1.scope".into(),
    ];
    let mut processes = Vec::from(cgroups.map(|cgroup| hold(&cgroup)));
    // Each of these shows that a source with a secret in it was read.
    let evidence = [
        ("k8s.pod.name", "listed"),
        ("k8s.pod.name", "bundled"),
        ("container.name", "served"),
        ("container.name", "stored"),
        ("container.name", "nerd"),
        ("slurm.account", "physics"),
        ("user.name", "ada"),
        ("vm.name", "guest"),
    ];
    agent.until("all names", |seen| {
        evidence.iter().all(|&pair| seen.knows(&[pair]))
    });

    for mood in [Mood::Refusing, Mood::Garbled, Mood::Babbling] {
        let failures = |seen: &gpuledger_tests::Telemetry| {
            ["cri", "kubelet", "docker"].map(|source| {
                let series = [("gpuledger.source", source)];
                let count = seen.total(HOST, "gpuledger.agent.source.failures", &series);
                count.unwrap_or(0.0)
            })
        };
        let before = failures(&agent.telemetry());
        sockets.iter().for_each(|socket| socket.set(mood));
        processes.push(hold(&Pod::new("a", "unknown").cgroup(Runtime::CriO)));
        processes.push(hold(&Container::new("unknown").cgroup()));
        agent.until("each source's failure", |seen| {
            failures(seen)
                .iter()
                .zip(before)
                .all(|(&now, then)| now > then)
        });
    }

    let telemetry = agent.finish();
    let recorded = fs::read(recording).unwrap();
    assert!(!recorded.is_empty());
    assert_has_no_secret("the recording", &recorded);
    let run = [("wandb.run.id", "public-run")];
    let spans = telemetry.spans.iter();
    let runs = spans.filter(|span| span.attributes.has(&run));
    assert!(runs.count() >= 9);
}
