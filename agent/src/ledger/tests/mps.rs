//! Under MPS the driver credits all work to the server.

use super::*;

const SERVER: u32 = 9;

fn start_server(host: &mut Host, pid: u32, workload: &str) {
    host.tell(Fact::Process {
        id: id(pid),
        name: "nvidia-cuda-mps".to_owned(),
        identity: identity(workload),
    });
    host.tell(context(id(pid), 0, true));
}

fn client(pid: u32, gibibytes: u64) -> Holder {
    Holder {
        is_mps_client: true,
        ..holder(pid, gibibytes)
    }
}

#[test]
fn clients_keep_their_memory_and_split_the_servers_work_as_an_estimate() {
    let mut host = Host::new();
    start_server(&mut host, SERVER, "server");
    host.open(1, "a", 0);
    host.open(2, "b", 0);
    let list = |reading: &mut Reading| {
        reading.holders = Some(Ok(vec![holder(SERVER, 1), client(1, 2), client(2, 6)]))
    };
    host.run_with(100, 80, &[(SERVER, 80)], list);
    let snapshot = host.snapshot();
    for (name, gibibytes) in [("a", 2), ("b", 6)] {
        let used = use_of(&snapshot, name);
        assert_eq!(
            used.busy_nanos,
            Tally::from([(Method::Estimated, 40 * SECOND)])
        );
        assert_eq!(
            (used.memory_bytes, used.held.as_secs()),
            (Some(gibibytes * GIB), 100)
        );
        assert_eq!(used.billed.idle_nanos, None, "either may have done it all");
    }
    let server = use_of(&snapshot, "server");
    assert_eq!(sum(&server.busy_nanos), Some(0));
    assert!(
        server.billed.share_nanos < SECOND,
        "it pays only until its clients are listed"
    );
}

#[test]
fn a_process_beside_mps_keeps_its_own_work() {
    let mut host = Host::new();
    start_server(&mut host, SERVER, "server");
    host.open(1, "client", 0);
    host.open(2, "beside", 0);
    let list = |reading: &mut Reading| {
        reading.holders = Some(Ok(vec![holder(SERVER, 1), client(1, 1), holder(2, 1)]))
    };
    host.run_with(10, 80, &[(SERVER, 60), (2, 20)], list);
    let snapshot = host.snapshot();
    assert_eq!(
        use_of(&snapshot, "client").busy_nanos,
        Tally::from([(Method::Estimated, 6 * SECOND)])
    );
    assert_eq!(
        use_of(&snapshot, "beside").busy_nanos,
        Tally::from([(Method::Sampled, 2 * SECOND)])
    );
}

#[test]
fn the_servers_name_alone_frees_nobody_from_paying() {
    let mut host = Host::new();
    start_server(&mut host, 1, "impostor");
    host.run_with(10, 100, &[(1, 100)], |reading| {
        reading.holders = Some(Ok(vec![holder(1, 1)]))
    });
    let snapshot = host.snapshot();
    let used = use_of(&snapshot, "impostor");
    assert_eq!(
        (sum(&used.busy_nanos), used.billed.share_nanos),
        (Some(10 * SECOND), 10 * SECOND)
    );
}
