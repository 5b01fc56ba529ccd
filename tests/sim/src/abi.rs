//! The driver's ioctl interface, from the headers of NVIDIA/open-gpu-kernel-modules.
//!
//! Structures differ between versions, so they are handled as bytes with named offsets.

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::scenario::AllocLayout;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Version(pub u32, pub u32);

impl Version {
    pub fn parse(text: &str) -> Result<Self> {
        let parts: Option<Vec<u32>> = text.split('.').map(|part| part.parse().ok()).collect();
        let parts = parts.unwrap_or_default();
        ensure!(
            matches!(parts.len(), 2 | 3),
            "{text:?} is not a driver version like 580.105.08"
        );
        Ok(Self(parts[0], parts[1]))
    }
}

/// A structure's bytes. An offset outside them is a bug, so check the size first.
pub trait Fields {
    fn at<T: Pod>(&self, offset: usize) -> T;
    fn put<T: Pod>(&mut self, offset: usize, value: T);
    fn put_bytes(&mut self, offset: usize, bytes: &[u8]);
}

impl Fields for [u8] {
    fn at<T: Pod>(&self, offset: usize) -> T {
        bytemuck::pod_read_unaligned(&self[offset..offset + size_of::<T>()])
    }

    fn put<T: Pod>(&mut self, offset: usize, value: T) {
        self.put_bytes(offset, bytemuck::bytes_of(&value));
    }

    fn put_bytes(&mut self, offset: usize, bytes: &[u8]) {
        self[offset..offset + bytes.len()].copy_from_slice(bytes);
    }
}

macro_rules! named {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*
        const NAMES: &[(u32, &str)] = &[$(($name, stringify!($name))),*];

        pub fn name(value: u32) -> Option<&'static str> {
            NAMES.iter().find(|entry| entry.0 == value).map(|entry| entry.1)
        }
    };
}

/// Calls on `nvidiactl` and `nvidiaN`: nv-ioctl-numbers.h and nv_escape.h.
pub mod escape {
    named! {
        NV_ESC_RM_FREE = 0x29,
        NV_ESC_RM_CONTROL = 0x2a,
        NV_ESC_RM_ALLOC = 0x2b,
        NV_ESC_CARD_INFO = 200,
        NV_ESC_REGISTER_FD = 201,
        NV_ESC_CHECK_VERSION_STR = 210,
        NV_ESC_ATTACH_GPUS_TO_FD = 212,
        NV_ESC_SYS_PARAMS = 214,
        NV_ESC_NUMA_INFO = 215,
        NV_ESC_WAIT_OPEN_COMPLETE = 218,
    }

    /// `_IOWR('F', number, size)`
    pub fn request(number: u32, size: usize) -> u32 {
        3 << 30 | (size as u32) << 16 | u32::from(b'F') << 8 | number
    }
}

/// Calls on `nvidia-uvm`: uvm_ioctl.h and uvm_linux_ioctl.h.
pub mod uvm {
    use super::Version;

    named! {
        UVM_INITIALIZE = 0x3000_0001,
        UVM_DEINITIALIZE = 0x3000_0002,
        UVM_REGISTER_GPU_VASPACE = 25,
        UVM_UNREGISTER_GPU_VASPACE = 26,
        UVM_REGISTER_CHANNEL = 27,
        UVM_UNREGISTER_CHANNEL = 28,
        UVM_REGISTER_GPU = 37,
        UVM_UNREGISTER_GPU = 38,
        UVM_PAGEABLE_MEM_ACCESS = 39,
        UVM_CREATE_EXTERNAL_RANGE = 73,
        UVM_MM_INITIALIZE = 75,
    }

    pub struct Layout {
        pub size: usize,
        pub status: usize,
        /// Whether it starts with a GPU's UUID.
        pub names_gpu: bool,
    }

