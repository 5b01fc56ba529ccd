//! GPUs assigned against GPUs used, and names that come late.

use super::*;

fn grant(name: &str, gpu: usize, percent: u32) -> Grant {
    Grant {
        workload: workload(name),
        gpu: uuid(gpu),
        instance: None,
        millionths: percent * 10_000,
    }
}

pub fn named(name: &str, pairs: &[(&str, &str)]) -> Fact {
    let mut names = Names::default();
    pairs
        .iter()
        .for_each(|&(key, value)| names.add(key.to_owned(), value));
    Fact::Named {
        workload: workload(name),
        names: Arc::new(names),
    }
}

impl Host {
    fn answer(&mut self, grants: &[Grant], members: &[&str]) {
        let answer = Answer {
            grants: grants.to_vec(),
            members: members.iter().map(|name| workload(name)).collect(),
            ..Answer::empty(Scheduler::Kubernetes, moment(self.now))
        };
        self.tell(Fact::Assigned(Box::new(answer)));
    }
}

#[test]
fn a_card_that_is_never_opened_has_its_row_with_zero_use() {
    let mut host = Host::new();
    host.answer(&[grant("a", 0, 100), grant("a", 1, 100)], &[]);
    host.open(1, "a", 0);
    for _ in 0..3600 {
        host.now += 1000;
        host.read(0, host.reading(0, 25, &[(1, 25)]));
        host.read(1, host.reading(1, 0, &[]));
        host.settle();
    }
    let snapshot = host.snapshot();
    let rows = snapshot.workloads[0].gpus.iter().map(|used| {
        let nanos = [
            used.billed.assigned_nanos,
            Some(used.billed.share_nanos),
            Some(nanos(used.held)),
            sum(&used.busy_nanos),
            used.idle_for.map(nanos),
        ];
        nanos.map(|nanos| nanos.unwrap() / SECOND)
    });
    assert_eq!(
        rows.collect::<Vec<_>>(),
        [[3600, 3600, 3600, 900, 0], [3600, 3600, 0, 0, 3600]]
    );
}

#[test]
fn fractions_are_billed_as_granted_and_never_exceed_the_card() {
    let shares = |percents: &[u32]| {
        let mut host = Host::new();
        let grants: Vec<_> = percents
            .iter()
            .zip(0..)
            .map(|(&percent, pod)| grant(&pod.to_string(), 0, percent))
            .collect();
        host.answer(&grants, &[]);
        host.now = 3_600_000;
        host.answer(&[], &[]);
        let snapshot = host.snapshot();
        let records = host.records.usage.iter().map(|usage| usage.amounts.billed);
        assert!(
            records
                .clone()
                .all(|billed| billed.assigned_nanos == Some(3600 * SECOND))
        );
        let shares = records
            .map(|billed| billed.share_nanos)
            .chain([snapshot.devices[0].wall_nanos.unbilled]);
        shares.map(|nanos| nanos / SECOND).collect::<Vec<_>>()
    };
    assert_eq!(shares(&[25, 25, 25, 25]), [900, 900, 900, 900, 0]);
    assert_eq!(shares(&[25, 50]), [900, 1800, 900]);
    assert_eq!(shares(&[100, 100, 100]), [1200, 1200, 1200, 0]);
}

#[test]
fn a_stranger_on_an_assigned_card_has_its_work_and_one_event_but_no_share() {
    let mut host = Host::new();
    host.answer(&[grant("a", 0, 100)], &[]);
    host.open(1, "a", 0);
    host.open(2, "b", 0);
    for _ in 0..50 {
        host.run(2, 30, &[(2, 30)]);
        host.answer(&[grant("a", 0, 100)], &["a", "b"]);
    }
    let snapshot = host.snapshot();
    let of = |name| {
        let used = use_of(&snapshot, name);
        (
            [
                sum(&used.busy_nanos),
                used.billed.assigned_nanos,
                Some(used.billed.share_nanos),
            ]
            .map(|nanos| nanos.unwrap() / SECOND),
            used.standing,
        )
    };
    assert_eq!(of("a"), ([0, 100, 100], Some(Standing::Assigned)));
    assert_eq!(of("b"), ([30, 0, 0], Some(Standing::Unassigned)));
    assert_eq!(
        host.records
            .events
            .iter()
            .map(|event| event.process)
            .collect::<Vec<_>>(),
        [id(2)]
    );
}

