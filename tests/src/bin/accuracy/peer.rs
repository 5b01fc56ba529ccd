//! Runs nvitop-exporter on the simulated driver, and turns its gauges into busy seconds.

use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use gpuledger_tests::agent::wait_for;
use nix::sched::{CloneFlags, unshare};
use tempfile::NamedTempFile;

const GAUGE: &str = "process_gpu_sm_utilization_Percentage";
/// Nothing else is in its network namespace, so the port is free.
const PORT: &str = "8000";
/// Several times in each of its intervals, so that no value is missed or counted twice.
const SCRAPE_PERIOD: Duration = Duration::from_millis(200);

/// By the UUID of a card or MIG device, and pid.
pub type ByProcess = BTreeMap<(String, u32), f64>;

/// Starts the peer, and gives the busy seconds that it shows while `body` runs.
pub fn during<T>(driver_root: &Path, body: impl FnOnce() -> T) -> (T, ByProcess) {
    let (tell_ready, ready) = mpsc::channel();
    let (running, stopped) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let scraper = scope.spawn(move || {
            isolate_this_thread();
            let mut peer = Peer::start(driver_root);
            wait_for("nvitop-exporter to listen", || peer.scrape().ok());
            tell_ready.send(()).expect("the caller waits");
            let (mut seconds, mut before) = (ByProcess::new(), Instant::now());
            while stopped.recv_timeout(SCRAPE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                let percents = peer.scrape().expect("nvitop-exporter answers");
                let now = Instant::now();
                for (process, percent) in percents {
                    *seconds.entry(process).or_default() +=
                        percent / 100.0 * (now - before).as_secs_f64();
                }
                before = now;
            }
            seconds
        });
        ready.recv().expect("nvitop-exporter starts");
        let outcome = body();
        drop(running);
        (
            outcome,
            scraper.join().expect("nvitop-exporter runs to the end"),
        )
    })
}

/// Leaves this thread and its children only a loopback. Whatever its options say, the peer looks
/// for a route to another host.
fn isolate_this_thread() {
    unshare(CloneFlags::CLONE_NEWNET).expect("a network namespace; it needs root");
    let socket = UdpSocket::bind("0.0.0.0:0").expect("a socket");
    // SAFETY: zeros are a valid `ifreq`, which is what this request reads; it outlives the call.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request)
    };
    assert_eq!(
        result,
        0,
        "bringing up loopback: {}",
        io::Error::last_os_error()
    );
}

struct Peer {
    child: Child,
    log: NamedTempFile,
}

impl Peer {
    fn start(driver_root: &Path) -> Self {
        let log = NamedTempFile::new().expect("a temporary file");
        let child = Command::new(gpuledger_rig::peer::python().expect("nvitop-exporter installs"))
            .args([
                "-B",
                "-m",
                "nvitop_exporter",
                "--interval",
                "1",
                "--hostname",
                "simulated",
            ])
            .args(["--bind-address", "127.0.0.1", "--port", PORT])
            .env_clear()
            .env(
                "LD_LIBRARY_PATH",
                driver_root.join("usr/lib/x86_64-linux-gnu"),
            )
            .stdin(Stdio::null())
            .stderr(log.reopen().expect("the file is there"))
            .spawn();
        Self {
            child: child.expect("Python starts"),
            log,
        }
    }

    fn scrape(&mut self) -> Result<ByProcess, minreq::Error> {
        assert_eq!(
            self.child.try_wait().expect("it is our child"),
            None,
            "nvitop-exporter has ended"
        );
        let url = format!("http://127.0.0.1:{PORT}/metrics?name%5B%5D={GAUGE}");
        Ok(parse(minreq::get(url).with_timeout(10).send()?.as_str()?))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!(
                "nvitop-exporter's log:\n{}",
                fs::read_to_string(&self.log).unwrap_or_default()
            );
        }
        // Both fail only if it has been reaped already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Leaves out NaN, by which the peer says that it doesn't know.
fn parse(text: &str) -> ByProcess {
    let parse_line = |line: &str| {
        let label = |name| line.split_once(&format!(",{name}=\""))?.1.split('"').next();
        let percent: f64 = line.rsplit(' ').next()?.parse().ok()?;
        Some((
            (label("uuid")?.to_owned(), label("pid")?.parse().ok()?),
            percent,
        ))
    };
    let lines = text.lines().filter(|line| line.starts_with(GAUGE));
    lines
        .map(|line| parse_line(line).unwrap_or_else(|| panic!("cannot read {line:?}")))
        .filter(|(_, percent)| !percent.is_nan())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gauge_is_read_by_card_and_pid_and_nan_is_not_zero() {
        let line = |pid, value| {
            let labels = format!(r#"devicename="NVIDIA H100",pid="{pid}",uuid="GPU-1""#);
            format!("{GAUGE}{{{labels}}} {value}\n")
        };
        let text = format!(
            "# TYPE {GAUGE} gauge\n{}{}",
            line(7, "63.0"),
            line(8, "NaN")
        );
        assert_eq!(parse(&text), [(("GPU-1".to_owned(), 7), 63.0)].into());
    }
}
