//! Spells out a scenario's copies and bursts as single workloads, each with an identity.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

use crate::cgroups::{Place, Places};
use crate::hardware::uuid_text;
use crate::scenario::{AllocLayout, Family, Scenario, Style, Workload};

pub struct Role {
    /// Its position among the roles.
    pub number: usize,
    pub workload: Workload,
    /// The name that the scenario gave it, which its copies share.
    pub group: String,
    /// Roles in one lane run one after another.
    pub lane: usize,
    pub attributes: BTreeMap<String, String>,
    pub places: Places,
    pub vm_id: Option<String>,
}

pub fn roles(scenario: &Scenario, rng: &mut Rng) -> Vec<Arc<Role>> {
    let mut roles = Vec::new();
    let first_job = rng.usize(1_000_000..9_000_000);
    let mut add = |workload: Workload, group: &str, lane| {
        let (attributes, places) = identity(&workload, first_job + roles.len(), rng);
        let is_vm = workload.style == Style::Vm;
        roles.push(Arc::new(Role {
            number: roles.len(),
            vm_id: is_vm.then(|| uuid_text(rng.u128(..).to_be_bytes())),
            workload,
            group: group.into(),
            lane,
            attributes,
            places,
        }));
    };
    let mut lanes = 0;
    for workload in &scenario.workloads {
        for copy in 0..workload.copies {
            let mut single = workload.clone();
            if workload.copies > 1 {
                single.name = format!("{}-{copy}", workload.name);
            }
            add(single, &workload.name, lanes);
            lanes += 1;
        }
    }
    for burst in &scenario.bursts {
        for job in 0..burst.jobs {
            let single = Workload {
                name: format!("{}-{job}", burst.name),
                cgroup: burst.cgroup,
                gpus: vec![burst.gpus[job % burst.gpus.len()]],
                start: burst.start + burst.over.mul_f64(job as f64 / burst.jobs as f64),
                duration: burst.duration,
                busy: burst.busy,
                teardown: job % 3 != 0,
                alloc_layout: [AllocLayout::Nvos64, AllocLayout::Nvos21][job % 2],
                ..Workload::default()
            };
            add(single, &burst.name, lanes + job % burst.parallel);
        }
        lanes += burst.parallel;
    }
    roles
}

/// On v2 the paths are those of the systemd cgroup driver, and on v1 those of cgroupfs.
fn identity(workload: &Workload, job: usize, rng: &mut Rng) -> (BTreeMap<String, String>, Places) {
    let id = format!("{:032x}{:032x}", rng.u128(..), rng.u128(..));
    let place = |shared, own| Place { shared, own };
    let alike = |v2, v1: Place| Places {
        v2,
        v1_systemd: v1.clone(),
        v1,
    };
    let (attributes, places) = match workload.cgroup {
        _ if workload.style == Style::Vm => {
            let (name, domain) = (&workload.name, job % 10_000);
            let escaped = format!("qemu-{domain}-{name}").replace('-', "\\x2d");
            let places = Places {
                v2: place(
                    "machine.slice",
                    format!("machine-{escaped}.scope/libvirt/emulator"),
                ),
                v1: place(
                    "machine",
                    format!("qemu-{domain}-{name}.libvirt-qemu/emulator"),
                ),
                v1_systemd: place("system.slice/libvirtd.service", String::new()),
            };
            (vec![("vm.name", name.clone())], places)
        }
        Family::K8s => {
            let pod = uuid_text(rng.u128(..).to_be_bytes());
            let slice = format!("kubepods-burstable-pod{}.slice", pod.replace('-', "_"));
            let own = format!("{slice}/cri-containerd-{id}.scope");
            let v2 = place("kubepods.slice/kubepods-burstable.slice", own);
            let v1 = place("kubepods/burstable", format!("pod{pod}/{id}"));
            (
                vec![("container.id", id), ("k8s.pod.uid", pod)],
                alike(v2, v1),
            )
        }
        Family::Docker => {
            let v2 = place("system.slice", format!("docker-{id}.scope"));
            let v1 = place("docker", id.clone());
            (vec![("container.id", id)], alike(v2, v1))
        }
        Family::Slurm => {
            let places = Places {
                v2: place(
                    "system.slice/slurmstepd.scope",
                    format!("job_{job}/step_0/user/task_0"),
                ),
                v1: place("slurm/uid_1000", format!("job_{job}/step_0")),
                // On v1 Slurm leaves systemd's own hierarchy alone.
                v1_systemd: place("system.slice/slurmd.service", String::new()),
            };
            (vec![("slurm.job.id", job.to_string())], places)
        }
        Family::Systemd => {
            let unit = format!("{}.service", workload.name);
            let both = place("system.slice", unit.clone());
            (vec![("systemd.unit", unit)], alike(both.clone(), both))
        }
    };
    (
        attributes
            .into_iter()
            .map(|(key, value)| (key.into(), value))
            .collect(),
        places,
    )
}
