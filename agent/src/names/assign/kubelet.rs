//! What the kubelet has given to its pods.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use tokio::{
    task::{JoinHandle, spawn_local},
    time::{Instant, timeout_at},
};

use super::{
    Card, Named, Target,
    devices::{self, Id},
    outsiders,
    pod_resources::{self, Container, Devices, Pod},
    pods::{self, Address, Assignee},
};
use crate::{
    clock,
    identity::{Kind, Workload},
    names::{
        files,
        keys::*,
        socket::{Api, Socket},
        worker::Node,
    },
    observation::{Answer, MILLION, Moment, Scheduler},
};

/// Pods run on while the kubelet is away, but not for ever.
const ANSWER_LIFE: Duration = Duration::from_secs(600);
/// A kubelet that has restarted lists no pods at first, and then only some, while they all run on.
const RECOVERY: Duration = Duration::from_secs(60);
const CAPACITY_PERIOD: Duration = Duration::from_secs(20);
/// How long a round waits for the runtime. What it says later counts in a later round.
const CHECK_TIME: Duration = Duration::from_millis(700);
/// At a time, which leaves the runtime room for other lookups.
const MAX_CHECKS: usize = 16;
const MAX_ASSIGNEES: usize = 4096;
const DRA_DRIVER: &str = "gpu.nvidia.com";

#[derive(Default)]
pub struct Kubelet {
    last: Option<Answer>,
    /// When it last failed, or began to list no pods.
    faltered: Option<Moment>,
    had_pods: bool,
    capacity: Vec<Devices>,
    capacity_read: Option<Moment>,
    assignees: BTreeMap<Address, Assignee>,
    checks: BTreeMap<Address, JoinHandle<Assignee>>,
}

/// One container's GPUs.
#[derive(Default)]
struct Given {
    whole: Vec<Target>,
    replicas: Vec<Target>,
    has_hami: bool,
    is_unresolved: bool,
}

impl Given {
    fn to(container: &Container, cards: &[Card]) -> Option<Self> {
        let mut given = Self::default();
        for id in ids(&container.devices, cards) {
            match id {
                Id::Whole(target) => given.whole.push(target),
                Id::Replica(target) => given.replicas.push(target),
                Id::Hami(_) => given.has_hami = true,
                Id::Unresolved => given.is_unresolved = true,
                Id::NoGpu => {}
            }
        }
        // A claim that is not prepared yet lists no device, and may be for a GPU.
        given.is_unresolved |= container
            .claims
            .iter()
            .any(|claim| claim.devices.is_empty());
        for device in container.claims.iter().flat_map(|claim| &claim.devices) {
            // Older kubelets give only `k8s.gpu.nvidia.com/claim=CLAIMUID-DEVICE`.
            let mut cdi = device
                .cdi_names
                .iter()
                .map(|name| &*name.text)
                .filter(|name| name.contains(DRA_DRIVER))
                .peekable();
            if device.driver == DRA_DRIVER || cdi.peek().is_some() {
                let in_cdi = cdi
                    .filter_map(|name| Some(&name[name.find('=')?..]))
                    .filter_map(|name| Some(&name[name.find("gpu-")?..]));
                let target = [&*device.name]
                    .into_iter()
                    .chain(in_cdi)
                    .find_map(|name| devices::of_claim(cards, name));
                given.is_unresolved |= target.is_none();
                given.whole.extend(target);
            }
        }
        (given.is_unresolved
            || given.has_hami
            || !given.whole.is_empty()
            || !given.replicas.is_empty())
        .then_some(given)
    }
}

fn ids<'a>(devices: &'a [Devices], cards: &'a [Card]) -> impl Iterator<Item = Id> + 'a {
    devices.iter().flat_map(move |devices| {
        devices
            .ids
            .iter()
            .map(move |id| devices::of_plugin(cards, &devices.resource, id))
    })
}

fn address(pod: &Pod, container: &Container) -> Address {
    [&pod.namespace, &pod.name, &container.name].map(String::clone)
}

