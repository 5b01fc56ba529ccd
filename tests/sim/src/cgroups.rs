//! The simulation's own subtree of cgroups.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// A path below the subtree, in two parts: only `own` goes away with the workload.
#[derive(Clone)]
pub struct Place {
    pub shared: &'static str,
    pub own: String,
}

/// Where a workload is, for each kind of hierarchy.
pub struct Places {
    pub v2: Place,
    pub v1: Place,
    pub v1_systemd: Place,
}

struct Hierarchy {
    subtree: PathBuf,
    pick: fn(&Places) -> &Place,
}

/// The v2 hierarchy where there is one; else memory, freezer and `name=systemd` of v1.
pub struct Cgroups(Vec<Hierarchy>);

impl Cgroups {
    /// Makes nothing yet.
    pub fn find(name: &str) -> Result<Self> {
        let mounts = fs::read_to_string("/proc/self/mounts").context("reading the mounts")?;
        let mut v1 = Vec::new();
        for line in mounts.lines() {
            let [_, path, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
                continue;
            };
            let subtree = Path::new(path).join(name);
            let has = |wanted| kind == "cgroup" && options.split(',').any(|one| one == wanted);
            if kind == "cgroup2" {
                return Ok(Self(vec![Hierarchy {
                    subtree,
                    pick: |places| &places.v2,
                }]));
            } else if has("memory") || has("freezer") {
                v1.push(Hierarchy {
                    subtree,
                    pick: |places| &places.v1,
                });
            } else if has("name=systemd") {
                v1.push(Hierarchy {
                    subtree,
                    pick: |places| &places.v1_systemd,
                });
            }
        }
        ensure!(!v1.is_empty(), "no cgroup hierarchy is mounted");
        Ok(Self(v1))
    }

    pub fn subtrees(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|hierarchy| hierarchy.subtree.as_path())
    }

    /// Makes a workload's cgroups, and opens their `cgroup.procs`.
    pub fn create(&self, places: &Places) -> Result<Vec<File>> {
        let create = |Hierarchy { subtree, pick }: &Hierarchy| {
            let Place { shared, own } = pick(places);
            let path = subtree.join(shared).join(own);
            fs::create_dir_all(&path)
                .and_then(|()| File::options().write(true).open(path.join("cgroup.procs")))
                .with_context(|| format!("making the cgroup {}", path.display()))
        };
        self.0.iter().map(create).collect()
    }

    pub fn remove(&self, places: &Places) -> Result<()> {
        for Hierarchy { subtree, pick } in &self.0 {
            let Place { shared, own } = pick(places);
            for part in Path::new(own)
                .ancestors()
                .filter(|part| *part != Path::new(""))
            {
                let path = subtree.join(shared).join(part);
                fs::remove_dir(&path).with_context(|| format!("removing {}", path.display()))?;
            }
        }
        Ok(())
    }
}
