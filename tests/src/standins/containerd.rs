//! containerd's own API, numbered as in its `containers.proto` and `namespace.proto`.

use std::path::Path;

use super::{
    Labels, Pod, SECRET, Socket, docker,
    protobuf::Message,
    socket::{Call, Reply, Status},
};

/// A containerd with CRI turned off, as Docker's is, and nerdctl's containers in one namespace.
pub fn serve(socket: &Path, namespace: &'static str, containers: &[docker::Container]) -> Socket {
    let containers = containers.to_vec();
    Socket::grpc(socket, move |call| {
        answer(namespace, &call, |id| {
            let container = containers.iter().find(|container| container.id == id)?;
            let mut labels = container.labels.clone();
            labels.insert("nerdctl/name".into(), container.name.clone());
            labels.insert("nerdctl/namespace".into(), namespace.into());
            Some((labels, container.image.clone()))
        })
    })
}

pub(super) fn answer_for_pods(pods: &[Pod], call: &Call) -> Reply {
    answer("k8s.io", call, |id| {
        pods.iter().find_map(|pod| {
            let mut created = pod.containers.iter().filter(|one| one.is_created);
            let container = created.find(|container| container.id == id)?;
            Some((pod.kubelet_labels(Some(container)), container.image.clone()))
        })
    })
}

/// `find` gives a container's labels and image.
fn answer(namespace: &str, call: &Call, find: impl Fn(&str) -> Option<(Labels, String)>) -> Reply {
    match call.method.strip_prefix("/containerd.services.") {
        Some("namespaces.v1.Namespaces/List") => {
            Ok(Message::new().with(1, Message::new().with(1, namespace)))
        }
        Some("containers.v1.Containers/Get") => {
            let asked = call.headers.get("containerd-namespace");
            let is_ours = asked.ok_or(Status::FailedPrecondition)? == namespace;
            let id = call.request.text(1);
            let (labels, image) = find(id).filter(|_| is_ours).ok_or(Status::NotFound)?;
            let spec = Message::new()
                .with(1, "types.containerd.io/opencontainers/runtime-spec/1/Spec")
                .with(2, format!(r#"{{"process":{{"env":["TOKEN={SECRET}"]}}}}"#));
            let container = Message::new()
                .with(1, id)
                .map(2, &labels)
                .with(3, image)
                .with(4, Message::new().with(1, "io.containerd.runc.v2"))
                .with(5, spec);
            Ok(Message::new().with(1, container))
        }
        _ => Err(Status::Unimplemented),
    }
}
