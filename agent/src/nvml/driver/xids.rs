//! The Xid errors that NVML delivers for one card. They wait in the driver until they are fetched.

use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::*;

use super::raw::{get, status, symbol};
use crate::observation::Known;

/// The rest wait for the next read.
const MAX_PER_READ: usize = 256;

/// It lasts as long as the process.
pub struct Xids(nvmlEventSet_t);

impl Xids {
    pub fn watch(device: &Device) -> Known<Self> {
        let lib = device.nvml().lib();
        let (create, register) = (
            symbol(&lib.nvmlEventSetCreate)?,
            symbol(&lib.nvmlDeviceRegisterEvents)?,
        );
        symbol(&lib.nvmlEventSetWait_v2)?;
        // SAFETY: a null handle is a valid value, which the call replaces.
        let set = unsafe { get(|set| create(set)) }?;
        // SAFETY: both handles are live.
        status(unsafe { register(device.handle(), nvmlEventTypeXidCriticalError.into(), set) })?;
        Ok(Self(set))
    }

    pub fn fetch(&self, nvml: &Nvml) -> Vec<u32> {
        let next = || {
            let wait = symbol(&nvml.lib().nvmlEventSetWait_v2).ok()?;
            // SAFETY: the set is live, and an event is numbers and a pointer.
            let event = unsafe { get(|event| wait(self.0, event, 0)) }.ok()?;
            event.eventData.try_into().ok()
        };
        std::iter::from_fn(next).take(MAX_PER_READ).collect()
    }
}
