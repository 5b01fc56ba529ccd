//! A card's counters, and what of them goes to its holders.

use super::*;

const THERMAL: Count = Count::ThrottleNanos(Throttle::SoftwareThermal);

/// Ten seconds, ended by a slow read.
fn count(host: &mut Host, count: Count, value: Known<u64>) {
    host.run(9, 0, &[]);
    host.run_with(1, 0, &[], |reading| {
        reading.vitals = Some(Vitals {
            levels: Vec::new(),
            counts: vec![(count, value)],
        })
    });
}

#[test]
fn throttling_shows_on_each_job_for_as_long_as_it_held_the_card() {
    let mut host = Host::new();
    host.open(1, "before", 0);
    host.open(2, "throughout", 0);
    count(&mut host, THERMAL, Ok(7000 * SECOND));
    host.exit(1);
    count(&mut host, THERMAL, Ok(7010 * SECOND));
    host.open(3, "latecomer", 0);
    count(&mut host, THERMAL, Ok(7020 * SECOND));
    let snapshot = host.snapshot();
    let of = |name| {
        use_of(&snapshot, name)
            .throttle_nanos
            .iter()
            .map(|(_, nanos)| nanos / SECOND)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        [of("before"), of("throughout"), of("latecomer")],
        [vec![], vec![20], vec![10]]
    );
    assert_eq!(
        snapshot.devices[0].counts,
        [(THERMAL, Some(20 * SECOND), Ok(()))]
    );
}

#[test]
fn a_counter_goes_on_across_a_reset_garbage_and_a_failed_read() {
    let mut host = Host::new();
    for seconds in [9000, 9005, 0, 9005, 9006, 1, 3] {
        count(&mut host, THERMAL, Ok(seconds * SECOND));
    }
    count(&mut host, THERMAL, Err(Absence::GpuLost));
    assert_eq!(
        host.snapshot().devices[0].counts,
        [(THERMAL, Some(8 * SECOND), Err(Absence::GpuLost))]
    );
    count(&mut host, THERMAL, Ok(4 * SECOND));
    assert_eq!(
        host.snapshot().devices[0].counts,
        [(THERMAL, Some(9 * SECOND), Ok(()))]
    );
}

#[test]
fn gpm_goes_to_a_workload_only_for_the_time_that_it_was_alone() {
    let run = |host: &mut Host, tensor| {
        let profile = Profile {
            window: Duration::from_secs(1),
            activity: vec![(Activity::Tensor, Ok(tensor))],
            pcie_bytes: Vec::new(),
        };
        host.run_with(2, 50, &[(1, 50)], |reading| {
            reading.profile = Ok(profile.clone())
        });
    };
    let shown = |host: &mut Host| {
        let snapshot = host.snapshot();
        let card = snapshot.devices[0]
            .activity
            .iter()
            .find_map(|(_, ratio)| ratio.ok());
        (
            card.map(value),
            use_of(&snapshot, "a")
                .activity
                .first()
                .map(|(_, ratio)| value(*ratio)),
        )
    };
    let mut host = Host::new();
    host.open(1, "a", 0);
    run(&mut host, 200_000);
    assert_eq!(shown(&mut host), (Some(0.2), Some(0.2)));
    host.open(2, "b", 0);
    run(&mut host, 800_000);
    assert_eq!(shown(&mut host), (Some(0.8), None));
    run(&mut host, 800_000);
    host.exit(2);
    run(&mut host, 400_000);
    assert_eq!(shown(&mut host), (Some(0.6), Some(0.4)));
}

#[test]
fn the_hosts_resources_are_set_against_the_gpus_held() {
    let mut host = Host::new();
    let cpus = |list| CpuSet::parse(list).unwrap();
    for (gpu, list) in [(0, "0-7"), (1, "8-15")] {
        let numa_node = Some(NumaNode {
            id: gpu as u32,
            cpus: cpus(list),
        });
        host.tell(Fact::Gpu(Gpu {
            uuid: uuid(gpu),
            numa_node,
            ..Gpu::default()
        }));
        host.open(gpu as u32 + 1, "a", gpu);
    }
    host.tell(Fact::Surroundings {
        id: id(2),
        cpus: Some(cpus("6-9")),
        cgroup: None,
    });
    for seconds in [50, 60] {
        let cgroup = CgroupReading {
            stall_nanos: vec![(Stall::Io, seconds * SECOND / 10)],
            cpu_nanos: Some(3 * seconds * SECOND),
            cpu_quota_millicores: Some(20_000),
            memory_bytes: Some(8 * GIB),
            memory_limit_bytes: None,
            memory_by_node: vec![(0, 3), (1, 1)],
        };
        host.tell(Fact::Surroundings {
            id: id(1),
            cpus: Some(cpus("0-3")),
            cgroup: Some(Box::new(cgroup)),
        });
        host.now += 10_000;
    }
    let snapshot = host.snapshot();
    let WorkloadTotals {
        host: used, gpus, ..
    } = &snapshot.workloads[0];
    assert_eq!(used.stall_nanos, [(Stall::Io, SECOND)]);
    let per_gpu = [
        used.cores_used,
        used.cores_allowed,
        used.bytes_used,
        used.bytes_allowed,
    ];
    assert_eq!(
        per_gpu.map(|ratio| ratio.map(value)),
        [Some(1.5), Some(4.0), Some(4.0 * GIB as f64), None]
    );
    let locality = gpus
        .iter()
        .map(|used| [used.local_cpus, used.local_memory].map(|ratio| value(ratio.unwrap())));
    assert_eq!(locality.collect::<Vec<_>>(), [[1.0, 0.75], [0.5, 0.25]]);
}

#[test]
fn a_link_that_narrows_under_load_is_one_event_and_at_rest_none() {
    let mut host = Host::new();
    host.open(1, "job", 0);
    host.open(2, "job", 0);
    let mut events = Vec::new();
    for (percent, width) in [
        (100, 16),
        (0, 8),
        (100, 8),
        (100, 8),
        (0, 8),
        (100, 16),
        (100, 4),
    ] {
        let levels = vec![(Level::PcieWidth, Ok(width)), (Level::PcieMaxWidth, Ok(16))];
        host.run_with(1, percent, &[(1, 1)], |reading| {
            reading.vitals = Some(Vitals {
                levels: levels.clone(),
                counts: Vec::new(),
            })
        });
        events.push(host.records.events.len());
    }
    assert_eq!(events, [0, 0, 1, 1, 1, 1, 2]);
    assert_eq!(
        host.snapshot().devices[0].counts,
        [(Count::LinkDegradations, Some(2), Ok(()))]
    );
}

#[test]
fn a_card_that_changes_drivers_has_its_time_counted_once() {
    let mut host = Host::new();
    let pci = PciAddress::parse("0000:1b:00.0");
    for name in ["GPU-0", "PCI-0", "GPU-0"] {
        host.tell(Fact::Gpu(Gpu {
            uuid: name.into(),
            pci,
            ..Gpu::default()
        }));
        host.now += 10_000;
        host.settle();
    }
    let devices = host.snapshot().devices;
    assert_eq!(
        [&devices[0], &devices[2]].map(|device| device.wall_nanos.total / SECOND),
        [20, 10]
    );
}

#[test]
fn memory_that_the_list_does_not_tell_has_a_reason() {
    let mut host = Host::new();
    host.open(1, "a", 0);
    host.run_with(1, 0, &[], |reading| {
        reading.holders = Some(Ok(vec![Holder {
            pid: 1,
            ..Holder::default()
        }]))
    });
    assert_eq!(
        host.snapshot().devices[0].workload_memory,
        Err(Absence::NotSupported)
    );
}
