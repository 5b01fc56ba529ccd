//! The records that the probes and the agent share. None has implicit padding, so both sides
//! may treat them as plain bytes.

#![no_std]
#![forbid(unsafe_code)]

use bytemuck::{Pod, Zeroable};

/// `/proc` gives start times in these ticks on x86-64 and arm64.
pub const NANOS_PER_TICK: u64 = 10_000_000;

/// What the probes must know of the running kernel. All but the last three are byte offsets.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Kernel {
    pub regs_syscall: u32,
    pub regs_fd: u32,
    pub regs_command: u32,
    pub regs_argument: u32,
    pub task_files: u32,
    pub task_leader: u32,
    pub task_parent: u32,
    pub task_tgid: u32,
    pub task_start: u32,
    pub task_name: u32,
    pub task_signal: u32,
    pub task_exit_code: u32,
    pub task_cgroups: u32,
    pub signal_live: u32,
    pub signal_flags: u32,
    pub signal_exit_code: u32,
    pub files_table: u32,
    pub table_size: u32,
    pub table_entries: u32,
    pub file_inode: u32,
    pub inode_mode: u32,
    pub inode_device: u32,
    pub inode_number: u32,
    pub inode_superblock: u32,
    pub superblock_device: u32,
    pub cgroups_links: u32,
    pub link_list: u32,
    pub link_cgroup: u32,
    pub cgroup_root: u32,
    pub cgroup_node: u32,
    pub root_id: u32,
    pub root_controllers: u32,
    pub root_name: u32,
    pub node_parent: u32,
    pub node_name: u32,
    pub memory_controller_bit: u32,
    pub freezer_controller_bit: u32,
    pub ioctl_syscall: u32,
}

/// A character device by its number (`inode` is 0), any other file by filesystem and inode.
/// `device` is in the kernel's own encoding: major << 20 | minor.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// What one of the driver's files is.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct DriverFile {
    pub interface: u8,
    /// The N of `nvidiaN`, or [`NO_GPU`].
    pub minor: u8,
}

pub const NO_GPU: u8 = 255;

/// The sets of ioctl numbers that the driver's files speak.
pub mod interface {
    pub const RESOURCE_MANAGER: u8 = 0;
    pub const UVM: u8 = 1;
    pub const OTHER: u8 = 2;
}

pub const DECODER_SLOTS: u32 = 512;

/// Where the decoder of an ioctl number is kept, if it can have one.
#[inline(always)]
pub const fn decoder_slot(interface: u8, command: u32) -> Option<u32> {
    const RESOURCE_MANAGER_MAGIC: u32 = b'F' as u32;
    const UVM_LIFECYCLE: u32 = 0x3000_0000;
    match interface {
        interface::RESOURCE_MANAGER if (command >> 8) & 0xff == RESOURCE_MANAGER_MAGIC => {
            Some(command & 0xff)
        }
        interface::UVM if command < 128 => Some(256 + command),
        interface::UVM if command & !3 == UVM_LIFECYCLE => Some(384 + (command & 3)),
        _ => None,
    }
}

/// How to read one operation. All zeros is an unknown operation.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Decoder {
    pub operation: u8,
    pub role: u8,
    pub layout_count: u16,
    pub layouts: [Layout; 3],
}

/// Where the status is in an argument of one size. UVM's numbers carry no size: theirs is 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Layout {
    pub size: u16,
    pub status_offset: u16,
}

/// What a successful call says about contexts.
pub mod role {
    pub const NONE: u8 = 0;
    pub const ALLOCATE: u8 = 1;
    pub const FREE: u8 = 2;
    pub const CONTROL: u8 = 3;
    pub const REGISTER_ADDRESS_SPACE: u8 = 4;
    pub const UNREGISTER_ADDRESS_SPACE: u8 = 5;
}

/// The driver's limit on device instances.
pub const MAX_DEVICES: usize = 32;

