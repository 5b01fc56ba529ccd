//! Single exports of a running agent. Parsing all of them again and again would starve a guest.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    thread::sleep,
    time::Duration,
};

use gpuledger_tests::{
    Agent, Telemetry,
    agent::wait_for,
    checks::{BUSY, assert_near},
    watch::Wanted,
};

/// Room for a few exports.
const TAIL: u64 = 1 << 20;

/// The latest export, once `is_so`.
pub fn until(agent: &Agent, what: &str, is_so: impl Fn(&Telemetry) -> bool) -> Telemetry {
    let mut file = File::open(agent.output_path()).unwrap();
    let size = file.metadata().unwrap().len();
    file.seek(SeekFrom::Start(size.saturating_sub(TAIL)))
        .unwrap();
    let mut unread = Vec::new();
    wait_for(what, || {
        sleep(Duration::from_millis(200));
        file.read_to_end(&mut unread).unwrap();
        let end = unread.iter().rposition(|&byte| byte == b'\n')?;
        let rest = unread.split_off(end + 1);
        let whole = std::mem::replace(&mut unread, rest);
        let lines = String::from_utf8_lossy(&whole);
        let newest = lines
            .lines()
            .rfind(|line| line.starts_with(r#"{"resourceMetrics""#))?;
        Some(Telemetry::parse(newest)).filter(&is_so)
    })
}

pub fn latest(agent: &Agent) -> Telemetry {
    until(agent, "an export", |_| true)
}

/// Two exports, between which nothing changed.
pub struct Window {
    before: Telemetry,
    pub after: Telemetry,
}

impl Window {
    /// At least that long, from the export after the latest.
    pub fn of(agent: &Agent, seconds: f64) -> Self {
        let later = |than: &Telemetry, seconds: f64| {
            let end = than.seconds() + seconds;
            until(agent, "time to pass", |export| export.seconds() >= end)
        };
        let before = later(&latest(agent), 1.0);
        Self {
            after: later(&before, seconds),
            before,
        }
    }

    /// Checks what a counter gained each second.
    #[track_caller]
    pub fn assert_rate(&self, who: Wanted, name: &str, series: Wanted, expected: f64) {
        let seconds = self.after.seconds() - self.before.seconds();
        let [from, to] = [&self.before, &self.after].map(|export| export.total(who, name, series));
        // Busy time comes in samples, which straddle the window's ends.
        let tolerance = if name == BUSY { 0.1 } else { 0.01 };
        assert_near(
            &format!("{name} of {who:?} on {series:?}, each second"),
            to.zip(from).map(|(to, from)| (to - from) / seconds),
            expected,
            tolerance,
        );
    }
}
