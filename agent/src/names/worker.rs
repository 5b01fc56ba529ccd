//! The thread that looks names up: once for each workload, and again while they are incomplete.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    rc::Rc,
    sync::{Arc, PoisonError, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::{Semaphore, mpsc, watch},
    task::{spawn_blocking, spawn_local},
    time::{MissedTickBehavior, interval, timeout},
};

use super::{
    Reply, Request, Status,
    assign::{self, Card},
    container::{self, Lookup},
    environment::{self, Inside},
    found::Found,
    keys::VM,
    slurm::Job,
    socket::Sockets,
};
use crate::{
    backoff::Backoff,
    clock,
    config::Config,
    host::cgroup::Cgroups,
    identity::{Identity, Kind, Workload},
    observation::{Fact, Moment, Names, Observation, ProcessId},
    processes,
};

const MAX_WATCHED: usize = 16_384;
const MAX_LOOKUPS: usize = 256;
const MAX_OFF_THREAD: usize = 256;
const OFF_THREAD_DEADLINE: Duration = Duration::from_secs(2);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8));
/// As long as the ledger keeps an ended workload.
const LINGER: Duration = Duration::from_secs(30);
/// How often `/proc` is asked for exits that a full queue lost.
const SWEEP_PERIOD: Duration = Duration::from_secs(60);

/// What all tasks on this thread share.
pub struct Node {
    pub config: Arc<Config>,
    pub sockets: Sockets,
    pub cgroups: Cgroups,
    pub watched: RefCell<BTreeMap<Workload, Watched>>,
    members: RefCell<HashMap<ProcessId, Arc<Identity>>>,
    replies: mpsc::Sender<Reply>,
    status: Arc<Status>,
    off_thread: Arc<Semaphore>,
    pub home_turn: Arc<Semaphore>,
}

/// A workload that has processes which use the driver, or had them lately.
pub struct Watched {
    pub identity: Arc<Identity>,
    pub names: Arc<Names>,
    pub job: Option<Box<Job>>,
    pub processes: usize,
    pub latest: ProcessId,
    left: Moment,
    pub is_looked_up: bool,
    is_complete: bool,
    /// What has been gathered, while more may come and no lookup is under way.
    unfinished: Option<Box<Found>>,
    retry: Backoff,
}

