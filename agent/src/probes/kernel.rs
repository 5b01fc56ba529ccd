//! Tells the probes where the running kernel keeps what they read.

use std::fs;

use gpuledger_ebpf::Kernel;

use super::{LoadError, btf::Btf};

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

pub fn describe() -> Result<Kernel, LoadError> {
    let bytes = fs::read(BTF_PATH).map_err(|error| LoadError::NoBtf(error.to_string()))?;
    let btf = Btf::parse(&bytes).ok_or_else(|| LoadError::NoBtf("it is not BTF".to_owned()))?;
    let offset = |structure: &str, member: &str| {
        btf.offset(structure, member)
            .ok_or_else(|| LoadError::Refused(format!("this kernel's {structure} has no {member}")))
    };
    // A kernel may be built without a controller.
    let controller_bit = |name| {
        btf.enum_value("cgroup_subsys_id", name)
            .and_then(|id| 1u32.checked_shl(id))
            .unwrap_or(0)
    };
    let registers = |member| offset("pt_regs", member);
    let (regs_syscall, regs_fd, regs_command, regs_argument) = if cfg!(target_arch = "aarch64") {
        let first = registers("regs")?;
        (registers("syscallno")?, first, first + 8, first + 16)
    } else {
        (
            registers("orig_ax")?,
            registers("di")?,
            registers("si")?,
            registers("dx")?,
        )
    };
    Ok(Kernel {
        regs_syscall,
        regs_fd,
        regs_command,
        regs_argument,
        task_files: offset("task_struct", "files")?,
        task_leader: offset("task_struct", "group_leader")?,
        task_parent: offset("task_struct", "real_parent")?,
        task_tgid: offset("task_struct", "tgid")?,
        task_start: offset("task_struct", "start_boottime")?,
        task_name: offset("task_struct", "comm")?,
        task_signal: offset("task_struct", "signal")?,
        task_exit_code: offset("task_struct", "exit_code")?,
        task_cgroups: offset("task_struct", "cgroups")?,
        signal_live: offset("signal_struct", "live")?,
        signal_flags: offset("signal_struct", "flags")?,
        signal_exit_code: offset("signal_struct", "group_exit_code")?,
        files_table: offset("files_struct", "fdt")?,
        table_size: offset("fdtable", "max_fds")?,
        table_entries: offset("fdtable", "fd")?,
        file_inode: offset("file", "f_inode")?,
        inode_mode: offset("inode", "i_mode")?,
        inode_device: offset("inode", "i_rdev")?,
        inode_number: offset("inode", "i_ino")?,
        inode_superblock: offset("inode", "i_sb")?,
        superblock_device: offset("super_block", "s_dev")?,
        cgroups_links: offset("css_set", "cgrp_links")?,
        link_list: offset("cgrp_cset_link", "cgrp_link")?,
        link_cgroup: offset("cgrp_cset_link", "cgrp")?,
        cgroup_root: offset("cgroup", "root")?,
        cgroup_node: offset("cgroup", "kn")?,
        root_id: offset("cgroup_root", "hierarchy_id")?,
        root_controllers: offset("cgroup_root", "subsys_mask")?,
        root_name: offset("cgroup_root", "name")?,
        // Renamed in Linux 6.15.
        node_parent: offset("kernfs_node", "__parent")
            .or_else(|_| offset("kernfs_node", "parent"))?,
        node_name: offset("kernfs_node", "name")?,
        memory_controller_bit: controller_bit("memory_cgrp_id"),
        freezer_controller_bit: controller_bit("freezer_cgrp_id"),
        ioctl_syscall: libc::SYS_ioctl as u32,
    })
}
