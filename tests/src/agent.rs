//! Starts and stops `gpuledger run`.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use gpuledger_rig::built;
use gpuledger_sim::Simulation;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;

use crate::Telemetry;

/// Generous, since a virtual machine is emulated. No test depends on it unless it fails.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(Duration::from_millis(50));
    }
}

pub struct Launch {
    command: Command,
    interval: Option<&'static str>,
    scratch: TempDir,
}

impl Launch {
    /// Exports each second, to nowhere yet.
    pub fn on(simulation: &Simulation) -> Self {
        Self::through(&[], simulation.driver_root(), simulation.host_root())
    }

    /// `wrapper` is a command, such as `setpriv`, that ends by executing its arguments.
    pub fn through(wrapper: &[&str], driver_root: &Path, host_root: &Path) -> Self {
        let agent = built::agent();
        let mut words = wrapper.iter().map(OsStr::new).chain([agent.as_os_str()]);
        let mut command = Command::new(words.next().expect("there is the agent"));
        command
            .args(words)
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
            .args(["run", "--driver-root"])
            .arg(driver_root)
            .arg("--host-root")
            .arg(host_root);
        Self {
            command,
            interval: Some("1s"),
            scratch: TempDir::new().expect("a temporary directory"),
        }
    }

    pub fn to_file(mut self) -> Self {
        self.command
            .arg("--output")
            .arg(self.scratch.path().join("output.jsonl"));
        self
    }

    pub fn to_endpoint(self, endpoint: &str) -> Self {
        self.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
    }

    pub fn interval(self, interval: &'static str) -> Self {
        Self {
            interval: Some(interval),
            ..self
        }
    }

    /// Leaves the interval to variables and the configuration file.
    pub fn without_interval(self) -> Self {
        Self {
            interval: None,
            ..self
        }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn args(mut self, arguments: &[&str]) -> Self {
        self.command.args(arguments);
        self
    }

    /// Returns once it is ready.
    pub fn start(self) -> Agent {
        let mut agent = self.spawn();
        wait_for("the agent to be ready", || {
            let has_ended = agent
                .child
                .try_wait()
                .expect("the agent is our child")
                .is_some();
            let is_ready = agent.log().contains("ready:");
            assert!(
                is_ready || !has_ended,
                "the agent ended early:\n{}",
                agent.log()
            );
            is_ready.then_some(())
        });
        agent
    }

    pub fn spawn(mut self) -> Agent {
        let log = File::create(self.scratch.path().join("log")).expect("a log file");
        if let Some(interval) = self.interval {
            self.command.args(["--interval", interval]);
        }
        let child = self
            .command
            .stdin(Stdio::null())
            .stderr(log)
            .process_group(0)
            .spawn();
        Agent {
            child: child.expect("the agent starts"),
            scratch: self.scratch,
        }
    }
}

pub struct Agent {
    child: Child,
    scratch: TempDir,
}

impl Agent {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn children(&self) -> Vec<u32> {
        let pids = fs::read_dir("/proc")
            .expect("/proc")
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let parent = format!("\nPPid:\t{}\n", self.pid());
        pids.filter(|pid| {
            fs::read_to_string(format!("/proc/{pid}/status"))
                .is_ok_and(|status| status.contains(&parent))
        })
        .collect()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.scratch.path().join("log")).expect("the log is text")
    }

    /// The log's lines that tell of trouble.
    pub fn complaints(&self) -> Vec<String> {
        self.log()
            .lines()
            .filter(|line| !line.contains(" INFO "))
            .map(str::to_owned)
            .collect()
    }

    pub fn output_path(&self) -> PathBuf {
        self.scratch.path().join("output.jsonl")
    }

    /// What `--output` holds so far, without a line that is still being written.
    pub fn telemetry(&self) -> Telemetry {
        let text = fs::read_to_string(self.output_path()).expect("the agent writes to a file");
        Telemetry::parse(&text[..text.rfind('\n').unwrap_or(0)])
    }

    /// To its whole process group, as systemd and a terminal do.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(-self.pid().cast_signed()), signal).expect("the agent is running");
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the agent to end", || {
            self.child.try_wait().expect("the agent is our child")
        })
    }

    /// Sends SIGTERM, and requires exit status 0.
    pub fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        let status = self.wait();
        assert_eq!(status.code(), Some(0), "{}", self.log());
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the agent's log:\n{}", self.log());
        }
        // Both fail only if it has been reaped already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
