//! What holds for any history, however disordered.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Tell {
        fact: Fact,
        earlier_by: u64,
        times: u8,
    },
    Wait(u64),
    Export,
}

fn any_process() -> impl Strategy<Value = ProcessId> {
    (1..5u32, 1..3u64).prop_map(|(pid, start_ticks)| ProcessId { pid, start_ticks })
}

fn maybe<T: Clone + std::fmt::Debug>(
    value: impl Strategy<Value = T>,
) -> impl Strategy<Value = Result<T, Absence>> {
    prop::option::weighted(0.85, value).prop_map(|value| value.ok_or(Absence::Failed))
}

fn any_profile() -> impl Strategy<Value = Known<Profile>> {
    maybe((
        0..2000u64,
        maybe(any::<u32>().prop_map(|value| value % (2 * MILLION))),
    ))
    .prop_map(|profile| {
        profile.map(|(window, engine)| Profile {
            window: Duration::from_millis(window),
            activity: vec![(Activity::Engine, engine)],
            pcie_bytes: Vec::new(),
        })
    })
}

/// Their sizes need not fit the card, and their ids are reused.
fn any_instances() -> impl Strategy<Value = Vec<InstanceReading>> {
    let instances = prop::collection::btree_map(
        0..3u32,
        (prop_oneof![Just(3), Just(7)], any_profile()),
        1..3,
    );
    let instances = instances.prop_map(|instances| {
        let read = |(id, (slices, profile))| InstanceReading {
            instance: mig::instance(id, slices),
            memory: Err(Absence::Failed),
            profile,
        };
        instances.into_iter().map(read).collect()
    });
    prop_oneof![2 => Just(Vec::new()), 1 => instances]
}

/// It rises, starts again, wraps at 32 bits, or is garbage.
fn any_counter() -> impl Strategy<Value = Known<u64>> {
    maybe(
        prop_oneof![4 => 0..2_000_000u64, 1 => u64::from(u32::MAX) - 9999..1 << 32, 1 => any::<u64>()],
    )
}

fn any_reading() -> impl Strategy<Value = Reading> {
    let busy = (0..2 * SECOND, 0..3u64, any::<bool>()).prop_map(|(busy, window, estimated)| Busy {
        time: Duration::from_nanos(busy.saturating_sub(SECOND / 2)),
        window: Duration::from_secs(window),
        estimated,
    });
    let holder = (
        0..6u32,
        any::<Option<u64>>(),
        prop::option::of(0..3u32),
        prop::bool::weighted(0.3),
    )
        .prop_map(|(pid, memory_bytes, instance, is_mps_client)| Holder {
            pid,
            memory_bytes,
            instance,
            is_mps_client,
        });
    let row = (0..6u32, 0..=100u32, 0..=100u32).prop_map(|(pid, general, encoder)| Row {
        pid,
        general,
        encoder,
        ..Row::default()
    });
    let vitals = (any_counter(), any_counter()).prop_map(|(throttled, replays)| Vitals {
        levels: Vec::new(),
        counts: vec![
            (Count::ThrottleNanos(Throttle::PowerCap), throttled),
            (Count::PcieReplays, replays),
        ],
    });
    let parts = (
        maybe(busy),
        maybe(prop::collection::vec(row, 0..4)),
        prop::option::of(maybe(prop::collection::vec(holder, 0..4))),
        (
            any_counter(),
            maybe(prop_oneof![0..700_000u32, any::<u32>()]),
        ),
        (any_profile(), any_instances()),
        prop::option::of(vitals),
    );
    parts.prop_map(
        |(
            busy,
            rows,
            holders,
            (energy_millijoules, power_milliwatts),
            (profile, instances),
            vitals,
        )| Reading {
            mode: if instances.is_empty() {
                Mode::Whole
            } else {
                Mode::Mig
            },
            busy,
            rows,
            holders,
            gauges: Gauges {
                energy_millijoules,
                power_milliwatts,
                ..Gauges::absent(Absence::Failed)
            },
            profile,
            instances,
            vitals,
        },
    )
}

