//! Runs pods through CRI, with the labels and cgroups that a kubelet would give them.

use gpuledger_sim::GpuNames;
use gpuledger_tests::{
    agent::wait_for,
    standins::{Labels, SECRET, labels, random_uuid},
};
use prost::Message;

use super::messages::*;
use crate::{
    grpc,
    node::{IMAGE, SHARED, SOCKET, device_files},
};

pub const NAMESPACE: &str = "research";

#[track_caller]
fn call<M: Message + Default>(method: &str, request: &impl Message) -> M {
    let method = format!("runtime.v1.RuntimeService/{method}");
    grpc::call(SOCKET, &method, request).expect(&method)
}

fn text(text: &str) -> Text {
    Text { text: text.into() }
}

pub struct Pod {
    id: Text,
    config: PodSandboxConfig,
}

impl Pod {
    pub fn run(name: &str, own_labels: &[(&str, &str)]) -> Self {
        let mut config = PodSandboxConfig {
            metadata: PodSandboxMetadata {
                name: name.into(),
                uid: random_uuid(),
                namespace: NAMESPACE.into(),
            },
            labels: labels(own_labels),
            annotations: labels(&[("kubectl.kubernetes.io/last-applied-configuration", SECRET)]),
            ..PodSandboxConfig::default()
        };
        config.labels.extend(kubelets_labels(&config.metadata));
        config.linux.cgroup_parent = format!("/kubepods/burstable/pod{}", config.metadata.uid);
        // The guest has no CNI.
        config.linux.security_context.namespace_options.network = NODE;
        let request = RunPodSandboxRequest { config };
        Self {
            id: call("RunPodSandbox", &request),
            config: request.config,
        }
    }

    pub fn uid(&self) -> &str {
        &self.config.metadata.uid
    }

    /// Starts a container that runs a line of shell, and can open that card.
    pub fn start(&self, name: &str, gpu: &GpuNames, script: &str) -> Container {
        let mut own_labels = kubelets_labels(&self.config.metadata);
        own_labels.insert("io.kubernetes.container.name".into(), name.into());
        let device = |path: String| Device {
            container_path: path.clone(),
            host_path: path,
            permissions: "rw".into(),
        };
        let request = CreateContainerRequest {
            pod_sandbox_id: self.id.text.clone(),
            config: ContainerConfig {
                metadata: text(name),
                image: text(IMAGE),
                command: ["sh", "-c", script].map(String::from).into(),
                envs: labels(&[
                    ("RANK", "3"),
                    ("WANDB_RUN_ID", "k3x9"),
                    ("WANDB_API_KEY", SECRET),
                ]),
                mounts: vec![Mount {
                    container_path: SHARED.into(),
                    host_path: SHARED.into(),
                }],
                devices: device_files(gpu).map(device).into(),
                labels: own_labels,
            },
            sandbox_config: self.config.clone(),
        };
        let id: Text = call("CreateContainer", &request);
        call::<()>("StartContainer", &id);
        Container(id)
    }
}

fn kubelets_labels(pod: &PodSandboxMetadata) -> Labels {
    labels(&[
        ("io.kubernetes.pod.name", &pod.name),
        ("io.kubernetes.pod.namespace", &pod.namespace),
        ("io.kubernetes.pod.uid", &pod.uid),
    ])
}

pub struct Container(Text);

impl Container {
    /// What picks its Resource.
    pub fn who(&self) -> [(&str, &str); 1] {
        [("container.id", &self.0.text)]
    }

    pub fn await_success(&self) {
        let status = wait_for("a container to end", || {
            let ContainerStatusResponse { status } = call("ContainerStatus", &self.0);
            (status.state == CONTAINER_EXITED).then_some(status)
        });
        assert_eq!(status.exit_code, 0);
    }

    pub fn remove(&self) {
        call::<()>("RemoveContainer", &self.0);
    }
}
