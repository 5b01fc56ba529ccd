//! Counting, timing and decoding the driver's calls.

use std::{fs::File, os::fd::AsRawFd, thread};

use gpuledger_sim::Devices;
use gpuledger_tests::{
    agent::wait_for,
    checks::{CALLS, DURATION, HELD, assert_near},
};

use crate::{BareHost, inline, play};

const ODD_CALLS: &str = "call = [
    { kind = 'alloc', status = 'NV_ERR_NO_MEMORY', count = 3 },
    { kind = 'alloc', count = 2 },
    { kind = 'control', status = 'NV_ERR_NOT_SUPPORTED' },
    { kind = 'control', errno = 'EIO' },
    { kind = 'register_fd', errno = 'EBUSY' },
    { kind = 'uvm', status = 'NV_ERR_INVALID_ADDRESS', delay = '150ms' },
    { kind = 'undefined_number', count = 2 },
    { kind = 'undefined_uvm' },
    { kind = 'undefined_size' },
]";

#[test]
fn calls_are_named_with_their_status_in_every_drivers_layouts() {
    for driver in [
        "515.105.01",
        "525.147.05",
        "535.54.03",
        "580.105.08",
        "595.45.04",
    ] {
        let workload = |layout| {
            format!(
                "[[workload]]\nname = '{layout}'\nalloc_layout = '{layout}'\nduration = '200ms'\n{ODD_CALLS}\n"
            )
        };
        let scenario = format!(
            "driver = '{driver}'\n{}{}",
            workload("nvos21"),
            workload("nvos64")
        );
        let (telemetry, truth) = play(&inline(&scenario), Devices::Fuse);
        for workload in &truth.workloads {
            let metrics = telemetry.workload(workload);
            assert_eq!(
                metrics.sum(CALLS, &[("error.type", "NV_ERR_NO_MEMORY")]),
                Some(3.0),
                "on {driver}"
            );
            let slow = metrics.points(
                DURATION,
                &[("gpuledger.driver.operation", "UVM_CREATE_EXTERNAL_RANGE")],
            );
            assert!(slow[0].sum >= 0.15, "{slow:?}");
        }
    }
}

/// They end before any list could show them, so only the probes can tell their GPU.
#[test]
fn a_channel_names_its_gpu_through_the_device_instance() {
    let workload = |gpu| {
        format!(
            "[[workload]]\nname = 'w{gpu}'\nstyle = 'graphics'\ngpus = [{gpu}]\nrelease_after = '10ms'\nduration = '900ms'\n"
        )
    };
    let scenario = format!(
        "[[gpu]]\ncount = 8\n{}",
        (0..8).map(workload).collect::<String>()
    );
    let (telemetry, truth) = play(&inline(&scenario), Devices::Fuse);
    for workload in &truth.workloads {
        let (gpu, used) = workload.gpus.first_key_value().unwrap();
        assert_near(
            "held time",
            telemetry.workload(workload).sum(HELD, &[("hw.id", gpu)]),
            used.held_seconds,
            0.25,
        );
    }
}

#[test]
fn an_exec_ends_a_hold_but_the_end_of_the_first_thread_does_not() {
    let workload = |ending| {
        format!(
            "[[workload]]\nname = '{ending}'\nending = '{ending}'\nduration = '300ms'\nteardown = false\nexit_code = 7\n"
        )
    };
    let (telemetry, truth) = play(
        &inline(&["exec", "last_thread"].map(workload).concat()),
        Devices::Fuse,
    );
    for workload in &truth.workloads {
        let held = workload.gpus.values().next().unwrap().held_seconds;
        assert_eq!(held > 1.0, workload.name == "last_thread");
        assert_near(
            "held time",
            telemetry.workload(workload).sum(HELD, &[]),
            held,
            0.25,
        );
    }
    assert!(
        telemetry.spans_of(truth.workload("exec"))[0]
            .attributes
            .has(&[("process.executable.name", "sh")])
    );
}

fn call(file: &File) {
    const NV_ESC_RM_CONTROL: libc::Ioctl = 0xc020_462a;
    // SAFETY: a regular file has no such ioctl, so the argument is never used.
    unsafe { libc::ioctl(file.as_raw_fd(), NV_ESC_RM_CONTROL, 0) };
}

#[test]
fn racing_threads_lose_no_call() {
    let host = BareHost::new();
    let file = File::open(host.write("dev/nvidiactl", "")).unwrap();
    let other = File::open(host.write("elsewhere/nvidiactl", "")).unwrap();
    let mut agent = host.launch().to_file().start();
    thread::scope(|scope| {
        for file in [&file, &file, &file, &file, &other] {
            scope.spawn(|| (0..250_000).for_each(|_| call(file)));
        }
    });
    agent.stop();
    let telemetry = agent.telemetry();
    let counted = telemetry
        .latest()
        .values()
        .filter_map(|metrics| metrics.sum(CALLS, &[("error.type", "ENOTTY")]))
        .collect::<Vec<_>>();
    assert_eq!(counted, [1_000_000.0]);
}

#[test]
fn a_device_file_that_appears_later_is_watched() {
    let host = BareHost::new();
    let agent = host.launch().to_file().start();
    let file = File::open(host.write("dev/nvidiactl", "")).unwrap();
    wait_for("a call to be counted", || {
        call(&file);
        agent
            .telemetry()
            .points
            .iter()
            .any(|point| point.name == CALLS)
            .then_some(())
    });
}

#[test]
fn a_device_file_that_is_masked_with_dev_null_is_not_the_drivers() {
    let host = BareHost::new();
    let real = File::open(host.write("dev/nvidiactl", "")).unwrap();
    std::os::unix::fs::symlink("/dev/null", host.0.path().join("dev/nvidia0")).unwrap();
    let mut agent = host.launch().to_file().start();
    call(&real);
    call(&File::open("/dev/null").unwrap());
    agent.stop();
    assert_eq!(
        agent
            .telemetry()
            .latest()
            .values()
            .filter_map(|metrics| metrics.sum(CALLS, &[]))
            .sum::<f64>(),
        1.0
    );
}
