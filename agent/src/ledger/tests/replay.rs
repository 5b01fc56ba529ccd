//! Plays what `gpuledger run --record` saved. Every file in `recordings/` must keep the promises.

use std::{fs, path::Path};

use serde::{Deserialize, Deserializer};

use super::*;

impl<'de> Deserialize<'de> for CallKind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Owned {
            operation: String,
            error: Option<String>,
        }
        let Owned { operation, error } = Owned::deserialize(deserializer)?;
        Ok(Self {
            operation: operation.leak(),
            error: error.map(|error| &*error.leak()),
        })
    }
}

/// Returns the snapshots. Blank lines, and those that start with `#`, are passed over.
pub fn replay(text: &str) -> Vec<Snapshot> {
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .zip(1..);
    let mut entries = lines
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, number)| {
            serde_json::from_str(line).unwrap_or_else(|error| panic!("line {number}: {error}"))
        });
    let Some(Entry::Start {
        version: recording::VERSION,
        at,
        idle_after,
    }) = entries.next()
    else {
        panic!(
            "a recording begins with a Start of version {}",
            recording::VERSION
        );
    };
    let (mut ledger, mut auditor) = (Ledger::new(at, idle_after), Auditor::default());
    let (mut snapshots, mut usage, mut is_closed) = (Vec::new(), Vec::new(), false);
    for entry in entries {
        match entry {
            Entry::Start { .. } => panic!("a recording has one Start"),
            Entry::Observe(observation) => ledger.observe(observation),
            Entry::Book(until) => ledger.book(until),
            Entry::Settle(until) => usage.extend(ledger.settle(until).usage),
            Entry::Close(at) => {
                usage.extend(ledger.close(at).usage);
                is_closed = true;
            }
            Entry::Snapshot => {
                let snapshot = snapshots.push_mut(ledger.snapshot());
                auditor.check(snapshot);
                if is_closed {
                    promises::assert_records_add_up(&usage, snapshot);
                }
            }
        }
    }
    snapshots
}

#[test]
fn every_recording_keeps_the_promises() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/ledger/tests/recordings");
    let mut played = 0;
    for file in fs::read_dir(folder).unwrap() {
        let path = file.unwrap().path();
        println!("{}", path.display());
        let snapshots = replay(&fs::read_to_string(path).unwrap());
        assert!(
            snapshots
                .iter()
                .any(|snapshot| !snapshot.workloads.is_empty())
        );
        played += 1;
    }
    assert!(played > 0);
}
