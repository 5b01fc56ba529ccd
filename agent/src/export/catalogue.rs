//! Every metric's name, unit and meaning, and the names of our own attributes.
//! All of these are public: add to them, but change none.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instrument {
    Counter,
    UpDownCounter,
    Gauge,
    Histogram,
}

impl Instrument {
    pub fn accumulates(self) -> bool {
        matches!(self, Self::Counter | Self::Histogram)
    }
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
    SHARE_TIME: Counter "gpuledger.workload.share.time" "s"
        "GPU-seconds to bill: the workload's part of the card's wall time";
    ASSIGNED_TIME: Counter "gpuledger.workload.assigned.time" "s"
        "Wall time for which a scheduler gave the workload the GPU, used or not";
    ASSIGNMENT: Gauge "gpuledger.workload.assignment" "{device}"
        "Always 1; its attribute says what claim the workload has on the GPU";
    UNASSIGNED_USES: Counter "gpuledger.workload.unassigned_uses" "{event}"
        "Times that the workload was found on a GPU that it had not been given";
    IDLE_TIME: Counter "gpuledger.workload.idle.time" "s"
        "The part of held time spent in long stretches without work";
    IDLE_DURATION: Gauge "gpuledger.workload.idle.duration" "s"
        "Time since the workload's last work on a GPU that it holds";
    MEMORY_TIME: Counter "gpuledger.workload.memory.time" "By.s"
        "GPU memory, summed over the time that it was held";
    MEMORY_BANDWIDTH: Gauge "gpuledger.workload.memory.bandwidth.utilization" "1"
        "Fraction of the time in which the workload read or wrote GPU memory";
    SM_ACTIVITY: Gauge "gpuledger.workload.sm.activity" "1"
        "Fraction of the SMs at work, while the workload is alone";
    SM_OCCUPANCY: Gauge "gpuledger.workload.sm.occupancy" "1"
        "Active warps as a fraction of the most, while the workload is alone";
    TENSOR_ACTIVITY: Gauge "gpuledger.workload.tensor.activity" "1"
        "Fraction of the time in tensor operations, while the workload is alone";
    DRAM_ACTIVITY: Gauge "gpuledger.workload.dram.activity" "1"
        "Fraction of the memory's bandwidth used, while the workload is alone";
    THROTTLE_TIME: Counter "gpuledger.workload.throttle.time" "s"
        "Time for which the GPU was throttled while the workload held it";
    STALL_TIME: Counter "gpuledger.workload.stall.time" "s"
        "Time for which the workload's cgroup was throttled or under pressure";
    CORES_USED: Gauge "gpuledger.workload.per_gpu.cpu.usage" "{cpu}"
        "CPU cores in use, per GPU held";
    CORES_ALLOWED: Gauge "gpuledger.workload.per_gpu.cpu.limit" "{cpu}"
        "CPU cores that quota and affinity allow, per GPU held";
    HOST_MEMORY_USED: Gauge "gpuledger.workload.per_gpu.host_memory.usage" "By"
        "Host memory in use, per GPU held";
    HOST_MEMORY_ALLOWED: Gauge "gpuledger.workload.per_gpu.host_memory.limit" "By"
        "Host memory allowed, per GPU held";
    LOCAL_CPUS: Gauge "gpuledger.workload.numa.cpu.locality" "1"
        "Fraction of the workload's CPUs that are on the GPU's NUMA node";
    LOCAL_MEMORY: Gauge "gpuledger.workload.numa.memory.locality" "1"
        "Fraction of the workload's host memory that is on the GPU's NUMA node";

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
        "Temperature of the GPU's die or memory";
    HW_UTILIZATION: Gauge "hw.gpu.utilization" "1"
        "The GPU's busy time as a fraction of the time since the last export";
    HW_MEMORY_USAGE: UpDownCounter "hw.gpu.memory.usage" "By"
        "GPU memory in use";
    HW_MEMORY_LIMIT: UpDownCounter "hw.gpu.memory.limit" "By"
        "Size of the GPU's memory";
    HW_MEMORY_UTILIZATION: Gauge "hw.gpu.memory.utilization" "1"
        "GPU memory in use as a fraction of its size";
    OBSERVED_TIME: Counter "gpuledger.device.observed.time" "s"
        "Wall time for which the agent has known the GPU";
    UNBILLED_TIME: Counter "gpuledger.device.unbilled.time" "s"
        "Wall time that is in no workload's share";
    ENDED_SHARE_TIME: Counter "gpuledger.device.ended.share.time" "s"
        "The shares of workloads that have left the export";
    MEMORY_FREE: UpDownCounter "gpuledger.device.memory.free" "By"
        "GPU memory that can still be allocated";
    MEMORY_RESERVED: UpDownCounter "gpuledger.device.memory.reserved" "By"
        "GPU memory that the driver keeps for itself";
    DEVICE_MEMORY_BANDWIDTH: Gauge "gpuledger.device.memory.bandwidth.utilization" "1"
        "Fraction of the time in which GPU memory was read or written";
    ENGINE_ACTIVITY: Gauge "gpuledger.device.engine.activity" "1"
        "Fraction of the time that the GPU was executing, by GPM";
    DEVICE_SM_ACTIVITY: Gauge "gpuledger.device.sm.activity" "1"
        "Fraction of the SMs at work";
    DEVICE_SM_OCCUPANCY: Gauge "gpuledger.device.sm.occupancy" "1"
        "Active warps as a fraction of the most";
    DEVICE_TENSOR_ACTIVITY: Gauge "gpuledger.device.tensor.activity" "1"
        "Fraction of the time in tensor operations";
    DEVICE_DRAM_ACTIVITY: Gauge "gpuledger.device.dram.activity" "1"
        "Fraction of the memory's bandwidth used";
    MIG_SIZE: Gauge "gpuledger.device.mig.size" "1"
        "A MIG instance's slices as a fraction of the card's";
    MIG_ACTIVITY: Gauge "gpuledger.device.mig.activity" "1"
        "What GPM measures on a MIG instance, as a fraction of that instance";
    MIG_MEMORY_USAGE: UpDownCounter "gpuledger.device.mig.memory.usage" "By"
        "A MIG instance's memory in use";
    MIG_MEMORY_LIMIT: UpDownCounter "gpuledger.device.mig.memory.limit" "By"
        "Size of a MIG instance's memory";

