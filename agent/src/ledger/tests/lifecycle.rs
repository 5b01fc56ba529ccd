//! Holds, segments, and a workload's beginning and end.

use super::*;

#[test]
fn held_time_is_wall_time_however_many_processes_hold() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run(2, 0, &[]);
    host.open(2, "a", 0);
    host.run(2, 0, &[]);
    assert_eq!(use_of(&host.snapshot(), "a").processes, 2);
    host.exit(1);
    host.run(1, 0, &[]);
    host.tell(context(id(2), 0, false));
    host.run(3, 0, &[]);
    let snapshot = host.snapshot();
    assert_eq!(
        (
            use_of(&snapshot, "a").held,
            use_of(&snapshot, "a").processes
        ),
        (Duration::from_secs(5), 0)
    );
}

#[test]
fn the_list_corrects_the_probes_once_it_has_had_time_to_change() {
    let mut host = Host::new();
    host.open(1, "closed-unseen", 0);
    host.tell(process(id(2), "opened-unseen"));
    host.run_listing(5, &[2]);
    let snapshot = host.snapshot();
    assert_eq!(
        use_of(&snapshot, "closed-unseen").held,
        Duration::from_secs(2)
    );
    assert_eq!(
        use_of(&snapshot, "opened-unseen").held,
        Duration::from_secs(4)
    );
}

#[test]
fn the_list_does_not_revive_a_process_that_let_go() {
    let mut host = Host::new();
    host.open(1, "exited", 0);
    host.open(2, "execed", 0);
    host.run_listing(3, &[1, 2]);
    host.exit(1);
    host.tell(Fact::Exec {
        id: id(2),
        name: "sleep".to_owned(),
    });
    host.run_listing(1, &[1, 2]);
    host.run_listing(3, &[1]);
    let snapshot = host.snapshot();
    assert_eq!(
        [
            use_of(&snapshot, "exited").held,
            use_of(&snapshot, "execed").held
        ],
        [Duration::from_secs(3); 2]
    );
}

#[test]
fn a_long_job_is_cut_into_segments_that_sum_to_its_totals() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run(150, 50, &[(1, 50)]);
    assert_eq!(host.records.spans.len(), 2, "it shows while it runs");
    host.exit(1);
    host.run(1, 10, &[(1, 10)]);
    host.run(3, 0, &[]);
    let spans = &host.records.spans;
    let shape: Vec<_> = spans
        .iter()
        .map(|span| (span.index, (span.end - span.start).as_secs(), span.exit))
        .collect();
    assert_eq!(
        shape,
        [
            (0, 60, None),
            (1, 60, None),
            (2, 30, Some(ExitStatus::Code(0)))
        ]
    );
    let total = spans
        .iter()
        .map(|span| span.gpus[0].1)
        .reduce(Used::plus)
        .unwrap();
    assert_eq!(
        total.busy_nanos,
        Some(75 * SECOND + SECOND / 10),
        "its last sample comes after its exit"
    );
    assert_eq!(Some(total), host.records.usage.last().unwrap().amounts.used);
}

#[test]
fn a_monitor_has_calls_but_no_gpu_and_no_span() {
    let mut host = Host::new();
    host.tell(process(id(1), "monitor"));
    host.tell(process(id(2), "only-has-the-file-open"));
    host.tell(calls(id(1), "NV_ESC_RM_CONTROL", 3));
    host.run(61, 0, &[]);
    host.exit(1);
    host.run(3, 0, &[]);
    let snapshot = host.snapshot();
    assert_eq!(
        (
            snapshot.workloads.len(),
            snapshot.workloads[0].gpus.len(),
            host.records.spans.len()
        ),
        (1, 0, 0)
    );
    assert_eq!(
        (
            &host.records.usage[0].gpu,
            host.records.usage[0].amounts.calls
        ),
        (&None, 3)
    );
}

#[test]
fn a_reused_pid_does_not_take_the_last_sample_of_its_former_owner() {
    let mut host = Host::new();
    host.open(1, "former", 0);
    host.now = 500;
    host.exit(1);
    host.tell(process(
        ProcessId {
            pid: 1,
            start_ticks: 2,
        },
        "latter",
    ));
    host.run(1, 50, &[(1, 50)]);
    assert_eq!(
        sum(&use_of(&host.snapshot(), "former").busy_nanos),
        Some(SECOND / 2)
    );
}

#[test]
fn a_workload_leaves_only_after_its_last_values_were_exported() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run(4, 100, &[(1, 100)]);
    host.exit(1);
    host.run(120, 0, &[]);
    assert_eq!(
        sum(&use_of(&host.snapshot(), "a").busy_nanos),
        Some(4 * SECOND)
    );
    let snapshot = host.snapshot();
    assert_eq!(
        (
            snapshot.workloads.len(),
            snapshot.devices[0].busy_nanos.as_ref().unwrap().ended
        ),
        (0, 4 * SECOND)
    );
}

