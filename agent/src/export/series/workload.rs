//! A workload's series.

use super::{List, Value, on_instance};
use crate::{
    export::{
        catalogue::{
            self as names, ATTRIBUTION, ERROR_TYPE, GPU, OPERATION, REASON, STANDING, TASK,
            byte_seconds, joules,
        },
        words::Word,
    },
    ledger::{Engine, GpuUse, HostUse, WorkloadTotals},
    observation::{Activity, CallKind, Durations},
};

pub fn add<'a>(list: &mut List<'a>, totals: &'a WorkloadTotals) {
    for used in &totals.gpus {
        add_totals(list, used);
        add_gauges(list, used);
    }
    if totals.is_unresolved {
        list.add(
            names::ASSIGNMENT,
            [(STANDING, "unresolved")],
            Value::Integer(1),
        );
    }
    add_host_use(list, &totals.host);
    add_calls(list, totals);
}

fn add_totals<'a>(list: &mut List<'a>, used: &'a GpuUse) {
    let mut add = |metric, more: Option<(_, &'a str)>, value| {
        list.add(
            metric,
            on_instance(&used.gpu, &used.instance).chain(more),
            value,
        );
    };
    for (&method, &busy) in &used.busy_nanos {
        add(
            names::BUSY_TIME,
            Some((ATTRIBUTION, method.word())),
            Value::seconds(busy),
        );
    }
    for (&method, &energy) in &used.energy_microjoules {
        add(
            names::ENERGY,
            Some((ATTRIBUTION, method.word())),
            Value::Real(joules(energy)),
        );
    }
    add(names::HELD_TIME, None, Value::Real(used.held.as_secs_f64()));
    add(
        names::SHARE_TIME,
        None,
        Value::seconds(used.billed.share_nanos),
    );
    if let Some(assigned) = used.billed.assigned_nanos {
        add(names::ASSIGNED_TIME, None, Value::seconds(assigned));
    }
    if used.has_used_unassigned {
        add(names::UNASSIGNED_USES, None, Value::Integer(1));
    }
    if let Some(standing) = used.standing {
        add(
            names::ASSIGNMENT,
            Some((STANDING, standing.word())),
            Value::Integer(1),
        );
    }
    if let Some(idle) = used.billed.idle_nanos {
        add(names::IDLE_TIME, None, Value::seconds(idle));
    }
    if let Some(memory) = used.billed.memory_kibibyte_seconds {
        add(names::MEMORY_TIME, None, Value::Real(byte_seconds(memory)));
    }
    for &(why, nanos) in &used.throttle_nanos {
        add(
            names::THROTTLE_TIME,
            Some((REASON, why.word())),
            Value::seconds(nanos),
        );
    }
}

fn add_gauges<'a>(list: &mut List<'a>, used: &'a GpuUse) {
    let mut add = |metric, more: Option<(_, &'a str)>, value: Option<Value>| {
        if let Some(value) = value {
            list.add(
                metric,
                on_instance(&used.gpu, &used.instance).chain(more),
                value,
            );
        }
    };
    add(
        names::PROCESSES,
        None,
        Some(Value::Integer(used.processes.into())),
    );
    add(
        names::MEMORY_USAGE,
        None,
        used.memory_bytes.map(Value::Integer),
    );
    add(
        names::IDLE_DURATION,
        None,
        used.idle_for.map(|idle| Value::Real(idle.as_secs_f64())),
    );
    add(
        names::UTILIZATION,
        Some((TASK, "general")),
        used.utilization.map(Value::from),
    );
    for &(engine, ratio) in &used.engines {
        let (metric, task) = match engine {
            Engine::Memory => (names::MEMORY_BANDWIDTH, None),
            Engine::Encoder => (names::UTILIZATION, Some((TASK, "encoder"))),
            Engine::Decoder => (names::UTILIZATION, Some((TASK, "decoder"))),
        };
        add(metric, task, Some(ratio.into()));
    }
    for &(activity, ratio) in &used.activity {
        let metric = match activity {
            // Its utilization says that.
            Activity::Engine => continue,
            Activity::Sm => names::SM_ACTIVITY,
            Activity::Occupancy => names::SM_OCCUPANCY,
            Activity::Tensor => names::TENSOR_ACTIVITY,
            Activity::Dram => names::DRAM_ACTIVITY,
        };
        add(metric, None, Some(ratio.into()));
    }
    add(names::LOCAL_CPUS, None, used.local_cpus.map(Value::from));
    add(
        names::LOCAL_MEMORY,
        None,
        used.local_memory.map(Value::from),
    );
}

fn add_host_use(list: &mut List, host: &HostUse) {
    for &(stall, nanos) in &host.stall_nanos {
        list.add(
            names::STALL_TIME,
            [(REASON, stall.word())],
            Value::seconds(nanos),
        );
    }
    for (metric, ratio) in [
        (names::CORES_USED, host.cores_used),
        (names::CORES_ALLOWED, host.cores_allowed),
        (names::HOST_MEMORY_USED, host.bytes_used),
        (names::HOST_MEMORY_ALLOWED, host.bytes_allowed),
    ] {
        if let Some(ratio) = ratio {
            list.add(metric, [], ratio.into());
        }
    }
}

fn add_calls<'a>(list: &mut List<'a>, totals: &'a WorkloadTotals) {
    let same_operation =
        |a: &(_, CallKind, _), b: &(_, CallKind, _)| a.0 == b.0 && a.1.operation == b.1.operation;
    for calls in totals.calls.chunk_by(same_operation) {
        let (gpu, kind, _) = &calls[0];
        let labels = gpu
            .iter()
            .map(|gpu| (GPU, &**gpu))
            .chain([(OPERATION, kind.operation)]);
        let mut all = Durations::default();
        for (_, kind, durations) in calls {
            let error = kind.error.map(|error| (ERROR_TYPE, error));
            list.add(
                names::DRIVER_CALLS,
                labels.clone().chain(error),
                Value::Integer(durations.count()),
            );
            all += *durations;
        }
        list.add(names::DRIVER_DURATION, labels, Value::Durations(all));
    }
}
