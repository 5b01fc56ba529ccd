//! `GET /containers/ID/json` of Docker's Engine API, which Podman serves too.

use std::path::Path;

use serde_json::{Value, json};

use super::{Labels, SECRET, Socket, labels, random_id};

#[derive(Clone, Debug)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub image: String,
    pub labels: Labels,
    /// `HostConfig.DeviceRequests`
    pub device_requests: Value,
}

impl Container {
    pub fn new(name: &str) -> Self {
        Self {
            id: random_id(),
            name: name.into(),
            image: "nvcr.io/nvidia/pytorch:24.05-py3".into(),
            labels: labels(&[("unlisted", SECRET)]),
            device_requests: Value::Null,
        }
    }

    pub fn labelled(mut self, pairs: &[(&str, &str)]) -> Self {
        self.labels.extend(labels(pairs));
        self
    }

    /// `--gpus all` is a count of -1, and `--gpus device=…` has ids and no count.
    pub fn with_gpus(mut self, count: i32, ids: &[&str]) -> Self {
        let ids = (!ids.is_empty()).then_some(ids);
        self.device_requests = json!([
            {"Driver": "", "Count": count, "DeviceIDs": ids, "Capabilities": [["gpu"]], "Options": {}}
        ]);
        self
    }

    /// `--device nvidia.com/gpu=…`
    pub fn with_cdi(mut self, name: &str) -> Self {
        self.device_requests = json!([
            {"Driver": "cdi", "Count": 0, "DeviceIDs": [name], "Capabilities": null, "Options": null}
        ]);
        self
    }

    /// Under Docker with the systemd cgroup driver.
    pub fn cgroup(&self) -> String {
        format!("system.slice/docker-{}.scope", self.id)
    }

    pub(super) fn config(&self) -> Value {
        json!({
            "Hostname": &self.id[..12],
            "Env": [format!("HF_TOKEN={SECRET}"), "NVIDIA_VISIBLE_DEVICES=all"],
            "Cmd": ["train", "--token", SECRET],
            "Entrypoint": null,
            "Image": self.image,
            "Labels": self.labels,
        })
    }

    pub(super) fn host_config(&self) -> Value {
        json!({"Runtime": "runc", "Devices": [], "DeviceRequests": self.device_requests})
    }

    fn inspect(&self) -> Value {
        json!({
            "Id": self.id,
            "Created": "2025-01-06T09:00:00.123456789Z",
            "Path": "train",
            "Args": ["--token", SECRET],
            "State": {"Status": "running", "Running": true, "Error": SECRET},
            "Image": format!("sha256:{}", self.id),
            "Name": format!("/{}", self.name),
            "HostConfig": self.host_config(),
            "Config": self.config(),
        })
    }
}

pub fn serve(socket: &Path, containers: &[Container]) -> Socket {
    let containers = containers.to_vec();
    Socket::http(socket, move |request| {
        let found = inspected(request).and_then(|id| containers.iter().find(|one| one.id == id));
        match found {
            Some(container) => (200, container.inspect().to_string()),
            None => {
                let message = format!("No such container; TOKEN={SECRET}");
                (404, json!({"message": message}).to_string())
            }
        }
    })
}

/// The id in `GET [/vVERSION]/containers/ID/json[?QUERY]`.
fn inspected(request: &str) -> Option<&str> {
    let path = request.strip_prefix("GET ")?.split('?').next()?;
    let (version, rest) = path.split_once("/containers/")?;
    rest.strip_suffix("/json")
        .filter(|_| version.is_empty() || version.starts_with("/v1."))
}
