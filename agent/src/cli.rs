//! The command line.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};

use crate::nvml;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

const RUN_HELP: &str = "\
The endpoint and all else about OTLP is set by the standard variables, such as
OTEL_EXPORTER_OTLP_ENDPOINT (default http://localhost:4318) and OTEL_EXPORTER_OTLP_PROTOCOL
(http/protobuf, grpc or http/json). OTEL_LOG_LEVEL sets how much is logged.";

/// Says which workload held and used each NVIDIA GPU, and pushes that over OTLP.
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Watch the GPUs, and export who holds and uses them
    #[command(after_help = RUN_HELP)]
    Run(Box<Run>),
    /// Print the workload that a process belongs to, as JSON
    Identify(Identify),
    #[command(name = nvml::SUBCOMMAND, hide = true)]
    NvmlChild {
        #[arg(long)]
        driver_root: PathBuf,
    },
}

#[derive(Args)]
pub struct Run {
    /// A TOML file of settings; flags and GPULEDGER_* variables beat it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where the driver's dev/, proc/driver/ and usr/lib*/ are [default: /]
    #[arg(long, value_name = "DIR")]
    pub driver_root: Option<PathBuf>,
    /// Where the host's etc/, run/, var/, sys/ and dev/vfio/ are [default: /]
    #[arg(long, value_name = "DIR", value_parser = directory)]
    pub host_root: Option<PathBuf>,
    /// How often metrics are exported [default: OTEL_METRIC_EXPORT_INTERVAL, else 10s]
    #[arg(long, value_name = "TIME", value_parser = interval, allow_hyphen_values = true)]
    pub interval: Option<Duration>,
    /// Append OTLP JSON lines to this file, and push only if an endpoint is set
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = duration, allow_hyphen_values = true)]
    pub duration: Option<Duration>,
    /// How long a workload must hold a GPU without work for that to count as idle time [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = duration, allow_hyphen_values = true)]
    pub idle_after: Option<Duration>,
    /// The pod and container labels to export
    #[arg(long, value_name = "KEY,…")]
    pub labels: Vec<String>,
    /// Where gpuledger.team comes from: the first of label:KEY, namespace, account and user to have a value
    #[arg(long, value_name = "SOURCE,…")]
    pub team_from: Vec<String>,
    /// Load no eBPF, and run on NVML alone
    #[arg(long)]
    pub no_probes: bool,
    /// Ask no container runtime and no kubelet; pods keep their names
    #[arg(long)]
    pub no_sockets: bool,
    /// Read no process's environment
    #[arg(long)]
    pub no_environments: bool,
    /// Leave the GPUs' performance counters (GPM) alone; MIG then has no busy time
    #[arg(long)]
    pub no_gpm: bool,
    /// Save all that the accounts are made from in this new file, to replay a fault
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Identify {
    /// A running process
    pub pid: Option<u32>,
    /// A copy of a /proc/PID/cgroup file; - is standard input
    #[arg(long, value_name = "FILE")]
    pub cgroup: Option<PathBuf>,
}

pub fn directory(text: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(text))
        .filter(|path| path.is_dir())
        .ok_or("there is no such directory; give the place where the host's / is mounted")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    match humantime::parse_duration(&text.to_ascii_lowercase()) {
        Ok(duration) if duration > LONGEST_DURATION => Err("give at most 10 years"),
        Ok(duration) if !duration.is_zero() => Ok(duration),
        _ => Err("give a time above zero with its unit, such as 500ms, 10s, 5m or 1h"),
    }
}

pub fn interval(text: &str) -> Result<Duration, &'static str> {
    duration(text).and_then(checked_interval)
}

pub fn checked_interval(interval: Duration) -> Result<Duration, &'static str> {
    (interval >= SHORTEST_INTERVAL)
        .then_some(interval)
        .ok_or("give at least 100ms")
}
