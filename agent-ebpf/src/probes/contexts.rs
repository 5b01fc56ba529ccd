//! Reports the successful calls that begin or end a context on a GPU.
//!
//! CUDA registers an address space with UVM for each context, and names the GPU by UUID. Every
//! kind of client, graphics and video included, needs a channel to submit work; a channel hangs
//! under a device object, which names the GPU by device instance. Monitors allocate devices too,
//! but no channel.

use gpuledger_ebpf::{Object, ObjectKey, Uuid, kind, loss, role};

use crate::{
    calls::Call,
    kernel::{self, read_user},
    maps::{OBJECTS, PROCESSES, count_loss, send},
};

const NV01_DEVICE_0: u32 = 0x80;
const KEPLER_CHANNEL_GROUP_A: u32 = 0xa06c;
const NV0000_CTRL_CMD_GPU_GET_ID_INFO: u32 = 0x202;
const NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2: u32 = 0x205;
/// Where NVOS21, NVOS64 and NVOS54 all point to their inner parameters.
const PARAMETERS_OFFSET: u64 = 16;

#[inline(always)]
pub fn observe(role: u8, call: &Call) -> Option<()> {
    if role != role::NONE {
        // The agent cleans up at a process's exit, so it hears only of those whose exit it awaits.
        PROCESSES.get_ptr(kernel::current_pid())?;
    }
    match role {
        role::ALLOCATE => allocated(call),
        role::FREE => freed(call),
        role::CONTROL => controlled(call),
        role::REGISTER_ADDRESS_SPACE => address_space(kind::ADDRESS_SPACE_REGISTERED, call),
        role::UNREGISTER_ADDRESS_SPACE => address_space(kind::ADDRESS_SPACE_UNREGISTERED, call),
        _ => None,
    }
}

/// Each generation's `*_CHANNEL_GPFIFO_*` ends in 0x6f, from 0x506f to Blackwell's 0xca6f.
#[inline(always)]
fn is_channel(class: u32) -> bool {
    class == KEPLER_CHANNEL_GROUP_A || (class & 0xff == 0x6f && class >= 0x506f)
}

#[inline(always)]
fn parameters(call: &Call) -> Option<u64> {
    read_user(call.argument.wrapping_add(PARAMETERS_OFFSET))
}

#[inline(always)]
fn allocated(call: &Call) -> Option<()> {
    let [client, parent, handle, class] = read_user::<[u32; 4]>(call.argument)?;
    let pid = kernel::current_pid();
    let (kind, gpu_id) = if class == NV01_DEVICE_0 {
        (kind::DEVICE_ALLOCATED, gpu_id(pid, call).unwrap_or(0))
    } else if is_channel(class) {
        // SAFETY: the value is copied at once, and any four bytes are a valid one.
        let parent = *unsafe {
            OBJECTS.get(ObjectKey {
                pid,
                client,
                handle: parent,
            })
        }?;
        (parent == kind::DEVICE_ALLOCATED).then_some((kind::CHANNEL_ALLOCATED, 0))?
    } else {
        return None;
    };
    let key = ObjectKey {
        pid,
        client,
        handle,
    };
    if OBJECTS.insert(key, kind, 0).is_err() {
        count_loss(loss::OBJECTS);
    } else if !send(
        kind,
        call.start_ticks,
        Object {
            client,
            parent,
            handle,
            gpu_id,
        },
    ) {
        // The agent removes what a process leaves behind, so it must know of every entry.
        OBJECTS.remove(key).ok()?;
    }
    Some(())
}

#[inline(always)]
fn gpu_id(pid: u32, call: &Call) -> Option<u32> {
    let instance = read_user::<u32>(parameters(call)?)?;
    // SAFETY: the entry stays until the last thread of this process exits.
    unsafe { PROCESSES.get(pid) }?
        .gpu_ids
        .get(instance as usize)
        .copied()
}

#[inline(always)]
fn freed(call: &Call) -> Option<()> {
    let [client, parent, handle] = read_user::<[u32; 3]>(call.argument)?;
    let key = ObjectKey {
        pid: kernel::current_pid(),
        client,
        handle,
    };
    if OBJECTS.remove(key).is_ok() || handle == client {
        send(
            kind::FREED,
            call.start_ticks,
            Object {
                client,
                parent,
                handle,
                gpu_id: 0,
            },
        );
    }
    Some(())
}

/// A client learns device instances from this reply, so the probe learns them there too.
#[inline(always)]
fn controlled(call: &Call) -> Option<()> {
    let [_client, _object, command] = read_user::<[u32; 3]>(call.argument)?;
    if command != NV0000_CTRL_CMD_GPU_GET_ID_INFO && command != NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2 {
        return None;
    }
    let [gpu_id, _flags, instance] = read_user::<[u32; 3]>(parameters(call)?)?;
    let process = PROCESSES.get_ptr_mut(kernel::current_pid())?;
    // SAFETY: the entry stays until the last thread exits, and racing threads write equal values.
    *unsafe { &mut (*process).gpu_ids }.get_mut(instance as usize)? = gpu_id;
    Some(())
}

#[inline(always)]
fn address_space(kind: u32, call: &Call) -> Option<()> {
    send(kind, call.start_ticks, read_user::<Uuid>(call.argument)?).then_some(())
}