    pub fn layout(number: u32, version: Version) -> Option<Layout> {
        let (size, status, names_gpu) = match number {
            UVM_INITIALIZE => (16, 8, false),
            UVM_REGISTER_GPU_VASPACE => (32, 28, true),
            UVM_UNREGISTER_GPU_VASPACE | UVM_UNREGISTER_GPU => (20, 16, true),
            UVM_REGISTER_CHANNEL => (56, 48, true),
            UVM_UNREGISTER_CHANNEL if version.0 < 590 => (28, 24, true),
            UVM_UNREGISTER_CHANNEL => (12, 8, false),
            UVM_REGISTER_GPU => (40, 36, true),
            UVM_PAGEABLE_MEM_ACCESS | UVM_MM_INITIALIZE => (8, 4, false),
            UVM_CREATE_EXTERNAL_RANGE => (24, 16, false),
            _ => return None,
        };
        Some(Layout {
            size,
            status,
            names_gpu,
        })
    }
}

/// nvstatuscodes.h
pub mod status {
    use anyhow::{Context, Result};

    named! {
        NV_OK = 0,
        NV_ERR_GPU_IS_LOST = 0x0f,
        NV_ERR_INSERT_DUPLICATE_NAME = 0x19,
        NV_ERR_INSUFFICIENT_RESOURCES = 0x1a,
        NV_ERR_INSUFFICIENT_PERMISSIONS = 0x1b,
        NV_ERR_INVALID_ADDRESS = 0x1e,
        NV_ERR_INVALID_ARGUMENT = 0x1f,
        NV_ERR_INVALID_CLIENT = 0x23,
        NV_ERR_INVALID_DEVICE = 0x26,
        NV_ERR_INVALID_OBJECT_PARENT = 0x36,
        NV_ERR_INVALID_PARAM_STRUCT = 0x3a,
        NV_ERR_INVALID_STATE = 0x40,
        NV_ERR_NO_MEMORY = 0x51,
        NV_ERR_NOT_SUPPORTED = 0x56,
        NV_ERR_OBJECT_NOT_FOUND = 0x57,
        NV_ERR_RESET_REQUIRED = 0x62,
        NV_ERR_STATE_IN_USE = 0x63,
        NV_ERR_TIMEOUT = 0x65,
        NV_ERR_GENERIC = 0xffff,
    }

    pub fn by_name(name: &str) -> Result<u32> {
        let entry = NAMES.iter().find(|entry| entry.1 == name);
        Ok(entry
            .with_context(|| format!("the simulator knows no status {name}"))?
            .0)
    }
}

pub fn errno_by_name(name: &str) -> Result<i32> {
    (1..=libc::EHWPOISON)
        .find(|&number| format!("{:?}", Errno::from_raw(number)) == name)
        .with_context(|| format!("{name} is not an errno"))
}

/// The classes of objects; those of channels and engines are Hopper's.
pub mod class {
    pub const NV01_ROOT: u32 = 0;
    pub const NV01_ROOT_NON_PRIV: u32 = 1;
    pub const NV01_MEMORY_LOCAL_USER: u32 = 0x40;
    pub const NV01_ROOT_CLIENT: u32 = 0x41;
    pub const NV01_DEVICE_0: u32 = 0x80;
    pub const NV20_SUBDEVICE_0: u32 = 0x2080;
    pub const FERMI_VASPACE_A: u32 = 0x90f1;
    pub const KEPLER_CHANNEL_GROUP_A: u32 = 0xa06c;
    pub const HOPPER_CHANNEL_GPFIFO_A: u32 = 0xc86f;
    pub const HOPPER_A: u32 = 0xcb97;
    pub const HOPPER_COMPUTE_A: u32 = 0xcbc0;

    /// Where `size` is in `NV_MEMORY_ALLOCATION_PARAMS`.
    pub const MEMORY_SIZE: usize = 64;
}

