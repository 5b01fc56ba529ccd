//! What holds for any history, however disordered.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Tell { fact: Fact, earlier_by: u64 },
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

fn any_reading() -> impl Strategy<Value = Reading> {
    let busy = (0..2 * SECOND, any::<bool>()).prop_map(|(busy, estimated)| Busy {
        time: Duration::from_nanos(busy.saturating_sub(SECOND / 2)),
        window: Duration::from_secs(1),
        estimated,
    });
    let holder = (0..6u32, any::<Option<u64>>())
        .prop_map(|(pid, memory_bytes)| Holder { pid, memory_bytes });
    let counter = prop_oneof![0..2_000_000u64, any::<u64>()];
    let power = prop_oneof![0..700_000u32, any::<u32>()];
    let parts = (
        maybe(busy),
        maybe(prop::collection::vec((0..6u32, 0..=100u32), 0..4)),
        prop::option::of(maybe(prop::collection::vec(holder, 0..4))),
        maybe(counter),
        maybe(power),
    );
    parts.prop_map(
        |(busy, weights, holders, energy_millijoules, power_milliwatts)| Reading {
            busy,
            weights,
            holders,
            gauges: Gauges {
                energy_millijoules,
                power_milliwatts,
                ..Gauges::absent(Absence::Failed)
            },
        },
    )
}

fn any_step() -> impl Strategy<Value = Step> {
    let fact = prop_oneof![
        3 => (any_process(), "[abc]").prop_map(|(id, name)| process(id, &name)),
        4 => (any_process(), 0..2usize, prop::bool::weighted(0.7)).prop_map(|(id, gpu, open)| context(id, gpu, open)),
        1 => any_process().prop_map(|id| calls(id, "NV_ESC_RM_FREE", 1)),
        1 => any_process().prop_map(|id| Fact::Exec { id, name: String::new() }),
        3 => any_process().prop_map(|id| Fact::Exit { id, status: None }),
        6 => (0..2usize, any_reading()).prop_map(|(gpu, reading)| Fact::Reading { uuid: uuid(gpu), reading: Box::new(reading) }),
    ];
    prop_oneof![
        6 => (fact, prop_oneof![4 => Just(0), 1 => 0..3000u64]).prop_map(|(fact, earlier_by)| Step::Tell { fact, earlier_by }),
        3 => prop_oneof![5 => 1..1500u64, 1 => 0..70_000u64].prop_map(Step::Wait),
        2 => Just(Step::Export),
    ]
}

/// Every counter of a snapshot, by a name that tells it from the others.
fn counters(snapshot: &Snapshot) -> BTreeMap<String, u128> {
    let mut counters = BTreeMap::new();
    for device in &snapshot.devices {
        for (quantity, balance) in [
            ("busy", &device.busy_nanos),
            ("energy", &device.energy_microjoules),
        ] {
            let Some(balance) = balance else { continue };
            let remainders = balance
                .unattributed
                .iter()
                .map(|(why, amount)| (format!("{why:?}"), *amount));
            for (part, amount) in remainders.chain([
                ("total".to_owned(), balance.total),
                ("ended".to_owned(), balance.ended),
            ]) {
                counters.insert(
                    format!("{} {quantity} {part}", device.gpu.uuid),
                    amount.into(),
                );
            }
        }
    }
    for totals in &snapshot.workloads {
        for used in &totals.gpus {
            let name = format!("{} {:?} {}", totals.workload.key, totals.since, used.gpu);
            counters.insert(format!("{name} held"), used.held.as_nanos());
            for (quantity, tally) in [
                ("busy", &used.busy_nanos),
                ("energy", &used.energy_microjoules),
            ] {
                counters.extend(tally.iter().map(|(method, &amount)| {
                    (format!("{name} {quantity} {method:?}"), amount.into())
                }));
            }
        }
    }
    counters
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_books_balance_and_no_counter_falls(steps in prop::collection::vec(any_step(), 0..200)) {
        let mut host = Host::new();
        let mut before = BTreeMap::new();
        for step in steps {
            match step {
                Step::Tell { fact, earlier_by } => host.ledger.observe(Observation { at: moment(host.now.saturating_sub(earlier_by)), fact }),
                Step::Wait(milliseconds) => host.now += milliseconds,
                Step::Export => {
                    let snapshot = host.snapshot();
                    let now = counters(&snapshot);
                    for (name, value) in &now {
                        prop_assert!(before.get(name).is_none_or(|earlier| earlier <= value), "{name} fell");
                    }
                    for totals in &snapshot.workloads {
                        prop_assert!(totals.gpus.iter().all(|used| used.held <= snapshot.at - totals.since));
                    }
                    before = now;
                }
            }
        }

        // The latest usage records and the remainders are the whole of each device too.
        host.records.usage.extend(host.ledger.close(moment(host.now)).usage);
        let latest: BTreeMap<_, _> = host.records.usage.iter().map(|usage| ((usage.workload.clone(), usage.gpu.clone()), usage.amounts.used)).collect();
        for device in host.snapshot().devices {
            let on_it = latest.iter().filter(|((_, gpu), _)| gpu.as_ref() == Some(&device.gpu.uuid));
            let used = on_it.filter_map(|(_, used)| *used).fold(Used::default(), Used::plus);
            for (recorded, balance) in [(used.busy_nanos, device.busy_nanos), (used.energy_microjoules, device.energy_microjoules)] {
                let balance = balance.unwrap_or_default();
                prop_assert_eq!(recorded.unwrap_or(0) + sum(&balance.unattributed).unwrap_or(0), balance.total);
            }
        }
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
