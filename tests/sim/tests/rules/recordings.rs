//! The recordings of real machines are read whole.

use std::path::Path;

use gpuledger_sim::Recording;
use gpuledger_sim::scenario::Style;

#[test]
#[ignore = "needs the shared data: runs with `cargo xtask data`"]
fn shared_data_recordings_keep_their_cards_instances_and_processes() {
    let data = std::env::var("GPULEDGER_DATA").expect("GPULEDGER_DATA names the shared data");
    let load = |file| Recording::load(&Path::new(&data).join("real-gpus").join(file)).unwrap();
    // How many recordings, cards and processes a file has in all.
    for (file, expected) in [
        ("a100-40gb_570.148.08.xml", [1, 1, 0]),
        ("a100-80gb-mig_535.54.03.xml", [1, 1, 0]),
        ("gb200-x4_580.173.02.xml", [1, 4, 0]),
        ("gb300-x4_580.173.02.xml", [1, 4, 0]),
        ("h100-load_590.48.01.txt", [2, 2, 3]),
        ("h100-mig-load_590.48.01.txt", [2, 2, 3]),
        ("h100-x8_580.105.08.xml", [1, 8, 0]),
        ("l40s-load_595.80.txt", [2, 2, 2]),
        ("p4-vgpu-guest_513.46.xml", [1, 1, 13]),
        ("quadro-p2000_525.125.06.xml", [1, 1, 0]),
        ("rtx2080super-load_610.57.04.txt", [2, 2, 6]),
        ("rtx4000-sff-ada_595.84.xml", [1, 1, 4]),
        ("rtx4080super-load_595.71.05.txt", [2, 2, 12]),
        ("rtx4090-x8_535.154.05.txt", [1, 8, 8]),
        ("t4_515.105.01.xml", [1, 1, 2]),
        ("t4_595.91.07.xml", [1, 1, 0]),
    ] {
        let all = load(file);
        assert!(
            all.iter().all(|one| file.contains(&one.scenario.driver)),
            "{file}"
        );
        let cards = all.iter().map(|one| one.cards.len()).sum();
        let processes = all.iter().map(|one| one.scenario.workloads.len()).sum();
        assert_eq!([all.len(), cards, processes], expected, "{file}");
    }
    // As `nvidia-smi -L` names them, in another section.
    let mig = &load("h100-mig-load_590.48.01.txt")[1].scenario.gpus[0].instances;
    let profiles = Vec::from_iter(mig.iter().map(|one| &one.profile.text));
    assert_eq!(profiles, ["3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"]);
    let desktop = &load("rtx4000-sff-ada_595.84.xml")[0].scenario.workloads;
    assert_eq!(desktop.iter().map(|one| one.memory_mib).sum::<u64>(), 1204);
    assert!(
        desktop
            .iter()
            .any(|one| one.style == Style::CudaAndGraphics)
    );
}
