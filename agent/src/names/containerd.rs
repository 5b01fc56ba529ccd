//! containerd's own API, for the containers that nerdctl makes.

use prost::Message;

use super::{
    cri::Text,
    found::{Found, Labels},
    keys::CONTAINER,
    socket::Socket,
    wire::{self, Outcome},
};
use crate::config::Config;

pub const NAME_LABEL: &str = "nerdctl/name";

#[derive(Message)]
struct Response {
    #[prost(message, required, tag = "1")]
    container: Container,
}

#[derive(Message)]
struct Container {
    #[prost(btree_map = "string, string", tag = "2")]
    labels: Labels,
    #[prost(string, tag = "3")]
    image: String,
}

pub async fn look_up(
    socket: &Socket,
    config: &Config,
    namespace: &str,
    id: &str,
    found: &mut Found,
) -> Outcome<()> {
    const METHOD: &str = "containerd.services.containers.v1.Containers/Get";
    let metadata = [("containerd-namespace", namespace)];
    let response = socket
        .ask(wire::grpc(
            &socket.path,
            METHOD,
            &metadata,
            Text {
                text: id.to_owned(),
            },
        ))
        .await?;
    Ok(response.map(
        |Response {
             container: Container { labels, image },
         }| {
            found
                .names
                .add(CONTAINER, labels.get(NAME_LABEL).map_or("", String::as_str));
            found.add_image(&image);
            found.add_container_labels(config, &labels);
        },
    ))
}
