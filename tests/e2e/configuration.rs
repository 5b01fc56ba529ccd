//! The configuration file, and the flags and variables that beat it.

use std::{path::Path, process::Command, thread};

use gpuledger_rig::built;
use gpuledger_tests::{
    Launch, Stage,
    checks::{ASSIGNED, BUSY, CALLS},
    standins::{
        CONTAINERD_SOCKET, DOCKER_SOCKET, Device, KUBELET_SOCKET, Pod, Runtime,
        docker::{self, Container},
        files,
    },
    watch::{HOST, Wanted},
};

use crate::BareHost;

fn configured(stage: &Stage, settings: &str) -> Launch {
    let file = files::write(stage.root(), "gpuledger.toml", settings);
    stage.launch().args(&["--config", file.to_str().unwrap()])
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    const SOURCES: [&str; 3] = ["file", "variable", "flag"];
    let stage = Stage::with_gpus(1);
    let _cri = stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET);
    let pod = Pod::new("vision", "notebook").labelled(&SOURCES.map(|key| (key, key)));
    let _process = stage.run_pod(&pod, 0, 0.0);
    let settings = |interval| {
        format!("interval = '{interval}'\nlabels = ['file']\nteam.from = ['label:file']\n")
    };
    let file = files::write(stage.root(), "named-by-variable.toml", settings("1s"));
    let file = file.to_str().unwrap();
    // If a loser's interval counted, nothing would be exported in time.
    let with_variables = |interval| {
        configured(&stage, &settings("1h"))
            .env("GPULEDGER_CONFIG", &format!("{file}.missing"))
            .env("OTEL_METRIC_EXPORT_INTERVAL", "3600000")
            .env("GPULEDGER_INTERVAL", interval)
            .env("GPULEDGER_LABELS", "absent,variable")
            .env("GPULEDGER_TEAM_FROM", "label:absent,label:variable")
    };
    let launches = [
        stage
            .launch()
            .env("GPULEDGER_CONFIG", file)
            .without_interval(),
        with_variables("1s").without_interval(),
        with_variables("1h").args(&["--labels", "flag", "--team-from", "label:flag"]),
    ];
    for (mut agent, winner) in launches.map(Launch::start).into_iter().zip(SOURCES) {
        let who = [("k8s.pod.name", "notebook")];
        agent.until("the pod", |seen| seen.knows(&who));
        let telemetry = agent.finish();
        telemetry.assert_named(&who, &[("gpuledger.team", winner)]);
        for source in SOURCES {
            let value = if source == winner { source } else { "" };
            telemetry.assert_named(&who, &[(&format!("k8s.pod.label.{source}"), value)]);
        }
    }
}

/// `on` says whether the probes, the sockets and environments are to be in use.
fn switches_hold(settings: &str, variables: Wanted, flags: &[&str], on: [bool; 3]) {
    let stage = Stage::with_gpus(1);
    let sockets = [
        stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET),
        stage.node.serve_kubelet(KUBELET_SOCKET),
        docker::serve(&stage.root().join(DOCKER_SOCKET), &[]),
    ];
    let pod = Pod::new("vision", "notebook")
        .labelled(&[("team", "a")])
        .given(Device::gpu(stage.uuid(0)));
    files::kubelet_logs(stage.root(), &pod);
    stage.admit(&pod);
    let launch = configured(&stage, &format!("labels = ['team']\n{settings}")).args(flags);
    let set = |launch: Launch, &(name, value): &(&str, &str)| launch.env(name, value);
    let mut agent = variables.iter().fold(launch, set).start();
    let environment = [("RANK", "3"), ("SLURM_JOB_ACCOUNT", "physics")];
    let cgroups = [
        pod.cgroup(Runtime::Containerd),
        Container::new("unknown").cgroup(),
        "system.slice/slurmstepd.scope/job_7/step_0/user/task_0".into(),
    ];
    let _processes = cgroups.map(|it| stage.hold_with(&it, 0, 0.2, |it| it.envs(environment)));
    let (who, job) = ([("container.id", pod.id())], [("slurm.job.id", "7")]);
    agent.until("busy time", |seen| {
        [who, job]
            .iter()
            .all(|who| seen.total(who, BUSY, &[]) > Some(0.4))
    });

    let telemetry = agent.finish();
    telemetry.assert_named(&who, &[("service.name", "notebook")]);
    let probes_up = [("gpuledger.source", "probes")];
    let probes = [
        telemetry.total(&who, CALLS, &[]) > Some(0.0),
        telemetry.total(HOST, "gpuledger.agent.source.up", &probes_up) == Some(1.0),
    ];
    assert_eq!(probes, [on[0]; 2], "the probes");
    let asked = [
        sockets.iter().any(|socket| !socket.requests().is_empty()),
        telemetry.knows(&[("k8s.pod.label.team", "a")]),
        telemetry.total(&who, ASSIGNED, &[]).is_some(),
    ];
    assert_eq!(asked, [on[1]; 3], "the sockets");
    let mut spans = telemetry.spans.iter();
    let read = [
        spans.any(|span| span.attributes.has(&[("gpuledger.rank", "3")])),
        telemetry.knows(&[("slurm.account", "physics")]),
    ];
    assert_eq!(read, [on[2]; 2], "environments");
    // What was asked for is no trouble.
    assert_eq!(agent.complaints(), [""; 0]);
}

