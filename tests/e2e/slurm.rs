//! Slurm jobs: their names, their GPUs, and which of those can be trusted.

use gpuledger_tests::{
    Stage,
    checks::{ASSIGNED, BUSY, HELD, SHARE},
    standins::{CONTAINERD_SOCKET, Device, KUBELET_SOCKET, Pod, Runtime, files},
    watch::Wanted,
};

const SCOPE: &str = "system.slice/slurmstepd.scope";
const UNVERIFIED: &str = "gpuledger.unverified";

fn task(job: &str) -> String {
    format!("{SCOPE}/{job}/step_0/user/task_0")
}

fn job(id: &str) -> [(&str, &str); 1] {
    [("slurm.job.id", id)]
}

fn prolog(stage: &Stage, id: &str, gpus: &str, more: Wanted) {
    let usual = [
        ("SLURM_JOB_UID", "1000"),
        ("SLURM_JOB_USER", "ada"),
        ("SLURM_JOB_ACCOUNT", "physics"),
        ("SLURM_JOB_PARTITION", "h100"),
        ("SLURM_JOB_GPUS", gpus),
    ];
    // A job without GPUs has no such variable.
    let usual = &usual[..usual.len() - usize::from(gpus.is_empty())];
    files::slurm_prolog(stage.root(), id, &[usual, more].concat());
}

/// Makes Slurm's order that of the scenario.
fn write_gres_conf(stage: &Stage) {
    let lines = stage.gpus.iter();
    let lines = lines.map(|gpu| format!("Name=gpu Type=h100 File=/dev/nvidia{}\n", gpu.minor));
    let elsewhere = "# GPUs\nNodeName=elsewhere Name=gpu File=/dev/nvidia[0-7]\n";
    let text = elsewhere.to_owned() + &String::from_iter(lines);
    files::write(stage.root(), "etc/slurm/gres.conf", text);
}

#[test]
fn a_job_is_found_by_its_number_or_its_opaque_id_without_a_prolog() {
    let stage = Stage::with_gpus(3);
    let (known, unknown) = ("s7M2QRTVXH3B00", "s7M2QRTVXH3C00");
    let position = stage.gpus[0].index.to_string();
    let environment = [
        ("SLURM_JOB_NAME", "sweep"),
        ("SLURM_JOB_ACCOUNT", "physics"),
        ("SLURM_JOB_PARTITION", "h100"),
        ("SLURM_STEP_GPUS", &position),
        // Under device constraints this starts again from 0.
        ("CUDA_VISIBLE_DEVICES", "0"),
    ];
    let mut agent = stage.launch().args(&["--team-from", "account"]).start();
    let _processes = [
        stage.slurmstepd(&format!("{SCOPE}/job_4710/step_0"), "4710.0"),
        stage.hold_with(&task("job_4710"), 0, 0.5, |it| it.envs(environment)),
        // It is on a card that its environment does not give it.
        stage.slurmstepd(&format!("{SCOPE}/{known}/step_0"), "4711.0"),
        stage.hold_with(&task(known), 1, 0.5, |it| it.env("SLURM_JOB_ID", "1")),
        stage.hold(&task(unknown), 2, 0.5),
    ];
    let opaque = [("slurm.sluid", unknown)];
    agent.until("all jobs", |seen| {
        seen.total(&job("4710"), ASSIGNED, &[]) > Some(0.0)
            && seen.knows(&job("4711"))
            && seen.knows(&opaque)
    });
    let window = agent.window(4.0);

    let telemetry = agent.finish();
    for id in ["4710", "4711"] {
        let (service, shared_id) = (format!("slurm-{id}"), format!("slurm/{id}"));
        let names = [
            ("service.name", &*service),
            ("gpuledger.job.id", &shared_id),
        ];
        telemetry.assert_named(&job(id), &names);
        window.assert_rate(&job(id), BUSY, &[], 0.5);
    }
    telemetry.assert_named(&job("4711"), &[("slurm.sluid", known)]);
    telemetry.assert_named(&opaque, &[("slurm.job.id", "")]);
    window.assert_rate(&opaque, BUSY, &[], 0.5);
    let from_environment = [
        ("slurm.job.name", "sweep"),
        ("slurm.account", "physics"),
        ("slurm.partition", "h100"),
        ("gpuledger.team", "physics"),
    ];
    telemetry.assert_named(&job("4710"), &from_environment);
    let doubts = telemetry.resource(&job("4710")).get(UNVERIFIED).unwrap();
    for word in ["account", "partition", "gpu"] {
        assert!(doubts.contains(word), "{word} is not in {doubts}");
    }
    window.assert_rate(&job("4710"), ASSIGNED, &[("hw.id", stage.uuid(0))], 1.0);
    window.assert_rate(&job("4710"), ASSIGNED, &[], 1.0);
    telemetry.assert_nobody_is_accused();
}

