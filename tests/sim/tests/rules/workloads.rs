use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use gpuledger_sim::truth::Exit;

use crate::{nvml, start};

#[test]
fn scripted_calls_are_answered_and_counted_on_every_layout() {
    for (driver, layout) in [
        ("515.105.01", "nvos64"),
        ("525.125.06", "nvos21"),
        ("525.125.06", "nvos64"),
        ("580.105.08", "nvos21"),
        ("595.45.04", "nvos64"),
    ] {
        let truth = start(&format!(
            "driver = '{driver}'
            [[workload]]
            name = 'a'
            duration = '0s'
            alloc_layout = '{layout}'
            call = [
                {{ kind = 'alloc', status = 'NV_ERR_NO_MEMORY', count = 2 }},
                {{ kind = 'alloc', memory_mib = 100000 }},
                {{ kind = 'control', delay = '300ms' }},
                {{ kind = 'register_fd', errno = 'EIO' }},
                {{ kind = 'uvm', status = 'NV_ERR_TIMEOUT' }},
                {{ kind = 'undefined_number' }},
                {{ kind = 'undefined_uvm' }},
                {{ kind = 'undefined_size' }},
            ]"
        ))
        .play();
        let workload = truth.workload("a");
        let failed = workload.calls.iter().filter_map(|calls| {
            let error = calls.error.as_deref()?;
            Some((
                calls.operation.as_str(),
                error,
                calls.gpu.is_some(),
                calls.count,
            ))
        });
        let expected = [
            ("NV_ESC_REGISTER_FD", "EIO", true, 1),
            ("NV_ESC_RM_ALLOC", "EINVAL", false, 1),
            ("NV_ESC_RM_ALLOC", "NV_ERR_NO_MEMORY", false, 3),
            ("UVM_CREATE_EXTERNAL_RANGE", "NV_ERR_TIMEOUT", false, 1),
            ("_OTHER", "EINVAL", false, 2),
        ];
        assert_eq!(Vec::from_iter(failed), expected);
        assert!(workload.gpus[&truth.gpus[0].uuid].held_seconds >= 0.3);
    }
}

#[test]
fn only_a_context_holds_a_gpu_and_exits_are_as_planned() {
    let truth = start(
        "gpu = [{ count = 3 }]
        workload = [
            { name = 'killed', cgroup = 'slurm', gpus = [2], processes = 2, signal = 11 },
            { name = 'drawing', style = 'graphics', gpus = [0, 1], exit_code = 3 },
            { name = 'brief', release_after = '0s', duration = '3s' },
            { name = 'monitor', style = 'monitor', cgroup = 'systemd' },
            { name = 'bystander', style = 'bystander', calls_per_second = 10 },
        ]",
    )
    .play();
    let held = |name| {
        let held = &truth.workload(name).gpus;
        Vec::from_iter((0..3).filter(|&gpu| held.contains_key(&truth.gpus[gpu].uuid)))
    };
    let exits = |name| Vec::from_iter(truth.workload(name).processes.iter().map(|one| one.exit));
    assert_eq!(
        (held("killed"), exits("killed")),
        (vec![2], vec![Exit::Signal(11); 2])
    );
    assert_eq!(
        (held("drawing"), exits("drawing")),
        (vec![0, 1], vec![Exit::Code(3)])
    );
    let drawing = &truth.workload("drawing").calls;
    assert!(
        drawing
            .iter()
            .all(|calls| !calls.operation.starts_with("UVM"))
    );
    assert!(truth.workload("brief").gpus[&truth.gpus[0].uuid].held_seconds < 3.0);
    assert!(held("monitor").is_empty() && truth.workload("monitor").total_calls() > 0);
    assert_eq!(truth.workload("bystander").total_calls(), 0);
}

#[test]
fn a_panic_leaves_nothing_behind() {
    let simulation = start("workload = [{ name = 'a', already_running = true }]");
    let directory = simulation.driver_root().parent().unwrap().to_owned();
    let name = directory.file_name().unwrap().to_str().unwrap();
    let process = format!("/proc/{}", nvml::holders(&simulation)[0]);
    let cgroups = fs::read_to_string(format!("{process}/cgroup")).unwrap();
    assert!(cgroups.contains(&format!("/{name}/")), "{cgroups}");

    let doomed = AssertUnwindSafe(move || {
        let _simulation = simulation;
        panic!("on purpose");
    });
    assert!(catch_unwind(doomed).is_err());

    assert!(!directory.exists() && !Path::new(&process).exists());
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    assert!(!mounts.contains(name));
    for mount in mounts.lines().filter(|line| line.contains("cgroup")) {
        assert!(
            !Path::new(mount.split(' ').nth(1).unwrap())
                .join(name)
                .exists()
        );
    }
}