    CLOCK: Gauge "gpuledger.device.clock.frequency" "Hz"
        "The present frequency of a clock";
    THROTTLED: Gauge "gpuledger.device.throttled" "{reason}"
        "1 while the clocks are held down for this reason";
    DEVICE_THROTTLE_TIME: Counter "gpuledger.device.throttle.time" "s"
        "Time for which the clocks were held down";
    POWER_LIMIT: Gauge "gpuledger.device.power.limit" "W"
        "The power limit in force";
    HW_ERRORS: Counter "hw.errors" "{error}"
        "ECC errors since the agent started";
    LIFETIME_ECC_ERRORS: Gauge "gpuledger.device.ecc.lifetime_errors" "{error}"
        "ECC errors over the card's life";
    REMAPPED_ROWS: Gauge "gpuledger.device.remap.rows" "{row}"
        "Memory rows that have been replaced by spares";
    REMAP_PENDING: Gauge "gpuledger.device.remap.pending" "{device}"
        "1 if a row waits for a reset to be replaced";
    REMAP_FAILED: Gauge "gpuledger.device.remap.failed" "{device}"
        "1 if a row could not be replaced";
    XIDS: Counter "gpuledger.device.xid.errors" "{error}"
        "Xid errors that NVML delivered";
    PCIE_GENERATION: Gauge "gpuledger.device.pcie.generation" "{generation}"
        "The PCIe link's present generation";
    PCIE_MAX_GENERATION: Gauge "gpuledger.device.pcie.max_generation" "{generation}"
        "The highest generation that card and slot allow";
    PCIE_WIDTH: Gauge "gpuledger.device.pcie.width" "{lane}"
        "The PCIe link's present width";
    PCIE_MAX_WIDTH: Gauge "gpuledger.device.pcie.max_width" "{lane}"
        "The greatest width that card and slot allow";
    PCIE_REPLAYS: Counter "gpuledger.device.pcie.replays" "{replay}"
        "PCIe packets that were sent again";
    PCIE_DEGRADATIONS: Counter "gpuledger.device.pcie.degradations" "{event}"
        "Times that the PCIe link was found narrowed while the card worked";
    PCIE_THROUGHPUT: Gauge "gpuledger.device.pcie.throughput" "By/s"
        "PCIe traffic at the last slow read";
    HW_IO: Counter "hw.gpu.io" "By"
        "PCIe traffic, by GPM";
    NVLINK_UP: Gauge "gpuledger.device.nvlink.up" "{link}"
        "1 if the NVLink is active";
    NVLINK_IO: Counter "gpuledger.device.nvlink.io" "By"
        "Data carried by an NVLink";
    NVLINK_ERRORS: Counter "gpuledger.device.nvlink.errors" "{error}"
        "Errors on an NVLink";
    LICENSED: Gauge "gpuledger.device.vgpu.licensed" "{device}"
        "1 if this guest's vGPU has its licence";
    RDMA_UP: Gauge "gpuledger.rdma.up" "{port}"
        "1 if the InfiniBand or RoCE port is active";
    RDMA_IO: Counter "gpuledger.rdma.io" "By"
        "Data carried by an InfiniBand or RoCE port";
    RDMA_ERRORS: Counter "gpuledger.rdma.errors" "{error}"
        "Errors on an InfiniBand or RoCE port";

    SOURCE_UP: Gauge "gpuledger.agent.source.up" "{source}"
        "1 if the source works, else 0 with the reason";
    SOURCE_FAILURES: Counter "gpuledger.agent.source.failures" "{request}"
        "Requests to a runtime or the kubelet that failed";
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
pub const STANDING: &str = "gpuledger.assignment";
pub const TASK: &str = "hw.gpu.task";
pub const DIRECTION: &str = "network.io.direction";
pub const MIG_UUID: &str = "gpuledger.mig.uuid";
pub const MIG_PROFILE: &str = "gpuledger.mig.profile";
pub const ERROR_TYPE: &str = "error.type";

pub fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

pub fn joules(microjoules: u64) -> f64 {
    microjoules as f64 / 1e6
}

pub fn byte_seconds(kibibyte_seconds: u64) -> f64 {
    kibibyte_seconds as f64 * 1024.0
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
