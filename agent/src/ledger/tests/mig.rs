//! A card that is cut into instances.

use super::*;

pub fn instance(id: u32, slices: u32) -> Arc<Instance> {
    Arc::new(Instance {
        id,
        uuid: format!("MIG-{id}-{slices}").into(),
        profile: format!("{slices}g.40gb"),
        slices,
        card_slices: 7,
    })
}

fn on(instance: u32, holder: Holder) -> Holder {
    Holder {
        instance: Some(instance),
        ..holder
    }
}

/// Each instance is its id, its slices and how busy GPM says it is, if there is GPM.
fn run(
    host: &mut Host,
    seconds: u32,
    power_percent: u32,
    instances: &[(u32, u32, Option<u32>)],
    holders: &[Holder],
) {
    let window = Duration::from_secs(1);
    host.run_with(seconds, power_percent, &[], |reading| {
        let profile = |percent: u32| Profile {
            window,
            activity: vec![
                (Activity::Engine, Ok(percent * 10_000)),
                (Activity::Tensor, Ok(percent * 5000)),
            ],
            pcie_bytes: Vec::new(),
        };
        let read = |&(id, slices, percent): &(_, _, Option<_>)| InstanceReading {
            instance: instance(id, slices),
            memory: Err(Absence::NotSupported),
            profile: percent.map(profile).ok_or(Absence::NotSupported),
        };
        reading.instances = instances.iter().map(read).collect();
        let time = reading
            .instances
            .iter()
            .map(|read| Ok(read.busy()?.time))
            .sum::<Known<_>>();
        reading.busy = time
            .map(|time| Busy {
                time,
                window,
                estimated: false,
            })
            .or(Err(Absence::MigWithoutGpm));
        (reading.mode, reading.rows) = (Mode::Mig, Err(Absence::NotSupported));
        reading.holders = Some(Ok(holders.to_vec()));
    });
}

#[test]
fn an_instances_work_is_weighed_by_its_size() {
    let mut host = Host::new();
    run(&mut host, 1, 0, &[(1, 3, Some(0)), (2, 1, Some(0))], &[]);
    host.snapshot();
    host.open(1, "a", 0);
    host.open(2, "idle", 0);
    run(
        &mut host,
        100,
        30,
        &[(1, 3, Some(70)), (2, 1, Some(0))],
        &[on(1, holder(1, 5)), on(2, holder(2, 1))],
    );
    let snapshot = host.snapshot();
    let (a, idle) = (use_of(&snapshot, "a"), use_of(&snapshot, "idle"));
    assert_eq!(
        snapshot.workloads[0].gpus.len(),
        1,
        "nothing is booked before its instance is known"
    );
    assert_eq!(
        (a.instance.clone(), a.held.as_secs()),
        (Some(instance(1, 3)), 100)
    );
    assert_eq!(
        a.busy_nanos,
        Tally::from([(Method::Exclusive, 30 * SECOND)])
    );
    assert_eq!(
        snapshot.devices[0].busy_nanos.as_ref().unwrap().total,
        30 * SECOND
    );
    assert_eq!(a.billed.share_nanos / 1000, 99 * SECOND * 3 / 7 / 1000);
    assert_eq!(
        (a.activity[1].0, value(a.activity[1].1)),
        (Activity::Tensor, 0.35)
    );
    assert_eq!(
        (sum(&idle.busy_nanos), idle.billed.idle_nanos),
        (Some(0), Some(100 * SECOND))
    );
    assert_eq!(sum(&idle.energy_microjoules).unwrap() / JOULE, 99 * 100 / 7);
}

#[test]
fn without_gpm_there_is_no_busy_time_and_no_verdict_but_all_else_remains() {
    let mut host = Host::new();
    let instances = [(1, 3, None), (2, 1, None)];
    run(&mut host, 1, 0, &instances, &[]);
    host.open(1, "a", 0);
    host.open(2, "b", 0);
    let holders = [on(1, holder(1, 5)), on(2, holder(2, 1))];
    run(&mut host, 1, 0, &instances, &holders);
    run(&mut host, 70, 100, &instances, &holders);
    let snapshot = host.snapshot();
    assert_eq!(
        snapshot.devices[0].workload_busy,
        Err(Absence::MigWithoutGpm)
    );
    let a = use_of(&snapshot, "a");
    assert_eq!(
        (
            sum(&a.busy_nanos),
            a.utilization,
            a.billed.idle_nanos,
            a.idle_for
        ),
        (None, None, None, None)
    );
    assert_eq!((a.memory_bytes, a.held.as_secs()), (Some(5 * GIB), 71));
    // 3/7 of the floor, and 3/4 of what is above it.
    let joules = a
        .energy_microjoules
        .iter()
        .map(|(method, energy)| (*method, (energy + JOULE / 2) / JOULE));
    assert_eq!(
        joules.collect::<Vec<_>>(),
        [(Method::Estimated, 3000 + 21_000)]
    );
}

