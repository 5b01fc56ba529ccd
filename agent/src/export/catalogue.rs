//! Every metric's name, unit and meaning, and the names of our own attributes and their values.
//! All of these are public: add to them, but change none.

use crate::{
    ledger::{Method, Remainder},
    observation::Absence,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instrument {
    Counter,
    UpDownCounter,
    Gauge,
    Histogram,
}

#[derive(Debug)]
pub struct Metric {
    pub name: &'static str,
    pub instrument: Instrument,
    pub unit: &'static str,
    pub description: &'static str,
}

macro_rules! metrics {
    ($($constant:ident: $instrument:ident $name:literal $unit:literal $description:literal;)*) => {
        $(pub const $constant: &Metric = &Metric {
            name: $name,
            instrument: Instrument::$instrument,
            unit: $unit,
            description: $description,
        };)*
        #[cfg(test)]
        const ALL: &[&Metric] = &[$($constant),*];
    };
}

metrics! {
    BUSY_TIME: Counter "gpuledger.workload.busy.time" "s"
        "The workload's part of the time that the GPU was executing";
    HELD_TIME: Counter "gpuledger.workload.held.time" "s"
        "Wall time with a context on the GPU";
    ENERGY: Counter "gpuledger.workload.energy" "J"
        "The workload's part of the GPU's energy";
    UTILIZATION: Gauge "gpuledger.workload.utilization" "1"
        "Busy time as a fraction of the time since the last export";
    MEMORY_USAGE: UpDownCounter "gpuledger.workload.memory.usage" "By"
        "GPU memory of the workload's processes";
    PROCESSES: UpDownCounter "gpuledger.workload.processes" "{process}"
        "Processes that hold the GPU";
    DRIVER_CALLS: Counter "gpuledger.workload.driver.calls" "{call}"
        "Ioctls on the driver's files";
    DRIVER_DURATION: Histogram "gpuledger.workload.driver.duration" "s"
        "How long those ioctls took";

    DEVICE_INFO: Gauge "gpuledger.device.info" "{device}"
        "Always 1; its attributes describe the GPU";
    DEVICE_BUSY_TIME: Counter "gpuledger.device.busy.time" "s"
        "Time that the GPU was executing";
    UNATTRIBUTED_BUSY_TIME: Counter "gpuledger.device.unattributed.busy.time" "s"
        "Busy time that belongs to no workload";
    UNATTRIBUTED_ENERGY: Counter "gpuledger.device.unattributed.energy" "J"
        "Energy that belongs to no workload";
    ENDED_BUSY_TIME: Counter "gpuledger.device.ended.busy.time" "s"
        "Busy time of workloads that have left the export";
    ENDED_ENERGY: Counter "gpuledger.device.ended.energy" "J"
        "Energy of workloads that have left the export";
    UNAVAILABLE: Gauge "gpuledger.device.unavailable" "{metric}"
        "1 for each metric that the driver cannot tell at present";
    HW_ENERGY: Counter "hw.energy" "J"
        "Energy that the GPU has drawn since the agent started";
    HW_POWER: Gauge "hw.power" "W"
        "Power that the GPU draws";
    HW_TEMPERATURE: Gauge "hw.temperature" "Cel"
        "Temperature of the GPU's die";
    HW_UTILIZATION: Gauge "hw.gpu.utilization" "1"
        "The GPU's busy time as a fraction of the time since the last export";
    HW_MEMORY_USAGE: UpDownCounter "hw.gpu.memory.usage" "By"
        "GPU memory in use";
    HW_MEMORY_LIMIT: UpDownCounter "hw.gpu.memory.limit" "By"
        "Size of the GPU's memory";
    HW_MEMORY_UTILIZATION: Gauge "hw.gpu.memory.utilization" "1"
        "GPU memory in use as a fraction of its size";

    SOURCE_UP: Gauge "gpuledger.agent.source.up" "{source}"
        "1 if the source works, else 0 with the reason";
    DROPPED: Counter "gpuledger.agent.dropped" "{item}"
        "What was lost at a bound, or rejected as impossible";
    NVML_RESTARTS: Counter "gpuledger.agent.nvml.restarts" "{restart}"
        "Times that the NVML child hung or crashed, and was replaced";
    NVML_UNREADABLE: UpDownCounter "gpuledger.agent.nvml.unreadable" "{device}"
        "GPUs that NVML counts but cannot read at present";
    OUTBOX_SIZE: UpDownCounter "gpuledger.agent.outbox.size" "By"
        "Memory taken by what waits to be sent";
    EXPORT_FAILURES: Counter "gpuledger.agent.export.failures" "{request}"
        "Requests that failed or were refused";
}

pub const GPU: &str = "hw.id";
pub const ATTRIBUTION: &str = "gpuledger.attribution";
pub const REASON: &str = "gpuledger.reason";
pub const OPERATION: &str = "gpuledger.driver.operation";
pub const ERROR_TYPE: &str = "error.type";

pub fn method(method: Method) -> &'static str {
    match method {
        Method::Sampled => "sampled",
        Method::Exclusive => "exclusive",
        Method::Estimated => "estimated",
    }
}

pub fn remainder(remainder: Remainder) -> &'static str {
    match remainder {
        Remainder::Idle => "idle",
        Remainder::NoOwner => "no_owner",
        Remainder::UnknownProcess => "unknown_process",
        Remainder::Late => "late",
    }
}

pub fn absence(absence: Absence) -> &'static str {
    match absence {
        Absence::NotSupported => "not_supported",
        Absence::NoPermission => "no_permission",
        Absence::GpuLost => "gpu_lost",
        Absence::Failed => "failed",
        Absence::NoAnswer => "no_answer",
    }
}

pub fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

pub fn joules(microjoules: u64) -> f64 {
    microjoules as f64 / 1e6
}

/// OTLP's integers are signed.
pub fn integer(value: u64) -> i64 {
    i64::try_from(value).unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_has_every_metric_with_its_unit() {
        let manual = include_str!("../../../docs/telemetry.md");
        for metric in super::ALL {
            let row = format!("| `{}` | {} |", metric.name, metric.unit);
            assert!(manual.contains(&row), "docs/telemetry.md lacks: {row}");
        }
    }
}
