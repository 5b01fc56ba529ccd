//! Docker's description of a container: from its API, which Podman serves too, or from its store.

use serde::Deserialize;

use super::{
    found::{Found, Labels},
    keys::CONTAINER,
    pod,
    socket::Socket,
    wire::{self, Outcome},
};
use crate::config::Config;

/// A count is turned into indices, and no host has more.
const MAX_GPUS: i64 = 64;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Container {
    name: String,
    config: Option<Settings>,
    pub host_config: Option<HostSettings>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    image: Option<String>,
    labels: Option<Labels>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostSettings {
    device_requests: Option<Vec<DeviceRequest>>,
    devices: Option<Vec<Device>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Device {
    path_on_host: Option<String>,
}

impl HostSettings {
    fn gpus(self) -> Vec<String> {
        let asked: Vec<_> = self
            .device_requests
            .into_iter()
            .flatten()
            .flat_map(DeviceRequest::gpus)
            .collect();
        // Podman shows a CDI device only as the files that it stands for.
        let is_a_gpu = |path: &String| {
            path.strip_prefix("/dev/nvidia")
                .is_some_and(|minor| minor.parse::<u8>().is_ok())
        };
        let files = self
            .devices
            .into_iter()
            .flatten()
            .filter_map(|device| device.path_on_host)
            .filter(is_a_gpu);
        if asked.is_empty() {
            files.collect()
        } else {
            asked
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DeviceRequest {
    driver: Option<String>,
    count: Option<i64>,
    #[serde(rename = "DeviceIDs")]
    ids: Option<Vec<String>>,
    capabilities: Option<Vec<Vec<String>>>,
}

impl DeviceRequest {
    fn gpus(self) -> Vec<String> {
        let ids = self.ids.unwrap_or_default();
        let is_for_gpus = self.driver.as_deref() == Some("nvidia")
            || self
                .capabilities
                .iter()
                .flatten()
                .flatten()
                .any(|name| name == "gpu");
        match self.count.unwrap_or(0) {
            _ if !is_for_gpus => ids
                .iter()
                .filter_map(|id| id.strip_prefix("nvidia.com/gpu="))
                .map(str::to_owned)
                .collect(),
            ..0 => vec!["all".to_owned()],
            0 => ids,
            count => (0..count.min(MAX_GPUS))
                .map(|index| index.to_string())
                .collect(),
        }
    }
}

impl Found {
    pub fn add_docker(&mut self, config: &Config, container: Container, is_a_users: bool) {
        let Settings { image, labels } = container.config.unwrap_or_default();
        let labels = labels.unwrap_or_default();
        self.add_image(&image.unwrap_or_default());
        // cri-dockerd's names are made up, and a pod's own labels are not on its containers.
        if !is_a_users
            && (labels.contains_key(pod::UID_LABEL) || labels.contains_key(pod::NAME_LABEL))
        {
            return self.add_kubelet_labels(&labels);
        }
        self.names
            .add(CONTAINER, container.name.trim_start_matches('/'));
        self.add_container_labels(config, &labels);
        let gpus = container
            .host_config
            .map(HostSettings::gpus)
            .unwrap_or_default();
        self.names.add("gpuledger.gpu.access", &gpus.join(","));
    }

    pub fn add_container_labels(&mut self, config: &Config, labels: &Labels) {
        self.add_labels(config, "container.label.", labels);
        for (key, label) in [
            ("gpuledger.compose.project", "com.docker.compose.project"),
            ("gpuledger.compose.service", "com.docker.compose.service"),
        ] {
            self.names
                .add(key, labels.get(label).map_or("", String::as_str));
        }
    }
}

pub async fn look_up(socket: &Socket, config: &Config, id: &str, found: &mut Found) -> Outcome<()> {
    let container = socket
        .ask(wire::json(
            &socket.path,
            socket.owner,
            &format!("/containers/{id}/json"),
        ))
        .await?;
    found.labels_are_unverified |= container.is_some() && socket.owner.is_some();
    Ok(container.map(|container| found.add_docker(config, container, socket.owner.is_some())))
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPLY: &str = r#"{"Name": "mine", "Config": {"Labels": {"io.kubernetes.pod.name": "theirs"}},
        "HostConfig": {"DeviceRequests": null, "Devices": [{"PathOnHost": "/dev/nvidiactl"}, {"PathOnHost": "/dev/nvidia2"}]}}"#;

    #[test]
    fn a_users_container_is_no_pod_and_its_device_files_are_its_access() {
        let mut found = Found::default();
        found.add_docker(
            &Config::default(),
            serde_json::from_str(REPLY).unwrap(),
            true,
        );
        assert_eq!(
            Vec::from_iter(found.names.iter()),
            [
                (CONTAINER, "mine"),
                ("gpuledger.gpu.access", "/dev/nvidia2")
            ]
        );
    }
}
