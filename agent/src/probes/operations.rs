//! The driver's ioctls: their names, and where each keeps its status.
//!
//! Sizes and offsets are those of the headers in NVIDIA/open-gpu-kernel-modules, 515 to 595.

use gpuledger_ebpf::{Decoder, Layout, decoder_slot, interface, role};

use crate::{driver::Version, observation::OTHER};

/// The first driver version with a layout, the argument's size, and the offset of its status.
type Since = (Version, u16, u16);

struct Operation {
    name: &'static str,
    interface: u8,
    command: u32,
    /// Oldest first. Empty if it reports through errno alone.
    layouts: &'static [Since],
    role: u8,
}

const fn rm(name: &'static str, number: u32, layouts: &'static [Since]) -> Operation {
    let command = (b'F' as u32) << 8 | number;
    Operation {
        name,
        interface: interface::RESOURCE_MANAGER,
        command,
        layouts,
        role: role::NONE,
    }
}

const fn uvm(name: &'static str, command: u32, layouts: &'static [Since]) -> Operation {
    Operation {
        name,
        interface: interface::UVM,
        command,
        layouts,
        role: role::NONE,
    }
}

impl Operation {
    const fn with(self, role: u8) -> Self {
        Self { role, ..self }
    }

    /// One layout for each size. Where versions differ within a size, the version decides.
    fn layouts(&self, version: Option<Version>) -> Vec<Layout> {
        let mut layouts: Vec<Layout> = Vec::new();
        for &(since, size, status_offset) in self.layouts {
            match layouts.iter().position(|layout| layout.size == size) {
                None => layouts.push(Layout {
                    size,
                    status_offset,
                }),
                Some(index) if version.is_none_or(|version| version >= since) => {
                    layouts[index].status_offset = status_offset;
                }
                Some(_) => {}
            }
        }
        // UVM gives no size to go by, and a status read at a guessed offset would be an invention.
        let is_guess =
            version.is_none() && self.interface == interface::UVM && self.layouts.len() > 1;
        if is_guess { Vec::new() } else { layouts }
    }
}

const ALL: Version = Version([0, 0, 0]);
const V525: Version = Version([525, 0, 0]);
const V535: Version = Version([535, 0, 0]);
const V550: Version = Version([550, 0, 0]);
/// The 550.40 betas still have the older layout.
const V550_41: Version = Version([550, 41, 0]);
const V560: Version = Version([560, 0, 0]);
const V565: Version = Version([565, 0, 0]);
const V570: Version = Version([570, 0, 0]);
const V580: Version = Version([580, 0, 0]);
const V590: Version = Version([590, 0, 0]);

