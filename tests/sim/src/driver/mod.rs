//! The kernel driver: answers calls on the device files, and keeps the books.

mod caller;
mod controls;
mod defaults;
mod device;
mod engine;
mod escapes;
mod gauges;
mod holder;
mod instances;
mod objects;
mod publish;
mod timeline;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use gpuledger_sim_nvml::board::Mapping;
use nix::errno::Errno;

pub use self::caller::Caller;
use self::device::Device;
pub use self::engine::{Books, Sight};
pub use self::instances::Life;
use self::objects::Objects;
use self::timeline::Clock;
pub use self::timeline::Record;
use crate::abi::status::{self, NV_ERR_INVALID_DEVICE, NV_OK};
use crate::abi::{Fields, Inventory, ListedCard, Script, Version, escape, uvm};
use crate::cast::Role;
use crate::hardware::Card;
use crate::scenario::Scenario;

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

struct OpenFile {
    node: Node,
    pid: u32,
    tenant: Option<Arc<Role>>,
    script: Option<Script>,
    /// As [`Script::busy`].
    busy: Option<f64>,
    /// CUSE keeps no offset.
    bytes_read: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CallKey {
    role: usize,
    operation: &'static str,
    gpu: Option<usize>,
    error: Option<String>,
}

pub struct Driver {
    release: String,
    version: Version,
    cards: Vec<Card>,
    devices: Vec<Device>,
    board: Mapping,
    clock: Clock,
    objects: Objects,
    files: HashMap<u64, OpenFile>,
    files_opened: u64,
    /// The processes that the scenario started, by pid.
    tenants: HashMap<u32, Arc<Role>>,
    /// The GPU, the MIG instance and the role of each workload that has yet to end in one.
    expected: Vec<(usize, String, usize)>,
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
        let device = |card| Device::new(card, &board, scenario.nvml.ownerless, rng.fork());
        let mut driver = Self {
            release: scenario.driver.clone(),
            version: Version::parse(&scenario.driver)?,
            cards: cards.to_vec(),
            devices: cards.iter().map(device).collect(),
            board,
            clock: Clock::start()?,
            objects: Objects::default(),
            files: HashMap::new(),
            files_opened: 0,
            tenants: HashMap::new(),
            expected: Vec::new(),
            calls: BTreeMap::new(),
        };
        driver.take_census();
        Ok(Shared(Arc::new(Mutex::new(driver))))
    }

    fn listed(&self) -> impl Iterator<Item = &Card> {
        self.cards.iter().filter(|card| card.is_listed())
    }

    /// Must precede the process's first open. A virtual machine has its GPUs from now on.
    pub fn admit(&mut self, pid: u32, role: &Arc<Role>) {
        self.tenants.insert(pid, role.clone());
        if role.vm_id.is_some() {
            self.take_census();
        }
    }

    pub fn forget(&mut self, pid: u32) {
        if self
            .tenants
            .remove(&pid)
            .is_some_and(|role| role.vm_id.is_some())
        {
            self.take_census();
        }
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
        let tenant = self.tenants.get(&pid).cloned();
        self.files_opened += 1;
        self.files.insert(
            self.files_opened,
            OpenFile {
                node,
                pid,
                tenant,
                script: None,
                busy: None,
                bytes_read: 0,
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

    /// Gives the next part of the [`Inventory`].
    pub fn read(&mut self, file: u64, most: usize) -> Result<Vec<u8>, Errno> {
        let listed = |card: &Card| ListedCard {
            id: card.gpu_id(),
            minor: card.minor,
            uuid: card.uuid,
        };
        let inventory = Inventory {
            driver: self.release.clone(),
            cards: self.listed().map(listed).collect(),
        };
        let text = serde_json::to_vec(&inventory).or(Err(Errno::EIO))?;
        let file = self.files.get_mut(&file).ok_or(Errno::EBADF)?;
        let part = Vec::from_iter(text.into_iter().skip(file.bytes_read).take(most));
        file.bytes_read += part.len();
        Ok(part)
    }

    /// Takes a [`Script`].
    pub fn write(&mut self, file: u64, bytes: &[u8]) -> Result<(), Errno> {
        let script: Script = serde_json::from_slice(bytes).or(Err(Errno::EINVAL))?;
        let file = self.files.get_mut(&file).ok_or(Errno::EBADF)?;
        if script.busy.is_some() {
            file.busy = script.busy;
            self.take_census();
        } else {
            file.script = Some(script);
        }
        Ok(())
    }

    pub fn ioctl(&mut self, call: &mut Ioctl) -> Answer {
        let Some(file) = self.files.get_mut(&call.file) else {
            return Answer {
                errno: Some(Errno::EBADF),
                delay: Duration::ZERO,
            };
        };
        let role = file.tenant.as_ref().map(|tenant| tenant.number);
        let (node, script) = (file.node, file.script.take());
        let script = script.unwrap_or_default();
        let outcome = match (script.errno, node) {
            (Some(errno), _) => Err(Errno::from_raw(errno)),
            (None, Node::Uvm) => self.uvm(call, script.status),
            (None, _) => self.escape(node, call, script.status),
        };
        if let Some(role) = role {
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
                .listed()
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
        let spec = &self.cards[gpu].spec;
        (spec.memory_mib << 20)
            .saturating_sub((spec.reserved_mib << 20) + self.devices[gpu].used_bytes)
    }
}
