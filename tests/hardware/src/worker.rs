//! A worker, seen from the check.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};

use crate::cgroups::Cgroup;
use crate::cuda::Totals;
use crate::process::{PATIENCE, Process};
use crate::site::Site;
use crate::work::Order;

pub struct Worker {
    process: Process,
    answers: Receiver<String>,
}

impl Worker {
    /// Returns once it has its context and its memory.
    pub fn start(site: &Site, cgroup: &Cgroup, mib: usize) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command
            .arg("work")
            .arg(&site.installation.cuda)
            .arg(mib.to_string())
            .env_clear()
            .envs(site.installation.library_path())
            .env("CUDA_VISIBLE_DEVICES", &site.card.uuid)
            .env("CUDA_CACHE_DISABLE", "1")
            // Finding no MPS daemon there, it makes a context of its own.
            .env("CUDA_MPS_PIPE_DIRECTORY", site.scratch.empty_directory())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        cgroup.admit(&mut command)?;
        let mut process = Process::spawn("a worker", &mut command)?;
        let output = process.child.stdout.take().context("no output")?;
        let (sender, answers) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(output).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        let worker = Self { process, answers };
        worker.answer()?;
        Ok(worker)
    }

    pub fn order(&mut self, order: &Order) -> Result<()> {
        let input = self.process.child.stdin.as_mut().context("no input")?;
        writeln!(input, "{}", serde_json::to_string(order)?).context("a worker has failed")
    }

    /// `None` if the order is not done within `wait`.
    pub fn answer_within(&self, wait: Duration) -> Result<Option<Totals>> {
        match self.answers.recv_timeout(wait) {
            Ok(line) => Ok(Some(serde_json::from_str(&line)?)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => bail!("a worker has failed; its error is above"),
        }
    }

    pub fn answer(&self) -> Result<Totals> {
        self.answer_within(PATIENCE)?
            .context("a worker does not answer")
    }

    pub fn finish(mut self) -> Result<()> {
        self.process.child.stdin = None;
        let status = self.process.wait()?;
        ensure!(status.success(), "a worker ended with {status}");
        Ok(())
    }
}
