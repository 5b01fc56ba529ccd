//! A process that the simulation did not start can hold a GPU.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpuledger_rig::built;
use gpuledger_sim::Simulation;
use nvml_wrapper::enums::device::UsedGpuMemory;

use crate::{nvml, start};

fn hold(simulation: &Simulation, gpu: &str) -> Command {
    let mut command = Command::new(built::sim());
    command.args(["hold", "--gpu", gpu, "--dev"]);
    command.arg(simulation.driver_root().join("dev"));
    command
}

#[test]
fn a_stranger_holds_the_card_that_it_names_and_no_other() {
    let simulation = start("gpu = [{ count = 2 }]");
    let nvml = nvml::load(&simulation);
    let gpus = simulation.gpus();
    let devices = [0, 1].map(|at| nvml.device_by_uuid(&*gpus[at].uuid).unwrap());
    for (at, name) in [gpus[0].minor.to_string(), gpus[1].uuid.clone()]
        .iter()
        .enumerate()
    {
        let stop = simulation.host_root().join(name);
        let mut child = hold(&simulation, name)
            .args(["--busy", "0.5", "--memory-mib", "100", "--for", "30s"])
            .arg("--until")
            .arg(&stop)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut said = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(said.next().unwrap().unwrap(), "holding");
        let holders = devices[at].running_compute_processes().unwrap();
        assert_eq!(holders[0].pid, child.id());
        assert_eq!(holders[0].used_gpu_memory, UsedGpuMemory::Used(100 << 20));
        assert_eq!(devices[1 - at].running_compute_processes().unwrap(), []);
        let start = Instant::now();
        while devices[at].utilization_rates().unwrap().gpu != 50 {
            assert!(start.elapsed() < Duration::from_secs(10), "it is not busy");
            std::thread::sleep(Duration::from_millis(20));
        }
        std::fs::write(stop, "").unwrap();
        assert!(child.wait().unwrap().success());
        assert!(start.elapsed() < Duration::from_secs(20), "it stayed on");
    }
    let refused = hold(&simulation, "77").output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("there is no GPU 77"));
}