impl Kubelet {
    pub async fn ask(&mut self, node: &Rc<Node>, cards: &[Card]) -> Option<Named> {
        let asked_at = clock::now();
        let sockets = node.sockets.of(Api::Kubelet);
        for socket in &sockets {
            if let Ok(Some(pods)) = pod_resources::list(socket).await {
                let (mut answer, names) = self.answer(node, socket, cards, &pods, asked_at).await;
                if std::mem::replace(&mut self.had_pods, !pods.is_empty()) && pods.is_empty() {
                    self.faltered = Some(asked_at);
                }
                if self.faltered.is_some_and(|at| asked_at - at < RECOVERY) {
                    self.keep_running_pods(node, &mut answer);
                }
                self.last = Some(answer.clone());
                return Some((answer, names));
            }
        }
        sockets.first()?;
        self.faltered = Some(asked_at);
        let mut stale = Answer::empty(Scheduler::Kubernetes, asked_at);
        if let Some(last) = self
            .last
            .as_ref()
            .filter(|last| asked_at - last.asked_at < ANSWER_LIFE)
        {
            (stale.grants, stale.unresolved) = (last.grants.clone(), last.unresolved.clone());
        }
        Some((stale, Vec::new()))
    }

    /// Adds the last answer's grants to pods that this one lacks, but that plainly run.
    fn keep_running_pods(&self, node: &Node, answer: &mut Answer) {
        let mut running = pods::with_cgroups(&node.config.host_root).unwrap_or_default();
        let watched = node.watched.borrow();
        running.extend(
            watched
                .iter()
                .filter(|(_, watched)| watched.processes > 0)
                .filter_map(|(workload, _)| workload.pod_uid.clone()),
        );
        for grant in &answer.grants {
            grant
                .workload
                .pod_uid
                .iter()
                .for_each(|uid| _ = running.remove(uid));
        }
        let earlier = self.last.iter().flat_map(|last| &last.grants);
        answer.grants.extend(
            earlier
                .filter(|grant| {
                    grant
                        .workload
                        .pod_uid
                        .as_ref()
                        .is_some_and(|uid| running.contains(uid))
                })
                .cloned(),
        );
    }

    async fn answer(
        &mut self,
        node: &Rc<Node>,
        socket: &Socket,
        cards: &[Card],
        pods: &[Pod],
        asked_at: Moment,
    ) -> Named {
        let containers = || {
            pods.iter()
                .flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)))
        };
        let given = containers().filter_map(|(pod, container)| {
            Given::to(container, cards).map(|given| (address(pod, container), given))
        });
        let given: Vec<_> = given.take(MAX_ASSIGNEES).collect();
        let has_newcomer = given
            .iter()
            .any(|(address, _)| !self.assignees.contains_key(address));
        if (has_newcomer
            || self
                .capacity_read
                .is_none_or(|at| asked_at - at >= CAPACITY_PERIOD))
            && let Ok(capacity) = pod_resources::allocatable(socket).await
        {
            (self.capacity, self.capacity_read) = (capacity.unwrap_or_default(), Some(asked_at));
        }
        let users = users(node);
        self.find_assignees(node, &given, &users).await;

        let mut answer = Answer::empty(Scheduler::Kubernetes, asked_at);
        let mut replicas: BTreeMap<Target, u32> = BTreeMap::new();
        let mut managed = BTreeSet::new();
        for id in ids(&self.capacity, cards) {
            if let Id::Replica(target) = &id {
                *replicas.entry(target.clone()).or_default() += 1;
            }
            if let Id::Whole(target) | Id::Replica(target) | Id::Hami(Some(target)) = id {
                managed.insert(target.gpu);
            }
        }

        let with_cgroups = (!given.is_empty())
            .then(|| pods::with_cgroups(&node.config.host_root))
            .flatten();
        let mut unsure: BTreeSet<&[String]> = BTreeSet::new();
        let mut names = Vec::new();
        for (index, (address, one)) in given.iter().enumerate() {
            let (assignee, user) = (&self.assignees[address], users.get(address));
            let workload = user.unwrap_or(&assignee.workload);
            let has_no_cgroup = with_cgroups
                .as_ref()
                .zip(workload.pod_uid.as_ref())
                .is_some_and(|(uids, uid)| !uids.contains(uid));
            if user.is_none() && (assignee.has_stopped || has_no_cgroup) {
                unsure.insert(&address[..2]);
                continue;
            }
            let whole = one.whole.iter().map(|target| (target.clone(), MILLION));
            // Without the capacity, the replicas in use share the card.
            let parts = one.replicas.iter().map(|target| {
                (
                    target.clone(),
                    MILLION.div_ceil(replicas.get(target).map_or(1, |&count| count)),
                )
            });
            let hami = if one.has_hami {
                hami(&given, index, assignee, cards)
            } else {
                Some(Vec::new())
            };
            if one.is_unresolved || hami.is_none() {
                answer.unresolved.push(workload.clone());
                unsure.insert(&address[..2]);
            }
            let all = whole.chain(parts).chain(hami.into_iter().flatten());
            answer
                .grants
                .extend(all.map(|(target, millionths)| target.grant(workload, millionths)));
            if *workload == assignee.workload {
                names.push((workload.clone(), assignee.names.clone()));
            }
        }
        managed.extend(answer.grants.iter().map(|grant| grant.gpu.clone()));

        // A kubelet that has no GPUs to give says nothing of who may use them.
        if !managed.is_empty() && given.len() < MAX_ASSIGNEES {
            let listed = containers()
                .filter_map(|(pod, container)| users.get_key_value(&address(pod, container)));
            let sure = listed.filter(|(address, _)| !unsure.contains(&address[..2]));
            answer.members = sure.map(|(_, workload)| workload.clone()).collect();
            answer.outsiders = outsiders(node, &[]);
        }
        answer.managed = managed.into_iter().collect();
        (answer, names)
    }

    async fn find_assignees(
        &mut self,
        node: &Rc<Node>,
        given: &[(Address, Given)],
        users: &BTreeMap<Address, Workload>,
    ) {
        let mut before = std::mem::take(&mut self.assignees);
        for (address, _) in given {
            let assignee = before
                .remove(address)
                .unwrap_or_else(|| Assignee::new(node, address));
            self.assignees.entry(address.clone()).or_insert(assignee);
        }
        let mut due: Vec<_> = given
            .iter()
            .filter_map(|(address, one)| {
                let (assignee, user) = (self.assignees.get_mut(address)?, users.get(address));
                user.into_iter().for_each(|user| assignee.adopt(user));
                // A container that uses the driver is plainly there, and has a lookup of its own.
                let is_due = (one.has_hami && assignee.hami.is_none())
                    || (user.is_none() && assignee.is_due());
                (is_due && !self.checks.contains_key(address))
                    .then(|| (address.clone(), assignee.clone()))
            })
            .collect();
        due.sort_by_key(|(_, assignee)| std::cmp::Reverse(assignee.tried));

        let deadline = Instant::now() + CHECK_TIME;
        loop {
            while self.checks.len() < MAX_CHECKS
                && let Some((address, mut assignee)) = due.pop()
            {
                let (node, its) = (node.clone(), address.clone());
                let check = async move {
                    assignee.check(&node, &its).await;
                    assignee
                };
                self.checks.insert(address, spawn_local(check));
            }
            for (address, mut check) in std::mem::take(&mut self.checks) {
                match (
                    timeout_at(deadline, &mut check).await,
                    self.assignees.get_mut(&address),
                ) {
                    (Ok(Ok(checked)), Some(assignee)) => *assignee = checked,
                    (Ok(_), _) => {}
                    (Err(_), _) => drop(self.checks.insert(address, check)),
                }
            }
            if due.is_empty() || Instant::now() >= deadline {
                return;
            }
        }
    }
}