#[test]
fn an_instance_that_takes_over_an_id_takes_over_nothing_else() {
    let mut host = Host::new();
    run(&mut host, 1, 0, &[(1, 3, Some(0))], &[]);
    host.open(1, "a", 0);
    run(
        &mut host,
        7,
        50,
        &[(1, 3, Some(100))],
        &[on(1, holder(1, 5))],
    );
    host.exit(1);
    host.open(2, "b", 0);
    run(
        &mut host,
        7,
        50,
        &[(1, 2, Some(50))],
        &[on(1, holder(2, 1))],
    );
    let snapshot = host.snapshot();
    let of = |name| {
        let used = use_of(&snapshot, name);
        (
            used.instance.clone(),
            (sum(&used.busy_nanos).unwrap() + 9) / SECOND,
            used.held.as_secs(),
        )
    };
    assert_eq!(
        [of("a"), of("b")],
        [(Some(instance(1, 3)), 3, 7), (Some(instance(1, 2)), 1, 7)]
    );
    assert_eq!(snapshot.devices[0].instances.len(), 1);
}

#[test]
fn the_work_of_a_shared_instance_is_nobodys_unless_they_share_it_by_mps() {
    for is_mps_client in [false, true] {
        let mut host = Host::new();
        run(&mut host, 1, 0, &[(1, 7, Some(0))], &[]);
        host.open(1, "a", 0);
        host.open(2, "b", 0);
        let holders = [1, 2].map(|pid| Holder {
            is_mps_client,
            ..on(1, holder(pid, 1))
        });
        run(&mut host, 10, 100, &[(1, 7, Some(100))], &holders);
        let snapshot = host.snapshot();
        let a = use_of(&snapshot, "a");
        let expected = is_mps_client.then_some((Method::Estimated, 5 * SECOND));
        assert_eq!(
            (a.busy_nanos.clone(), a.activity.len()),
            (expected.into_iter().collect(), 0)
        );
    }
}

#[test]
fn a_job_too_short_to_be_listed_still_has_its_held_time() {
    let mut host = Host::new();
    run(&mut host, 1, 0, &[(1, 3, Some(0))], &[]);
    host.open(1, "short", 0);
    host.now += 5;
    host.exit(1);
    let snapshot = host.snapshot();
    let used = use_of(&snapshot, "short");
    assert_eq!((&used.instance, used.held.as_millis()), (&None, 5));
}

#[test]
fn an_instance_that_is_not_measured_is_not_called_idle() {
    let mut host = Host::new();
    let holders = [on(1, holder(1, 1))];
    run(&mut host, 1, 0, &[(1, 3, Some(0))], &[]);
    host.open(1, "a", 0);
    run(&mut host, 2, 50, &[(1, 3, Some(100))], &holders);
    host.run_with(11, 50, &[], |reading| {
        let profile = Err(Absence::Failed);
        reading.instances = vec![InstanceReading {
            instance: instance(1, 3),
            memory: Err(Absence::Failed),
            profile,
        }];
        (reading.mode, reading.rows) = (Mode::Mig, Err(Absence::NotSupported));
    });
    let snapshot = host.snapshot();
    assert_eq!(
        (
            use_of(&snapshot, "a").idle_for,
            use_of(&snapshot, "a").utilization
        ),
        (None, None)
    );
}

#[test]
fn an_unlisted_jobs_work_is_not_given_to_an_idle_neighbour() {
    for (percent, expected) in [(0, None), (50, Some(SECOND))] {
        let mut host = Host::new();
        let holders = [on(1, holder(1, 1))];
        run(&mut host, 1, 0, &[(1, 7, Some(0))], &[]);
        host.open(1, "neighbour", 0);
        run(&mut host, 2, 0, &[(1, 7, Some(percent))], &holders);
        host.open(2, "short", 0);
        host.now += 300;
        host.exit(2);
        run(&mut host, 1, 0, &[(1, 7, Some(100))], &holders);
        let busy = use_of(&host.snapshot(), "neighbour").busy_nanos.clone();
        assert_eq!(
            (
                busy[&Method::Exclusive],
                busy.get(&Method::Estimated).copied()
            ),
            (u64::from(percent) * SECOND / 50, expected)
        );
    }
}

#[test]
fn a_small_instance_does_not_pay_for_a_card_that_was_never_seen_free() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    run(&mut host, 1, 0, &[(1, 1, None)], &[on(1, holder(1, 1))]);
    run(&mut host, 70, 0, &[(1, 1, None)], &[on(1, holder(1, 1))]);
    let snapshot = host.snapshot();
    let on_instance = snapshot.workloads[0].gpus.last().unwrap();
    assert_eq!(
        (sum(&on_instance.energy_microjoules).unwrap() + JOULE / 2) / JOULE,
        1000
    );
}
