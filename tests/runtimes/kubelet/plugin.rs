//! A device plugin that offers simulated cards, after the kubelet's `deviceplugin/v1beta1/api.proto`.

use std::{
    collections::BTreeMap, future::pending, os::unix::net::UnixListener, path::Path, sync::Arc,
    thread,
};

use bytes::Bytes;
use gpuledger_sim::GpuNames;
use gpuledger_tests::agent::wait_for;
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, HeaderValue, Request, Response};
use prost::Message;
use tokio::net::UnixStream;

use crate::{
    grpc::{self, Outcome},
    node::device_files,
};

pub const REGISTRATION: &str = "/var/lib/kubelet/device-plugins/kubelet.sock";

/// Cards by their device ids.
pub type Offer = BTreeMap<String, GpuNames>;

/// Registers with the kubelet, and serves it from then on. A new kubelet needs a new call.
pub fn offer(resource: &str, devices: Offer) {
    let request = RegisterRequest {
        version: "v1beta1".into(),
        endpoint: resource.replace('/', "-"),
        resource_name: resource.into(),
    };
    let listener =
        UnixListener::bind(Path::new(REGISTRATION).with_file_name(&request.endpoint)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let devices = Arc::new(devices);
    thread::spawn(move || {
        grpc::runtime().block_on(async {
            let listener = tokio::net::UnixListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(stream, devices.clone()));
            }
        });
    });
    wait_for("the kubelet to take the plugin", || {
        grpc::call::<()>(REGISTRATION, "v1beta1.Registration/Register", &request).ok()
    });
}

async fn serve(stream: UnixStream, devices: Arc<Offer>) -> Outcome {
    let mut connection = h2::server::handshake(stream).await?;
    while let Some(call) = connection.accept().await {
        let (request, respond) = call?;
        tokio::spawn(answer(request, respond, devices.clone()));
    }
    Ok(())
}

async fn answer(
    mut request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    devices: Arc<Offer>,
) -> Outcome {
    let head = Response::builder().header("content-type", "application/grpc");
    let mut stream = respond.send_response(head.body(())?, false)?;
    let reply = match request.uri().path() {
        "/v1beta1.DevicePlugin/ListAndWatch" => {
            let healthy = |id: &String| Device {
                id: id.clone(),
                health: "Healthy".into(),
            };
            let devices = devices.keys().map(healthy).collect();
            stream.send_data(grpc::frame(&ListAndWatchResponse { devices }), false)?;
            // The end of this stream would take the devices away.
            return pending().await;
        }
        "/v1beta1.DevicePlugin/Allocate" => {
            let AllocateRequest { containers } = grpc::receive(request.body_mut()).await?;
            let containers = containers.iter().map(|one| allocate(one, &devices));
            grpc::frame(&AllocateResponse {
                containers: containers.collect(),
            })
        }
        // The options, which are all off, so nothing else is called.
        _ => grpc::frame(&()),
    };
    stream.send_data(reply, false)?;
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from(0));
    Ok(stream.send_trailers(trailers)?)
}

fn allocate(request: &ContainerAllocateRequest, devices: &Offer) -> ContainerAllocateResponse {
    let cards = request.device_ids.iter().map(|id| &devices[id]);
    let uuids = Vec::from_iter(cards.clone().map(|card| &*card.uuid));
    let spec = |path: String| DeviceSpec {
        container_path: path.clone(),
        host_path: path,
        permissions: "rw".into(),
    };
    ContainerAllocateResponse {
        envs: [("NVIDIA_VISIBLE_DEVICES".into(), uuids.join(","))].into(),
        devices: cards.flat_map(device_files).map(spec).collect(),
    }
}

#[derive(Message)]
struct RegisterRequest {
    #[prost(string, tag = "1")]
    version: String,
    #[prost(string, tag = "2")]
    endpoint: String,
    #[prost(string, tag = "3")]
    resource_name: String,
}

#[derive(Message)]
struct ListAndWatchResponse {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Device>,
}

#[derive(Message)]
struct Device {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    health: String,
}

#[derive(Message)]
struct AllocateRequest {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<ContainerAllocateRequest>,
}

#[derive(Message)]
struct ContainerAllocateRequest {
    #[prost(string, repeated, tag = "1")]
    device_ids: Vec<String>,
}

#[derive(Message)]
struct AllocateResponse {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<ContainerAllocateResponse>,
}

#[derive(Message)]
struct ContainerAllocateResponse {
    #[prost(btree_map = "string, string", tag = "1")]
    envs: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "3")]
    devices: Vec<DeviceSpec>,
}

#[derive(Message)]
struct DeviceSpec {
    #[prost(string, tag = "1")]
    container_path: String,
    #[prost(string, tag = "2")]
    host_path: String,
    #[prost(string, tag = "3")]
    permissions: String,
}
