//! The eBPF source: who calls the driver, on which GPU they have a context, and when they exit.

mod btf;
mod calls;
mod events;
mod failures;
mod kernel;
mod load;
mod maps;
mod objects;
mod operations;

use std::{collections::HashMap, sync::Arc};

use aya::{
    Ebpf,
    maps::{Array, MapData, RingBuf},
};
use bytemuck::Zeroable;
use gpuledger_ebpf::{Decoder, DriverFile, FileId, ObjectKey, Process, loss};
pub use load::LoadError;
use tokio::io::{Interest, unix::AsyncFd};

use self::{
    calls::{Calls, process_of},
    events::Event,
    maps::{Plain, Table},
    objects::{Handle, Objects},
};
use crate::{
    clock,
    driver::{DriverFiles, Version},
    identity,
    observation::{ContextKind, Fact, Moment, Observation, ProcessId},
    processes::{self, Found},
};

/// A flood of records must not keep the main loop from its other work.
const MAX_RECORDS_PER_READ: usize = 20_000;

pub struct Probes {
    /// Dropping this detaches the programs.
    ebpf: Ebpf,
    events: AsyncFd<RingBuf<MapData>>,
    calls: Calls,
    files: Table<FileId, DriverFile>,
    decoders: Array<MapData, Plain<Decoder>>,
    processes: Table<u32, Process>,
    objects: Table<ObjectKey, u32>,
    losses: Array<MapData, u64>,
    /// What `files` and `decoders` hold.
    driver: Option<(DriverFiles, Option<Version>)>,
    /// Bounded by the main loop, which reports the exit of whatever `/proc` no longer has.
    watched: HashMap<ProcessId, Watched>,
    calls_without_process: u64,
}

#[derive(Default)]
struct Watched {
    objects: Objects,
    /// Set until its last calls have been read.
    exit: Option<Moment>,
}