/// The containers that use the driver now, by their names. Of two with one name, the later.
fn users(node: &Node) -> BTreeMap<Address, Workload> {
    // A pod that was deleted by force may run on, while the kubelet speaks of its successor.
    let replaced = files::replaced_pods(&node.config.host_root);
    let all = node.watched.borrow();
    let mut present: Vec<_> = all
        .values()
        .filter(|watched| {
            let Workload {
                kind,
                owner,
                pod_uid,
                ..
            } = &watched.identity.workload;
            watched.processes > 0
                && *kind == Kind::Container
                && owner.is_none()
                && pod_uid.as_ref().is_none_or(|uid| !replaced.contains(uid))
        })
        .collect();
    present.sort_by_key(|watched| watched.latest.start_ticks);
    let named = present.into_iter().filter_map(|watched| {
        let [namespace, pod, container] =
            [NAMESPACE, POD, POD_CONTAINER].map(|key| watched.names.get(key).map(str::to_owned));
        Some((
            [namespace?, pod?, container?],
            watched.identity.workload.clone(),
        ))
    });
    named.collect()
}

/// The annotation has the pod's containers in the order in which the kubelet lists them.
fn hami(
    given: &[(Address, Given)],
    index: usize,
    assignee: &Assignee,
    cards: &[Card],
) -> Option<Vec<(Target, u32)>> {
    let pod = &given[index].0[..2];
    let count = |among: &[(Address, Given)]| {
        among
            .iter()
            .filter(|(address, one)| address[..2] == *pod && one.has_hami)
            .count()
    };
    let mut containers = devices::of_hami(cards, assignee.hami.as_ref()?);
    // Init containers come first, and the kubelet leaves them out.
    let skipped = containers.len().checked_sub(count(given))?;
    containers.swap_remove(skipped + count(&given[..index]))
}
