//! Which workload a process belongs to, from its cgroup paths.

mod cgroup;
pub mod command;
mod component;
#[cfg(test)]
mod tests;

pub use cgroup::{Membership, identify, parse_memberships};
pub use component::is_hex;
use serde::{Deserialize, Serialize};

/// Names longer than this are cut: whoever owns a cgroup chooses the names under it.
const MAX_NAME_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    pub workload: Workload,
    /// A job is one workload whatever its steps, so the step describes only the process.
    pub slurm_step: Option<String>,
    /// The user whose slice or Slurm directory it is in.
    #[serde(default)]
    pub uid: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Workload {
    pub kind: Kind,
    /// What tells it from others of its kind on this host: an id, a name or a path.
    pub key: String,
    pub pod_uid: Option<String>,
    pub slurm_job: Option<SlurmJob>,
    /// The user whose systemd manager it is under, and who could so have given it any name.
    #[serde(default)]
    pub owner: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Container,
    SlurmJob,
    Vm,
    SystemdUnit,
    Cgroup,
    /// A container that has been given a GPU and does not exist yet. No process is in one.
    Pod,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SlurmJob {
    Id(String),
    /// The opaque id that Slurm 26.05 puts in cgroup names.
    Sluid(String),
}

impl SlurmJob {
    pub fn id(&self) -> &str {
        let (Self::Id(id) | Self::Sluid(id)) = self;
        id
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::SlurmJob => "slurm_job",
            Self::Vm => "vm",
            Self::SystemdUnit => "systemd_unit",
            Self::Cgroup => "cgroup",
            Self::Pod => "pod",
        }
    }
}

impl Workload {
    /// The container's id, the virtual machine's or unit's name, or the cgroup's path.
    pub fn name(&self) -> &str {
        match self.kind {
            Kind::SystemdUnit => self.key.rsplit('/').next().unwrap_or(&self.key),
            _ => &self.key,
        }
    }

    /// Whether they are one, or parts of one pod or job.
    pub fn is_kin_of(&self, other: &Self) -> bool {
        self == other
            || (self.pod_uid.is_some()
                && self.pod_uid == other.pod_uid
                && self.owner == other.owner)
            || (self.slurm_job.is_some()
                && self.slurm_job == other.slurm_job
                && self.pod_uid == other.pod_uid)
    }

    pub fn attributes(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let own = match self.kind {
            Kind::Container => Some("container.id"),
            Kind::Vm => Some("vm.name"),
            Kind::SystemdUnit => Some("systemd.unit"),
            Kind::SlurmJob | Kind::Cgroup | Kind::Pod => None,
        };
        let job = self.slurm_job.as_ref().map(|job| match job {
            SlurmJob::Id(id) => ("slurm.job.id", id.as_str()),
            SlurmJob::Sluid(id) => ("slurm.sluid", id.as_str()),
        });
        let pod = self.pod_uid.as_deref().map(|uid| ("k8s.pod.uid", uid));
        [own.map(|name| (name, self.name())), pod, job]
            .into_iter()
            .flatten()
    }
}

pub const SLURM_STEP: &str = "slurm.step";

/// Makes a name that a workload chose safe to show: bounded, and with no control characters.
pub fn printable(name: &str) -> String {
    let cut = |text: &str| text.floor_char_boundary(MAX_NAME_BYTES);
    let mut shown = name[..cut(name)].replace(char::is_control, "\u{fffd}");
    // The replacement is longer than what it replaces.
    shown.truncate(cut(&shown));
    shown
}
