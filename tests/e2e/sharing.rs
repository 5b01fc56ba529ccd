//! Every way to share a GPU. The table in `docs/sharing.md` is the list of what must hold.

use std::{collections::BTreeSet, fs, thread};

use gpuledger_sim::{Devices, Truth, truth::Workload};
use gpuledger_tests::{
    Launch, Telemetry,
    checks::{self, ASSIGNED, BUSY, DEVICE_BUSY, ENERGY, HELD, IDLE, MEMORY, SHARE, assert_near},
    scenario, simulate,
};

use crate::{inline, play, play_with};

const MANUAL: &str = include_str!("../../docs/sharing.md");
const UTILIZATION: &str = "gpuledger.workload.utilization";
const GIB: f64 = (1u64 << 30) as f64;

/// Each row's cells, from the scenario on, without their code marks.
fn table() -> Vec<Vec<String>> {
    let rows = MANUAL.lines().filter(|line| line.starts_with("| ")).skip(1);
    let cells = |row: &str| {
        row.split('|')
            .skip(2)
            .take(6)
            .map(|cell| cell.trim().replace('`', ""))
            .collect()
    };
    rows.map(cells).collect()
}

#[test]
fn each_mode_is_as_the_manual_says() {
    let rows = table();
    let named: BTreeSet<String> = rows.iter().map(|row| row[0].clone()).collect();
    let files = fs::read_dir(gpuledger_rig::scenario_path("modes/mps").parent().unwrap()).unwrap();
    let files = files.map(|file| {
        file.unwrap()
            .path()
            .file_stem()
            .unwrap()
            .to_str()
            .unwrap()
            .to_owned()
    });
    assert_eq!(named, files.collect());

    // They mostly wait, so several can share the machine.
    for names in Vec::from_iter(named).chunks(4) {
        thread::scope(|scope| {
            for name in names {
                let rows = rows.iter().filter(move |row| row[0] == *name);
                let check = move || {
                    let (telemetry, truth) =
                        play(&scenario(&format!("modes/{name}")), Devices::Fuse);
                    for row in rows {
                        assert_eq!(
                            row[2..],
                            observed(&telemetry, truth.workload(&row[1])),
                            "{}",
                            row[1]
                        );
                    }
                    assert_figures(&telemetry, &truth);
                    assert_particulars(name, &telemetry, &truth);
                };
                thread::Builder::new()
                    .name(name.clone())
                    .spawn_scoped(scope, check)
                    .unwrap();
            }
        });
    }
}

fn most(telemetry: &Telemetry, workload: &Workload, name: &str) -> Option<f64> {
    telemetry
        .history(workload, name)
        .into_iter()
        .reduce(f64::max)
}

/// The table's cells for one workload.
fn observed(telemetry: &Telemetry, workload: &Workload) -> [String; 4] {
    let (host, metrics) = (telemetry.host(), telemetry.workload(workload));
    let gpu = ("hw.id", workload.gpus.keys().next().unwrap().as_str());
    let how = |name, device_total| {
        // As it starts and ends, a workload may be alone or in company for a moment.
        let total = metrics.sum(name, &[]).unwrap_or(0.0);
        let is_much =
            |word: &&str| metrics.sum(name, &[("gpuledger.attribution", word)]) > Some(total / 3.0);
        let words: Vec<_> = ["estimated", "exclusive", "sampled"]
            .into_iter()
            .filter(is_much)
            .collect();
        let absent = host.points(
            "gpuledger.device.unavailable",
            &[gpu, ("gpuledger.metric", device_total)],
        );
        let remainders = host.points("gpuledger.device.unattributed.busy.time", &[gpu]);
        let why = absent
            .into_iter()
            .chain(remainders.into_iter().filter(|point| point.value > 1.0))
            .next();
        match why.filter(|_| words.is_empty()) {
            Some(point) => format!(
                "none: {}",
                point.attributes.get("gpuledger.reason").unwrap()
            ),
            None => words.join(", "),
        }
    };
    let yes = |is_so| if is_so { "yes" } else { "no" }.to_owned();
    let idle_gauges = telemetry
        .history(workload, "gpuledger.workload.idle.duration")
        .len();
    let exports_while_held = telemetry
        .history(workload, "gpuledger.workload.processes")
        .into_iter()
        .filter(|&count| count > 0.0);
    [
        how(BUSY, DEVICE_BUSY),
        how(ENERGY, "hw.energy"),
        yes(most(telemetry, workload, MEMORY) > Some(0.0)),
        yes(idle_gauges * 2 >= exports_while_held.count()),
    ]
}

