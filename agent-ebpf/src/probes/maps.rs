//! The maps. All are allocated in advance: before Linux 6.1, a tracing program whose map
//! allocates at run time makes the kernel warn, which halts hosts that set `panic_on_warn`.

use aya_ebpf::{
    macros::map,
    maps::{Array, HashMap, PerCpuArray, RingBuf},
};
use bytemuck::Pod;
use core::intrinsics::{AtomicOrdering, atomic_xadd};
use gpuledger_ebpf::{
    CallKey, CallTotals, DECODER_SLOTS, Decoder, DriverFile, FileId, Header, ObjectKey, Process,
    loss,
};

use crate::{calls::Call, kernel, processes::ContactBuffer};

#[map]
pub static FILES: HashMap<FileId, DriverFile> = HashMap::with_max_entries(512, 0);
#[map]
pub static DECODERS: Array<Decoder> = Array::with_max_entries(DECODER_SLOTS, 0);
#[map]
pub static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(4096, 0);
/// By thread.
#[map]
pub static IN_FLIGHT: HashMap<u32, Call> = HashMap::with_max_entries(2048, 0);
#[map]
pub static CALLS: HashMap<CallKey, CallTotals> = HashMap::with_max_entries(16384, 0);
/// The objects whose end matters, each with the kind of record that announced it.
#[map]
pub static OBJECTS: HashMap<ObjectKey, u32> = HashMap::with_max_entries(8192, 0);
#[map]
pub static CONTACT: PerCpuArray<ContactBuffer> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);
#[map]
static LOSSES: Array<u64> = Array::with_max_entries(loss::KINDS, 0);

/// The old value is not returned: fetching it needs Linux 5.12.
///
/// # Safety
/// `counter` must point to an aligned integer that is only ever changed by this function.
#[inline(always)]
pub unsafe fn add<T: Copy>(counter: *mut T, amount: T) {
    // SAFETY: the caller's promise.
    unsafe { atomic_xadd::<T, T, { AtomicOrdering::Relaxed }>(counter, amount) };
}

#[inline(always)]
pub fn count_loss(kind: u32) {
    if let Some(counter) = LOSSES.get_ptr_mut(kind) {
        // SAFETY: the pointer is to an aligned map value, which the probes only add to.
        unsafe { add(counter, 1) };
    }
}

#[inline(always)]
pub fn header(kind: u32, start_ticks: u64) -> Header {
    Header {
        nanos: kernel::now(),
        start_ticks,
        pid: kernel::current_pid(),
        kind,
    }
}

/// Sends a record about the current process, or counts its loss.
#[inline(always)]
pub fn send<T: Pod>(kind: u32, start_ticks: u64, body: T) -> bool {
    #[repr(C, packed(4))]
    struct Record<T>(Header, T);

    let record = Record(header(kind, start_ticks), body);
    let sent = EVENTS.output::<Record<T>>(&record, 0).is_ok();
    if !sent {
        count_loss(loss::EVENTS);
    }
    sent
}
