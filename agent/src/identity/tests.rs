use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const ID: &str = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff";
const OUTER: &str = "ffeeddccbbaa99887766554433221100ffeeddccbbaa99887766554433221100";
const UID: &str = "01234567-89ab-4cde-8f01-23456789abcd";

fn expand(text: &str) -> String {
    text.replace("{ID}", ID)
        .replace("{OUTER}", OUTER)
        .replace("{UID}", UID)
        .replace("{U_ID}", &UID.replace('-', "_"))
}

fn of(text: &str) -> Identity {
    identify(&parse_memberships(&expand(text)).unwrap())
}

#[track_caller]
fn check(text: &str, expected: &str) {
    let identity = of(text);
    let step = identity
        .slurm_step
        .as_deref()
        .map(|step| (SLURM_STEP, step));
    let attributes = identity
        .workload
        .attributes()
        .chain(step)
        .map(|(key, value)| format!(" {key}={value}"));
    assert_eq!(
        format!(
            "{}{}",
            identity.workload.kind.name(),
            attributes.collect::<String>()
        ),
        expand(expected),
        "{text}"
    );
}

#[test]
fn pods_are_found_under_every_runtime_and_driver() {
    for path in [
        "/kubepods.slice/kubepods-pod{U_ID}.slice/cri-containerd-{ID}.scope",
        "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{U_ID}.slice/crio-{ID}.scope/container",
        "/kubepods/besteffort/pod{UID}/{ID}/sub/group",
        "/system.slice/k3s.service/kubepods-pod{U_ID}.slice:cri-containerd:{ID}",
        "/docker/{OUTER}/kubelet/kubepods/pod{UID}/crio-{ID}",
        "/../../pod{UID}/{ID} (deleted)",
    ] {
        check(
            &format!("0::{path}"),
            "container container.id={ID} k8s.pod.uid={UID}",
        );
    }
}

#[test]
fn containers_outside_pods_have_only_their_id() {
    for path in [
        "/docker/{OUTER}/docker/{ID}",
        "/system.slice/docker-{ID}.scope/system.slice/cron.service",
        "/user.slice/user-7.slice/user@7.service/user.slice/libpod-{ID}.scope/container",
        "/system.slice/web.service/libpod-payload-{ID}",
        "/system.slice/nerdctl-{ID}.scope",
        "/system.slice:docker:{ID}",
    ] {
        check(&format!("0::{path}"), "container container.id={ID}");
    }
    check("0::/lxc.payload.db/init.scope", "container container.id=db");
    check("4:memory:/lxc/db/user.slice", "container container.id=db");
}

#[test]
fn what_only_resembles_a_container_is_not_one() {
    check(
        "0::/machine.slice/libpod-conmon-{ID}.scope",
        "systemd_unit systemd.unit=libpod-conmon-{ID}.scope",
    );
    check(
        "0::/system.slice/{ID}-1f.service",
        "systemd_unit systemd.unit={ID}-1f.service",
    );
    check(
        "0::/kubepods/pod{UID}/crio-conmon-{ID}",
        "cgroup k8s.pod.uid={UID}",
    );
    check("0::/system.slice/run-{ID}-rootfs.mount", "cgroup");
    check("0::/lxc.monitor.db", "cgroup");
    check("0::/batch/job_12/step_0", "cgroup");
}

#[test]
fn the_innermost_of_job_and_container_is_the_workload() {
    let job = "system.slice/n1_slurmstepd.scope/job_41/step_batch/user";
    check(
        &format!("0::/{job}/task_0"),
        "slurm_job slurm.job.id=41 slurm.step=batch",
    );
    check(
        &format!("0::/{job}/{ID}"),
        "container container.id={ID} slurm.job.id=41 slurm.step=batch",
    );
    check(
        &format!("0::/kubepods/pod{UID}/{OUTER}/{job}"),
        "slurm_job k8s.pod.uid={UID} slurm.job.id=41 slurm.step=batch",
    );
    check(
        "0::/a.slice/slurmstepd.scope/s0123456789ABC/step_2",
        "slurm_job slurm.sluid=s0123456789ABC slurm.step=2",
    );
}

#[test]
fn the_steps_of_a_job_are_one_workload() {
    let step = |step: &str| of(&format!("2:freezer:/slurm/uid_5/job_41/step_{step}")).workload;
    assert_eq!(step("0"), step("extern"));
}

#[test]
fn virtual_machines_have_their_name_unescaped() {
    check(
        r"0::/machine.slice/machine-qemu\x2d3\x2dgpu\x2d07.scope/libvirt/vcpu0",
        "vm vm.name=gpu-07",
    );
    check(
        "4:memory:/machine/qemu-3-gpu-07.libvirt-qemu",
        "vm vm.name=gpu-07",
    );
}

#[test]
fn the_hierarchy_that_says_most_decides_in_any_order() {
    for (lines, expected) in [
        (
            [
                "0::/system.slice/containerd.service",
                "4:memory:/docker/{ID}",
            ],
            "container container.id={ID}",
        ),
        (
            [
                "4:memory:/system.slice/other.service",
                "1:name=systemd:/a.service",
            ],
            "systemd_unit systemd.unit=a.service",
        ),
        (
            [
                "4:memory:/slurm/uid_5/job_41",
                "2:freezer:/slurm/uid_5/job_41/step_3",
            ],
            "slurm_job slurm.job.id=41 slurm.step=3",
        ),
    ] {
        check(&format!("{}\n{}", lines[0], lines[1]), expected);
        check(&format!("{}\n{}", lines[1], lines[0]), expected);
    }
}

#[test]
fn two_users_units_of_one_name_are_two_workloads() {
    let unit = |user| {
        of(&format!(
            "0::/user.slice/user-{user}.slice/user@{user}.service/app.slice/jupyter.service"
        ))
        .workload
    };
    assert_ne!(unit(1000), unit(1001));
    assert_eq!(unit(1000).name(), "jupyter.service");
}

#[test]
fn names_cannot_carry_terminal_escapes() {
    assert_eq!(
        of(r"0::/system.slice/a\x1b[2J\x0a.service").workload.name(),
        "a\u{fffd}[2J\u{fffd}.service"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_path_gives_a_short_printable_name(
        path in r"(/(pod|lxc|machine-qemu|slurmstepd\.scope|job_|\\x[0-9a-f]{0,2}|\.scope|\.slice|:|-|\PC{0,90}){0,4}){1,12}"
    ) {
        let workload = identify(&[Membership { controllers: String::new(), path }]).workload;
        prop_assert!(!workload.key.is_empty() && workload.key.len() <= 3 * MAX_NAME_BYTES);
        prop_assert!(!workload.key.contains(char::is_control));
    }
}

#[test]
fn a_user_cannot_name_a_cgroup_into_someone_elses_workload() {
    let of = |path: &str| identify(&parse_memberships(&format!("0::{path}")).unwrap()).workload;
    let own = "/user.slice/user-1000.slice/user@1000.service";
    let job = "/system.slice/slurmstepd.scope/job_4711/step_0";
    let pod = format!(
        "/kubepods/pod2c48913c-b29f-11e7-9350-020968147796/{}",
        "ab".repeat(32)
    );
    for path in [job, &pod] {
        let (real, imitation) = (of(path), of(&format!("{own}{path}")));
        assert!(
            !real.is_kin_of(&imitation) && imitation.slurm_job.is_none(),
            "{imitation:?}"
        );
    }
}
