//! A guest with a simulated driver, a real containerd, and a folder that containers share with the test.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use gpuledger_rig::{setup::command::Checked, vm};
use gpuledger_sim::{Devices, GpuNames, Scenario, Simulation};
use gpuledger_tests::{Agent, Launch, agent::wait_for, simulate, standins::SECRET};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use crate::{daemon::Daemon, grpc};

pub const SOCKET: &str = "/run/containerd/containerd.sock";
pub const IMAGE: &str = "registry.example:5000/ml/trainer:1.2";
/// What the agent is to make of [`IMAGE`].
pub const IMAGE_NAMES: &[(&str, &str)] = &[
    ("container.image.name", "registry.example:5000/ml/trainer"),
    ("container.image.tags", "1.2"),
];
/// At the same path in the guest and in each container.
pub const SHARED: &str = "/shared";
const PAUSE: &str = "registry.example:5000/pause:1";

pub struct Node {
    pub gpus: Vec<GpuNames>,
    containerd: Option<Daemon>,
    simulation: Simulation,
}

impl Node {
    /// containerd has the images in each of `namespaces`.
    pub fn start(gpus: usize, namespaces: &[&str]) -> Self {
        let scenario = Scenario::parse(&format!("[[gpu]]\ncount = {gpus}")).unwrap();
        let simulation = simulate(&scenario, Devices::Cuse);
        for dir in [SHARED, "/etc/containerd"] {
            fs::create_dir_all(dir).unwrap();
        }
        fs::write("/etc/resolv.conf", "").unwrap();
        let config = format!(
            "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = '{PAUSE}'\n"
        );
        fs::write("/etc/containerd/config.toml", config).unwrap();
        let mut node = Self {
            gpus: simulation.gpus(),
            containerd: None,
            simulation,
        };
        node.start_containerd();
        let archive = write_images();
        for namespace in namespaces {
            Command::new("ctr")
                .args(["--namespace", namespace, "images", "import"])
                .arg(&archive)
                .read()
                .unwrap();
        }
        node
    }

    pub fn start_containerd(&mut self) {
        let daemon = Daemon::start(&mut Command::new("containerd"));
        let daemon = self.containerd.insert(daemon);
        wait_for("containerd to serve CRI", || {
            daemon.assert_is_running();
            grpc::call::<()>(SOCKET, "runtime.v1.RuntimeService/Status", &()).ok()
        });
    }

    /// Its containers go on running.
    pub fn kill_containerd(&mut self) {
        self.containerd = None;
    }

    pub fn agent(&self, flags: &[&str]) -> Agent {
        Launch::through(&[], self.simulation.driver_root(), Path::new("/"))
            // Reading an export is slow under emulation.
            .interval("4s")
            .args(&["--labels", "team,project", "--team-from", "label:team"])
            .args(flags)
            .to_file()
            .start()
    }
}

/// The files through which a program reaches that card.
pub fn device_files(gpu: &GpuNames) -> [String; 3] {
    ["ctl", "-uvm", &gpu.minor.to_string()].map(|end| format!("/dev/nvidia{end}"))
}

pub fn shared(name: &str) -> PathBuf {
    Path::new(SHARED).join(name)
}

/// A line of shell that holds a GPU, with a secret among its arguments.
pub fn hold(name: &str, gpu: &str, options: &str) -> String {
    format!("exec gpuledger-sim hold --gpu {gpu} {options} -- --token={SECRET} >{SHARED}/{name}")
}

/// Returns once the container that was given [`hold`] with that name has its context.
pub fn await_hold(name: &str) {
    wait_for(&format!("{name} to hold its GPU"), || {
        let said = fs::read_to_string(shared(name)).ok()?;
        (said == "holding\n").then_some(())
    });
}

/// Keeps the agent from looking anything up until `body` is done. Its probes go on.
pub fn behind_the_back_of<T>(agent: &Agent, body: impl FnOnce() -> T) -> T {
    let pid = Pid::from_raw(agent.pid().cast_signed());
    kill(pid, Signal::SIGSTOP).unwrap();
    let result = body();
    kill(pid, Signal::SIGCONT).unwrap();
    result
}

/// [`IMAGE`] and [`PAUSE`], as `docker save` would write them.
fn write_images() -> PathBuf {
    let dir = Path::new("/tmp/images");
    fs::create_dir(dir).unwrap();
    vm::image::write_layer(&dir.join("layer.tar"));
    let sum = Command::new("sha256sum").arg(dir.join("layer.tar")).read();
    let digest = format!("sha256:{}", &sum.unwrap()[..64]);
    let images = [
        (IMAGE, "image.json", json!(["sh"])),
        (PAUSE, "pause.json", json!(["sleep", "1000000"])),
    ];
    let manifest = images.map(|(name, file, command)| {
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": { "Cmd": command, "Env": ["PATH=/bin", format!("HF_TOKEN={SECRET}")] },
            "rootfs": { "type": "layers", "diff_ids": [digest] },
        });
        fs::write(dir.join(file), config.to_string()).unwrap();
        json!({ "Config": file, "RepoTags": [name], "Layers": ["layer.tar"] })
    });
    fs::write(dir.join("manifest.json"), json!(manifest).to_string()).unwrap();
    let archive = dir.with_extension("tar");
    Command::new("tar")
        .current_dir(dir)
        .arg("-cf")
        .arg(&archive)
        .args(["manifest.json", "image.json", "pause.json", "layer.tar"])
        .run()
        .unwrap();
    archive
}