#[test]
fn the_usage_records_of_a_returning_workload_go_on_from_its_last() {
    let mut host = Host::new();
    for pid in [1, 2] {
        host.open(pid, "nightly", 0);
        host.run(4, 100, &[(pid, 100)]);
        host.exit(pid);
        host.run(40, 0, &[]);
        assert_eq!(
            use_of(&host.snapshot(), "nightly").held,
            Duration::from_secs(4)
        );
        assert!(host.snapshot().workloads.is_empty());
    }
    let records = host.records.usage.iter().map(|usage| {
        (
            usage.sequence,
            usage.since,
            usage.ended,
            usage.amounts.used.unwrap().busy_nanos,
        )
    });
    assert_eq!(
        records.collect::<Vec<_>>(),
        [
            (1, moment(0), true, Some(4 * SECOND)),
            (2, moment(0), true, Some(8 * SECOND))
        ]
    );
}

#[test]
fn a_running_workload_has_a_record_every_five_minutes_and_at_the_stop() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run(700, 0, &[]);
    let last = host.ledger.close(moment(host.now));
    let records = host.records.usage.iter().chain(&last.usage);
    let held: Vec<_> = records
        .map(|usage| (usage.amounts.used.unwrap().held.as_secs(), usage.ended))
        .collect();
    assert_eq!(held, [(300, false), (600, false), (700, false)]);
    assert!(matches!(
        last.spans[..],
        [Segment {
            is_last: true,
            exit: None,
            ..
        }]
    ));
}

#[test]
fn churn_leaves_the_export_and_the_histories_bounded() {
    let mut host = Host::new();
    let mut largest = 0;
    for second in 0..30 {
        for pid in second * 300..(second + 1) * 300 {
            host.open(pid, &format!("job-{pid}"), 0);
            host.exit(pid);
        }
        host.run(1, 0, &[]);
        largest = largest.max(host.snapshot().workloads.len());
    }
    assert!(largest < 1500, "{largest} workloads in one export");
    assert!(host.snapshot().dropped.histories > 0);
}

#[test]
fn a_card_that_wakes_adds_nothing_to_a_workload_that_has_ended() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.now = 5000;
    host.exit(1);
    host.now = 19_000;
    host.millijoules[0] += 1_900_000;
    host.settle();
    host.run(1, 0, &[]);
    let snapshot = host.snapshot();
    assert_eq!(sum(&use_of(&snapshot, "a").energy_microjoules), None);
    assert_eq!(
        unattributed(&snapshot.devices[0].energy_microjoules, Remainder::Late),
        500 * JOULE
    );
}

#[test]
fn without_a_list_work_is_a_sign_of_holding() {
    let mut host = Host::new();
    host.tell(process(id(1), "veteran"));
    host.run_with(5, 50, &[(1, 50)], |reading| {
        reading.holders = Some(Err(Absence::NotSupported))
    });
    assert_eq!(
        use_of(&host.snapshot(), "veteran").held,
        Duration::from_secs(4)
    );
}

#[test]
fn a_context_goes_to_the_gpu_that_it_names_even_if_that_is_described_later() {
    let mut ledger = Ledger::new(moment(0), IDLE_AFTER);
    let gpu = |index| {
        Fact::Gpu(Gpu {
            uuid: uuid(index),
            ..Gpu::default()
        })
    };
    let mut tell = |at, fact| {
        ledger.observe(Observation {
            at: moment(at),
            fact,
        })
    };
    tell(1, process(id(1), "a"));
    tell(1, context(id(1), 0, true));
    tell(1, context(id(1), 0, false));
    tell(2, process(id(2), "on-an-unknown-gpu"));
    tell(2, context(id(2), 1, true));
    tell(3, gpu(0));
    ledger.settle(moment(9));
    let snapshot = ledger.snapshot();
    assert_eq!(
        (snapshot.workloads.len(), &use_of(&snapshot, "a").gpu),
        (1, &uuid(0))
    );
}

#[test]
fn a_flood_of_calls_does_not_crowd_out_an_exit() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    (0..MAX_PENDING).for_each(|_| host.tell(calls(id(1), "NV_ESC_RM_CONTROL", 1)));
    host.exit(1);
    let snapshot = host.snapshot();
    assert!(snapshot.dropped.observations > 0 && use_of(&snapshot, "a").processes == 0);
}

#[test]
fn a_moved_process_leaves_what_it_has_used_behind() {
    let mut host = Host::new();
    host.open(1, "before", 0);
    host.run_listing(1, &[1]);
    host.run(4, 50, &[(1, 50)]);
    host.tell(Fact::Moved {
        id: id(1),
        identity: identity("after"),
    });
    host.run(10, 100, &[(1, 100)]);
    let snapshot = host.snapshot();
    let of = |name| {
        let used = use_of(&snapshot, name);
        (
            used.held.as_secs(),
            sum(&used.busy_nanos),
            used.memory_bytes,
        )
    };
    assert_eq!(
        [of("before"), of("after")],
        [
            (5, Some(2 * SECOND), Some(0)),
            (10, Some(10 * SECOND), Some(GIB))
        ]
    );
    let [span] = &host.records.spans[..] else {
        panic!("{:?}", host.records.spans)
    };
    assert_eq!(
        (&*span.workload.key, span.gpus[0].1.busy_nanos),
        ("before", Some(2 * SECOND))
    );
    assert!(host.records.usage[0].ended);
}
