//! Reads cgroup paths, and chooses among the hierarchies.

use super::{
    Identity, Kind, SlurmJob, Workload,
    component::{self, unescape},
    printable,
};

/// One line of `/proc/PID/cgroup`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    /// Empty for cgroup v2.
    pub controllers: String,
    pub path: String,
}

impl Membership {
    /// Whether systemd keeps this hierarchy true. Its controllers may say just `/init.scope`.
    fn names_units(&self) -> bool {
        self.controllers.is_empty() || self.has("name=systemd")
    }

    /// Whether the probes capture this hierarchy too.
    fn is_captured(&self) -> bool {
        self.names_units() || self.has("memory") || self.has("freezer")
    }

    /// The empty name stands for cgroup v2.
    pub fn has(&self, controller: &str) -> bool {
        self.controllers.split(',').any(|name| name == controller)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct BadLine {
    pub number: usize,
}

pub fn parse_memberships(text: &str) -> Result<Vec<Membership>, BadLine> {
    let parse = |line: &str| {
        // A path may hold more colons.
        let (id, rest) = line.split_once(':')?;
        let (controllers, path) = rest.split_once(':')?;
        (component::is_number(id) && path.starts_with('/')).then(|| Membership {
            controllers: controllers.to_ascii_lowercase(),
            path: path.trim_end_matches(" (deleted)").to_owned(),
        })
    };
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .enumerate();
    lines
        .filter(|(_, line)| !line.is_empty())
        .map(|(index, line)| parse(line).ok_or(BadLine { number: index + 1 }))
        .collect()
}

/// The innermost container or Slurm job, else a virtual machine, else a unit, else the cgroup.
pub fn identify(memberships: &[Membership]) -> Identity {
    let best = memberships
        .iter()
        .map(|membership| (membership, Walk::of(membership)));
    // Ties are broken by content alone, since the probes and `/proc` order their lines apart.
    let best = best.max_by_key(|(membership, walk)| {
        let preferred = (
            membership.is_captured(),
            walk.depth,
            membership.names_units(),
        );
        (walk.rank(), walk.found, preferred, membership.path.as_str())
    });
    best.map_or_else(Walk::default, |(_, walk)| walk)
        .into_identity()
}

/// What one path says, from the root down.
#[derive(Default)]
struct Walk {
    /// The innermost container or job.
    inner: Option<(Kind, String)>,
    vm: Option<String>,
    /// The innermost unit, behind the user manager that runs it, if any.
    unit: Option<String>,
    pod_uid: Option<String>,
    slurm_job: Option<SlurmJob>,
    slurm_step: Option<String>,
    uid: Option<u32>,
    owner: Option<u32>,
    /// How many containers, pods, jobs and steps were recognised.
    found: usize,
    depth: usize,
    path: String,
}

impl Walk {
    fn of(membership: &Membership) -> Self {
        let parts: Vec<&str> = membership
            .path
            .split('/')
            .filter(|part| !matches!(*part, "" | ".."))
            .collect();
        let mut walk = Self {
            depth: parts.len(),
            path: parts.join("/"),
            ..Self::default()
        };
        for (index, part) in parts.iter().enumerate() {
            walk.visit(&parts[..index], part, parts.get(index + 1).copied());
        }
        if !membership.names_units() {
            walk.unit = None;
        }
        walk
    }

    fn visit(&mut self, above: &[&str], part: &str, below: Option<&str>) {
        // The outermost counts: a user may make any names under it.
        let user = match above.last() {
            Some(&"user.slice") if self.inner.is_none() => part
                .strip_prefix("user-")
                .and_then(|rest| rest.strip_suffix(".slice")),
            Some(parent) if parent.starts_with("slurm") => part.strip_prefix("uid_"),
            _ => None,
        };
        self.uid = self.uid.or(user.and_then(|uid| uid.parse().ok()));
        if self.inner.is_none()
            && above
                .last()
                .is_some_and(|parent| parent.starts_with("user@"))
        {
            self.owner = self.uid.filter(|&uid| uid != 0);
        }
        if let Some(uid) = component::pod_uid(part) {
            self.pod_uid = Some(uid);
            self.found += 1;
        }
        if let Some(id) = component::container_id(above, part) {
            self.inner = Some((Kind::Container, id.to_owned()));
            self.found += 1;
        } else if let Some(job) = component::slurm_job(above, part).filter(|_| self.owner.is_none())
        {
            self.inner = Some((Kind::SlurmJob, job.id().to_owned()));
            self.slurm_job = Some(job);
            self.slurm_step = below.and_then(component::slurm_step).map(str::to_owned);
            self.found += 1 + usize::from(self.slurm_step.is_some());
        } else if let Some(name) = component::vm_name(part) {
            self.vm = Some(name);
        } else if component::is_unit(part) {
            // Two users may each run a unit of one name.
            let manager = above.iter().find(|name| name.starts_with("user@"));
            let unit = unescape(part).replace('/', "\\x2f");
            self.unit = Some(manager.map_or(unit.clone(), |manager| format!("{manager}/{unit}")));
        }
    }

    fn rank(&self) -> u8 {
        match self {
            Self { inner: Some(_), .. } => 4,
            Self { vm: Some(_), .. } => 3,
            Self {
                pod_uid: Some(_), ..
            } => 2,
            Self { unit: Some(_), .. } => 1,
            _ => 0,
        }
    }

    fn into_identity(self) -> Identity {
        let is_in_a_pod = self.pod_uid.is_some();
        let (kind, key) = self
            .inner
            .or(self.vm.map(|name| (Kind::Vm, name)))
            .or(self.unit.map(|unit| (Kind::SystemdUnit, unit)))
            .unwrap_or((Kind::Cgroup, format!("/{}", self.path)));
        Identity {
            workload: Workload {
                kind,
                key: printable(&key),
                pod_uid: self.pod_uid,
                slurm_job: self.slurm_job,
                // A unit's or a cgroup's key says whose it is already.
                owner: self
                    .owner
                    .filter(|_| matches!(kind, Kind::Container | Kind::Vm) || is_in_a_pod),
            },
            slurm_step: self.slurm_step,
            uid: self.uid,
        }
    }
}
