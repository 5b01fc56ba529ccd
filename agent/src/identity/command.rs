//! `gpuledger identify`.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::{SLURM_STEP, identify, parse_memberships};

/// A real file has at most some 20 lines of 4 KiB.
const MAX_FILE_BYTES: u64 = 128 * 1024;

pub fn of_process(pid: u32) -> Result<()> {
    let path = PathBuf::from(format!("/proc/{pid}/cgroup"));
    ensure!(
        path.exists(),
        "there is no process {pid}; give the pid of a running process, as this host sees it"
    );
    of_file(&path)
}

pub fn of_file(path: &Path) -> Result<()> {
    const FIX: &str = "give a copy of /proc/PID/cgroup";
    let name = path.display();
    let bytes = read(path).with_context(|| format!("cannot read {name}; {FIX}"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        bail!("{name} is larger than {} KiB; {FIX}", MAX_FILE_BYTES / 1024);
    }
    let memberships = parse_memberships(&decode(&bytes)).map_err(|line| {
        anyhow!(
            "line {} of {name} is not ID:CONTROLLERS:/PATH; {FIX}",
            line.number
        )
    })?;
    ensure!(!memberships.is_empty(), "{name} is empty; {FIX}");

    let identity = identify(&memberships);
    let object: Map<String, Value> = [("kind", identity.workload.kind.name())]
        .into_iter()
        .chain(identity.workload.attributes())
        .chain(
            identity
                .slurm_step
                .as_deref()
                .map(|step| (SLURM_STEP, step)),
        )
        .map(|(key, value)| (key.to_owned(), value.into()))
        .collect();
    writeln!(io::stdout(), "{}", Value::Object(object)).context("cannot write to standard output")
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A copy may have passed through any editor or shell: PowerShell's `>` writes UTF-16.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    if text.contains('\n') {
        text
    } else {
        text.replace('\r', "\n")
    }
}
