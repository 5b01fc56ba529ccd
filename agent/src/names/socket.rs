//! The node's sockets, and how each has fared. One that fails is left alone for a while.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use tokio::{sync::Semaphore, time::timeout};
use tracing::{info, warn};

use super::{
    SourceState,
    wire::{Failure, Outcome},
};
use crate::{backoff::Backoff, clock, config::Config};

const DEADLINE: Duration = Duration::from_secs(5);
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(16));
/// Beyond that a slow runtime is not asked, and the lookup is tried again later.
const MAX_IN_FLIGHT: usize = 32;
const MAX_IN_FLIGHT_FOR_A_USER: usize = 4;
const MAX_USERS: usize = 256;

/// containerd's state directories, each of which has its bundles.
pub const CONTAINERD: [(&str, &str); 4] = [
    ("run/containerd/containerd.sock", "run/containerd"),
    ("run/k3s/containerd/containerd.sock", "run/k3s/containerd"),
    ("run/k0s/containerd.sock", "run/k0s/containerd"),
    (
        "var/snap/microk8s/common/run/containerd.sock",
        "var/snap/microk8s/common/run/containerd",
    ),
];
const OTHER_CRI: [&str; 2] = ["run/crio/crio.sock", "run/cri-dockerd.sock"];
/// Under `run`, and under a user's runtime directory.
const DOCKER: [&str; 2] = ["docker.sock", "podman/podman.sock"];
const KUBELETS: [&str; 3] = [
    "var/lib/kubelet",
    "var/lib/k0s/kubelet",
    "var/snap/microk8s/common/var/lib/kubelet",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Cri,
    Containerd,
    Docker,
    Kubelet,
}

impl Api {
    fn word(self) -> &'static str {
        match self {
            Self::Cri => "cri",
            Self::Containerd => "containerd",
            Self::Docker => "docker",
            Self::Kubelet => "kubelet",
        }
    }
}

pub struct Socket {
    pub api: Api,
    pub path: PathBuf,
    /// The user who runs it, and so chooses its answers.
    pub owner: Option<u32>,
    was_asked: Cell<bool>,
    backoff: Cell<Backoff>,
    problem: Cell<Option<Failure>>,
    failures: Cell<u64>,
    in_flight: Semaphore,
}

impl Socket {
    fn new(api: Api, path: PathBuf, owner: Option<u32>) -> Rc<Self> {
        Rc::new(Self {
            api,
            path,
            owner,
            was_asked: Cell::new(false),
            backoff: Cell::new(BACKOFF),
            problem: Cell::new(None),
            failures: Cell::new(0),
            in_flight: Semaphore::new(owner.map_or(MAX_IN_FLIGHT, |_| MAX_IN_FLIGHT_FOR_A_USER)),
        })
    }

    /// A runtime may remove its socket while it restarts, so one that has been there counts on.
    fn is_there(&self) -> bool {
        match self.owner {
            None => self.was_asked.get() || self.path.exists(),
            // A user's link could lead to a mount that hangs.
            Some(_) => self.path.symlink_metadata().is_ok(),
        }
    }

    pub async fn ask<T>(&self, request: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        if let (Some(problem), false) =
            (self.problem.get(), self.backoff.get().is_due(clock::now()))
        {
            return Err(problem);
        }
        let _turn = self.in_flight.try_acquire().or(Err(Failure::Timeout))?;
        self.was_asked.set(true);
        let outcome = timeout(DEADLINE, request)
            .await
            .unwrap_or(Err(Failure::Timeout));
        self.note(outcome.as_ref().err().copied());
        outcome
    }

