use super::*;
use crate::observation::{Absence, Gauges};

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
        holders: None,
        gauges: Gauges::absent(Absence::NotSupported),
    }
}

/// Started at 1,000 ms, on a card that samples every 250 ms.
fn started() -> Sampler {
    let mut sampler = Sampler::default();
    let first = sampler.read(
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
    let busy = sampler.read(raw, T0 + now_ms * MS).busy.unwrap();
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
            Sampler::default().read(silent, T0).busy,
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
fn impossible_rows_are_counted_and_left_out() {
    let mut sampler = started();
    let row = |pid, ms, percent, other_percent| Row {
        pid,
        unix_micros: T0 + ms * MS,
        percent,
        other_percent,
    };
    let rows = vec![
        row(7, 1250, 30, 5),
        row(0, 1250, 9, 0),
        row(8, 1250, 37_100, 0),
        row(9, 1250, 9, 101),
        row(10, 900, 9, 0),
        row(11, 9_000_000, 9, 0),
    ];
    let reading = sampler.read(
        RawReading {
            rows: Ok(rows),
            ..raw(&[(1250, 30)], 30)
        },
        T0 + 1300 * MS,
    );
    assert_eq!((reading.weights, sampler.rejected), (Ok(vec![(7, 30)]), 5));
}

#[test]
fn rows_with_stale_stamps_serve_only_as_an_estimate() {
    let mut sampler = started();
    let rows = vec![Row {
        pid: 7,
        unix_micros: T0,
        percent: 30,
        other_percent: 0,
    }];
    let reading = sampler.read(
        RawReading {
            rows: Ok(rows),
            ..raw(&[(1250, 30)], 30)
        },
        T0 + 1300 * MS,
    );
    assert_eq!(
        (reading.weights, reading.busy.unwrap().estimated),
        (Ok(vec![(7, 30)]), true)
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
