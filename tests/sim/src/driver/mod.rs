//! The kernel driver: answers calls on the device files, and keeps the books.

mod caller;
mod controls;
mod engine;
mod escapes;
mod objects;
mod publish;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use fastrand::Rng;
use gpuledger_sim_nvml::board::Mapping;
use gpuledger_sim_nvml::calls;
use nix::errno::Errno;

pub use self::caller::Caller;
pub use self::engine::Books;
use self::engine::{Engine, Holder};
use self::objects::Objects;
use crate::abi::status::{self, NV_ERR_INVALID_DEVICE, NV_OK};
use crate::abi::{Fields, Script, Version, escape, uvm};
use crate::hardware::Card;
use crate::scenario::Scenario;
use crate::truth::Calls;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Node {
    Control,
    /// By its position in the scenario.
    Gpu(usize),
    Uvm,
}

pub struct Ioctl {
    pub file: u64,
    pub caller: Caller,
    pub request: u32,
    pub address: u64,
    /// As many bytes as the request says; they are copied back.
    pub data: Vec<u8>,
}

impl Ioctl {
    fn number(&self) -> u32 {
        self.request & 0xff
    }
}

pub struct Answer {
    pub errno: Option<Errno>,
    pub delay: Duration,
}

/// A process that the scenario started.
#[derive(Clone, Copy)]
pub struct Tenant {
    pub role: usize,
    /// The share of a GPU that it wants while it has a context there.
    pub demand: f64,
}

struct OpenFile {
    node: Node,
    pid: u32,
    tenant: Option<Tenant>,
    script: Option<Script>,
}

struct Clock {
    start: Instant,
    start_unix: Duration,
}