#[test]
fn the_prolog_decides_who_pays_whatever_the_environment_says() {
    let stage = Stage::with_gpus(4);
    write_gres_conf(&stage);
    let mut agent = stage.launch().args(&["--team-from", "account"]).start();
    let array = [
        ("SLURM_ARRAY_JOB_ID", "4700"),
        ("SLURM_ARRAY_TASK_ID", "11"),
    ];
    prolog(&stage, "4711", "1", &array);
    let forged = [
        ("SLURM_JOB_ID", "1"),
        ("SLURM_JOB_ACCOUNT", "rivals"),
        ("SLURM_JOB_PARTITION", "free"),
        ("SLURM_JOB_USER", "grace"),
        ("SLURM_JOB_UID", "1001"),
        ("SLURM_JOB_GPUS", "0"),
        ("SLURM_STEP_GPUS", "0"),
    ];
    let _forger = stage.hold_with(&task("job_4711"), 1, 0.5, |it| it.envs(forged));
    // An allocation that runs nothing, and a job that was given no GPU.
    prolog(&stage, "4712", "2,3", &[]);
    prolog(&stage, "4713", "", &[]);
    let thief = stage.hold_with(&task("job_4713"), 2, 0.3, |it| {
        it.env("SLURM_JOB_GPUS", "2")
    });
    agent.until("the accusation", |seen| {
        let is_assigned = |id| seen.total(&job(id), ASSIGNED, &[]) > Some(0.0);
        seen.judges(&job("4713"), "unassigned") && is_assigned("4711") && is_assigned("4712")
    });
    let window = agent.window(2.0);
    files::slurm_epilog(stage.root(), "4712");
    agent.until("the allocation's end", |seen| {
        seen.usage().keys().any(|who| who.has(&job("4712")))
    });

    let telemetry = agent.finish();
    let trusted = [
        ("slurm.account", "physics"),
        ("slurm.partition", "h100"),
        ("user.id", "1000"),
        ("user.name", "ada"),
        ("gpuledger.team", "physics"),
        (UNVERIFIED, ""),
    ];
    for id in ["4711", "4712", "4713"] {
        telemetry.assert_named(&job(id), &trusted);
    }
    let array = [
        ("slurm.array.job.id", "4700"),
        ("slurm.array.task.id", "11"),
    ];
    telemetry.assert_named(&job("4711"), &array);
    for (id, gpu) in [("4711", 1), ("4712", 2), ("4712", 3)] {
        let card = [("hw.id", stage.uuid(gpu))];
        window.assert_rate(&job(id), ASSIGNED, &card, 1.0);
        window.assert_rate(&job(id), SHARE, &card, 1.0);
    }
    window.assert_rate(&[], ASSIGNED, &[], 3.0);
    for name in [BUSY, HELD] {
        assert_eq!(telemetry.total(&job("4712"), name, &[]), Some(0.0));
    }
    let pid = thief.pid().to_string();
    let expected = [
        ("gpuledger.scheduler", "slurm"),
        ("hw.id", stage.uuid(2)),
        ("process.pid", &pid),
    ];
    let events = telemetry.accusations();
    let is_it = matches!(events[..], [event] if event.attributes.has(&expected));
    assert!(is_it, "{events:#?}");
}

#[test]
fn a_guess_at_slurms_order_of_gpus_accuses_nobody() {
    let stage = Stage::with_gpus(3);
    prolog(&stage, "7", &stage.gpus[0].index.to_string(), &[]);
    let _process = stage.hold(&task("job_7"), 1, 0.5);
    // A job that has ended leaves a trace for one that is looked up late.
    prolog(&stage, "8", "2", &[]);
    files::slurm_epilog(stage.root(), "8");
    let mut agent = stage.launch().start();
    let brief = stage.hold_with(&task("job_8"), 2, 0.0, |it| it.args(["--for", "2ms"]));
    brief.wait();
    agent.until("its assignment", |seen| {
        seen.total(&job("7"), ASSIGNED, &[]) > Some(0.0)
    });
    let window = agent.window(4.0);

    let telemetry = agent.finish();
    window.assert_rate(&job("7"), ASSIGNED, &[("hw.id", stage.uuid(0))], 1.0);
    window.assert_rate(&[], ASSIGNED, &[], 1.0);
    assert!(window.after.judges(&job("7"), "unknown"));
    telemetry.assert_named(&job("8"), &[("slurm.account", "physics")]);
    telemetry.assert_nobody_is_accused();
}