/// A process whose exit is awaited.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Process {
    pub start_ticks: u64,
    /// The driver's GPU id for each device instance, as the driver told this process. Kept for
    /// each process because the reply is read from memory that the process can alter.
    pub gpu_ids: [u32; MAX_DEVICES],
}

/// How a call failed: 0 for success, below [`ERRNO`](failure::ERRNO) the driver's status.
pub mod failure {
    pub const NONE: u16 = 0;
    /// Added to an errno.
    pub const ERRNO: u16 = 0x1000;
    pub const UNKNOWN: u16 = 0xfffe;
    /// `NV_ERR_GENERIC`, the one status that lies apart from the others.
    pub const GENERIC: u16 = 0xffff;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct CallKey {
    pub start_ticks: u64,
    pub pid: u32,
    pub failure: u16,
    pub operation: u8,
    pub minor: u8,
}

/// Inclusive upper bounds of the duration buckets; one more bucket takes the rest.
pub const DURATION_BOUNDS_NANOS: [u64; 7] = [
    10_000,
    100_000,
    1_000_000,
    10_000_000,
    100_000_000,
    1_000_000_000,
    10_000_000_000,
];
pub const DURATION_BUCKETS: usize = DURATION_BOUNDS_NANOS.len() + 1;

/// Running totals. The buckets wrap; the agent takes differences.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct CallTotals {
    pub nanos: u64,
    pub buckets: [u32; DURATION_BUCKETS],
}

/// One of a process's objects in the driver.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct ObjectKey {
    pub pid: u32,
    pub client: u32,
    pub handle: u32,
}

/// Opens every record in the ring buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    /// `CLOCK_MONOTONIC`.
    pub nanos: u64,
    pub start_ticks: u64,
    pub pid: u32,
    pub kind: u32,
}

/// The kinds of record, each with what follows its [`Header`].
pub mod kind {
    /// [`Contact`](super::Contact), then the cgroup paths.
    pub const CONTACT: u32 = 1;
    /// [`Name`](super::Name).
    pub const EXEC: u32 = 2;
    /// The wait status, a `u32`.
    pub const EXIT: u32 = 3;
    /// [`Object`](super::Object).
    pub const DEVICE_ALLOCATED: u32 = 4;
    /// [`Object`](super::Object): a channel or channel group directly under a device.
    pub const CHANNEL_ALLOCATED: u32 = 5;
    /// [`Object`](super::Object): one of the two above, or a whole client.
    pub const FREED: u32 = 6;
    /// [`Uuid`](super::Uuid).
    pub const ADDRESS_SPACE_REGISTERED: u32 = 7;
    /// [`Uuid`](super::Uuid).
    pub const ADDRESS_SPACE_UNREGISTERED: u32 = 8;
}

pub type Name = [u8; 16];
pub type Uuid = [u8; 16];

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Object {
    pub client: u32,
    pub parent: u32,
    pub handle: u32,
    /// For a device, the driver's GPU id; 0 where it is not known.
    pub gpu_id: u32,
}

/// The hierarchies whose paths are captured, as `/proc/PID/cgroup` names them.
pub const HIERARCHIES: [&str; 4] = ["", "memory", "freezer", "name=systemd"];
pub const MAX_CGROUP_PATH: usize = 512;

/// A process's first call. The paths follow in the order of [`HIERARCHIES`], each as its
/// components from the leaf upwards, each component ended by a NUL.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Contact {
    pub name: Name,
    pub path_bytes: [u16; HIERARCHIES.len()],
    /// A bit for each hierarchy that this host has.
    pub mounted: u32,
    /// Not 0 if a path was too long and lacks its outer components.
    pub truncated: u32,
}

/// Indices into the array of losses.
pub mod loss {
    pub const EVENTS: u32 = 0;
    pub const CALLS: u32 = 1;
    pub const PROCESSES: u32 = 2;
    pub const OBJECTS: u32 = 3;
    pub const KINDS: u32 = 4;
}
