//! What the library and the host show of a shared card.

use std::fs;

use nvml_wrapper::enums::device::UsedGpuMemory::Used;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::NvmlError::{NotFound, NotSupported};
use nvml_wrapper::gpm::gpm_metrics_get;
use nvml_wrapper_sys::bindings::nvmlVgpuInstanceUtilizationSample_t;

use crate::nvml::load;
use crate::start;

#[test]
fn instances_have_their_own_memory_and_counters_and_are_replaced() {
    let simulation = start(
        "[[gpu]]
        gpm_missing = [5]
        instance = [
            { name = 'a', profile = '1c.3g.40gb', id = 2, compute_id = 1, slot = 1 },
            { name = 'old', profile = '2g.20gb', id = 3, slot = 4, until = '100ms' },
            { name = 'new', profile = '1g.10gb', id = 3, slot = 4, from = '100ms' },
        ]
        [[workload]]
        name = 'a'
        instance = 'a'
        already_running = true
        busy = 0.9",
    );
    let nvml = load(&simulation);
    let card = nvml.device_by_index(0).unwrap();
    assert!(matches!(card.utilization_rates(), Err(NotSupported)));
    assert!(matches!(
        card.process_utilization_stats(0),
        Err(NotSupported)
    ));
    assert!(matches!(card.mig_device_by_index(0), Err(NotFound)));
    let process = &card.running_compute_processes().unwrap()[0];
    assert_eq!(
        (process.gpu_instance_id, process.compute_instance_id),
        (Some(2), Some(1))
    );
    let [used, replaced] = [1, 4].map(|slot| card.mig_device_by_index(slot).unwrap());
    let size = used.attributes().unwrap();
    assert_eq!(
        (
            size.gpu_instance_slice_count,
            size.compute_instance_slice_count
        ),
        (3, 1)
    );
    assert_eq!(
        [&used, &replaced].map(|mig| mig.memory_info().unwrap().used),
        [512 << 20, 0]
    );
    let old = replaced.uuid().unwrap();

    let first = card.gpm_mig_sample(2).unwrap();
    let truth = simulation.play();
    let second = card.gpm_mig_sample(2).unwrap();
    let ids = [
        GpmMetricId::GraphicsUtil,
        GpmMetricId::SmUtil,
        GpmMetricId::AnyTensorUtil,
    ];
    let metrics = gpm_metrics_get(&nvml, &first, &second, &ids).unwrap();
    let [busy, sm] = [0, 1].map(|at| metrics[at].as_ref().unwrap().value / 100.0);
    let gpu = &truth.gpus[0];
    assert!((busy * truth.seconds * 3.0 / 7.0 / gpu.busy_seconds - 1.0).abs() < 0.1);
    assert!((sm / busy - 0.8).abs() < 1e-9 && metrics[2].is_err());
    assert!(gpm_metrics_get(&nvml, &second, &second, &ids).unwrap()[0].is_err());
    assert_eq!(old, gpu.mig("old").uuid);
    assert_eq!(replaced.uuid().unwrap(), gpu.mig("new").uuid);
    assert_ne!(old, gpu.mig("new").uuid);
    assert_eq!(
        replaced.name().unwrap(),
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb"
    );
}

#[test]
fn an_mps_server_gets_its_clients_samples_and_each_engine_has_its_own_owner() {
    let simulation = start(
        "workload = [
            { name = 'server', mps = 'server', already_running = true, duration = '2s' },
            { name = 'client', mps = 'client', already_running = true, busy = 1, memory_mib = 7 },
            { name = 'video', encoder = 1, decoder = 0.5 },
        ]",
    );
    let nvml = load(&simulation);
    let card = nvml.device_by_index(0).unwrap();
    let clients = card.mps_running_compute_processes().unwrap();
    assert!(clients.len() == 1 && clients[0].used_gpu_memory == Used(7 << 20));
    let all = card.running_compute_processes().unwrap();
    let server = all
        .iter()
        .find(|one| one.pid != clients[0].pid)
        .unwrap()
        .pid;
    assert_eq!(
        fs::read_to_string(format!("/proc/{server}/comm")).unwrap(),
        "nvidia-cuda-mps\n"
    );

    let truth = simulation.play();
    let video = truth.workload("video").processes[0].pid;
    let rows = card.process_utilization_stats(0).unwrap();
    let engines = |pid| {
        let row = rows.iter().find(|row| row.pid == pid).unwrap();
        [row.sm_util, row.enc_util, row.dec_util].map(|percent| percent > 0)
    };
    assert_eq!(
        (rows.len(), engines(server), engines(video)),
        (2, [true, false, false], [false, true, true])
    );
}

#[test]
fn a_virtual_machine_is_found_by_its_id_and_by_its_group() {
    let simulation = start(
        "gpu = [{ kind = 'passthrough', numa_node = 1 }, { kind = 'vgpu_host' }]
        workload = [{ name = 'my-vm', style = 'vm', gpus = [0, 1], already_running = true, busy = 1 }]",
    );
    let nvml = load(&simulation);
    assert_eq!(nvml.device_count().unwrap(), 1);
    let card = nvml.device_by_index(0).unwrap();
    assert!(card.running_compute_processes().unwrap().is_empty());
    assert_eq!(
        card.active_vgpus().unwrap()[0].fb_usage().unwrap(),
        512 << 20
    );
    let id = format!("{:?}", card.active_vgpus().unwrap()[0].vm_id().unwrap());

    let root = simulation.host_root();
    let devices = fs::read_dir(root.join("sys/bus/pci/devices")).unwrap();
    let mut devices = devices.map(|device| device.unwrap().path());
    let bound = devices
        .find(|device| {
            device
                .join("driver")
                .canonicalize()
                .unwrap()
                .ends_with("vfio-pci")
        })
        .unwrap();
    assert_eq!(fs::read_to_string(bound.join("numa_node")).unwrap(), "1\n");
    let group = bound.join("iommu_group").canonicalize().unwrap();
    let group = root.join("dev/vfio").join(group.file_name().unwrap());
    let mut processes = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| entry.path());
    let holder = processes.find(|process| {
        let mut files = fs::read_dir(process.join("fd"))
            .into_iter()
            .flatten()
            .flatten();
        files.any(|file| file.path().read_link().is_ok_and(|path| path == group))
    });
    let [arguments, cgroup] = ["cmdline", "cgroup"]
        .map(|name| fs::read_to_string(holder.as_ref().unwrap().join(name)).unwrap());

    let busy_percent = || {
        // SAFETY: zeroes are a valid row, and the call is told that there is room for one.
        unsafe {
            let mut row: nvmlVgpuInstanceUtilizationSample_t = std::mem::zeroed();
            let status =
                nvml.lib()
                    .nvmlDeviceGetVgpuUtilization(card.handle(), 0, &mut 0, &mut 1, &mut row);
            if status == 0 { row.smUtil.uiVal } else { 0 }
        }
    };
    let truth = std::thread::scope(|scope| {
        let play = scope.spawn(|| simulation.play());
        while busy_percent() == 0 {
            assert!(!play.is_finished(), "the guest was never busy");
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        play.join().unwrap()
    });
    assert!(matches!(card.process_utilization_stats(0), Err(NotFound)));
    let vm = truth.workload("my-vm");
    let vm_id = vm.vm_id.as_ref().unwrap();
    assert!(id.contains(vm_id) && arguments.contains(&format!("\0-uuid\0{vm_id}\0")));
    assert!(cgroup.replace("\\x2d", "-").contains("-my-vm."), "{cgroup}");
    assert!(bound.ends_with(&truth.gpus[0].pci_address) && vm.total_calls() == 0);
}
