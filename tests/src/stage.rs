//! A simulated driver on which a test starts processes itself, each with the cgroup, environment
//! and arguments that a runtime or a scheduler would give it.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Instant,
};

use gpuledger_rig::built;
use gpuledger_sim::{Devices, GpuNames, Scenario, Simulation};

use crate::{
    Launch, simulate,
    standins::{Node, Pod, Runtime},
};

pub struct Stage {
    pub simulation: Simulation,
    pub node: Node,
    /// In the scenario's order, which is that of none of their numbers.
    pub gpus: Vec<GpuNames>,
    /// The simulation's subtree of the v2 hierarchy, which its janitor empties and removes.
    cgroups: PathBuf,
}

impl Stage {
    pub fn with_gpus(count: usize) -> Self {
        Self::of(&format!("[[gpu]]\ncount = {count}"))
    }

    pub fn of(scenario: &str) -> Self {
        let scenario = Scenario::parse(scenario).expect("the scenario is valid");
        let simulation = simulate(&scenario, Devices::Fuse);
        let mounts = fs::read_to_string("/proc/self/mounts").expect("/proc");
        let unified = mounts.lines().find_map(|line| {
            let (path, rest) = line.split_once(' ')?.1.split_once(' ')?;
            rest.starts_with("cgroup2 ").then_some(Path::new(path))
        });
        let name = simulation.host_root().parent().and_then(Path::file_name);
        Self {
            cgroups: unified
                .expect("cgroup v2 is mounted")
                .join(name.expect("the simulation has a directory")),
            node: Node::under(simulation.host_root()),
            gpus: simulation.gpus(),
            simulation,
        }
    }

    pub fn root(&self) -> &Path {
        self.simulation.host_root()
    }

    pub fn uuid(&self, gpu: usize) -> &str {
        &self.gpus[gpu].uuid
    }

    pub fn launch(&self) -> Launch {
        Launch::on(&self.simulation).to_file()
    }

    /// Makes it if need be, and returns its directory.
    pub fn cgroup(&self, path: &str) -> PathBuf {
        let directory = self.cgroups.join(path);
        fs::create_dir_all(&directory).expect("a cgroup can be made");
        directory
    }

    /// Gives the pod to the node, and makes its cgroup.
    pub fn admit(&self, pod: &Pod) {
        self.cgroup(&pod.slice());
        self.node.put(pod);
    }

    /// Admits a pod whose first container, under containerd, holds that GPU.
    pub fn run_pod(&self, pod: &Pod, gpu: usize, busy: f64) -> Process {
        self.admit(pod);
        self.hold(&pod.cgroup(Runtime::Containerd), gpu, busy)
    }

    pub fn hold(&self, cgroup: &str, gpu: usize, busy: f64) -> Process {
        self.hold_with(cgroup, gpu, busy, |command| command)
    }

    /// Returns once the process has its context. `adjust` may add variables, `--for`, and any
    /// arguments after a `--`.
    pub fn hold_with(
        &self,
        cgroup: &str,
        gpu: usize,
        busy: f64,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Process {
        let mut command = Command::new(built::sim());
        command
            .args(["hold", "--memory-mib", "64", "--gpu", self.uuid(gpu)])
            .args(["--busy", &busy.to_string(), "--dev"])
            .arg(self.simulation.driver_root().join("dev"))
            .env_clear()
            .stdout(Stdio::piped());
        let mut process = self.start(cgroup, adjust(&mut command));
        let output = process.child.stdout.take().expect("it is a pipe");
        let said = BufReader::new(output).lines().next();
        assert_eq!(said.and_then(Result::ok).as_deref(), Some("holding"));
        process.since = Instant::now();
        process
    }

    /// A process that never touches the driver.
    pub fn idle(&self, cgroup: &str, variables: &[(&str, &str)]) -> Process {
        let mut command = Command::new("/bin/cat");
        self.start(cgroup, command.env_clear().envs(variables.iter().copied()))
    }

    /// The daemon of one step, such as `4711.0`, in that step's cgroup.
    pub fn slurmstepd(&self, step_cgroup: &str, step: &str) -> Process {
        let mut command = self.disguised("/bin/cat", "slurmstepd");
        command.arg0(format!("slurmstepd: [{step}]"));
        self.start(&format!("{step_cgroup}/slurm"), &mut command)
    }

    /// A qemu that holds a card which is passed through.
    pub fn qemu(&self, cgroup: &str, gpu: usize, arguments: &[&str]) -> Process {
        let device = format!("sys/bus/pci/devices/{}", self.gpus[gpu].pci_address);
        let group = fs::read_link(self.root().join(device).join("iommu_group")).expect("a group");
        let vfio = self.root().join("dev/vfio");
        let file = File::open(vfio.join(group.file_name().expect("a number")));
        let mut command = self.disguised("/bin/sh", "qemu-system-x86_64");
        command
            .args(["-c", "read line", "qemu"])
            .args(arguments)
            .stdout(file.expect("the card is passed through"));
        self.start(cgroup, &mut command)
    }

    /// The kernel names a process after the file that it executes.
    fn disguised(&self, program: &str, name: &str) -> Command {
        let link = self.root().join(name);
        if !link.exists() {
            symlink(program, &link).expect("a link");
        }
        let mut command = Command::new(link);
        command.env_clear();
        command
    }

    fn start(&self, cgroup: &str, command: &mut Command) -> Process {
        let cgroup = self.cgroup(cgroup);
        let members = File::create(cgroup.join("cgroup.procs")).expect("it is a cgroup");
        // SAFETY: the closure only calls `write`, on a file that it owns.
        unsafe { command.pre_exec(move || (&members).write_all(b"0")) };
        Process {
            child: command.stdin(Stdio::piped()).spawn().expect("it starts"),
            cgroup,
            since: Instant::now(),
        }
    }
}

/// It is killed if it is dropped, which must come before the drop of its stage.
pub struct Process {
    child: Child,
    cgroup: PathBuf,
    since: Instant,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Kills it and removes its cgroup. Returns for how many seconds it held its GPU.
    pub fn end(mut self) -> f64 {
        self.child.kill().expect("it is our child");
        self.wait()
    }

    /// The same for one that ends by itself.
    pub fn wait(mut self) -> f64 {
        self.child.wait().expect("it is our child");
        let seconds = self.since.elapsed().as_secs_f64();
        fs::remove_dir(&self.cgroup).expect("it was alone in its cgroup");
        seconds
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has been reaped already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
