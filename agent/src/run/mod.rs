//! `gpuledger run`: the one loop that drives the sources, the ledger and the export.

mod books;
mod notices;
mod rounds;
mod sources;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, Interval, MissedTickBehavior, interval_at, sleep, sleep_until, timeout},
};
use tracing::info;

use self::{books::Books, sources::Sources};
use crate::{
    cli, clock,
    config::Config,
    export::{Exporter, Settings},
    logging,
    observation::Moment,
};

/// The same for every interval, so that the figures do not depend on how often they are exported.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// How far the books stay behind the clock, so that the sources' facts can be put in order.
const SETTLE_DELAY: Duration = Duration::from_millis(100);
/// Leaves time for a poll to finish and be settled before the export that follows it.
const SETTLE_AFTER_POLL: Duration = Duration::from_millis(300);
/// After a record from the probes, more are let gather before they are read.
const GATHER: Duration = Duration::from_millis(50);
/// The longest that `ready` and the first settling wait for NVML to name the GPUs.
const FIRST_POLL_WAIT: Duration = Duration::from_secs(5);
const TRIM_PERIOD: Duration = Duration::from_secs(5);
/// The longest that a settling waits for the names of the workloads that are new in it.
const NAME_WAIT: Duration = Duration::from_millis(700);
/// With the next and the last, this keeps a stop within 5 s.
const LAST_POLL_WAIT: Duration = Duration::from_secs(1);
const FLUSH_WAIT: Duration = Duration::from_millis(2800);

pub fn run(options: &cli::Run) -> Result<()> {
    logging::start();
    keep_large_buffers_out_of_the_heap();
    let config = Arc::new(Config::load(options)?);
    let settings = Settings::from_environment(config.output.clone())?;
    let interval = config.interval(settings.interval);
    let mut exporter = Exporter::start(settings, &config.host_root)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    // Ending the runtime kills the NVML child, so the driver is let go before the flush.
    runtime
        .context("cannot start the runtime")?
        .block_on(watch(options, &config, interval, &mut exporter))?;
    exporter.flush(FLUSH_WAIT);
    Ok(())
}

async fn watch(
    options: &cli::Run,
    config: &Arc<Config>,
    interval: Duration,
    exporter: &mut Exporter,
) -> Result<()> {
    let stop = stop_request(options.duration)?;
    tokio::pin!(stop);
    let mut books = Books::open(clock::now(), config.idle_after, options.record.as_deref())?;
    let mut sources = Sources::start(config, &mut books)?;

    let mut stopping = tokio::select! {
        _ = timeout(FIRST_POLL_WAIT, sources.poll_and_wait(&mut books)) => false,
        () = &mut stop => true,
    };
    release_free_memory();
    info!("ready: {}; {}", sources.summary(), exporter.summary());

    // A whole number of settlings fits in the interval, and they come at least as often as polls.
    let settlings_per_export = interval.div_duration_f64(POLL_PERIOD).ceil() as u32;
    let period = interval / settlings_per_export;
    let mut polls = every(POLL_PERIOD, POLL_PERIOD);
    let mut settlings = every(period, period + SETTLE_AFTER_POLL);
    let mut until_export = settlings_per_export;
    let mut trims = every(TRIM_PERIOD, TRIM_PERIOD);
    let mut read_probes_at = None;
    // The time that is due to be settled, and until when that waits for names.
    let mut due: Option<(Moment, Instant)> = None;
    while !stopping {
        let due_for_mig = sources.rounds.due_for_mig();
        tokio::select! {
            () = &mut stop => stopping = true,
            _ = polls.tick() => sources.poll(&mut books),
            _ = trims.tick() => release_free_memory(),
            () = until(due_for_mig) => sources.rounds.begin_for_mig(),
            news = sources.next(&mut books, read_probes_at.is_none()) => {
                if news == sources::News::Probes {
                    read_probes_at = Some(Instant::now() + GATHER);
                }
            }
            () = until(read_probes_at) => {
                read_probes_at = None;
                let until = due.map_or(clock::now() - SETTLE_DELAY, |(until, _)| until);
                sources.catch_up(&mut books);
                books.book(until);
            }
            _ = settlings.tick(), if due.is_none() => {
                due = Some((clock::now() - SETTLE_DELAY, Instant::now() + NAME_WAIT));
                sources.catch_up(&mut books);
            }
            () = until(due.map(|(_, deadline)| deadline)) => {}
        }

        let is_ready = |&mut (until, deadline): &mut _| {
            !sources.awaits_names(until) || Instant::now() >= deadline
        };
        if let Some((until, _)) = due.take_if(is_ready) {
            exporter.send_records(books.settle(until));
            until_export -= 1;
            if until_export == 0 || books.is_crowded() {
                until_export = settlings_per_export;
                exporter.send_snapshot(books.snapshot(), sources.health());
            }
        }
    }

    sources.rounds.is_stopping = true;
    let _ = timeout(LAST_POLL_WAIT, sources.poll_and_wait(&mut books)).await;
    sources.finish(&mut books);
    let _ = timeout(NAME_WAIT, sources.wait_for_names(&mut books)).await;
    exporter.send_records(books.close(clock::now()));
    exporter.send_snapshot(books.snapshot(), sources.health());
    Ok(())
}

fn stop_request(duration: Option<Duration>) -> Result<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let (mut terminate, mut interrupt) = (
        listen(SignalKind::terminate())?,
        listen(SignalKind::interrupt())?,
    );
    let time_up = sleep(duration.unwrap_or(Duration::MAX));
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            () = time_up, if duration.is_some() => {}
        }
    })
}

fn every(period: Duration, first_after: Duration) -> Interval {
    let mut ticks = interval_at(Instant::now() + first_after, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    ticks
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

/// glibc would keep the megabytes of the kernel's BTF, and of each burst of workloads.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// glibc raises this threshold to the largest block freed, and then keeps each export's megabytes.
fn keep_large_buffers_out_of_the_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and no other thread is running yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}
