//! Who gets a card's busy time and energy.

use super::*;

#[test]
fn time_sliced_pods_get_their_own_parts_of_the_cards_total() {
    let mut host = Host::new();
    for (pid, name) in [(1, "a"), (2, "b"), (3, "idle")] {
        host.open(pid, name, 0);
    }
    host.run(100, 70, &[(1, 25), (2, 10)]);
    let snapshot = host.snapshot();
    assert_eq!(
        snapshot.devices[0].busy_nanos.as_ref().unwrap().total,
        70 * SECOND
    );
    for (name, seconds) in [("a", 50), ("b", 20), ("idle", 0)] {
        assert_eq!(
            use_of(&snapshot, name).busy_nanos,
            Tally::from([(Method::Sampled, seconds * SECOND)])
        );
        assert_eq!(
            use_of(&snapshot, name).utilization,
            Some(Ratio {
                part: seconds * SECOND,
                whole: 100 * SECOND
            })
        );
    }
}

#[test]
fn holders_share_the_idle_floor_and_workers_pay_for_the_rest() {
    let mut host = Host::new();
    host.run(2, 0, &[]);
    host.open(1, "worker", 0);
    host.open(2, "idle", 0);
    host.run(10, 50, &[(1, 50)]);
    let snapshot = host.snapshot();
    assert_eq!(
        use_of(&snapshot, "worker").energy_microjoules,
        Tally::from([(Method::Estimated, 2500 * JOULE)])
    );
    assert_eq!(
        use_of(&snapshot, "idle").energy_microjoules,
        Tally::from([(Method::Estimated, 500 * JOULE)])
    );
    assert_eq!(
        unattributed(&snapshot.devices[0].energy_microjoules, Remainder::Idle),
        200 * JOULE
    );
}

#[test]
fn a_workload_alone_has_all_the_energy() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run(10, 50, &[(1, 50)]);
    assert_eq!(
        use_of(&host.snapshot(), "a").energy_microjoules,
        Tally::from([(Method::Exclusive, 3000 * JOULE)])
    );
}

#[test]
fn a_short_hold_pays_only_for_its_own_moment() {
    let mut host = Host::new();
    host.now = 400;
    host.open(1, "a", 0);
    host.now = 405;
    host.exit(1);
    host.run(1, 0, &[]);
    let snapshot = host.snapshot();
    assert_eq!(use_of(&snapshot, "a").held, Duration::from_millis(5));
    assert_eq!(
        sum(&use_of(&snapshot, "a").energy_microjoules),
        Some(JOULE / 2)
    );
}

#[test]
fn without_rows_only_a_sole_holder_gets_the_work() {
    let no_rows = |reading: &mut Reading| reading.rows = Err(Absence::NotSupported);
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run_with(5, 100, &[], no_rows);
    host.open(2, "b", 0);
    host.run_with(3, 100, &[], no_rows);
    let snapshot = host.snapshot();
    assert_eq!(
        use_of(&snapshot, "a").busy_nanos,
        Tally::from([(Method::Exclusive, 5 * SECOND)])
    );
    assert_eq!(
        (
            sum(&use_of(&snapshot, "b").busy_nanos),
            use_of(&snapshot, "b").utilization
        ),
        (None, None)
    );
    assert_eq!(
        unattributed(&snapshot.devices[0].busy_nanos, Remainder::NoOwner),
        3 * SECOND
    );
}

#[test]
fn a_card_without_busy_time_has_none_but_keeps_held_time_and_energy() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run_with(4, 0, &[], |reading| {
        reading.busy = Err(Absence::NotSupported)
    });
    let snapshot = host.snapshot();
    let used = use_of(&snapshot, "a");
    assert_eq!(
        (
            sum(&used.busy_nanos),
            used.held,
            sum(&used.energy_microjoules)
        ),
        (None, Duration::from_secs(4), Some(400 * JOULE))
    );
    assert_eq!(snapshot.devices[0].utilization, Err(Absence::NotSupported));
}

