//! Stand-ins for container runtimes, the kubelet and Slurm, under a simulation's host root.
//!
//! They are written from the published protocols and file formats, and share nothing with the
//! agent. Wherever the real thing could hold a secret, they hold [`SECRET`].

pub mod containerd;
mod cri;
pub mod docker;
pub mod files;
mod kubelet;
mod node;
mod protobuf;
mod socket;

pub use self::{
    cri::Runtime,
    node::{Container, Device, Node, Pod, State},
    protobuf::Fields,
    socket::{Mood, Socket},
};

pub const SECRET: &str = "hunter2-c0nfidential";

pub const CONTAINERD_SOCKET: &str = "run/containerd/containerd.sock";
pub const DOCKER_SOCKET: &str = "run/docker.sock";
pub const KUBELET_SOCKET: &str = "var/lib/kubelet/pod-resources/kubelet.sock";

pub type Labels = std::collections::BTreeMap<String, String>;

pub fn labels(pairs: &[(&str, &str)]) -> Labels {
    let owned = |&(key, value): &(&str, &str)| (key.to_owned(), value.to_owned());
    pairs.iter().map(owned).collect()
}

/// A new container id.
pub fn random_id() -> String {
    format!("{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..))
}

pub fn random_uuid() -> String {
    let hex = random_id();
    [0..8, 8..12, 12..16, 16..20, 20..32]
        .map(|part| &hex[part])
        .join("-")
}
