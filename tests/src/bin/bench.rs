//! `cargo xtask bench`: what the agent costs with 8 GPUs and 32 busy containers, at 1 s.

use std::{
    fs::{self, File},
    os::fd::AsRawFd,
    process::ExitCode,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use gpuledger_sim::{Devices, Simulation};
use gpuledger_tests::{Agent, Launch, receiver::Receiver, scenario, simulate};
use nix::{time::clock_getcpuclockid, unistd::Pid};

const MEMORY_BUDGET_MB: f64 = 30.0;
const CPU_BUDGET_PERCENT: f64 = 1.0;
const WARM_UP: Duration = Duration::from_secs(5);
const WINDOW: Duration = Duration::from_secs(10);
const WINDOWS: usize = 3;

fn main() -> ExitCode {
    println!("8 GPUs, 32 busy containers, 1 s interval; the agent and its NVML child together.");
    println!(
        "Each figure is the median (least to most) of {WINDOWS} windows of {} s.\n",
        WINDOW.as_secs()
    );
    let endpoint = Receiver::start(|_| "200 OK".to_owned()).endpoint;
    let within_budget = [
        measure("OTLP/HTTP to loopback", |launch| {
            launch.to_endpoint(&endpoint)
        }),
        measure("--output", Launch::to_file),
    ];
    print_bystander_cost();
    if within_budget.contains(&false) {
        println!("\nOver the budget of {MEMORY_BUDGET_MB} MB and {CPU_BUDGET_PERCENT}% of a core.");
        return ExitCode::FAILURE;
    }
    println!("\nWithin the budget of {MEMORY_BUDGET_MB} MB and {CPU_BUDGET_PERCENT}% of a core.");
    ExitCode::SUCCESS
}

fn measure(title: &str, destination: impl Fn(Launch) -> Launch) -> bool {
    let simulation = simulate(&scenario("bench"), Devices::Fuse);
    let launch = destination(Launch::on(&simulation));
    let starting = Instant::now();
    let mut agent = launch.start();
    let ready = starting.elapsed();
    let pids: Vec<u32> = [agent.pid()].into_iter().chain(agent.children()).collect();
    let windows: Vec<[f64; 3]> = thread::scope(|scope| {
        scope.spawn(|| simulation.play());
        sleep(WARM_UP);
        (0..WINDOWS).map(|_| window(&pids, &simulation)).collect()
    });
    let maps = map_megabytes(&agent);
    let peak = megabytes(&format!("/proc/{}/status", agent.pid()), "VmHWM:");
    agent.stop();
    assert_eq!(
        agent.complaints(),
        [""; 0],
        "the agent did not do its whole job"
    );

    let [cpu, pss, calls] =
        [0, 1, 2].map(|column| Spread::of(windows.iter().map(|window| window[column])));
    println!("{title}");
    println!("  CPU           {} % of a core", cpu.show(2));
    println!(
        "  memory        {:.1} MB = PSS {} + BPF maps {maps:.1}",
        pss.median + maps,
        pss.show(1)
    );
    println!("  peak RSS      {peak:.1} MB for the agent, while the probes load");
    println!("  NVML calls    {} a second", calls.show(0));
    println!("  ready after   {:.2} s", ready.as_secs_f64());
    cpu.median < CPU_BUDGET_PERCENT && pss.most + maps < MEMORY_BUDGET_MB
}

/// Percent of a core, megabytes of PSS, and NVML calls a second.
fn window(pids: &[u32], simulation: &Simulation) -> [f64; 3] {
    let cpu_of = |pid: &u32| {
        Duration::from(
            clock_getcpuclockid(Pid::from_raw(pid.cast_signed()))
                .and_then(|clock| clock.now())
                .expect("it is running"),
        )
    };
    let counters = || {
        (
            pids.iter().map(cpu_of).sum::<Duration>(),
            simulation.nvml_calls().values().sum::<u64>(),
        )
    };
    let before = counters();
    sleep(WINDOW);
    let after = counters();
    [
        100.0 * (after.0 - before.0).div_duration_f64(WINDOW),
        pids.iter()
            .map(|pid| megabytes(&format!("/proc/{pid}/smaps_rollup"), "Pss:"))
            .sum(),
        (after.1 - before.1) as f64 / WINDOW.as_secs_f64(),
    ]
}

fn field(text: &str, name: &str) -> Option<f64> {
    text.lines()
        .find_map(|line| line.strip_prefix(name))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

fn megabytes(path: &str, name: &str) -> f64 {
    field(&fs::read_to_string(path).expect("it is running"), name).expect("the kernel gives this")
        * 1024.0
        / 1e6
}

/// By the kernel's own account of each map.
fn map_megabytes(agent: &Agent) -> f64 {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", agent.pid()))
        .expect("it is running")
        .flatten();
    let infos = descriptors.filter_map(|entry| fs::read_to_string(entry.path()).ok());
    infos
        .filter(|info| info.contains("map_type:"))
        .filter_map(|info| field(&info, "memlock:"))
        .sum::<f64>()
        / 1e6
}

/// What the probes add to the system calls of programs that never touch a GPU.
fn print_bystander_cost() {
    const CALLS: u32 = 5000;
    const ROUNDS: usize = 400;
    let null = File::open("/dev/null").expect("/dev/null");
    let time = |call: &dyn Fn()| {
        let round = |_| {
            let start = Instant::now();
            (0..CALLS).for_each(|_| call());
            start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
        };
        Spread::of((0..ROUNDS).map(round))
    };
    // SAFETY: /dev/null has no such ioctl, so the argument is never used.
    let ioctl = || _ = unsafe { libc::ioctl(null.as_raw_fd(), 0x4600, 0) };
    let both = || {
        [
            time(&|| _ = std::os::unix::process::parent_id()),
            time(&ioctl),
        ]
    };
    let simulation = simulate(&scenario("bench"), Devices::Fuse);
    let without = both();
    let mut agent = Launch::on(&simulation).to_file().start();
    let with = both();
    agent.stop();
    println!("Other programs: nanoseconds a call, in {ROUNDS} rounds of {CALLS}");
    for (index, name) in ["getppid", "other ioctl"].iter().enumerate() {
        println!(
            "  {name:<13} {} without the agent, {} with it",
            without[index].show(0),
            with[index].show(0)
        );
    }
}

struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        Self {
            least: values[0],
            median: values[values.len() / 2],
            most: values[values.len() - 1],
        }
    }

    fn show(&self, decimals: usize) -> String {
        format!(
            "{:.decimals$} ({:.decimals$} to {:.decimals$})",
            self.median, self.least, self.most
        )
    }
}