/// Every workload of every mode against the truth.
fn assert_figures(telemetry: &Telemetry, truth: &Truth) {
    let host = telemetry.host();
    for gpu in &truth.gpus {
        let on_it = [("hw.id", gpu.uuid.as_str())];
        assert_eq!(host.sum("gpuledger.device.info", &on_it), Some(1.0));
        // A new instance is measured only from its first read on.
        let slack = if gpu
            .instances
            .iter()
            .any(|instance| instance.from_seconds.is_some())
        {
            0.08
        } else {
            0.03
        };
        match host.sum(DEVICE_BUSY, &on_it) {
            busy if gpu.busy_is_known => assert_near(
                "the card's busy time",
                busy,
                gpu.sampled_busy_seconds,
                slack,
            ),
            busy => assert_eq!(busy, None),
        }
        for workload in &truth.workloads {
            let Some(used) = workload.gpus.get(&gpu.uuid) else {
                continue;
            };
            let (metrics, name) = (telemetry.workload(workload), &workload.name);
            let held = metrics.sum(HELD, &on_it);
            // Those that the probes don't see begin are found by a poll, or as the agent starts.
            let is_polled = workload.vm_id.is_some() || workload.mps.is_some();
            assert_near(
                &format!("{name}'s held time"),
                held,
                used.held_seconds,
                if is_polled { 2.2 } else { 0.3 },
            );
            let billable = metrics.sum(ASSIGNED, &on_it).or(held);
            assert!(
                metrics
                    .sum(SHARE, &on_it)
                    .is_some_and(|share| Some(share) <= billable)
            );
            if gpu.busy_is_known && (!used.is_split || workload.mps.is_some()) {
                assert_near(
                    &format!("{name}'s busy time"),
                    metrics.sum(BUSY, &on_it),
                    used.sampled_busy_seconds,
                    0.1 + slack,
                );
            }
            if let Some(bytes) = most(telemetry, workload, MEMORY).filter(|&bytes| bytes > 0.0) {
                assert_eq!(bytes, used.memory_bytes as f64, "{name}'s memory");
                let byte_seconds = metrics.sum(checks::MEMORY_TIME, &on_it);
                assert_near(
                    &format!("{name}'s memory time"),
                    byte_seconds.map(|sum| sum / bytes),
                    used.held_seconds,
                    1.3,
                );
            }
            if let Some(instance) = used.instance.as_ref().map(|name| gpu.mig(name)) {
                let profile = instance.profile.trim_start_matches("1c.");
                assert_eq!(
                    metrics.sum(HELD, &[("gpuledger.mig.profile", profile)]),
                    held,
                    "{name}'s instance"
                );
            }
        }
    }
}

fn assert_particulars(mode: &str, telemetry: &Telemetry, truth: &Truth) {
    let host = telemetry.host();
    let sum = |workload, name| telemetry.workload(truth.workload(workload)).sum(name, &[]);
    match mode {
        "video" => {
            let workload = truth.workload("transcoder");
            let used = workload.gpus.values().next().unwrap();
            for (task, engine) in [("encoder", used.encoder), ("decoder", used.decoder)] {
                let is_it = |point: &&gpuledger_tests::telemetry::Point| {
                    point.name == UTILIZATION
                        && point.resource.is(workload)
                        && point.attributes.has(&[("hw.gpu.task", task)])
                };
                let seconds = telemetry
                    .points
                    .iter()
                    .filter(is_it)
                    .map(|point| point.value)
                    .sum();
                assert_near(task, Some(seconds), engine.sampled_seconds, 0.8);
            }
        }
        "mig-gpm" => {
            assert_near("its share", sum("training", SHARE), 8.0 * 3.0 / 7.0, 0.2);
            assert_near(
                "the sizes",
                host.sum("gpuledger.device.mig.size", &[]),
                6.0 / 7.0,
                1e-9,
            );
            let tensor = |name| {
                most(
                    telemetry,
                    truth.workload(name),
                    "gpuledger.workload.tensor.activity",
                )
            };
            assert!(tensor("training") > Some(0.0) && tensor("left").is_none());
        }
        "mig-replaced" => {
            let last = telemetry.points.iter().map(|point| point.time).max();
            let sizes = host.points("gpuledger.device.mig.size", &[]).into_iter();
            let present = sizes
                .filter(|point| Some(point.time) == last)
                .filter_map(|point| point.attributes.get("gpuledger.mig.uuid"));
            assert_eq!(
                present.collect::<BTreeSet<_>>(),
                ["new", "lasting"]
                    .map(|name| &*truth.gpus[0].mig(name).uuid)
                    .into()
            );
        }
        "mig-no-gpm" => {
            let above_the_floor = sum("training", ENERGY)
                .zip(sum("serving", ENERGY))
                .map(|(large, small)| large / small);
            assert_near("energy by size", above_the_floor, 3.0, 0.1);
            assert_eq!(sum("training", IDLE), None);
        }
        "mps" => {
            assert!(sum("mps-server", BUSY) == Some(0.0) && sum("mps-server", SHARE) < Some(2.0))
        }
        "passthrough" => {
            let free = [("hw.id", truth.gpus[2].uuid.as_str())];
            assert_eq!(
                host.sum("gpuledger.device.unbilled.time", &free),
                host.sum("gpuledger.device.observed.time", &free)
            );
            assert_eq!(
                host.points(
                    "gpuledger.device.info",
                    &[("gpuledger.device.mode", "passthrough")]
                )
                .len(),
                2
            );
            assert_eq!(sum("vm-guest", SHARE), sum("vm-guest", ASSIGNED));
            assert_near("its share", sum("vm-guest", SHARE), 8.0, 2.2);
        }
        "vgpu-guest" => {
            assert_eq!(host.sum("gpuledger.device.vgpu.licensed", &[]), Some(2.0));
            assert_eq!(host.sum("hw.temperature", &[]), None);
        }
        "unified-memory" => assert_eq!(host.sum("hw.gpu.memory.limit", &[]), None),
        _ => {}
    }
}

