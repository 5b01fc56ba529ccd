//! Hooks: the raw tracepoints `sys_enter`, `sys_exit`, `sched_process_exec`, `sched_process_exit`.
//! Yields: counts and durations of ioctls on NVIDIA's files, in a map, and a ring buffer record
//! for a process's first call, its contexts, an exec and its exit.
//!
//! The probes only read: they change no argument, result or memory of a process.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has no other atomic add")]

mod calls;
mod cgroups;
mod contexts;
mod kernel;
mod maps;
mod processes;

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};

#[raw_tracepoint(tracepoint = "sys_enter")]
pub fn sys_enter(context: RawTracePointContext) -> i32 {
    if context.arg::<u64>(1) == u64::from(kernel::constant!(ioctl_syscall)) {
        calls::enter(kernel::Address(context.arg(0)));
    }
    0
}

#[raw_tracepoint(tracepoint = "sys_exit")]
pub fn sys_exit(context: RawTracePointContext) -> i32 {
    let registers = kernel::Address(context.arg(0));
    let syscall = registers.read::<u32>(kernel::constant!(regs_syscall));
    if syscall == Some(kernel::constant!(ioctl_syscall)) {
        calls::exit(context.arg(1));
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
pub fn sched_process_exec(_: RawTracePointContext) -> i32 {
    processes::exec();
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
pub fn sched_process_exit(_: RawTracePointContext) -> i32 {
    processes::exit();
    0
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
