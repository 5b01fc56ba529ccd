//! Processes as `/proc` shows them: those that the probes did not see begin, or did not see end.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use gpuledger_ebpf::FileId;
use procfs::{
    ProcError,
    process::{Process, StatFlags},
};

use crate::{
    driver::{DriverFiles, file_id},
    identity::{self, Identity, Membership, printable},
    observation::{Fact, ProcessId},
};

const MAX_LIVING: usize = 16_384;

/// The processes that the ledger has been told of, and has not been told the end of.
#[derive(Default)]
pub struct Living(HashMap<u32, ProcessId>);

impl Living {
    /// Keeps up with a fact on its way to the ledger. Returns a process that a new one proves
    /// to be gone, by having its pid.
    pub fn follow(&mut self, fact: &Fact) -> Option<ProcessId> {
        match fact {
            Fact::Process { id, .. } if self.0.len() < MAX_LIVING => {
                self.0.insert(id.pid, *id).filter(|earlier| earlier != id)
            }
            Fact::Exit { id, .. } if self.0.get(&id.pid) == Some(id) => {
                self.0.remove(&id.pid);
                None
            }
            _ => None,
        }
    }

    pub fn has(&self, pid: u32) -> bool {
        self.0.contains_key(&pid)
    }

    pub fn gone(&self) -> Vec<ProcessId> {
        self.0.values().copied().filter(|&id| is_gone(id)).collect()
    }
}

/// A zombie counts as gone, unless only its first thread has ended.
fn has_ended(stat: &procfs::process::Stat) -> bool {
    matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1
}

pub fn open(pid: u32) -> Result<Process, ProcError> {
    Process::new(i32::try_from(pid).map_err(|_| ProcError::NotFound(None))?)
}

pub fn is_gone(id: ProcessId) -> bool {
    match open(id.pid).and_then(|process| process.stat()) {
        Ok(stat) => stat.starttime != id.start_ticks || has_ended(&stat),
        Err(error) => matches!(error, ProcError::NotFound(_)),
    }
}

pub struct Found {
    pub id: ProcessId,
    pub name: String,
    pub identity: Arc<Identity>,
}

impl From<Found> for Fact {
    fn from(Found { id, name, identity }: Found) -> Self {
        Self::Process { id, name, identity }
    }
}

/// A running process, unless it is the agent or its child.
pub fn look_up(pid: u32) -> Option<Found> {
    // Both files are read through one directory handle, so they are of one process.
    let process = open(pid).ok()?;
    let stat = process.stat().ok().filter(|stat| !has_ended(stat))?;
    if [stat.pid, stat.ppid].contains(&std::process::id().cast_signed()) {
        return None;
    }
    let memberships = read_memberships(&process)?;
    Some(Found {
        id: ProcessId {
            pid,
            start_ticks: stat.starttime,
        },
        name: printable(&stat.comm),
        identity: Arc::new(identity::identify(&memberships)),
    })
}

fn read_memberships(process: &Process) -> Option<Vec<Membership>> {
    let mut cgroups = Vec::with_capacity(4096);
    std::io::Read::read_to_end(&mut process.open_relative("cgroup").ok()?, &mut cgroups).ok()?;
    identity::parse_memberships(&String::from_utf8_lossy(&cgroups)).ok()
}

/// The cgroups of a process that is not on its way out: v1 shows those as in the root.
pub fn memberships(id: ProcessId) -> Option<Vec<Membership>> {
    let process = open(id.pid).ok()?;
    let memberships = read_memberships(&process)?;
    let stat = process.stat().ok()?;
    let is_exiting = stat.flags & StatFlags::PF_EXITING.bits() != 0;
    (stat.starttime == id.start_ticks && !is_exiting).then_some(memberships)
}

/// The open files whose paths are wanted, each with its link under `/proc`.
pub fn open_files(
    pid: u32,
    is_wanted: fn(&Path) -> bool,
) -> impl Iterator<Item = (FileId, PathBuf)> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    // The name comes first because a stat can hang, on a file of a dead network mount.
    descriptors
        .map(|descriptor| descriptor.path())
        .filter(move |link| fs::read_link(link).is_ok_and(|target| is_wanted(&target)))
        .filter_map(|link| Some((file_id(&fs::metadata(&link).ok()?), link)))
}

pub fn has_open(pid: u32, files: &DriverFiles) -> bool {
    let has_their_name = |path: &Path| {
        path.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"nvidia"))
            && path
                .parent()
                .is_some_and(|directory| directory.ends_with("dev"))
    };
    open_files(pid, has_their_name).any(|(id, _)| files.contains_key(&id))
}

pub fn pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The processes that have one of the driver's files open.
pub fn scan(files: &DriverFiles) -> Vec<Found> {
    pids()
        .filter(|&pid| has_open(pid, files))
        .filter_map(look_up)
        .collect()
}

/// Whether the agent sees pids as the kernel and the driver give them.
pub fn in_host_pid_namespace() -> bool {
    /// `PROC_PID_INIT_INO`, the same on every kernel.
    const HOST_NAMESPACE_INODE: u64 = 0xefff_fffc;
    fs::metadata("/proc/self/ns/pid")
        .map_or(true, |namespace| namespace.ino() == HOST_NAMESPACE_INODE)
}