pub async fn serve(
    config: Arc<Config>,
    mut requests: mpsc::Receiver<Request>,
    replies: mpsc::Sender<Reply>,
    cards: watch::Receiver<Option<Vec<Card>>>,
    status: Arc<Status>,
) {
    let node = Rc::new(Node {
        sockets: Sockets::new(&config),
        cgroups: Cgroups::find(&config.host_root),
        config,
        watched: RefCell::default(),
        members: RefCell::default(),
        replies,
        status,
        off_thread: Arc::new(Semaphore::new(MAX_OFF_THREAD)),
        home_turn: Arc::new(Semaphore::new(1)),
    });
    assign::start(&node, cards);
    let turns = Arc::new(Semaphore::new(MAX_LOOKUPS));
    let mut ticks = interval(Duration::from_secs(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut swept = clock::now();
    loop {
        let request = tokio::select! {
            request = requests.recv() => request,
            _ = ticks.tick() => {
                if clock::now() - swept >= SWEEP_PERIOD {
                    swept = clock::now();
                    node.sweep();
                }
                node.retry(&turns);
                continue;
            }
        };
        let (id, at, identity) = match request {
            Some(Request::Joined(id, identity, at)) => (id, at, Some(identity)),
            Some(Request::Exec(id, at)) => (id, at, None),
            Some(Request::Left(id)) => {
                node.leave(id);
                continue;
            }
            None => return,
        };
        let turn = turns.clone().acquire_owned().await;
        let found = identity
            .as_ref()
            .and_then(|identity| node.join(id, identity));
        let node = node.clone();
        spawn_local(async move {
            let inside = node.read_process(id, at);
            match (&identity, found) {
                (Some(identity), Some(found)) if identity.workload.slurm_job.is_some() => {
                    node.look_up(identity, id, inside.await, found, at).await;
                }
                // Only a job's names depend on the process, whose memory may be locked.
                (Some(identity), Some(found)) => {
                    let named = async {
                        node.look_up(identity, id, None, found, at).await;
                        node.tell_names(&identity.workload, at, None).await;
                    };
                    tokio::join!(inside, named);
                }
                _ => drop(inside.await),
            }
            if let Some(identity) = identity {
                node.tell_names(&identity.workload, at, Some(id)).await;
            }
            drop(turn);
        });
    }
}

impl Node {
    /// For reads that can hang. The threads that do are lost, but never more than the pool has.
    pub async fn off_thread<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let done = async {
            let turn = self.off_thread.clone().try_acquire_owned().ok()?;
            timeout(
                OFF_THREAD_DEADLINE,
                spawn_blocking(move || (read(), turn).0),
            )
            .await
            .ok()?
            .ok()
        };
        let outcome = done.await;
        self.status
            .dropped
            .fetch_add(outcome.is_none().into(), Relaxed);
        outcome?
    }

    fn publish_states(&self) {
        *self
            .status
            .sources
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = self.sockets.states();
    }

    pub async fn tell(
        &self,
        facts: impl IntoIterator<Item = Fact>,
        at: Moment,
        done: Option<ProcessId>,
    ) {
        self.publish_states();
        let observations: Vec<_> = facts
            .into_iter()
            .map(|fact| Observation { at, fact })
            .collect();
        if !observations.is_empty() || done.is_some() {
            // It fails only when the agent is stopping.
            let _ = self.replies.send(Reply { observations, done }).await;
        }
    }

    /// `at` is when the process appeared, so that its names are booked along with it.
    async fn tell_names(&self, workload: &Workload, at: Moment, done: Option<ProcessId>) {
        let names = self
            .watched
            .borrow()
            .get(workload)
            .map(|watched| watched.names.clone());
        let names = names.filter(|names| names.iter().next().is_some());
        self.tell(
            names.map(|names| Fact::Named {
                workload: workload.clone(),
                names,
            }),
            at,
            done,
        )
        .await;
    }

    /// Returns what to begin a lookup with, if one is called for.
    fn join(&self, id: ProcessId, identity: &Arc<Identity>) -> Option<Box<Found>> {
        if self
            .members
            .borrow()
            .get(&id)
            .is_some_and(|known| known.workload == identity.workload)
        {
            return None;
        }
        self.leave(id);
        let mut all = self.watched.borrow_mut();
        if all.len().max(self.members.borrow().len()) >= MAX_WATCHED {
            self.status.dropped.fetch_add(1, Relaxed);
            return None;
        }
        self.members.borrow_mut().insert(id, identity.clone());
        let watched = all
            .entry(identity.workload.clone())
            .or_insert_with(|| Watched {
                identity: identity.clone(),
                names: Arc::default(),
                job: None,
                processes: 0,
                latest: id,
                left: Moment(0),
                is_looked_up: false,
                is_complete: false,
                unfinished: Some(Box::default()),
                retry: RETRY,
            });

        (watched.processes, watched.latest) = (watched.processes + 1, id);
        watched.unfinished.take()
    }

    fn leave(&self, id: ProcessId) {
        if let Some(identity) = self.members.borrow_mut().remove(&id)
            && let Some(watched) = self.watched.borrow_mut().get_mut(&identity.workload)
        {
            (watched.processes, watched.left) = (watched.processes - 1, clock::now());
        }
    }

    fn sweep(&self) {
        let gone: Vec<_> = self
            .members
            .borrow()
            .keys()
            .copied()
            .filter(|&id| processes::is_gone(id))
            .collect();
        gone.into_iter().for_each(|id| self.leave(id));
    }

    fn retry(self: &Rc<Self>, turns: &Arc<Semaphore>) {
        let now = clock::now();
        let mut all = self.watched.borrow_mut();
        // Even a complete one is kept a moment, for its last process's names to be told.
        let linger = |watched: &Watched| {
            if watched.is_complete {
                OFF_THREAD_DEADLINE
            } else {
                LINGER
            }
        };
        all.retain(|_, watched| watched.processes > 0 || now - watched.left < linger(watched));
        for watched in all
            .values_mut()
            .filter(|watched| watched.unfinished.is_some() && watched.retry.is_due(now))
        {
            let Ok(turn) = turns.clone().try_acquire_owned() else {
                break;
            };
            let (node, identity, id) = (self.clone(), watched.identity.clone(), watched.latest);
            let found = watched.unfinished.take().unwrap_or_default();
            spawn_local(async move {
                if node.look_up(&identity, id, None, found, now).await {
                    node.tell_names(&identity.workload, now, None).await;
                }
                drop(turn);
            });
        }
        for socket in self.sockets.due_for_a_retry() {
            let node = self.clone();
            spawn_local(async move { container::probe(&node, &socket).await });
        }
        self.publish_states();
    }

    async fn read_process(&self, id: ProcessId, at: Moment) -> Option<Inside> {
        let with_variables = self.config.environments;
        let inside = self
            .off_thread(move || environment::read(id.pid, Some(id.start_ticks), with_variables))
            .await?;
        let names = Some(inside.variables.run()).filter(|names| names.iter().next().is_some());
        self.tell(
            names.map(|names| Fact::Run {
                id,
                names: Arc::new(names),
            }),
            at,
            None,
        )
        .await;
        Some(inside)
    }

    /// Returns whether it learned anything.
    async fn look_up(
        &self,
        identity: &Identity,
        id: ProcessId,
        inside: Option<Inside>,
        mut found: Box<Found>,
        at: Moment,
    ) -> bool {
        let (config, workload) = (&self.config, &identity.workload);
        let mut job = None;
        if let Some(slurm_job) = &workload.slurm_job {
            let known = self
                .watched
                .borrow()
                .get(workload)
                .and_then(|watched| watched.job.clone());
            let job = job.insert(known.unwrap_or_default());
            inside.into_iter().for_each(|inside| job.consider(inside));
            let own = processes::memberships(id)
                .and_then(|memberships| self.cgroups.job_directory(slurm_job, &memberships));
            let directory =
                own.or_else(|| assign::job_directories(&config.host_root).remove(slurm_job));
            job.look_up(self, slurm_job, workload.pod_uid.is_some(), directory)
                .await;
            // A pod's users are not the host's.
            let users = Some(&*config.host_root).filter(|_| workload.pod_uid.is_none());
            job.describe(users, identity.uid, &mut found);
        } else if let Some(uid) = identity.uid {
            found.add_user(&config.host_root, uid);
        }
        if workload.kind == Kind::Vm {
            found.names.add(
                VM,
                &self
                    .off_thread(move || environment::machine_name(id))
                    .await
                    .unwrap_or_default(),
            );
        }
        found.is_complete = true;
        if let Some(mut lookup) = Lookup::new(self, identity) {
            if !found.is_named() {
                lookup.read_files(&mut found).await;
            }
            if self.keep(workload, found.finish(config, workload, false)) {
                self.tell_names(workload, at, None).await;
            }
            lookup.ask_runtimes(&mut found).await;
        }
        let is_news = self.keep(workload, found.finish(config, workload, true));
        if let Some(watched) = self.watched.borrow_mut().get_mut(workload) {
            let is_complete = found.is_complete
                && job.as_ref().is_none_or(|job| {
                    job.number.is_some() && (job.task.is_some() || !config.environments)
                });
            watched.is_looked_up = !found.has_failed;
            watched.retry.failed(clock::now());
            (watched.job, watched.unfinished, watched.is_complete) =
                (job, (!is_complete).then_some(found), is_complete);
        }
        is_news
    }

    /// Returns whether any of them is new.
    fn keep(&self, workload: &Workload, more: Names) -> bool {
        let mut all = self.watched.borrow_mut();
        let Some(watched) = all
            .get_mut(workload)
            .filter(|watched| more.iter().any(|(key, _)| !watched.names.has(key)))
        else {
            return false;
        };
        Arc::make_mut(&mut watched.names).add_from(&more, |_| true);
        true
    }
}
