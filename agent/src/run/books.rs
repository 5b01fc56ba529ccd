//! The ledger, and with `--record` a file of all that is done to it.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use tracing::warn;

use crate::{
    ledger::{
        Ledger, Records, Snapshot,
        recording::{Entry, VERSION},
    },
    observation::{Moment, Observation},
};

const MAX_RECORDING_BYTES: usize = 256 << 20;

pub struct Books {
    ledger: Ledger,
    recording: Option<Recording>,
}

struct Recording {
    path: PathBuf,
    file: BufWriter<File>,
    bytes: usize,
}

impl Books {
    pub fn open(at: Moment, idle_after: Duration, record: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            let file = File::create_new(path).with_context(|| {
                format!(
                    "cannot make {}; give --record a new file in a directory that you can write",
                    path.display()
                )
            })?;
            anyhow::Ok(Recording {
                path: path.to_owned(),
                file: BufWriter::new(file),
                bytes: 0,
            })
        };
        let mut books = Self {
            ledger: Ledger::new(at, idle_after),
            recording: record.map(create).transpose()?,
        };
        books.record(|| Entry::Start {
            version: VERSION,
            at,
            idle_after,
        });
        Ok(books)
    }

    pub fn observe(&mut self, observation: Observation) {
        self.record(|| Entry::Observe(observation.clone()));
        self.ledger.observe(observation);
    }

    pub fn book(&mut self, until: Moment) {
        self.record(|| Entry::Book(until));
        self.ledger.book(until);
    }

    pub fn settle(&mut self, until: Moment) -> Records {
        self.record(|| Entry::Settle(until));
        self.ledger.settle(until)
    }

    pub fn close(&mut self, at: Moment) -> Records {
        self.record(|| Entry::Close(at));
        self.ledger.close(at)
    }

    pub fn snapshot(&mut self) -> Snapshot {
        self.record(|| Entry::Snapshot);
        self.ledger.snapshot()
    }

    pub fn is_crowded(&self) -> bool {
        self.ledger.is_crowded()
    }

    fn record(&mut self, entry: impl FnOnce() -> Entry) {
        if let Some(recording) = &mut self.recording
            && let Err(error) = recording.write(&entry())
        {
            warn!(
                "the recording in {} ends here, and the agent goes on: {error}",
                recording.path.display()
            );
            self.recording = None;
        }
    }
}

impl Recording {
    fn write(&mut self, entry: &Entry) -> io::Result<()> {
        let mut line = serde_json::to_vec(entry)?;
        line.push(b'\n');
        self.bytes += line.len();
        if self.bytes > MAX_RECORDING_BYTES {
            return Err(io::Error::other("it has reached its limit of 256 MiB"));
        }
        self.file.write_all(&line)?;
        if matches!(entry, Entry::Settle(_) | Entry::Snapshot) {
            self.file.flush()?;
        }
        Ok(())
    }
}
