//! The whole check, with the real agent and its real workers, on the simulated driver.

mod machine;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use gpuledger_tests::agent::wait_for;
use nix::sys::signal::{SigHandler, Signal, kill, killpg, signal};
use nix::unistd::Pid;
use tempfile::TempDir;

use self::machine::{CHECK, Machine, role};

const CONTEXT_MIB: usize = 300;

/// A card that does what the workers ask, but for the first of them.
fn scenario(first_busy: f64, first_listed_mib: usize) -> String {
    let honest = |mib, turn, busy| role(mib, turn, busy, mib + CONTEXT_MIB);
    [
        role(512, 0, first_busy, first_listed_mib),
        honest(256, 0, 0.25),
        honest(512, 1, 0.6),
        honest(256, 1, 0.25),
        honest(64, 0, 0.6),
    ]
    .concat()
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

#[track_caller]
fn assert_refused(output: &Output, words: &str) {
    assert_eq!(output.status.code(), Some(1), "{}", text(output));
    assert!(text(output).contains(words), "{}", text(output));
}

fn subtree(name: &str) -> Option<PathBuf> {
    let places =
        ["", "unified", "freezer"].map(|mount| Path::new("/sys/fs/cgroup").join(mount).join(name));
    places.into_iter().find(|path| path.exists())
}

#[test]
fn it_passes_where_the_figures_agree_and_names_those_that_do_not() {
    let run = |scenario: String, extra_watts| {
        let machine = Machine::start(&scenario);
        let output = machine.during(|| {
            machine
                .check()
                .env("STAND_IN_EXTRA_WATTS", extra_watts)
                .output()
                .unwrap()
        });
        println!("{}", text(&output));
        assert_eq!(machine.temporary_names(), [""; 0]);
        let fixture =
            fs::read_to_string(machine.out().join("h100-80gb-hbm3_580.105.08.jsonl")).unwrap();
        assert!(fixture.contains("GPU-"));
        (
            output.status.code(),
            fs::read_to_string(machine.out().join("report.txt")).unwrap(),
        )
    };
    let (agreeing, differing) = thread::scope(|scope| {
        let differing = scope.spawn(|| run(scenario(0.3, 100), "800"));
        (
            run(scenario(0.6, 512 + CONTEXT_MIB), "0"),
            differing.join().unwrap(),
        )
    });

    let (code, report) = agreeing;
    assert_eq!(code, Some(0));
    assert!(report.ends_with(" passed, 0 missed, 0 unchecked\n"));
    // It finds out how the simulator behaves.
    for answer in [
        "Every 167.0 ms",
        "row?\n    Its oldest after the cursor in",
        "averaged?\n    Over all the time since the cursor",
        "MPS?\n    Not answered: ",
        " mJ every ",
    ] {
        assert!(report.contains(answer), "no {answer:?}");
    }

    let (code, report) = differing;
    assert_eq!(code, Some(1));
    let misses = report
        .lines()
        .filter_map(|line| line.strip_prefix("  MISS")?.split(':').next());
    let misses: Vec<_> = misses.map(str::trim).collect();
    let of_the_first = [
        "the card's busy time, against the truth",
        "heavy's busy time, against the truth",
        "heavy's memory, against its allocation",
    ];
    let in_each_phase = ["power, against nvidia-smi", "energy, against nvidia-smi"];
    assert_eq!(
        misses,
        [&of_the_first[..], &in_each_phase.repeat(3)].concat()
    );
}

#[test]
fn without_a_gpu_it_says_so_and_fails_at_once() {
    let root = TempDir::new().unwrap();
    let check = || {
        Command::new(CHECK)
            .arg("--driver-root")
            .arg(root.path())
            .output()
            .unwrap()
    };
    let start = Instant::now();
    assert_refused(&check(), "no NVIDIA GPU");
    fs::create_dir_all(root.path().join("proc/driver/nvidia")).unwrap();
    assert_refused(&check(), "has no libnvidia-ml.so.1");
    assert!(start.elapsed() < Duration::from_secs(5));
}

#[test]
fn a_card_in_use_is_refused_and_a_free_one_is_taken() {
    let machine = Machine::start(
        "[[gpu]]\ncount = 2\n[[workload]]\nname = 'owner'\nalready_running = true\ngpus = [0]",
    );
    fs::remove_file(
        machine
            .simulation
            .driver_root()
            .join("usr/lib/x86_64-linux-gnu/libcuda.so.1"),
    )
    .unwrap();
    let outputs = ["0", "1"].map(|index| {
        let output = machine.check().args(["--gpu", index]).output().unwrap();
        let has_begun = fs::remove_dir_all(machine.out()).is_ok();
        (has_begun, output)
    });
    let unasked = machine.check().output().unwrap();
    let truth = machine.simulation.play();
    let (taken, free) = (&truth.gpus[0], &truth.gpus[1]);

    let (has_begun, output) = &outputs[taken.index as usize];
    assert_refused(
        output,
        &format!("in use by pid {}", truth.workloads[0].processes[0].pid),
    );
    assert!(!has_begun);
    // With no CUDA it gets as far as the first worker, and cleans up after that failure.
    for output in [&outputs[free.index as usize].1, &unasked] {
        assert_refused(output, &free.uuid);
        assert_refused(output, "libcuda.so.1");
    }
    assert_eq!(machine.temporary_names(), [""; 0]);
    assert_refused(
        &machine.check().args(["--gpu", "2"]).output().unwrap(),
        "there is no GPU 2",
    );
    assert_refused(
        &machine
            .check()
            .args(["--gpu", &free.uuid])
            .output()
            .unwrap(),
        "is not empty",
    );
}

#[test]
fn it_gives_way_to_a_process_that_comes_later() {
    let machine = Machine::start("[[workload]]\nname = 'latecomer'\nduration = '3s'");
    let check = machine
        .check()
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    wait_for("the card to be chosen", || {
        machine.out().exists().then_some(())
    });
    let pid = machine.simulation.play().workloads[0].processes[0].pid;
    assert_refused(
        &check.wait_with_output().unwrap(),
        &format!("pid {pid} has begun to use the card"),
    );
}

#[test]
fn ctrl_c_leaves_nothing_behind() {
    assert_cleans_up_after(|check| killpg(check, Signal::SIGINT));
}

#[test]
fn a_kill_of_the_check_alone_leaves_nothing_behind() {
    assert_cleans_up_after(|check| kill(check, Signal::SIGKILL));
}

fn assert_cleans_up_after(end: fn(Pid) -> nix::Result<()>) {
    let machine = Machine::start("");
    let mut check = machine.check();
    // A shell has its background jobs ignore Ctrl-C, and this test may be one.
    // SAFETY: restoring a default action is one system call, and installs no handler.
    unsafe { check.pre_exec(|| Ok(signal(Signal::SIGINT, SigHandler::SigDfl).map(drop)?)) };
    let mut check = check
        .process_group(0)
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let name = wait_for("its folder", || machine.temporary_names().pop());
    let pids = wait_for("the agent, its child and a worker", || {
        let cgroups = fs::read_dir(subtree(&name)?).ok()?.flatten();
        let lists = cgroups
            .filter_map(|cgroup| fs::read_to_string(cgroup.path().join("cgroup.procs")).ok());
        let lists: Vec<_> = lists.filter(|pids| !pids.is_empty()).collect();
        (lists.len() == 2).then(|| lists.concat())
    });
    end(Pid::from_raw(check.id().cast_signed())).unwrap();
    assert_eq!(check.wait().unwrap().code(), None);
    wait_for("the clean-up", || {
        machine.temporary_names().is_empty().then_some(())
    });
    assert_eq!(subtree(&name), None);
    for pid in pids.lines() {
        // A zombie has no program.
        assert!(
            fs::read_link(format!("/proc/{pid}/exe")).is_err(),
            "{pid} runs on"
        );
    }
}
