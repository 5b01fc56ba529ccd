//! Turns one card's raw samples and rows into busy time and weights, each sample counted once.

use std::{collections::VecDeque, time::Duration};

use super::protocol::{RawReading, Sample, StampedRow};
use crate::observation::{Absence, Busy, InstanceReading, Known, Mode, Moment, Reading, Row};

/// All times here are Unix microseconds, as the driver stamps them.
type Micros = u64;

/// NVML documents sample periods of 1/6 s to 1 s.
const SHORTEST_PERIOD: Micros = 166_667;
const LONGEST_PERIOD: Micros = 1_250_000;
const PERIODS_KEPT: usize = 15;
/// The driver keeps samples for 10 s; what was not read by then is unknown.
const RING_LIFE: Micros = 10_000_000;
/// With no sample for this long, the card is idle or its samples don't work.
const SILENCE: Micros = 2_000_000;
/// Real drivers have stamped the rows of busy processes up to 12 s in the past.
const OLDEST_USABLE_ROW: Micros = 15_000_000;
/// The driver's clock may be a little ahead of ours.
const CLOCK_SLACK: Micros = 100_000;

#[derive(Default)]
pub struct Sampler {
    /// The newest sample that has been counted.
    cursor: Micros,
    /// No work before this is to be counted.
    counted_until: Micros,
    /// How busy the card was at that time.
    percent_then: u32,
    /// Where the last reading's window ended.
    window_end: Micros,
    polled: Option<(Micros, Moment)>,
    periods: VecDeque<Micros>,
    /// Samples and rows that cannot be true.
    pub rejected: u64,
}

impl Sampler {
    /// 0 until the first sample, for the whole ring, which shows the sample period.
    pub fn cursor(&self) -> Micros {
        self.cursor
    }

    /// `now` and `at` are the same time, by the driver's clock and by one that is never set.
    pub fn read(&mut self, raw: RawReading, now: Micros, at: Moment) -> Reading {
        let asked_from = self.cursor.max(now.saturating_sub(OLDEST_USABLE_ROW));
        // The first poll, and the first after the clock was set, only mark a beginning.
        let last_poll = self.polled.replace((now, at)).and_then(|(last, then)| {
            let passed = now.checked_sub(last)?;
            (passed.abs_diff((at - then).as_micros() as Micros) <= CLOCK_SLACK).then_some(last)
        });
        if last_poll.is_none() {
            (self.cursor, self.counted_until, self.window_end) = (0, now, now);
            self.percent_then = raw.percent_now.unwrap_or(0).min(100);
        }
        let last_poll = last_poll.unwrap_or(now);
        if now - last_poll > RING_LIFE {
            self.window_end = now - RING_LIFE;
        }
        if raw.rest.mode == Mode::Mig {
            let window = self.end_window(now);
            let busy = raw
                .has_gpm
                .and_then(|()| of_instances(&raw.rest.instances, window));
            let explain = |why| {
                if why == Absence::NotSupported {
                    Absence::MigWithoutGpm
                } else {
                    why
                }
            };
            return Reading {
                busy: busy.map_err(explain),
                ..raw.rest
            };
        }

        let percent_now = raw.percent_now.and_then(|percent| self.checked(percent));
        let samples = raw.samples.map(|samples| self.valid_samples(samples, now));
        let mut busy = match samples {
            Ok(samples) if !samples.is_empty() => Ok(self.sampled(&samples)),
            Ok(_) => self.without_new_samples(percent_now, now),
            Err(_) => percent_now.map(|percent| self.extrapolated(percent, last_poll, now)),
        };

        let rows = raw.rows.map(|rows| {
            let (rows, are_stale) = self.valid_rows(&rows, asked_from, now);
            if let Ok(busy) = &mut busy {
                busy.estimated |= are_stale;
            }
            rows
        });
        Reading {
            busy,
            rows,
            ..raw.rest
        }
    }

    fn checked(&mut self, percent: u32) -> Known<u32> {
        self.rejected += u64::from(percent > 100);
        (percent <= 100).then_some(percent).ok_or(Absence::Failed)
    }

    fn valid_samples(&mut self, mut samples: Vec<Sample>, now: Micros) -> Vec<Sample> {
        let given = samples.len();
        samples.retain(|sample| {
            sample.percent <= 100
                && (self.cursor + 1..=now + CLOCK_SLACK).contains(&sample.unix_micros)
        });
        samples.sort_by_key(|sample| sample.unix_micros);
        samples.dedup_by_key(|sample| sample.unix_micros);
        self.rejected += (given - samples.len()) as u64;
        samples
    }

