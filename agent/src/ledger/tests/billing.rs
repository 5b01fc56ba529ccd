//! Shares of wall time, idle time and memory over time.

use super::*;

fn idle(host: &mut Host, name: &str) -> (Option<u64>, Option<u64>) {
    let snapshot = host.snapshot();
    let used = use_of(&snapshot, name);
    (
        used.billed.idle_nanos.map(|nanos| nanos / SECOND),
        used.idle_for.map(|time| time.as_secs()),
    )
}

/// The one in `docs/attribution.md`.
#[test]
fn the_worked_example() {
    let mut host = Host::new();
    host.run(100, 0, &[]);
    host.open(1, "notebook", 0);
    host.run(200, 0, &[]);
    host.open(2, "training", 0);
    host.run(270, 100, &[(2, 100)]);
    host.run(30, 0, &[]);
    let snapshot = host.snapshot();
    let of = |name| {
        let used = use_of(&snapshot, name);
        let seconds = [
            nanos(used.held),
            sum(&used.busy_nanos).unwrap(),
            used.billed.idle_nanos.unwrap(),
            used.billed.share_nanos,
        ];
        (
            seconds.map(|nanos| nanos / SECOND),
            sum(&used.energy_microjoules).unwrap() / JOULE,
        )
    };
    assert_eq!(of("notebook"), ([500, 0, 500, 350], 35_000));
    assert_eq!(of("training"), ([300, 270, 0, 150], 123_000));
    let card = &snapshot.devices[0];
    assert_eq!(
        (
            card.wall_nanos.unbilled,
            unattributed(&card.energy_microjoules, Remainder::Idle)
        ),
        (100 * SECOND, 10_000 * JOULE)
    );
}

#[test]
fn a_share_is_a_workloads_however_many_processes_it_has() {
    let mut host = Host::new();
    (1..=3).for_each(|pid| host.open(pid, "many", 0));
    host.open(4, "one", 0);
    host.now = 250;
    host.exit(4);
    host.now = 1000;
    let snapshot = host.snapshot();
    let share = |name| use_of(&snapshot, name).billed.share_nanos / 1_000_000;
    assert_eq!([share("many"), share("one")], [875, 125]);
}

#[test]
fn a_pause_counts_whole_once_it_is_long_and_else_not_at_all() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run(59, 0, &[]);
    assert_eq!(idle(&mut host, "a"), (Some(0), Some(59)));
    host.run(1, 1, &[(1, 1)]);
    assert_eq!(idle(&mut host, "a"), (Some(0), Some(0)));
    host.run(60, 0, &[]);
    assert_eq!(idle(&mut host, "a"), (Some(60), Some(60)));
    host.run(3600, 0, &[]);
    host.tell(context(id(1), 0, false));
    host.run(10, 0, &[]);
    assert_eq!(idle(&mut host, "a"), (Some(3660), None));
}

#[test]
fn nobody_is_idle_while_the_work_has_no_owner() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.open(2, "b", 0);
    host.run_with(100, 50, &[], |reading| {
        reading.rows = Err(Absence::NotSupported)
    });
    assert_eq!(idle(&mut host, "a"), (None, None));
    host.run_with(70, 0, &[], |reading| {
        reading.rows = Err(Absence::NotSupported)
    });
    assert_eq!(idle(&mut host, "a"), (Some(70), Some(70)));
}

#[test]
fn a_missed_poll_does_not_end_a_pause_but_a_gap_in_the_samples_does() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run(100, 0, &[]);
    host.now += 3000;
    host.run(1, 0, &[]);
    assert_eq!(idle(&mut host, "a"), (Some(104), Some(104)));
    host.now += 30_000;
    assert_eq!(idle(&mut host, "a"), (Some(104), None));
    host.run(6, 0, &[]);
    assert_eq!(idle(&mut host, "a"), (Some(104), Some(5)));
}

#[test]
fn memory_is_summed_over_time_only_while_it_is_known() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.open(2, "a", 0);
    host.run_listing(11, &[1, 2]);
    host.exit(2);
    host.run_listing(10, &[1]);
    host.now += 100_000;
    let kibibyte_seconds = use_of(&host.snapshot(), "a").billed.memory_kibibyte_seconds;
    assert_eq!(kibibyte_seconds, Some((2 * 10 + 10 + 5) * GIB / 1024));
}

#[test]
fn a_card_that_has_gone_has_no_more_time() {
    let mut host = Host::new();
    host.open(1, "a", 1);
    host.now = 4000;
    host.tell(Fact::GpuGone(uuid(1)));
    host.now = 9000;
    let snapshot = host.snapshot();
    assert_eq!(
        (
            snapshot.devices[1].wall_nanos.total,
            use_of(&snapshot, "a").held.as_secs()
        ),
        (4 * SECOND, 4)
    );
}
