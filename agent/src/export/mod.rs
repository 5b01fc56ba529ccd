//! Sends the ledger's results as OTLP. Nothing outside this module knows OpenTelemetry.
//!
//! Each destination, the endpoint or the file, has a bounded outbox and a thread, so that
//! neither can hold up the other or the main loop.

mod catalogue;
mod delivery;
mod events;
mod exemplars;
mod file;
mod metrics;
mod outbox;
mod push;
mod resource;
mod series;
mod settings;
mod signal;
mod spans;
mod tls;
mod usage;
mod words;

use std::{
    path::Path,
    sync::{Arc, mpsc},
    time::Duration,
};

use anyhow::{Context as _, Result};
use opentelemetry_sdk::{
    logs::SdkLogger,
    trace::{IdGenerator, RandomIdGenerator},
};
pub use settings::Settings;
use tracing::warn;

use self::{
    delivery::{Delivery, Mailbox},
    file::OutputFile,
    push::Push,
    resource::Resources,
    settings::MetricSettings,
    signal::{Signal, Sink},
    spans::Tracer,
};
use crate::{
    clock::WallClock,
    health::Health,
    ledger::{Records, Snapshot},
};

/// What stays the same for a whole run.
struct Context {
    resources: Resources,
    run_id: String,
    first_clock: WallClock,
    metrics: MetricSettings,
    record_maker: SdkLogger,
}

/// All that one export of metrics is made from.
struct Report {
    snapshot: Snapshot,
    health: Health,
    destinations: Vec<(&'static str, outbox::Stats)>,
    clock: WallClock,
}

struct Destination {
    name: &'static str,
    target: String,
    signals: Vec<Signal>,
    mailbox: Arc<Mailbox>,
}

pub struct Exporter {
    context: Arc<Context>,
    destinations: Vec<Destination>,
    tracer: Tracer,
    clock: WallClock,
    /// Each thread holds a sender, so the channel closes when the last has ended.
    running: (mpsc::SyncSender<()>, mpsc::Receiver<()>),
}

impl Exporter {
    pub fn start(settings: Settings, host_root: &Path) -> Result<Self> {
        let clock = WallClock::now();
        let context = Context {
            resources: Resources::new(host_root, settings.resource),
            run_id: RandomIdGenerator::default().new_trace_id().to_string(),
            first_clock: clock,
            metrics: settings.metrics,
            record_maker: usage::record_maker(),
        };
        let mut exporter = Self {
            context: Arc::new(context),
            destinations: Vec::new(),
            tracer: Tracer::new(settings.sampler),
            clock,
            running: mpsc::sync_channel(0),
        };
        let push = Push::new(settings.endpoints)?;
        exporter.add("otlp", push.signals(), push)?;
        if let Some(path) = settings.output {
            exporter.add("file", settings.signals, OutputFile::open(&path)?)?;
        }
        Ok(exporter)
    }

    fn add(
        &mut self,
        name: &'static str,
        signals: Vec<Signal>,
        sink: impl Sink + Send + 'static,
    ) -> Result<()> {
        let Some(&last) = signals.last() else {
            return Ok(());
        };
        let target = sink
            .target(last)
            .trim_end_matches(&format!("/v1/{}", last.name()))
            .to_owned();
        let mailbox = Arc::new(Mailbox::default());
        let delivery = Delivery::new(sink, self.context.clone(), mailbox.clone());
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(2)
            .build();
        let (runtime, running) = (
            runtime.context("cannot start the export's runtime")?,
            self.running.0.clone(),
        );
        let deliver = move || {
            runtime.block_on(delivery.run());
            drop(running);
        };
        std::thread::Builder::new()
            .name(format!("export-{name}"))
            .spawn(deliver)
            .context("cannot start a thread")?;
        self.destinations.push(Destination {
            name,
            target,
            signals,
            mailbox,
        });
        Ok(())
    }

    pub fn summary(&self) -> String {
        let targets: Vec<&str> = self
            .destinations
            .iter()
            .map(|destination| &*destination.target)
            .collect();
        if targets.is_empty() {
            "every signal is turned off".to_owned()
        } else {
            format!("exporting to {}", targets.join(" and "))
        }
    }

    pub fn send_records(&mut self, records: Records) {
        self.clock.follow_steps();
        let clock = self.clock;
        // First, since a segment that ends in these records may be the one that they belong to.
        let events: Vec<_> = records
            .events
            .into_iter()
            .map(|event| self.tracer.event(event, clock))
            .collect();
        if !events.is_empty() {
            self.post(Signal::Logs, |outbox| outbox.events.add(&events));
        }
        let spans: Vec<_> = records
            .spans
            .into_iter()
            .filter_map(|segment| self.tracer.trace(segment, clock))
            .map(Arc::new)
            .collect();
        let usage: Vec<_> = records
            .usage
            .into_iter()
            .map(|usage| Arc::new(usage::Record { usage, clock }))
            .collect();
        if !spans.is_empty() {
            self.post(Signal::Traces, |outbox| outbox.spans.add(&spans));
        }
        if !usage.is_empty() {
            self.post(Signal::Logs, |outbox| outbox.usage.add(&usage));
        }
    }

    pub fn send_snapshot(&self, snapshot: Snapshot, health: Health) {
        let stats =
            |destination: &Destination| (destination.name, destination.mailbox.lock().stats());
        let destinations = self.destinations.iter().map(stats).collect();
        let report = [Arc::new(Report {
            snapshot,
            health,
            destinations,
            clock: self.clock,
        })];
        self.post(Signal::Metrics, |outbox| outbox.reports.add(&report));
    }

    fn post(&self, signal: Signal, add: impl Fn(&mut outbox::Outbox)) {
        for destination in self
            .destinations
            .iter()
            .filter(|destination| destination.signals.contains(&signal))
        {
            destination.mailbox.change(&add);
        }
    }

    /// Gives what is left one last try, for at most `patience`.
    pub fn flush(self, patience: Duration) {
        for destination in &self.destinations {
            destination.mailbox.change(|outbox| outbox.is_closed = true);
        }
        let (own, ended) = self.running;
        drop(own);
        if ended.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout) {
            warn!(
                "the last export did not finish in {:.0} s, so some of it is lost. Check that the collector answers",
                patience.as_secs_f64()
            );
        }
    }
}
