//! A workload's cgroup files, on v1, v2 and hybrid hosts.

use std::path::{Path, PathBuf};

use super::{read, read_number};
use crate::{
    identity::{Membership, SlurmJob, Workload, identify},
    observation::{CgroupReading, Stall},
};

/// v1 has no word for no limit, only a number near 2^63.
const NO_MEMORY_LIMIT: u64 = 1 << 62;

pub struct Cgroups {
    root: PathBuf,
    unified: PathBuf,
}

/// A workload's directory in one hierarchy.
struct Group {
    directory: PathBuf,
    depth: usize,
}

impl Cgroups {
    pub fn find(host_root: &Path) -> Self {
        let hosts = host_root.join("sys/fs/cgroup");
        let root = if hosts.exists() {
            hosts
        } else {
            "/sys/fs/cgroup".into()
        };
        let hybrid = root.join("unified");
        let is_hybrid = hybrid.exists() && !root.join("cgroup.controllers").exists();
        Self {
            unified: if is_hybrid { hybrid } else { root.clone() },
            root,
        }
    }

    /// On cgroup v2, by the memberships of a process in the job.
    pub fn job_directory(&self, job: &SlurmJob, memberships: &[Membership]) -> Option<PathBuf> {
        let membership = memberships
            .iter()
            .find(|membership| membership.has("") && !membership.path.starts_with("/.."))?;
        Some(
            Group::outermost(&membership.path, &self.unified, |found| {
                found.slurm_job.as_ref() == Some(job)
            })?
            .directory,
        )
    }

    /// `memberships` are those of one of its processes.
    pub fn read(&self, workload: &Workload, memberships: &[Membership]) -> CgroupReading {
        let group = |controller: &str| {
            let membership = memberships
                .iter()
                .find(|membership| membership.has(controller))?;
            let mount = if controller.is_empty() {
                self.unified.clone()
            } else {
                self.root.join(&membership.controllers)
            };
            Group::outermost(&membership.path, &mount, |found| found == workload)
        };
        let mut reading = CgroupReading::default();
        let unified = group("");
        if let Some(group) = &unified {
            for (stall, file) in [
                (Stall::Cpu, "cpu.pressure"),
                (Stall::Memory, "memory.pressure"),
                (Stall::Io, "io.pressure"),
            ] {
                reading.stall_nanos.extend(
                    group
                        .read(file)
                        .and_then(|text| pressure(&text))
                        .map(|micros| (stall, thousands(micros))),
                );
            }
        }
        let throttled = match (group("cpu"), &unified) {
            (Some(cpu), _) => cpu.cpu_v1(&mut reading),
            (None, Some(unified)) => unified.cpu_v2(&mut reading),
            (None, None) => None,
        };
        reading
            .stall_nanos
            .extend(throttled.map(|nanos| (Stall::CpuThrottled, nanos)));
        reading.cpu_nanos = reading
            .cpu_nanos
            .or_else(|| group("cpuacct")?.number("cpuacct.usage"));
        match (group("memory"), &unified) {
            (Some(memory), _) => memory.memory(
                &mut reading,
                "memory.usage_in_bytes",
                "memory.limit_in_bytes",
            ),
            (None, Some(unified)) => unified.memory(&mut reading, "memory.current", "memory.max"),
            (None, None) => {}
        }
        reading
    }
}

impl Group {
    /// The outermost directory on the process's path that is the workload's. In some hierarchies
    /// there is none, and the figures there are other workloads' too.
    fn outermost(path: &str, mount: &Path, is_wanted: impl Fn(&Workload) -> bool) -> Option<Self> {
        let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
        let depth = (1..=parts.len()).find(|&depth| {
            let membership = Membership {
                controllers: String::new(),
                path: format!("/{}", parts[..depth].join("/")),
            };
            is_wanted(&identify(&[membership]).workload)
        })?;
        Some(Self {
            directory: mount.join(parts[..depth].join("/")),
            depth,
        })
    }

    fn read(&self, file: &str) -> Option<String> {
        read(self.directory.join(file))
    }

    fn number(&self, file: &str) -> Option<u64> {
        read_number(self.directory.join(file))
    }

    /// A pod's limit binds its containers too.
    fn tightest(&self, limit: impl Fn(&Path) -> Option<u64>) -> Option<u64> {
        self.directory
            .ancestors()
            .take(self.depth)
            .filter_map(limit)
            .min()
    }

    /// Returns the nanoseconds for which it was throttled, as does the next.
    fn cpu_v1(&self, reading: &mut CgroupReading) -> Option<u64> {
        reading.cpu_quota_millicores = self.tightest(|directory| {
            let number = |file| read_number(directory.join(file));
            millicores(number("cpu.cfs_quota_us")?, number("cpu.cfs_period_us")?)
        });
        field(&self.read("cpu.stat")?, "throttled_time")
    }

    fn cpu_v2(&self, reading: &mut CgroupReading) -> Option<u64> {
        let stat = self.read("cpu.stat")?;
        reading.cpu_nanos = field(&stat, "usage_usec").map(thousands);
        reading.cpu_quota_millicores = self.tightest(|directory| {
            let text = read(directory.join("cpu.max"))?;
            let (quota, period) = text.trim().split_once(' ')?;
            millicores(quota.parse().ok()?, period.parse().ok()?)
        });
        // Since Linux 6.6 this one has the throttling by an ancestor's limit too.
        let local = self
            .read("cpu.stat.local")
            .and_then(|text| field(&text, "throttled_usec"));
        local.max(field(&stat, "throttled_usec")).map(thousands)
    }