impl Clock {
    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    fn unix_us(&self, time: Duration) -> u64 {
        (self.start_unix + time).as_micros() as u64
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CallKey {
    role: usize,
    operation: &'static str,
    gpu: Option<usize>,
    error: Option<String>,
}

/// What the driver saw during a play.
pub struct Record {
    pub started_unix_us: u64,
    pub seconds: f64,
    /// By GPU.
    pub books: Vec<Books>,
    /// By role.
    pub calls: BTreeMap<usize, Vec<Calls>>,
}

pub struct Driver {
    release: String,
    version: Version,
    cards: Vec<Card>,
    engines: Vec<Engine>,
    board: Mapping,
    clock: Clock,
    zero: Duration,
    objects: Objects,
    files: HashMap<u64, OpenFile>,
    files_opened: u64,
    tenants: HashMap<u32, Tenant>,
    calls: BTreeMap<CallKey, u64>,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Driver>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Driver> {
        // Cleaning up must still work after a panic.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Driver {
    pub fn load(
        scenario: &Scenario,
        cards: &[Card],
        board: Mapping,
        rng: &mut Rng,
    ) -> Result<Shared> {
        let engine = |card: &Card| Engine::new(&card.spec, scenario.nvml.ownerless, rng.fork());
        let mut driver = Self {
            release: scenario.driver.clone(),
            version: Version::parse(&scenario.driver)?,
            cards: cards.to_vec(),
            engines: cards.iter().map(engine).collect(),
            board,
            clock: Clock {
                start: Instant::now(),
                start_unix: SystemTime::UNIX_EPOCH.elapsed()?,
            },
            zero: Duration::ZERO,
            objects: Objects::default(),
            files: HashMap::new(),
            files_opened: 0,
            tenants: HashMap::new(),
            calls: BTreeMap::new(),
        };
        driver.take_census();
        Ok(Shared(Arc::new(Mutex::new(driver))))
    }

    /// Must precede the process's first open.
    pub fn admit(&mut self, pid: u32, tenant: Tenant) {
        self.tenants.insert(pid, tenant);
    }

    pub fn forget(&mut self, pid: u32) {
        self.tenants.remove(&pid);
    }

    /// The kernel reports a close some time after the process has gone.
    pub fn tenants_have_files(&self) -> bool {
        self.files.values().any(|file| file.tenant.is_some())
    }

    pub fn open(&mut self, node: Node, caller: Caller) -> u64 {
        let known = self.tenants.contains_key(&caller.0);
        let pid = if known {
            caller.0
        } else {
            caller.process().unwrap_or(caller.0)
        };
        let tenant = self.tenants.get(&pid).copied();
        self.files_opened += 1;
        self.files.insert(
            self.files_opened,
            OpenFile {
                node,
                pid,
                tenant,
                script: None,
            },
        );
        self.files_opened
    }

    pub fn close(&mut self, file: u64) {
        if self
            .files
            .remove(&file)
            .is_some_and(|file| file.node == Node::Control)
        {
            self.objects.close_file(file);
            self.take_census();
        }
    }

    /// Takes a [`Script`].
    pub fn write(&mut self, file: u64, bytes: &[u8]) -> Result<(), Errno> {
        let script = serde_json::from_slice(bytes).or(Err(Errno::EINVAL))?;
        self.files.get_mut(&file).ok_or(Errno::EBADF)?.script = Some(script);
        Ok(())
    }

    pub fn ioctl(&mut self, call: &mut Ioctl) -> Answer {
        let Some(file) = self.files.get_mut(&call.file) else {
            return Answer {
                errno: Some(Errno::EBADF),
                delay: Duration::ZERO,
            };
        };
        let (node, tenant, script) = (file.node, file.tenant, file.script.take());
        let script = script.unwrap_or_default();
        let outcome = match (script.errno, node) {
            (Some(errno), _) => Err(Errno::from_raw(errno)),
            (None, Node::Uvm) => self.uvm(call, script.status),
            (None, _) => self.escape(node, call, script.status),
        };
        if let Some(Tenant { role, .. }) = tenant {
            let (operation, gpu) = match node {
                Node::Control => (escape::name(call.number()), None),
                Node::Gpu(gpu) => (escape::name(call.number()), Some(gpu)),
                Node::Uvm => (uvm::name(call.request), None),
            };
            let error = match outcome {
                Ok(NV_OK) => None,
                Ok(status) => status::name(status).map(String::from),
                Err(errno) => Some(format!("{errno:?}")),
            };
            let key = CallKey {
                role,
                operation: operation.unwrap_or("_OTHER"),
                gpu,
                error,
            };
            *self.calls.entry(key).or_default() += 1;
        }
        Answer {
            errno: outcome.err(),
            delay: script.delay,
        }
    }

    /// UVM's numbers carry no size, so the kernel has copied nothing for us.
    fn uvm(&self, call: &Ioctl, forced: Option<u32>) -> Result<u32, Errno> {
        if call.request == uvm::UVM_DEINITIALIZE {
            return Ok(NV_OK); // it takes no argument
        }
        let layout = uvm::layout(call.request, self.version).ok_or(Errno::EINVAL)?;
        let params = call.caller.read(call.address, layout.size)?;
        let unknown_gpu = layout.names_gpu
            && self
                .cards
                .iter()
                .all(|card| card.uuid != params.at::<[u8; 16]>(0));
        let status = forced.unwrap_or(if unknown_gpu {
            NV_ERR_INVALID_DEVICE
        } else {
            NV_OK
        });
        call.caller
            .write(call.address + layout.status as u64, &status.to_ne_bytes())?;
        Ok(status)
    }

    fn free_memory(&self, gpu: usize) -> u64 {
        let gpu = &self.board.gpus[self.cards[gpu].index as usize];
        gpu.memory_total
            .saturating_sub(gpu.memory_reserved + gpu.memory_used.load(Relaxed))
    }

    /// Brings the GPUs up to the present, which it returns.
    fn advance(&mut self) -> Duration {
        let now = self.clock.now();
        for (card, engine) in self.cards.iter().zip(&mut self.engines) {
            for sample in engine.advance(now) {
                let gpu = &self.board.gpus[card.index as usize];
                publish::sample(gpu, &sample, self.clock.unix_us(sample.time));
            }
        }
        now
    }

    /// Takes the samples that are due, and says how long it is until the next.
    pub fn tick(&mut self) -> Duration {
        let now = self.advance();
        self.engines
            .iter()
            .map(|engine| engine.next_sample() - now)
            .min()
            .unwrap_or(Duration::MAX)
    }

    /// To be called whenever the objects have changed.
    fn take_census(&mut self) {
        self.advance();
        let tenants: HashMap<_, _> = self
            .files
            .values()
            .filter_map(|file| Some((file.pid, file.tenant?)))
            .collect();
        for (gpu, present) in self.objects.census(self.cards.len()).iter().enumerate() {
            let holders = present.iter().filter(|(_, presence)| presence.has_channel);
            let holders = holders.map(|(&pid, presence)| Holder {
                pid,
                role: tenants.get(&pid).map(|tenant| tenant.role),
                demand: tenants.get(&pid).map_or(0.0, |tenant| tenant.demand),
                bytes: presence.bytes,
            });
            self.engines[gpu].set_holders(holders.collect());
            publish::processes(&self.board.gpus[self.cards[gpu].index as usize], present);
        }
    }

    /// Makes the present time zero.
    pub fn begin_play(&mut self) {
        self.zero = self.advance();
        self.board
            .zero_us
            .store(self.clock.unix_us(self.zero), Relaxed);
        self.calls.clear();
        self.engines.iter_mut().for_each(Engine::open_books);
    }

    pub fn end_play(&mut self) -> Record {
        let seconds = (self.advance() - self.zero).as_secs_f64();
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for (
            CallKey {
                role,
                operation,
                gpu,
                error,
            },
            count,
        ) in std::mem::take(&mut self.calls)
        {
            let gpu = gpu.map(|gpu| self.cards[gpu].uuid_text());
            calls.entry(role).or_default().push(Calls {
                operation: operation.into(),
                gpu,
                error,
                count,
            });
        }
        let books = self.engines.iter_mut().map(Engine::close_books).collect();
        Record {
            started_unix_us: self.clock.unix_us(self.zero),
            seconds,
            books,
            calls,
        }
    }

    pub fn nvml_calls(&self) -> BTreeMap<String, u64> {
        let counts = self.board.calls.iter().map(|count| count.load(Relaxed));
        let named = calls::NAMES.into_iter().map(String::from).zip(counts);
        named.filter(|(_, count)| *count > 0).collect()
    }
}