/// The probes know an operation by its place here, from 1 on.
#[rustfmt::skip]
const OPERATIONS: &[Operation] = &[
    rm("NV_ESC_RM_ALLOC_MEMORY", 0x27, &[(ALL, 56, 40)]),
    rm("NV_ESC_RM_ALLOC_OBJECT", 0x28, &[(ALL, 20, 16)]),
    rm("NV_ESC_RM_FREE", 0x29, &[(ALL, 16, 12)]).with(role::FREE),
    rm("NV_ESC_RM_CONTROL", 0x2a, &[(ALL, 32, 28)]).with(role::CONTROL),
    rm("NV_ESC_RM_ALLOC", 0x2b, &[(ALL, 32, 24), (ALL, 40, 32), (V525, 40, 36), (V535, 32, 28), (V535, 48, 40)]).with(role::ALLOCATE),
    rm("NV_ESC_RM_CONFIG_GET", 0x32, &[]),
    rm("NV_ESC_RM_CONFIG_SET", 0x33, &[]),
    rm("NV_ESC_RM_DUP_OBJECT", 0x34, &[(ALL, 28, 24)]),
    rm("NV_ESC_RM_SHARE", 0x35, &[(ALL, 24, 20)]),
    rm("NV_ESC_RM_CONFIG_GET_EX", 0x37, &[]),
    rm("NV_ESC_RM_CONFIG_SET_EX", 0x38, &[]),
    rm("NV_ESC_RM_I2C_ACCESS", 0x39, &[(ALL, 32, 24)]),
    rm("NV_ESC_RM_IDLE_CHANNELS", 0x41, &[(ALL, 56, 48)]),
    rm("NV_ESC_RM_VID_HEAP_CONTROL", 0x4a, &[(ALL, 184, 20)]),
    rm("NV_ESC_RM_ACCESS_REGISTRY", 0x4d, &[(ALL, 72, 64)]),
    rm("NV_ESC_RM_MAP_MEMORY", 0x4e, &[(ALL, 56, 40)]),
    rm("NV_ESC_RM_UNMAP_MEMORY", 0x4f, &[(ALL, 32, 24)]),
    rm("NV_ESC_RM_GET_EVENT_DATA", 0x52, &[(ALL, 16, 12)]),
    rm("NV_ESC_RM_ALLOC_CONTEXT_DMA2", 0x54, &[(ALL, 56, 48)]),
    rm("NV_ESC_RM_ADD_VBLANK_CALLBACK", 0x56, &[(ALL, 56, 52)]),
    rm("NV_ESC_RM_MAP_MEMORY_DMA", 0x57, &[(ALL, 56, 48), (V580, 64, 56)]),
    rm("NV_ESC_RM_UNMAP_MEMORY_DMA", 0x58, &[(ALL, 40, 32), (V550, 48, 40)]),
    rm("NV_ESC_RM_BIND_CONTEXT_DMA", 0x59, &[(ALL, 16, 12)]),
    rm("NV_ESC_RM_EXPORT_OBJECT_TO_FD", 0x5c, &[]),
    rm("NV_ESC_RM_IMPORT_OBJECT_FROM_FD", 0x5d, &[]),
    rm("NV_ESC_RM_UPDATE_DEVICE_MAPPING_INFO", 0x5e, &[(ALL, 40, 32)]),
    rm("NV_ESC_RM_LOCKLESS_DIAGNOSTIC", 0x5f, &[]),
    rm("NV_ESC_CARD_INFO", 0xc8, &[]),
    rm("NV_ESC_REGISTER_FD", 0xc9, &[]),
    rm("NV_ESC_ALLOC_OS_EVENT", 0xce, &[(ALL, 16, 12)]),
    rm("NV_ESC_FREE_OS_EVENT", 0xcf, &[(ALL, 16, 12)]),
    rm("NV_ESC_STATUS_CODE", 0xd1, &[(ALL, 12, 8)]),
    rm("NV_ESC_CHECK_VERSION_STR", 0xd2, &[]),
    rm("NV_ESC_IOCTL_XFER_CMD", 0xd3, &[]),
    rm("NV_ESC_ATTACH_GPUS_TO_FD", 0xd4, &[]),
    rm("NV_ESC_QUERY_DEVICE_INTR", 0xd5, &[(ALL, 8, 4)]),
    rm("NV_ESC_SYS_PARAMS", 0xd6, &[]),
    rm("NV_ESC_NUMA_INFO", 0xd7, &[]),
    rm("NV_ESC_SET_NUMA_STATUS", 0xd8, &[]),
    rm("NV_ESC_EXPORT_TO_DMABUF_FD", 0xd9, &[(ALL, 2600, 2592), (V570, 2608, 2600)]),
    rm("NV_ESC_WAIT_OPEN_COMPLETE", 0xda, &[(ALL, 8, 4)]),
    uvm("UVM_INITIALIZE", 0x3000_0001, &[(ALL, 0, 8)]),
    uvm("UVM_DEINITIALIZE", 0x3000_0002, &[]),
    uvm("UVM_CREATE_RANGE_GROUP", 23, &[(ALL, 0, 8)]),
    uvm("UVM_DESTROY_RANGE_GROUP", 24, &[(ALL, 0, 8)]),
    uvm("UVM_REGISTER_GPU_VASPACE", 25, &[(ALL, 0, 28)]).with(role::REGISTER_ADDRESS_SPACE),
    uvm("UVM_UNREGISTER_GPU_VASPACE", 26, &[(ALL, 0, 16)]).with(role::UNREGISTER_ADDRESS_SPACE),
    uvm("UVM_REGISTER_CHANNEL", 27, &[(ALL, 0, 48)]),
    uvm("UVM_UNREGISTER_CHANNEL", 28, &[(ALL, 0, 24), (V590, 0, 8)]),
    uvm("UVM_ENABLE_PEER_ACCESS", 29, &[(ALL, 0, 32)]),
    uvm("UVM_DISABLE_PEER_ACCESS", 30, &[(ALL, 0, 32)]),
    uvm("UVM_SET_RANGE_GROUP", 31, &[(ALL, 0, 24)]),
    uvm("UVM_MAP_EXTERNAL_ALLOCATION", 33, &[(ALL, 0, 1196), (V550_41, 0, 9260)]),
    uvm("UVM_FREE", 34, &[(ALL, 0, 16), (V590, 0, 8)]),
    uvm("UVM_MEM_MAP", 35, &[(ALL, 0, 16)]),
    uvm("UVM_REGISTER_GPU", 37, &[(ALL, 0, 36)]),
    uvm("UVM_UNREGISTER_GPU", 38, &[(ALL, 0, 16)]),
    uvm("UVM_PAGEABLE_MEM_ACCESS", 39, &[(ALL, 0, 4)]),
    uvm("UVM_PREVENT_MIGRATION_RANGE_GROUPS", 40, &[(ALL, 0, 264)]),
    uvm("UVM_ALLOW_MIGRATION_RANGE_GROUPS", 41, &[(ALL, 0, 264)]),
    uvm("UVM_SET_PREFERRED_LOCATION", 42, &[(ALL, 0, 32), (V550, 0, 36)]),
    uvm("UVM_UNSET_PREFERRED_LOCATION", 43, &[(ALL, 0, 16)]),
    uvm("UVM_ENABLE_READ_DUPLICATION", 44, &[(ALL, 0, 16)]),
    uvm("UVM_DISABLE_READ_DUPLICATION", 45, &[(ALL, 0, 16)]),
    uvm("UVM_SET_ACCESSED_BY", 46, &[(ALL, 0, 32)]),
    uvm("UVM_UNSET_ACCESSED_BY", 47, &[(ALL, 0, 32)]),
    uvm("UVM_MIGRATE", 51, &[(ALL, 0, 72)]),
    uvm("UVM_MIGRATE_RANGE_GROUP", 53, &[(ALL, 0, 24)]),
    uvm("UVM_ENABLE_SYSTEM_WIDE_ATOMICS", 54, &[(ALL, 0, 16)]),
    uvm("UVM_DISABLE_SYSTEM_WIDE_ATOMICS", 55, &[(ALL, 0, 16)]),
    uvm("UVM_TOOLS_INIT_EVENT_TRACKER", 56, &[(ALL, 0, 48), (V560, 0, 52), (V565, 0, 48)]),
    uvm("UVM_TOOLS_SET_NOTIFICATION_THRESHOLD", 57, &[(ALL, 0, 4)]),
    uvm("UVM_TOOLS_EVENT_QUEUE_ENABLE_EVENTS", 58, &[(ALL, 0, 8)]),
    uvm("UVM_TOOLS_EVENT_QUEUE_DISABLE_EVENTS", 59, &[(ALL, 0, 8)]),
    uvm("UVM_TOOLS_ENABLE_COUNTERS", 60, &[(ALL, 0, 8)]),
    uvm("UVM_TOOLS_DISABLE_COUNTERS", 61, &[(ALL, 0, 8)]),
    uvm("UVM_TOOLS_READ_PROCESS_MEMORY", 62, &[(ALL, 0, 32)]),
    uvm("UVM_TOOLS_WRITE_PROCESS_MEMORY", 63, &[(ALL, 0, 32)]),
    uvm("UVM_TOOLS_GET_PROCESSOR_UUID_TABLE", 64, &[(ALL, 0, 12), (V565, 0, 8)]),
    uvm("UVM_MAP_DYNAMIC_PARALLELISM_REGION", 65, &[(ALL, 0, 32)]),
    uvm("UVM_UNMAP_EXTERNAL", 66, &[(ALL, 0, 32)]),
    uvm("UVM_TOOLS_FLUSH_EVENTS", 67, &[(ALL, 0, 0)]),
    uvm("UVM_ALLOC_SEMAPHORE_POOL", 68, &[(ALL, 0, 1176), (V550_41, 0, 9240)]),
    uvm("UVM_CLEAN_UP_ZOMBIE_RESOURCES", 69, &[(ALL, 0, 0)]),
    uvm("UVM_PAGEABLE_MEM_ACCESS_ON_GPU", 70, &[(ALL, 0, 20)]),
    uvm("UVM_POPULATE_PAGEABLE", 71, &[(ALL, 0, 20)]),
    uvm("UVM_VALIDATE_VA_RANGE", 72, &[(ALL, 0, 16)]),
    uvm("UVM_CREATE_EXTERNAL_RANGE", 73, &[(ALL, 0, 16)]),
    uvm("UVM_MAP_EXTERNAL_SPARSE", 74, &[(ALL, 0, 32)]),
    uvm("UVM_MM_INITIALIZE", 75, &[(ALL, 0, 4)]),
    uvm("UVM_TOOLS_INIT_EVENT_TRACKER_V2", 76, &[]),
    uvm("UVM_TOOLS_GET_PROCESSOR_UUID_TABLE_V2", 77, &[]),
    uvm("UVM_ALLOC_DEVICE_P2P", 78, &[(ALL, 0, 52)]),
    uvm("UVM_CLEAR_ALL_ACCESS_COUNTERS", 79, &[(ALL, 0, 0)]),
    uvm("UVM_DISCARD", 80, &[(ALL, 0, 24)]),
];

