//! A filesystem of one directory, which holds the device files.

use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::MsFlags;

use super::wire::{self, Channel, Request, opcode};
use super::{DeviceFile, Found};
use crate::abi::Fields;

const ROOT: u64 = 1;
const FIRST_FILE: u64 = 2;
/// Nothing ever changes.
const CACHE_SECONDS: u64 = 86_400;

pub fn mount(dev: &Path) -> Result<Channel> {
    let channel = Channel::open("/dev/fuse")?;
    let fd = channel.descriptor();
    let options = format!("fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other");
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    nix::mount::mount(
        Some("gpuledger-sim"),
        dev,
        Some("fuse"),
        flags,
        Some(options.as_str()),
    )
    .with_context(|| format!("mounting {}, which needs root", dev.display()))?;
    Ok(channel)
}

pub fn look(files: &[DeviceFile], request: &Request) -> Found {
    let mut numbered = files.iter().zip(FIRST_FILE..);
    Found::Reply(match request.opcode {
        opcode::OPEN => match numbered.find(|(_, inode)| *inode == request.inode) {
            Some((file, _)) => return Found::Node(file.node),
            None => Err(Errno::ENOENT),
        },
        opcode::INIT => {
            let mut out = vec![0; 64];
            out.put(0, wire::PROTOCOL);
            out.put(20, wire::MAX_WRITE);
            Ok(out)
        }
        opcode::LOOKUP => {
            let name = request.body.strip_suffix(&[0]);
            let found = numbered.find(|(file, _)| Some(file.name.as_bytes()) == name);
            let entry = |inode| attributes(&[inode, 0, CACHE_SECONDS, CACHE_SECONDS, 0], inode);
            found.map(|(_, inode)| entry(inode)).ok_or(Errno::ENOENT)
        }
        opcode::GETATTR => Ok(attributes(&[CACHE_SECONDS, 0], request.inode)),
        opcode::OPENDIR => Ok(vec![0; 16]),
        opcode::READDIR => Ok(entries(files, request.body.at(8))),
        opcode::RELEASEDIR => Ok(Vec::new()),
        opcode::STATFS => Ok(vec![0; 80]),
        _ => Err(Errno::ENOSYS),
    })
}

/// `fuse_attr`, after the words that a reply puts before it.
fn attributes(head: &[u64], inode: u64) -> Vec<u8> {
    let mode = if inode == ROOT {
        libc::S_IFDIR | 0o755
    } else {
        libc::S_IFREG | 0o666
    };
    let mut attributes = [0; 88];
    attributes.put(0, inode);
    attributes.put(60, [mode, 1]); // and the link count
    [bytemuck::cast_slice(head), &attributes].concat()
}

/// `fuse_dirent`s. They all fit in the page that the kernel offers.
fn entries(files: &[DeviceFile], offset: u64) -> Vec<u8> {
    let mut out = Vec::new();
    for (file, at) in files.iter().zip(0..).skip(offset as usize) {
        out.extend(bytemuck::bytes_of(&[FIRST_FILE + at, at + 1]));
        out.extend(bytemuck::bytes_of(&[
            file.name.len() as u32,
            libc::DT_REG.into(),
        ]));
        out.extend(file.name.bytes());
        out.resize(out.len().next_multiple_of(8), 0);
    }
    out
}
