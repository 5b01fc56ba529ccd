//! Decodes the records of the ring buffer.

use bytemuck::Pod;
use gpuledger_ebpf::{Contact, HIERARCHIES, Header, Name, Object, Uuid, kind};

use crate::{
    identity::{Membership, printable},
    observation::{self, ExitStatus, Moment, ProcessId},
};

pub enum Event {
    Contact {
        name: String,
        cgroups: Vec<Membership>,
        truncated: bool,
    },
    Exec {
        name: String,
    },
    Exit(ExitStatus),
    DeviceAllocated(Object),
    ChannelAllocated(Object),
    Freed(Object),
    AddressSpace {
        gpu: observation::Uuid,
        open: bool,
    },
}

fn take<T: Pod>(bytes: &mut &[u8]) -> Option<T> {
    bytes
        .split_off(..size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
}

pub fn decode(mut record: &[u8]) -> Option<(Moment, ProcessId, Event)> {
    let rest = &mut record;
    let header: Header = take(rest)?;
    let event = match header.kind {
        kind::CONTACT => contact(&take(rest)?, rest)?,
        kind::EXEC => Event::Exec {
            name: name(&take(rest)?),
        },
        kind::EXIT => Event::Exit(exit_status(take(rest)?)),
        kind::DEVICE_ALLOCATED => Event::DeviceAllocated(take(rest)?),
        kind::CHANNEL_ALLOCATED => Event::ChannelAllocated(take(rest)?),
        kind::FREED => Event::Freed(take(rest)?),
        kind::ADDRESS_SPACE_REGISTERED => Event::AddressSpace {
            gpu: uuid(take(rest)?),
            open: true,
        },
        kind::ADDRESS_SPACE_UNREGISTERED => Event::AddressSpace {
            gpu: uuid(take(rest)?),
            open: false,
        },
        _ => return None,
    };
    Some((
        Moment(header.nanos),
        ProcessId {
            pid: header.pid,
            start_ticks: header.start_ticks,
        },
        event,
    ))
}

fn contact(contact: &Contact, mut paths: &[u8]) -> Option<Event> {
    let mut cgroups = Vec::new();
    for (index, controllers) in HIERARCHIES.iter().enumerate() {
        let upwards =
            String::from_utf8_lossy(paths.split_off(..usize::from(contact.path_bytes[index]))?);
        if contact.mounted & 1 << index != 0 {
            let components: Vec<&str> = upwards.split_terminator('\0').rev().collect();
            let path = format!("/{}", components.join("/"));
            cgroups.push(Membership {
                controllers: (*controllers).to_owned(),
                path,
            });
        }
    }
    Some(Event::Contact {
        name: name(&contact.name),
        cgroups,
        truncated: contact.truncated != 0,
    })
}

fn name(bytes: &Name) -> String {
    printable(&String::from_utf8_lossy(
        bytes.split(|&byte| byte == 0).next().unwrap_or_default(),
    ))
}

fn exit_status(wait_status: i32) -> ExitStatus {
    if libc::WIFSIGNALED(wait_status) {
        ExitStatus::Signal(libc::WTERMSIG(wait_status) as u8)
    } else {
        ExitStatus::Code(libc::WEXITSTATUS(wait_status) as u8)
    }
}

fn uuid(bytes: Uuid) -> observation::Uuid {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    format!(
        "GPU-{}-{}-{}-{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..]
    )
    .into()
}
