//! Workloads: who runs where and when, and how hard.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Call, Gpus, Kind};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    /// More than one gives `NAME-0`, `NAME-1` and so on, each in a cgroup of its own.
    pub copies: usize,
    pub cgroup: Family,
    pub style: Style,
    /// Each of its processes uses all of these.
    pub gpus: Vec<usize>,
    /// The name of its MIG instance on those GPUs. Its shares are then shares of the instance.
    pub instance: Option<String>,
    pub mps: Option<Mps>,
    pub processes: usize,
    #[serde(with = "humantime_serde")]
    pub start: Duration,
    /// It holds its GPUs when the simulation has started, and is idle until time zero.
    pub already_running: bool,
    /// How long a process stays once it has its contexts. `release_after` and the calls' `at`
    /// count from the same moment.
    #[serde(with = "humantime_serde")]
    pub duration: Duration,
    #[serde(with = "humantime_serde")]
    pub release_after: Option<Duration>,
    /// The share of each GPU that its processes want together. An overbooked GPU scales all down.
    pub busy: f64,
    /// Likewise, of the video engines. They draw no power.
    pub encoder: f64,
    pub decoder: f64,
    /// With a period, it wants all these only for the first `duty` of each one, from its `start`.
    #[serde(with = "humantime_serde")]
    pub period: Option<Duration>,
    pub duty: f64,
    /// For each process, on each GPU.
    pub memory_mib: u64,
    /// Whether it frees its objects, or just exits. One that dies by a signal never does.
    pub teardown: bool,
    pub ending: Ending,
    pub exit_code: u8,
    pub signal: Option<i32>,
    /// Control calls that each process makes while it runs.
    pub calls_per_second: u32,
    pub alloc_layout: AllocLayout,
    #[serde(rename = "call")]
    pub calls: Vec<Call>,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            name: String::new(),
            copies: 1,
            cgroup: Family::Docker,
            style: Style::Cuda,
            gpus: vec![0],
            instance: None,
            mps: None,
            processes: 1,
            start: Duration::ZERO,
            already_running: false,
            duration: Duration::from_secs(1),
            release_after: None,
            busy: 0.0,
            encoder: 0.0,
            decoder: 0.0,
            period: None,
            duty: 1.0,
            memory_mib: 512,
            teardown: true,
            ending: Ending::Exit,
            exit_code: 0,
            signal: None,
            calls_per_second: 0,
            alloc_layout: AllocLayout::Nvos64,
            calls: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    K8s,
    Docker,
    Slurm,
    Systemd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Style {
    Cuda,
    /// Has channels, but never opens UVM.
    Graphics,
    /// Is in both process lists.
    CudaAndGraphics,
    /// Like `nvidia-smi`: calls and device objects, but no context.
    Monitor,
    /// Sends ioctls, NVIDIA's numbers among them, to other files only.
    Bystander,
    /// Like QEMU: in a libvirt cgroup whatever `cgroup` says, with `-uuid` among its arguments and
    /// a file of `dev/vfio/` open for each of its GPUs. It makes no ioctl.
    Vm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mps {
    /// Runs as `nvidia-cuda-mps-server`. The samples of its GPUs' clients name it.
    Server,
    /// Is in the MPS list as well as the compute list.
    Client,
}

/// How a process that no signal kills comes to its `exit_code`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Exit,
    /// It becomes a shell, which exits a second later.
    Exec,
    /// Its first thread ends with code 0, and another exits a second later.
    LastThread,
}

/// The two structures that `NV_ESC_RM_ALLOC` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AllocLayout {
    /// 32 bytes.
    Nvos21,
    /// 48 bytes; 40 before driver 535.
    Nvos64,
}

impl Style {
    pub(crate) fn computes(self) -> bool {
        matches!(self, Self::Cuda | Self::CudaAndGraphics)
    }

    pub(crate) fn draws(self) -> bool {
        matches!(self, Self::Graphics | Self::CudaAndGraphics)
    }

