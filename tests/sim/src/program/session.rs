//! The sequences of calls with which a program takes up GPUs and lets go of them.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};

use super::Plan;
use super::client::{Client, Outcome, check_status, escape, ioctl};
use crate::abi::class::*;
use crate::abi::escape::*;
use crate::abi::uvm::*;
use crate::abi::{self, AllocFields, Fields, Script, Version, card, control, version_check};
use crate::scenario::{Call, CallKind, Style};

const CHANNELS: usize = 2;
const UNDEFINED_ESCAPE: u32 = 0x7e;
const UNDEFINED_UVM: u32 = 999;

struct Gpu {
    uuid: [u8; 16],
    file: File,
    device: u32,
    subdevice: u32,
}

/// A context on one GPU.
struct Holding {
    gpu: usize,
    address_space: u32,
    group: u32,
    channels: Vec<u32>,
    memory: Option<u32>,
}

pub struct Session<'a> {
    plan: &'a Plan,
    version: Version,
    client: Client,
    /// All of the machine's, in the plan's order.
    gpus: Vec<Gpu>,
    uvm: Option<File>,
    holdings: Vec<Holding>,
}

fn open(plan: &Plan, node: &str) -> Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .open(plan.dev.join(node));
    file.with_context(|| format!("opening {node}"))
}

impl<'a> Session<'a> {
    pub fn open(plan: &'a Plan) -> Result<Self> {
        let version = Version::parse(&plan.driver)?;
        let file = open(plan, "nvidiactl")?;
        let mut check = [0; version_check::SIZE];
        check.put_bytes(version_check::TEXT, plan.driver.as_bytes());
        escape(&file, NV_ESC_CHECK_VERSION_STR, &mut check)?;
        let mut cards = [0; card::SIZE * card::MAX];
        escape(&file, NV_ESC_CARD_INFO, &mut cards)?;
        let client = Client::new(file, AllocFields::of(plan.workload.alloc_layout, version))?;

        let mut session = Self {
            plan,
            version,
            client,
            gpus: Vec::new(),
            uvm: None,
            holdings: Vec::new(),
        };
        for &(id, uuid) in &plan.gpus {
            let entry = cards
                .chunks(card::SIZE)
                .find(|card| card.at::<u32>(card::GPU_ID) == id);
            session.attach(
                id,
                uuid,
                entry.context("a card is missing")?.at(card::MINOR),
            )?;
        }
        if plan.workload.style.computes() {
            session.start_uvm()?;
        }
        if plan.workload.style != Style::Monitor {
            for &gpu in &plan.workload.gpus {
                session.create_context(gpu)?;
            }
        }
        Ok(session)
    }

    /// Programs do this for every GPU that they can see, used or not.
    fn attach(&mut self, id: u32, uuid: [u8; 16], minor: u32) -> Result<()> {
        // Both forms are in use.
        let (command, mut info) = match self.plan.workload.style {
            Style::Graphics => (control::GET_ID_INFO, vec![0; 40]),
            _ => (control::GET_ID_INFO_V2, vec![0; 32]),
        };
        info.put(0, id);
        self.client
            .control(self.client.handle, command, &mut info)?;
        let file = open(self.plan, &format!("nvidia{minor}"))?;
        self.register(&file)?;
        let mut params = [0; 56];
        params.put(0, [info.at(control::DEVICE_INSTANCE), self.client.handle]);
        let device = self
            .client
            .alloc(self.client.handle, NV01_DEVICE_0, &mut params)?;
        let subdevice = self.client.alloc(device, NV20_SUBDEVICE_0, &mut [0; 4])?;
        self.gpus.push(Gpu {
            uuid,
            file,
            device,
            subdevice,
        });
        Ok(())
    }

    fn register(&self, file: &File) -> Outcome {
        escape(
            file,
            NV_ESC_REGISTER_FD,
            &mut self.client.file.as_raw_fd().to_ne_bytes(),
        )
    }

    /// `cuInit` registers every GPU, without a context on any.
    fn start_uvm(&mut self) -> Result<()> {
        self.uvm = Some(open(self.plan, "nvidia-uvm")?);
        self.uvm(UVM_INITIALIZE, 0, &[])?;
        for gpu in 0..self.gpus.len() {
            self.uvm(
                UVM_REGISTER_GPU,
                gpu,
                &[0, 0, self.control_fd(), self.client.handle],
            )?;
        }
        Ok(())
    }

    fn control_fd(&self) -> u32 {
        self.client.file.as_raw_fd() as u32
    }

    /// `words` follow the UUID, where the call has one. Does nothing in a program without UVM.
    fn uvm(&self, number: u32, gpu: usize, words: &[u32]) -> Outcome {
        let Some(file) = &self.uvm else { return Ok(()) };
        let layout = layout(number, self.version).expect("every defined call has a layout");
        let uuid: &[u8] = if layout.names_gpu {
            &self.gpus[gpu].uuid
        } else {
            &[]
        };
        let mut data = [uuid, bytemuck::cast_slice(words)].concat();
        data.resize(layout.size, 0);
        ioctl(file, number, &mut data)?;
        check_status(&data, layout.status)
    }

