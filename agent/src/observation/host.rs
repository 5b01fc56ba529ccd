//! What the host gives a GPU's work, and so what can starve it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Direction;

/// CPU numbers, one bit each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuSet(Vec<u64>);

impl CpuSet {
    /// The kernel's largest `NR_CPUS`.
    const MAX_CPUS: usize = 8192;

    /// From the kernel's list format, such as `0-3,8`.
    pub fn parse(list: &str) -> Option<Self> {
        let mut set = Self::default();
        for range in list.trim().split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
            if first > last || last >= Self::MAX_CPUS {
                return None;
            }
            set.add(&(first..=last).collect());
        }
        Some(set)
    }

    pub fn count(&self) -> u64 {
        self.count_in(self)
    }

    pub fn count_in(&self, other: &Self) -> u64 {
        let both = self.0.iter().zip(&other.0);
        both.map(|(a, b)| u64::from((a & b).count_ones())).sum()
    }

    pub fn add(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(a, b)| *a |= b);
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<Cpus: IntoIterator<Item = usize>>(cpus: Cpus) -> Self {
        let mut words = Vec::new();
        for cpu in cpus {
            words.resize(words.len().max(cpu / 64 + 1), 0);
            words[cpu / 64] |= 1 << (cpu % 64);
        }
        Self(words)
    }
}

/// Where a GPU is attached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NumaNode {
    pub id: u32,
    pub cpus: CpuSet,
}

/// A workload's cgroup. What its controllers don't tell is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CgroupReading {
    /// This and the next count from the cgroup's creation.
    pub stall_nanos: Vec<(Stall, u64)>,
    pub cpu_nanos: Option<u64>,
    pub cpu_quota_millicores: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    /// In any one unit.
    pub memory_by_node: Vec<(u32, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stall {
    CpuThrottled,
    Cpu,
    Memory,
    Io,
}

/// An InfiniBand or RoCE port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Port {
    pub device: String,
    pub number: u32,
    pub is_ethernet: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortReading {
    pub port: Arc<Port>,
    pub is_up: Option<bool>,
    pub counts: Vec<(PortCount, u64)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PortCount {
    Bytes(Direction),
    /// By the counter's name in sysfs.
    Errors(Arc<str>),
}

#[cfg(test)]
mod tests {
    use super::CpuSet;

    #[test]
    fn cpu_lists_are_read_and_nonsense_is_refused() {
        let set = |list| CpuSet::parse(list).unwrap();
        assert_eq!(set("0-3,8,62-65\n").count(), 9);
        assert_eq!(set("0-3,64").count_in(&set("2-63")), 2);
        for list in ["", "3-1", "a", "0-4000000000", "1,,2"] {
            assert_eq!(CpuSet::parse(list), None, "{list}");
        }
    }
}
