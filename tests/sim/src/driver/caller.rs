//! The process behind a request: who it is, and its memory.

use std::io::{IoSlice, IoSliceMut};

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

/// A thread id, which is what FUSE tells.
#[derive(Clone, Copy)]
pub struct Caller(pub u32);

impl Caller {
    pub fn process(self) -> Option<u32> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0)).ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix("Tgid:"))?
            .trim()
            .parse()
            .ok()
    }

    pub fn read(self, address: u64, len: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; len];
        let remote = [RemoteIoVec {
            base: address as usize,
            len,
        }];
        match process_vm_readv(self.pid(), &mut [IoSliceMut::new(&mut bytes)], &remote) {
            Ok(done) if done == len => Ok(bytes),
            _ => Err(Errno::EFAULT),
        }
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        let remote = [RemoteIoVec {
            base: address as usize,
            len: bytes.len(),
        }];
        match process_vm_writev(self.pid(), &[IoSlice::new(bytes)], &remote) {
            Ok(done) if done == bytes.len() => Ok(()),
            _ => Err(Errno::EFAULT),
        }
    }

    fn pid(self) -> Pid {
        Pid::from_raw(self.0 as i32)
    }
}
