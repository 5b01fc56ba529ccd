//! The simulator's `libnvidia-ml.so.1`: NVML's C interface, quirks included.
//!
//! The simulator writes the GPUs' state to a [`board`], and this library reads it from beside its
//! own file. The C types are written from `nvml.h`, not taken from the bindings that the agent uses.

pub mod board;
pub mod calls;
mod device;
mod ffi;
mod processes;
mod sampling;
mod session;
mod system;
