//! What the calls share that nvml-wrapper lacks, or makes with buffers that some drivers overrun.

use std::ffi::c_uint;

use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper_sys::bindings::*;

use crate::observation::{Absence, Known};

/// Above the driver's ring of 72 to 120 samples, so one call is enough as a rule.
const FIRST_CAPACITY: usize = 128;
const MAX_CAPACITY: usize = 8192;

pub fn known<T>(result: Result<T, NvmlError>) -> Known<T> {
    /// `NVML_ERROR_ARGUMENT_VERSION_MISMATCH`, which nvml-wrapper has no name for.
    const VERSION_MISMATCH: u32 = 25;
    result.map_err(|error| match error {
        NvmlError::NotSupported
        | NvmlError::FunctionNotFound
        | NvmlError::FailedToLoadSymbol(_)
        | NvmlError::UnexpectedVariant(VERSION_MISMATCH) => Absence::NotSupported,
        NvmlError::NoPermission => Absence::NoPermission,
        NvmlError::GpuLost | NvmlError::ResetRequired => Absence::GpuLost,
        _ => Absence::Failed,
    })
}

pub fn status(code: nvmlReturn_t) -> Known<()> {
    known(nvml_try(code))
}

pub fn symbol<F: Copy, E>(loaded: &Result<F, E>) -> Known<F> {
    loaded.as_ref().ok().copied().ok_or(Absence::NotSupported)
}

/// Tries another way where the driver lacks the first.
pub fn or_else<T>(first: Known<T>, other: impl FnOnce() -> Known<T>) -> Known<T> {
    match first {
        Err(Absence::NotSupported) => other(),
        first => first,
    }
}

/// Makes a call that fills one value.
///
/// # Safety
/// All zeros must be a valid `T`.
pub unsafe fn get<T>(call: impl FnOnce(*mut T) -> nvmlReturn_t) -> Known<T> {
    // SAFETY: the caller's promise.
    let mut value = unsafe { std::mem::zeroed() };
    status(call(&raw mut value)).map(|()| value)
}

/// Makes a call that fills an array, again with a larger one if it asks for that.
///
/// # Safety
/// All zeros must be a valid `T`.
pub unsafe fn fill<T>(mut call: impl FnMut(*mut T, &mut c_uint) -> nvmlReturn_t) -> Known<Vec<T>> {
    let mut capacity = FIRST_CAPACITY;
    while capacity <= MAX_CAPACITY {
        // Twice the room that is announced: rows have grown before, under the same symbol.
        // SAFETY: the caller's promise.
        let mut rows: Vec<T> = (0..2 * capacity)
            .map(|_| unsafe { std::mem::zeroed() })
            .collect();
        let mut count = capacity as c_uint;
        match nvml_try(call(rows.as_mut_ptr(), &mut count)) {
            // Nothing is newer than the cursor.
            Err(NvmlError::NotFound) => return Ok(Vec::new()),
            Err(NvmlError::InsufficientSize(_)) => capacity = (2 * capacity).max(count as usize),
            result => {
                rows.truncate(capacity.min(count as usize));
                return known(result).map(|()| rows);
            }
        }
    }
    Err(Absence::Failed)
}

/// `None` if it is negative or of an unknown type. The union must have been zeroed whole.
pub fn number(value: nvmlValue_t, kind: nvmlValueType_t) -> Option<u64> {
    // SAFETY: all its bytes are initialised, and any bits are a valid number.
    unsafe {
        match kind {
            0 => (value.dVal >= 0.0).then_some(value.dVal as u64),
            1 => Some(value.uiVal.into()),
            2 | 3 => Some(value.ullVal),
            4 => value.sllVal.try_into().ok(),
            5 => value.siVal.try_into().ok(),
            6 => Some(value.usVal.into()),
            _ => None,
        }
    }
}

/// What can't be a percentage becomes one that is rejected later, and counted.
pub fn percent(value: nvmlValue_t, kind: nvmlValueType_t) -> u32 {
    number(value, kind)
        .and_then(|value| value.try_into().ok())
        .unwrap_or(u32::MAX)
}
