//! Empties one destination's outbox into its sink, with retries, on a thread of its own.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::sync::Notify;
use tracing::{info, warn};

use super::{
    Context, Report, events,
    exemplars::Exemplars,
    metrics::Encoder,
    outbox::{Outbox, Queue, Size},
    signal::{Failure, Signal, Sink},
    spans, usage,
};
use crate::{backoff::Backoff, clock};

/// So many spans or records, each under a Resource of its own, are well within one request.
const BATCH: usize = 256;
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(16));
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);

/// What the main loop and a delivery share.
#[derive(Default)]
pub struct Mailbox {
    outbox: Mutex<Outbox>,
    changed: Notify,
}

impl Mailbox {
    /// Never held across I/O, so the main loop can't be kept waiting.
    pub fn lock(&self) -> MutexGuard<'_, Outbox> {
        self.outbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn change(&self, change: impl FnOnce(&mut Outbox)) {
        let mut outbox = self.lock();
        change(&mut outbox);
        outbox.trim();
        self.changed.notify_one();
    }
}

pub struct Delivery<S> {
    sink: S,
    context: Arc<Context>,
    mailbox: Arc<Mailbox>,
    /// By signal, since each may have an endpoint of its own.
    lanes: [Lane; 3],
    exemplars: Exemplars,
    delivered: Option<Arc<Report>>,
    /// A report that needs several requests, and how many of its parts have gone.
    unfinished: Option<(Arc<Report>, usize)>,
}

#[derive(Clone, Copy)]
struct Lane {
    backoff: Backoff,
    is_failing: bool,
    /// It failed once more after the outbox was closed.
    has_given_up: bool,
}

impl<S: Sink> Delivery<S> {
    pub fn new(sink: S, context: Arc<Context>, mailbox: Arc<Mailbox>) -> Self {
        let lanes = [Lane {
            backoff: BACKOFF,
            is_failing: false,
            has_given_up: false,
        }; 3];
        Self {
            sink,
            context,
            mailbox,
            lanes,
            exemplars: Exemplars::default(),
            delivered: None,
            unfinished: None,
        }
    }

    /// Returns once the outbox is closed, and all in it has been sent or has failed a last time.
    pub async fn run(mut self) {
        loop {
            let (waiting, is_closed) = {
                let outbox = self.mailbox.lock();
                let has_work = |signal| {
                    outbox.count(signal) > 0
                        || (signal == Signal::Metrics && self.unfinished.is_some())
                };
                (
                    Signal::ALL.map(|signal| has_work(signal).then_some(signal)),
                    outbox.is_closed,
                )
            };
            let now = clock::now();
            let lane = |signal: Signal| &self.lanes[signal as usize];
            let mut waiting = waiting
                .into_iter()
                .flatten()
                .filter(|&signal| !lane(signal).has_given_up);
            let retry_at = waiting
                .clone()
                .map(|signal| lane(signal).backoff.retry_at())
                .min();
            if let Some(signal) =
                waiting.find(|&signal| is_closed || lane(signal).backoff.is_due(now))
            {
                let result = self.send(signal).await;
                self.note(signal, result, is_closed);
            } else if is_closed {
                return;
            } else {
                let wait = retry_at.map_or(Duration::MAX, |at| at - now);
                let _ = tokio::time::timeout(wait, self.mailbox.changed.notified()).await;
            }
        }
    }

    async fn send(&mut self, signal: Signal) -> Result<(), Failure> {
        match signal {
            Signal::Logs => {
                let events = self.mailbox.lock().events.take(BATCH);
                if !events.is_empty() {
                    let result = self.sink.send(events::encode(&self.context, &events)).await;
                    self.mailbox
                        .change(|outbox| after(&result, &events, &mut outbox.events));
                    return result;
                }
                let records = self.mailbox.lock().usage.take(BATCH);
                let result = self.sink.send(usage::encode(&self.context, &records)).await;
                self.mailbox
                    .change(|outbox| after(&result, &records, &mut outbox.usage));
                result
            }
            Signal::Traces => {
                let spans = self.mailbox.lock().spans.take(BATCH);
                let result = self.sink.send(spans::encode(&self.context, &spans)).await;
                if result.is_ok() && self.context.metrics.exemplars {
                    spans.iter().for_each(|span| self.exemplars.sent(span));
                }
                self.mailbox
                    .change(|outbox| after(&result, &spans, &mut outbox.spans));
                result
            }
            Signal::Metrics => self.send_metrics().await,
        }
    }

    async fn send_metrics(&mut self) -> Result<(), Failure> {
        let next = || Some((self.mailbox.lock().reports.take(1).pop()?, 0));
        let Some((report, sent)) = self.unfinished.take().or_else(next) else {
            return Ok(());
        };
        let encoder = Encoder {
            context: &self.context,
            report: &report,
            previous: self.delivered.as_deref(),
            exemplars: &self.exemplars,
        };
        let mut unsent = sent..encoder.parts();
        let result = self
            .sink
            .send(unsent.by_ref().map(|index| encoder.part(index)))
            .await;
        match result {
            Err(Failure::Passing { .. }) if sent == 0 => self
                .mailbox
                .change(|outbox| outbox.reports.put_back(&[report])),
            Err(Failure::Passing { .. }) => self.unfinished = Some((report, sent)),
            _ if !unsent.is_empty() => self.unfinished = Some((report, unsent.start)),
            _ => {
                self.mailbox.lock().reports.dropped += u64::from(result.is_err());
                self.exemplars.keep_up_with(&report.snapshot);
                self.delivered = Some(report);
            }
        }
        result
    }

    /// Logs when the destination starts to fail and when it is whole again, not at each try.
    fn note(&mut self, signal: Signal, result: Result<(), Failure>, is_last_try: bool) {
        let is_failing = |lanes: &[Lane]| lanes.iter().any(|lane| lane.is_failing);
        let was_failing = is_failing(&self.lanes);
        let lane = &mut self.lanes[signal as usize];
        lane.is_failing = result.is_err();
        let (why, outcome) = match result {
            Ok(()) => {
                lane.backoff.succeeded();
                if was_failing && !is_failing(&self.lanes) {
                    info!("exporting to {} works again", self.sink.target(signal));
                }
                return;
            }
            Err(Failure::Passing { why, retry_after }) => {
                let now = clock::now();
                lane.backoff.failed(now);
                lane.backoff
                    .wait_until(now + retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER));
                lane.has_given_up = is_last_try;
                (
                    why,
                    if is_last_try {
                        "The agent is stopping, so the data is lost"
                    } else {
                        "The data is kept and tried again while the agent runs"
                    },
                )
            }
            Err(Failure::Refused { why }) => (why, "What is refused is dropped"),
        };
        self.mailbox.lock().failures += 1;
        if !was_failing {
            warn!(
                "cannot export to {}: {why}. {}. {outcome}",
                self.sink.target(signal),
                self.sink.fix(signal, &why)
            );
        }
    }
}

fn after<T: Size>(result: &Result<(), Failure>, items: &[Arc<T>], queue: &mut Queue<T>) {
    match result {
        Ok(()) => {}
        Err(Failure::Passing { .. }) => queue.put_back(items),
        Err(Failure::Refused { .. }) => queue.dropped += items.len() as u64,
    }
}
