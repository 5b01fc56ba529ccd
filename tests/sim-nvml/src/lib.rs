//! The simulator's `libnvidia-ml.so.1`: NVML's C interface, quirks included.
//!
//! The simulator writes the GPUs' state to a [`board`], and this library reads it from beside its
//! own file. The C types are written from `nvml.h`, not taken from the bindings that the agent uses.

pub mod activity;
pub mod bell;
pub mod board;
pub mod calls;
mod device;
mod events;
mod ffi;
mod fields;
mod gauges;
mod gpm;
mod mig;
mod processes;
mod sampling;
mod session;
mod system;
pub mod values;
mod vgpu;
