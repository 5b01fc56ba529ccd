//! Names a Slurm job. What decides who pays comes from the prolog, the cgroup and slurmstepd,
//! which root controls. The job's environment is the user's to alter, and is marked as such.

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{
    environment::{self, Inside, Variables},
    found::Found,
    keys::*,
    worker::Node,
};
use crate::{
    host::{names, read},
    identity::SlurmJob,
};

pub const PROLOG_DIRECTORY: &str = "run/gpuledger/slurm";
pub const VARIABLES: [&str; 11] = [
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_JOB_UID",
    "SLURM_JOB_USER",
    "SLURM_JOB_ACCOUNT",
    "SLURM_JOB_PARTITION",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "CUDA_VISIBLE_DEVICES",
];
const OF_THE_PAYER: [(&str, &str); 3] = [
    (USER, "SLURM_JOB_USER"),
    (ACCOUNT, "SLURM_JOB_ACCOUNT"),
    ("slurm.partition", "SLURM_JOB_PARTITION"),
];
const OTHERS: [(&str, &str); 3] = [
    ("slurm.job.name", "SLURM_JOB_NAME"),
    ("slurm.array.job.id", "SLURM_ARRAY_JOB_ID"),
    ("slurm.array.task.id", "SLURM_ARRAY_TASK_ID"),
];
/// `job_N/step_S/user/task_T`
const DEEPEST_TASK: usize = 3;
const MAX_TASKS_TRIED: usize = 8;

#[derive(Clone, Default)]
pub struct Job {
    pub number: Option<String>,
    pub prolog: Option<Variables>,
    pub allocated_at: Option<SystemTime>,
    /// The environment of one of its processes.
    pub task: Option<Variables>,
    pub task_uid: Option<u32>,
}

pub fn is_number(text: &str) -> bool {
    text.parse::<u32>().is_ok() && !text.starts_with('+')
}

impl Job {
    /// slurmstepd is in the job's cgroup too, as root and without the job's variables.
    pub fn consider(&mut self, Inside { variables, uid }: Inside) {
        let is_a_task = variables.is_of_slurm();
        self.task_uid = self.task_uid.or(uid.filter(|&uid| is_a_task || uid != 0));
        self.task = self.task.take().or(is_a_task.then_some(variables));
    }

    /// Adds what is not known yet. `directory` is its cgroup. A job in a pod is of a cluster
    /// whose prolog, if any, writes elsewhere.
    pub async fn look_up(
        &mut self,
        node: &Node,
        job: &SlurmJob,
        is_in_a_pod: bool,
        directory: Option<PathBuf>,
    ) {
        if self.number.is_none() {
            let directory = directory.clone();
            self.number = match job {
                SlurmJob::Id(id) => Some(id.clone()),
                SlurmJob::Sluid(_) => node.off_thread(move || number_in_title(&directory?)).await,
            };
        }
        if let Some(number) = self
            .number
            .as_ref()
            .filter(|number| self.prolog.is_none() && !is_in_a_pod && is_number(number))
        {
            let running = node.config.host_root.join(PROLOG_DIRECTORY).join(number);
            let file = File::open(&running)
                .or_else(|_| File::open(running.with_extension("ended")))
                .ok();
            self.allocated_at = file
                .as_ref()
                .and_then(|file| file.metadata().ok()?.modified().ok());
            self.prolog = file.map(Variables::parse);
        }
        if let (None, Some(directory), true) = (&self.task, directory, node.config.environments) {
            node.off_thread(move || any_task(&directory))
                .await
                .into_iter()
                .for_each(|task| self.consider(task));
        }
    }

    /// `users` is the root whose `etc/passwd` has its user.
    pub fn describe(&self, users: Option<&Path>, cgroup_uid: Option<u32>, found: &mut Found) {
        let from_prolog = |name| self.prolog.as_ref()?.get(name);
        let from_task = |name| self.task.as_ref()?.get(name);
        if let Some(number) = &self.number {
            found.names.add(SLURM_JOB, number);
            found.names.add(JOB, &format!("slurm/{number}"));
        }
        for (key, variable) in OF_THE_PAYER.into_iter().chain(OTHERS) {
            found
                .names
                .add(key, from_prolog(variable).unwrap_or_default());
        }
        let uid = from_prolog("SLURM_JOB_UID")
            .and_then(|uid| uid.parse().ok())
            .or(cgroup_uid);
        if let Some(uid) = uid.or(self.task_uid) {
            found.names.add(USER_ID, &uid.to_string());
            users.into_iter().for_each(|root| found.add_user(root, uid));
        }
        for (key, variable) in OF_THE_PAYER.into_iter().chain(OTHERS) {
            if let Some(value) = from_task(variable).filter(|_| !found.names.has(key)) {
                found.names.add(key, value);
                found
                    .unverified
                    .extend(OF_THE_PAYER.contains(&(key, variable)).then_some(key));
            }
        }
        const ASSIGNED: &str = "gpuledger.workload.assigned.time";
        let claims_gpus = from_task("SLURM_JOB_GPUS")
            .or(from_task("SLURM_STEP_GPUS"))
            .is_some();
        if self.prolog.is_none() && claims_gpus && !found.unverified.contains(&ASSIGNED) {
            found.unverified.push(ASSIGNED);
        }
    }
}

fn pids(directory: &Path) -> Vec<u32> {
    let text = read(directory.join("cgroup.procs")).unwrap_or_default();
    text.lines()
        .filter_map(|pid| pid.parse().ok())
        .take(MAX_TASKS_TRIED)
        .collect()
}

/// `slurmstepd: [4711.0]`. Only root can put a process in that cgroup.
fn number_in_title(job: &Path) -> Option<String> {
    let steps = names(job).filter(|name| name.starts_with("step_"));
    steps
        .flat_map(|step| pids(&job.join(step).join("slurm")))
        .find_map(|pid| {
            let title = read(format!("/proc/{pid}/cmdline"))?.replace('\0', " ");
            let (number, _) = title
                .strip_prefix("slurmstepd: [")?
                .split_once(['.', ']'])?;
            is_number(number).then(|| number.to_owned())
        })
}

/// One of the user's processes, for a job of which none has touched the driver.
fn any_task(job: &Path) -> Option<Inside> {
    let mut directories = vec![(job.to_owned(), 0)];
    let mut tasks = Vec::new();
    while let Some((directory, depth)) = directories.pop().filter(|_| tasks.len() < MAX_TASKS_TRIED)
    {
        tasks.extend(pids(&directory));
        let inner = names(&directory).filter(|name| {
            depth < DEEPEST_TASK
                && ["step_", "user", "task_"]
                    .iter()
                    .any(|start| name.starts_with(start))
        });
        directories.extend(inner.map(|name| (directory.join(name), depth + 1)));
    }
    let mut read = tasks
        .into_iter()
        .filter_map(|pid| environment::read(pid, None, true));
    read.find(|task| task.variables.is_of_slurm())
}
