//! The pods of a Kubernetes node, which its runtime and its kubelet both tell of.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use super::{
    Labels, Runtime, SECRET, Socket, containerd, cri, kubelet, labels, random_id, random_uuid,
};

#[derive(Clone, Debug)]
pub enum Device {
    /// From a device plugin.
    Plugin { resource: String, id: String },
    /// From a DRA driver.
    Claim {
        claim: String,
        driver: String,
        name: String,
    },
}

impl Device {
    pub fn plugin(resource: &str, id: impl Into<String>) -> Self {
        Self::Plugin {
            resource: resource.into(),
            id: id.into(),
        }
    }

    pub fn gpu(id: impl Into<String>) -> Self {
        Self::plugin("nvidia.com/gpu", id)
    }

    pub fn claim(claim: &str, name: impl Into<String>) -> Self {
        Self::Claim {
            claim: claim.into(),
            driver: "gpu.nvidia.com".into(),
            name: name.into(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Container {
    pub name: String,
    pub id: String,
    pub image: String,
    pub devices: Vec<Device>,
    /// The kubelet lists its devices before the runtime has it.
    pub is_created: bool,
    /// The kubelet leaves these out of its list.
    pub is_init: bool,
}

impl Container {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            id: random_id(),
            image: "registry.example:5000/ml/torch:2.4".into(),
            devices: Vec::new(),
            is_created: true,
            is_init: false,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub sandbox_id: String,
    pub labels: Labels,
    pub annotations: Labels,
    pub containers: Vec<Container>,
    /// Its sandbox and containers have stopped. Kubelets before 1.34 list it all the same.
    pub is_finished: bool,
    /// Whether the kubelet's answer has it.
    pub is_listed: bool,
}

impl Pod {
    /// With one container, `main`.
    pub fn new(namespace: &str, name: &str) -> Self {
        let applied = format!(r#"{{"env":[{{"name":"TOKEN","value":"{SECRET}"}}]}}"#);
        Self {
            namespace: namespace.into(),
            name: name.into(),
            uid: random_uuid(),
            sandbox_id: random_id(),
            labels: labels(&[("unlisted", SECRET)]),
            annotations: labels(&[("kubectl.kubernetes.io/last-applied-configuration", &applied)]),
            containers: vec![Container::new("main")],
            is_finished: false,
            is_listed: true,
        }
    }

    pub fn labelled(mut self, pairs: &[(&str, &str)]) -> Self {
        self.labels.extend(labels(pairs));
        self
    }

    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.annotations.insert(key.into(), value.into());
        self
    }

    /// Gives its first container a device.
    pub fn given(mut self, device: Device) -> Self {
        self.containers[0].devices.push(device);
        self
    }

    /// Of its first container.
    pub fn id(&self) -> &str {
        &self.containers[0].id
    }

    /// Under the systemd cgroup driver.
    pub fn slice(&self) -> String {
        let uid = self.uid.replace('-', "_");
        format!("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid}.slice")
    }

    /// Of its first container.
    pub fn cgroup(&self, runtime: Runtime) -> String {
        format!("{}/{}", self.slice(), runtime.scope(self.id()))
    }

    /// What the kubelet labels a sandbox or a container with.
    pub fn kubelet_labels(&self, container: Option<&Container>) -> Labels {
        labels(&Vec::from_iter(self.label_pairs(container)))
    }

    pub(super) fn label_pairs<'a>(
        &'a self,
        container: Option<&'a Container>,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        let common = [
            ("io.kubernetes.pod.name", &*self.name),
            ("io.kubernetes.pod.namespace", &self.namespace),
            ("io.kubernetes.pod.uid", &self.uid),
        ];
        let name = container.map(|it| ("io.kubernetes.container.name", &*it.name));
        let own = self.labels.iter().filter(move |_| container.is_none());
        let own = own.map(|(key, value)| (&**key, &**value));
        common.into_iter().chain(name).chain(own)
    }
}

#[derive(Default)]
pub struct State {
    pub pods: Vec<Pod>,
    /// All that the device plugins offer, in use or not.
    pub allocatable: Vec<Device>,
}

#[derive(Clone)]
pub struct Node {
    root: PathBuf,
    state: Arc<Mutex<State>>,
}

impl Node {
    /// It has no pods, and serves nothing yet.
    pub fn under(host_root: &Path) -> Self {
        Self {
            root: host_root.to_owned(),
            state: Arc::default(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn offer(&self, devices: impl IntoIterator<Item = Device>) {
        self.state().allocatable.extend(devices);
    }

    /// Adds it, or replaces the one with its uid.
    pub fn put(&self, pod: &Pod) {
        let pods = &mut self.state().pods;
        pods.retain(|other| other.uid != pod.uid);
        pods.push(pod.clone());
    }

    pub fn remove(&self, pod: &Pod) {
        self.state().pods.retain(|other| other.uid != pod.uid);
    }

    pub fn serve_cri(&self, runtime: Runtime, socket: &str) -> Socket {
        let node = self.clone();
        Socket::grpc(&self.root.join(socket), move |call| {
            let pods = &node.state().pods;
            if runtime == Runtime::Containerd && call.method.starts_with("/containerd.") {
                containerd::answer_for_pods(pods, &call)
            } else {
                cri::answer(runtime, pods, &call)
            }
        })
    }

    pub fn serve_kubelet(&self, socket: &str) -> Socket {
        let node = self.clone();
        Socket::grpc(&self.root.join(socket), move |call| {
            kubelet::answer(&node.state(), &call)
        })
    }
}
