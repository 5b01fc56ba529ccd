//! Sets a scenario up, plays it, and takes it down.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::cast::{self, Role};
use crate::cgroups::Cgroups;
use crate::devices::{Devices, Server};
use crate::driver::{Driver, Shared};
use crate::hardware::{self, Card};
use crate::janitor::{Chores, Janitor};
use crate::process::Process;
use crate::program::{Plan, sleep_until};
use crate::scenario::Mps;
use crate::truth::{self, Truth};
use crate::{Scenario, installation, outcome, sysfs};

/// The kernel names a process after the file that it executes, cut to 15 bytes.
const MPS_SERVER: &str = "nvidia-cuda-mps-server";
const QEMU: &str = "qemu-system-x86_64";

/// The built files that a simulation needs.
#[derive(Clone, Debug)]
pub struct Parts {
    /// `gpuledger-sim`
    pub workload_binary: PathBuf,
    /// `libgpuledger_sim_nvml.so`
    pub nvml_library: PathBuf,
}

/// What a card goes by.
#[derive(Clone, Debug)]
pub struct GpuNames {
    pub uuid: String,
    pub pci_address: String,
    /// NVML's, which follows the PCI addresses.
    pub index: u32,
    pub minor: u32,
}

/// A driver that is being served. Dropping it removes all that it made.
pub struct Simulation {
    // Dropped in this order: processes can only die while their calls are answered.
    /// The processes that were already running, by role; `None` once played.
    early: Mutex<Option<BTreeMap<usize, Vec<Process>>>>,
    _server: Server,
    sampler: Sender<()>,
    _janitor: Janitor,
    driver: Shared,
    release: String,
    cards: Vec<Card>,
    roles: Vec<Arc<Role>>,
    cgroups: Cgroups,
    binary: PathBuf,
    driver_root: PathBuf,
    host_root: PathBuf,
}

impl Simulation {
    /// Returns once the workloads that are `already_running` hold their GPUs.
    pub fn start(scenario: &Scenario, parts: &Parts, devices: Devices) -> Result<Self> {
        scenario.check()?;
        let mut rng = Rng::with_seed(scenario.seed);
        let cards = hardware::cards(scenario, &mut rng);

        let directory = tempfile::Builder::new()
            .prefix("gpuledger-sim-")
            .tempdir()?;
        fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
        let name = directory.path().file_name().unwrap_or_default();
        let cgroups = Cgroups::find(&name.to_string_lossy())?;
        let [driver_root, host_root] = ["driver", "host"].map(|name| directory.path().join(name));
        let dev = driver_root.join("dev");
        let chores = Chores {
            cgroups: cgroups.subtrees().map(Path::to_owned).collect(),
            mount: dev.clone(),
            directory: directory.path().into(),
        };
        let janitor = Janitor::hire(&parts.workload_binary, &chores)?;
        let _janitors_now = directory.keep();

        fs::create_dir_all(&dev)?;
        fs::create_dir(&host_root)?;
        sysfs::write(&host_root, &cards)?;
        let programs = driver_root.join("usr/bin");
        fs::create_dir_all(&programs)?;
        for name in [MPS_SERVER, QEMU] {
            symlink(
                std::path::absolute(&parts.workload_binary)?,
                programs.join(name),
            )?;
        }
        installation::write_proc(&driver_root, &scenario.driver, &cards)?;
        let board =
            installation::install_nvml(&driver_root, &parts.nvml_library, scenario, &cards)?;
        let driver = Driver::load(scenario, &cards, board, &mut rng)?;
        let mut simulation = Self {
            early: Mutex::default(),
            _server: Server::start(devices, &dev, &cards, &driver)?,
            sampler: start_sampler(driver.clone()),
            _janitor: janitor,
            driver,
            release: scenario.driver.clone(),
            cards,
            roles: cast::roles(scenario, &mut rng),
            cgroups,
            binary: parts.workload_binary.clone(),
            driver_root,
            host_root,
        };
        simulation
            .roles
            .iter()
            .for_each(|role| simulation.driver.lock().expect(role));
        simulation.early = Mutex::new(Some(simulation.launch_early()?));
        Ok(simulation)
    }

    /// Holds `dev/`, `proc/driver/` and `usr/lib/`.
    pub fn driver_root(&self) -> &Path {
        &self.driver_root
    }

    /// Holds the cards' part of `sys/`, and `dev/vfio/` if there are virtual machines.
    pub fn host_root(&self) -> &Path {
        &self.host_root
    }

    /// In the scenario's order. With [`Hold`](crate::program::Hold), a test needs no play.
    pub fn gpus(&self) -> Vec<GpuNames> {
        let names = |card: &Card| GpuNames {
            uuid: card.uuid_text(),
            pci_address: card.pci_address(),
            index: card.index,
            minor: card.minor,
        };
        self.cards.iter().map(names).collect()
    }

    /// Calls into the NVML library so far, by symbol.
    pub fn nvml_calls(&self) -> BTreeMap<String, u64> {
        self.driver.lock().nvml_calls()
    }

    /// Time zero is now. Returns when all workloads have ended, all changes are made and the last
    /// sample is in; the driver goes on being served.
    ///
    /// # Panics
    /// Where [`try_play`](Self::try_play) fails.
    pub fn play(&self) -> Truth {
        self.try_play()
            .unwrap_or_else(|error| panic!("playing the scenario: {error:#}"))
    }