    fn note(&self, problem: Option<Failure>) {
        let (mut backoff, path) = (self.backoff.get(), self.path.display());
        let was_failing = self.problem.replace(problem).is_some();
        self.failures
            .set(self.failures.get() + u64::from(problem.is_some()));
        match problem {
            None => drop(backoff.succeeded()),
            // Requests that were under way together are one failure.
            Some(_) if backoff.is_due(clock::now()) => drop(backoff.failed(clock::now())),
            Some(_) => {}
        }
        self.backoff.set(backoff);
        let lost = if self.api == Api::Kubelet {
            "assignments are not known"
        } else {
            "names and labels may be missing"
        };
        match (problem, was_failing, self.owner) {
            (None, true, None) => info!("{path} answers again"),
            (Some(problem), false, None) => warn!(
                "cannot ask {} at {path} ({}), so {lost} until it answers. Check that it runs, and that the agent may use its socket",
                self.api.word(),
                problem.word()
            ),
            _ => {}
        }
    }
}

pub struct Sockets {
    hosts: Vec<Rc<Socket>>,
    /// `None` if sockets are turned off.
    user_directories: Option<PathBuf>,
    users: RefCell<BTreeMap<u32, Vec<Rc<Socket>>>>,
}

impl Sockets {
    pub fn new(config: &Config) -> Self {
        let containerd = CONTAINERD.map(|(socket, _)| PathBuf::from(socket));
        let usual_cri = containerd
            .iter()
            .cloned()
            .chain(OTHER_CRI.map(PathBuf::from))
            .collect();
        let lists: [(_, _, Vec<PathBuf>); 4] = [
            (Api::Cri, &config.cri_sockets, usual_cri),
            (Api::Containerd, &Vec::new(), containerd.into()),
            (
                Api::Docker,
                &config.docker_sockets,
                DOCKER.map(|socket| Path::new("run").join(socket)).into(),
            ),
            (
                Api::Kubelet,
                &config.kubelet_sockets,
                KUBELETS
                    .map(|root| Path::new(root).join("pod-resources/kubelet.sock"))
                    .into(),
            ),
        ];
        let hosts = lists
            .iter()
            .filter(|_| config.sockets)
            .flat_map(|(api, extra, usual)| {
                let paths = extra
                    .iter()
                    .chain(usual.iter().filter(|path| !extra.contains(path)));
                paths.map(|path| Socket::new(*api, config.host_root.join(path), None))
            });
        Self {
            hosts: hosts.collect(),
            user_directories: config.sockets.then(|| config.host_root.join("run/user")),
            users: RefCell::default(),
        }
    }

    pub fn of(&self, api: Api) -> Vec<Rc<Socket>> {
        self.hosts
            .iter()
            .filter(|socket| socket.api == api && socket.is_there())
            .cloned()
            .collect()
    }

    pub fn of_user(&self, uid: u32) -> Vec<Rc<Socket>> {
        let Some(directory) = self
            .user_directories
            .as_ref()
            .map(|all| all.join(uid.to_string()))
        else {
            return Vec::new();
        };
        let mut users = self.users.borrow_mut();
        if users.len() >= MAX_USERS {
            // Only their backoffs are lost.
            users.clear();
        }
        let sockets = users.entry(uid).or_insert_with(|| {
            DOCKER
                .map(|socket| Socket::new(Api::Docker, directory.join(socket), Some(uid)))
                .into()
        });
        sockets
            .iter()
            .filter(|socket| socket.is_there())
            .cloned()
            .collect()
    }

    pub fn due_for_a_retry(&self) -> Vec<Rc<Socket>> {
        let is_due = |socket: &&Rc<Socket>| {
            socket.problem.get().is_some()
                && socket.backoff.get().is_due(clock::now())
                && socket.in_flight.available_permits() == MAX_IN_FLIGHT
        };
        self.hosts.iter().filter(is_due).cloned().collect()
    }

    /// Of the APIs that have been asked.
    pub fn states(&self) -> Vec<SourceState> {
        let asked: Vec<_> = self
            .hosts
            .iter()
            .filter(|socket| socket.was_asked.get())
            .collect();
        let states = asked.chunk_by(|a, b| a.api == b.api).map(|sockets| {
            let problem = sockets.iter().find_map(|socket| socket.problem.get());
            (
                sockets[0].api.word(),
                problem.map(Failure::word),
                sockets.iter().map(|socket| socket.failures.get()).sum(),
            )
        });
        states.collect()
    }
}