/// What `NVOS00`, `NVOS21` and `NVOS64_PARAMETERS` start with.
pub mod object {
    pub const CLIENT: usize = 0;
    pub const PARENT: usize = 4;
    pub const HANDLE: usize = 8;
    /// `NVOS00_PARAMETERS`, for freeing, ends here.
    pub const FREE_STATUS: usize = 12;
    pub const FREE_SIZE: usize = 16;
    pub const CLASS: usize = 12;
    pub const PARAMS: usize = 16;
}

/// Where the rest of an allocation's fields are.
pub struct AllocFields {
    pub size: usize,
    pub params_size: Option<usize>,
    pub status: usize,
}

impl AllocFields {
    pub fn of(layout: AllocLayout, version: Version) -> Self {
        let (size, params_size, status) = match (layout, version.0) {
            (AllocLayout::Nvos21, 535..) => (32, Some(24), 28),
            (AllocLayout::Nvos21, _) => (32, None, 24),
            (AllocLayout::Nvos64, 535..) => (48, Some(32), 40),
            (AllocLayout::Nvos64, 525..) => (40, None, 36),
            (AllocLayout::Nvos64, _) => (40, None, 32),
        };
        Self {
            size,
            params_size,
            status,
        }
    }
}

/// `NVOS54_PARAMETERS`, and the commands of ctrl0000*.h and ctrl2080tmr.h.
pub mod control {
    pub const CLIENT: usize = 0;
    pub const OBJECT: usize = 4;
    pub const COMMAND: usize = 8;
    pub const PARAMS: usize = 16;
    pub const PARAMS_SIZE: usize = 24;
    pub const STATUS: usize = 28;
    pub const SIZE: usize = 32;

    pub const GET_BUILD_VERSION: u32 = 0x101;
    pub const GET_FEATURES: u32 = 0x1f0;
    pub const GET_ATTACHED_IDS: u32 = 0x201;
    pub const GET_ID_INFO: u32 = 0x202;
    pub const GET_ID_INFO_V2: u32 = 0x205;
    pub const GET_PROBED_IDS: u32 = 0x214;
    pub const ATTACH_IDS: u32 = 0x215;
    pub const DETACH_IDS: u32 = 0x216;
    pub const GET_PCI_INFO: u32 = 0x21b;
    pub const SET_INHERITED_SHARE_POLICY: u32 = 0xd04;
    pub const TIMER_GET_TIME: u32 = 0x2080_0403;

    /// In both forms of `GET_ID_INFO`, which start with the GPU's id.
    pub const DEVICE_INSTANCE: usize = 8;
}

/// `nv_ioctl_card_info_t`
pub mod card {
    pub const VALID: usize = 0;
    pub const BUS: usize = 8;
    pub const VENDOR: usize = 12;
    pub const DEVICE: usize = 14;
    pub const GPU_ID: usize = 16;
    pub const FB_SIZE: usize = 48;
    pub const MINOR: usize = 56;
    pub const SIZE: usize = 72;
    pub const MAX: usize = 32;
}

/// `nv_ioctl_rm_api_version_t`
pub mod version_check {
    pub const COMMAND: usize = 0;
    pub const REPLY: usize = 4;
    pub const TEXT: usize = 8;
    pub const SIZE: usize = 72;
    pub const STRICT: u32 = 0;
}

/// How the driver is to answer the next ioctl on a file.
///
/// Not NVIDIA's: a workload `write`s it to the file, so that the ioctl itself carries no mark.
#[derive(Default, Deserialize, Serialize)]
pub struct Script {
    pub status: Option<u32>,
    pub errno: Option<i32>,
    pub delay: std::time::Duration,
    /// From a process that no scenario describes: the share that it wants of its GPUs from now on.
    pub busy: Option<f64>,
}

/// Not NVIDIA's either: what a `read` of a device file gives, for a process that has no plan.
#[derive(Deserialize, Serialize)]
pub struct Inventory {
    pub driver: String,
    pub cards: Vec<ListedCard>,
}

#[derive(Deserialize, Serialize)]
pub struct ListedCard {
    pub id: u32,
    pub minor: u32,
    pub uuid: [u8; 16],
}
