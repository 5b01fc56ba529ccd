//! `--output`: OTLP JSON, one request a line, as the collector's file exporter writes it.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::signal::{self, Failure, Part, Signal, Sink};

/// Most lines then reach the file in one write, so a reader seldom sees half of one.
const BUFFER_BYTES: usize = 256 * 1024;

pub struct OutputFile {
    path: PathBuf,
    file: File,
    /// The last line was cut short, and the next must not be joined to it.
    is_torn: bool,
}

impl OutputFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().append(true).create(true).mode(0o644).open(path).with_context(|| {
            format!("cannot open --output {}; give a file in a directory that exists and can be written", path.display())
        })?;
        Ok(Self {
            is_torn: last_byte(path).is_some_and(|byte| byte != b'\n'),
            path: path.to_owned(),
            file,
        })
    }

    fn write<P: Part>(&mut self, parts: impl Iterator<Item = P>) -> io::Result<()> {
        if self.is_torn {
            self.file.write_all(b"\n")?;
        }
        self.is_torn = true;
        let mut line = BufWriter::with_capacity(BUFFER_BYTES, &self.file);
        signal::write_json(parts, &mut line, |_| false)?;
        line.write_all(b"\n")?;
        line.flush()?;
        self.is_torn = false;
        Ok(())
    }
}

fn last_byte(path: &Path) -> Option<u8> {
    // A pipe has no length, so it is never opened for reading.
    let last = path.metadata().ok()?.len().checked_sub(1)?;
    let mut byte = [0];
    File::open(path).ok()?.read_exact_at(&mut byte, last).ok()?;
    Some(byte[0])
}

impl Sink for OutputFile {
    async fn send<P: Part>(&mut self, parts: impl Iterator<Item = P>) -> Result<(), Failure> {
        self.write(parts)
            .map_err(|error| Failure::passing(error.to_string()))
    }

    fn target(&self, _: Signal) -> String {
        self.path.display().to_string()
    }

    fn fix(&self, _: Signal, _: &str) -> String {
        "Make room there, or give another --output".to_owned()
    }
}
