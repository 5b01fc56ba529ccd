//! The state that the simulator shares with every process that loads the library: a mapped file.

use std::fs::{File, Permissions};
use std::io;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

use memmap2::MmapRaw;

use crate::bell::Bell;
use crate::calls;
use crate::values::Values;

/// The board's name, in the library's directory.
pub const FILE_NAME: &str = "nvml-board";
pub const MAX_GPUS: usize = 16;
pub const MAX_FAULTS: usize = 32;
pub const MAX_PROCESSES: usize = 1024;
pub const MAX_XIDS: usize = 64;
/// How many MIG devices a card can have at once, and how many it can ever have had.
pub const MIG_SLOTS: u32 = 7;
pub const MAX_MIG_DEVICES: usize = 32;
/// In place of an instance's id, outside MIG.
pub const NO_INSTANCE: u32 = u32::MAX;
/// How many samples the driver keeps.
pub const RING: usize = 72;

/// Plain fields are set before the file has readers. Any bytes are a valid value.
#[repr(C)]
pub struct Board {
    pub driver_version: Text,
    /// Its first two numbers.
    pub driver: [u32; 2],
    /// Not zero where those process rows have 32 bytes.
    pub wide_v2_rows: u32,
    pub wide_v3_rows: u32,
    /// Not zero where utilization samples that are all zero give NOT_FOUND.
    pub quiet_when_idle: u32,
    pub gpu_count: u32,
    pub fault_count: u32,
    pub faults: [Fault; MAX_FAULTS],
    /// The scenario's time zero in Unix µs; 0 until it plays.
    pub zero_us: AtomicU64,
    /// In the order of [`calls::NAMES`].
    pub calls: [AtomicU64; calls::NAMES.len()],
    /// Rings after each Xid error.
    pub bell: Bell,
    /// By NVML index.
    pub gpus: [Gpu; MAX_GPUS],
}

#[repr(C)]
pub struct Text([u8; 96]);

impl Text {
    /// Cuts what doesn't fit, as NVML's own buffers do.
    pub fn new(text: &str) -> Self {
        let mut bytes = [0; 96];
        let length = text.len().min(bytes.len() - 1);
        bytes[..length].copy_from_slice(&text.as_bytes()[..length]);
        Self(bytes)
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

#[repr(C)]
pub struct Fault {
    /// A position in [`calls::NAMES`].
    pub call: u32,
    /// An NVML index, or [`Fault::ALL_GPUS`].
    pub gpu: u32,
    pub effect: u32,
    /// From time zero. All the time before it counts as -1.
    pub from_us: i64,
    pub until_us: i64,
}

impl Fault {
    pub const ALL_GPUS: u32 = u32::MAX;
    pub const HANG: u32 = 1;
    pub const CRASH: u32 = 2;
    pub const NOT_SUPPORTED: u32 = 3;
    pub const GARBAGE: u32 = 4;
}

#[repr(C)]
pub struct Gpu {
    pub name: Text,
    pub uuid: Text,
    pub index: u32,
    pub minor: u32,
    pub bus: u32,
    pub pci_device_id: u32,
    pub memory_total: u64,
    pub memory_reserved: u64,
    pub sample_period_us: u32,
    /// These three are 0 or 1.
    pub has_process_rows: u32,
    pub has_process_memory: u32,
    pub has_gpm: u32,
    /// A bit for each GPM metric's id that is not supported.
    pub gpm_missing: u64,
    pub mig_device_count: u32,
    pub mig_devices: [MigDevice; MAX_MIG_DEVICES],
    pub values: Values,
    /// An entry is complete before it is counted.
    pub xid_count: AtomicU32,
    pub xids: [Xid; MAX_XIDS],
    /// Odd while the fields below, or the MIG devices', are being written.
    version: AtomicU64,
    /// What GPM counts, and the time up to which it has.
    pub busy_ns: AtomicU64,
    pub busy_at_unix_us: AtomicU64,
    /// Samples ever taken; sample `n` is at `n % RING`.
    pub taken: AtomicU64,
    pub ring: [Sample; RING],
    pub process_count: AtomicU32,
    pub processes: [Process; MAX_PROCESSES],
}

/// A compute instance, with what it shares with the others in its GPU instance.
#[repr(C)]
pub struct MigDevice {
    pub name: Text,
    pub uuid: Text,
    pub slot: u32,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    pub slices: u32,
    pub compute_slices: u32,
    pub memory_total: u64,
    pub memory_overhead: u64,
    /// 0 or 1.
    pub exists: AtomicU32,
    /// Of the whole GPU instance, since it was made.
    pub busy_ns: AtomicU64,
}

#[repr(C)]
pub struct Xid {
    pub number: AtomicU32,
    pub gpu_instance: AtomicU32,
    pub compute_instance: AtomicU32,
}

/// The arrays are for SM, memory, encoder and decoder.
#[repr(C)]
pub struct Sample {
    pub unix_us: AtomicU64,
    pub power_mw: AtomicU32,
    /// A [`Process::id`], or 0 for nobody.
    pub owners: [AtomicU32; 4],
    pub percent: [AtomicU32; 4],
}

/// A process, or a vGPU host's guest.
#[repr(C)]
pub struct Process {
    /// Its pid, or its vGPU instance.
    pub id: AtomicU32,
    /// Which lists it is in, as a mask of this type's constants.
    pub lists: AtomicU32,
    pub bytes: AtomicU64,
    pub gpu_instance: AtomicU32,
    pub compute_instance: AtomicU32,
    /// A guest's UUID, as text.
    pub vm_id: [AtomicU8; 36],
}

impl Process {
    pub const COMPUTE: u32 = 1;
    pub const GRAPHICS: u32 = 2;
    pub const MPS: u32 = 4;
    pub const VGPU: u32 = 8;
}

impl Gpu {
    /// Makes the stores of `change` appear at once. There must be one writer at a time.
    pub fn write(&self, change: impl FnOnce(&Self)) {
        self.version.fetch_add(1, Relaxed);
        fence(Release);
        change(self);
        self.version.fetch_add(1, Release);
    }

    /// Repeats `look` until no write overlapped it. Readers hold no lock, so they may be killed.
    pub fn read<T>(&self, look: impl Fn(&Self) -> T) -> T {
        loop {
            let before = self.version.load(Acquire);
            let seen = look(self);
            fence(Acquire);
            if before.is_multiple_of(2) && self.version.load(Relaxed) == before {
                return seen;
            }
            std::thread::yield_now();
        }
    }
}

/// A mapped [`Board`].
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Makes the file, and lets `fill` set the plain fields of a zeroed board.
    pub fn create(path: &Path, fill: impl FnOnce(&mut Board)) -> io::Result<Self> {
        let file = File::create_new(path)?;
        // Unprivileged readers count their calls too.
        file.set_permissions(Permissions::from_mode(0o666))?;
        file.set_len(size_of::<Board>() as u64)?;
        let mapping = Self::open(path)?;
        // SAFETY: as in `deref`; and the file is new, so this is the only reference.
        fill(unsafe { &mut *mapping.0.as_mut_ptr().cast() });
        Ok(mapping)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let map = MmapRaw::map_raw(&File::options().read(true).write(true).open(path)?)?;
        if map.len() != size_of::<Board>() {
            return Err(io::Error::other("the board is from another build"));
        }
        Ok(Self(map))
    }
}

impl Deref for Mapping {
    type Target = Board;

    fn deref(&self) -> &Board {
        // SAFETY: the map is page-aligned and of a board's size, any bytes are a valid board, and
        // only its atomics change after `create`.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
