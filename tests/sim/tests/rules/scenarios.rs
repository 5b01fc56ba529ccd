use gpuledger_sim::Scenario;

#[test]
fn the_shipped_scenarios_load() {
    let directory = gpuledger_rig::workspace_root().join("tests/scenarios");
    let files = std::fs::read_dir(directory).unwrap();
    let files = files
        .map(|file| file.unwrap().path())
        .filter(|path| path.is_file());
    let loaded = files.map(|path| Scenario::load(path).unwrap());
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
        ("gpu = [{ values = { sm_hz = 1 } }]", "sm_hz"),
        (
            "workload = [{ name = 'a', mps = 'client' }]",
            "no MPS server",
        ),
        (
            "workload = [{ name = 'a', style = 'vm' }]",
            "vgpu_host or passthrough",
        ),
        ("workload = [{ name = 'a', instance = 'b' }]", "no instance"),
        ("workload = [{ name = 'a', duty = 0.5 }]", "needs a period"),
        (
            "[[gpu]]
            instance = [
                { name = 'a', profile = '4g.40gb', id = 1, slot = 0 },
                { name = 'b', profile = '4g.40gb', id = 2, slot = 1 },
            ]",
            "no slices left",
        ),
        ("driver = 'new'", "not a driver version"),
    ] {
        let error = format!("{:#}", Scenario::parse(text).unwrap_err());
        assert!(error.contains(complaint), "{error}");
    }
}
