//! Which series a snapshot holds, with their attributes and values.

use std::borrow::Cow;

use super::{
    Report,
    catalogue::{
        self as names, ATTRIBUTION, ERROR_TYPE, GPU, Metric, OPERATION, REASON, joules, seconds,
    },
};
use crate::{
    ledger::{Balance, DeviceTotals, GpuUse, Utilization, WorkloadTotals},
    observation::{Absence, Durations, Gpu, Known, nanos},
};

pub type Labels<'a> = Vec<(&'static str, Cow<'a, str>)>;

pub struct Series<'a> {
    pub metric: &'static Metric,
    pub labels: Labels<'a>,
    pub value: Value,
}

#[derive(Clone, Copy)]
pub enum Value {
    Integer(u64),
    Real(f64),
    Durations(Durations),
}

#[derive(Default)]
struct List<'a>(Vec<Series<'a>>);

impl<'a> List<'a> {
    fn add(
        &mut self,
        metric: &'static Metric,
        labels: impl IntoIterator<Item = (&'static str, &'a str)>,
        value: Value,
    ) {
        let labels = labels
            .into_iter()
            .map(|(key, value)| (key, value.into()))
            .collect();
        self.0.push(Series {
            metric,
            labels,
            value,
        });
    }

    /// One metric's points must be together, and each keeps its place among them.
    fn by_metric(mut self) -> Vec<Series<'a>> {
        self.0.sort_by_cached_key(|series| series.metric.name);
        self.0
    }
}

const GENERAL_TASK: (&str, &str) = ("hw.gpu.task", "general");

fn ratio(
    Utilization {
        busy_nanos,
        window_nanos,
    }: Utilization,
) -> Value {
    Value::Real(busy_nanos as f64 / window_nanos as f64)
}

pub fn of_workload(totals: &WorkloadTotals) -> Vec<Series<'_>> {
    let mut list = List::default();
    for used in &totals.gpus {
        add_gpu_use(&mut list, used);
    }
    let same_operation = |a: &(_, crate::observation::CallKind, _),
                          b: &(_, crate::observation::CallKind, _)| {
        a.0 == b.0 && a.1.operation == b.1.operation
    };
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
    list.by_metric()
}

fn add_gpu_use<'a>(list: &mut List<'a>, used: &'a GpuUse) {
    let gpu = (GPU, &*used.gpu);
    for (&method, &busy) in &used.busy_nanos {
        list.add(
            names::BUSY_TIME,
            [gpu, (ATTRIBUTION, names::method(method))],
            Value::Real(seconds(busy)),
        );
    }
    for (&method, &energy) in &used.energy_microjoules {
        list.add(
            names::ENERGY,
            [gpu, (ATTRIBUTION, names::method(method))],
            Value::Real(joules(energy)),
        );
    }
    list.add(
        names::HELD_TIME,
        [gpu],
        Value::Real(seconds(nanos(used.held))),
    );
    list.add(
        names::PROCESSES,
        [gpu],
        Value::Integer(used.processes.into()),
    );
    if let Some(utilization) = used.utilization {
        list.add(names::UTILIZATION, [gpu, GENERAL_TASK], ratio(utilization));
    }
    if let Some(bytes) = used.memory_bytes {
        list.add(names::MEMORY_USAGE, [gpu], Value::Integer(bytes));
    }
}

pub fn of_host(report: &Report) -> Vec<Series<'_>> {
    let mut list = List::default();
    for device in &report.snapshot.devices {
        add_description(&mut list, &device.gpu);
        add_device(&mut list, device);
    }

    let Report {
        snapshot,
        health,
        destinations,
        ..
    } = report;
    for &(source, problem) in &health.sources {
        let labels = [("gpuledger.source", source)]
            .into_iter()
            .chain(problem.map(|why| (REASON, why)));
        list.add(
            names::SOURCE_UP,
            labels,
            Value::Integer(problem.is_none().into()),
        );
    }
    let ledger = [
        ("observation", snapshot.dropped.observations),
        ("workload_history", snapshot.dropped.histories),
    ];
    for (item, count) in health.dropped.iter().copied().chain(ledger) {
        list.add(
            names::DROPPED,
            [("gpuledger.item", item)],
            Value::Integer(count),
        );
    }
    list.add(
        names::NVML_RESTARTS,
        [],
        Value::Integer(health.nvml_restarts),
    );
    list.add(
        names::NVML_UNREADABLE,
        [],
        Value::Integer(health.unreadable_gpus),
    );
    for (name, stats) in destinations {
        let destination = ("gpuledger.destination", *name);
        for (item, count) in stats.dropped.by_item() {
            list.add(
                names::DROPPED,
                [("gpuledger.item", item), destination],
                Value::Integer(count),
            );
        }
        list.add(
            names::OUTBOX_SIZE,
            [destination],
            Value::Integer(stats.bytes as u64),
        );
        list.add(
            names::EXPORT_FAILURES,
            [destination],
            Value::Integer(stats.failures),
        );
    }
    list.by_metric()
}

