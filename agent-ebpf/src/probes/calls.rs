//! Counts and times ioctls on the driver's files.

use aya_ebpf::bindings::BPF_NOEXIST;
use gpuledger_ebpf::{
    CallKey, CallTotals, DURATION_BOUNDS_NANOS, DriverFile, FileId, decoder_slot, failure,
    interface, loss,
};

use crate::{
    contexts,
    kernel::{self, Address, constant},
    maps::{CALLS, DECODERS, FILES, IN_FLIGHT, add, count_loss},
    processes,
};

/// A call between its entry and its exit.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Call {
    pub start_ticks: u64,
    pub argument: u64,
    entered: u64,
    /// [`NO_STATUS`] where the layout is not known.
    status_offset: u32,
    operation: u8,
    minor: u8,
    role: u16,
}

const NO_STATUS: u32 = u32::MAX;

#[inline(always)]
pub fn enter(registers: Address) -> Option<()> {
    let task = Address::current_task();
    let file = driver_file(task, registers.read(constant!(regs_fd))?)?;
    let mut call = Call {
        start_ticks: processes::contact(task)?,
        argument: registers.read(constant!(regs_argument))?,
        entered: 0,
        status_offset: NO_STATUS,
        operation: 0,
        minor: file.minor,
        role: 0,
    };
    decode(&mut call, file, registers.read(constant!(regs_command))?);
    call.entered = kernel::now();
    if IN_FLIGHT.insert(kernel::current_thread(), call, 0).is_err() {
        count_loss(loss::CALLS);
    }
    Some(())
}

#[inline(always)]
pub fn exit(result: i64) -> Option<()> {
    let thread = kernel::current_thread();
    // SAFETY: only this thread writes or removes its entry.
    let call = *unsafe { IN_FLIGHT.get(thread) }?;
    let nanos = kernel::now().wrapping_sub(call.entered);
    IN_FLIGHT.remove(thread).ok()?;

    let status = match call.status_offset {
        NO_STATUS => None,
        offset => kernel::read_user::<u32>(call.argument.wrapping_add(u64::from(offset))),
    };
    let key = CallKey {
        start_ticks: call.start_ticks,
        pid: kernel::current_pid(),
        failure: failure_of(result, status.unwrap_or(0)),
        operation: call.operation,
        minor: call.minor,
    };
    if count(&key, nanos).is_none() {
        count_loss(loss::CALLS);
    }
    if key.failure == failure::NONE && status.is_some() {
        contexts::observe(call.role as u8, &call);
    }
    Some(())
}

#[inline(always)]
fn driver_file(task: Address, fd: u32) -> Option<DriverFile> {
    const FILE_TYPE: u16 = 0o170_000;
    const CHARACTER_DEVICE: u16 = 0o020_000;

    let table = task
        .follow(constant!(task_files))?
        .follow(constant!(files_table))?;
    if fd >= table.read(constant!(table_size))? {
        return None;
    }
    let entries = table.follow(constant!(table_entries))?;
    let file = Address(entries.0.wrapping_add(u64::from(fd) * 8)).follow(0)?;
    let inode = file.follow(constant!(file_inode))?;
    let id = if inode.read::<u16>(constant!(inode_mode))? & FILE_TYPE == CHARACTER_DEVICE {
        FileId {
            device: inode.read::<u32>(constant!(inode_device))?.into(),
            inode: 0,
        }
    } else {
        let superblock = inode.follow(constant!(inode_superblock))?;
        FileId {
            device: superblock.read::<u32>(constant!(superblock_device))?.into(),
            inode: inode.read(constant!(inode_number))?,
        }
    };
    // SAFETY: the value is copied at once, and any two bytes are a valid one.
    unsafe { FILES.get(id) }.copied()
}

#[inline(always)]
fn decode(call: &mut Call, file: DriverFile, command: u32) -> Option<()> {
    let decoder = DECODERS.get(decoder_slot(file.interface, command)?)?;
    call.operation = decoder.operation;
    call.role = decoder.role.into();
    let size = if file.interface == interface::UVM {
        0
    } else {
        (command >> 16) & 0x3fff
    };
    for (index, layout) in decoder.layouts.iter().enumerate() {
        if index < decoder.layout_count.into() && u32::from(layout.size) == size {
            call.status_offset = layout.status_offset.into();
        }
    }
    Some(())
}

/// The status comes from the process's memory, so its range is cut down to what the driver
/// defines: a process must not be able to fill the map with invented ones.
#[inline(always)]
fn failure_of(result: i64, status: u32) -> u16 {
    if (-4095..0).contains(&result) {
        return failure::ERRNO + result.wrapping_neg() as u16;
    }
    match status {
        0..=0xff => status as u16,
        0xffff => failure::GENERIC,
        // NV_WARN_*, which a healthy start has too.
        0x1_0000..=0x1_00ff => failure::NONE,
        _ => failure::UNKNOWN,
    }
}

#[inline(always)]
fn count(key: &CallKey, nanos: u64) -> Option<()> {
    let totals = CALLS.get_ptr_mut(key).or_else(|| {
        // Another thread may insert first; then its row serves both.
        let _ = CALLS.insert(key, CallTotals::default(), BPF_NOEXIST.into());
        CALLS.get_ptr_mut(key)
    })?;
    let mut bucket = 0;
    while bucket < DURATION_BOUNDS_NANOS.len() && nanos > DURATION_BOUNDS_NANOS[bucket] {
        bucket += 1;
    }
    // SAFETY: both pointers are aligned and inside the map value, which the probes only add to.
    unsafe {
        add(&raw mut (*totals).nanos, nanos);
        add(&raw mut (*totals).buckets[bucket], 1);
    }
    Some(())
}
