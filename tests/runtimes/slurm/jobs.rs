//! Runs each job until the agent has had its chance, and says what Slurm gave it.

use std::fs;

use gpuledger_sim::GpuNames;
use gpuledger_tests::{
    checks::{ASSIGNED, BUSY},
    standins::SECRET,
};

use super::cluster::Cluster;
use crate::{shell::ALICE, watch::Watch};

const OPTIONS: &str = "--account=vision --partition=train --job-name=resnet";
const FORGERY: &str = "SLURM_JOB_ACCOUNT=physics SLURM_JOB_PARTITION=debug";

pub struct Job {
    pub id: String,
    /// The UUIDs of the cards that it was given.
    pub cards: Vec<String>,
}

impl Job {
    fn on(id: String, card: &GpuNames) -> Self {
        let cards = vec![card.uuid.clone()];
        Self { id, cards }
    }

    fn wait(&self, watch: &mut Watch, metrics: &[&str]) {
        watch.until(&[("slurm.job.id", &self.id)], metrics);
    }
}

/// Returns a job with two steps, and tasks 5 and 6 of an array.
pub fn steps_and_array(cluster: &Cluster, watch: &mut Watch) -> (Job, [Job; 2]) {
    let id = cluster.submit(
        &format!("{OPTIONS} --gres=gpu:1 --ntasks=2"),
        &format!("export WANDB_API_KEY={SECRET}\nsrun train stop-first\nsrun -n1 train stop-steps"),
    );
    let array = cluster.submit(
        &format!("{OPTIONS} --gres=gpu:1 --array=5-6"),
        "train stop-steps",
    );
    let steps = Job::on(id.clone(), cluster.held_by(&id, 2));
    // The last task keeps the array's id, and the other gets the next.
    let other = (array.parse::<u32>().unwrap() + 1).to_string();
    let tasks = [other, array].map(|id| Job::on(id.clone(), cluster.held_by(&id, 1)));
    for job in tasks.iter().chain([&steps]) {
        assert_recorded(cluster, job);
        job.wait(watch, &[ASSIGNED, BUSY]);
    }
    watch.exports(1);
    ALICE.run("touch stop-first");
    cluster.held_by(&steps.id, 3);
    watch.exports(2);
    ALICE.run("touch stop-steps");
    cluster.drain();
    (steps, tasks)
}

/// Returns a job that claims another account, and an allocation of two cards that runs nothing.
pub fn forger_and_idler(cluster: &Cluster, watch: &mut Watch) -> (Job, Job) {
    let exported = FORGERY.replace(' ', ",");
    let id = cluster.submit(
        &format!("{OPTIONS} --gres=gpu:1 --export=ALL,{exported}"),
        &format!("exec env {FORGERY} SLURM_JOB_USER=root SLURM_JOB_GPUS=0,1,2 train stop-forger"),
    );
    let forger = Job::on(id.clone(), cluster.held_by(&id, 1));
    ALICE.run(&format!("salloc --quiet --no-shell {OPTIONS} --gres=gpu:2"));
    let all = cluster.gpus.iter().map(|gpu| gpu.uuid.clone());
    let idler = Job {
        id: (id.parse::<u32>().unwrap() + 1).to_string(),
        cards: all.filter(|uuid| !forger.cards.contains(uuid)).collect(),
    };
    forger.wait(watch, &[ASSIGNED, BUSY]);
    idler.wait(watch, &[ASSIGNED]);
    assert_recorded(cluster, &forger);
    assert_recorded(cluster, &idler);
    ALICE.run(&format!("touch stop-forger; scancel {}", idler.id));
    cluster.drain();
    for job in [&forger, &idler] {
        let record = format!("/run/gpuledger/slurm/{}", job.id);
        assert!(fs::exists(format!("{record}.ended")).unwrap() && !fs::exists(record).unwrap());
    }
    (forger, idler)
}

/// Returns a job that uses the card that it was given.
pub fn plain(cluster: &Cluster, watch: &mut Watch) -> Job {
    let id = cluster.submit(&format!("{OPTIONS} --gres=gpu:1"), "train stop-plain");
    let job = Job::on(id.clone(), cluster.held_by(&id, 1));
    assert_recorded(cluster, &job);
    job.wait(watch, &[ASSIGNED, BUSY]);
    watch.exports(3);
    ALICE.run("touch stop-plain");
    cluster.drain();
    job
}

/// Returns a job that uses only a card that it was not given, and that card's UUID.
pub fn trespasser(cluster: &Cluster, watch: &mut Watch) -> (Job, String) {
    // An empty node gives out its first card.
    let (given, taken) = (&cluster.gpus[0], &cluster.gpus[1]);
    let id = cluster.submit(
        &format!("{OPTIONS} --gres=gpu:1"),
        &format!("CARD={} train stop-trespasser", taken.minor),
    );
    let job = Job::on(id, given);
    cluster.held_by(&job.id, 1);
    assert_recorded(cluster, &job);
    job.wait(watch, &["gpuledger.workload.unassigned_uses", BUSY]);
    // Slurm is asked again meanwhile, which must not repeat the event.
    watch.exports(3);
    ALICE.run("touch stop-trespasser");
    cluster.drain();
    (job, taken.uuid.clone())
}

/// Returns a job that claims another account, and also uses a card that it was not given.
pub fn forger_alone(cluster: &Cluster, watch: &mut Watch) -> Job {
    let (given, taken) = (&cluster.gpus[0], &cluster.gpus[1]);
    let id = cluster.submit(
        &format!("{OPTIONS} --gres=gpu:1"),
        &format!("exec env {FORGERY} CARD={} train stop-alone", taken.minor),
    );
    let job = Job::on(id, given);
    cluster.held_by(&job.id, 1);
    job.wait(watch, &[ASSIGNED, BUSY]);
    watch.exports(3);
    ALICE.run("touch stop-alone");
    cluster.drain();
    job
}

/// The prolog's GPU numbers are places in Slurm's list, and it is told nothing of arrays.
#[track_caller]
fn assert_recorded(cluster: &Cluster, job: &Job) {
    let places = cluster.gpus.iter().enumerate();
    let places: Vec<_> = places
        .filter(|(_, gpu)| job.cards.contains(&gpu.uuid))
        .map(|(place, _)| place.to_string())
        .collect();
    let (id, places) = (&job.id, places.join(","));
    let record = fs::read_to_string(format!("/run/gpuledger/slurm/{id}")).unwrap();
    assert_eq!(
        record.replace('\0', " "),
        format!(
            "SLURM_JOB_ID={id} SLURM_JOB_UID=1000 SLURM_JOB_USER=alice SLURM_JOB_ACCOUNT=vision \
             SLURM_JOB_PARTITION=train SLURM_JOB_GPUS={places} CUDA_VISIBLE_DEVICES={places} "
        )
    );
}
