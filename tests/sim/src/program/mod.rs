//! What a workload's process does.

mod bystander;
mod client;
mod hold;
mod session;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::sys::resource::{Resource, setrlimit};
use serde::{Deserialize, Serialize};

pub use self::hold::Hold;
use self::session::Session;
use crate::scenario::{Ending, Style, Workload};

#[derive(Deserialize, Serialize)]
pub(crate) struct Plan {
    pub dev: PathBuf,
    pub driver: String,
    /// The id and UUID of each GPU that the driver has. The rest it asks the driver.
    pub gpus: Vec<(u32, [u8; 16])>,
    /// The files that a virtual machine holds open.
    pub vfio: Vec<PathBuf>,
    /// Its `gpus` are positions in the list above.
    pub workload: Workload,
}

/// Reads a plan from standard input, and carries it out to the end of the process.
pub fn run() -> Result<()> {
    let plan: Plan = serde_json::from_str(&read_line()?)?;
    let workload = &plan.workload;
    let open = |path| File::options().read(true).write(true).open(path);
    let _groups = plan.vfio.iter().map(open).collect::<io::Result<Vec<_>>>()?;
    let session = workload.style.calls_driver().then(|| Session::open(&plan));
    let mut session = session.transpose()?;
    if workload.already_running {
        signal_parent()?;
        read_line()?;
    }
    let zero = Instant::now();
    if workload.style != Style::Vm {
        work(workload, session.as_mut(), zero)?;
    }
    if let Some(session) = &mut session
        && (workload.release_after.is_some() || workload.teardown && workload.signal.is_none())
    {
        session.release()?;
    }
    sleep_until(zero + workload.duration);
    signal_parent()?;
    if let Some(signal) = workload.signal {
        setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
        // SAFETY: restoring a default action and raising a signal touch no memory.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        bail!("signal {signal} did not end the process");
    }
    end(workload.ending, workload.exit_code)
}

fn end(ending: Ending, code: u8) -> Result<()> {
    match ending {
        Ending::Exit => std::process::exit(code.into()),
        Ending::Exec => {
            let script = format!("sleep 1; exit {code}");
            Err(Command::new("/bin/sh").args(["-c", &script]).exec().into())
        }
        Ending::LastThread => {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_secs(1));
                std::process::exit(code.into())
            });
            // SAFETY: it ends this thread alone, which holds no lock and has lent out nothing.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
            bail!("the first thread did not end")
        }
    }
}

/// Makes the steady and the scripted calls, each at its time, until it is time to let go.
fn work(workload: &Workload, mut session: Option<&mut Session>, zero: Instant) -> Result<()> {
    let end = workload.release_after.unwrap_or(workload.duration);
    let rate = workload.calls_per_second;
    let steady = (0..).map_while(|n| Duration::from_secs(n).checked_div(rate));
    let mut steady = steady.take_while(|at| *at < end).peekable();
    let mut scripted: Vec<_> = workload.calls.iter().collect();
    scripted.sort_by_key(|call| call.at);
    if session.is_none() {
        bystander::call()?;
    }
    for call in scripted.into_iter().map(Some).chain([None]) {
        let until = call.map_or(end, |call| call.at);
        while let Some(at) = steady.next_if(|at| *at < until) {
            sleep_until(zero + at);
            session
                .as_mut()
                .map_or_else(bystander::call, |session| session.poll())?;
        }
        sleep_until(zero + until);
        if let (Some(call), Some(session)) = (call, &mut session) {
            (0..call.count).try_for_each(|_| session.scripted(call))?;
        }
    }
    Ok(())
}

pub(crate) fn sleep_until(time: Instant) {
    std::thread::sleep(time.saturating_duration_since(Instant::now()));
}

fn read_line() -> Result<String> {
    let mut line = String::new();
    ensure!(
        io::stdin().read_line(&mut line)? > 0,
        "the simulation has gone"
    );
    Ok(line)
}

fn signal_parent() -> io::Result<()> {
    io::stdout().write_all(b"\n")
}
