//! The part of CUDA's driver API that a worker needs, loaded at run time.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use libloading::Library;
use serde::{Deserialize, Serialize};

const PTX: &str = include_str!("spin.ptx");
/// Far above the clock's step of about 1 µs, and far below a time slice of about 2 ms.
const GAP: Duration = Duration::from_micros(100);
/// Well under the 2 s after which a display's watchdog ends a kernel.
const KERNEL_LIMIT: Duration = Duration::from_millis(500);
const CU_CTX_SCHED_BLOCKING_SYNC: c_uint = 4;
const CU_MEM_ATTACH_GLOBAL: c_uint = 1;

type Handle = *mut c_void;
type DevicePointer = u64;

/// Each function by its name in the library, with its parameters as `cuda.h` has them.
macro_rules! api {
    ($($name:ident($($kind:ty),*);)*) => {
        #[expect(non_snake_case, reason = "these are CUDA's names")]
        struct Api {
            $($name: unsafe extern "C" fn($($kind),*) -> c_int,)*
        }

        impl Api {
            fn load(path: &Path) -> Result<Self> {
                // SAFETY: it is NVIDIA's library, where the names have these signatures. It is
                // never unloaded, so the pointers stay valid.
                unsafe {
                    let library = Box::leak(Box::new(Library::new(path)?));
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                }
            }
        }
    };
}

api! {
    cuGetErrorName(c_int, *mut *const c_char);
    cuInit(c_uint);
    cuDeviceGet(*mut c_int, c_int);
    cuDevicePrimaryCtxSetFlags_v2(c_int, c_uint);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxSetCurrent(Handle);
    cuCtxSynchronize();
    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuMemAlloc_v2(*mut DevicePointer, usize);
    cuMemAllocManaged(*mut DevicePointer, usize, c_uint);
    cuMemsetD8_v2(DevicePointer, u8, usize);
    cuMemcpyHtoD_v2(DevicePointer, *const c_void, usize);
    cuMemcpyDtoH_v2(*mut c_void, DevicePointer, usize);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void,
        *mut *mut c_void
    );
}

macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        $api.check(stringify!($name), ($api.$name)($($argument),*))
    };
}

impl Api {
    fn check(&self, call: &str, result: c_int) -> Result<()> {
        if result == 0 {
            return Ok(());
        }
        let mut name = null();
        // SAFETY: it stores a static C string in `name`, or null for a code that it doesn't know.
        let name = unsafe {
            (self.cuGetErrorName)(result, &mut name);
            (!name.is_null()).then(|| CStr::from_ptr(name))
        };
        let name = name.unwrap_or(c"an unknown error").to_string_lossy();
        bail!("{call} gave {name} ({result})")
    }
}

/// What the kernels have measured so far, as `spin.ptx` lays it out.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[repr(C)]
pub struct Totals {
    pub ran_nanos: u64,
    pub passed_nanos: u64,
    pub gaps: u64,
}

/// A context on the first visible GPU, current on this thread. The process's exit frees it.
pub struct Context {
    api: Api,
    kernel: Handle,
    /// It begins with the `Totals`.
    memory: DevicePointer,
    bytes: usize,
}

impl Context {
    pub fn open(library: &Path, bytes: usize) -> Result<Self> {
        ensure!(bytes >= size_of::<Totals>(), "no room for the totals");
        let api = Api::load(library).with_context(|| format!("loading {}", library.display()))?;
        let ptx = CString::new(PTX)?;
        let (mut device, mut memory) = (0, 0);
        let [mut context, mut module, mut kernel] = [null_mut(); 3];
        // SAFETY: each pointer is to a live local or a C string, each handle comes from a call
        // before it that succeeded, and `memory` has the `bytes` that are set.
        unsafe {
            call!(api, cuInit(0))?;
            call!(api, cuDeviceGet(&mut device, 0))?;
            call!(
                api,
                cuDevicePrimaryCtxSetFlags_v2(device, CU_CTX_SCHED_BLOCKING_SYNC)
            )?;
            call!(api, cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(api, cuCtxSetCurrent(context))?;
            call!(api, cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
            call!(
                api,
                cuModuleGetFunction(&mut kernel, module, c"spin".as_ptr())
            )?;
            call!(api, cuMemAlloc_v2(&mut memory, bytes))?;
            call!(api, cuMemsetD8_v2(memory, 0, bytes))?;
            call!(api, cuCtxSynchronize())?;
        }
        Ok(Self {
            api,
            kernel,
            memory,
            bytes,
        })
    }

    /// Returns once the kernel has had the GPU for this long.
    pub fn spin(&self, wanted: Duration) -> Result<()> {
        let [wanted, gap, limit] = [wanted, GAP, KERNEL_LIMIT].map(|time| time.as_nanos() as u64);
        let mut values = [self.memory, wanted, gap, limit];
        let mut parameters = values.each_mut().map(|value| (&raw mut *value).cast());
        let (parameters, none) = (parameters.as_mut_ptr(), null_mut());
        // SAFETY: `parameters` points to the four 64-bit values that the kernel declares, which
        // the launch copies. The kernel touches only the totals.
        unsafe {
            call!(
                self.api,
                cuLaunchKernel(
                    self.kernel,
                    1,
                    1,
                    1,
                    1,
                    1,
                    1,
                    0,
                    none,
                    parameters,
                    null_mut()
                )
            )?;
            call!(self.api, cuCtxSynchronize())
        }
    }

    pub fn totals(&self) -> Result<Totals> {
        let mut totals = Totals::default();
        let (to, size) = ((&raw mut totals).cast(), size_of::<Totals>());
        // SAFETY: both sides have `size` bytes, and any bits are valid totals.
        unsafe { call!(self.api, cuMemcpyDtoH_v2(to, self.memory, size)) }?;
        Ok(totals)
    }

    /// Allocates managed memory, and writes to all of it from the GPU.
    pub fn manage(&self, bytes: usize) -> Result<()> {
        let mut managed = 0;
        // SAFETY: `managed` is a live local, and then an allocation of `bytes`.
        unsafe {
            call!(
                self.api,
                cuMemAllocManaged(&mut managed, bytes, CU_MEM_ATTACH_GLOBAL)
            )?;
            call!(self.api, cuMemsetD8_v2(managed, 1, bytes))?;
            call!(self.api, cuCtxSynchronize())
        }
    }

    /// Sends at least `bytes` from the host to the GPU. It zeroes the totals.
    pub fn upload(&self, bytes: usize) -> Result<()> {
        let zeros = vec![0u8; self.bytes];
        (0..bytes.div_ceil(self.bytes)).try_for_each(|_| {
            // SAFETY: both sides have `self.bytes` bytes, and the call is done with `zeros` when
            // it returns.
            unsafe {
                call!(
                    self.api,
                    cuMemcpyHtoD_v2(self.memory, zeros.as_ptr().cast(), self.bytes)
                )
            }
        })
    }
}
