//! Fills a node with pods, and then replaces the oldest at a steady rate.

use std::{
    collections::VecDeque,
    fs,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use gpuledger_tests::{
    Stage,
    standins::{Device, Pod, Runtime, files},
};

pub const GPUS: usize = 8;
pub const PODS: usize = 500;
pub const PER_SECOND: u32 = 50;
const REPLICAS: usize = 64;
/// Pods start side by side, since joining a cgroup alone can take 20 ms.
const LANES: usize = 50;

/// A container's id, and when its process was started.
pub type Use = (String, Instant);

/// Returns the uses in order.
pub fn run(stage: &Stage, duration: Duration, has_logs: bool) -> Vec<Use> {
    let replicas = (0..GPUS * REPLICAS).map(|n| replica(stage, n));
    stage.node.offer(replicas);
    let start = Instant::now();
    let mut uses: Vec<_> = thread::scope(|scope| {
        let spawn = |lane| scope.spawn(move || run_lane(stage, lane, start, duration, has_logs));
        let lanes = Vec::from_iter((0..LANES).map(spawn)).into_iter();
        lanes
            .flat_map(|lane| lane.join().expect("pods start"))
            .collect()
    });
    uses.sort_by_key(|&(_, at)| at);
    uses
}

fn run_lane(
    stage: &Stage,
    lane: usize,
    start: Instant,
    duration: Duration,
    has_logs: bool,
) -> Vec<Use> {
    let (mut present, mut uses) = (VecDeque::<Pod>::new(), Vec::new());
    for n in (lane..).step_by(LANES) {
        let due = (Duration::from_secs(n as u64) / PER_SECOND).max(start.elapsed());
        if due >= duration {
            break;
        }
        sleep(due.saturating_sub(start.elapsed()));
        if present.len() == PODS / LANES {
            let pod = present.pop_front().expect("the node is full");
            stage.node.remove(&pod);
            fs::remove_dir(stage.cgroup(&pod.slice())).expect("its cgroup is empty");
            if has_logs {
                files::remove_kubelet_logs(stage.root(), &pod);
            }
        }
        let pod = pod(n).given(replica(stage, n % PODS));
        if has_logs {
            files::kubelet_logs(stage.root(), &pod);
        }
        stage.admit(&pod);
        // The simulator could not keep up if all held their GPUs throughout.
        let cgroup = pod.cgroup(Runtime::Containerd);
        uses.push((pod.id().to_owned(), Instant::now()));
        let process = stage.hold_with(&cgroup, n % PODS % GPUS, 0.2, |it| {
            it.args(["--for", "150ms"])
        });
        process.wait();
        present.push_back(pod);
    }
    uses
}

fn replica(stage: &Stage, n: usize) -> Device {
    let id = format!("{}::{}", stage.uuid(n % GPUS), n / GPUS);
    Device::plugin("nvidia.com/gpu.shared", id)
}

/// With as many labels and annotations as a Job's pod usually has.
fn pod(n: usize) -> Pod {
    let (job, team) = (
        format!("hyperparameter-sweep-{n}"),
        format!("team-{}", n % 20),
    );
    let pod = Pod::new(&format!("{team}-training"), &format!("{job}-x7k2p"));
    let uid = pod.uid.clone();
    pod.labelled(&[
        ("team", &team),
        ("project", &format!("project-{}", n % 70)),
        ("cost-centre", &format!("cc-{}", 4000 + n % 9)),
        ("app.kubernetes.io/name", "trainer"),
        ("batch.kubernetes.io/controller-uid", &uid),
        ("batch.kubernetes.io/job-name", &job),
        ("controller-uid", &uid),
        ("job-name", &job),
    ])
    .annotated("k8s.v1.cni.cncf.io/network-status", &"x".repeat(1500))
}
