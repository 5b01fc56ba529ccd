//! The agent under test.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, bail, ensure};
use gpuledger_rig::built;
use gpuledger_tests::Telemetry;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::nvml::Micros;
use crate::process::{Process, wait_for};
use crate::results::Results;
use crate::site::Site;

pub struct Agent {
    process: Process,
    log: PathBuf,
    output: PathBuf,
    unread: BufReader<File>,
    partial_line: Vec<u8>,
}

impl Agent {
    /// Returns once it is ready. With no `OTEL_*` variable it pushes nothing anywhere.
    pub fn start(site: &Site, results: &Results) -> Result<Self> {
        let (log, output) = (results.path("agent.log"), results.path("telemetry.jsonl"));
        File::create(&output)?;
        let mut command = Command::new(built::agent());
        command
            .args(["run", "--interval", "1s", "--driver-root"])
            .arg(&site.installation.root)
            .arg("--host-root")
            .arg(site.scratch.empty_directory())
            .arg("--output")
            .arg(&output)
            .arg("--record")
            .arg(&results.fixture)
            .env_clear()
            .stdin(Stdio::null())
            .stderr(File::create(&log)?);
        site.scratch.cgroup()?.admit(&mut command)?;
        let mut agent = Self {
            process: Process::spawn("the agent", &mut command)?,
            unread: BufReader::new(File::open(&output)?),
            partial_line: Vec::new(),
            log,
            output,
        };
        wait_for("the agent to be ready", || {
            agent.require_running()?;
            Ok(fs::read_to_string(&agent.log)?
                .contains("ready:")
                .then_some(()))
        })?;
        Ok(agent)
    }

    fn require_running(&mut self) -> Result<()> {
        match self.process.child.try_wait()? {
            Some(status) => bail!(
                "the agent ended with {status}:\n{}",
                fs::read_to_string(&self.log)?
            ),
            None => Ok(()),
        }
    }

    /// The time of an export at or after `earliest`, if one has been written.
    pub fn export_after(&mut self, earliest: Micros) -> Result<Option<Micros>> {
        self.require_running()?;
        let mut newest = None;
        while self.unread.read_until(b'\n', &mut self.partial_line)? > 0
            && self.partial_line.ends_with(b"\n")
        {
            let line = String::from_utf8(std::mem::take(&mut self.partial_line))?;
            let points = Telemetry::parse(&line).points;
            newest = newest.max(points.iter().map(|point| point.time / 1000).max());
        }
        Ok(newest.filter(|&time| time >= earliest))
    }

    pub fn stop(mut self) -> Result<Telemetry> {
        self.require_running()?;
        kill(
            Pid::from_raw(self.process.child.id().cast_signed()),
            Signal::SIGTERM,
        )?;
        let status = self.process.wait()?;
        ensure!(
            status.success(),
            "the agent ended with {status}; see {}",
            self.log.display()
        );
        Ok(Telemetry::parse(&fs::read_to_string(&self.output)?))
    }
}