#[test]
fn an_unknown_pids_work_is_shown_and_not_spread() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run(10, 80, &[(1, 60), (999, 20)]);
    let snapshot = host.snapshot();
    assert_eq!(sum(&use_of(&snapshot, "a").busy_nanos), Some(6 * SECOND));
    assert_eq!(
        unattributed(&snapshot.devices[0].busy_nanos, Remainder::UnknownProcess),
        2 * SECOND
    );
}

#[test]
fn a_reading_for_settled_time_is_unattributed_and_a_repeat_is_dropped() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.now = 2000;
    host.settle();
    host.now = 1000;
    host.millijoules[0] += 500_000;
    for _ in 0..2 {
        host.read(0, host.reading(0, 100, &[(1, 100)]));
    }
    let snapshot = host.snapshot();
    assert_eq!(
        unattributed(&snapshot.devices[0].busy_nanos, Remainder::Late),
        SECOND
    );
    assert_eq!(
        unattributed(&snapshot.devices[0].energy_microjoules, Remainder::Late),
        500 * JOULE
    );
    assert_eq!(snapshot.dropped.observations, 1);
}

#[test]
fn power_stands_in_when_the_energy_counter_resets_or_jumps() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run(1, 0, &[]);
    for counter in [0, u64::MAX / 2000] {
        host.millijoules[0] = counter;
        host.run(2, 0, &[]);
    }
    let energy = Tally::from([
        (Method::Exclusive, 300 * JOULE),
        (Method::Estimated, 200 * JOULE),
    ]);
    assert_eq!(use_of(&host.snapshot(), "a").energy_microjoules, energy);
}

#[test]
fn gauges_of_a_silent_card_become_unknown() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run_listing(1, &[1]);
    assert_eq!(use_of(&host.snapshot(), "a").memory_bytes, Some(1 << 30));
    host.now += 6000;
    let snapshot = host.snapshot();
    assert_eq!(
        snapshot.devices[0].gauges.power_milliwatts,
        Err(Absence::NoAnswer)
    );
    assert_eq!(
        (
            use_of(&snapshot, "a").memory_bytes,
            use_of(&snapshot, "a").utilization
        ),
        (None, None)
    );
}

#[test]
fn after_a_gap_the_last_worker_does_not_pay_for_those_before() {
    let mut host = Host::new();
    host.run(1, 0, &[]);
    host.open(1, "first", 0);
    host.open(2, "last", 0);
    host.now += 59_000;
    host.millijoules[0] += 59 * 500_000;
    host.run(1, 20, &[(2, 20)]);
    let snapshot = host.snapshot();
    assert_eq!(
        sum(&use_of(&snapshot, "last").energy_microjoules),
        Some(3000 * JOULE)
    );
    assert_eq!(
        unattributed(&snapshot.devices[0].energy_microjoules, Remainder::Late),
        (59 * 400 + 80) * JOULE
    );
}

#[test]
fn a_reading_between_two_samples_is_not_a_second_without_work() {
    let mut host = Host::new();
    host.run(1, 0, &[]);
    host.open(1, "worker", 0);
    host.open(2, "idle", 0);
    host.run_with(1, 100, &[], |reading| reading.busy = Ok(Busy::default()));
    host.run(1, 100, &[(1, 100)]);
    assert_eq!(
        sum(&use_of(&host.snapshot(), "idle").energy_microjoules),
        Some(100 * JOULE)
    );
}

#[test]
fn energy_of_failed_reads_is_booked_once_when_the_counter_returns() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run_with(2, 0, &[], |reading| {
        reading.gauges.energy_millijoules = Err(Absence::Failed)
    });
    host.run_with(3, 0, &[], |reading| {
        reading.gauges = Gauges::absent(Absence::Failed)
    });
    host.run(1, 0, &[]);
    let energy = &host.snapshot().devices[0].energy_microjoules;
    assert_eq!(
        (
            energy.as_ref().unwrap().total,
            unattributed(energy, Remainder::Late)
        ),
        (600 * JOULE, 300 * JOULE)
    );
}