#[test]
fn with_gpm_turned_off_it_is_not_called_and_mig_says_why_it_has_no_busy_time() {
    let mut mig = scenario("modes/mig-gpm");
    mig.workloads
        .iter_mut()
        .for_each(|workload| workload.duration /= 4);
    let (telemetry, truth) = play_with(&mig, &["--no-gpm"]);
    assert!(
        truth.nvml_calls.keys().all(|call| !call.contains("Gpm")),
        "{:?}",
        truth.nvml_calls
    );
    assert_eq!(
        observed(&telemetry, truth.workload("training"))[0],
        "none: turned_off"
    );
}

#[test]
fn an_idle_holder_is_billed_and_shown_idle_and_a_worker_is_not() {
    let scenario = "
        [[workload]]\nname = 'worker'\nduration = '5s'\nbusy = 1.0
        [[workload]]\nname = 'idle'\nduration = '5s'";
    let (telemetry, truth) = play_with(&inline(scenario), &["--idle-after", "3s"]);
    let [worker, idle] = ["worker", "idle"].map(|name| telemetry.workload(truth.workload(name)));
    assert_eq!(
        (worker.sum(IDLE, &[]), idle.sum(IDLE, &[]).is_some()),
        (Some(0.0), true)
    );
    assert_near("idle time", idle.sum(IDLE, &[]), 5.0, 0.5);
    assert_near("its share", idle.sum(SHARE, &[]), 2.5, 0.2);
    assert_near(
        "idle duration",
        most(
            &telemetry,
            truth.workload("idle"),
            "gpuledger.workload.idle.duration",
        ),
        4.5,
        0.7,
    );
}

#[test]
fn a_job_is_on_the_card_that_has_its_minor_number_not_on_that_index() {
    let mut scenario = inline(
        "[[gpu]]\ncount = 8\n[[workload]]\nname = 'job'\ncgroup = 'slurm'\nduration = '3s'\nbusy = 0.9",
    );
    let cards = simulate(&inline("[[gpu]]\ncount = 8"), Devices::Fuse)
        .play()
        .gpus;
    scenario.workloads[0].gpus = vec![cards.iter().position(|gpu| gpu.minor == 0).unwrap()];
    let (telemetry, truth) = play(&scenario, Devices::Fuse);
    let card = truth.gpus.iter().find(|gpu| gpu.minor == 0).unwrap();
    assert_ne!(card.index, 0);
    let metrics = telemetry.workload(truth.workload("job"));
    assert_eq!(
        metrics.sum(BUSY, &[("hw.id", &card.uuid)]),
        metrics.sum(BUSY, &[])
    );
    assert_near(
        "its utilization",
        most(&telemetry, truth.workload("job"), UTILIZATION),
        0.9,
        0.01,
    );
}

