//! Finds the workload behind a namespace, a pod and a container, which is all that the kubelet
//! tells of those that it has given a device.

use std::{collections::BTreeSet, path::Path, sync::Arc, time::Duration};

use crate::{
    clock,
    host::names,
    identity::{Identity, Kind, Membership, Workload, identify, printable},
    names::{
        container::{Lookup, is_id},
        cri, files,
        found::Found,
        keys::*,
        socket::Api,
        worker::Node,
    },
    observation::{Moment, Names},
};

/// How long a restart or the end of a container that never uses the driver can go unnoticed.
const RECHECK: Duration = Duration::from_secs(10);
/// The kubelet may list a pod a moment before the runtime does.
const QUICK_TRIES: u8 = 4;
const HAMI_ANNOTATION: &str = "hami.io/vgpu-devices-allocated";

/// Namespace, pod and container.
pub type Address = [String; 3];

#[derive(Clone)]
pub struct Assignee {
    pub workload: Workload,
    pub names: Arc<Names>,
    pub hami: Option<String>,
    pub has_stopped: bool,
    is_complete: bool,
    checked: Option<Moment>,
    pub tried: Moment,
    tries: u8,
}

impl Assignee {
    /// All that can be known of it at once.
    pub fn new(node: &Node, address: &Address) -> Self {
        let mut assignee = Self {
            workload: workload(address, None, None),
            names: Arc::default(),
            hami: None,
            has_stopped: false,
            is_complete: false,
            checked: None,
            tried: Moment(0),
            tries: 0,
        };
        assignee.read_logs(node, address);
        assignee.names = Arc::new(known(address).finish(&node.config, &assignee.workload, false));
        assignee
    }

    pub fn is_due(&self) -> bool {
        self.workload.kind == Kind::Pod
            || (!self.is_complete && self.tries < QUICK_TRIES)
            || self.checked.is_none_or(|at| clock::now() - at >= RECHECK)
    }

    fn read_logs(&mut self, node: &Node, address: &Address) {
        if let Some((uid, id)) = files::find_in_logs(
            &node.config.host_root,
            address.each_ref().map(String::as_str),
        ) {
            self.follow(workload(address, Some(uid), id));
        }
    }

    /// Its processes say which workload it is, whatever the runtime has said.
    pub fn adopt(&mut self, user: &Workload) {
        self.follow(user.clone());
        (self.workload, self.has_stopped) = (user.clone(), false);
    }

    fn follow(&mut self, workload: Workload) {
        // Its cgroup may say less of the same container, and that is what its processes go by.
        let is_same = workload.kind == Kind::Container && workload.key == self.workload.key;
        if !is_same && workload != self.workload {
            if workload.pod_uid != self.workload.pod_uid {
                self.hami = None;
            }
            let mut names = Names::default();
            names.add_from(&self.names, |key| {
                [NAMESPACE, POD, POD_CONTAINER].contains(&key) || key.starts_with("service.")
            });
            (self.workload, self.names, self.is_complete) = (workload, Arc::new(names), false);
        }
    }

    pub async fn check(&mut self, node: &Node, address: &Address) {
        let (mut is_found, mut has_failed, mut has_cri) = (false, false, false);
        for socket in node.sockets.of(Api::Cri) {
            match cri::by_names(&socket, address.each_ref().map(String::as_str)).await {
                Ok(Some((mut sandbox, container))) => {
                    self.has_stopped = !sandbox.is_ready();
                    let id = container
                        .map(|container| container.id)
                        .filter(|id| is_id(id));
                    self.follow(workload(address, Some(sandbox.pod.uid), id));
                    self.hami = sandbox.annotations.remove(HAMI_ANNOTATION);
                    is_found = true;
                    break;
                }
                Ok(None) => has_cri |= cri::is_served(&socket).await,
                Err(_) => (has_failed, has_cri) = (true, true),
            }
        }
        // While the runtime is away, what it last said is better than the logs.
        let stands = has_failed && self.workload.kind == Kind::Container;
        if !is_found && !stands {
            self.read_logs(node, address);
        }
        if !self.is_complete {
            let identity = Identity {
                workload: self.workload.clone(),
                slurm_step: None,
                uid: None,
            };
            let mut found = known(address);

            if let Some(mut lookup) = Lookup::new(node, &identity) {
                lookup.read_files(&mut found).await;
                lookup.ask_runtimes(&mut found).await;
            }
            // Until its sandbox is there, its labels are still to come.
            found.has_failed |= !is_found && has_cri;
            self.names = Arc::new(found.finish(&node.config, &self.workload, true));
            self.is_complete = found.is_complete;
        }
        (self.tried, self.tries) = (clock::now(), self.tries.saturating_add(1));
        self.checked = Some(self.tried).filter(|_| !has_failed);
    }
}

fn known(address: &Address) -> Found {
    let mut found = Found::default();
    [NAMESPACE, POD, POD_CONTAINER]
        .into_iter()
        .zip(address)
        .for_each(|(key, name)| found.names.add(key, name));
    found
}

fn workload(address: &Address, pod_uid: Option<String>, id: Option<String>) -> Workload {
    let (kind, key) = id.map_or_else(
        || (Kind::Pod, printable(&address.join("/"))),
        |id| (Kind::Container, id),
    );
    Workload {
        kind,
        key,
        pod_uid: pod_uid.map(|uid| printable(&uid)),
        slurm_job: None,
        owner: None,
    }
}

/// The uids of the pods that have a cgroup, which the kubelet removes as a pod finishes.
/// `None` where the pods' cgroups are not in their usual place.
pub fn with_cgroups(host_root: &Path) -> Option<BTreeSet<String>> {
    let places = ["", "unified", "systemd"]
        .into_iter()
        .flat_map(|mount| ["kubepods.slice", "kubepods"].map(|top| (mount, top)));
    let mut tops = places.map(|(mount, top)| (host_root.join("sys/fs/cgroup").join(mount), top));
    let uid_of = |path: String| {
        identify(&[Membership {
            controllers: String::new(),
            path,
        }])
        .workload
        .pod_uid
    };
    tops.find_map(|(mount, top)| {
        let mut uids = BTreeSet::new();
        for name in names(mount.join(top)) {
            if name.contains("burstable") || name.contains("besteffort") {
                uids.extend(
                    names(mount.join(top).join(&name))
                        .filter(|pod| pod.contains("pod"))
                        .filter_map(|pod| uid_of(format!("/{top}/{name}/{pod}"))),
                );
            } else if name.contains("pod") {
                uids.extend(uid_of(format!("/{top}/{name}")));
            }
        }
        (!uids.is_empty()).then_some(uids)
    })
}
