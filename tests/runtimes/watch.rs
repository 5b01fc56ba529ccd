//! The agent on a guest's own root, with its exports read as they come.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
    thread::sleep,
    time::Duration,
};

use gpuledger_sim::Simulation;
use gpuledger_tests::{
    Agent, Launch, Telemetry,
    agent::wait_for,
    telemetry::{Attributes, Latest},
};

pub struct Watch {
    agent: Agent,
    output: BufReader<File>,
    /// The line being written.
    line: String,
    /// The last export of metrics that was read.
    export: Telemetry,
}

impl Watch {
    pub fn start(simulation: &Simulation, flags: &[&str]) -> Self {
        let launch = Launch::through(&[], simulation.driver_root(), Path::new("/"));
        let agent = launch.interval("2s").args(flags).to_file().start();
        Self {
            output: BufReader::new(File::open(agent.output_path()).unwrap()),
            agent,
            line: String::new(),
            export: Telemetry::default(),
        }
    }

    /// Waits for an export in which a workload has these attributes, and these metrics above zero.
    pub fn until(&mut self, names: &[(&str, &str)], metrics: &[&str]) {
        wait_for(&format!("{metrics:?} of {names:?}"), || {
            self.next_export();
            let is_wanted = |(resource, latest): (&Attributes, Latest)| {
                let is_counted = |name: &&str| latest.sum(name, &[]) > Some(0.0);
                resource.has(names) && metrics.iter().all(is_counted)
            };
            let mut workloads = self.export.latest().into_iter();
            workloads.any(is_wanted).then_some(())
        });
    }

    /// Waits for `count` exports from now.
    pub fn exports(&mut self, count: usize) {
        self.read_on();
        (0..count).for_each(|_| self.next_export());
    }

    /// Stops the agent, and checks what must always hold, such as that no secret shows.
    pub fn finish(mut self) -> Telemetry {
        let telemetry = self.agent.finish();
        assert_eq!(self.agent.complaints(), [""; 0]);
        telemetry
    }

    fn next_export(&mut self) {
        let line = wait_for("an export", || {
            sleep(Duration::from_millis(200));
            self.read_on()
        });
        self.export = Telemetry::parse(&line);
    }

    /// The newest unread line of metrics. Parsing all again would starve an emulated machine.
    fn read_on(&mut self) -> Option<String> {
        let mut newest = None;
        while self.output.read_line(&mut self.line).unwrap() > 0 && self.line.ends_with('\n') {
            let line = std::mem::take(&mut self.line);
            if line.starts_with(r#"{"resourceMetrics""#) {
                newest = Some(line);
            }
        }
        newest
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let latest = self.export.latest();
            eprintln!("the last export had {:#?}", latest.keys());
        }
    }
}

/// The one workload whose `key` is `value`.
#[track_caller]
pub fn workload<'a>(
    telemetry: &'a Telemetry,
    key: &str,
    value: &str,
) -> (&'a Attributes, Latest<'a>) {
    let mut found: Vec<_> = telemetry.latest().into_iter().collect();
    found.retain(|(resource, _)| resource.get(key) == Some(value));
    assert_eq!(found.len(), 1, "workloads whose {key} is {value}");
    found.remove(0)
}

#[track_caller]
pub fn assert_has(attributes: &Attributes, wanted: &[(&str, &str)]) {
    assert!(
        attributes.has(wanted),
        "wanted {wanted:?} in {attributes:#?}"
    );
}
