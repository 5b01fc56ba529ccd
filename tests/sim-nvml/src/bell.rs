//! Wakes waiting processes through shared memory. Polling would count as the caller's CPU time.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

#[repr(transparent)]
pub struct Bell(AtomicU32);

impl Bell {
    /// How often it has rung.
    pub fn count(&self) -> u32 {
        self.0.load(SeqCst)
    }

    pub fn ring(&self) {
        self.0.fetch_add(1, SeqCst);
        // SAFETY: the address is that of a live, aligned 32-bit word.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }

    /// Returns once the count is no longer `count`, or earlier.
    pub fn wait(&self, count: u32, limit: Duration) {
        let limit = libc::timespec {
            tv_sec: limit.as_secs() as i64,
            tv_nsec: limit.subsec_nanos().into(),
        };
        // SAFETY: as in `ring`, and the limit outlives the call.
        unsafe {
            libc::syscall(
                libc::SYS_futex,
                self.0.as_ptr(),
                libc::FUTEX_WAIT,
                count,
                &raw const limit,
            )
        };
    }
}