#[test]
fn a_stranger_pays_for_what_is_not_assigned() {
    let mut host = Host::new();
    host.answer(&[grant("a", 0, 25)], &[]);
    host.open(1, "a", 0);
    host.open(2, "b", 0);
    host.now = 100_000;
    let snapshot = host.snapshot();
    assert_eq!(
        ["a", "b"].map(|name| use_of(&snapshot, name).billed.share_nanos / SECOND),
        [25, 75]
    );
}

#[test]
fn nobody_is_accused_on_an_answer_that_is_stale_or_not_about_them() {
    let mut host = Host::new();
    let asked_before = Answer {
        members: vec![workload("b")],
        ..Answer::empty(Scheduler::Kubernetes, moment(0))
    };
    host.now = 10;
    host.open(2, "b", 0);
    host.now = 1000;
    host.tell(Fact::Assigned(Box::new(asked_before)));
    host.answer(&[], &[]);
    // It has a card that the ledger can't place, which may be this one.
    host.answer(&[grant("b", 7, 100)], &["b"]);
    let elsewhere = Answer {
        outsiders: vec![workload("b")],
        managed: vec![uuid(1)],
        ..Answer::empty(Scheduler::Slurm, moment(1000))
    };
    host.tell(Fact::Assigned(Box::new(elsewhere)));
    let snapshot = host.snapshot();
    let used = use_of(&snapshot, "b");
    assert_eq!(
        (
            used.standing,
            used.billed.assigned_nanos,
            host.records.events.len()
        ),
        (Some(Standing::Unknown), None, 0)
    );
}

#[test]
fn a_sidecar_may_use_its_pods_card_at_no_further_cost() {
    let in_pod = |name| Workload {
        pod_uid: Some("uid".to_owned()),
        ..workload(name)
    };
    let mut host = Host::new();
    let identity = Arc::new(Identity {
        workload: in_pod("sidecar"),
        slurm_step: None,
        uid: None,
    });
    host.tell(Fact::Process {
        id: id(1),
        name: String::new(),
        identity,
    });
    host.tell(context(id(1), 0, true));
    host.now = 1;
    let grants = vec![Grant {
        workload: in_pod("main"),
        ..grant("", 0, 50)
    }];
    host.tell(Fact::Assigned(Box::new(Answer {
        grants,
        members: vec![in_pod("sidecar")],
        ..Answer::empty(Scheduler::Kubernetes, moment(1))
    })));
    host.now = 10_000;
    let snapshot = host.snapshot();
    let sidecar = &snapshot.workload(&in_pod("sidecar")).unwrap().gpus[0];
    assert_eq!(
        (
            sidecar.standing,
            sidecar.billed.share_nanos,
            host.records.events.len()
        ),
        (Some(Standing::Assigned), 1_000_000, 0)
    );
}

#[test]
fn a_late_name_adds_attributes_and_repeats_the_last_record_but_changes_no_key() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run(2, 100, &[(1, 100)]);
    host.snapshot();
    host.exit(1);
    host.run(4, 0, &[]);
    for _ in 0..2 {
        host.tell(named(
            "a",
            &[("service.name", "late"), ("k8s.pod.name", "late")],
        ));
        host.settle();
    }
    let records: Vec<_> = host
        .records
        .usage
        .iter()
        .map(|usage| {
            (
                usage.names.iter().collect::<Vec<_>>(),
                usage.amounts.used.unwrap().busy_nanos,
            )
        })
        .collect();
    assert_eq!(
        records,
        [
            (vec![], Some(2 * SECOND)),
            (vec![("k8s.pod.name", "late")], Some(2 * SECOND))
        ]
    );
}

#[test]
fn a_workload_that_returns_keeps_its_service_name() {
    let mut host = Host::new();
    for (pid, name) in [(1, "first"), (2, "renamed")] {
        host.open(pid, "a", 0);
        host.tell(named("a", &[("service.name", name)]));
        host.exit(pid);
        host.run(40, 0, &[]);
        assert_eq!(
            host.snapshot().workloads[0].names.get("service.name"),
            Some("first")
        );
        host.run(40, 0, &[]);
        assert!(host.snapshot().workloads.is_empty());
    }
}
