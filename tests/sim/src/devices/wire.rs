//! The messages of linux/fuse.h that FUSE and CUSE have in common.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

use crate::abi::Fields;

pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const INTERRUPT: u32 = 36;
    pub const IOCTL: u32 = 39;
    pub const BATCH_FORGET: u32 = 42;
}

pub const PROTOCOL: [u32; 2] = [7, 31];
pub const MAX_WRITE: u32 = 4096;
/// The size of `fuse_write_in`.
pub const WRITE_IN: usize = 40;
const IN_HEADER: usize = 40;
const OUT_HEADER: usize = 16;
/// How soon a thread notices that it is to stop.
const PATIENCE_MS: u8 = 100;

pub struct Request<'a> {
    pub opcode: u32,
    pub unique: u64,
    pub inode: u64,
    pub thread: u32,
    pub body: &'a [u8],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct IoctlIn {
    pub file: u64,
    flags: u32,
    pub request: u32,
    pub argument: u64,
    in_size: u32,
    pub out_size: u32,
}

/// Room for the largest size that an ioctl number can carry.
pub fn buffer() -> Vec<u8> {
    vec![0; 32 << 10]
}

#[derive(Clone)]
pub struct Channel(Arc<File>);

impl Channel {
    pub fn open(path: &str) -> Result<Self> {
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path);
        Ok(Self(Arc::new(
            file.with_context(|| format!("opening {path}"))?,
        )))
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Gives `None` if nothing came for a moment.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Result<Option<Request<'a>>, Errno> {
        let ready = poll(
            &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)],
            PATIENCE_MS,
        );
        match ready.and_then(|_| nix::unistd::read(&*self.0, buffer)) {
            Ok(length) => Ok(Some(Request {
                opcode: buffer.at(4),
                unique: buffer.at(8),
                inode: buffer.at(16),
                thread: buffer.at(32),
                body: &buffer[IN_HEADER..length],
            })),
            Err(Errno::EAGAIN | Errno::EINTR | Errno::ENOENT) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    pub fn reply(&self, unique: u64, reply: Result<Vec<u8>, Errno>) {
        let mut message = vec![0; OUT_HEADER];
        match reply {
            Ok(body) => message.extend(body),
            Err(errno) => message.put(4, -(errno as i32)),
        }
        let length = message.len() as u32;
        message.put(0, length);
        message.put(8, unique);
        // It fails only if the caller or the mount has gone, and then nobody waits for it.
        let _ = (&*self.0).write(&message);
    }
}

pub fn open_out(file: u64) -> Vec<u8> {
    const DIRECT_IO: u64 = 1;
    bytemuck::bytes_of(&[file, DIRECT_IO]).to_vec()
}

pub fn write_out(written: usize) -> Vec<u8> {
    bytemuck::bytes_of(&[written as u32, 0]).to_vec()
}

pub fn ioctl_out(errno: Option<Errno>, data: &[u8]) -> Vec<u8> {
    let result = errno.map_or(0, |errno| -(errno as i32));
    [bytemuck::bytes_of(&[result, 0, 0, 0]), data].concat()
}
