//! The host's own files: what surrounds a GPU's work, and the cards that the driver does not have.

pub mod cgroup;
mod errand;
pub mod machines;
pub mod pci;
pub mod ports;
pub mod surroundings;

use std::{fs::File, io::Read, path::Path, str::FromStr};

/// More than any of the files that are read here holds.
const MAX_FILE_BYTES: u64 = 64 << 10;

pub fn read(path: impl AsRef<Path>) -> Option<String> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)
        .ok()?
        .take(MAX_FILE_BYTES)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn read_number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    read(path)?.trim().parse().ok()
}

/// The names in a directory; none if it can't be read.
pub fn names(directory: impl AsRef<Path>) -> impl Iterator<Item = String> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// The argument that follows `option` on a process's command line.
pub fn option_of(pid: u32, option: &str) -> Option<String> {
    let arguments = read(format!("/proc/{pid}/cmdline"))?;
    let mut from_option = arguments
        .split('\0')
        .skip_while(|&argument| argument != option);
    from_option.nth(1).map(str::to_owned)
}
