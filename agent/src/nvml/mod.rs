//! The NVML source: how much each GPU and each process did.
//!
//! NVML's calls can hang in the kernel and its library can crash, so a child process makes them.
//! A child that dies or misses a deadline is replaced, and the card it was at is left alone for
//! a while, so that the other cards keep reporting.

pub mod child;
mod connection;
mod driver;
mod protocol;
mod sampler;

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

pub use connection::SUBCOMMAND;
pub use protocol::{Guest, Problem};
use tokio::sync::mpsc;
use tracing::{info, warn};

use self::{
    connection::{Abandoned, Broken, Connection},
    protocol::{Described, RawReading, Read, Request, Started},
    sampler::Sampler,
};
use crate::{
    backoff::Backoff,
    clock,
    driver::DriverRoot,
    observation::{ContextKind, Fact, Gpu, Known, Mode, Moment, Observation, Uuid},
};

/// Without persistence mode, the first calls start the GPUs, which can take many seconds each.
const START_DEADLINE: Duration = Duration::from_secs(60);
const FIRST_DESCRIBE_DEADLINE: Duration = Duration::from_secs(30);
/// The other cards wait meanwhile, and the driver keeps their samples for only 10 s.
const DESCRIBE_DEADLINE: Duration = Duration::from_secs(5);
const READ_DEADLINE: Duration = Duration::from_secs(3);
const LIST_PERIOD: Duration = Duration::from_secs(5);
const VITALS_PERIOD: Duration = Duration::from_secs(10);
/// What falls due just after a poll is not left for the next.
const POLL_SLACK: Duration = Duration::from_millis(500);
const START_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(16));
const CARD_BACKOFF: Backoff = Backoff::new(Duration::from_secs(8), Duration::from_secs(256));
const MAX_CARDS: u32 = 256;

/// The main loop's request to read every card once.
pub struct Poll {
    /// The contexts that changed since the last poll, or `None` where nothing watches for that.
    pub changed: Option<Vec<ContextKind>>,
    /// The agent is stopping, so the slow values are read whether they are due or not.
    pub is_last: bool,
    /// Between two polls, for just those cards with MIG that the changes may be on.
    pub is_for_mig: bool,
}

pub enum Message {
    Observed(Observation),
    /// A card's vGPUs, ahead of the reading that lists them.
    Guests(Uuid, Vec<Guest>),
    Polled(Status),
}

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub problem: Option<Problem>,
    pub driver_version: Option<String>,
    pub restarts: u64,
    pub unreadable_cards: u64,
    pub rejected_samples: u64,
}

/// Starts the source as a task, which ends, with its child, when the runtime does.
pub fn start(root: DriverRoot, use_gpm: bool) -> (mpsc::Sender<Poll>, mpsc::Receiver<Message>) {
    let (poll, mut polls) = mpsc::channel(1);
    let (messages, received) = mpsc::channel(64);
    let mut source = Source {
        root,
        use_gpm,
        messages,
        connection: None,
        abandoned: Abandoned::default(),
        start_backoff: START_BACKOFF,
        slots: Vec::new(),
        cards: BTreeMap::new(),
        status: Status::default(),
    };
    tokio::spawn(async move {
        while let Some(poll) = polls.recv().await {
            source.poll(&poll).await;
            let unreadable = source.slots.iter().filter(|slot| slot.backoff.is_failing());
            source.status.unreadable_cards = unreadable.count() as u64;
            source.send(Message::Polled(source.status.clone())).await;
        }
    });
    (poll, received)
}

struct Source {
    root: DriverRoot,
    use_gpm: bool,
    messages: mpsc::Sender<Message>,
    connection: Option<Connection>,
    abandoned: Abandoned,
    start_backoff: Backoff,
    /// By NVML index.
    slots: Vec<Slot>,
    cards: BTreeMap<Uuid, Card>,
    status: Status,
}

