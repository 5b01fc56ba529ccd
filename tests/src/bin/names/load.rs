//! Fills a node with pods, and then replaces the oldest at a steady rate.

use std::{
    collections::VecDeque,
    thread::sleep,
    time::{Duration, Instant},
};

use gpuledger_tests::{
    Stage,
    stage::Process,
    standins::{Device, Pod, files},
};

pub const GPUS: usize = 8;
pub const PODS: usize = 500;
pub const PER_SECOND: u32 = 50;
const REPLICAS: usize = 64;

/// Returns each container's id, and when it first held its GPU.
pub fn run(stage: &Stage, duration: Duration, has_logs: bool) -> Vec<(String, Instant)> {
    let replica = |n: usize| {
        let id = format!("{}::{}", stage.uuid(n % GPUS), n / GPUS % REPLICAS);
        Device::plugin("nvidia.com/gpu.shared", id)
    };
    stage.node.offer((0..GPUS * REPLICAS).map(replica));
    let (start, pause) = (Instant::now(), Duration::from_secs(1) / PER_SECOND);
    let (mut running, mut uses) = (VecDeque::<(Pod, Process)>::new(), Vec::new());
    for n in 0..duration.as_secs() as usize * PER_SECOND as usize {
        sleep((start + pause * n as u32).saturating_duration_since(Instant::now()));
        if running.len() == PODS {
            let (pod, process) = running.pop_front().expect("the node is full");
            process.end();
            stage.node.remove(&pod);
            std::fs::remove_dir(stage.cgroup(&pod.slice())).expect("its cgroup is empty");
            if has_logs {
                files::remove_kubelet_logs(stage.root(), &pod);
            }
        }
        let pod = pod(n).given(replica(n));
        if has_logs {
            files::kubelet_logs(stage.root(), &pod);
        }
        let process = stage.run_pod(&pod, n % GPUS, 0.01);
        uses.push((pod.id().to_owned(), Instant::now()));
        running.push_back((pod, process));
    }
    // The last ones need their two exports too.
    sleep(Duration::from_secs(4));
    uses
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
