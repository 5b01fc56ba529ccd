//! The names source: what runtimes and schedulers call a workload, and which GPUs they gave it.
//!
//! Sockets can be slow and a process's memory can hang, so all lookups run on a thread of their
//! own. This is the main loop's end of it.

mod assign;
mod container;
mod containerd;
mod cri;
mod docker;
mod environment;
mod files;
mod found;
mod keys;
mod pod;
mod slurm;
mod socket;
mod wire;
mod worker;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::sync::{mpsc, watch};

use self::assign::Card;
use crate::{
    config::Config,
    identity::Identity,
    observation::{Fact, Moment, Observation, ProcessId, Uuid},
};

const MAX_REQUESTS: usize = 4096;
/// A lookup that has taken this long is no longer waited for.
const PATIENCE: Duration = Duration::from_secs(1);

enum Request {
    /// It is new, or has moved.
    Joined(ProcessId, Arc<Identity>, Moment),
    Exec(ProcessId, Moment),
    Left(ProcessId),
}

struct Reply {
    observations: Vec<Observation>,
    /// The process whose first lookup this ends.
    done: Option<ProcessId>,
}

/// A source's name, what is wrong with it, and how many requests to it have failed.
pub type SourceState = (&'static str, Option<&'static str>, u64);

#[derive(Default)]
struct Status {
    sources: Mutex<Vec<SourceState>>,
    dropped: AtomicU64,
}

pub struct Namer {
    requests: mpsc::Sender<Request>,
    replies: mpsc::Receiver<Reply>,
    status: Arc<Status>,
    looking: HashMap<ProcessId, Moment>,
    cards: BTreeMap<Uuid, Card>,
    /// `None` until NVML has been tried.
    published: watch::Sender<Option<Vec<Card>>>,
}

impl Namer {
    pub fn start(config: Arc<Config>) -> Result<Self> {
        let ((requests, asked), (answer, replies)) =
            (mpsc::channel(MAX_REQUESTS), mpsc::channel(256));
        let (published, cards) = watch::channel(None);
        let status = Arc::<Status>::default();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(4)
            .build();
        let (runtime, shared) = (
            runtime.context("cannot start the runtime for lookups")?,
            status.clone(),
        );
        let serve = move || {
            tokio::task::LocalSet::new().block_on(
                &runtime,
                worker::serve(config, asked, answer, cards, shared),
            )
        };
        // It is never joined, so a lookup that hangs can't hold up the agent's end.
        std::thread::Builder::new()
            .name("names".to_owned())
            .spawn(serve)
            .context("cannot start a thread")?;
        Ok(Self {
            requests,
            replies,
            status,
            looking: HashMap::new(),
            cards: BTreeMap::new(),
            published,
        })
    }

    /// Keeps up with an observation on its way to the ledger.
    pub fn follow(&mut self, &Observation { at, ref fact }: &Observation) {
        let request = match fact {
            Fact::Process { id, identity, .. } | Fact::Moved { id, identity } => {
                Request::Joined(*id, identity.clone(), at)
            }
            Fact::Exec { id, .. } => Request::Exec(*id, at),
            Fact::Exit { id, .. } => Request::Left(*id),
            Fact::Gpu(gpu) => {
                return self
                    .cards
                    .entry(gpu.uuid.clone())
                    .or_default()
                    .gpu
                    .clone_from(gpu);
            }
            Fact::GpuGone(uuid) => return drop(self.cards.remove(uuid)),
            Fact::Reading { uuid, reading } => {
                return self
                    .cards
                    .get_mut(uuid)
                    .into_iter()
                    .for_each(|card| card.follow(reading));
            }
            _ => return,
        };
        let joined = if let Request::Joined(id, ..) = request {
            Some(id)
        } else {
            None
        };
        if self.requests.try_send(request).is_err() {
            self.status.dropped.fetch_add(1, Relaxed);
        } else if let Some(id) = joined {
            if self.looking.len() >= MAX_REQUESTS {
                self.looking.retain(|_, since| at - *since < PATIENCE);
            }
            self.looking.insert(id, at);
        }
    }

    /// After a whole poll, so that schedulers' ids are never matched against half of the cards.
    pub fn publish_cards(&self) {
        self.published.send_if_modified(|published| {
            let is_news = published
                .as_ref()
                .is_none_or(|cards| !cards.iter().eq(self.cards.values()));
            if is_news {
                *published = Some(self.cards.values().cloned().collect());
            }
            is_news
        });
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Vec<Observation> {
        let Some(Reply { observations, done }) = self.replies.recv().await else {
            return std::future::pending().await;
        };
        if let Some(id) = done {
            self.looking.remove(&id);
        }
        observations
    }

    pub fn is_looking(&self, until: Moment) -> bool {
        self.looking
            .values()
            .any(|&since| since <= until && until - since < PATIENCE)
    }

    pub fn sources(&self) -> Vec<SourceState> {
        self.status
            .sources
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    pub fn dropped(&self) -> u64 {
        self.status.dropped.load(Relaxed)
    }
}