fn add_description<'a>(list: &mut List<'a>, gpu: &'a Gpu) {
    let number = |number: Option<u32>| number.map(|number| number.to_string().into());
    let labels: [(_, Option<Cow<str>>); 7] = [
        (GPU, Some((*gpu.uuid).into())),
        ("hw.vendor", Some("NVIDIA".into())),
        ("hw.model", gpu.model.as_deref().map(Cow::from)),
        (
            "hw.driver_version",
            gpu.driver_version.as_deref().map(Cow::from),
        ),
        ("gpuledger.device.index", number(gpu.index)),
        ("gpuledger.device.minor", number(gpu.minor)),
        (
            "gpuledger.device.pci_address",
            gpu.pci.map(|pci| {
                format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device).into()
            }),
        ),
    ];
    let labels = labels
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
        .collect();
    list.0.push(Series {
        metric: names::DEVICE_INFO,
        labels,
        value: Value::Integer(1),
    });
}

fn add_device<'a>(list: &mut List<'a>, device: &'a DeviceTotals) {
    let gpu = (GPU, &*device.gpu.uuid);
    let model = device.gpu.model.as_deref().map(|model| ("hw.model", model));
    let hardware =
        |more: Option<(&'static str, &'static str)>| [Some(gpu), model, more].into_iter().flatten();
    let of_type = Some(("hw.type", "gpu"));

    let mut add_remainders = |balance: &Balance, ended, unattributed, unit: fn(u64) -> f64| {
        list.add(ended, [gpu], Value::Real(unit(balance.ended)));
        for (&why, &amount) in &balance.unattributed {
            list.add(
                unattributed,
                [gpu, (REASON, names::remainder(why))],
                Value::Real(unit(amount)),
            );
        }
        Value::Real(unit(balance.total))
    };
    let busy = device.busy_nanos.as_ref().map(|busy| {
        add_remainders(
            busy,
            names::ENDED_BUSY_TIME,
            names::UNATTRIBUTED_BUSY_TIME,
            seconds,
        )
    });
    let energy = device.energy_microjoules.as_ref().map(|energy| {
        add_remainders(
            energy,
            names::ENDED_ENERGY,
            names::UNATTRIBUTED_ENERGY,
            joules,
        )
    });
    if let Some(busy) = busy {
        list.add(names::DEVICE_BUSY_TIME, [gpu], busy);
    }
    if let Some(energy) = energy {
        list.add(names::HW_ENERGY, hardware(of_type), energy);
    }

    let gauges = &device.gauges;
    let memory = gauges.memory.and_then(|memory| {
        if memory.total_bytes > 0 {
            Ok(memory)
        } else {
            Err(Absence::Failed)
        }
    });
    let shown: [(_, _, Known<Option<Value>>); 6] = [
        (
            names::HW_UTILIZATION,
            Some(GENERAL_TASK),
            device.utilization.map(|known| known.map(ratio)),
        ),
        (
            names::HW_POWER,
            of_type,
            gauges
                .power_milliwatts
                .map(|power| Some(Value::Real(f64::from(power) / 1e3))),
        ),
        (
            names::HW_TEMPERATURE,
            Some(("hw.sensor_location", "gpu")),
            gauges
                .temperature_celsius
                .map(|degrees| Some(Value::Real(degrees.into()))),
        ),
        (
            names::HW_MEMORY_USAGE,
            None,
            memory.map(|memory| Some(Value::Integer(memory.used_bytes))),
        ),
        (
            names::HW_MEMORY_LIMIT,
            None,
            memory.map(|memory| Some(Value::Integer(memory.total_bytes))),
        ),
        (
            names::HW_MEMORY_UTILIZATION,
            None,
            memory.map(|memory| {
                Some(Value::Real(
                    memory.used_bytes as f64 / memory.total_bytes as f64,
                ))
            }),
        ),
    ];
    // A counter keeps its value while it is unknown, so only this says that it has stopped.
    let mut absent = vec![
        (names::DEVICE_BUSY_TIME, device.utilization.err()),
        (
            names::HW_ENERGY,
            gauges
                .power_milliwatts
                .err()
                .and(gauges.energy_millijoules.err()),
        ),
        (
            names::BUSY_TIME,
            device.utilization.err().or(device.process_weights.err()),
        ),
        (names::MEMORY_USAGE, device.process_list.err()),
    ];
    for (metric, more, value) in shown {
        if let Ok(Some(value)) = value {
            list.add(metric, hardware(more), value);
        }
        absent.push((metric, value.err()));
    }
    for (metric, why) in absent
        .into_iter()
        .filter_map(|(metric, why)| Some((metric, why?)))
    {
        let labels = [
            gpu,
            ("gpuledger.metric", metric.name),
            (REASON, names::absence(why)),
        ];
        list.add(names::UNAVAILABLE, labels, Value::Integer(1));
    }
}
