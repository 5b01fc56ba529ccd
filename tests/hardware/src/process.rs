//! Child processes, which are waited for only so long: any call into the driver can hang.

use std::io::{self, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub const PATIENCE: Duration = Duration::from_secs(45);

pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt()? {
            return Ok(found);
        }
        ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(Duration::from_millis(20));
    }
}

/// It is killed if it is dropped early.
pub struct Process {
    name: &'static str,
    pub child: Child,
}

impl Process {
    pub fn spawn(name: &'static str, command: &mut Command) -> Result<Self> {
        let child = command
            .spawn()
            .with_context(|| format!("cannot start {name}"))?;
        Ok(Self { name, child })
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for(&format!("{} to end", self.name), || {
            Ok(self.child.try_wait()?)
        })
    }

    /// Runs a command that must succeed, and returns its output.
    pub fn read(name: &'static str, command: &mut Command) -> Result<String> {
        let mut output = tempfile::tempfile()?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?);
        let status = Self::spawn(name, command)?.wait()?;
        output.rewind()?;
        let text = io::read_to_string(output)?;
        ensure!(
            status.success(),
            "{name} ended with {status}: {}",
            text.trim()
        );
        Ok(text)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It fails only if the process has ended. One that is stuck in the driver may never.
        let _ = self.child.kill();
    }
}
