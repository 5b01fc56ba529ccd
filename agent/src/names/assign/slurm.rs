//! What Slurm has given to its jobs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Card, Named, Target, devices, outsiders};
use crate::{
    clock,
    config::Config,
    host::{names, read},
    identity::{Kind, Membership, SlurmJob, Workload, identify},
    names::{
        environment::Variables,
        found::Found,
        slurm::{Job, PROLOG_DIRECTORY, is_number},
        worker::Node,
    },
    observation::{Answer, MILLION, Names, Scheduler},
};

const MAX_JOBS: usize = 4096;

#[derive(Default)]
pub struct Slurm {
    is_here: bool,
    jobs: BTreeMap<SlurmJob, (Job, Arc<Names>)>,
}

/// Slurm's GPUs, by their numbers.
struct Order {
    gpus: Vec<Option<Target>>,
    is_sure: bool,
}

impl Slurm {
    pub async fn ask(&mut self, node: &Node, cards: &[Card]) -> Option<Named> {
        let (asked_at, root) = (clock::now(), &node.config.host_root);
        let prologs = root.join(PROLOG_DIRECTORY);
        let allocated: BTreeSet<String> = names(&prologs)
            .filter(|name| is_number(name))
            .take(MAX_JOBS)
            .collect();
        self.find_jobs(node, &allocated).await;
        self.is_here |= !self.jobs.is_empty() || prologs.exists();
        if !self.is_here {
            return None;
        }

        let order = Order::find(&node.config, cards);
        let (mut answer, mut names) = (Answer::empty(Scheduler::Slurm, asked_at), Vec::new());
        let mut sure = BTreeSet::new();
        for (id, (job, known)) in &self.jobs {
            let is_allocated = job
                .number
                .as_ref()
                .is_some_and(|number| allocated.contains(number));
            let variables = match (&job.prolog, &job.task) {
                (Some(prolog), _) if is_allocated => prolog,
                (None, Some(task)) => &task.variables,
                _ => continue,
            };
            let (targets, is_sure) = order.targets(variables, cards);
            let workload = workload(id);
            if targets.contains(&None) {
                answer.unresolved.push(workload.clone());
            } else if is_sure && is_allocated {
                sure.insert(id);
            }
            if !targets.is_empty() {
                names.push((workload.clone(), known.clone()));
            }
            for target in targets.into_iter().flatten() {
                if sure.contains(id) {
                    answer.managed.push(target.gpu.clone());
                }
                answer.grants.push(target.grant(&workload, MILLION));
            }
        }
        let is_sure = |workload: &&Workload| {
            workload.pod_uid.is_none()
                && workload
                    .slurm_job
                    .as_ref()
                    .is_some_and(|job| sure.contains(job))
        };
        answer.members = node
            .watched
            .borrow()
            .keys()
            .filter(is_sure)
            .cloned()
            .collect();
        answer.outsiders = outsiders(node);
        Some((answer, names))
    }

    /// By their cgroups, by their use of the driver, and by the prolog.
    async fn find_jobs(&mut self, node: &Node, allocated: &BTreeSet<String>) {
        let root = &node.config.host_root;
        let mut present: BTreeMap<_, _> = job_directories(root)
            .into_iter()
            .map(|(id, directory)| (id, (Some(directory), None)))
            .collect();
        for (workload, watched) in node
            .watched
            .borrow()
            .iter()
            .filter(|(workload, watched)| workload.pod_uid.is_none() && watched.processes > 0)
        {
            if let (Some(id), Some(job)) = (&workload.slurm_job, &watched.job) {
                present.entry(id.clone()).or_default().1 = Some(Job::clone(job));
            }
        }
        let mut before = std::mem::take(&mut self.jobs);
        for (id, (directory, of_watched)) in present.into_iter().take(MAX_JOBS) {
            let mut job = before.remove(&id).map(|(job, _)| job).unwrap_or_default();
            if let Some(Job { number, task, .. }) = of_watched {
                (job.number, job.task) = (job.number.or(number), job.task.or(task));
            }
            self.add(node, id, job, directory).await;
        }
        for number in allocated {
            let has_it =
                |(_, (job, _)): &(&SlurmJob, &(Job, _))| job.number.as_ref() == Some(number);
            if !self.jobs.iter().any(|job| has_it(&job)) {
                // Between its steps a job may have no cgroup, and it keeps the id that it had.
                let id = before
                    .iter()
                    .find(has_it)
                    .map_or(SlurmJob::Id(number.clone()), |(id, _)| id.clone());
                let job = before.remove(&id).map(|(job, _)| job).unwrap_or_default();
                self.add(node, id, job, None).await;
            }
        }
    }

    async fn add(&mut self, node: &Node, id: SlurmJob, mut job: Job, directory: Option<PathBuf>) {
        let mut found = Found::default();
        job.look_up(node, &id, false, directory).await;
        job.describe(&node.config.host_root, None, &mut found);
        let names = found.finish(&node.config, &workload(&id), true);
        self.jobs.insert(id, (job, Arc::new(names)));
    }
}

fn workload(job: &SlurmJob) -> Workload {
    Workload {
        kind: Kind::SlurmJob,
        key: job.id().to_owned(),
        pod_uid: None,
        slurm_job: Some(job.clone()),
    }
}

