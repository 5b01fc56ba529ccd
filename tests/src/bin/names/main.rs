//! `cargo xtask bench names`: what names and assignments cost on a node whose pods keep changing.

mod arrivals;
mod load;

use std::{
    fs,
    process::ExitCode,
    sync::Arc,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use gpuledger_tests::{
    Launch, Stage,
    receiver::Receiver,
    standins::{CONTAINERD_SOCKET, KUBELET_SOCKET, Runtime},
};
use nix::{time::clock_getcpuclockid, unistd::Pid};

use self::{
    arrivals::Arrivals,
    load::{GPUS, PER_SECOND, PODS},
};

const MEMORY_BUDGET_MB: f64 = 5.0;
/// The node is full after 10 s, and pods that have ended stay in the export for a while.
const WARM_UP: Duration = Duration::from_secs(15);
const WINDOW: Duration = Duration::from_secs(25);

struct Run {
    cost: Cost,
    pods_per_second: f64,
    /// Whether all names came within one export.
    is_in_time: bool,
}

struct Cost {
    /// Of PSS, in rising order.
    megabytes: Vec<f64>,
    cpu_percent: f64,
}

impl Cost {
    fn median(&self) -> f64 {
        self.megabytes[self.megabytes.len() / 2]
    }

    fn most(&self) -> f64 {
        self.megabytes[self.megabytes.len() - 1]
    }
}

fn main() -> ExitCode {
    println!(
        "{PODS} pods with a replica of one of {GPUS} GPUs each; {PER_SECOND} a second are replaced, and use theirs briefly."
    );
    println!(
        "1 s interval, OTLP/HTTP to loopback. PSS of the agent and its NVML child, over {} s.\n",
        WINDOW.as_secs()
    );
    let runs = [
        measure("no source of names", false, false),
        measure("names: CRI and the kubelet's logs", true, false),
        measure("names and assignments: the kubelet too", true, true),
    ];
    let [bare, named, assigned] = &runs;
    let added = |run: &Run| run.cost.median() - bare.cost.median();
    println!(
        "\nAt the median, names add {:.1} MB, and with assignments {:.1} MB.",
        added(named),
        added(assigned)
    );
    let is_steady = |run: &Run| run.pods_per_second > 0.95 * f64::from(PER_SECOND);
    let is_small = added(named).max(added(assigned)) < MEMORY_BUDGET_MB;
    let targets = [
        (
            format!("{PER_SECOND} pods a second, which takes a quiet machine"),
            runs.iter().all(is_steady),
        ),
        (format!("Under {MEMORY_BUDGET_MB} MB added"), is_small),
        (
            "Each name within one export".into(),
            named.is_in_time && assigned.is_in_time,
        ),
    ];
    for (target, is_met) in &targets {
        println!("{target}: {}", if *is_met { "met" } else { "MISSED" });
    }
    ExitCode::from(u8::from(targets.iter().any(|(_, is_met)| !is_met)))
}

fn measure(title: &str, has_names: bool, has_kubelet: bool) -> Run {
    let stage = Stage::with_gpus(GPUS);
    let _cri = has_names.then(|| stage.node.serve_cri(Runtime::Containerd, CONTAINERD_SOCKET));
    let _kubelet = has_kubelet.then(|| stage.node.serve_kubelet(KUBELET_SOCKET));
    let arrivals = Arc::new(Arrivals::default());
    let noted = arrivals.clone();
    let receiver = Receiver::start(move |request| {
        if request.head.starts_with("post /v1/metrics") {
            noted.note(&request.body);
        }
        "200 OK".to_owned()
    });
    let mut agent = Launch::on(&stage.simulation)
        .to_endpoint(&receiver.endpoint)
        .args(&["--labels", "team,project,cost-centre"])
        .args(&["--team-from", "label:team"])
        .start();
    let pids = Vec::from_iter([agent.pid()].into_iter().chain(agent.children()));
    let (cost, uses) = thread::scope(|scope| {
        let cost = scope.spawn(|| {
            sleep(WARM_UP);
            window(&pids)
        });
        let uses = load::run(&stage, WARM_UP + WINDOW, has_names);
        (cost.join().expect("the agent keeps running"), uses)
    });
    // The last pods need their two exports too.
    sleep(Duration::from_secs(4));
    agent.stop();

    let span = uses[uses.len() - 1].1 - uses[0].1;
    let rate = (uses.len() - 1) as f64 / span.as_secs_f64();
    println!("With {title}");
    println!("  load      {} pods, {rate:.1} a second", uses.len());
    println!(
        "  memory    {:.1} MB at the median, {:.1} at the most",
        cost.median(),
        cost.most()
    );
    println!("  CPU       {:.1} % of a core", cost.cpu_percent);
    let is_in_time = has_names && arrivals.report(&uses);
    assert_eq!(
        agent.complaints(),
        [""; 0],
        "the agent did not do its whole job"
    );
    Run {
        cost,
        pods_per_second: rate,
        is_in_time,
    }
}

fn window(pids: &[u32]) -> Cost {
    let cpu_of = |pid: &u32| {
        let clock = clock_getcpuclockid(Pid::from_raw(pid.cast_signed()));
        Duration::from(clock.and_then(|clock| clock.now()).expect("it is running"))
    };
    let cpu = || pids.iter().map(cpu_of).sum::<Duration>();
    let (start, before, mut megabytes) = (Instant::now(), cpu(), Vec::new());
    while start.elapsed() < WINDOW {
        megabytes.push(pids.iter().map(pss_megabytes).sum());
        // Out of step with the exports, so that all phases are seen.
        sleep(Duration::from_millis(130));
    }
    megabytes.sort_by(f64::total_cmp);
    Cost {
        megabytes,
        cpu_percent: 100.0 * (cpu() - before).div_duration_f64(start.elapsed()),
    }
}

fn pss_megabytes(pid: &u32) -> f64 {
    let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).expect("it is running");
    let mut words = text.split_whitespace().skip_while(|word| *word != "Pss:");
    let kibibytes = words.nth(1).and_then(|word| word.parse::<f64>().ok());
    kibibytes.expect("the kernel gives this") * 1024.0 / 1e6
}
