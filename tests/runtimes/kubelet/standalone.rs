//! A kubelet with no API server, and its static pods.

use std::{fs, os::unix::net::UnixStream, process::Command};

use gpuledger_tests::{agent::wait_for, standins::SECRET};
use prost::Message;
use serde_json::{Value, json};

use super::plugin::{self, Offer};
use crate::{
    daemon::Daemon,
    grpc,
    node::{IMAGE, SHARED, SOCKET},
};

pub const NAMESPACE: &str = "research";
const MANIFESTS: &str = "/etc/kubernetes/manifests";
const CONFIG: &str = "/etc/kubernetes/kubelet.json";
const POD_RESOURCES: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";

/// Of `podresources/v1/api.proto`. It has an entry for each device.
#[derive(Message)]
struct AllocatableResourcesResponse {
    #[prost(bytes = "vec", repeated, tag = "1")]
    devices: Vec<Vec<u8>>,
}

/// Returns once it has all the devices of these resources. A pod that came sooner would be refused.
pub fn start(resources: &[(&str, Offer)]) -> Daemon {
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "staticPodPath": MANIFESTS,
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        "cgroupDriver": "cgroupfs",
        "enableServer": false,
        "healthzPort": 0,
        "authentication": { "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "makeIPTablesUtilChains": false,
        "localStorageCapacityIsolation": false,
    });
    fs::create_dir_all(MANIFESTS).unwrap();
    fs::write(CONFIG, config.to_string()).unwrap();
    let mut kubelet = Daemon::start(Command::new("kubelet").args(["--config", CONFIG]));
    // It empties the plugins' folder before it listens there.
    wait_for("the kubelet to listen for plugins", || {
        kubelet.assert_is_running();
        UnixStream::connect(plugin::REGISTRATION).ok()
    });
    for (resource, devices) in resources {
        plugin::offer(resource, devices.clone());
    }
    let count: usize = resources.iter().map(|(_, devices)| devices.len()).sum();
    wait_for(&format!("the kubelet to have {count} devices"), || {
        kubelet.assert_is_running();
        let method = "v1.PodResourcesLister/GetAllocatableResources";
        let reply: AllocatableResourcesResponse = grpc::call(POD_RESOURCES, method, &()).ok()?;
        (reply.devices.len() == count).then_some(())
    });
    kubelet
}

/// One container, which runs a line of shell. Without `limits` it is privileged, and so has all cards.
pub fn add_pod(name: &str, team: &str, limits: Option<Value>, script: &str) {
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "namespace": NAMESPACE, "labels": { "team": team } },
        "spec": {
            // The guest has no CNI.
            "hostNetwork": true,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "volumes": [{ "name": "shared", "hostPath": { "path": SHARED } }],
            "containers": [{
                "name": "main",
                "image": IMAGE,
                "imagePullPolicy": "Never",
                "command": ["sh", "-c", script],
                "env": [{ "name": "WANDB_API_KEY", "value": SECRET }],
                "securityContext": { "privileged": limits.is_none() },
                "resources": { "limits": limits },
                "volumeMounts": [{ "name": "shared", "mountPath": SHARED }],
            }],
        },
    });
    // The kubelet must not read half of it.
    let draft = format!("{MANIFESTS}.draft");
    fs::write(&draft, pod.to_string()).unwrap();
    fs::rename(draft, format!("{MANIFESTS}/{name}.json")).unwrap();
}

pub fn delete_pod(name: &str) {
    fs::remove_file(format!("{MANIFESTS}/{name}.json")).unwrap();
}