/// The cgroups of the host's jobs, on v2 and in v1's freezer hierarchy.
pub fn job_directories(host_root: &Path) -> BTreeMap<SlurmJob, PathBuf> {
    let inner = |directory: PathBuf, is_wanted: fn(&str) -> bool| {
        names(directory.clone())
            .filter(move |name| is_wanted(name))
            .map(move |name| directory.join(name))
    };
    let root = host_root.join("sys/fs/cgroup");
    let v2 = inner(root.join("system.slice"), |name| {
        name.ends_with("slurmstepd.scope")
    });
    let v1 = inner(root.join("freezer"), |name| name.starts_with("slurm"))
        .flat_map(|top| inner(top, |name| name.starts_with("uid_")));
    let jobs = v2
        .chain(v1)
        .flat_map(|parent| inner(parent, |name| !name.contains('.')))
        .filter_map(|directory| {
            let path = format!(
                "/{}",
                directory
                    .strip_prefix(&root)
                    .ok()?
                    .to_str()?
                    .trim_start_matches("freezer/")
            );
            Some((
                identify(&[Membership {
                    controllers: String::new(),
                    path,
                }])
                .workload
                .slurm_job?,
                directory,
            ))
        });
    jobs.take(MAX_JOBS).collect()
}

impl Order {
    fn find(config: &Config, cards: &[Card]) -> Self {
        if !config.slurm_gpus.is_empty() {
            return Self {
                gpus: config
                    .slurm_gpus
                    .iter()
                    .map(|uuid| devices::by_uuid(cards, uuid))
                    .collect(),
                is_sure: true,
            };
        }
        // Each instance has a number of its own, in an order that the node doesn't show.
        if cards.iter().any(|card| !card.instances.is_empty()) {
            return Self {
                gpus: Vec::new(),
                is_sure: false,
            };
        }
        let file = |name: &str| read(config.host_root.join(name)).unwrap_or_default();
        let (gres, hostname) = (file("etc/slurm/gres.conf"), file("etc/hostname"));
        let minors = minors_in(&gres, hostname.trim().split('.').next().unwrap_or_default());
        if !minors.is_empty() {
            let gpus = minors
                .iter()
                .map(|minor| devices::with_minor(cards, &minor.to_string()).map(devices::whole));
            return Self {
                gpus: gpus.collect(),
                is_sure: true,
            };
        }
        let mut by_address: Vec<_> = cards
            .iter()
            .filter(|card| card.gpu.minor.is_some())
            .collect();
        by_address.sort_by_key(|card| card.gpu.pci.map(|pci| (pci.domain, pci.bus, pci.device)));
        // A list of files that the agent can't see would follow the minor numbers.
        let is_sure = by_address.is_sorted_by_key(|card| card.gpu.minor);
        Self {
            gpus: by_address
                .into_iter()
                .map(|card| Some(devices::whole(card)))
                .collect(),
            is_sure,
        }
    }

    /// `None` for each that matches no card, and whether the rest is sure.
    fn targets(&self, variables: &Variables, cards: &[Card]) -> (Vec<Option<Target>>, bool) {
        let Some(numbers) = variables
            .get("SLURM_JOB_GPUS")
            .or(variables.get("SLURM_STEP_GPUS"))
        else {
            return (Vec::new(), true);
        };
        let uuids = [Some(numbers), variables.get("CUDA_VISIBLE_DEVICES")]
            .into_iter()
            .flatten()
            .find(|list| list.split(',').all(devices::is_uuid));
        match uuids {
            Some(uuids) => (
                uuids
                    .split(',')
                    .map(|uuid| devices::by_uuid(cards, uuid))
                    .collect(),
                true,
            ),
            None => (
                numbers
                    .split(',')
                    .map(|number| self.gpus.get(number.parse::<usize>().ok()?)?.clone())
                    .collect(),
                self.is_sure,
            ),
        }
    }
}

/// The minor numbers in the `File=` entries of this node's GPUs, in order.
fn minors_in(gres: &str, hostname: &str) -> Vec<u32> {
    /// The driver has no more.
    const MAX_MINOR: u32 = 254;
    let mut minors = Vec::new();
    for line in gres.trim_start_matches('\u{feff}').lines() {
        let line = line.split('#').next().unwrap_or_default();
        let value = |key: &str| {
            let mut pairs = line
                .split_whitespace()
                .filter_map(|pair| pair.split_once('='));
            pairs
                .find(|(name, _)| name.eq_ignore_ascii_case(key))
                .map(|(_, value)| value)
        };
        let is_ours = value("Name").is_some_and(|name| name.eq_ignore_ascii_case("gpu"))
            && value("NodeName").is_none_or(|node| node == hostname);
        // `/dev/nvidia[0-2,5],/dev/nvidia7`
        for item in value("File")
            .filter(|_| is_ours)
            .into_iter()
            .flat_map(|files| files.split(','))
        {
            let range = item
                .rsplit("nvidia")
                .next()
                .unwrap_or_default()
                .trim_matches(['[', ']']);
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            if let (Ok(first), Ok(last @ ..=MAX_MINOR)) = (first.parse(), last.parse()) {
                minors.extend(first..=last);
            }
        }
    }
    minors
}

#[cfg(test)]
mod tests {
    #[test]
    fn gres_conf_gives_this_nodes_gpus_in_order() {
        let gres = "\u{feff}# Name=gpu File=/dev/nvidia9\r\nname=GPU file=/dev/nvidia[2-3,0],/dev/nvidia7 # two\r\n\n\
            NodeName=other Name=gpu File=/dev/nvidia4\nNodeName=here Name=gpu File=/dev/nvidia1\nName=shard File=/dev/nvidia5";
        assert_eq!(super::minors_in(gres, "here"), [2, 3, 0, 7, 1]);
    }
}
