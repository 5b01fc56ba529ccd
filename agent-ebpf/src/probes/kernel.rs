//! Reads kernel and user memory, at offsets that the agent found in the running kernel's BTF.

use aya_ebpf::{Global, helpers};
use bytemuck::Pod;
use gpuledger_ebpf::Kernel;

#[unsafe(no_mangle)]
pub static KERNEL: Global<Kernel> = Global::new(bytemuck::zeroed());

/// One field of [`KERNEL`]. Loading the whole would copy it to the small BPF stack.
macro_rules! constant {
    ($field:ident) => {
        $crate::kernel::constant_at(core::mem::offset_of!(gpuledger_ebpf::Kernel, $field))
    };
}
pub(crate) use constant;

#[inline(always)]
pub fn constant_at(offset: usize) -> u32 {
    // SAFETY: `Global` is transparent, and `constant!` passes the offset of one of its `u32`s.
    unsafe {
        (&raw const KERNEL)
            .byte_add(offset)
            .cast::<u32>()
            .read_volatile()
    }
}

/// An address in the kernel.
#[derive(Clone, Copy, PartialEq)]
pub struct Address(pub u64);

impl Address {
    #[inline(always)]
    pub fn current_task() -> Self {
        // SAFETY: the helper takes no argument.
        Self(unsafe { helpers::generated::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn at(self, offset: u32) -> Self {
        Self(self.0.wrapping_add(u64::from(offset)))
    }

    #[inline(always)]
    pub fn read<T: Pod>(self, offset: u32) -> Option<T> {
        // SAFETY: the helper fails on a bad address, and any bytes are a valid `Pod`.
        unsafe { helpers::bpf_probe_read_kernel(self.at(offset).0 as *const T) }.ok()
    }

    /// Follows the pointer at `offset`, unless it is null.
    #[inline(always)]
    pub fn follow(self, offset: u32) -> Option<Self> {
        self.read(offset).filter(|&address| address != 0).map(Self)
    }
}

#[inline(always)]
pub fn read_user<T: Pod>(address: u64) -> Option<T> {
    // SAFETY: the helper fails on a bad address, and any bytes are a valid `Pod`.
    unsafe { helpers::bpf_probe_read_user(address as *const T) }.ok()
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { helpers::generated::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn current_pid() -> u32 {
    (helpers::bpf_get_current_pid_tgid() >> 32) as u32
}

#[inline(always)]
pub fn current_thread() -> u32 {
    helpers::bpf_get_current_pid_tgid() as u32
}
