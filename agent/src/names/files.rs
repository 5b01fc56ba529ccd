//! The traces that containers leave on the node, which need no socket.

use std::{
    fs::{self, File},
    io::{BufReader, Read},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    time::SystemTime,
};

use serde::{Deserialize, de::DeserializeOwned};

use super::{
    containerd, docker,
    found::{Found, Labels, account},
    keys::*,
    socket::CONTAINERD,
};
use crate::{config::Config, host::names};

const MAX_FILE_BYTES: u64 = 8 << 20;
/// The kubelet cuts a link's name at 255 bytes, which takes the end of the id.
const SHORTEST_ID: usize = 8;
const CONTAINER_LOGS: &str = "var/log/containers";
const POD_LOGS: &str = "var/log/pods";
const PODMAN_STORE: &str = "containers/storage/overlay-containers";
/// The second has those that were run with `--rm`.
const PODMAN_LISTS: [&str; 2] = ["containers.json", "volatile-containers.json"];

/// With `owner`, the path is that user's to shape, so nothing but a plain file of theirs is read.
fn json<T: DeserializeOwned>(path: &Path, owner: Option<u32>) -> Option<T> {
    let is_fit = |file: fs::Metadata| file.is_file() && owner.is_none_or(|uid| file.uid() == uid);
    is_fit(fs::metadata(path).ok()?).then_some(())?;
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
        .ok()?;
    is_fit(file.metadata().ok()?).then_some(())?;
    serde_json::from_reader(BufReader::new(file.take(MAX_FILE_BYTES))).ok()
}

/// A bundle has the container's environment too, which is passed over.
#[derive(Deserialize)]
struct Bundle {
    #[serde(default)]
    annotations: Labels,
}

/// Returns the container's namespace in containerd, if it has a bundle there.
pub fn read_bundle(root: &Path, id: &str, found: &mut Found) -> Option<String> {
    let of_containerd = CONTAINERD.iter().flat_map(|(_, state)| {
        let tasks = root.join(state).join("io.containerd.runtime.v2.task");
        names(tasks.clone())
            .map(move |namespace| (tasks.join(&namespace).join(id), Some(namespace)))
    });
    let of_crio = root
        .join("run/containers/storage/overlay-containers")
        .join(id)
        .join("userdata");
    let mut places = of_containerd.chain([(of_crio, None)]);
    let (Bundle { annotations }, namespace) = places.find_map(|(directory, namespace)| {
        Some((json(&directory.join("config.json"), None)?, namespace))
    })?;
    let annotation = |key| annotations.get(key).map_or("", String::as_str);
    found.add_kubelet_labels(&annotations);
    found
        .names
        .add(NAMESPACE, annotation("io.kubernetes.cri.sandbox-namespace"));
    found
        .names
        .add(POD, annotation("io.kubernetes.cri.sandbox-name"));
    found.names.add(
        POD_CONTAINER,
        annotation("io.kubernetes.cri.container-name"),
    );
    found
        .names
        .add(CONTAINER, annotation(containerd::NAME_LABEL));
    found.add_image(annotation("io.kubernetes.cri.image-name"));
    found.add_image(annotation("io.kubernetes.cri-o.ImageName"));
    namespace
}

/// `POD_NAMESPACE_CONTAINER-ID.log`, as namespace, pod and container, and the id.
fn parse_link(name: &str) -> Option<([&str; 3], &str)> {
    let (names, id) = name.strip_suffix(".log")?.rsplit_once('-')?;
    let mut names = names.splitn(3, '_');
    let (pod, namespace) = (names.next()?, names.next()?);
    Some(([namespace, pod, names.next()?], id))
}

/// `NAMESPACE_POD_UID`
fn parse_pod_directory(name: &str) -> Option<[&str; 3]> {
    let mut parts = name.splitn(3, '_');
    Some([parts.next()?, parts.next()?, parts.next()?])
}

pub fn read_logs(root: &Path, id: Option<&str>, pod_uid: Option<&str>, found: &mut Found) {
    for link in id.iter().flat_map(|_| names(root.join(CONTAINER_LOGS))) {
        if let Some((names, start)) = parse_link(&link)
            && start.len() >= SHORTEST_ID
            && id.is_some_and(|id| id.starts_with(start))
        {
            return [NAMESPACE, POD, POD_CONTAINER]
                .into_iter()
                .zip(names)
                .for_each(|(key, name)| found.names.add(key, name));
        }
    }
    for directory in pod_uid.iter().flat_map(|_| names(root.join(POD_LOGS))) {
        if let Some([namespace, pod, _]) =
            parse_pod_directory(&directory).filter(|[.., uid]| Some(*uid) == pod_uid)
        {
            found.names.add(NAMESPACE, namespace);
            found.names.add(POD, pod);
            // A container's directory is made before it starts, and its link only after.
            if let [only] = &names(root.join(POD_LOGS).join(&directory))
                .take(2)
                .collect::<Vec<_>>()[..]
            {
                found.names.add(POD_CONTAINER, only);
            }
            return;
        }
    }
}