#[test]
fn process_rows_of_either_size_give_the_same_pids_and_memory() {
    let workloads = (1..=3).map(|size| {
        format!(
            "[[workload]]\nname = 'w{size}'\nduration = '2s'\nmemory_mib = {}\n",
            size * 1024
        )
    });
    let workloads: String = workloads.collect();
    for (driver, wide_v2_rows) in [
        ("535.54.03", false),
        ("535.54.03", true),
        ("535.98", false),
        ("535.98", true),
    ] {
        let scenario =
            format!("driver = '{driver}'\n{workloads}[nvml]\nwide_v2_rows = {wide_v2_rows}");
        let (telemetry, truth) = play(&inline(&scenario), Devices::Fuse);
        let sizes: Vec<_> = truth
            .workloads
            .iter()
            .map(|workload| most(&telemetry, workload, MEMORY))
            .collect();
        assert_eq!(
            sizes,
            [1.0, 2.0, 3.0].map(|size| Some(size * GIB)),
            "{driver} {wide_v2_rows}"
        );
    }
}

#[test]
fn a_recording_is_written_once_and_never_over_another_file() {
    let simulation = simulate(
        &inline("[[workload]]\nname = 'a'\nbusy = 0.5"),
        Devices::Fuse,
    );
    let path = simulation.host_root().join("recording.jsonl");
    let launch = || {
        Launch::on(&simulation)
            .to_file()
            .args(&["--record", path.to_str().unwrap()])
    };
    let mut agent = launch().start();
    let truth = simulation.play();
    agent.stop();
    checks::assert_promises(&agent.telemetry());
    let text = fs::read_to_string(&path).unwrap();
    assert!(text.starts_with(r#"{"Start":{"version":1,"#) && text.ends_with("\"Snapshot\"\n"));
    assert!(text.contains(&truth.workload("a").attributes["container.id"]));

    let mut second = launch().spawn();
    assert_eq!(second.wait().code(), Some(1));
    assert!(
        second.log().contains("give --record a new file"),
        "{}",
        second.log()
    );
    assert_eq!(fs::read_to_string(&path).unwrap(), text);
}

#[test]
fn mig_jobs_shorter_than_a_poll_get_their_instance_and_their_work() {
    let jobs = (0..3).map(|job| format!("[[workload]]\nname = 'job{job}'\ninstance = 'i'\nstart = '{}ms'\nduration = '600ms'\nbusy = 1.0\n", 1200 + job * 1000));
    let scenario = format!(
        "[[gpu]]\ninstance = [{{ name = 'i', profile = '7g.80gb', id = 0, slot = 0 }}]\n{}",
        jobs.collect::<String>()
    );
    let (telemetry, truth) = play(&inline(&scenario), Devices::Fuse);
    for job in &truth.workloads {
        let busy = job.gpus.values().next().unwrap().busy_seconds;
        assert_near(
            &job.name,
            telemetry
                .workload(job)
                .sum(BUSY, &[("gpuledger.mig.profile", "7g.80gb")]),
            busy,
            0.05,
        );
    }
}

#[test]
fn a_new_nvml_child_knows_mig_at_once_and_calls_no_work_idle() {
    let mut scenario = scenario("modes/mig-gpm");
    scenario.nvml = inline("[[nvml.fault]]\ncall = 'nvmlDeviceGetPowerUsage'\neffect = 'crash'\ngpu = 1\nfrom = '3s'\nuntil = '4100ms'\n[[gpu]]\ncount = 2").nvml;
    scenario.gpus.push(Default::default());
    let simulation = simulate(&scenario, Devices::Fuse);
    let mut agent = Launch::on(&simulation).to_file().start();
    let truth = simulation.play();
    agent.stop();
    let telemetry = agent.telemetry();
    checks::assert_promises(&telemetry);
    assert_eq!(
        telemetry.host().sum("gpuledger.agent.nvml.restarts", &[]),
        Some(1.0)
    );
    let as_whole = [
        ("hw.id", &*truth.gpus[0].uuid),
        ("gpuledger.device.mode", "whole"),
    ];
    assert!(
        telemetry
            .host()
            .points("gpuledger.device.info", &as_whole)
            .is_empty()
    );
    let why = [
        ("gpuledger.metric", DEVICE_BUSY),
        ("gpuledger.reason", "no_answer"),
        as_whole[0],
    ];
    assert_eq!(
        telemetry.host().sum("gpuledger.device.unavailable", &why),
        Some(1.0)
    );
    let training = truth.workload("training");
    assert_near(
        "its share",
        telemetry.workload(training).sum(SHARE, &[]),
        8.0 * 3.0 / 7.0,
        0.2,
    );
    assert_eq!(
        most(&telemetry, training, "gpuledger.workload.idle.duration"),
        Some(0.0)
    );
}
