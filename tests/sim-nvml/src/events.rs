//! Sets of events, of which only Xid errors ever happen.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::calls::export;
use crate::ffi::{Error, Out, Outcome};
use crate::session::{Call, Handle};

/// `nvmlEventTypeXidCriticalError`
const XID: u64 = 0x8;

#[repr(C)]
struct Event {
    device: Handle,
    kind: u64,
    data: u64,
    gpu_instance: u32,
    compute_instance: u32,
}

/// For each registered card, how many of its errors are past.
type Set = BTreeMap<Handle, u32>;

static SETS: Mutex<BTreeMap<usize, Set>> = Mutex::new(BTreeMap::new());
static NEXT_SET: AtomicUsize = AtomicUsize::new(1);

fn sets() -> MutexGuard<'static, BTreeMap<usize, Set>> {
    SETS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn next_event(call: &Call, set: usize) -> Outcome<Option<Event>> {
    let gpus = call.gpus()?;
    for (&device, seen) in sets().get_mut(&set).ok_or(Error::InvalidArgument)? {
        let gpu = &gpus[device - 1];
        if *seen < gpu.xid_count.load(Acquire) {
            let xid = &gpu.xids[*seen as usize];
            *seen += 1;
            return Ok(Some(Event {
                device,
                kind: XID,
                data: xid.number.load(Relaxed).into(),
                gpu_instance: xid.gpu_instance.load(Relaxed),
                compute_instance: xid.compute_instance.load(Relaxed),
            }));
        }
    }
    Ok(None)
}

export! {
    fn nvmlEventSetCreate(call, set: Out<usize>) {
        call.gpus()?;
        let handle = NEXT_SET.fetch_add(1, Relaxed);
        set.set(handle)?;
        sets().insert(handle, Set::new());
        Ok(())
    }

    fn nvmlEventSetFree(call, set: usize) {
        call.gpus()?;
        sets().remove(&set).map(drop).ok_or(Error::InvalidArgument)
    }

    fn nvmlDeviceGetSupportedEventTypes(call, device: Handle, kinds: Out<u64>) {
        call.gpu(device)?;
        kinds.set(XID)
    }

    fn nvmlDeviceRegisterEvents(call, device: Handle, kinds: u64, set: usize) {
        let past = call.gpu(device)?.xid_count.load(Acquire);
        let mut sets = sets();
        let set = sets.get_mut(&set).ok_or(Error::InvalidArgument)?;
        match kinds {
            0 => {}
            XID => _ = set.entry(device).or_insert(past),
            _ => return Err(Error::NotSupported),
        }
        Ok(())
    }

    fn nvmlEventSetWait_v2(call, set: usize, event: Out<Event>, timeout_ms: u32) {
        let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
        loop {
            let rung = call.board.bell.count();
            if let Some(found) = next_event(&call, set)? {
                return event.set(found);
            }
            let left = deadline.checked_duration_since(Instant::now()).ok_or(Error::Timeout)?;
            call.board.bell.wait(rung, left);
        }
    }
}
