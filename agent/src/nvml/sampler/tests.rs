use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const T0: Micros = 1_800_000_000_000_000;
const MS: Micros = 1000;

fn raw(samples: &[(Micros, u32)], percent_now: u32) -> RawReading {
    RawReading {
        percent_now: Ok(percent_now),
        samples: Ok(samples
            .iter()
            .map(|&(ms, percent)| Sample {
                unix_micros: T0 + ms * MS,
                percent,
            })
            .collect()),
        rows: Ok(Vec::new()),
        has_gpm: Ok(()),
        guests: Vec::new(),
        rest: Reading::absent(Mode::Whole, Absence::NotSupported),
    }
}

impl Sampler {
    /// With a clock that has not been set.
    fn read_at(&mut self, raw: RawReading, now: Micros) -> Reading {
        self.read(raw, now, Moment((now - T0) * 1000))
    }
}

fn row(pid: u32, ms: Micros, general: u32, encoder: u32) -> StampedRow {
    StampedRow {
        unix_micros: T0 + ms * MS,
        row: Row {
            pid,
            general,
            encoder,
            ..Row::default()
        },
    }
}

/// Started at 1,000 ms, on a card that samples every 250 ms.
fn started() -> Sampler {
    let mut sampler = Sampler::default();
    let first = sampler.read_at(
        raw(&[(250, 100), (500, 100), (750, 100), (1000, 100)], 100),
        T0 + 1000 * MS,
    );
    assert_eq!(
        first.busy,
        Ok(Busy::default()),
        "work before the start is not counted"
    );
    sampler
}

fn busy_ms(sampler: &mut Sampler, raw: RawReading, now_ms: Micros) -> (u128, bool) {
    let busy = sampler.read_at(raw, T0 + now_ms * MS).busy.unwrap();
    (busy.time.as_millis(), busy.estimated)
}

#[test]
fn a_sample_counts_once_for_the_time_since_the_one_before() {
    let mut sampler = started();
    assert_eq!(
        busy_ms(&mut sampler, raw(&[(1250, 100), (1500, 40)], 40), 1600),
        (350, false)
    );
    assert_eq!(
        busy_ms(
            &mut sampler,
            raw(&[(1500, 40), (1750, 20), (1750, 20)], 20),
            1800
        ),
        (50, false)
    );
}

#[test]
fn a_sample_after_silence_counts_for_one_period() {
    let mut sampler = started();
    for now in [2000, 3000, 4000] {
        assert_eq!(busy_ms(&mut sampler, raw(&[], 0), now), (0, false));
    }
    assert_eq!(
        busy_ms(&mut sampler, raw(&[(4100, 100), (4350, 100)], 100), 4400),
        (500, false)
    );
}

#[test]
fn a_poll_between_two_samples_counts_nothing() {
    let mut sampler = started();
    assert_eq!(busy_ms(&mut sampler, raw(&[], 100), 1100), (0, false));
    assert_eq!(
        busy_ms(&mut sampler, raw(&[(1250, 100)], 100), 1300),
        (250, false)
    );
}

#[test]
fn without_samples_the_present_rate_is_used_and_marked() {
    let mut sampler = started();
    let unsupported = RawReading {
        samples: Err(Absence::NotSupported),
        ..raw(&[], 30)
    };
    assert_eq!(busy_ms(&mut sampler, unsupported, 2000), (300, true));
}

#[test]
fn samples_that_never_come_do_not_hide_a_busy_card() {
    let mut sampler = started();
    let total: u128 = (2..=7)
        .map(|second| busy_ms(&mut sampler, raw(&[], 50), second * 1000).0)
        .sum();
    assert_eq!(total, 3000);
}

#[test]
fn with_neither_samples_nor_rate_busy_time_is_unknown() {
    for samples in [Err(Absence::NotSupported), Ok(Vec::new())] {
        let silent = RawReading {
            samples,
            percent_now: Err(Absence::NotSupported),
            ..raw(&[], 0)
        };
        assert_eq!(
            Sampler::default().read_at(silent, T0).busy,
            Err(Absence::NotSupported)
        );
    }
}

#[test]
fn a_clock_that_is_set_back_loses_one_poll_and_no_more() {
    let mut sampler = started();
    busy_ms(&mut sampler, raw(&[(60_000, 100)], 100), 60_000);
    assert_eq!(busy_ms(&mut sampler, raw(&[], 100), 5000), (0, false));
    assert_eq!(
        busy_ms(
            &mut sampler,
            raw(&[(5250, 100), (5500, 100), (60_000, 100)], 100),
            5600
        ),
        (500, false)
    );
}

#[test]
fn a_clock_that_is_set_forward_adds_no_time() {
    let mut sampler = started();
    let reading = sampler.read(raw(&[], 100), T0 + 60_000 * MS, Moment(2_000_000_000));
    assert_eq!(reading.busy, Ok(Busy::default()));
}

