//! The process that loads NVIDIA's library. It answers requests until its input ends.

use std::{
    fs::File,
    io::{self, BufRead, Write},
    mem::ManuallyDrop,
};

use anyhow::Result;
use nix::{
    sys::{
        prctl,
        signal::{SigSet, Signal},
    },
    unistd,
};
use serde::Serialize;

use super::{
    driver::Library,
    protocol::{Described, Request, Started},
};
use crate::driver::DriverRoot;

pub fn serve(root: &DriverRoot) -> Result<()> {
    prctl::set_name(c"gpuledger-nvml")?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // A terminal or systemd signals the whole group, but the agent still needs a last reading.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]).thread_block()?;
    // Whatever the library prints must not mix with the replies.
    let mut replies = File::from(unistd::dup(io::stdout())?);
    unistd::dup2_stdout(io::stderr())?;

    let mut requests = io::stdin()
        .lock()
        .lines()
        .map(|line| anyhow::Ok(serde_json::from_str(&line?)?));
    let Some(Ok(Request::Start { use_gpm })) = requests.next() else {
        anyhow::bail!(
            "this command is for the agent's own use; start the agent with `gpuledger run`"
        );
    };
    // Exiting closes the driver's files, without one more call that could hang or be missing.
    let library = match Library::load(root) {
        Ok(library) => ManuallyDrop::new(library),
        Err(problem) => {
            return reply(
                &mut replies,
                &Started::Failed {
                    problem,
                    gpus: root.gpus(),
                },
            );
        }
    };
    reply(
        &mut replies,
        &Started::Ready {
            cards: library.cards,
        },
    )?;
    let mut devices = library.devices(use_gpm);
    for request in requests {
        match request? {
            Request::Start { .. } => anyhow::bail!("NVML has been started already"),
            Request::Describe { index } => {
                let failed = |why| Described::Failed {
                    why,
                    gpus: root.gpus(),
                };
                reply(
                    &mut replies,
                    &devices
                        .describe(index)
                        .map_or_else(failed, Described::Found),
                )?;
            }
            Request::Read(read) => reply(&mut replies, &devices.read(&read))?,
        }
    }
    Ok(())
}

fn reply(replies: &mut File, value: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(replies.write_all(&line)?)
}
