//! Containers under a real Podman, rootful and rootless, with its socket off and on.

mod engine;

use gpuledger_rig::vm::{self, Machine, Software};
use gpuledger_sim::{Devices, GpuNames, Scenario};
use gpuledger_tests::{Telemetry, checks::BUSY, simulate, standins::SECRET, telemetry::Attributes};

use self::engine::{Engine, IMAGE, TAG};
use crate::{
    shell::write,
    watch::{Watch, assert_has, workload},
};

fn devices(gpu: &GpuNames) -> [String; 3] {
    ["ctl", "-uvm", &gpu.minor.to_string()].map(|name| format!("/dev/nvidia{name}"))
}

fn hold(gpu: &GpuNames) -> String {
    let minor = gpu.minor;
    format!("/bin/gpuledger-sim hold --gpu {minor} --busy 0.1 -- --token={SECRET}")
}

fn start(engine: &Engine, gpu: &GpuNames, name: &str, options: &str) -> String {
    let devices = devices(gpu)
        .map(|path| format!("--device={path}"))
        .join(" ");
    let options = format!(
        "--name={name} {options} {devices} --label=team=vision --label=token={SECRET} \
         --env=WANDB_API_KEY={SECRET} --env=WANDB_RUN_ID=run-of-{name}"
    );
    engine.start(&options, &hold(gpu))
}

/// Docker's own Compose, on Podman's socket.
fn compose(engine: &Engine, gpu: &GpuNames) -> String {
    let service = serde_json::json!({
        "image": format!("{IMAGE}:{TAG}"),
        "pull_policy": "never",
        "network_mode": "none",
        "command": hold(gpu),
        "devices": devices(gpu).map(|path| format!("{path}:{path}")),
        "labels": {"team": "vision", "token": SECRET},
        "environment": {"WANDB_API_KEY": SECRET, "WANDB_RUN_ID": "run-of-shop-ranker-1"},
    });
    let file = serde_json::json!({"services": {"ranker": service}});
    write("/srv/shop/compose.yaml", &file.to_string());
    engine.run(&format!(
        "cd /srv/shop
        DOCKER_HOST=unix://{} docker-compose --progress=quiet up --detach
        podman inspect --format '{{{{.Id}}}}' shop-ranker-1",
        engine.socket()
    ))
}

#[track_caller]
fn named<'a>(telemetry: &'a Telemetry, id: &str, name: &str) -> &'a Attributes {
    let (resource, _) = workload(telemetry, "container.id", id);
    assert_has(
        resource,
        &[
            ("gpuledger.workload.kind", "container"),
            ("service.name", name),
            ("container.name", name),
            ("container.image.name", IMAGE),
            ("container.image.tags", TAG),
        ],
    );
    // The run's id shows that the environment, with its secret, was read.
    let spans = telemetry.spans.iter();
    let mut spans = spans.filter(|span| *span.resource == *resource);
    assert_has(
        &spans.next_back().expect("a span").attributes,
        &[("wandb.run.id", &format!("run-of-{name}"))],
    );
    resource
}

#[test]
#[ignore = "slow: runs with --full"]
fn containers_are_named() {
    let machine = Machine {
        software: &[Software::PODMAN, Software::Debian(&["docker-compose"])],
        ..Machine::default()
    };
    vm::run_this_test(machine, || {
        let simulation = simulate(&Scenario::parse("[[gpu]]").unwrap(), Devices::Cuse);
        let gpu = &simulation.gpus()[0];
        let flags = ["--labels", "team", "--team-from", "label:team"];
        let mut watch = Watch::start(&simulation, &flags);
        let (root, alice) = (Engine::rootful(), Engine::rootless());

        // Podman lists containers with --rm in a file of their own.
        let stored = [
            (&root, "kept", ""),
            (&root, "passing", "--rm"),
            (&alice, "hers-kept", ""),
        ]
        .map(|(engine, name, options)| (start(engine, gpu, name, options), name));
        for (id, name) in &stored {
            watch.until(&[("container.id", id), ("container.name", name)], &[BUSY]);
        }

        let _services = [root.serve(), alice.serve()];
        let served = [
            (start(&root, gpu, "served", ""), "served"),
            (start(&alice, gpu, "hers-served", ""), "hers-served"),
            (compose(&root, gpu), "shop-ranker-1"),
        ];
        for (id, _) in &served {
            let names = [("container.id", &**id), ("gpuledger.team", "vision")];
            watch.until(&names, &[BUSY]);
        }

        let telemetry = watch.finish();
        for (id, name) in stored.iter().chain(&served) {
            let resource = named(&telemetry, id, name);
            let is_rootless = name.starts_with("hers");
            if is_rootless {
                assert_has(resource, &[("user.id", "1000"), ("user.name", "alice")]);
            } else {
                assert_eq!(resource.get("gpuledger.unverified"), None);
            }
        }
        let [_, hers, composed] = served.map(|(id, _)| {
            let (resource, _) = workload(&telemetry, "container.id", &id);
            let keys = resource.0.keys();
            let labels: Vec<_> = keys.filter(|key| key.contains(".label.")).collect();
            assert_eq!(labels, ["container.label.team"]);
            assert_has(resource, &[("container.label.team", "vision")]);
            resource
        });
        let marks = hers.get("gpuledger.unverified").unwrap_or_default();
        assert!(marks.contains("gpuledger.team"), "{hers:#?}");
        assert_has(
            composed,
            &[
                ("gpuledger.compose.project", "shop"),
                ("gpuledger.compose.service", "ranker"),
            ],
        );
    });
}
