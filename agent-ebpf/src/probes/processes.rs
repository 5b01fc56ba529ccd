//! Reports a process's first call to the driver and, from then on, its execs and its exit.

use aya_ebpf::{Global, bindings::BPF_NOEXIST};
use core::mem::offset_of;
use gpuledger_ebpf::{Contact, Header, NANOS_PER_TICK, Name, Process, kind, loss};

use crate::{
    cgroups::{self, PATHS_CAPACITY, Paths},
    kernel::{self, Address, constant},
    maps::{self, CONTACT, EVENTS, PROCESSES, count_loss, send},
};

#[unsafe(no_mangle)]
static AGENT_PID: Global<u32> = Global::new(0);

/// Room for what is too large for the BPF stack. The record is sent from `header` on.
#[repr(C)]
pub struct ContactBuffer {
    process: Process,
    header: Header,
    contact: Contact,
    paths: Paths,
}

/// The start time of the calling process, which is announced if it is new.
/// `None` for the agent's children.
#[inline(always)]
pub fn contact(task: Address) -> Option<u64> {
    let leader = task.follow(constant!(task_leader))?;
    let start_ticks = start_ticks(leader)?;
    match watched_since() {
        Some(known) if known == start_ticks => return Some(start_ticks),
        // The pid's last owner left unnoticed.
        Some(_) => drop(PROCESSES.remove(kernel::current_pid())),
        None => {}
    }
    let parent = leader.follow(constant!(task_parent))?;
    if parent.read::<u32>(constant!(task_tgid))? == AGENT_PID.load() {
        return None;
    }
    announce(task, leader, start_ticks);
    Some(start_ticks)
}

#[inline(never)]
fn announce(task: Address, leader: Address, start_ticks: u64) -> Option<()> {
    // SAFETY: the buffer is this CPU's, and the kernel never nests a program within itself.
    let buffer = unsafe { &mut *CONTACT.get_ptr_mut(0)? };
    buffer.header = maps::header(kind::CONTACT, start_ticks);
    buffer.contact.name = leader.read(constant!(task_name))?;
    cgroups::capture(task, &mut buffer.contact, &mut buffer.paths);

    let fixed = offset_of!(ContactBuffer, paths) - offset_of!(ContactBuffer, header);
    let length = fixed + buffer.paths.used().min(PATHS_CAPACITY);
    // SAFETY: header, contact and the paths' bytes are adjacent, initialised and in the buffer.
    let record = unsafe {
        let start = (&raw const *buffer).byte_add(offset_of!(ContactBuffer, header));
        core::slice::from_raw_parts(start.cast::<u8>(), length)
    };
    if EVENTS.output::<[u8]>(record, 0).is_err() {
        // Left out of the map, the process is announced again at its next call.
        count_loss(loss::EVENTS);
        return None;
    }
    buffer.process.start_ticks = start_ticks;
    #[expect(
        clippy::needless_borrows_for_generic_args,
        reason = "a copy would go on the small BPF stack"
    )]
    let inserted = PROCESSES.insert(kernel::current_pid(), &buffer.process, BPF_NOEXIST.into());
    if inserted.is_err() && watched_since().is_none() {
        count_loss(loss::PROCESSES);
    }
    Some(())
}

#[inline(always)]
pub fn exec() -> Option<()> {
    watched_since()?;
    // After an exec the caller is the only thread, and the leader.
    let task = Address::current_task();
    let name: Name = task.read(constant!(task_name))?;
    send(kind::EXEC, start_ticks(task)?, name).then_some(())
}

#[inline(always)]
pub fn exit() -> Option<()> {
    const SIGNAL_GROUP_EXIT: u32 = 0x4;

    watched_since()?;
    let task = Address::current_task();
    let signal = task.follow(constant!(task_signal))?;
    if signal.read::<u32>(constant!(signal_live))? != 0 {
        return None;
    }
    // Several dying threads can see none left alive; the one that removes the entry reports.
    PROCESSES.remove(kernel::current_pid()).ok()?;
    let leader = task.follow(constant!(task_leader))?;
    // The status that wait(2) gives the parent.
    let status: u32 = if signal.read::<u32>(constant!(signal_flags))? & SIGNAL_GROUP_EXIT != 0 {
        signal.read(constant!(signal_exit_code))?
    } else {
        leader.read(constant!(task_exit_code))?
    };
    send(kind::EXIT, start_ticks(leader)?, status).then_some(())
}

#[inline(always)]
fn watched_since() -> Option<u64> {
    // SAFETY: the value is copied at once, and any eight bytes are a valid one.
    unsafe { PROCESSES.get(kernel::current_pid()) }.map(|process| process.start_ticks)
}

#[inline(always)]
fn start_ticks(leader: Address) -> Option<u64> {
    Some(leader.read::<u64>(constant!(task_start))? / NANOS_PER_TICK)
}