#[test]
fn impossible_rows_are_counted_and_left_out() {
    let mut sampler = started();
    let garbage = [
        row(0, 1250, 9, 0),
        row(8, 1250, 37_100, 0),
        row(9, 1250, 9, 101),
        row(10, 900, 9, 0),
        row(11, 9_000_000, 9, 0),
    ];
    let mut rows: Vec<_> = garbage.into_iter().cycle().take(99).collect();
    rows.insert(40, row(7, 1250, 30, 5));
    let reading = sampler.read_at(
        RawReading {
            rows: Ok(rows),
            ..raw(&[(1250, 30)], 30)
        },
        T0 + 1300 * MS,
    );
    assert_eq!(
        (reading.rows, sampler.rejected),
        (Ok(vec![row(7, 0, 30, 5).row]), 99)
    );
    assert_eq!(reading.busy.unwrap().time, Duration::from_millis(75));
}

#[test]
fn rows_with_stale_stamps_serve_only_as_an_estimate() {
    let mut sampler = started();
    let rows = vec![row(7, 0, 30, 0)];
    let reading = sampler.read_at(
        RawReading {
            rows: Ok(rows),
            ..raw(&[(1250, 30)], 30)
        },
        T0 + 1300 * MS,
    );
    assert_eq!(
        (reading.rows, reading.busy.unwrap().estimated),
        (Ok(vec![row(7, 0, 30, 0).row]), true)
    );
}

#[test]
fn of_the_sample_that_spans_the_start_only_the_work_after_it_counts() {
    for (before, spanning, expected) in [(0, 20, 50), (100, 100, 50), (40, 40, 20), (100, 20, 0)] {
        let mut sampler = Sampler::default();
        busy_ms(
            &mut sampler,
            raw(&[(750, before), (1000, before)], before),
            1200,
        );
        assert_eq!(
            busy_ms(&mut sampler, raw(&[(1250, spanning)], spanning), 1300),
            (expected, false)
        );
    }
}

#[test]
fn the_time_from_the_start_to_the_first_sample_is_not_the_period() {
    let mut sampler = Sampler::default();
    busy_ms(&mut sampler, raw(&[], 0), 1500);
    assert_eq!(sampler.cursor(), 0, "the whole ring is still asked for");
    assert_eq!(
        busy_ms(&mut sampler, raw(&[(1000, 0), (2000, 10)], 10), 2500),
        (100, false)
    );
    assert_eq!(
        busy_ms(&mut sampler, raw(&[(3000, 100)], 100), 3500),
        (1000, false)
    );
}

#[derive(Clone, Debug)]
enum Event {
    /// The card takes a sample, 250 ms after the last.
    Sample(u32),
    StepClock(i64),
    /// With the whole ring repeated, and with impossible samples.
    Poll {
        repeats: bool,
        garbage: Vec<(u64, u32)>,
    },
}

fn any_event() -> impl Strategy<Value = Event> {
    let garbage = prop_oneof![
        (any::<u64>(), 101..u32::MAX),
        (T0 * 2..u64::MAX, 0..=100u32),
        (0..T0 / 2, 0..=100u32)
    ];
    prop_oneof![
        40 => prop_oneof![Just(0), 0..=100u32].prop_map(Event::Sample),
        1 => (-100_000..100_000i64).prop_map(Event::StepClock),
        10 => (any::<bool>(), prop::collection::vec(garbage, 0..3)).prop_map(|(repeats, garbage)| Event::Poll { repeats, garbage }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_time_is_invented_whatever_the_clock_and_the_driver_do(events in prop::collection::vec(any_event(), 0..400)) {
        const PERIOD: Micros = 250 * MS;
        let (mut sampler, mut now, mut passed) = (started(), T0 + 1000 * MS, 0);
        let mut ring: VecDeque<Sample> = VecDeque::new();
        let (mut worked, mut counted, mut steps, mut longest_gap, mut gap) = (0, 0, 0, 0, 0);
        let last_poll = Event::Poll { repeats: false, garbage: Vec::new() };
        for event in events.into_iter().chain([last_poll]) {
            match event {
                Event::Sample(percent) => {
                    now += PERIOD;
                    passed += PERIOD;
                    gap += 1;
                    worked += PERIOD * u64::from(percent) / 100;
                    ring.push_back(Sample { unix_micros: now, percent });
                    ring.drain(..ring.len().saturating_sub(40));
                }
                Event::StepClock(ms) => (now, steps) = (now.saturating_add_signed(ms * 1000), steps + 1),
                Event::Poll { repeats, garbage } => {
                    longest_gap = longest_gap.max(std::mem::take(&mut gap));
                    let real = ring.iter().copied().filter(|sample| repeats || sample.unix_micros > sampler.cursor());
                    let garbage = garbage.into_iter().map(|(unix_micros, percent)| Sample { unix_micros, percent });
                    let percent_now = ring.back().map_or(0, |sample| sample.percent);
                    let reading = RawReading { samples: Ok(real.chain(garbage).collect()), ..raw(&[], percent_now) };
                    counted += sampler.read(reading, now, Moment((1000 * MS + passed) * 1000)).busy.unwrap().time.as_micros() as u64;
                }
            }
        }
        // After a step back, the ring holds two sets of samples for the same time.
        prop_assert!(counted <= passed + steps * CLOCK_SLACK, "{counted} in {passed}");
        prop_assert!(steps > 0 || counted <= worked, "{counted} of {worked}");
        if steps == 0 && longest_gap <= 40 {
            prop_assert_eq!(counted, worked);
        }
    }
}
