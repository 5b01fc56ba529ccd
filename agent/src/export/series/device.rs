//! A GPU's series, and for each metric that it lacks, the reason.

use std::collections::BTreeMap;

use super::{List, Series, Value, of_instance, vitals};
use crate::{
    export::{
        catalogue::{self as names, GPU, Metric, REASON, TASK, joules},
        words::Word,
    },
    ledger::{Balance, DeviceTotals, InstanceTotals, Ratio},
    observation::{Absence, Activity, Known},
};

pub type Label<'a> = (&'static str, &'a str);

pub const OF_TYPE: Label = ("hw.type", "gpu");
pub const SENSOR: &str = "hw.sensor_location";

/// Adds one GPU's series.
pub struct Device<'l, 'a> {
    list: &'l mut List<'a>,
    totals: &'a DeviceTotals,
    /// By metric: why none of its series is known.
    absent: BTreeMap<&'static str, Option<Absence>>,
}

pub fn add<'a>(list: &mut List<'a>, totals: &'a DeviceTotals) {
    let mut device = Device {
        list,
        totals,
        absent: BTreeMap::new(),
    };
    device.add_description();
    device.add_books();
    device.add_gauges();
    totals
        .instances
        .iter()
        .for_each(|instance| device.add_instance(instance));
    vitals::add(&mut device, totals);
    for (metric, why) in std::mem::take(&mut device.absent) {
        if let Some(why) = why {
            device.add(
                names::UNAVAILABLE,
                &[("gpuledger.metric", metric), (REASON, why.word())],
                Value::Integer(1),
            );
        }
    }
}

