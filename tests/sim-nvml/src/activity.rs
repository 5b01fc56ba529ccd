//! What a card that is busy all the time does. Each figure falls in proportion to busy time.

/// GPM metric 2, as a share. Metric 1 is the busy share itself.
pub const SM: f64 = 0.8;
/// GPM metric 3.
pub const OCCUPANCY: f64 = 0.5;
/// GPM metric 5.
pub const TENSOR: f64 = 0.3;
/// GPM metric 10, and the samples' memory utilization.
pub const DRAM: f64 = 0.4;
/// GPM metric 20, and `nvmlDeviceGetPcieThroughput`, whose KB are taken to be KiB.
pub const PCIE_TX_MIB_PER_SECOND: f64 = 1000.0;
/// GPM metric 21, likewise.
pub const PCIE_RX_MIB_PER_SECOND: f64 = 3000.0;
