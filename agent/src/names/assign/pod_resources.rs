//! The kubelet's PodResources API, v1, with only the fields that are used.

use prost::Message;

use crate::names::{
    cri::Text,
    socket::Socket,
    wire::{self, Outcome},
};

#[derive(Message)]
struct Pods {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<Pod>,
}

#[derive(Message)]
pub struct Pod {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<Container>,
}

#[derive(Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<Devices>,
    #[prost(message, repeated, tag = "5")]
    pub claims: Vec<Claim>,
}

#[derive(Message)]
pub struct Devices {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(string, repeated, tag = "2")]
    pub ids: Vec<String>,
}

#[derive(Message)]
pub struct Claim {
    #[prost(message, repeated, tag = "4")]
    pub devices: Vec<ClaimedDevice>,
}

#[derive(Message)]
pub struct ClaimedDevice {
    #[prost(message, repeated, tag = "1")]
    pub cdi_names: Vec<Text>,
    #[prost(string, tag = "2")]
    pub driver: String,
    #[prost(string, tag = "4")]
    pub name: String,
}

#[derive(Message)]
struct Allocatable {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Devices>,
}

async fn call<T: Message + Default>(socket: &Socket, method: &str) -> Outcome<T> {
    socket
        .ask(wire::grpc(
            &socket.path,
            &format!("v1.PodResourcesLister/{method}"),
            &[],
            (),
        ))
        .await
}

pub async fn list(socket: &Socket) -> Outcome<Vec<Pod>> {
    Ok(call(socket, "List").await?.map(|Pods { pods }| pods))
}

/// Every device that the plugins offer, in use or not.
pub async fn allocatable(socket: &Socket) -> Outcome<Vec<Devices>> {
    Ok(call(socket, "GetAllocatableResources")
        .await?
        .map(|Allocatable { devices }| devices))
}