    /// A sample speaks for the time since the one before, or for one period after a gap.
    fn sampled(&mut self, samples: &[Sample]) -> Busy {
        let gaps = samples.iter().scan(self.cursor, |before, sample| {
            Some(sample.unix_micros - std::mem::replace(before, sample.unix_micros))
        });
        let gaps: Vec<Micros> = gaps.collect();
        // A cursor that no sample set gives no period.
        let partial = usize::from(self.cursor == self.counted_until);
        self.periods.extend(
            gaps.iter()
                .skip(partial)
                .filter(|&&gap| gap <= LONGEST_PERIOD),
        );
        self.periods
            .drain(..self.periods.len().saturating_sub(PERIODS_KEPT));
        let period = self.period();

        let mut busy_nanos = 0;
        for (sample, gap) in samples.iter().zip(gaps) {
            let covers = if gap < period * 3 / 2 { gap } else { period };
            // Of a sample that began too early, the early part went at the pace of that time.
            let counts = covers.min(sample.unix_micros.saturating_sub(self.counted_until));
            let early = (covers - counts) * u64::from(self.percent_then);
            busy_nanos += (covers * u64::from(sample.percent))
                .saturating_sub(early)
                .min(counts * 100)
                * 10;
            self.cursor = sample.unix_micros;
        }
        Busy {
            time: Duration::from_nanos(busy_nanos),
            window: self.end_window(self.cursor),
            estimated: false,
        }
    }

    fn period(&self) -> Micros {
        let mut periods = Vec::from(self.periods.clone());
        periods.sort_unstable();
        periods
            .get(periods.len().saturating_sub(1) / 2)
            .copied()
            .unwrap_or(SHORTEST_PERIOD)
    }

    fn without_new_samples(&mut self, percent_now: Known<u32>, now: Micros) -> Known<Busy> {
        let has_had_samples = !self.periods.is_empty();
        let percent = percent_now.or_else(|why| if has_had_samples { Ok(0) } else { Err(why) })?;
        Ok(if percent == 0 {
            // An idle card may give none. The cursor stays: the next reaches back before now.
            Busy {
                window: self.end_window(now),
                ..Busy::default()
            }
        } else if now.saturating_sub(self.window_end) < SILENCE {
            // The next is not due yet.
            Busy::default()
        } else {
            self.extrapolated(percent, self.window_end, now)
        })
    }

    /// Without samples, the last period's figure has to stand for all the time since `from`.
    fn extrapolated(&mut self, percent: u32, from: Micros, now: Micros) -> Busy {
        self.window_end = self.window_end.max(from).max(self.cursor);
        let window = self.end_window(now);
        (self.cursor, self.counted_until, self.percent_then) = (self.cursor.max(now), now, percent);
        Busy {
            time: window * percent / 100,
            window,
            estimated: percent > 0,
        }
    }

    fn end_window(&mut self, end: Micros) -> Duration {
        let length = end.saturating_sub(self.window_end);
        self.window_end += length;
        Duration::from_micros(length)
    }

    /// Also says whether they come from rows stamped before the cursor, for want of newer ones.
    fn valid_rows(&mut self, rows: &[StampedRow], cursor: Micros, now: Micros) -> (Vec<Row>, bool) {
        let stamped_after = |oldest: Micros| -> Vec<Row> {
            let valid = rows.iter().filter(|StampedRow { unix_micros, row }| {
                row.pid != 0
                    && row
                        .general
                        .max(row.memory)
                        .max(row.encoder)
                        .max(row.decoder)
                        <= 100
                    && (oldest + 1..=now + CLOCK_SLACK).contains(unix_micros)
            });
            valid.map(|stamped| stamped.row).collect()
        };
        let fresh = stamped_after(cursor);
        let stale = if fresh.is_empty() {
            stamped_after(now.saturating_sub(OLDEST_USABLE_ROW))
        } else {
            Vec::new()
        };
        let are_stale = !stale.is_empty();
        let valid = if are_stale { stale } else { fresh };
        self.rejected += (rows.len() - valid.len()) as u64;
        (valid, are_stale)
    }
}

/// A MIG card's busy time is that of its instances. One that has none does nothing in `window`.
fn of_instances(instances: &[InstanceReading], window: Duration) -> Known<Busy> {
    if instances.is_empty() {
        return Ok(Busy {
            window,
            ..Busy::default()
        });
    }
    let sum = |a: Known<Busy>, b: Known<Busy>| match (a, b) {
        (Ok(a), Ok(b)) => Ok(Busy {
            time: a.time + b.time,
            window: a.window.max(b.window),
            estimated: false,
        }),
        _ => a.or(b),
    };
    let measured = instances
        .iter()
        .filter(|read| read.is_due())
        .map(InstanceReading::busy);
    measured.reduce(sum).unwrap_or(Ok(Busy::default()))
}

#[cfg(test)]
mod tests;