#[test]
fn the_configured_order_beats_gres_conf_and_reaches_mig_instances() {
    let stage = Stage::of(
        "[[gpu]]
        [[gpu]]
        instance = [
            { name = 'a', profile = '3g.40gb', id = 2, slot = 0 },
            { name = 'b', profile = '2g.20gb', id = 3, slot = 1 },
        ]",
    );
    write_gres_conf(&stage);
    let truth = stage.simulation.play();
    let instance = truth.gpus[1].mig("b").uuid.as_str();
    let settings = format!("slurm.gpus = ['{instance}', '{}']", stage.uuid(0));
    let file = files::write(stage.root(), "gpuledger.toml", settings);
    prolog(&stage, "1", "0", &[]);
    prolog(&stage, "2", "1", &[]);
    let flags = ["--config", file.to_str().unwrap()];
    let mut agent = stage.launch().args(&flags).start();
    agent.until("both assignments", |seen| {
        let is_assigned = |id| seen.total(&job(id), ASSIGNED, &[]) > Some(0.0);
        is_assigned("1") && is_assigned("2")
    });
    let window = agent.window(1.0);

    agent.finish();
    let on_instance = [("gpuledger.mig.uuid", instance)];
    window.assert_rate(&job("1"), SHARE, &on_instance, 2.0 / 7.0);
    window.assert_rate(&job("2"), SHARE, &[("hw.id", stage.uuid(0))], 1.0);
}

#[test]
fn a_job_inside_a_pod_keeps_both_identities() {
    let stage = Stage::with_gpus(1);
    let _cri = stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET);
    let _kubelet = stage.node.serve_kubelet(KUBELET_SOCKET);
    let card = Device::gpu(stage.uuid(0));
    stage.node.offer([card.clone()]);
    let worker = Pod::new("soperator", "worker-3").given(card);
    stage.admit(&worker);
    let mut agent = stage.launch().start();
    let container = worker.cgroup(Runtime::Containerd);
    let _jobs = [("41", 0.2), ("42", 0.5)].map(|(id, busy)| {
        let cgroup = format!("{container}/{}", task(&format!("job_{id}")));
        stage.hold_with(&cgroup, 0, busy, |it| it.env("SLURM_JOB_ACCOUNT", "bio"))
    });
    agent.until("both jobs", |seen| {
        seen.judges(&job("41"), "assigned") && seen.judges(&job("42"), "assigned")
    });
    let window = agent.window(3.0);

    let telemetry = agent.finish();
    for (id, busy) in [("41", 0.2), ("42", 0.5)] {
        let (service, shared_id) = (format!("slurm-{id}"), format!("slurm/{id}"));
        let names = [
            ("gpuledger.workload.kind", "slurm_job"),
            ("service.name", &service),
            ("gpuledger.job.id", &shared_id),
            ("slurm.account", "bio"),
            ("k8s.pod.name", "worker-3"),
            ("k8s.namespace.name", "soperator"),
            ("k8s.pod.uid", &worker.uid),
        ];
        telemetry.assert_named(&job(id), &names);
        window.assert_rate(&job(id), BUSY, &[], busy);
    }
    window.assert_rate(&[("k8s.pod.name", "worker-3")], SHARE, &[], 1.0);
    telemetry.assert_nobody_is_accused();
}

#[test]
fn a_process_without_the_jobs_variables_does_not_speak_for_the_job() {
    let stage = Stage::with_gpus(1);
    let agent = stage.launch().start();
    // As slurmstepd does, where Slurm gathers GPU statistics.
    let _gatherer = stage.hold(&format!("{SCOPE}/job_5/step_0/slurm"), 0, 0.0);
    agent.until("the job", |seen| seen.knows(&job("5")));
    assert_eq!(agent.telemetry().resource(&job("5")).get("user.id"), None);
    let _task = stage.hold_with(&task("job_5"), 0, 0.0, |it| {
        it.env("SLURM_JOB_ACCOUNT", "bio")
    });
    agent.until("its account", |seen| {
        seen.knows(&[("slurm.account", "bio")])
    });
}

#[test]
fn a_job_whose_epilog_never_ran_gives_way_and_a_free_card_is_watched() {
    let stage = Stage::with_gpus(2);
    write_gres_conf(&stage);
    prolog(&stage, "1", "0", &[]);
    let mut agent = stage.launch().start();
    agent.until("the first job", |seen| seen.judges(&job("1"), "assigned"));
    prolog(&stage, "2", "0", &[]);
    let _task = stage.hold(&task("job_2"), 0, 0.5);
    let login = |uid| format!("user.slice/user-{uid}.slice/session-{uid}.scope");
    let _logins = [
        stage.hold(&login(1000), 0, 0.0),
        stage.hold(&login(1001), 1, 0.0),
    ];
    let (owner, stranger) = (
        [("systemd.unit", "session-1000.scope")],
        [("user.id", "1001")],
    );
    agent.until("the first job's end, and the accusation", |seen| {
        seen.usage().keys().any(|who| who.has(&job("1"))) && seen.judges(&stranger, "unassigned")
    });
    let window = agent.window(1.0);

    assert_eq!(agent.finish().accusations().len(), 1);
    window.assert_rate(&job("2"), SHARE, &[], 1.0);
    assert!(window.after.judges(&owner, "unknown"));
}