impl<'a> Device<'_, 'a> {
    pub fn add(
        &mut self,
        metric: &'static Metric,
        more: &[Label<'a>],
        value: Value,
    ) -> &mut Series<'a> {
        let gpu = &self.totals.gpu;
        let model = gpu
            .model
            .as_deref()
            .filter(|_| metric.name.starts_with("hw."));
        let labels = [(GPU, &*gpu.uuid)]
            .into_iter()
            .chain(model.map(|model| ("hw.model", model)));
        self.list
            .add(metric, labels.chain(more.iter().copied()), value)
    }

    /// A counter keeps its value while it is unknown, so only this says that it has stopped.
    pub fn note<T>(&mut self, metric: &'static Metric, state: &Known<T>) {
        let why = state.as_ref().err().copied();
        let absent = self.absent.entry(metric.name).or_insert(why);
        *absent = why.and(*absent);
    }

    pub fn show(
        &mut self,
        metric: &'static Metric,
        more: &[Label<'a>],
        value: Known<Value>,
    ) -> Option<&mut Series<'a>> {
        self.note(metric, &value);
        Some(self.add(metric, more, value.ok()?))
    }

    fn add_description(&mut self) {
        let DeviceTotals { gpu, mode, .. } = self.totals;
        self.add(
            names::DEVICE_INFO,
            &[("hw.vendor", "NVIDIA")],
            Value::Integer(1),
        )
        .with("hw.model", gpu.model.as_ref())
        .with("hw.driver_version", gpu.driver_version.as_ref())
        .with("gpuledger.device.index", gpu.index)
        .with("gpuledger.device.minor", gpu.minor)
        .with("gpuledger.device.pci_address", gpu.pci)
        .with(
            "gpuledger.device.numa_node",
            gpu.numa_node.as_ref().map(|node| node.id),
        )
        .with("gpuledger.device.mode", mode.map(Word::word));
    }

    fn add_books(&mut self) {
        let totals = self.totals;
        if let Some(busy) = &totals.busy_nanos {
            self.add(names::DEVICE_BUSY_TIME, &[], Value::seconds(busy.total));
            self.add_remainders(
                busy,
                names::ENDED_BUSY_TIME,
                names::UNATTRIBUTED_BUSY_TIME,
                Value::seconds,
            );
        }
        if let Some(energy) = &totals.energy_microjoules {
            let unit = |amount| Value::Real(joules(amount));
            self.add(names::HW_ENERGY, &[OF_TYPE], unit(energy.total));
            self.add_remainders(
                energy,
                names::ENDED_ENERGY,
                names::UNATTRIBUTED_ENERGY,
                unit,
            );
        }
        self.add(
            names::OBSERVED_TIME,
            &[],
            Value::seconds(totals.wall_nanos.total),
        );
        self.add(
            names::UNBILLED_TIME,
            &[],
            Value::seconds(totals.wall_nanos.unbilled),
        );
        self.add(
            names::ENDED_SHARE_TIME,
            &[],
            Value::seconds(totals.wall_nanos.ended),
        );

        self.note(names::DEVICE_BUSY_TIME, &totals.utilization);
        self.note(names::HW_ENERGY, &totals.gauges.energy_millijoules);
        self.note(names::HW_ENERGY, &totals.gauges.power_milliwatts);
        self.note(names::BUSY_TIME, &totals.workload_busy);
        self.note(names::IDLE_TIME, &totals.utilization);
        self.note(names::MEMORY_USAGE, &totals.workload_memory);
        self.note(names::SHARE_TIME, &totals.workload_share);
    }

    fn add_remainders(
        &mut self,
        balance: &Balance,
        ended: &'static Metric,
        unattributed: &'static Metric,
        unit: fn(u64) -> Value,
    ) {
        self.add(ended, &[], unit(balance.ended));
        for (&why, &amount) in &balance.unattributed {
            self.add(unattributed, &[(REASON, why.word())], unit(amount));
        }
    }

    fn add_gauges(&mut self) {
        let DeviceTotals {
            gauges,
            utilization,
            activity,
            ..
        } = self.totals;
        if let Some(utilization) = utilization.transpose() {
            self.show(
                names::HW_UTILIZATION,
                &[(TASK, "general")],
                utilization.map(Value::from),
            );
        }
        self.show(
            names::HW_POWER,
            &[OF_TYPE],
            gauges
                .power_milliwatts
                .map(|power| Value::divided(power, 1e3)),
        );
        self.show(
            names::HW_TEMPERATURE,
            &[(SENSOR, "gpu")],
            gauges
                .temperature_celsius
                .map(|degrees| Value::Real(degrees.into())),
        );
        self.show(
            names::DEVICE_MEMORY_BANDWIDTH,
            &[],
            gauges
                .memory_percent
                .map(|percent| Value::divided(percent, 100.0)),
        );

        let memory = gauges.memory;
        let reserved = memory.and_then(|memory| memory.reserved_bytes.ok_or(Absence::NotSupported));
        for (metric, bytes) in [
            (
                names::HW_MEMORY_USAGE,
                memory.map(|memory| memory.used_bytes),
            ),
            (
                names::HW_MEMORY_LIMIT,
                memory.map(|memory| memory.total_bytes),
            ),
            (names::MEMORY_FREE, memory.map(|memory| memory.free_bytes)),
            (names::MEMORY_RESERVED, reserved),
        ] {
            self.show(metric, &[], bytes.map(Value::Integer));
        }
        let full = memory.and_then(|memory| {
            Ratio::new(memory.used_bytes, memory.total_bytes).ok_or(Absence::Failed)
        });
        self.show(names::HW_MEMORY_UTILIZATION, &[], full.map(Value::from));

        for &(activity, ratio) in activity {
            let metric = match activity {
                Activity::Engine => names::ENGINE_ACTIVITY,
                Activity::Sm => names::DEVICE_SM_ACTIVITY,
                Activity::Occupancy => names::DEVICE_SM_OCCUPANCY,
                Activity::Tensor => names::DEVICE_TENSOR_ACTIVITY,
                Activity::Dram => names::DEVICE_DRAM_ACTIVITY,
            };
            self.show(metric, &[], ratio.map(Value::from));
            if let (Activity::Engine, Err(_)) = (activity, ratio) {
                self.note(names::HW_IO, &ratio);
            }
        }
    }

    fn add_instance(
        &mut self,
        InstanceTotals {
            instance,
            memory,
            activity,
        }: &'a InstanceTotals,
    ) {
        let labels @ [uuid, profile] = of_instance(instance);
        let size = Value::divided(instance.slices, instance.card_slices.max(1).into());
        self.add(names::MIG_SIZE, &labels, size)
            .with("gpuledger.mig.instance", Some(instance.id));
        self.show(
            names::MIG_MEMORY_USAGE,
            &labels,
            memory.map(|memory| Value::Integer(memory.used_bytes)),
        );
        self.show(
            names::MIG_MEMORY_LIMIT,
            &labels,
            memory.map(|memory| Value::Integer(memory.total_bytes)),
        );
        for &(activity, ratio) in activity {
            self.show(
                names::MIG_ACTIVITY,
                &[uuid, profile, ("gpuledger.activity", activity.word())],
                ratio.map(Value::from),
            );
        }
    }
}