#[derive(Clone)]
struct Slot {
    /// What the present child found at this index.
    gpu: Option<Gpu>,
    is_new: bool,
    backoff: Backoff,
}

/// What is remembered of a GPU from one child to the next.
#[derive(Default)]
struct Card {
    sampler: Sampler,
    /// When its process list was last read, and its used memory then.
    listed: Option<(Moment, Known<u64>)>,
    vitals_due: Option<Moment>,
    has_mig: bool,
}

impl Source {
    async fn poll(&mut self, poll: &Poll) {
        let mut index = 0;
        while let Some(mut connection) = self.connect().await {
            let mut broken = None;
            while broken.is_none() && index < self.slots.len() {
                broken = self.poll_card(&mut connection, index, poll).await.err();
                index += 1;
            }
            let Some(broken) = broken else {
                self.connection = Some(connection);
                return;
            };
            self.card_failed(index - 1, &format!("NVML {broken}"));
            self.abandoned.kill(connection);
            self.status.restarts += 1;
        }
    }

    async fn connect(&mut self) -> Option<Connection> {
        // Killed between polls, as by the out-of-memory killer: no card is to blame.
        if self.connection.take_if(Connection::has_died).is_some() {
            self.status.restarts += 1;
        }
        let has_room = self.abandoned.have_room();
        if self.connection.is_some() || !self.start_backoff.is_due(clock::now()) {
            return self.connection.take();
        }
        if self.root.libraries().is_empty() && self.root.version().is_none() {
            // Looking again costs nothing, so there is no backoff.
            self.status.problem = Some(Problem::NoLibrary);
            return None;
        }
        let started = if has_room {
            self.start_child().await
        } else {
            Err(Problem::Unresponsive)
        };
        self.status.problem = started.as_ref().err().cloned();
        match started {
            Ok(_) => self.start_backoff.succeeded(),
            Err(_) => self.start_backoff.failed(clock::now()),
        };
        started.ok()
    }

    async fn start_child(&mut self) -> Result<Connection, Problem> {
        let spawned = Connection::spawn(&self.root);
        let mut connection = spawned
            .map_err(|error| Problem::Other(format!("its process cannot start: {error}")))?;
        let problem = match connection
            .ask(
                &Request::Start {
                    use_gpm: self.use_gpm,
                },
                START_DEADLINE,
            )
            .await
        {
            Ok(Started::Ready { cards }) => {
                self.slots.resize(
                    cards.min(MAX_CARDS) as usize,
                    Slot {
                        gpu: None,
                        is_new: true,
                        backoff: CARD_BACKOFF,
                    },
                );
                self.slots.iter_mut().for_each(|slot| slot.gpu = None);
                // A child finds MIG instances only as it reads the list.
                self.cards.values_mut().for_each(|card| card.listed = None);
                return Ok(connection);
            }
            Ok(Started::Failed { problem, gpus }) => {
                self.name_unread(gpus).await;
                problem
            }
            Err(Broken::Hung(_)) => Problem::Unresponsive,
            Err(Broken::Died) => Problem::Other("it crashed as it started".to_owned()),
        };
        self.abandoned.kill(connection);
        Err(problem)
    }

