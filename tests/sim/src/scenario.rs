//! The format of scenario files. Times are written like `"5ms"` or `"1.5s"`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuledger_sim_nvml::{board, calls};
use serde::{Deserialize, Serialize};

use crate::abi::{self, Version};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    /// Decides the structures' layouts and the library's symbols.
    pub driver: String,
    pub seed: u64,
    /// Workloads and faults name a GPU by its position here, which is none of its real numbers.
    #[serde(rename = "gpu")]
    pub gpus: Vec<Gpus>,
    #[serde(rename = "workload")]
    pub workloads: Vec<Workload>,
    #[serde(rename = "burst")]
    pub bursts: Vec<Burst>,
    pub nvml: Nvml,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            driver: "580.105.08".into(),
            seed: 1,
            gpus: vec![Gpus::default()],
            workloads: Vec::new(),
            bursts: Vec::new(),
            nvml: Nvml::default(),
        }
    }
}

/// Identical cards; by default one H100.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpus {
    pub model: String,
    pub count: usize,
    pub pci_device_id: u16,
    pub memory_mib: u64,
    pub reserved_mib: u64,
    pub idle_watts: f64,
    pub busy_watts: f64,
    #[serde(with = "humantime_serde")]
    pub sample_period: Duration,
}

impl Default for Gpus {
    fn default() -> Self {
        Self {
            model: "NVIDIA H100 80GB HBM3".into(),
            count: 1,
            pci_device_id: 0x2330,
            memory_mib: 81_559,
            reserved_mib: 480,
            idle_watts: 69.0,
            busy_watts: 700.0,
            sample_period: Duration::from_millis(167),
        }
    }
}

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
            processes: 1,
            start: Duration::ZERO,
            already_running: false,
            duration: Duration::from_secs(1),
            release_after: None,
            busy: 0.0,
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
    /// Like `nvidia-smi`: calls and device objects, but no context.
    Monitor,
    /// Sends ioctls, NVIDIA's numbers among them, to other files only.
    Bystander,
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

/// Calls that each process makes beyond its usual sequence, and how the driver answers them.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    pub kind: CallKind,
    #[serde(default, with = "humantime_serde")]
    pub at: Duration,
    #[serde(default = "one")]
    pub count: u32,
    /// Such as `NV_ERR_NO_MEMORY`: put in the structure, while the ioctl returns 0.
    pub status: Option<String>,
    /// Such as `EIO`.
    pub errno: Option<String>,
    #[serde(default, with = "humantime_serde")]
    pub delay: Duration,
    /// What an `alloc` asks for. More than the card has free fails unaided.
    #[serde(default = "one")]
    pub memory_mib: u32,
}

fn one() -> u32 {
    1
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CallKind {
    /// `NV_ESC_RM_ALLOC` of memory on its first GPU, and `NV_ESC_RM_FREE` if that worked.
    Alloc,
    /// `NV_ESC_RM_CONTROL`.
    Control,
    /// `NV_ESC_REGISTER_FD` on its first GPU's file. It has no status.
    RegisterFd,
    /// `UVM_CREATE_EXTERNAL_RANGE`.
    Uvm,
    /// A number that no driver defines, on `nvidiactl`. Gives `EINVAL`, as do the next two.
    UndefinedNumber,
    /// The same on `nvidia-uvm`.
    UndefinedUvm,
    /// `NV_ESC_RM_ALLOC` with a size that no driver defines.
    UndefinedSize,
}

/// Short CUDA jobs, `NAME-0` and so on, each in a cgroup that is removed as it ends.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Burst {
    pub name: String,
    pub jobs: usize,
    pub cgroup: Family,
    /// The jobs take these in turn.
    pub gpus: Vec<usize>,
    #[serde(with = "humantime_serde")]
    pub start: Duration,
    /// The starts are spread evenly over this time, or longer if the machine can't keep up.
    #[serde(with = "humantime_serde")]
    pub over: Duration,
    /// How long each keeps its context; starting and ending add a few milliseconds.
    #[serde(with = "humantime_serde")]
    pub duration: Duration,
    pub busy: f64,
    /// How many may run at once.
    pub parallel: usize,
}

