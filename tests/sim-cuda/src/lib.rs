//! A stand-in for the calls that `gpuledger-hardware` makes to `libcuda.so.1`.
//!
//! Its kernel sleeps, and reports the time that it was asked to run. It never calls the simulated
//! driver, whose work comes only from a scenario: an allocation leaves a [`cue`] beside the
//! library, on which a process of the scenario starts.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const SUCCESS: c_int = 0;
const INVALID_VALUE: c_int = 1;
const CONTEXT: usize = 0xc0;
const MODULE: usize = 0xd0;
const KERNEL: usize = 0xe0;
const MEMORY: u64 = 0x7000_0000;
const MANAGED: u64 = 0x9000_0000;

static HAS_CONTEXT: AtomicBool = AtomicBool::new(false);
static PENDING_NANOS: AtomicU64 = AtomicU64::new(0);
static RAN_NANOS: AtomicU64 = AtomicU64::new(0);

/// The name of the link, to the caller's `/proc/PID/cgroup`, that is left for the `turn`th
/// allocation of this size.
pub fn cue(mib: usize, turn: usize) -> String {
    format!("cue-{mib}-{turn}")
}

fn leave_cue(mib: usize) -> bool {
    let Some(directory) = std::env::var_os("LD_LIBRARY_PATH") else {
        return false;
    };
    let cgroup = format!("/proc/{}/cgroup", std::process::id());
    (0..8).any(|turn| symlink(&cgroup, Path::new(&directory).join(cue(mib, turn))).is_ok())
}

fn status(is_valid: bool) -> c_int {
    if is_valid { SUCCESS } else { INVALID_VALUE }
}

fn in_context(is_valid: bool) -> c_int {
    status(HAS_CONTEXT.load(Relaxed) && is_valid)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(_: c_int, name: &mut *const c_char) -> c_int {
    *name = c"CUDA_ERROR_INVALID_VALUE".as_ptr();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: c_uint) -> c_int {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES");
    status(flags == 0 && visible.is_ok_and(|uuid| uuid.starts_with("GPU-")))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut c_int, ordinal: c_int) -> c_int {
    *device = 0;
    status(ordinal == 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxSetFlags_v2(device: c_int, _flags: c_uint) -> c_int {
    status(device == 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, device: c_int) -> c_int {
    *context = CONTEXT;
    status(device == 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> c_int {
    HAS_CONTEXT.store(context == CONTEXT, Relaxed);
    in_context(true)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> c_int {
    let nanos = PENDING_NANOS.swap(0, Relaxed);
    std::thread::sleep(Duration::from_nanos(nanos));
    RAN_NANOS.fetch_add(nanos, Relaxed);
    in_context(true)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: &mut usize, image: *const c_char) -> c_int {
    // SAFETY: CUDA requires PTX to be a C string.
    let ptx = unsafe { CStr::from_ptr(image) }.to_string_lossy();
    *module = MODULE;
    in_context(
        ptx.is_ascii() && ptx.contains(".entry spin(") && ptx.matches(".param .u64").count() == 4,
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    kernel: &mut usize,
    module: usize,
    name: *const c_char,
) -> c_int {
    *kernel = KERNEL;
    // SAFETY: CUDA requires a C string.
    in_context(module == MODULE && unsafe { CStr::from_ptr(name) } == c"spin")
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(memory: &mut u64, bytes: usize) -> c_int {
    *memory = MEMORY;
    in_context(leave_cue(bytes >> 20))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(memory: &mut u64, _bytes: usize, flags: c_uint) -> c_int {
    *memory = MANAGED;
    in_context(flags == 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(memory: u64, _value: u8, _bytes: usize) -> c_int {
    in_context(matches!(memory, MEMORY | MANAGED))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const c_void, _bytes: usize) -> c_int {
    in_context(to == MEMORY && !from.is_null())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoH_v2(totals: &mut [u64; 3], from: u64, bytes: usize) -> c_int {
    let ran = RAN_NANOS.load(Relaxed);
    *totals = [ran, ran, 0];
    in_context(from == MEMORY && bytes == size_of_val(totals))
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernel(
    kernel: usize,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    _shared_bytes: c_uint,
    _stream: usize,
    parameters: &[&u64; 4],
    extra: usize,
) -> c_int {
    let [totals, wanted, _gap, limit] = parameters.map(|value| *value);
    PENDING_NANOS.fetch_add(wanted.min(limit), Relaxed);
    let is_one_thread = [grid_x, grid_y, grid_z, block_x, block_y, block_z] == [1; 6];
    in_context(kernel == KERNEL && is_one_thread && totals == MEMORY && extra == 0)
}
