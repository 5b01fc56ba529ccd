//! Starting, stopping and finding GPUs.

use std::ffi::c_char;

use crate::calls::export;
use crate::ffi::{Array, Error, InText, Out};
use crate::session::Handle;

export! {
    fn nvmlInit_v2(call) {
        call.open_driver()
    }

    fn nvmlInitWithFlags(call, _flags: u32) {
        call.open_driver()
    }

    fn nvmlShutdown(call) {
        call.close_driver()
    }

    fn nvmlSystemGetDriverVersion(call, text: Array, capacity: u32) {
        call.gpus()?;
        text.fill_text(capacity, call.board.driver_version.bytes())
    }

    fn nvmlSystemGetCudaDriverVersion(call, version: Out<i32>) {
        // The first CUDA release of each major version's drivers.
        version.set(match call.board.driver[0] {
            580.. => 13_000,
            525.. => 12_000,
            _ => 11_000,
        })
    }

    fn nvmlDeviceGetCount_v2(call, count: Out<u32>) {
        count.set(call.gpus()?.len() as u32)
    }

    fn nvmlDeviceGetHandleByIndex_v2(call, index: u32, device: Out<Handle>) {
        let handle = index as Handle + 1;
        call.gpu(handle)?;
        device.set(handle)
    }

    fn nvmlDeviceGetHandleByUUID(call, uuid: InText, device: Out<Handle>) {
        let uuid = uuid.bytes()?;
        let index = call.gpus()?.iter().position(|gpu| gpu.uuid.bytes() == uuid);
        let handle = index.ok_or(Error::NotFound)? + 1;
        call.gpu(handle)?;
        device.set(handle)
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    match code {
        0 => c"Success",
        1 => c"Uninitialized",
        2 => c"Invalid Argument",
        3 => c"Not Supported",
        6 => c"Not Found",
        7 => c"Insufficient Size",
        9 => c"Driver Not Loaded",
        10 => c"Timeout",
        25 => c"Argument Version Mismatch",
        _ => c"Unknown Error",
    }
    .as_ptr()
}