pub fn name(operation: u8) -> &'static str {
    usize::from(operation)
        .checked_sub(1)
        .and_then(|index| OPERATIONS.get(index))
        .map_or(OTHER, |known| known.name)
}

/// The entries of the probes' decoder map for a driver version, with their slots.
pub fn decoders(version: Option<Version>) -> impl Iterator<Item = (u32, Decoder)> {
    OPERATIONS
        .iter()
        .zip(1..)
        .filter_map(move |(known, operation)| {
            let mut decoder = Decoder {
                operation,
                role: known.role,
                ..Decoder::default()
            };
            for (place, layout) in decoder.layouts.iter_mut().zip(known.layouts(version)) {
                *place = layout;
                decoder.layout_count += 1;
            }
            Some((decoder_slot(known.interface, known.command)?, decoder))
        })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn status_offset(operation: &str, size: u16, version: &str) -> Option<u16> {
        let mut decoders = decoders(Version::parse(version));
        let (_, decoder) = decoders
            .find(|(_, decoder)| name(decoder.operation) == operation)
            .unwrap();
        let layouts = &decoder.layouts[..decoder.layout_count.into()];
        layouts
            .iter()
            .find(|layout| layout.size == size)
            .map(|layout| layout.status_offset)
    }

    #[test]
    fn every_operation_has_a_slot_of_its_own_with_room_for_its_layouts() {
        let slots: BTreeSet<u32> = decoders(None).map(|(slot, _)| slot).collect();
        assert_eq!(slots.len(), OPERATIONS.len());
        let room = Decoder::default().layouts.len();
        assert!(
            OPERATIONS
                .iter()
                .all(|known| known.layouts(Some(V590)).len() <= room)
        );
    }

    #[test]
    fn the_version_decides_where_the_size_cannot() {
        assert_eq!(status_offset("NV_ESC_RM_ALLOC", 32, "525.147.05"), Some(24));
        assert_eq!(status_offset("NV_ESC_RM_ALLOC", 32, "535.43.02"), Some(28));
        assert_eq!(status_offset("NV_ESC_RM_ALLOC", 32, "unknown"), Some(28));
        assert_eq!(status_offset("NV_ESC_RM_ALLOC", 48, "580.142"), Some(40));
        assert_eq!(status_offset("NV_ESC_RM_ALLOC", 56, "580.142"), None);
        assert_eq!(status_offset("UVM_FREE", 0, "580.142"), Some(16));
        assert_eq!(status_offset("UVM_FREE", 0, "590.44.01"), Some(8));
        assert_eq!(status_offset("UVM_FREE", 0, "unknown"), None);
    }
}
