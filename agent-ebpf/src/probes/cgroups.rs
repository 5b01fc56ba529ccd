//! Copies a task's cgroup paths, which may be gone by the time that the agent could look.
//!
//! Loop state is kept in the map and read back as volatile. The verifier then knows nothing of
//! it, so every turn of a loop looks alike and is checked once.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;
use gpuledger_ebpf::{Contact, HIERARCHIES, MAX_CGROUP_PATH};

use crate::kernel::{Address, constant};

const MAX_HIERARCHIES: usize = 24;
const MAX_DEPTH: usize = 32;
/// `NAME_MAX` and a NUL.
const MAX_COMPONENT: usize = 256;
pub const PATHS_CAPACITY: usize = HIERARCHIES.len() * MAX_CGROUP_PATH;

#[repr(C)]
pub struct Paths {
    /// A component is copied before its length is known, so there is room for one more.
    bytes: [u8; PATHS_CAPACITY + MAX_COMPONENT],
    used: usize,
    /// The task's cgroup in each of [`HIERARCHIES`], or 0.
    cgroups: [u64; HIERARCHIES.len()],
}

impl Paths {
    #[inline(always)]
    pub fn used(&self) -> usize {
        // SAFETY: a reference is valid to read.
        unsafe { core::ptr::read_volatile(&self.used) }
    }
}

#[inline(always)]
pub fn capture(task: Address, contact: &mut Contact, paths: &mut Paths) {
    paths.used = 0;
    paths.cgroups = [0; HIERARCHIES.len()];
    find_cgroups(task, paths);
    contact.mounted = 0;
    contact.truncated = 0;
    for (index, bytes) in contact.path_bytes.iter_mut().enumerate() {
        let cgroup = paths.cgroups[index];
        let start = paths.used();
        if cgroup != 0 {
            contact.mounted |= 1 << index;
            contact.truncated |= u32::from(append_path(Address(cgroup), paths).is_none());
        }
        *bytes = paths.used().wrapping_sub(start) as u16;
    }
}

/// `name=systemd` has no controller to reach it by, so this walks the task's hierarchies.
#[inline(never)]
fn find_cgroups(task: Address, paths: &mut Paths) -> Option<()> {
    let head = task
        .follow(constant!(task_cgroups))?
        .at(constant!(cgroups_links));
    let mut entry = head;
    for _ in 0..MAX_HIERARCHIES {
        entry = entry.follow(0).filter(|&next| next != head)?;
        let link = Address(entry.0.wrapping_sub(constant!(link_list).into()));
        let cgroup = link.follow(constant!(link_cgroup))?;
        let root = cgroup.follow(constant!(cgroup_root))?;
        let controllers: u32 = root.read(constant!(root_controllers))?;
        if root.read::<u32>(constant!(root_id))? == 0 {
            paths.cgroups[0] = cgroup.0;
        } else if controllers & constant!(memory_controller_bit) != 0 {
            paths.cgroups[1] = cgroup.0;
        } else if controllers & constant!(freezer_controller_bit) != 0 {
            paths.cgroups[2] = cgroup.0;
        } else if root.read::<u64>(constant!(root_name))? == u64::from_le_bytes(*b"systemd\0") {
            paths.cgroups[3] = cgroup.0;
        }
    }
    Some(())
}

/// `None` if the root was not reached.
#[inline(never)]
fn append_path(cgroup: Address, paths: &mut Paths) -> Option<()> {
    let limit = paths.used().wrapping_add(MAX_CGROUP_PATH);
    let mut node = cgroup.follow(constant!(cgroup_node))?;
    for _ in 0..MAX_DEPTH {
        let Some(parent) = node.follow(constant!(node_parent)) else {
            return Some(());
        };
        let name = node.follow(constant!(node_name))?;
        let at = paths.used() % PATHS_CAPACITY;
        // SAFETY: `bytes` has room for MAX_COMPONENT at any index below PATHS_CAPACITY.
        let copied = unsafe {
            let target = paths.bytes.as_mut_ptr().add(at);
            bpf_probe_read_kernel_str(target.cast(), MAX_COMPONENT as u32, name.0 as *const _)
        };
        let end = paths.used().wrapping_add(usize::try_from(copied).ok()?);
        if end > limit {
            return None;
        }
        paths.used = end;
        node = parent;
    }
    None
}
