//! Two programs in one, by the name under which it is run: `nvidia-smi` on the simulated NVML, and
//! the simulator's binary, with each workload held back until its cue.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::enums::device::UsedGpuMemory;

fn main() -> Result<()> {
    let program = PathBuf::from(env::args_os().next().context("no name")?);
    let arguments: Vec<_> = env::args().skip(1).collect();
    if program.ends_with("nvidia-smi") {
        return smi(&arguments);
    }
    let stage = program.parent().context("no folder")?;
    if arguments == ["workload"] {
        join_worker(stage)?;
    }
    Err(Command::new(stage.join("simulator"))
        .args(arguments)
        .exec()
        .into())
}

/// A workload whose unit is named for a cue makes its first driver call in that worker's cgroup.
fn join_worker(stage: &Path) -> Result<()> {
    let own = fs::read_to_string("/proc/self/cgroup")?;
    let name = own.lines().find_map(|line| {
        line.rsplit('/')
            .next()?
            .strip_suffix(".service")
            .filter(|name| name.starts_with("cue-"))
    });
    let Some(name) = name else {
        return Ok(());
    };
    let cue = stage.join("libraries").join(name);
    let workers = loop {
        if let Ok(text) = fs::read_to_string(&cue) {
            break text;
        }
        ensure!(
            stage.join("open").exists(),
            "the check ended before the cue"
        );
        thread::sleep(Duration::from_millis(10));
    };
    let path = workers
        .lines()
        .find_map(|line| Some(&line[line.find("/gpuledger-hardware-")?..]));
    let path = path.context("the worker is not in a cgroup of the check's")?;
    let places = ["", "/unified", "/freezer"]
        .map(|mount| format!("/sys/fs/cgroup{mount}{path}/cgroup.procs"));
    let procs = places.iter().find(|procs| Path::new(procs).exists());
    Ok(fs::write(
        procs.context("the worker's cgroup is not mounted")?,
        "0",
    )?)
}

fn smi(arguments: &[String]) -> Result<()> {
    let [query, format, id] = arguments else {
        bail!("three arguments are expected");
    };
    ensure!(format == "--format=csv,noheader,nounits", "another format");
    let directory = env::var_os("LD_LIBRARY_PATH").context("no library path")?;
    let library = Path::new(&directory).join("libnvidia-ml.so.1");
    let nvml = Nvml::builder().lib_path(library.as_os_str()).init()?;
    let device = nvml.device_by_uuid(id.strip_prefix("--id=").context("no --id")?)?;
    if query == "--query-compute-apps=pid,used_gpu_memory" {
        for process in device.running_compute_processes()? {
            if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory {
                println!("{}, {}", process.pid, bytes >> 20);
            }
        }
        return Ok(());
    }
    let extra_watts = env::var("STAND_IN_EXTRA_WATTS").map_or(Ok(0.0), |text| text.parse())?;
    let value = |field| {
        Ok(match field {
            "utilization.gpu" => device.utilization_rates()?.gpu.to_string(),
            "memory.used" => (device.memory_info()?.used >> 20).to_string(),
            "memory.total" => (device.memory_info()?.total >> 20).to_string(),
            "power.draw" => format!(
                "{:.2}",
                f64::from(device.power_usage()?) / 1e3 + extra_watts
            ),
            "temperature.gpu" => device.temperature(TemperatureSensor::Gpu)?.to_string(),
            _ => bail!("{field} is no field"),
        })
    };
    let fields = query
        .strip_prefix("--query-gpu=")
        .context("another query")?;
    println!(
        "{}",
        fields
            .split(',')
            .map(value)
            .collect::<Result<Vec<_>>>()?
            .join(", ")
    );
    Ok(())
}
