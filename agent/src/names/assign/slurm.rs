//! What Slurm has given to its jobs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Card, Named, gres::Order, outsiders};
use crate::{
    clock,
    host::names,
    identity::{Kind, Membership, SlurmJob, Workload, identify},
    names::{
        found::Found,
        keys::USER_ID,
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
    /// Those that have a cgroup or a process.
    running: BTreeSet<SlurmJob>,
    /// Those whose epilog never came: they run nothing, and a later job has their GPU.
    abandoned: BTreeSet<SlurmJob>,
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
        self.find_abandoned(&order, cards);
        let (mut sure, mut owners, mut knows_all) = (BTreeSet::new(), Vec::new(), prologs.exists());
        for (id, (job, known)) in self
            .jobs
            .iter()
            .filter(|(id, _)| !self.abandoned.contains(id))
        {
            let is_allocated = job
                .number
                .as_ref()
                .is_some_and(|number| allocated.contains(number));
            knows_all &= job.prolog.is_some();
            let variables = match (&job.prolog, &job.task) {
                (Some(prolog), _) if is_allocated => prolog,
                (None, Some(task)) => task,
                _ => continue,
            };
            let (targets, is_sure) = order.targets(variables, cards);
            let workload = workload(id);
            if targets.contains(&None) {
                answer.unresolved.push(workload.clone());
            } else if is_sure && is_allocated {
                sure.insert(id);
            }
            knows_all &= sure.contains(id);
            if !targets.is_empty() {
                owners.extend(known.get(USER_ID).and_then(|uid| uid.parse::<u32>().ok()));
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
        if knows_all && order.is_listed {
            answer
                .managed
                .extend(order.gpus.into_iter().flatten().map(|target| target.gpu));
        }
        // A job's owner may log in beside it.
        answer.outsiders = outsiders(node, &owners);
        Some((answer, names))
    }

    fn find_abandoned(&mut self, order: &Order, cards: &[Card]) {
        let allocations = self.jobs.iter().filter_map(|(id, (job, _))| {
            let (targets, _) = order.targets(job.prolog.as_ref()?, cards);
            Some((
                id,
                job.allocated_at?,
                Vec::from_iter(targets.into_iter().flatten()),
            ))
        });
        let (running, quiet): (Vec<_>, Vec<_>) =
            allocations.partition(|(id, ..)| self.running.contains(id));
        self.abandoned
            .retain(|id| quiet.iter().any(|(other, ..)| *other == id));
        for (id, at, targets) in &quiet {
            if running.iter().any(|(_, later, theirs)| {
                later > at && theirs.iter().any(|target| targets.contains(target))
            }) {
                self.abandoned.insert((*id).clone());
            }
        }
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
        self.running = present.keys().cloned().collect();
        let mut before = std::mem::take(&mut self.jobs);
        for (id, (directory, of_watched)) in present.into_iter().take(MAX_JOBS) {
            let mut job = before.remove(&id).map(|(job, _)| job).unwrap_or_default();
            if let Some(Job {
                number,
                task,
                task_uid,
                ..
            }) = of_watched
            {
                job.task_uid = job.task_uid.or(task_uid);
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
        job.describe(Some(&node.config.host_root), None, &mut found);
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
        owner: None,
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