#[test]
fn without_rows_an_idle_second_does_not_make_shared_work_zero() {
    let no_rows = |reading: &mut Reading| reading.rows = Err(Absence::NotSupported);
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.open(2, "b", 0);
    host.run_with(1, 0, &[], no_rows);
    host.run_with(3, 100, &[], no_rows);
    assert_eq!(sum(&use_of(&host.snapshot(), "a").busy_nanos), None);
}

#[test]
fn energy_is_not_pooled_across_cards() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.open(2, "b", 1);
    for _ in 0..100 {
        host.now += 1000;
        for (gpu, pid, watts) in [(0, 1, 300), (1, 2, 100)] {
            host.millijoules[gpu] += watts * 1000;
            host.read(gpu, host.reading(gpu, 100, &[(pid, 100)]));
        }
        host.settle();
    }
    let snapshot = host.snapshot();
    let energy = |name| sum(&use_of(&snapshot, name).energy_microjoules);
    assert_eq!(
        [energy("a"), energy("b")],
        [Some(30_000 * JOULE), Some(10_000 * JOULE)]
    );
}

#[test]
fn an_encoder_works_and_pays_for_it_without_busy_time() {
    let mut host = Host::new();
    host.run(1, 0, &[]);
    host.snapshot();
    host.open(1, "encoder", 0);
    host.open(2, "idle", 0);
    for encoder in [0, 49, 99, 52].repeat(25) {
        let extra = u64::from(encoder) * 400;
        host.millijoules[0] += extra;
        host.run_with(1, 0, &[], |reading| {
            reading.rows = Ok(vec![Row {
                pid: 1,
                encoder,
                ..Row::default()
            }])
        });
    }
    let snapshot = host.snapshot();
    let (encoder, idle) = (use_of(&snapshot, "encoder"), use_of(&snapshot, "idle"));
    let engines: Vec<_> = encoder
        .engines
        .iter()
        .map(|&(engine, ratio)| (engine, value(ratio)))
        .collect();
    assert_eq!(
        engines,
        [
            (Engine::Encoder, 0.5),
            (Engine::Decoder, 0.0),
            (Engine::Memory, 0.0)
        ]
    );
    assert_eq!(
        (encoder.billed.idle_nanos, sum(&encoder.energy_microjoules)),
        (Some(0), Some(7000 * JOULE))
    );
    assert_eq!(
        (idle.billed.idle_nanos, sum(&idle.energy_microjoules)),
        (Some(100 * SECOND), Some(5000 * JOULE))
    );
}

#[test]
fn utilization_that_was_known_becomes_unknown_not_zero_while_work_has_no_owner() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.open(2, "b", 0);
    host.run(2, 40, &[(1, 40)]);
    assert_eq!(
        use_of(&host.snapshot(), "a").utilization.map(value),
        Some(0.4)
    );
    host.run(2, 40, &[]);
    assert_eq!(use_of(&host.snapshot(), "a").utilization, None);
}

#[test]
fn a_stopped_guests_last_work_does_not_go_to_its_neighbour() {
    let mut host = Host::new();
    host.open(1, "stays", 0);
    host.open(2, "stops", 0);
    host.now = 900;
    host.exit(2);
    host.run_with(1, 70, &[(1, 30)], |reading| reading.mode = Mode::VgpuHost);
    let snapshot = host.snapshot();
    assert_eq!(
        sum(&use_of(&snapshot, "stays").busy_nanos),
        Some(3 * SECOND / 10)
    );
    assert_eq!(
        use_of(&snapshot, "stops").busy_nanos[&Method::Estimated],
        4 * SECOND / 10
    );
}
