//! Looks now and then at each process that uses the driver: its cgroups and its CPUs.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::Arc,
    time::Duration,
};

use nix::{sched::sched_getaffinity, unistd::Pid};

use super::cgroup::Cgroups;
use crate::{
    identity::{Identity, Workload, identify},
    observation::{CpuSet, Fact, Moment, ProcessId},
    processes,
};

/// The wait doubles from the first to the second, so that a short job has figures too.
const FIRST_WAIT: Duration = Duration::from_millis(900);
const LONGEST_WAIT: Duration = Duration::from_millis(9900);
/// So that a crowd does not hold up the main loop. The rest are looked at next time.
const MAX_LOOKS_PER_POLL: usize = 256;
/// As many as the ledger keeps; it counts the rest as dropped.
const MAX_WATCHED: usize = 16_384;

pub struct Surroundings {
    cgroups: Cgroups,
    watched: HashMap<ProcessId, (Arc<Identity>, Pace)>,
    /// When each workload's cgroup was read, for as long as that is recent.
    read: BTreeMap<Workload, Moment>,
}

#[derive(Default)]
struct Pace {
    due: Moment,
    wait: Duration,
}

impl Surroundings {
    pub fn new(host_root: &Path) -> Self {
        Self {
            cgroups: Cgroups::find(host_root),
            watched: HashMap::new(),
            read: BTreeMap::new(),
        }
    }

    /// Keeps up with a fact on its way to the ledger.
    pub fn follow(&mut self, fact: &Fact) {
        match fact {
            Fact::Process { id, identity, .. } if self.watched.len() < MAX_WATCHED => {
                self.watched
                    .entry(*id)
                    .or_insert_with(|| (identity.clone(), Pace::default()));
            }
            Fact::Exit { id, .. } => drop(self.watched.remove(id)),
            _ => {}
        }
    }

    /// The last poll looks whether it is due or not.
    pub fn poll(&mut self, now: Moment, is_last: bool) -> Vec<Fact> {
        self.read.retain(|_, at| now - *at < LONGEST_WAIT);
        let mut due: Vec<_> = self
            .watched
            .iter_mut()
            .filter(|(_, (_, pace))| is_last || pace.due <= now)
            .collect();
        due.sort_by_key(|(id, (_, pace))| (pace.due, **id));
        let mut facts = Vec::new();
        for (&id, (identity, pace)) in due.into_iter().take(MAX_LOOKS_PER_POLL) {
            let waited = if is_last {
                FIRST_WAIT
            } else {
                pace.wait.max(FIRST_WAIT)
            };
            pace.wait = (pace.wait * 2).clamp(FIRST_WAIT, LONGEST_WAIT);
            pace.due = now + pace.wait;
            let Some(memberships) = processes::memberships(id) else {
                continue;
            };
            // From another cgroup namespace, a path is neither whole nor to be found.
            let is_whole = memberships
                .iter()
                .all(|membership| !membership.path.starts_with("/.."));
            let present = identify(&memberships);
            if is_whole && present != **identity {
                *identity = Arc::new(present);
                facts.push(Fact::Moved {
                    id,
                    identity: identity.clone(),
                });
            }
            let is_due = self
                .read
                .get(&identity.workload)
                .is_none_or(|&at| now - at >= waited);
            let cgroup = (is_whole && is_due).then(|| {
                self.read.insert(identity.workload.clone(), now);
                Box::new(self.cgroups.read(&identity.workload, &memberships))
            });
            facts.push(Fact::Surroundings {
                id,
                cpus: allowed_cpus(id.pid),
                cgroup,
            });
        }
        facts
    }
}

/// Of its first thread, by cpuset and affinity together. Unknown on a host of over 1,024 CPUs.
fn allowed_cpus(pid: u32) -> Option<CpuSet> {
    let mask = sched_getaffinity(Pid::from_raw(pid.try_into().ok()?)).ok()?;
    Some(
        (0..nix::sched::CpuSet::count())
            .filter(|&cpu| mask.is_set(cpu) == Ok(true))
            .collect(),
    )
}