impl Probes {
    pub fn attach(files: &DriverFiles, version: Option<Version>) -> Result<Self, LoadError> {
        if !processes::in_host_pid_namespace() {
            return Err(LoadError::OtherPidNamespace);
        }
        let mut ebpf = load::load()?;
        let ring = maps::take(&mut ebpf, "EVENTS");
        // SAFETY: the ring buffer owns its descriptor, and is never replaced.
        let events = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) };
        let mut probes = Self {
            events: events.map_err(|error| LoadError::from_aya(std::io::Error::from(error)))?,
            calls: Calls::new(maps::take(&mut ebpf, "CALLS")),
            files: maps::take(&mut ebpf, "FILES"),
            decoders: maps::take(&mut ebpf, "DECODERS"),
            processes: maps::take(&mut ebpf, "PROCESSES"),
            objects: maps::take(&mut ebpf, "OBJECTS"),
            losses: maps::take(&mut ebpf, "LOSSES"),
            ebpf,
            driver: None,
            watched: HashMap::new(),
            calls_without_process: 0,
        };
        probes.follow_driver(files, version);
        load::attach(&mut probes.ebpf)?;
        Ok(probes)
    }

    /// Tells the probes which files are the driver's, and how this version lays out its calls.
    pub fn follow_driver(&mut self, files: &DriverFiles, version: Option<Version>) {
        if self
            .driver
            .as_ref()
            .is_some_and(|known| known.0 == *files && known.1 == version)
        {
            return;
        }
        let (before, _) = self
            .driver
            .replace((files.clone(), version))
            .unwrap_or_default();
        let mut update = || {
            for (slot, decoder) in operations::decoders(version) {
                self.decoders.set(slot, Plain(decoder), 0)?;
            }
            for id in before.keys().filter(|id| !files.contains_key(id)) {
                self.files.remove(&Plain(*id))?;
            }
            files
                .iter()
                .try_for_each(|(id, file)| self.files.insert(Plain(*id), Plain(*file), 0))
        };
        if let Err(error) = update() {
            tracing::warn!(
                "the probes could not be told of all {} of the driver's files: {error}",
                files.len()
            );
        }
    }

    /// Awaits the exit of a process that was found some other way.
    pub fn watch(&mut self, id: ProcessId) {
        const BPF_NOEXIST: u64 = 1;
        self.watched.entry(id).or_default();
        let process = Process {
            start_ticks: id.start_ticks,
            ..Process::zeroed()
        };
        // It fails if the probes were first, or are full; then `/proc` shows the exit.
        let _ = self
            .processes
            .insert(Plain(id.pid), Plain(process), BPF_NOEXIST);
    }

    /// Cleans up after a process whose exit the probes did not report.
    pub fn missed_exit(&mut self, id: ProcessId, at: Moment) {
        let pid = Plain(id.pid);
        if self
            .processes
            .get(&pid, 0)
            .is_ok_and(|process| process.0.start_ticks == id.start_ticks)
        {
            let _ = self.processes.remove(&pid);
        }
        self.exited(id, at);
    }

    /// Waits until there is a record to read.
    pub async fn news(&self) {
        match self.events.readable().await {
            Ok(mut ready) => ready.clear_ready(),
            Err(_) => std::future::pending().await,
        }
    }

    /// All that is new: the records, then the calls.
    pub fn read(&mut self) -> Vec<Observation> {
        let mut observations = Vec::new();
        self.read_events(&mut observations);
        // Only for these is it sure that the rows about to be read are final.
        let exits: HashMap<ProcessId, Moment> = self
            .watched
            .iter()
            .filter_map(|(id, watched)| Some((*id, watched.exit?)))
            .collect();
        let rows = self.calls.rows();
        // A process is announced before its first call is counted, so this finds each row's.
        self.read_events(&mut observations);

        let now = clock::now();
        for (key, totals) in rows {
            let id = process_of(&key);
            if !self.watched.contains_key(&id) {
                let Some(found) = processes::look_up(id.pid).filter(|found| found.id == id) else {
                    self.calls_without_process +=
                        totals.buckets.iter().copied().map(u64::from).sum::<u64>();
                    self.calls.remove(key);
                    continue;
                };
                self.watch(id);
                observations.push(Observation {
                    at: now,
                    fact: found.into(),
                });
            }
            let exit = exits.get(&id).copied();
            let fact = self.calls.report(key, totals);
            observations.extend(fact.map(|fact| Observation {
                at: exit.unwrap_or(now),
                fact,
            }));
            if exit.is_some() {
                self.calls.remove(key);
            }
        }
        self.watched.retain(|id, _| !exits.contains_key(id));
        observations
    }

    /// What was lost since the start, by the name of the thing.
    pub fn losses(&self) -> [(&'static str, u64); 4] {
        let lost = |kind| self.losses.get(&kind, 0).unwrap_or(0);
        [
            ("probe_event", lost(loss::EVENTS)),
            (
                "driver_call",
                lost(loss::CALLS) + self.calls_without_process,
            ),
            ("probe_process", lost(loss::PROCESSES)),
            ("driver_object", lost(loss::OBJECTS)),
        ]
    }

    fn read_events(&mut self, observations: &mut Vec<Observation>) {
        for _ in 0..MAX_RECORDS_PER_READ {
            let Some(decoded) = self
                .events
                .get_mut()
                .next()
                .map(|record| events::decode(&record))
            else {
                return;
            };
            if let Some((at, id, event)) = decoded {
                observations.extend(
                    self.facts(at, id, event)
                        .into_iter()
                        .map(|fact| Observation { at, fact }),
                );
            }
        }
    }

    fn facts(&mut self, at: Moment, id: ProcessId, event: Event) -> Vec<Fact> {
        let objects = &mut self.watched.entry(id).or_default().objects;
        let context = |on, open| Fact::Context { id, on, open };
        match event {
            Event::Contact {
                name,
                cgroups,
                truncated,
            } => {
                let whole = truncated.then(|| processes::look_up(id.pid)).flatten();
                let identity = || Arc::new(identity::identify(&cgroups));
                let found = whole.filter(|found| found.id == id);
                vec![
                    found
                        .unwrap_or_else(|| Found {
                            id,
                            name,
                            identity: identity(),
                        })
                        .into(),
                ]
            }
            Event::Exec { name } => {
                let freed = objects.free_all();
                self.forget_objects(id, freed);
                vec![Fact::Exec { id, name }]
            }
            Event::Exit(status) => {
                self.exited(id, at);
                vec![Fact::Exit {
                    id,
                    status: Some(status),
                }]
            }
            Event::DeviceAllocated(device) => {
                objects.add_device(device);
                Vec::new()
            }
            Event::ChannelAllocated(channel) => vec![context(
                ContextKind::Channel(objects.add_channel(channel)),
                true,
            )],
            Event::Freed(object) => {
                let before = objects.gpus_with_channels();
                let freed = objects.free(object);
                let after = objects.gpus_with_channels();
                self.forget_objects(id, freed);
                before
                    .difference(&after)
                    .map(|&gpu| context(ContextKind::Channel(gpu), false))
                    .collect()
            }
            Event::AddressSpace { gpu, open } => {
                vec![context(ContextKind::AddressSpace(gpu), open)]
            }
        }
    }

    fn exited(&mut self, id: ProcessId, at: Moment) {
        if let Some(watched) = self.watched.get_mut(&id) {
            watched.exit.get_or_insert(at);
            let freed = watched.objects.free_all();
            self.forget_objects(id, freed);
        }
    }

    fn forget_objects(&mut self, id: ProcessId, handles: impl IntoIterator<Item = Handle>) {
        for (client, handle) in handles {
            // The probes have removed the one that was freed by name.
            let _ = self.objects.remove(&Plain(ObjectKey {
                pid: id.pid,
                client,
                handle,
            }));
        }
    }
}
