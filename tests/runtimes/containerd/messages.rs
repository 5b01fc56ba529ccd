//! The fields of cri-api's `runtime/v1/api.proto` that it takes to run a container.

use std::collections::BTreeMap;

use prost::Message;

/// `NamespaceMode`
pub const NODE: i32 = 2;
/// `ContainerState`
pub const CONTAINER_EXITED: i32 = 2;

/// Any message whose one field of interest is the first, and a string: an id, a name or an image.
#[derive(Clone, Message)]
pub struct Text {
    #[prost(string, tag = "1")]
    pub text: String,
}

#[derive(Message)]
pub struct RunPodSandboxRequest {
    #[prost(message, required, tag = "1")]
    pub config: PodSandboxConfig,
}

#[derive(Clone, Message)]
pub struct PodSandboxConfig {
    #[prost(message, required, tag = "1")]
    pub metadata: PodSandboxMetadata,
    #[prost(btree_map = "string, string", tag = "6")]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "7")]
    pub annotations: BTreeMap<String, String>,
    #[prost(message, required, tag = "8")]
    pub linux: LinuxPodSandboxConfig,
}

#[derive(Clone, Message)]
pub struct PodSandboxMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
}

#[derive(Clone, Message)]
pub struct LinuxPodSandboxConfig {
    #[prost(string, tag = "1")]
    pub cgroup_parent: String,
    #[prost(message, required, tag = "2")]
    pub security_context: LinuxSandboxSecurityContext,
}

#[derive(Clone, Message)]
pub struct LinuxSandboxSecurityContext {
    #[prost(message, required, tag = "1")]
    pub namespace_options: NamespaceOption,
}

#[derive(Clone, Message)]
pub struct NamespaceOption {
    #[prost(int32, tag = "1")]
    pub network: i32,
}

#[derive(Message)]
pub struct CreateContainerRequest {
    #[prost(string, tag = "1")]
    pub pod_sandbox_id: String,
    #[prost(message, required, tag = "2")]
    pub config: ContainerConfig,
    #[prost(message, required, tag = "3")]
    pub sandbox_config: PodSandboxConfig,
}

#[derive(Message)]
pub struct ContainerConfig {
    #[prost(message, required, tag = "1")]
    pub metadata: Text,
    #[prost(message, required, tag = "2")]
    pub image: Text,
    #[prost(string, repeated, tag = "3")]
    pub command: Vec<String>,
    /// `KeyValue` has the layout of a map's entry.
    #[prost(btree_map = "string, string", tag = "6")]
    pub envs: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "7")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "8")]
    pub devices: Vec<Device>,
    #[prost(btree_map = "string, string", tag = "9")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub container_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
}

#[derive(Message)]
pub struct Device {
    #[prost(string, tag = "1")]
    pub container_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
    #[prost(string, tag = "3")]
    pub permissions: String,
}

#[derive(Message)]
pub struct ContainerStatusResponse {
    #[prost(message, required, tag = "1")]
    pub status: ContainerStatus,
}

#[derive(Message)]
pub struct ContainerStatus {
    #[prost(int32, tag = "3")]
    pub state: i32,
    #[prost(int32, tag = "7")]
    pub exit_code: i32,
}