/// The uid of the newest pod of that name, and the id of its newest container of that name.
pub fn find_in_logs(
    root: &Path,
    wanted @ [namespace, pod, _]: [&str; 3],
) -> Option<(String, Option<String>)> {
    let is_its = |name: &String| {
        parse_pod_directory(name).is_some_and(|found| found[..2] == [namespace, pod])
    };
    let directory = names(root.join(POD_LOGS))
        .filter(is_its)
        .max_by_key(|name| made(&root.join(POD_LOGS).join(name)))?;
    let links = names(root.join(CONTAINER_LOGS)).filter(|name| {
        // The link may be that of an earlier pod of the same name.
        let leads_elsewhere =
            |target: std::path::PathBuf| !target.iter().any(|part| *part == *directory);
        parse_link(name).is_some_and(|(names, _)| names == wanted)
            && !fs::read_link(root.join(CONTAINER_LOGS).join(name)).is_ok_and(leads_elsewhere)
    });
    let link = links.max_by_key(|name| made(&root.join(CONTAINER_LOGS).join(name)));
    let id = link
        .as_deref()
        .and_then(parse_link)
        .map(|(_, id)| id.to_owned());
    Some((
        parse_pod_directory(&directory)?[2].to_owned(),
        id.filter(|id| super::container::is_id(id)),
    ))
}

/// The uids of pods for whose name there is a newer pod.
pub fn replaced_pods(root: &Path) -> Vec<String> {
    let mut directories: Vec<_> = names(root.join(POD_LOGS)).collect();
    directories.sort_unstable();
    let pods: Vec<_> = directories
        .iter()
        .filter_map(|name| Some((parse_pod_directory(name)?, name)))
        .collect();
    let namesakes = pods
        .chunk_by(|(a, _), (b, _)| a[..2] == b[..2])
        .filter(|namesakes| namesakes.len() > 1);
    let replaced = namesakes.flat_map(|namesakes| {
        let newest = namesakes
            .iter()
            .max_by_key(|(_, name)| made(&root.join(POD_LOGS).join(name)));
        namesakes.iter().filter(move |pod| Some(*pod) != newest)
    });
    replaced.map(|([.., uid], _)| (*uid).to_owned()).collect()
}

fn made(path: &Path) -> Option<SystemTime> {
    let file = fs::symlink_metadata(path).ok()?;
    file.created().or_else(|_| file.modified()).ok()
}

pub fn read_docker_store(config: &Config, id: &str, found: &mut Found) {
    let directory = config.host_root.join("var/lib/docker/containers").join(id);
    if let Some(mut container) = json::<docker::Container>(&directory.join("config.v2.json"), None)
    {
        container.host_config = json(&directory.join("hostconfig.json"), None);
        found.add_docker(config, container, false);
    }
}

#[derive(Deserialize)]
struct Stored {
    id: String,
    #[serde(default)]
    names: Vec<String>,
    /// JSON in a string.
    #[serde(default)]
    metadata: String,
}

/// A container's name and image, from the host's store or a user's. A home can be on the network.
pub fn read_podman_store(root: &Path, user: Option<u32>, id: &str) -> Option<[String; 2]> {
    let data = match user {
        Some(uid) => root
            .join(account(root, uid)?[1].trim_start_matches('/'))
            .join(".local/share"),
        None => root.join("var/lib"),
    };
    let lists = PODMAN_LISTS
        .iter()
        .filter_map(|list| json::<Vec<Stored>>(&data.join(PODMAN_STORE).join(list), user));
    let Stored {
        names, metadata, ..
    } = lists.flatten().find(|stored| stored.id == id)?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata).unwrap_or_default();
    Some([
        names.into_iter().next()?,
        metadata["image-name"]
            .as_str()
            .unwrap_or_default()
            .to_owned(),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_pods_with_one_name_the_older_is_replaced() {
        let host = tempfile::tempdir().unwrap();
        for name in ["ml_train-0_zzz", "ml_train-1_kept", "ml_train-0_aaa"] {
            fs::create_dir_all(host.path().join(POD_LOGS).join(name)).unwrap();
            // Files are stamped by the kernel's tick.
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        assert_eq!(replaced_pods(host.path()), ["zzz"]);
    }
}
