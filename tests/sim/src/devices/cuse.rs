//! Real character devices. Each lasts as long as its channel is open.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, SFlag, mknod};

use super::DeviceFile;
use super::wire::{self, Channel};
use crate::abi::Fields;

const NVIDIA_MAJOR: u32 = 195;

/// Makes `/dev/NAME`, and a second node for the same device in `dev`, as a container has.
pub fn create(file: &DeviceFile, dev: &Path) -> Result<Channel> {
    let system_node = Path::new("/dev").join(&file.name);
    ensure!(
        !system_node.exists(),
        "{} exists: another driver is loaded",
        system_node.display()
    );
    let channel = Channel::open("/dev/cuse")?;
    let mut buffer = wire::buffer();
    let init = channel
        .receive(&mut buffer)?
        .context("the kernel sent no CUSE_INIT")?;

    // `cuse_init_out`, in which a major of 0 leaves the choice to the kernel.
    let mut out = vec![0; 72];
    out.put(0, wire::PROTOCOL);
    out.put(16, [wire::MAX_WRITE; 2]);
    out.put(24, file.minor.map_or([0, 0], |minor| [NVIDIA_MAJOR, minor]));
    out.extend(format!("DEVNAME={}\0", file.name).bytes());
    channel.reply(init.unique, Ok(out));

    let made = fs::metadata(&system_node);
    let made = made.with_context(|| format!("devtmpfs made no {}", system_node.display()))?;
    let own_node = dev.join(&file.name);
    mknod(&own_node, SFlag::S_IFCHR, Mode::empty(), made.rdev())?;
    for node in [system_node, own_node] {
        fs::set_permissions(node, Permissions::from_mode(0o666))?;
    }
    Ok(channel)
}