    fn memory(&self, reading: &mut CgroupReading, usage: &str, limit: &str) {
        reading.memory_bytes = self.number(usage);
        if reading.memory_bytes.is_some() {
            let limit = self.tightest(|directory| read_number(directory.join(limit)));
            reading.memory_limit_bytes = limit.filter(|&bytes| bytes < NO_MEMORY_LIMIT);
            reading.memory_by_node = by_node(&self.read("memory.numa_stat").unwrap_or_default());
        }
    }
}

fn thousands(number: u64) -> u64 {
    number.saturating_mul(1000)
}

fn millicores(quota: u64, period: u64) -> Option<u64> {
    thousands(quota).checked_div(period)
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(name)?
            .strip_prefix(' ')?
            .trim()
            .parse()
            .ok()
    })
}

/// Microseconds in which at least one of its tasks waited.
fn pressure(text: &str) -> Option<u64> {
    let line = text.lines().find(|line| line.starts_with("some "))?;
    line.rsplit_once("total=")?.1.trim().parse().ok()
}

fn by_node(text: &str) -> Vec<(u32, u64)> {
    let is_wanted = |line: &&str| {
        ["anon ", "file ", "hierarchical_total="]
            .iter()
            .any(|start| line.starts_with(start))
    };
    let words = text
        .lines()
        .filter(is_wanted)
        .flat_map(str::split_whitespace);
    let amounts = words.filter_map(|word| {
        let (node, amount) = word.strip_prefix('N')?.split_once('=')?;
        Some((node.parse().ok()?, amount.parse().ok()?))
    });
    amounts.collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::identity::parse_memberships;

    const JOB: &str = "system.slice/slurmstepd.scope/job_7";

    fn reading(memberships: &str, files: &[(String, &str)]) -> CgroupReading {
        let host = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = host.path().join("sys/fs/cgroup").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let memberships = parse_memberships(memberships).unwrap();
        Cgroups::find(host.path()).read(&identify(&memberships).workload, &memberships)
    }

    #[test]
    fn v2_is_read_at_the_workloads_own_level_under_the_tightest_limit() {
        let files = [
            (
                format!("{JOB}/cpu.stat"),
                "usage_usec 900\nthrottled_usec 5\n",
            ),
            (format!("{JOB}/cpu.stat.local"), "throttled_usec 7\n"),
            (format!("{JOB}/cpu.max"), "max 100000\n"),
            ("system.slice/cpu.max".to_owned(), "250000 100000\n"),
            (
                format!("{JOB}/io.pressure"),
                "some avg10=0.00 total=3\nfull avg10=0.00 total=2\n",
            ),
            (
                format!("{JOB}/step_0/io.pressure"),
                "some avg10=0.00 total=1\n",
            ),
            (format!("{JOB}/memory.current"), "4096\n"),
            (format!("{JOB}/memory.max"), "max\n"),
            (
                format!("{JOB}/memory.numa_stat"),
                "anon N0=1 N1=2\nfile N0=3 N1=0\nfile_dirty N0=9\n",
            ),
        ];
        let expected = CgroupReading {
            stall_nanos: vec![(Stall::Io, 3000), (Stall::CpuThrottled, 7000)],
            cpu_nanos: Some(900_000),
            cpu_quota_millicores: Some(2500),
            memory_bytes: Some(4096),
            memory_limit_bytes: None,
            memory_by_node: vec![(0, 1), (1, 2), (0, 3), (1, 0)],
        };
        assert_eq!(
            reading(&format!("0::/{JOB}/step_0/user/task_0"), &files),
            expected
        );
    }

    #[test]
    fn a_hybrid_hosts_pressure_is_left_out_where_it_is_the_runtimes() {
        let own = "slurm/uid_1/job_7";
        let files = [
            (
                format!("cpu,cpuacct/{own}/cpu.stat"),
                "nr_throttled 1\nthrottled_time 42\n",
            ),
            (format!("cpu,cpuacct/{own}/cpu.cfs_quota_us"), "-1\n"),
            (format!("cpu,cpuacct/{own}/cpuacct.usage"), "17\n"),
            (format!("memory/{own}/memory.usage_in_bytes"), "5\n"),
            (
                format!("memory/{own}/memory.limit_in_bytes"),
                "9223372036854771712\n",
            ),
            (
                format!("memory/{own}/memory.numa_stat"),
                "total=1 N0=1\nhierarchical_total=8 N0=8\n",
            ),
            (
                "unified/system.slice/slurmd.service/cpu.pressure".to_owned(),
                "some total=1\n",
            ),
        ];
        let memberships = format!(
            "3:cpu,cpuacct:/{own}/step_0\n2:memory:/{own}/step_0\n0::/system.slice/slurmd.service"
        );
        let expected = CgroupReading {
            stall_nanos: vec![(Stall::CpuThrottled, 42)],
            cpu_nanos: Some(17),
            memory_bytes: Some(5),
            memory_by_node: vec![(0, 8)],
            ..CgroupReading::default()
        };
        assert_eq!(reading(&memberships, &files), expected);
    }
}
