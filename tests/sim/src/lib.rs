//! A simulated NVIDIA driver with real workloads on it, which knows the truth of each run.
//!
//! A [`Scenario`] says what happens. A [`Simulation`] serves the device files and installs the NVML
//! library under a driver root, runs the workloads as real processes in real cgroups, and returns
//! the [`Truth`]. It needs root.
//!
//! The driver learns who holds a GPU from the ioctls alone. Kernel launches bypass the real
//! driver too, so how busy a context is comes from the scenario.

mod abi;
mod cast;
mod cgroups;
mod devices;
mod driver;
mod hardware;
mod installation;
pub mod janitor;
mod outcome;
mod process;
pub mod program;
pub mod recording;
pub mod scenario;
mod simulation;
mod symbols;
mod sysfs;
pub mod truth;

pub use devices::Devices;
pub use recording::Recording;
pub use scenario::Scenario;
pub use simulation::{GpuNames, Parts, Simulation};
pub use truth::Truth;