#[test]
fn each_off_switch_works_from_the_file_a_variable_and_a_flag() {
    const ALL_OFF: &str = "probes = false\nsockets = false\nenvironments = false";
    let variables = |value| {
        [
            "GPULEDGER_PROBES",
            "GPULEDGER_SOCKETS",
            "GPULEDGER_ENVIRONMENTS",
        ]
        .map(|it| (it, value))
    };
    let (on, off) = (variables("true"), variables("false"));
    let cases: [(&str, Wanted, &[&str], _); 5] = [
        (ALL_OFF, &[], &[], [false; 3]),
        ("sockets = true", &off, &[], [false; 3]),
        (ALL_OFF, &on, &["--no-probes"], [false, true, true]),
        (ALL_OFF, &on, &["--no-sockets"], [true, false, true]),
        (ALL_OFF, &on, &["--no-environments"], [true, true, false]),
    ];
    // They mostly wait, so several can share the machine.
    for some in cases.chunks(3) {
        thread::scope(|scope| {
            for &(settings, variables, flags, on) in some {
                let check = move || switches_hold(settings, variables, flags, on);
                let named = thread::Builder::new().name(format!("{variables:?} {flags:?}"));
                named.spawn_scoped(scope, check).unwrap();
            }
        });
    }
}

#[test]
fn extra_sockets_are_tried_first() {
    let stage = Stage::with_gpus(1);
    let container = Container::new("first");
    let mut namesake = container.clone();
    namesake.name = "second".into();
    let cgroup = container.cgroup();
    let _sockets = [
        stage.node.serve_cri(Runtime::Containerd, "opt/cri.sock"),
        stage.node.serve_kubelet("opt/kubelet.sock"),
        docker::serve(&stage.root().join("opt/docker.sock"), &[container]),
        docker::serve(&stage.root().join(DOCKER_SOCKET), &[namesake]),
    ];
    let settings = "[extra_sockets]
        cri = ['/opt/missing.sock', '/opt/cri.sock']
        docker = ['/opt/docker.sock']
        kubelet = ['/opt/kubelet.sock']";
    let pod = Pod::new("vision", "notebook").given(Device::gpu(stage.uuid(0)));
    let _processes = [stage.run_pod(&pod, 0, 0.0), stage.hold(&cgroup, 0, 0.0)];
    let mut agent = configured(&stage, settings).start();
    let who = [("container.id", pod.id())];
    agent.until("both", |seen| {
        seen.judges(&who, "assigned") && seen.knows(&[("container.name", "first")])
    });
    agent
        .finish()
        .assert_named(&who, &[("service.name", "notebook")]);
}

/// What the agent says as it refuses to start.
#[track_caller]
fn refusal(root: &Path, adjust: impl FnOnce(&mut Command) -> &mut Command) -> String {
    let mut command = Command::new(built::agent());
    command.env_clear().args(["run", "--duration", "1s"]);
    command
        .arg("--host-root")
        .arg(root)
        .arg("--driver-root")
        .arg(root);
    command.arg("--output").arg(root.join("output.jsonl"));
    let output = adjust(&mut command).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{command:?}: {message}"
    );
    assert_eq!(message.matches("error:").count(), 1, "{message}");
    // A temporary directory's name could hold any word.
    message.replace(root.to_str().unwrap(), "")
}

#[test]
fn a_bad_key_or_value_is_refused_with_its_line_and_the_nearest_valid_one() {
    let host = BareHost::new();
    let many = format!(
        "labels = {:?}",
        Vec::from_iter((0..33).map(|n| format!("k{n}")))
    );
    for (text, line, words) in [
        ("lables = ['team']", 3, "labels"),
        ("enviroments = false", 3, "environments"),
        ("[teams]\nfrom = ['user']", 3, "team"),
        ("[team]\nform = ['user']", 4, "from"),
        ("[team]\nfrom = [\n'user',\n'namespce',\n]", 4, "namespace"),
        ("team.from = ['label:']", 3, "label:KEY"),
        ("[extra_sockets]\ndokcer = ['/a.sock']", 4, "docker"),
        ("probes = 'no'", 3, "false"),
        ("sockets = flase", 3, "false"),
        ("interval = '5'", 3, "such as"),
        ("interval = '1ms'", 3, "100ms"),
        ("labels = 7", 3, "list"),
        (&many, 3, "32"),
        ("slurm.gpus = ['nvidia0']", 3, "GPU-"),
        ("gpm = true\ngpm = false", 4, "duplicate"),
    ] {
        let file = host.write("gpuledger.toml", &format!("# Ours\n\n{text}\n"));
        let message = refusal(host.0.path(), |it| it.arg("--config").arg(file));
        let places = [format!("line {line}"), format!("gpuledger.toml:{line}")];
        assert!(
            message.contains("gpuledger.toml")
                && places.iter().any(|place| message.contains(place))
                && message.contains(words),
            "{text}\nwanted line {line} and {words:?} in: {message}"
        );
    }
}

#[test]
fn a_bad_variable_flag_or_file_is_refused_by_name() {
    let host = BareHost::new();
    let root = host.0.path();
    for (name, value, words) in [
        ("GPULEDGER_SOCKETS", "off", "false"),
        ("GPULEDGER_INTERVAL", "1ms", "100ms"),
        ("GPULEDGER_TEAM_FROM", "user,acount", "account"),
    ] {
        let message = refusal(root, |it| it.env(name, value));
        assert!(
            message.contains(name) && message.contains(words),
            "{message}"
        );
    }
    let message = refusal(root, |it| it.args(["--team-from", "namespce"]));
    assert!(
        message.contains("--team-from") && message.contains("namespace"),
        "{message}"
    );
    let large = host.write("large.toml", &"# padding\n".repeat(30_000));
    for (file, words) in [
        (large, "256 KiB"),
        (root.join("missing.toml"), "missing.toml"),
    ] {
        let message = refusal(root, |it| it.arg("--config").arg(file));
        assert!(message.contains(words), "{message}");
    }
}