    fn create_context(&mut self, gpu: usize) -> Outcome {
        let (device, fd, client) = (self.gpus[gpu].device, self.control_fd(), self.client.handle);
        let address_space = self.client.alloc(device, FERMI_VASPACE_A, &mut [0; 48])?;
        self.uvm(UVM_REGISTER_GPU_VASPACE, gpu, &[fd, client, address_space])?;
        let mut params = [0; 20];
        params.put(8, [address_space, 1]); // on the graphics and compute engine
        let group = self
            .client
            .alloc(device, KEPLER_CHANNEL_GROUP_A, &mut params)?;
        let style = self.plan.workload.style;
        let engines = [
            (style.computes(), HOPPER_COMPUTE_A),
            (style.draws(), HOPPER_A),
        ];
        let mut channels = Vec::new();
        for _ in 0..CHANNELS {
            let channel = self
                .client
                .alloc(group, HOPPER_CHANNEL_GPFIFO_A, &mut [0; 368])?;
            for (_, engine) in engines.into_iter().filter(|(is_used, _)| *is_used) {
                self.client.alloc(channel, engine, &mut [])?;
            }
            self.uvm(UVM_REGISTER_CHANNEL, gpu, &[fd, client, channel])?;
            channels.push(channel);
        }
        let mib = self.plan.workload.memory_mib;
        let memory = (mib > 0).then(|| self.alloc_memory(gpu, mib)).transpose()?;
        self.holdings.push(Holding {
            gpu,
            address_space,
            group,
            channels,
            memory,
        });
        Ok(())
    }

    fn alloc_memory(&mut self, gpu: usize, mib: u64) -> Outcome<u32> {
        let mut params = vec![0; if self.version.0 < 545 { 120 } else { 128 }];
        params.put(MEMORY_SIZE, mib << 20);
        self.client
            .alloc(self.gpus[gpu].device, NV01_MEMORY_LOCAL_USER, &mut params)
    }

    /// Destroys the contexts and frees the client. The files stay open, as they do under CUDA.
    pub fn release(&mut self) -> Outcome {
        for Holding {
            gpu,
            address_space,
            group,
            channels,
            memory,
        } in &self.holdings
        {
            let device = self.gpus[*gpu].device;
            memory
                .map(|memory| self.client.free(device, memory))
                .transpose()?;
            for &channel in channels {
                self.uvm(UVM_UNREGISTER_CHANNEL, *gpu, &[self.client.handle, channel])?;
                self.client.free(*group, channel)?;
            }
            self.client.free(device, *group)?;
            self.uvm(UVM_UNREGISTER_GPU_VASPACE, *gpu, &[])?;
            self.client.free(device, *address_space)?;
        }
        for gpu in 0..self.gpus.len() {
            self.uvm(UVM_UNREGISTER_GPU, gpu, &[])?;
        }
        self.client.free(self.client.handle, self.client.handle)
    }

    pub fn declare_busy(&self, share: f64) -> Result<()> {
        let script = Script {
            busy: Some(share),
            ..Script::default()
        };
        Ok((&self.client.file).write_all(&serde_json::to_vec(&script)?)?)
    }

    /// One harmless control call.
    pub fn poll(&self) -> Result<()> {
        let subdevice = self.gpus[self.plan.workload.gpus[0]].subdevice;
        Ok(self
            .client
            .control(subdevice, control::TIMER_GET_TIME, &mut [0; 8])?)
    }

    /// The call is often meant to fail, and the driver records how it went.
    pub fn scripted(&mut self, call: &Call) -> Result<()> {
        let gpu = self.plan.workload.gpus[0];
        let mut file = match call.kind {
            CallKind::Uvm | CallKind::UndefinedUvm => self.uvm.as_ref().context("no UVM")?,
            CallKind::RegisterFd => &self.gpus[gpu].file,
            _ => &self.client.file,
        };
        file.write_all(&serde_json::to_vec(&Script {
            status: call
                .status
                .as_deref()
                .map(abi::status::by_name)
                .transpose()?,
            errno: call.errno.as_deref().map(abi::errno_by_name).transpose()?,
            delay: call.delay,
            busy: None,
        })?)?;
        match call.kind {
            CallKind::Alloc => {
                if let Ok(memory) = self.alloc_memory(gpu, call.memory_mib.into()) {
                    self.client.free(self.gpus[gpu].device, memory)?;
                }
            }
            CallKind::Control => _ = self.poll(),
            CallKind::RegisterFd => _ = self.register(file),
            // 2 MiB at 8 GiB
            CallKind::Uvm => _ = self.uvm(UVM_CREATE_EXTERNAL_RANGE, gpu, &[0, 2, 2 << 20, 0]),
            CallKind::UndefinedNumber => _ = escape(file, UNDEFINED_ESCAPE, &mut [0; 16]),
            CallKind::UndefinedUvm => _ = ioctl(file, UNDEFINED_UVM, &mut [0; 16]),
            CallKind::UndefinedSize => _ = escape(file, NV_ESC_RM_ALLOC, &mut [0xff; 56]),
        }
        Ok(())
    }
}
