//! The host's Resource, and each workload's, which its metrics, spans and events share.

use std::{collections::BTreeMap, fs, path::Path};

use opentelemetry::{Array, InstrumentationScope, KeyValue, Value};
use opentelemetry_proto::transform::common::tonic::{Attributes, ResourceAttributesWithSchema};

use crate::{
    identity::{Kind, Workload, printable},
    observation::Names,
};

/// Given attributes with these prefixes describe the agent itself, not the workloads beside it.
const AGENTS_OWN: [&str; 12] = [
    "user.",
    "gpuledger.team",
    "service.",
    "process.",
    "container.",
    "k8s.pod.",
    "k8s.container.",
    "k8s.namespace.",
    "k8s.daemonset.",
    "slurm.job.",
    "systemd.",
    "vm.",
];

pub struct Resources {
    host: BTreeMap<String, String>,
}

pub fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("gpuledger")
        .with_version(env!("CARGO_PKG_VERSION"))
        .build()
}

impl Resources {
    pub fn new(host_root: &Path, given: Vec<(String, String)>) -> Self {
        let first_line = |file: &str| {
            let text = fs::read_to_string(host_root.join(file)).ok()?;
            let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
            lines
                .find(|line| !line.is_empty() && !line.starts_with('#'))
                .map(printable)
        };
        let own_name = || {
            Some(
                nix::unistd::gethostname()
                    .ok()?
                    .to_string_lossy()
                    .into_owned(),
            )
        };
        // In a container the kernel's name is the container's; the host's is under the host root.
        let name = (host_root != "/")
            .then(|| first_line("etc/hostname"))
            .flatten()
            .or_else(own_name);
        let arch = if cfg!(target_arch = "aarch64") {
            "arm64"
        } else {
            "amd64"
        };
        let found = [
            ("service.name", Some("gpuledger".to_owned())),
            (
                "service.version",
                Some(env!("CARGO_PKG_VERSION").to_owned()),
            ),
            ("host.name", name.or(Some("localhost".to_owned()))),
            ("host.id", first_line("etc/machine-id")),
            ("host.arch", Some(arch.to_owned())),
        ];
        let found = found
            .into_iter()
            .filter_map(|(key, value)| Some((key.to_owned(), value?)));
        let mut host: BTreeMap<_, _> = found.chain(given).collect();
        let name = host["host.name"].clone();
        host.entry("service.instance.id".to_owned()).or_insert(name);
        Self { host }
    }

    pub fn host(&self) -> ResourceAttributesWithSchema {
        resource(
            self.host
                .iter()
                .map(|(key, value)| (key.as_str(), value.as_str())),
        )
    }

    pub fn workload(&self, workload: &Workload, names: &Names) -> ResourceAttributesWithSchema {
        let name = workload.name();
        let service_name = match workload.kind {
            Kind::Container if name.len() == 64 => {
                format!("container-{}", &name[..name.floor_char_boundary(12)])
            }
            Kind::SlurmJob => format!("slurm-{name}"),
            _ => name.to_owned(),
        };
        // Back ends key series on this, so it holds all that tells workloads apart: a job spans
        // hosts, and two pods can each have a cgroup of one name.
        let job = workload
            .slurm_job
            .as_ref()
            .filter(|_| workload.kind != Kind::SlurmJob)
            .map(|job| job.id());
        let owner = workload.owner.map(|uid| format!("user-{uid}"));
        let parts = [
            Some(&*self.host["host.name"]),
            owner.as_deref(),
            workload.pod_uid.as_deref(),
            job,
            Some(workload.kind.name()),
            Some(workload.key.trim_start_matches('/')),
        ];
        let instance = parts.into_iter().flatten().collect::<Vec<_>>().join("/");

        let shared = self
            .host
            .iter()
            .filter(|(key, _)| !AGENTS_OWN.iter().any(|prefix| key.starts_with(prefix)));
        let mut attributes: BTreeMap<&str, &str> = shared
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .collect();
        attributes.extend([
            ("service.name", service_name.as_str()),
            ("service.instance.id", instance.as_str()),
            ("gpuledger.workload.kind", workload.kind.name()),
        ]);
        for (key, value) in workload.attributes() {
            attributes.insert(key, value);
        }
        attributes.extend(names.iter());
        resource(attributes)
    }
}

fn resource<'a>(
    attributes: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> ResourceAttributesWithSchema {
    let attributes = attributes.into_iter().map(|(key, value)| match key {
        "container.image.tags" => KeyValue::new(
            key.to_owned(),
            Value::Array(Array::String(vec![value.to_owned().into()])),
        ),
        _ => KeyValue::new(key.to_owned(), value.to_owned()),
    });
    ResourceAttributesWithSchema {
        attributes: Attributes::from(attributes),
        schema_url: None,
    }
}