    async fn poll_card(
        &mut self,
        connection: &mut Connection,
        index: usize,
        poll: &Poll,
    ) -> Result<(), Broken> {
        if !self.slots[index].backoff.is_due(clock::now()) {
            return Ok(());
        }
        if self.slots[index].gpu.is_none() {
            self.describe(connection, index).await?;
        }
        let Some(gpu) = &self.slots[index].gpu else {
            return Ok(());
        };
        if self.cards.len() >= MAX_CARDS as usize && !self.cards.contains_key(&gpu.uuid) {
            return Ok(());
        }
        let (uuid, card) = (
            gpu.uuid.clone(),
            self.cards.entry(gpu.uuid.clone()).or_default(),
        );

        let may_be_on_it =
            |context| gpu.is_named_by(context) || *context == ContextKind::Channel(None);
        let changed = poll
            .changed
            .as_ref()
            .is_none_or(|changed| changed.iter().any(may_be_on_it));
        if poll.is_for_mig && !(card.has_mig && changed) {
            return Ok(());
        }
        let recent_list = card
            .listed
            .filter(|&(at, _)| !changed && clock::now() - at < LIST_PERIOD);
        let with_vitals = poll.is_last || card.vitals_due.is_none_or(|due| clock::now() >= due);
        if with_vitals {
            // The cards take turns, so that no one poll holds the driver's lock for long.
            let first = Duration::from_secs(index as u64 % VITALS_PERIOD.as_secs());
            let wait = VITALS_PERIOD - card.vitals_due.map_or(first, |_| Duration::ZERO);
            card.vitals_due = Some(clock::now() + wait - POLL_SLACK);
        }
        let request = Request::Read(Read {
            with_vitals,
            index: index as u32,
            cursor_micros: card.sampler.cursor(),
            skip_list_at_bytes: recent_list.map(|(_, used)| used),
        });
        let mut raw: RawReading = connection.ask(&request, READ_DEADLINE).await?;
        card.has_mig = raw.rest.mode == Mode::Mig;
        let guests = std::mem::take(&mut raw.guests);
        if raw.rest.holders.is_some() {
            card.listed = Some((
                clock::now(),
                raw.rest.gauges.memory.map(|memory| memory.used_bytes),
            ));
        }
        let reading = Box::new(card.sampler.read(
            raw,
            clock::since_epoch(SystemTime::now()).as_micros() as u64,
            clock::now(),
        ));
        self.status.rejected_samples += std::mem::take(&mut card.sampler.rejected);
        if self.slots[index].backoff.succeeded() {
            info!("{uuid} answers again");
        }
        if !guests.is_empty() {
            self.send(Message::Guests(uuid.clone(), guests)).await;
        }
        self.observed(Fact::Reading { uuid, reading }).await;
        Ok(())
    }

    async fn describe(&mut self, connection: &mut Connection, index: usize) -> Result<(), Broken> {
        let is_new = std::mem::take(&mut self.slots[index].is_new);
        let deadline = if is_new {
            FIRST_DESCRIBE_DEADLINE
        } else {
            DESCRIBE_DEADLINE
        };
        match connection
            .ask(
                &Request::Describe {
                    index: index as u32,
                },
                deadline,
            )
            .await?
        {
            Described::Found(gpu) => {
                self.status.driver_version.clone_from(&gpu.driver_version);
                self.slots[index].gpu = Some(gpu.clone());
                self.observed(Fact::Gpu(gpu)).await;
            }
            Described::Failed { why, gpus } => {
                self.card_failed(index, &why);
                self.name_unread(gpus).await;
            }
        }
        Ok(())
    }

    /// A GPU that NVML can't name is still exported, as one whose figures are unknown.
    async fn name_unread(&self, gpus: Vec<Gpu>) {
        for gpu in gpus
            .into_iter()
            .filter(|gpu| !self.cards.contains_key(&gpu.uuid))
        {
            self.observed(Fact::Gpu(gpu)).await;
        }
    }

    fn card_failed(&mut self, index: usize, why: &str) {
        let slot = &mut self.slots[index];
        if slot.backoff.failed(clock::now()) {
            let name = slot
                .gpu
                .as_ref()
                .map_or_else(|| format!("GPU {index}"), |gpu| gpu.uuid.to_string());
            warn!(
                "{name} cannot be read ({why}), so its figures are unknown until a later try \
                 works. Check it with `nvidia-smi -i {index}`, and look for Xid errors in `dmesg`"
            );
        }
    }

    async fn observed(&self, fact: Fact) {
        self.send(Message::Observed(Observation {
            at: clock::now(),
            fact,
        }))
        .await;
    }

    async fn send(&self, message: Message) {
        // It fails only when the agent is stopping.
        let _ = self.messages.send(message).await;
    }
}
