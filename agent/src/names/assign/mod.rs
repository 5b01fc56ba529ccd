//! Asks the schedulers which GPUs they have given to whom.

mod devices;
mod gres;
mod kubelet;
mod pod_resources;
mod pods;
mod slurm;

use std::{rc::Rc, sync::Arc, time::Duration};

pub use slurm::job_directories;
use tokio::{sync::watch, task::spawn_local, time::timeout};

use super::worker::Node;
use crate::{
    clock,
    identity::Workload,
    observation::{Answer, Fact, Gpu, Grant, Instance, Names, Reading, Uuid},
};

const PERIOD: Duration = Duration::from_secs(2);

/// What a scheduler's id for a GPU is matched against.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    pub gpu: Gpu,
    memory_bytes: Option<u64>,
    instances: Vec<Arc<Instance>>,
}

impl Card {
    pub fn follow(&mut self, reading: &Reading) {
        self.memory_bytes = reading
            .gauges
            .memory
            .ok()
            .map(|memory| memory.total_bytes)
            .or(self.memory_bytes);
        self.instances = reading
            .instances
            .iter()
            .map(|read| read.instance.clone())
            .collect();
    }
}

/// A card, or an instance of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    gpu: Uuid,
    instance: Option<Uuid>,
}

impl Target {
    fn grant(self, workload: &Workload, millionths: u32) -> Grant {
        Grant {
            workload: workload.clone(),
            gpu: self.gpu,
            instance: self.instance,
            millionths,
        }
    }
}

/// An answer, with the names of those that it brings into the books.
type Named = (Answer, Vec<(Workload, Arc<Names>)>);

pub fn start(node: &Rc<Node>, cards: watch::Receiver<Option<Vec<Card>>>) {
    let mut kubelet = kubelet::Kubelet::default();
    spawn_local(keep_asking(
        node.clone(),
        cards.clone(),
        async move |node, cards| kubelet.ask(node, cards).await,
    ));
    let mut slurm = slurm::Slurm::default();
    spawn_local(keep_asking(
        node.clone(),
        cards,
        async move |node, cards| slurm.ask(node, cards).await,
    ));
}

/// `ask` gives `None` on a node that doesn't have its scheduler.
async fn keep_asking(
    node: Rc<Node>,
    mut cards: watch::Receiver<Option<Vec<Card>>>,
    mut ask: impl AsyncFnMut(&Rc<Node>, &[Card]) -> Option<Named>,
) {
    while !matches!(timeout(PERIOD, cards.changed()).await, Ok(Err(_))) {
        let Some(cards) = cards.borrow_and_update().clone() else {
            continue;
        };
        if let Some((answer, names)) = ask(&node, &cards).await {
            let names = names
                .into_iter()
                .map(|(workload, names)| Fact::Named { workload, names });
            node.tell(
                [Fact::Assigned(Box::new(answer))].into_iter().chain(names),
                clock::now(),
                None,
            )
            .await;
        }
    }
}

/// The workloads that use the driver and are neither in a pod nor in a job, nor of those users.
fn outsiders(node: &Node, but_those_of: &[u32]) -> Vec<Workload> {
    let all = node.watched.borrow();
    let outside = all.iter().filter(|(workload, watched)| {
        // One whose lookup is under way may yet turn out to be a pod's.
        (workload.pod_uid.is_none() || workload.owner.is_some())
            && watched
                .identity
                .uid
                .is_none_or(|uid| !but_those_of.contains(&uid))
            && workload.slurm_job.is_none()
            && watched.is_looked_up
            && !watched.names.has(super::keys::POD)
    });
    outside.map(|(workload, _)| workload.clone()).collect()
}
