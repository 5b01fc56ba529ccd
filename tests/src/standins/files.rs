//! What the kubelet, the runtimes and the Slurm prolog leave on disk.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::{Pod, SECRET, docker};

/// Makes its directory too. A reader never sees a part of it.
pub fn write(root: &Path, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let (path, partial) = (root.join(path), root.join(super::random_id()));
    fs::create_dir_all(path.parent().expect("a directory")).expect("a directory");
    fs::write(&partial, content).expect("a file");
    fs::rename(partial, &path).expect("a file");
    path
}

/// The directory that the kubelet makes with a pod's sandbox.
pub fn pod_logs(root: &Path, pod: &Pod) {
    for container in &pod.containers {
        let path = format!("{}/{}/0.log", log_directory(pod), container.name);
        write(root, &path, format!("stdout F TOKEN={SECRET}\n"));
    }
}

/// That, and the link that it makes once a container has started.
pub fn kubelet_logs(root: &Path, pod: &Pod) {
    pod_logs(root, pod);
    fs::create_dir_all(root.join("var/log/containers")).expect("a directory");
    for (link, target) in log_links(pod) {
        symlink(target, root.join(link)).expect("a link");
    }
}

/// It only moves them aside: freeing blocks can take 10 ms on a disk with `discard`.
pub fn remove_kubelet_logs(root: &Path, pod: &Pod) {
    let links = log_links(pod).map(|(link, _)| link);
    for path in links.chain([log_directory(pod)]) {
        let aside = root.join(super::random_id());
        fs::rename(root.join(path), aside).expect("the logs are there");
    }
}

fn log_directory(pod: &Pod) -> String {
    format!("var/log/pods/{}_{}_{}", pod.namespace, pod.name, pod.uid)
}

fn log_links(pod: &Pod) -> impl Iterator<Item = (String, String)> {
    pod.containers.iter().map(|container| {
        let (name, id) = (&container.name, &container.id);
        let mut link = format!("{}_{}_{name}-{id}", pod.name, pod.namespace);
        // With its suffix, a file's name has 255 bytes at most.
        link.truncate(251);
        (
            format!("var/log/containers/{link}.log"),
            format!("/{}/{name}/0.log", log_directory(pod)),
        )
    })
}

fn bundle(annotations: Value) -> String {
    let process = json!({"args": ["train", "--token", SECRET], "env": [format!("TOKEN={SECRET}")]});
    json!({"ociVersion": "1.1.0", "process": process, "annotations": annotations}).to_string()
}

fn containerd_task(root: &Path, namespace: &str, id: &str, annotations: Value) {
    let path = format!("run/containerd/io.containerd.runtime.v2.task/{namespace}/{id}/config.json");
    write(root, &path, bundle(annotations));
}

pub fn containerd_bundles(root: &Path, pod: &Pod) {
    for container in &pod.containers {
        let annotations = json!({
            "io.kubernetes.cri.container-name": container.name,
            "io.kubernetes.cri.container-type": "container",
            "io.kubernetes.cri.image-name": container.image,
            "io.kubernetes.cri.sandbox-id": pod.sandbox_id,
            "io.kubernetes.cri.sandbox-name": pod.name,
            "io.kubernetes.cri.sandbox-namespace": pod.namespace,
            "io.kubernetes.cri.sandbox-uid": pod.uid,
        });
        containerd_task(root, "k8s.io", &container.id, annotations);
    }
}

pub fn nerdctl_bundle(root: &Path, namespace: &str, container: &docker::Container) {
    let annotations = json!({"nerdctl/name": container.name, "nerdctl/namespace": namespace});
    containerd_task(root, namespace, &container.id, annotations);
}

pub fn crio_bundles(root: &Path, pod: &Pod) {
    for container in &pod.containers {
        let labels = json!(pod.kubelet_labels(Some(container)));
        let mut annotations = labels.clone();
        annotations["io.kubernetes.cri-o.Labels"] = labels.to_string().into();
        annotations["io.kubernetes.cri-o.ContainerType"] = "container".into();
        annotations["io.kubernetes.cri-o.ImageName"] = json!(container.image);
        annotations["io.kubernetes.cri-o.SandboxID"] = json!(pod.sandbox_id);
        let id = &container.id;
        let path = format!("run/containers/storage/overlay-containers/{id}/userdata/config.json");
        write(root, &path, bundle(annotations));
    }
}

pub fn docker_store(root: &Path, container: &docker::Container) {
    let config = json!({
        "ID": container.id,
        "Path": "train",
        "Args": ["--token", SECRET],
        "Config": container.config(),
        "Image": format!("sha256:{}", container.id),
        "Name": format!("/{}", container.name),
    });
    for (name, content) in [
        ("hostconfig.json", container.host_config()),
        ("config.v2.json", config),
    ] {
        let path = format!("var/lib/docker/containers/{}/{name}", container.id);
        write(root, &path, content.to_string());
    }
}

/// `storage` is `var/lib/containers/storage`, or `.local/share/containers/storage` in a home.
pub fn podman_store(root: &Path, storage: &str, containers: &[&docker::Container]) -> PathBuf {
    let entries = containers.iter().map(|container| {
        let metadata = json!({"image-name": container.image, "name": container.name});
        json!({
            "id": container.id,
            "names": [container.name],
            "image": super::random_id(),
            "layer": super::random_id(),
            "metadata": metadata.to_string(),
            "created": "2025-01-06T09:00:00.123456789Z",
        })
    });
    let path = format!("{storage}/overlay-containers/containers.json");
    write(root, &path, Value::from_iter(entries).to_string())
}

pub fn slurm_prolog(root: &Path, job: &str, variables: &[(&str, &str)]) -> PathBuf {
    let all = [("SLURM_JOB_ID", job)].into_iter();
    let entries = all.chain(variables.iter().copied());
    let content: String = entries
        .map(|(name, value)| format!("{name}={value}\0"))
        .collect();
    write(root, &format!("run/gpuledger/slurm/{job}"), content)
}

pub fn slurm_epilog(root: &Path, job: &str) {
    let path = root.join("run/gpuledger/slurm").join(job);
    fs::rename(&path, path.with_extension("ended")).expect("the prolog has run");
}

/// Root, and each of these with a home in `/home`.
pub fn passwd(root: &Path, users: &[(&str, u32)]) {
    let line = |(name, id): &(&str, u32)| format!("{name}:x:{id}:{id}::/home/{name}:/bin/sh\n");
    let lines: String = users.iter().map(line).collect();
    let root_line = "root:x:0:0:root:/root:/bin/sh\n";
    write(root, "etc/passwd", format!("{root_line}{lines}"));
}
