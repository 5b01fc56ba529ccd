//! Joins the sources, which don't know each other, and feeds the ledger from them.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::sync::mpsc;
use tracing::warn;

use super::{
    books::Books,
    notices::{self, DriverState},
    rounds::Rounds,
};
use crate::{
    clock,
    config::Config,
    driver::{DriverFiles, DriverRoot, Version},
    health::Health,
    host::{machines::Machines, pci::Pci, ports::Ports, surroundings::Surroundings},
    names::Namer,
    nvml::{self, Message},
    observation::{Fact, Mode, Moment, Observation, ProcessId, Reading},
    probes::{LoadError, Probes},
    processes::{self, Found, Living},
};

/// How often `/proc` is asked for exits that the probes missed.
const EXIT_CHECK_PERIOD: Duration = Duration::from_secs(5);

#[derive(PartialEq, Eq)]
pub enum News {
    /// The probes have records, for [`Sources::catch_up`] to read.
    Probes,
    Reading,
    Names,
    PollEnded,
}

pub struct Sources {
    root: DriverRoot,
    files: DriverFiles,
    probes: Result<Probes, LoadError>,
    living: Living,
    in_host_pid_namespace: bool,
    exits_checked: Moment,
    pub rounds: Rounds,
    messages: mpsc::Receiver<Message>,
    /// `None` until the first poll has ended.
    nvml: Option<nvml::Status>,
    announced: DriverState,
    pci: Pci,
    machines: Machines,
    surroundings: Surroundings,
    ports: Ports,
    namer: Namer,
}

impl Sources {
    pub fn start(config: &Arc<Config>, books: &mut Books) -> Result<Self> {
        let root = DriverRoot(config.driver_root.clone());
        let files = root.files();
        let probes = if config.probes {
            Probes::attach(&files, root.version().as_deref().and_then(Version::parse))
        } else {
            Err(LoadError::TurnedOff)
        };
        if let (Err(error), true) = (&probes, config.probes) {
            warn!(
                "the probes are off, so the agent runs on NVML alone, without driver calls, exit \
                 statuses or short jobs: {error}"
            );
        }
        let (polls, messages) = nvml::start(root.clone(), config.gpm);
        let mut sources = Self {
            rounds: Rounds::new(polls, probes.is_ok()),
            root,
            files,
            probes,
            living: Living::default(),
            in_host_pid_namespace: processes::in_host_pid_namespace(),
            exits_checked: clock::now(),
            messages,
            nvml: None,
            announced: DriverState::WORKING,
            pci: Pci::scan(&config.host_root),
            machines: Machines::new(&config.host_root),
            surroundings: Surroundings::new(&config.host_root),
            ports: Ports::new(&config.host_root),
            namer: Namer::start(config.clone())?,
        };
        // The probes are attached by now, so a process is either seen by them or found here.
        sources.scan(books);
        Ok(sources)
    }

    /// Starts a round of NVML reads, unless one is under way, and looks for what has changed.
    pub fn poll(&mut self, books: &mut Books) {
        self.follow_driver(books);
        if self.probes.is_err() || clock::now() - self.exits_checked >= EXIT_CHECK_PERIOD {
            self.find_exits(books);
        }
        self.rounds.begin();
        self.poll_host(books);
    }

    fn poll_host(&mut self, books: &mut Books) {
        let at = clock::now();
        self.ports.poll(at);
        for fact in self.machines.poll(&self.pci, at) {
            self.complete_and_observe(Observation { at, fact }, books);
        }
        for fact in self.surroundings.poll(at, self.rounds.is_stopping) {
            self.pass_on(Observation { at, fact }, books);
        }
    }

    /// Waits for a whole round that begins now or later.
    pub async fn poll_and_wait(&mut self, books: &mut Books) {
        self.finish_poll(books).await;
        self.poll(books);
        self.finish_poll(books).await;
    }