fn any_step() -> impl Strategy<Value = Step> {
    let cgroup = any_counter().prop_map(|stalled| CgroupReading {
        stall_nanos: stalled
            .map(|nanos| (Stall::Cpu, nanos))
            .into_iter()
            .collect(),
        cpu_nanos: stalled.ok(),
        ..CgroupReading::default()
    });
    let grant = (
        "[abcd]",
        0..3usize,
        prop::option::weighted(0.2, 0..3u32),
        0..2 * MILLION,
    )
        .prop_map(|(name, gpu, instance, millionths)| Grant {
            workload: workload(&name),
            gpu: uuid(gpu),
            instance: instance.map(|id| mig::instance(id, 3).uuid.clone()),
            millionths,
        });
    let answer =
        (prop::collection::vec(grant, 0..4), any::<bool>()).prop_map(|(grants, is_slurm)| Answer {
            grants,
            members: ["a", "b"].map(workload).into(),
            ..Answer::empty(
                if is_slurm {
                    Scheduler::Slurm
                } else {
                    Scheduler::Kubernetes
                },
                Moment(u64::MAX),
            )
        });
    let fact = prop_oneof![
        3 => answer.prop_map(|answer| Fact::Assigned(Box::new(answer))),
        1 => ("[abc]", "[xyz]").prop_map(|(name, key)| assignment::named(&name, &[(&key, "1")])),
        6 => (any_process(), "[abc]").prop_map(|(id, name)| process(id, &name)),
        8 => (any_process(), 0..2usize, prop::bool::weighted(0.7)).prop_map(|(id, gpu, open)| context(id, gpu, open)),
        2 => any_process().prop_map(|id| calls(id, "NV_ESC_RM_FREE", 1)),
        2 => any_process().prop_map(|id| Fact::Exec { id, name: "nvidia-cuda-mps".to_owned() }),
        4 => any_process().prop_map(|id| Fact::Exit { id, status: None }),
        2 => (any_process(), "[abc]").prop_map(|(id, name)| Fact::Moved { id, identity: identity(&name) }),
        2 => (any_process(), cgroup).prop_map(|(id, cgroup)| Fact::Surroundings { id, cpus: None, cgroup: Some(Box::new(cgroup)) }),
        1 => any::<bool>().prop_map(|is_gone| if is_gone { Fact::GpuGone(uuid(1)) } else { Fact::Gpu(Gpu { uuid: uuid(1), ..Gpu::default() }) }),
        12 => (0..2usize, any_reading()).prop_map(|(gpu, reading)| Fact::Reading { uuid: uuid(gpu), reading: Box::new(reading) }),
    ];
    let earlier_by = prop_oneof![4 => Just(0), 1 => 0..3000u64];
    prop_oneof![
        6 => (fact, earlier_by, prop_oneof![9 => Just(1), 1 => Just(2)]).prop_map(|(fact, earlier_by, times)| Step::Tell { fact, earlier_by, times }),
        3 => prop_oneof![5 => 1..1500u64, 1 => 0..70_000u64].prop_map(Step::Wait),
        2 => Just(Step::Export),
    ]
}

fn any_history() -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec(any_step(), 0..200)
}

/// The host's auditor checks each snapshot.
fn play(steps: Vec<Step>) -> (Host, Vec<Snapshot>) {
    let (mut host, mut snapshots) = (Host::new(), Vec::new());
    for step in steps {
        match step {
            Step::Tell {
                fact,
                earlier_by,
                times,
            } => {
                (0..times)
                    .for_each(|_| host.tell_at(host.now.saturating_sub(earlier_by), fact.clone()));
            }
            Step::Wait(milliseconds) => host.now += milliseconds,
            Step::Export => snapshots.push(host.snapshot()),
        }
    }
    (host, snapshots)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_promises_hold_in_every_export_and_in_the_usage_records(steps in any_history()) {
        let (mut host, _) = play(steps);
        host.records.usage.extend(host.ledger.close(moment(host.now)).usage);
        let last = host.snapshot();
        promises::assert_records_add_up(&host.records.usage, &last);
    }

    #[test]
    fn what_the_driver_never_tells_is_never_shown(mut steps in any_history()) {
        for step in &mut steps {
            if let Step::Tell { fact: Fact::Reading { reading, .. }, .. } = step {
                reading.busy = Err(Absence::NotSupported);
                reading.profile = Err(Absence::NotSupported);
                reading.instances.iter_mut().for_each(|read| read.profile = Err(Absence::NotSupported));
                reading.gauges = Gauges::absent(Absence::NotSupported);
                reading.holders.iter_mut().flatten().flatten().for_each(|holder| holder.memory_bytes = None);
            }
        }
        let (_, snapshots) = play(steps);
        for used in snapshots.iter().flat_map(|snapshot| &snapshot.workloads).flat_map(|totals| &totals.gpus) {
            let unknown = used.busy_nanos.is_empty()
                && used.energy_microjoules.is_empty()
                && (used.utilization, used.idle_for) == (None, None)
                && (used.billed.idle_nanos, used.billed.memory_kibibyte_seconds) == (None, None)
                && (used.processes == 0 || used.memory_bytes.is_none())
                && used.engines.is_empty()
                && used.activity.is_empty();
            prop_assert!(unknown, "{used:?}");
        }
    }

    #[test]
    fn a_recording_replays_to_the_same_books(steps in prop::collection::vec(any_step(), 0..40)) {
        let (host, snapshots) = play(steps);
        let lines: Vec<_> = host.recording.iter().map(|entry| serde_json::to_string(entry).unwrap()).collect();
        prop_assert_eq!(format!("{:?}", replay::replay(&lines.join("\n"))), format!("{snapshots:?}"));
    }

    #[test]
    fn a_split_is_whole_and_fair(amount: u64, weights in prop::collection::vec(1..u64::from(u32::MAX), 1..9)) {
        let parts = split::split(amount, weights.iter().map(|&weight| (weight, weight)));
        prop_assert_eq!(parts.iter().map(|(_, part)| u128::from(*part)).sum::<u128>(), u128::from(amount));
        for (weight, part) in parts {
            prop_assert!(part.abs_diff(split::fraction(amount, weight, weights.iter().sum())) <= weights.len() as u64);
        }
    }
}
