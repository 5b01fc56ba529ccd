use gpuledger_sim::Scenario;

#[test]
fn the_shipped_scenarios_load() {
    let directory = gpuledger_rig::workspace_root().join("tests/scenarios");
    let files = std::fs::read_dir(directory).unwrap();
    let loaded = files.map(|file| Scenario::load(file.unwrap().path()).unwrap());
    assert!(loaded.count() >= 3);
}

#[test]
fn mistakes_are_refused_by_name() {
    for (text, complaint) in [
        ("[[workload]]\nname = 'a'\nbussy = 0.5", "bussy"),
        ("[[workload]]\nname = 'a'\ngpus = [1]", "no GPU 1"),
        (
            "[[workload]]\nname = 'a'\ncall = [{ kind = 'alloc', errno = 'EHUH' }]",
            "EHUH",
        ),
        ("nvml.missing = ['nvmlNothing']", "nvmlNothing"),
        ("driver = 'new'", "not a driver version"),
    ] {
        let error = format!("{:#}", Scenario::parse(text).unwrap_err());
        assert!(error.contains(complaint), "{error}");
    }
}