    async fn finish_poll(&mut self, books: &mut Books) {
        while self.rounds.is_under_way() {
            if self.next(books, true).await == News::Probes {
                self.read_probes(books);
            }
        }
    }

    /// Waits for the next thing to happen. Safe to cancel.
    pub async fn next(&mut self, books: &mut Books, wake_for_probes: bool) -> News {
        let probes = async {
            match &self.probes {
                Ok(probes) if wake_for_probes => probes.news().await,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            Some(message) = self.messages.recv() => self.receive(message, books),
            () = probes => News::Probes,
            observations = self.namer.next() => {
                observations.into_iter().for_each(|observation| books.observe(observation));
                News::Names
            }
        }
    }

    /// Whether a lookup is under way for a process that had appeared by then.
    pub fn awaits_names(&self, until: Moment) -> bool {
        self.namer.is_looking(until)
    }

    pub async fn wait_for_names(&mut self, books: &mut Books) {
        while self.awaits_names(clock::now()) {
            self.next(books, false).await;
        }
    }

    /// Gives the ledger all that the sources have up to now.
    pub fn catch_up(&mut self, books: &mut Books) {
        self.read_probes(books);
        while let Ok(message) = self.messages.try_recv() {
            self.receive(message, books);
        }
        if let Some(observation) = self.ports.receive() {
            books.observe(observation);
        }
    }

    pub fn finish(&mut self, books: &mut Books) {
        self.find_exits(books);
        self.catch_up(books);
        if let Some(observation) = self.ports.read_last() {
            books.observe(observation);
        }
    }

    pub fn summary(&self) -> String {
        let probes = if self.probes.is_ok() {
            "probes attached"
        } else {
            "probes off"
        };
        let nvml = match &self.nvml {
            None => "NVML still starting".to_owned(),
            Some(nvml::Status {
                problem: Some(_), ..
            }) => "NVML unavailable".to_owned(),
            Some(status) => format!(
                "NVML on driver {}",
                status.driver_version.as_deref().unwrap_or("unknown")
            ),
        };
        format!("{probes}; {nvml}")
    }

    pub fn health(&self) -> Health {
        let probes = match &self.probes {
            Ok(_) => self.files.is_empty().then_some("no_device_files"),
            Err(error) => Some(error.reason()),
        };
        let nvml = self.nvml.as_ref().map_or(Some("starting"), |status| {
            status.problem.as_ref().map(notices::reason)
        });
        let status = self.nvml.clone().unwrap_or_default();
        let probe_losses = self.probes.iter().flat_map(Probes::losses);
        let runtimes = self.namer.sources();
        Health {
            sources: [("probes", probes), ("nvml", nvml)]
                .into_iter()
                .chain(runtimes.iter().map(|&(name, problem, _)| (name, problem)))
                .collect(),
            may_name_late: runtimes.iter().any(|(_, problem, _)| problem.is_some()),
            source_failures: runtimes
                .iter()
                .map(|&(name, _, failures)| (name, failures))
                .collect(),
            dropped: probe_losses
                .chain([
                    ("nvml_sample", status.rejected_samples),
                    ("name_lookup", self.namer.dropped()),
                ])
                .collect(),
            nvml_restarts: status.restarts,
            unreadable_gpus: status.unreadable_cards,
        }
    }

    fn receive(&mut self, message: Message, books: &mut Books) -> News {
        match message {
            Message::Observed(observation) => {
                self.complete_and_observe(observation, books);
                News::Reading
            }
            Message::Guests(card, guests) => {
                self.machines.follow_guests(card, &guests, clock::now());
                News::Reading
            }
            Message::Polled(status) => {
                // NVML makes the device files if they are missing, so look again before saying so.
                let has_files = !self.files.is_empty() || !self.root.files().is_empty();
                let state = DriverState {
                    has_files,
                    nvml: status.problem.clone(),
                };
                if state != self.announced {
                    state.announce(&self.root);
                    self.announced = state;
                }
                self.nvml = Some(status);
                self.rounds.ended();
                self.namer.publish_cards();
                News::PollEnded
            }
        }
    }

    /// Adds what the host knows to a fact about a card.
    fn complete_and_observe(&mut self, mut observation: Observation, books: &mut Books) {
        match &mut observation.fact {
            Fact::Gpu(gpu) => gpu.numa_node = gpu.pci.and_then(|pci| self.pci.numa_node(pci)),
            Fact::Reading { uuid, reading } => {
                self.rounds.has_mig |= reading.mode == Mode::Mig;
                if reading.mode == Mode::VgpuHost {
                    self.machines.name_guests(uuid, reading);
                }
                self.introduce(reading, observation.at, books);
            }
            _ => {}
        }
        self.namer.follow(&observation);
        books.observe(observation);
    }

    /// Looks up the pids that only a reading knows of.
    fn introduce(&mut self, reading: &Reading, at: Moment, books: &mut Books) {
        let listed = reading
            .holders
            .iter()
            .flatten()
            .flatten()
            .map(|holder| holder.pid);
        let working = reading.rows.iter().flatten().map(|row| row.pid);
        let unknown = listed.chain(working).filter(|&pid| !self.living.has(pid));
        // In another pid namespace, a pid of the host's may be some other process's here.
        let pids_agree = self.in_host_pid_namespace
            || matches!(reading.mode, Mode::VgpuHost | Mode::Passthrough);
        let ours = unknown.filter(|&pid| pids_agree || processes::has_open(pid, &self.files));
        let found: Vec<Found> = ours.filter_map(processes::look_up).collect();
        if !found.is_empty() {
            // They may be in the ring buffer, with an earlier time than this.
            self.read_probes(books);
        }
        for found in found {
            self.found(found, at, books);
        }
    }

    fn follow_driver(&mut self, books: &mut Books) {
        let files = self.root.files();
        let has_new_files = files.keys().any(|id| !self.files.contains_key(id));
        self.files = files;
        if let Ok(probes) = &mut self.probes {
            let version = self
                .root
                .version()
                .or_else(|| self.nvml.as_ref()?.driver_version.clone());
            probes.follow_driver(&self.files, version.as_deref().and_then(Version::parse));
        }
        if has_new_files {
            self.scan(books);
        }
    }

    fn scan(&mut self, books: &mut Books) {
        let at = clock::now();
        if !self.files.is_empty() {
            for found in processes::scan(&self.files) {
                self.found(found, at, books);
            }
        }
    }

    fn found(&mut self, found: Found, at: Moment, books: &mut Books) {
        if let Ok(probes) = &mut self.probes {
            probes.watch(found.id);
        }
        self.pass_on(
            Observation {
                at,
                fact: found.into(),
            },
            books,
        );
    }

    fn find_exits(&mut self, books: &mut Books) {
        self.exits_checked = clock::now();
        let gone = self.living.gone();
        if !gone.is_empty() {
            // The probes report an exit before `/proc` shows it, and know its time and status.
            self.read_probes(books);
        }
        for id in gone {
            if self.living.has(id.pid) {
                self.missed_exit(id, clock::now(), books);
            }
        }
    }

    fn missed_exit(&mut self, id: ProcessId, at: Moment, books: &mut Books) {
        if let Ok(probes) = &mut self.probes {
            probes.missed_exit(id, at);
        }
        self.pass_on(
            Observation {
                at,
                fact: Fact::Exit { id, status: None },
            },
            books,
        );
    }

    fn read_probes(&mut self, books: &mut Books) {
        for observation in self.probes.as_mut().map(Probes::read).unwrap_or_default() {
            self.rounds.follow(&observation.fact);
            self.pass_on(observation, books);
        }
    }

    fn pass_on(&mut self, observation: Observation, books: &mut Books) {
        self.surroundings.follow(&observation.fact);
        self.namer.follow(&observation);
        if let Some(replaced) = self.living.follow(&observation.fact) {
            self.missed_exit(replaced, observation.at, books);
        }
        books.observe(observation);
    }
}
