//! Names a container or a pod: first from files, which is quick, then from the runtimes.

use std::{rc::Rc, time::Duration};

use tokio::time::timeout;

use super::{
    containerd, cri, docker, files,
    found::Found,
    keys::*,
    socket::{Api, Socket},
    wire::Outcome,
    worker::Node,
};
use crate::identity::{Identity, Kind, Workload, is_hex};

const HOME_WAIT: Duration = Duration::from_millis(200);

/// Only such an id goes into a path or a request.
pub fn is_id(key: &str) -> bool {
    is_hex(key, 64)
}

pub struct Lookup<'a> {
    node: &'a Node,
    identity: &'a Identity,
    id: Option<&'a str>,
    namespace: Option<String>,
}

impl<'a> Lookup<'a> {
    /// `None` for a workload that no runtime can know.
    pub fn new(node: &'a Node, identity: &'a Identity) -> Option<Self> {
        let Workload {
            kind, key, pod_uid, ..
        } = &identity.workload;
        let id = Some(&**key).filter(|key| *kind == Kind::Container && is_id(key));
        (id.is_some() || pod_uid.is_some()).then_some(Self {
            node,
            identity,
            id,
            namespace: None,
        })
    }

    pub async fn read_files(&mut self, found: &mut Found) {
        let (config, workload) = (&self.node.config, &self.identity.workload);
        let root = &config.host_root;
        // The host's runtimes have no containers under a user's manager, whatever those are called.
        if workload.owner.is_none() {
            if let Some(id) = self.id {
                self.namespace = files::read_bundle(root, id, found);
                if !found.is_named() {
                    files::read_docker_store(config, id, found);
                }
            }
            if !found.is_named() {
                files::read_logs(root, self.id, workload.pod_uid.as_deref(), found);
            }
        }
        let (Some(id), false, None) = (self.id, found.is_named(), &workload.pod_uid) else {
            return;
        };
        let mut stored = workload
            .owner
            .is_none()
            .then(|| files::read_podman_store(root, None, id))
            .flatten();
        // One home at a time, so that a dead network mount takes one thread and no more.
        if let (None, Some(uid)) = (&stored, self.identity.uid)
            && let Ok(Ok(turn)) =
                timeout(HOME_WAIT, self.node.home_turn.clone().acquire_owned()).await
        {
            let (root, id) = (root.clone(), id.to_owned());
            stored = self
                .node
                .off_thread(move || (files::read_podman_store(&root, Some(uid), &id), turn).0)
                .await;
        }
        if let Some([name, image]) = stored {
            found.names.add(CONTAINER, &name);
            found.add_image(&image);
        }
    }

    pub async fn ask_runtimes(&self, found: &mut Found) {
        let sockets = &self.node.sockets;
        let is_in_a_pod = self.identity.workload.pod_uid.is_some() || found.names.has(POD);
        let order: &[_] = if is_in_a_pod {
            &[Api::Cri, Api::Docker]
        } else {
            &[Api::Docker, Api::Containerd, Api::Cri]
        };
        // The host's come first, so that a user can't speak for a container that isn't theirs.
        let users = self
            .identity
            .uid
            .into_iter()
            .flat_map(|uid| sockets.of_user(uid));
        let all: Vec<Rc<Socket>> = order
            .iter()
            .filter(|_| self.identity.workload.owner.is_none())
            .flat_map(|&api| sockets.of(api))
            .chain(users)
            .collect();
        found.has_failed = false;
        for socket in all {
            match self.ask(&socket, found).await {
                // Docker has a pod's names, but not its labels.
                Ok(Some(())) if is_in_a_pod && socket.api == Api::Docker => return,
                Ok(Some(())) => return (found.is_complete, found.has_failed) = (true, false),
                Ok(None) => {}
                Err(_) => found.has_failed = true,
            }
        }
        found.is_complete = !self.node.config.sockets
            && (found.is_named() || (self.id.is_none() && found.names.has(POD)));
    }

    async fn ask(&self, socket: &Socket, found: &mut Found) -> Outcome<()> {
        let config = &self.node.config;
        match (
            socket.api,
            self.id,
            self.namespace.as_deref().unwrap_or("default"),
        ) {
            (Api::Cri, id, _) => {
                cri::look_up(socket, config, &self.identity.workload, id, found).await
            }
            (Api::Docker, Some(id), _) => docker::look_up(socket, config, id, found).await,
            // Docker and CRI keep their names elsewhere.
            (Api::Containerd, _, "moby" | "k8s.io") => Ok(None),
            (Api::Containerd, Some(id), namespace) => {
                containerd::look_up(socket, config, namespace, id, found).await
            }
            _ => Ok(None),
        }
    }
}

/// Asks for a container that can't exist, so that a recovery shows even with nothing to look up.
pub async fn probe(node: &Node, socket: &Socket) {
    let (id, found) = ("0".repeat(64), &mut Found::default());
    let _ = match socket.api {
        Api::Cri => cri::container_by_id(socket, &id).await.map(|_| None),
        Api::Docker => docker::look_up(socket, &node.config, &id, found).await,
        Api::Containerd => containerd::look_up(socket, &node.config, "default", &id, found).await,
        Api::Kubelet => Ok(None),
    };
}
