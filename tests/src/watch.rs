//! Follows a running agent's export, and picks workloads out of it by their attributes.

use std::{
    collections::BTreeSet,
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{
    Agent, Telemetry, checks,
    standins::SECRET,
    telemetry::{Attributes, Event, Point},
};

/// Attributes that a Resource or a point must have.
pub type Wanted<'a> = &'a [(&'a str, &'a str)];

pub const HOST: Wanted = &[("service.name", "gpuledger")];
pub const ASSIGNMENT: &str = "gpuledger.workload.assignment";
pub const OBSERVED: &str = "gpuledger.device.observed.time";

/// Over twice the longest that a failed socket is left alone.
const PATIENCE: Duration = Duration::from_secs(45);

impl Telemetry {
    pub fn resources(&self, who: Wanted) -> BTreeSet<&Attributes> {
        let runs = self.points.chunk_by(|a, b| a.resource == b.resource);
        let all = runs.map(|run| &*run[0].resource);
        all.filter(|resource| resource.has(who)).collect()
    }

    pub fn knows(&self, who: Wanted) -> bool {
        !self.resources(who).is_empty()
    }

    #[track_caller]
    pub fn resource(&self, who: Wanted) -> &Attributes {
        let found = self.resources(who);
        assert!(found.len() == 1, "{who:?} is {found:#?}");
        found.first().expect("there is one")
    }

    /// Requires one Resource, with those attributes. An empty value means that it has no such key.
    #[track_caller]
    pub fn assert_named(&self, who: Wanted, expected: Wanted) {
        let resource = self.resource(who);
        for &(key, value) in expected {
            let value = Some(value).filter(|value| !value.is_empty());
            assert_eq!(resource.get(key), value, "{key} in {resource:#?}");
        }
    }

    /// The sum of the latest values, over all Resources and series that match.
    pub fn total(&self, who: Wanted, name: &str, series: Wanted) -> Option<f64> {
        let latest = self.latest();
        let matching = latest.iter().filter(|(resource, _)| resource.has(who));
        let sums = matching.filter_map(|(_, metrics)| metrics.sum(name, series));
        sums.reduce(|a, b| a + b)
    }

    /// The points of the latest export, so without the series that have ended.
    pub fn current(&self, who: Wanted, name: &str, series: Wanted) -> Vec<&Point> {
        let line = self.points.last().map(|point| point.line);
        let points = self.points.iter().rev();
        points
            .take_while(|point| Some(point.line) == line)
            .filter(|point| point.name == name && point.attributes.has(series))
            .filter(|point| point.resource.has(who))
            .collect()
    }

    /// Whether the latest export has that `gpuledger.assignment`.
    pub fn judges(&self, who: Wanted, verdict: &str) -> bool {
        let points = self.current(who, ASSIGNMENT, &[("gpuledger.assignment", verdict)]);
        points.iter().any(|point| point.value == 1.0)
    }

    /// Every `gpuledger.assignment` so far.
    pub fn verdicts(&self, who: Wanted) -> BTreeSet<&str> {
        let points = self.points.iter();
        points
            .filter(|point| point.name == ASSIGNMENT && point.resource.has(who))
            .filter_map(|point| point.attributes.get("gpuledger.assignment"))
            .collect()
    }

    pub fn accusations(&self) -> Vec<&Event> {
        let is_one = |event: &&Event| event.name == "gpuledger.unassigned_use";
        self.events.iter().filter(is_one).collect()
    }

    #[track_caller]
    pub fn assert_nobody_is_accused(&self) {
        let events = self.accusations();
        assert!(events.is_empty(), "{events:#?}");
        let accused = [("gpuledger.assignment", "unassigned")];
        let mut points = self.points.iter();
        let point = points.find(|point| point.attributes.has(&accused));
        assert!(point.is_none(), "{point:#?}");
    }

    /// For how long the ledger has run.
    pub fn seconds(&self) -> f64 {
        let points = self.current(HOST, OBSERVED, &[]);
        points.iter().map(|point| point.value).fold(0.0, f64::max)
    }
}

/// Two exports, between which nothing changed.
pub struct Window {
    before: Telemetry,
    pub after: Telemetry,
}

impl Window {
    /// What a counter gained each second; `None` if there is no such series.
    pub fn rate(&self, who: Wanted, name: &str, series: Wanted) -> Option<f64> {
        let before = self.before.total(who, name, series).unwrap_or(0.0);
        let gain = self.after.total(who, name, series)? - before;
        Some(gain / (self.after.seconds() - self.before.seconds()))
    }

    #[track_caller]
    pub fn assert_rate(&self, who: Wanted, name: &str, series: Wanted, expected: f64) {
        // Busy time comes in samples, which straddle the window's ends.
        let tolerance = if name == checks::BUSY { 0.06 } else { 0.01 };
        checks::assert_near(
            &format!("{name} of {who:?} on {series:?}, each second"),
            self.rate(who, name, series),
            expected,
            tolerance,
        );
    }
}

impl Agent {
    /// Returns the export as it is once `is_so`.
    #[track_caller]
    pub fn until(&self, what: &str, mut is_so: impl FnMut(&Telemetry) -> bool) -> Telemetry {
        let (start, mut read) = (Instant::now(), 0);
        loop {
            let size = fs::metadata(self.output_path()).map_or(0, |file| file.len());
            if size > read {
                read = size;
                let telemetry = self.telemetry();
                if is_so(&telemetry) {
                    return telemetry;
                }
            }
            if start.elapsed() > PATIENCE {
                panic!("gave up waiting for {what}:\n{}", sketch(&self.telemetry()));
            }
            sleep(Duration::from_millis(50));
        }
    }

    /// Returns once the ledger has gone on for that long.
    #[track_caller]
    pub fn after(&self, seconds: f64) -> Telemetry {
        let end = self.telemetry().seconds() + seconds;
        self.until("time to pass", |telemetry| telemetry.seconds() >= end)
    }

    /// About that many seconds, from the export after the latest.
    #[track_caller]
    pub fn window(&self, seconds: f64) -> Window {
        Window {
            before: self.after(0.5),
            after: self.after(seconds - 0.5),
        }
    }

    /// Stops it, and checks what must always hold.
    #[track_caller]
    pub fn finish(&mut self) -> Telemetry {
        self.stop();
        let output = fs::read(self.output_path()).expect("the agent writes to a file");
        assert_has_no_secret("the output", &output);
        assert_has_no_secret("the log", self.log().as_bytes());
        let telemetry = self.telemetry();
        checks::assert_promises(&telemetry);
        telemetry
    }
}

/// Also finds the start of one that was cut, and one that was printed as a list of bytes.
#[track_caller]
pub fn assert_has_no_secret(what: &str, content: &[u8]) {
    let (text, start) = (String::from_utf8_lossy(content), &SECRET[..7]);
    let listed = format!("{:?}", start.as_bytes()).replace(['[', ']'], "");
    for form in [start, &listed, &listed.replace(' ', "")] {
        if let Some(at) = text.find(form) {
            let before = &text[text.floor_char_boundary(at.saturating_sub(300))..at];
            panic!("{what} has a secret after: {before}");
        }
    }
}

/// The workloads, their assignments and the sources' states.
fn sketch(telemetry: &Telemetry) -> String {
    let workloads = telemetry.resources(&[]).into_iter();
    let workloads = workloads.map(|resource| format!("{:?}\n", resource.0));
    let names = [ASSIGNMENT, checks::ASSIGNED, "gpuledger.agent.source.up"];
    let points = names.map(|name| telemetry.current(&[], name, &[]));
    let points = points.iter().flatten().map(|point| {
        let who = point.resource.get("service.name").unwrap_or_default();
        let (name, series) = (&point.name, &point.attributes.0);
        format!("{who} {name} {series:?} {}\n", point.value)
    });
    workloads.chain(points).collect()
}
