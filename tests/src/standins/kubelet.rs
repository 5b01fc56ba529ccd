//! `v1.PodResourcesLister`, numbered as in `k8s.io/kubelet`'s `api.proto`.

use super::{
    Device, Pod, State,
    protobuf::Message,
    socket::{Call, Reply, Status},
};

pub(super) fn answer(state: &State, call: &Call) -> Reply {
    let mut pods = state.pods.iter().filter(|pod| pod.is_listed);
    match call.method.strip_prefix("/v1.PodResourcesLister/") {
        Some("List") => Ok(Message::new().each(1, pods.map(pod_resources))),
        Some("GetAllocatableResources") => {
            Ok(Message::new().each(1, state.allocatable.iter().filter_map(plugin_device)))
        }
        Some("Get") => {
            let (name, namespace) = (call.request.text(1), call.request.text(2));
            let pod = pods.find(|pod| pod.name == name && pod.namespace == namespace);
            Ok(Message::new().with(1, pod_resources(pod.ok_or(Status::NotFound)?)))
        }
        _ => Err(Status::Unimplemented),
    }
}

fn pod_resources(pod: &Pod) -> Message {
    let containers = pod.containers.iter().filter(|one| !one.is_init);
    let containers = containers.map(|container| {
        let devices = || container.devices.iter();
        Message::new()
            .with(1, &container.name)
            .each(2, devices().filter_map(plugin_device))
            .each(5, devices().filter_map(|device| claim(pod, device)))
    });
    Message::new()
        .with(1, &pod.name)
        .with(2, &pod.namespace)
        .each(3, containers)
}

/// The kubelet gives each device an entry of its own.
fn plugin_device(device: &Device) -> Option<Message> {
    let Device::Plugin { resource, id } = device else {
        return None;
    };
    let topology = Message::new().with(1, Message::new());
    Some(
        Message::new()
            .with(1, resource)
            .with(2, id)
            .with(3, topology),
    )
}

fn claim(pod: &Pod, device: &Device) -> Option<Message> {
    let Device::Claim {
        claim,
        driver,
        name,
    } = device
    else {
        return None;
    };
    let cdi = format!("k8s.{driver}/claim=8c3f0a52-6d1e-4b7a-9c55-0e2f4a6b8d10-{name}");
    let resource = Message::new()
        .with(1, Message::new().with(1, cdi))
        .with(2, driver)
        .with(3, "node-1")
        .with(4, name);
    Some(
        Message::new()
            .with(2, claim)
            .with(3, &pod.namespace)
            .with(4, resource),
    )
}
