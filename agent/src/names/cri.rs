//! The Container Runtime Interface, v1. The messages have only the fields that are used, so all
//! else in a reply is passed over unread.

use prost::Message;

use super::{
    found::{Found, Labels},
    keys::POD_CONTAINER,
    pod,
    socket::Socket,
    wire::{self, Outcome},
};
use crate::{config::Config, identity::Workload};

const READY: i32 = 0;

/// Serves containers and sandboxes alike, but for the labels' field number.
#[derive(Message)]
struct Filter {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(btree_map = "string, string", tag = "3")]
    sandbox_labels: Labels,
    #[prost(btree_map = "string, string", tag = "4")]
    container_labels: Labels,
}

#[derive(Message)]
struct ListRequest {
    #[prost(message, optional, tag = "1")]
    filter: Option<Filter>,
}

#[derive(Message)]
struct Containers {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Container>,
}

#[derive(Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub sandbox_id: String,
    #[prost(message, optional, tag = "3")]
    metadata: Option<Text>,
    #[prost(message, optional, tag = "4")]
    image: Option<Image>,
    #[prost(int64, tag = "7")]
    created_at: i64,
    #[prost(btree_map = "string, string", tag = "8")]
    labels: Labels,
}

/// Any message whose first field is the text that matters.
#[derive(Message)]
pub struct Text {
    #[prost(string, tag = "1")]
    pub text: String,
}

#[derive(Message)]
struct Image {
    #[prost(string, tag = "1")]
    reference: String,
    #[prost(string, tag = "18")]
    as_given: String,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(message, optional, tag = "1")]
    status: Option<Status>,
}

#[derive(Message)]
struct Status {
    #[prost(message, optional, tag = "8")]
    image: Option<Image>,
}

#[derive(Message)]
struct Sandboxes {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Sandbox>,
}

#[derive(Message)]
pub struct Sandbox {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, required, tag = "2")]
    pub pod: Pod,
    #[prost(int32, tag = "3")]
    state: i32,
    #[prost(int64, tag = "4")]
    created_at: i64,
    #[prost(btree_map = "string, string", tag = "5")]
    pub labels: Labels,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: Labels,
}

#[derive(Message)]
pub struct Pod {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    namespace: String,
}

impl Sandbox {
    pub fn is_ready(&self) -> bool {
        self.state == READY
    }
}

async fn call<T: Message + Default>(
    socket: &Socket,
    method: &str,
    request: impl Message,
) -> Outcome<T> {
    socket
        .ask(wire::grpc(
            &socket.path,
            &format!("runtime.v1.RuntimeService/{method}"),
            &[],
            request,
        ))
        .await
}

/// The newest that the filter finds and that is wanted.
async fn container(
    socket: &Socket,
    filter: Filter,
    is_wanted: impl Fn(&Container) -> bool,
) -> Outcome<Container> {
    let list: Option<Containers> = call(
        socket,
        "ListContainers",
        ListRequest {
            filter: Some(filter),
        },
    )
    .await?;
    Ok(list
        .into_iter()
        .flat_map(|list| list.items)
        .filter(is_wanted)
        .max_by_key(|container| container.created_at))
}

async fn sandbox(
    socket: &Socket,
    filter: Filter,
    is_wanted: impl Fn(&Sandbox) -> bool,
) -> Outcome<Sandbox> {
    let list: Option<Sandboxes> = call(
        socket,
        "ListPodSandbox",
        ListRequest {
            filter: Some(filter),
        },
    )
    .await?;
    Ok(list
        .into_iter()
        .flat_map(|list| list.items)
        .filter(is_wanted)
        .max_by_key(|sandbox| (sandbox.is_ready(), sandbox.created_at)))
}

fn by_id(id: &str) -> Filter {
    Filter {
        id: id.to_owned(),
        ..Filter::default()
    }
}

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs
        .iter()
        .map(|&(key, value)| (key.to_owned(), value.to_owned()))
        .collect()
}

pub async fn container_by_id(socket: &Socket, id: &str) -> Outcome<Container> {
    container(socket, by_id(id), |container| container.id == id).await
}

/// Docker's containerd may have the socket, and no CRI.
pub async fn is_served(socket: &Socket) -> bool {
    let request = ListRequest {
        filter: Some(by_id(&"0".repeat(64))),
    };
    !matches!(
        call::<Sandboxes>(socket, "ListPodSandbox", request).await,
        Ok(None)
    )
}

/// The pod's newest sandbox, and the newest container of that name in that pod.
pub async fn by_names(
    socket: &Socket,
    [namespace, pod, name]: [&str; 3],
) -> Outcome<(Sandbox, Option<Container>)> {
    let filter = Filter {
        sandbox_labels: labels(&[(pod::NAMESPACE_LABEL, namespace), (pod::NAME_LABEL, pod)]),
        ..Filter::default()
    };
    let Some(sandbox) = sandbox(socket, filter, |found| {
        found.pod.namespace == namespace && found.pod.name == pod
    })
    .await?
    else {
        return Ok(None);
    };
    let filter = Filter {
        container_labels: labels(&[
            (pod::UID_LABEL, &sandbox.pod.uid),
            (pod::CONTAINER_LABEL, name),
        ]),
        ..Filter::default()
    };
    let is_it = |found: &Container| {
        found.sandbox_id == sandbox.id
            && found
                .metadata
                .as_ref()
                .is_some_and(|metadata| metadata.text == name)
    };
    let container = container(socket, filter, is_it).await?;
    Ok(Some((sandbox, container)))
}

/// `None` if this runtime has neither the container nor its pod. `id` is the container's, if any.
pub async fn look_up(
    socket: &Socket,
    config: &Config,
    workload: &Workload,
    id: Option<&str>,
    found: &mut Found,
) -> Outcome<()> {
    let container = match id {
        Some(id) => container_by_id(socket, id).await?,
        None => None,
    };
    let sandbox = match (&container, &workload.pod_uid) {
        (Some(Container { sandbox_id: id, .. }), _) => {
            sandbox(socket, by_id(id), |sandbox| sandbox.id == *id).await?
        }
        // The container has gone, but its pod may be there still.
        (None, Some(uid)) => {
            let filter = Filter {
                sandbox_labels: labels(&[(pod::UID_LABEL, uid)]),
                ..Filter::default()
            };
            sandbox(socket, filter, |sandbox| sandbox.pod.uid == *uid).await?
        }
        (None, None) => None,
    };
    if let Some(Sandbox { pod, labels, .. }) = &sandbox {
        found.add_pod(config, &pod.namespace, &pod.name, labels);
        if workload.pod_uid.is_none() {
            found.names.add("k8s.pod.uid", &pod.uid);
        }
    }
    let Some(container) = container else {
        return Ok(sandbox.map(drop));
    };
    found.add_kubelet_labels(&container.labels);
    found
        .names
        .add(POD_CONTAINER, &container.metadata.unwrap_or_default().text);
    // A list has the image's id as a rule, and the status its name.
    let add = |found: &mut Found, image: Option<Image>| {
        image
            .into_iter()
            .flat_map(|image| [image.as_given, image.reference])
            .for_each(|name| found.add_image(&name))
    };
    add(found, container.image);
    if !found.names.has(super::keys::IMAGE) {
        let status: Option<StatusResponse> =
            call(socket, "ContainerStatus", Text { text: container.id }).await?;
        add(found, status.and_then(|response| response.status?.image));
    }
    Ok(Some(()))
}
