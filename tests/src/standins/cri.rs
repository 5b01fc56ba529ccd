//! The queries of `runtime.v1.RuntimeService`, numbered as in `k8s.io/cri-api`'s `api.proto`.

use super::{
    Container, Labels, Pod, SECRET, labels,
    protobuf::{Fields, Message},
    socket::{Call, Reply, Status},
};

const CREATED_AT: u64 = 1_700_000_000_000_000_000;
const IMAGE_ID: &str = "sha256:5d0da3dc976460b72c77d94c8a1ad043720b0416bfc16c52c45d4847e53fadb6";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Containerd,
    CriO,
    CriDockerd,
}

impl Runtime {
    /// The last part of a container's cgroup.
    pub fn scope(self, id: &str) -> String {
        match self {
            Self::Containerd => format!("cri-containerd-{id}.scope"),
            Self::CriO => format!("crio-{id}.scope/container"),
            Self::CriDockerd => format!("docker-{id}.scope"),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::CriO => "cri-o",
            Self::CriDockerd => "docker",
        }
    }
}

pub(super) fn answer(runtime: Runtime, pods: &[Pod], call: &Call) -> Reply {
    let request = &call.request;
    let mut containers = pods.iter().flat_map(|pod| {
        let created = pod.containers.iter().filter(|one| one.is_created);
        created.map(move |container| (pod, container))
    });
    let with_info = |status: Message| {
        let spec = format!(r#"{{"runtimeSpec":{{"process":{{"env":["TOKEN={SECRET}"]}}}}}}"#);
        let is_verbose = request.number(2) != 0;
        let info = labels(&[("info", spec.as_str())][..usize::from(is_verbose)]);
        Message::new().with(1, status).map(2, &info)
    };
    match call.method.strip_prefix("/runtime.v1.RuntimeService/") {
        Some("Version") => Ok(Message::new()
            .with(1, "0.1.0")
            .with(2, runtime.name())
            .with(3, "1.0.0")
            .with(4, "v1")),
        Some("ListPodSandbox") => {
            let filter = request.message(1);
            let selector = Vec::from_iter(filter.pairs(3));
            let found = pods.iter().filter(|pod| {
                pod.sandbox_id.starts_with(filter.text(1))
                    && is_in_state(&filter, sandbox_state(pod))
                    && is_selected(&selector, pod, None)
            });
            Ok(Message::new().each(1, found.map(|pod| sandbox(pod, 5))))
        }
        Some("PodSandboxStatus") => {
            let pod = pods.iter().find(|pod| pod.sandbox_id == request.text(1));
            Ok(with_info(sandbox(pod.ok_or(Status::NotFound)?, 7)))
        }
        Some("ListContainers") => {
            let filter = request.message(1);
            let selector = Vec::from_iter(filter.pairs(4));
            let found = containers.filter(|(pod, container)| {
                container.id.starts_with(filter.text(1))
                    && is_in_state(&filter, container_state(pod))
                    && pod.sandbox_id.starts_with(filter.text(3))
                    && is_selected(&selector, pod, Some(container))
            });
            let found = found.map(|(pod, container)| listed(runtime, pod, container));
            Ok(Message::new().each(1, found))
        }
        Some("ContainerStatus") => {
            let found = containers.find(|(_, container)| container.id == request.text(1));
            let (pod, container) = found.ok_or(Status::NotFound)?;
            Ok(with_info(status(pod, container)))
        }
        _ => Err(Status::Unimplemented),
    }
}

fn is_in_state(filter: &Fields, state: u64) -> bool {
    !filter.has(2) || filter.message(2).number(1) == state
}

fn is_selected(selector: &[(&str, &str)], pod: &Pod, container: Option<&Container>) -> bool {
    let mut wanted = selector.iter();
    wanted.all(|&pair| pod.label_pairs(container).any(|label| label == pair))
}

/// `SANDBOX_READY` or `SANDBOX_NOTREADY`.
fn sandbox_state(pod: &Pod) -> u64 {
    pod.is_finished.into()
}

/// `CONTAINER_RUNNING` or `CONTAINER_EXITED`.
fn container_state(pod: &Pod) -> u64 {
    1 + u64::from(pod.is_finished)
}

/// `PodSandbox` and `PodSandboxStatus` differ in where the labels are.
fn sandbox(pod: &Pod, labels_field: u64) -> Message {
    let metadata = Message::new()
        .with(1, &pod.name)
        .with(2, &pod.uid)
        .with(3, &pod.namespace);
    Message::new()
        .with(1, &pod.sandbox_id)
        .with(2, metadata)
        .number(3, sandbox_state(pod))
        .number(4, CREATED_AT)
        .map(labels_field, &pod.kubelet_labels(None))
        .map(labels_field + 1, &pod.annotations)
}

fn listed(runtime: Runtime, pod: &Pod, container: &Container) -> Message {
    // The kubelet asks for an image by its id, and not every runtime keeps the name beside it.
    let image = match runtime {
        Runtime::CriDockerd => Message::new().with(1, IMAGE_ID),
        _ => Message::new().with(1, IMAGE_ID).with(18, &container.image),
    };
    Message::new()
        .with(1, &container.id)
        .with(2, &pod.sandbox_id)
        .with(3, Message::new().with(1, &container.name))
        .with(4, image)
        .with(5, IMAGE_ID)
        .number(6, container_state(pod))
        .number(7, CREATED_AT)
        .map(8, &pod.kubelet_labels(Some(container)))
        .map(9, &container_annotations())
}

fn status(pod: &Pod, container: &Container) -> Message {
    Message::new()
        .with(1, &container.id)
        .with(2, Message::new().with(1, &container.name))
        .number(3, container_state(pod))
        .number(4, CREATED_AT)
        .number(5, CREATED_AT)
        .with(8, Message::new().with(1, &container.image))
        .with(9, IMAGE_ID)
        .with(11, format!("could not log in with {SECRET}"))
        .map(12, &pod.kubelet_labels(Some(container)))
        .map(13, &container_annotations())
}

fn container_annotations() -> Labels {
    let hook = format!(r#"{{"exec":{{"command":["logout","{SECRET}"]}}}}"#);
    labels(&[("io.kubernetes.container.preStopHandler", &hook)])
}