impl Default for Burst {
    fn default() -> Self {
        Self {
            name: "burst".into(),
            jobs: 1,
            cgroup: Family::Docker,
            gpus: vec![0],
            start: Duration::ZERO,
            over: Duration::ZERO,
            duration: Duration::from_millis(2),
            busy: 0.0,
            parallel: 4,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Nvml {
    /// Symbols that `dlsym` won't find, beyond those that the driver version lacks.
    pub missing: Vec<String>,
    /// `nvmlDeviceGetSamples` answers NOT_FOUND when all the newer samples are zero.
    pub quiet_when_idle: bool,
    /// The share of busy samples that name no process.
    pub ownerless: f64,
    #[serde(rename = "fault")]
    pub faults: Vec<Fault>,
}

impl Default for Nvml {
    fn default() -> Self {
        Self {
            missing: Vec::new(),
            quiet_when_idle: true,
            ownerless: 0.0,
            faults: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// The symbol, such as `nvmlDeviceGetMemoryInfo_v2`.
    pub call: String,
    pub effect: Effect,
    /// All, if absent.
    pub gpu: Option<usize>,
    /// If absent, it is in force before time zero too.
    #[serde(default, with = "humantime_serde")]
    pub from: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    pub until: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// Blocks until the fault ends.
    Hang,
    Crash,
    NotSupported,
    /// Pads the per-process utilization rows with zeroed and impossible ones.
    Garbage,
}

impl Scenario {
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("scenario {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let scenario: Self = toml::from_str(text)?;
        scenario.check()?;
        Ok(scenario)
    }

    /// Refuses what can't be played as it is written.
    pub(crate) fn check(&self) -> Result<()> {
        Version::parse(&self.driver)?;
        let gpus = self.gpus.iter().map(|gpus| gpus.count).sum();
        ensure!(gpus <= board::MAX_GPUS, "at most {} GPUs", board::MAX_GPUS);
        for gpu in &self.gpus {
            ensure!(
                gpu.sample_period >= Duration::from_millis(1),
                "sample_period is under 1ms"
            );
            ensure!(
                (0.0..=gpu.busy_watts).contains(&gpu.idle_watts),
                "idle_watts is out of range"
            );
        }
        let mut names = std::collections::HashSet::new();
        for workload in &self.workloads {
            let name = &workload.name;
            ensure!(names.insert(name), "two workloads are named {name:?}");
            workload
                .check(gpus)
                .with_context(|| format!("workload {name:?}"))?;
        }
        for Burst {
            name,
            gpus: used,
            busy,
            parallel,
            ..
        } in &self.bursts
        {
            ensure!(names.insert(name), "two workloads are named {name:?}");
            ensure!(*parallel > 0, "burst {name:?}: parallel is 0");
            check_use(name, used, *busy, gpus).with_context(|| format!("burst {name:?}"))?;
        }
        self.nvml.check(gpus)
    }
}

fn check_use(name: &str, used: &[usize], busy: f64, gpus: usize) -> Result<()> {
    let plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    ensure!(
        !name.is_empty() && name.chars().all(plain),
        "a name is letters, digits, - and _"
    );
    ensure!((0.0..=1.0).contains(&busy), "busy must be from 0 to 1");
    ensure!(!used.is_empty(), "gpus is empty");
    for (at, gpu) in used.iter().enumerate() {
        ensure!(*gpu < gpus, "there is no GPU {gpu}");
        ensure!(!used[..at].contains(gpu), "GPU {gpu} is named twice");
    }
    Ok(())
}

impl Workload {
    fn check(&self, gpus: usize) -> Result<()> {
        check_use(&self.name, &self.gpus, self.busy, gpus)?;
        ensure!(self.processes > 0, "processes is 0");
        ensure!(
            !self.already_running || self.start.is_zero(),
            "already_running takes no start"
        );
        let end = self.release_after.unwrap_or(self.duration);
        ensure!(end <= self.duration, "release_after is beyond its duration");
        let has_context = matches!(self.style, Style::Cuda | Style::Graphics);
        ensure!(
            has_context || self.busy == 0.0,
            "only a context can be busy"
        );
        for call in &self.calls {
            use CallKind::{Alloc, Control, UndefinedUvm, Uvm};
            ensure!(
                self.style != Style::Bystander,
                "a bystander makes no driver calls"
            );
            ensure!(
                call.at <= end,
                "a call comes after it has let go of the driver"
            );
            let is_uvm = matches!(call.kind, Uvm | UndefinedUvm);
            ensure!(!is_uvm || self.style == Style::Cuda, "only CUDA opens UVM");
            if let Some(status) = &call.status {
                abi::status::by_name(status)?;
                ensure!(
                    matches!(call.kind, Alloc | Control | Uvm),
                    "that call has no status"
                );
                ensure!(
                    call.errno.is_none(),
                    "a call has a status or an errno, not both"
                );
            }
            call.errno.as_deref().map(abi::errno_by_name).transpose()?;
        }
        Ok(())
    }
}

impl Nvml {
    fn check(&self, gpus: usize) -> Result<()> {
        ensure!(
            (0.0..=1.0).contains(&self.ownerless),
            "ownerless must be from 0 to 1"
        );
        ensure!(
            self.faults.len() <= board::MAX_FAULTS,
            "at most {} faults",
            board::MAX_FAULTS
        );
        for name in self
            .missing
            .iter()
            .chain(self.faults.iter().map(|fault| &fault.call))
        {
            ensure!(
                calls::position(name).is_some(),
                "the library has no call {name}"
            );
        }
        for Fault {
            call, effect, gpu, ..
        } in &self.faults
        {
            ensure!(
                gpu.is_none_or(|gpu| gpu < gpus),
                "the fault in {call} names no known GPU"
            );
            let has_rows = call.starts_with("nvmlDeviceGetProcess");
            ensure!(
                *effect != Effect::Garbage || has_rows,
                "{call} has no utilization rows"
            );
        }
        Ok(())
    }
}
