//! What a pod's labels say of its owner and its job.

use super::{
    found::{Found, Labels},
    keys::*,
};
use crate::config::Config;

pub const NAME_LABEL: &str = "io.kubernetes.pod.name";
pub const NAMESPACE_LABEL: &str = "io.kubernetes.pod.namespace";
pub const UID_LABEL: &str = "io.kubernetes.pod.uid";
pub const CONTAINER_LABEL: &str = "io.kubernetes.container.name";

const JOB_LABELS: [&str; 2] = ["batch.kubernetes.io/job-name", "job-name"];
/// The widest first: a JobSet's pods have their Job's label too.
const JOBS: [(&str, &str); 5] = [
    ("jobset", "jobset.sigs.k8s.io/jobset-name"),
    ("kubeflow", "training.kubeflow.org/job-name"),
    ("ray", "ray.io/cluster"),
    ("job", JOB_LABELS[0]),
    ("job", JOB_LABELS[1]),
];

impl Found {
    /// From the labels that the kubelet puts on a container.
    pub fn add_kubelet_labels(&mut self, labels: &Labels) {
        for (key, label) in [
            (NAMESPACE, NAMESPACE_LABEL),
            (POD, NAME_LABEL),
            (POD_CONTAINER, CONTAINER_LABEL),
        ] {
            self.names
                .add(key, labels.get(label).map_or("", String::as_str));
        }
    }

    pub fn add_pod(&mut self, config: &Config, namespace: &str, pod: &str, labels: &Labels) {
        self.names.add(NAMESPACE, namespace);
        self.names.add(POD, pod);
        self.add_labels(config, "k8s.pod.label.", labels);
        let label = |key: &str| labels.get(key).map(String::as_str);
        if let Some((key, owner)) = owner(pod, label) {
            self.names.add(key, owner);
        }
        if let Some((kind, name)) = JOBS
            .iter()
            .find_map(|(kind, key)| Some((kind, label(key)?)))
        {
            self.names.add(JOB, &format!("{kind}/{namespace}/{name}"));
        }
        if label("kubevirt.io") == Some("virt-launcher") || pod.starts_with("virt-launcher-") {
            self.names.add(
                VM,
                label("vm.kubevirt.io/name")
                    .or(label("kubevirt.io/domain"))
                    .unwrap_or_default(),
            );
        }
    }
}

fn owner<'a>(
    pod: &'a str,
    label: impl Fn(&str) -> Option<&'a str>,
) -> Option<(&'static str, &'a str)> {
    let stem = pod.rsplit_once('-').map(|(stem, _)| stem);
    if let Some(job) = JOB_LABELS.into_iter().find_map(&label) {
        Some(("k8s.job.name", job))
    } else if let Some(hash) = label("pod-template-hash") {
        // A name that was cut to fit has lost its hash, and is not guessed at.
        Some((
            "k8s.deployment.name",
            stem?.strip_suffix(hash)?.strip_suffix('-')?,
        ))
    } else if label("statefulset.kubernetes.io/pod-name").is_some() {
        Some(("k8s.statefulset.name", stem?))
    } else {
        label("pod-template-generation").and(label("controller-revision-hash"))?;
        Some(("k8s.daemonset.name", stem?))
    }
}