    /// Fails if a workload can't follow its plan, or the scenario has been played before.
    pub fn try_play(&self) -> Result<Truth> {
        let early = self.early.lock().ok().and_then(|mut early| early.take());
        let mut early = early.context("a simulation plays once")?;
        let mut lanes = BTreeMap::<_, Vec<_>>::new();
        for role in &self.roles {
            lanes
                .entry(role.lane)
                .or_default()
                .push((role.number, early.remove(&role.number)));
        }

        self.driver.lock().begin_play();
        let zero = Instant::now();
        // The first change may be due before the next sample.
        self.sampler.send(()).context("the sampler has stopped")?;
        let mut ended = BTreeMap::new();
        thread::scope(|scope| {
            let run = |(role, early): (usize, _)| {
                let name = &self.roles[role].workload.name;
                let ended = self.run(role, early, zero).with_context(|| name.clone())?;
                Ok((role, ended))
            };
            let spawn = |lane: Vec<_>| scope.spawn(move || lane.into_iter().map(run).collect());
            for thread in Vec::from_iter(lanes.into_values().map(spawn)) {
                let lane: Result<Vec<_>> = thread.join().expect("a lane doesn't panic");
                ended.extend(lane?);
            }
            anyhow::Ok(())
        })?;

        let changes = self.cards.iter().map(|card| card.spec.settles());
        sleep_until(zero + changes.max().unwrap_or_default());
        let deadline = Instant::now() + Duration::from_secs(30);
        while self.driver.lock().tenants_have_files() {
            ensure!(
                Instant::now() < deadline,
                "a workload's device file was never closed"
            );
            thread::sleep(Duration::from_millis(1));
        }
        let periods = self.cards.iter().map(|card| card.spec.sample_period);
        thread::sleep(periods.max().unwrap_or_default());
        let record = self.driver.lock().end_play();
        Ok(outcome::truth(&self.cards, &self.roles, record, ended))
    }

    fn launch_early(&self) -> Result<BTreeMap<usize, Vec<Process>>> {
        let mut early = BTreeMap::new();
        for role in &self.roles {
            let workload = &role.workload;
            if workload.already_running {
                let mut processes = self.launch(role)?;
                let held = processes.iter_mut().try_for_each(Process::await_signal);
                held.with_context(|| workload.name.clone())?;
                early.insert(role.number, processes);
            }
        }
        Ok(early)
    }

    fn launch(&self, role: &Arc<Role>) -> Result<Vec<Process>> {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !self.driver.lock().is_ready_for(role) {
            ensure!(Instant::now() < deadline, "its MIG instance was never made");
            thread::sleep(Duration::from_millis(1));
        }
        let cgroups = self.cgroups.create(&role.places)?;
        let plan = self.plan(role)?;
        let disguised = |name| self.driver_root.join("usr/bin").join(name);
        let (binary, arguments) = match (&role.vm_id, role.workload.mps) {
            (Some(id), _) => {
                let name = format!("guest={},debug-threads=on", role.workload.name);
                (
                    disguised(QEMU),
                    vec!["-name".into(), name, "-uuid".into(), id.clone()],
                )
            }
            (None, Some(Mps::Server)) => (disguised(MPS_SERVER), Vec::new()),
            _ => (self.binary.clone(), Vec::new()),
        };
        let launch = |_| {
            let mut process = Process::spawn(&binary, &arguments, &cgroups)?;
            self.driver.lock().admit(process.pid(), role);
            process.send_plan(&plan)?;
            Ok(process)
        };
        (0..role.workload.processes).map(launch).collect()
    }

    fn plan(&self, role: &Role) -> Result<Plan> {
        let mut workload = role.workload.clone();
        let mut vfio = Vec::new();
        for gpu in &mut workload.gpus {
            if role.vm_id.is_some() {
                let group = self.cards[*gpu].vfio_group(role.number);
                vfio.push(sysfs::vfio_file(&self.host_root, group)?);
            }
            *gpu = self.cards[..*gpu]
                .iter()
                .filter(|card| card.is_listed())
                .count();
        }
        let listed = self.cards.iter().filter(|card| card.is_listed());
        Ok(Plan {
            dev: self.driver_root.join("dev"),
            driver: self.release.clone(),
            gpus: listed.map(|card| (card.gpu_id(), card.uuid)).collect(),
            vfio,
            workload,
        })
    }

    /// One workload, from its start to the removal of its cgroup.
    fn run(
        &self,
        role: usize,
        early: Option<Vec<Process>>,
        zero: Instant,
    ) -> Result<Vec<truth::Process>> {
        sleep_until(zero + self.roles[role].workload.start);
        let processes = match early {
            Some(mut early) => early
                .iter_mut()
                .try_for_each(Process::resume)
                .map(|()| early)?,
            None => self.launch(&self.roles[role])?,
        };
        let mut ended = Vec::new();
        for mut process in processes {
            ended.push(process.wait()?);
            self.driver.lock().forget(process.pid());
        }
        self.driver.lock().dismiss(&self.roles[role]);
        self.cgroups.remove(&self.roles[role].places)?;
        Ok(ended)
    }
}

/// Takes samples and makes changes on time, until the sender is dropped. A message wakes it.
fn start_sampler(driver: Shared) -> Sender<()> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        loop {
            let wait = driver.lock().tick();
            if receiver.recv_timeout(wait) == Err(RecvTimeoutError::Disconnected) {
                break;
            }
        }
    });
    sender
}
