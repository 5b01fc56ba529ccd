//! A workload's process, seen from the simulation.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::program::Plan;
use crate::truth::{self, Exit};

/// It is killed if it is dropped early.
pub struct Process(Child);

impl Process {
    /// Joins the cgroups before `exec`, as a container runtime does, then waits for its plan.
    pub fn spawn(binary: &Path, arguments: &[String], cgroups: &[File]) -> Result<Self> {
        let descriptors: Vec<_> = cgroups.iter().map(File::as_raw_fd).collect();
        let mut command = Command::new(binary);
        command
            .arg("workload")
            .args(arguments)
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        // SAFETY: the closure only calls `write`, on descriptors that outlive the spawn.
        unsafe {
            command.pre_exec(move || {
                for &descriptor in &descriptors {
                    if libc::write(descriptor, c"0".as_ptr().cast(), 1) < 0 {
                        return Err(std::io::Error::last_os_error());
                    }
                }
                Ok(())
            });
        }
        Ok(Self(
            command
                .spawn()
                .context("starting a workload in its cgroup")?,
        ))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn send_plan(&mut self, plan: &Plan) -> Result<()> {
        self.send_line(&serde_json::to_string(plan)?)
    }

    /// Tells one that was already running that it is time zero.
    pub fn resume(&mut self) -> Result<()> {
        self.send_line("")
    }

    fn send_line(&mut self, line: &str) -> Result<()> {
        let input = self
            .0
            .stdin
            .as_mut()
            .context("the workload's input is closed")?;
        Ok(input.write_all(format!("{line}\n").as_bytes())?)
    }

    /// Waits for the byte that it writes once it holds its GPUs, or has played its part.
    pub fn await_signal(&mut self) -> Result<()> {
        let output = self
            .0
            .stdout
            .as_mut()
            .context("the workload's output is closed")?;
        ensure!(
            output.read(&mut [0])? == 1,
            "the workload failed before its planned end"
        );
        Ok(())
    }

    pub fn wait(&mut self) -> Result<truth::Process> {
        let status = self.0.wait()?;
        // Any exit code can be a planned one, so only this tells a failure from the plan.
        self.await_signal()?;
        let exit = status
            .code()
            .map(Exit::Code)
            .or(status.signal().map(Exit::Signal));
        Ok(truth::Process {
            pid: self.pid(),
            exit: exit.context("the workload has not ended")?,
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
