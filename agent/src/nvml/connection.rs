//! A running NVML child, and the ones that would not die.

use std::{ffi::OsString, io, process::Stdio, time::Duration};

use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
    time::timeout,
};

use super::protocol::Request;
use crate::driver::DriverRoot;

pub const SUBCOMMAND: &str = "nvml-child";
const MAX_REPLY_BYTES: u64 = 4 << 20;
/// A child that is stuck in the kernel can't be killed, and each one pins memory.
const MAX_ABANDONED: usize = 2;

pub struct Connection {
    child: Child,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
}

#[derive(Debug)]
pub enum Broken {
    Hung(Duration),
    Died,
}

impl std::fmt::Display for Broken {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Hung(deadline) => write!(formatter, "gave no answer in {} s", deadline.as_secs()),
            Self::Died => formatter.write_str("crashed"),
        }
    }
}

impl Connection {
    pub fn spawn(root: &DriverRoot) -> io::Result<Self> {
        // This path still leads to the running binary after a package upgrade has replaced it.
        let mut command = Command::new("/proc/self/exe");
        // The OTEL_ variables can hold credentials, which NVIDIA's library has no use for.
        let is_secret = |name: &OsString| name.as_encoded_bytes().starts_with(b"OTEL_");
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_secret(name)) {
            command.env_remove(name);
        }
        let mut child = command
            .arg0("gpuledger")
            .args([SUBCOMMAND, "--driver-root"])
            .arg(&root.0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (requests, replies) = pipes.expect("both were asked for as pipes");
        Ok(Self {
            child,
            requests,
            replies: BufReader::new(replies),
        })
    }

    pub fn has_died(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    pub async fn ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        deadline: Duration,
    ) -> Result<T, Broken> {
        let exchange = async {
            let mut line = serde_json::to_vec(request).ok()?;
            line.push(b'\n');
            self.requests.write_all(&line).await.ok()?;
            line.clear();
            (&mut self.replies)
                .take(MAX_REPLY_BYTES)
                .read_until(b'\n', &mut line)
                .await
                .ok()?;
            serde_json::from_slice(&line).ok()
        };
        timeout(deadline, exchange)
            .await
            .map_err(|_| Broken::Hung(deadline))?
            .ok_or(Broken::Died)
    }
}

#[derive(Default)]
pub struct Abandoned(Vec<Child>);

impl Abandoned {
    pub fn kill(&mut self, Connection { mut child, .. }: Connection) {
        // It fails only for a child that has already ended.
        let _ = child.start_kill();
        self.0.push(child);
    }

    /// Reaps those that have died, and says whether another may be started.
    pub fn have_room(&mut self) -> bool {
        self.0
            .retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        self.0.len() < MAX_ABANDONED
    }
}
