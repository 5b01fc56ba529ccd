//! Histories replayed through the ledger, with no kernel and no clock.

mod assignment;
mod billing;
mod device;
mod lifecycle;
mod mig;
mod mps;
mod promises;
mod properties;
mod replay;
mod sharing;

use self::promises::Auditor;
use super::{recording::Entry, *};
use crate::{identity::Kind, observation::*};

const SECOND: u64 = 1_000_000_000;
const JOULE: u64 = 1_000_000;
const GIB: u64 = 1 << 30;
const IDLE_AFTER: Duration = Duration::from_secs(60);

/// A host with two GPUs, `GPU-0` and `GPU-1`. Times are in milliseconds.
struct Host {
    ledger: Ledger,
    now: u64,
    millijoules: [u64; 2],
    records: Records,
    auditor: Auditor,
    /// All that has been done to the ledger.
    recording: Vec<Entry>,
}

fn moment(milliseconds: u64) -> Moment {
    Moment(SECOND + milliseconds * 1_000_000)
}

fn uuid(gpu: usize) -> Uuid {
    format!("GPU-{gpu}").into()
}

fn id(pid: u32) -> ProcessId {
    ProcessId {
        pid,
        start_ticks: 1,
    }
}

fn workload(name: &str) -> Workload {
    Workload {
        kind: Kind::Container,
        key: name.to_owned(),
        pod_uid: None,
        slurm_job: None,
        owner: None,
    }
}

fn process(id: ProcessId, name: &str) -> Fact {
    Fact::Process {
        id,
        name: "python".to_owned(),
        identity: identity(name),
    }
}

fn identity(name: &str) -> Arc<Identity> {
    Arc::new(Identity {
        workload: workload(name),
        slurm_step: None,
        uid: None,
    })
}

fn holder(pid: u32, gibibytes: u64) -> Holder {
    Holder {
        pid,
        memory_bytes: Some(gibibytes * GIB),
        ..Holder::default()
    }
}

fn row(&(pid, general): &(u32, u32)) -> Row {
    Row {
        pid,
        general,
        ..Row::default()
    }
}

fn context(id: ProcessId, gpu: usize, open: bool) -> Fact {
    Fact::Context {
        id,
        on: ContextKind::AddressSpace(uuid(gpu)),
        open,
    }
}

fn calls(id: ProcessId, operation: &'static str, count: u64) -> Fact {
    let mut durations = Durations {
        total: Duration::from_micros(count),
        ..Durations::default()
    };
    durations.buckets[0] = count;
    Fact::Calls {
        id,
        minor: None,
        kind: CallKind {
            operation,
            error: None,
        },
        durations,
    }
}

impl Host {
    fn new() -> Self {
        let mut host = Self {
            ledger: Ledger::new(moment(0), IDLE_AFTER),
            auditor: Auditor::default(),
            recording: vec![Entry::Start {
                version: recording::VERSION,
                at: moment(0),
                idle_after: IDLE_AFTER,
            }],
            now: 0,
            millijoules: [5_000_000; 2],
            records: Records::default(),
        };
        for gpu in 0..2 {
            host.tell(Fact::Gpu(Gpu {
                uuid: uuid(gpu),
                ..Gpu::default()
            }));
            host.read(
                gpu,
                Reading {
                    busy: Ok(Busy::default()),
                    ..host.reading(gpu, 0, &[])
                },
            );
        }
        host
    }

    fn tell(&mut self, fact: Fact) {
        self.tell_at(self.now, fact);
    }

    fn tell_at(&mut self, milliseconds: u64, fact: Fact) {
        let observation = Observation {
            at: moment(milliseconds),
            fact,
        };
        self.recording.push(Entry::Observe(observation.clone()));
        self.ledger.observe(observation);
    }

    fn open(&mut self, pid: u32, name: &str, gpu: usize) {
        self.tell(process(id(pid), name));
        self.tell(context(id(pid), gpu, true));
    }

    fn exit(&mut self, pid: u32) {
        self.tell(Fact::Exit {
            id: id(pid),
            status: Some(ExitStatus::Code(0)),
        });
    }

    /// A card that draws 100 W at rest and 500 W when busy.
    fn reading(&self, gpu: usize, percent: u32, rows: &[(u32, u32)]) -> Reading {
        let window = Duration::from_secs(1);
        Reading {
            busy: Ok(Busy {
                time: window * percent / 100,
                window,
                estimated: false,
            }),
            rows: Ok(rows.iter().map(row).collect()),
            gauges: Gauges {
                energy_millijoules: Ok(self.millijoules[gpu]),
                power_milliwatts: Ok(100_000 + 4000 * percent),
                ..Gauges::absent(Absence::NotSupported)
            },
            ..Reading::absent(Mode::Whole, Absence::NotSupported)
        }
    }

    fn read(&mut self, gpu: usize, reading: Reading) {
        self.tell(Fact::Reading {
            uuid: uuid(gpu),
            reading: Box::new(reading),
        });
    }

    /// Seconds of work on GPU 0, each ended by a reading that `change` may alter.
    fn run_with(
        &mut self,
        seconds: u32,
        percent: u32,
        rows: &[(u32, u32)],
        change: impl Fn(&mut Reading),
    ) {
        for _ in 0..seconds {
            self.now += 1000 - self.now % 1000;
            self.millijoules[0] += 100_000 + 4000 * u64::from(percent);
            let mut reading = self.reading(0, percent, rows);
            change(&mut reading);
            self.read(0, reading);
            self.settle();
        }
    }

    fn run(&mut self, seconds: u32, percent: u32, rows: &[(u32, u32)]) {
        self.run_with(seconds, percent, rows, |_| ());
    }

    fn run_listing(&mut self, seconds: u32, pids: &[u32]) {
        let holders: Vec<_> = pids.iter().map(|&pid| holder(pid, 1)).collect();
        self.run_with(seconds, 0, &[], |reading| {
            reading.holders = Some(Ok(holders.clone()))
        });
    }

    fn settle(&mut self) {
        self.recording.push(Entry::Settle(moment(self.now)));
        let records = self.ledger.settle(moment(self.now));
        self.records.spans.extend(records.spans);
        self.records.usage.extend(records.usage);
        self.records.events.extend(records.events);
    }

    fn snapshot(&mut self) -> Snapshot {
        self.settle();
        self.recording.push(Entry::Snapshot);
        let snapshot = self.ledger.snapshot();
        self.auditor.check(&snapshot);
        snapshot
    }
}

fn use_of<'a>(snapshot: &'a Snapshot, name: &str) -> &'a GpuUse {
    &snapshot
        .workload(&workload(name))
        .expect("the workload is exported")
        .gpus[0]
}

fn unattributed(balance: &Option<Balance>, why: Remainder) -> u64 {
    balance.as_ref().unwrap().unattributed[&why]
}

fn value(Ratio { part, whole }: Ratio) -> f64 {
    part as f64 / whole as f64
}