    pub(crate) fn calls_driver(self) -> bool {
        !matches!(self, Self::Bystander | Self::Vm)
    }

    fn holds_gpus(self) -> bool {
        !matches!(self, Self::Bystander | Self::Monitor)
    }
}

impl Workload {
    pub(super) fn check(&self, cards: &[&Gpus], all: &[Workload]) -> Result<()> {
        // libvirt leaves other characters out of a cgroup's name.
        let is_vm = self.style == Style::Vm;
        let plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_' && !is_vm;
        ensure!(
            !self.name.is_empty() && self.name.chars().all(plain),
            "a name is letters, digits, - and, except for a virtual machine, _"
        );
        ensure!(self.processes > 0, "processes is 0");
        ensure!(
            !is_vm || self.processes == 1,
            "a virtual machine is one process"
        );
        ensure!(
            !is_vm || self.release_after.is_none(),
            "a virtual machine keeps its GPUs"
        );
        ensure!(
            !self.already_running || self.start.is_zero(),
            "already_running takes no start"
        );
        let end = self.release_after.unwrap_or(self.duration);
        ensure!(end <= self.duration, "release_after is beyond its duration");
        self.check_work()?;
        ensure!(!self.gpus.is_empty(), "gpus is empty");
        for (at, gpu) in self.gpus.iter().enumerate() {
            let card = cards
                .get(*gpu)
                .with_context(|| format!("there is no GPU {gpu}"))?;
            ensure!(!self.gpus[..at].contains(gpu), "GPU {gpu} is named twice");
            self.check_card(card)
                .with_context(|| format!("GPU {gpu}"))?;
            let serves =
                |other: &Workload| other.mps == Some(Mps::Server) && other.gpus.contains(gpu);
            ensure!(
                self.mps.is_none() || all.iter().any(serves),
                "GPU {gpu} has no MPS server"
            );
        }
        self.calls
            .iter()
            .try_for_each(|call| call.check(self.style, end))
    }

    fn check_work(&self) -> Result<()> {
        let shares = [
            ("busy", self.busy),
            ("encoder", self.encoder),
            ("decoder", self.decoder),
        ];
        for (key, share) in shares {
            ensure!((0.0..=1.0).contains(&share), "{key} must be from 0 to 1");
            ensure!(
                self.style.holds_gpus() || share == 0.0,
                "only a context can be busy"
            );
            ensure!(
                self.mps != Some(Mps::Server) || share == 0.0,
                "an MPS server's work is its clients'"
            );
        }
        ensure!(
            self.mps.is_none() || self.style == Style::Cuda,
            "only CUDA has MPS"
        );
        ensure!((0.0..=1.0).contains(&self.duty), "duty must be from 0 to 1");
        ensure!(
            self.period.is_some() || self.duty == 1.0,
            "duty needs a period"
        );
        ensure!(
            self.period
                .is_none_or(|period| period >= Duration::from_millis(1)),
            "period is under 1ms"
        );
        Ok(())
    }

    fn check_card(&self, card: &Gpus) -> Result<()> {
        let is_for_vms = matches!(card.kind, Kind::VgpuHost | Kind::Passthrough);
        let fits = match self.style {
            Style::Vm => is_for_vms,
            Style::Bystander => true,
            Style::Monitor => card.kind != Kind::Passthrough,
            Style::Cuda | Style::Graphics | Style::CudaAndGraphics => !is_for_vms,
        };
        ensure!(
            fits,
            "virtual machines, and only they, use a vgpu_host or passthrough card"
        );
        let Some(name) = &self.instance else {
            ensure!(
                card.instances.is_empty() || !self.style.holds_gpus(),
                "on a MIG card it must name an instance"
            );
            return Ok(());
        };
        let instance = card.instance(name)?;
        let start = (!self.already_running).then_some(self.start);
        let end = self.start + self.duration;
        ensure!(
            instance.is_planned_at(start) && instance.until.is_none_or(|until| end <= until),
            "instance {name:?} doesn't exist for all of its time"
        );
        Ok(())
    }
}
