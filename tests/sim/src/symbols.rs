//! Which of the library's functions each driver has.
//!
//! The versions are those of NVIDIA's Python bindings, release by release, and of its manuals.

use crate::abi::Version;

pub fn lacks(version: Version, symbol: &str) -> bool {
    match symbol {
        "nvmlDeviceGetProcessesUtilizationInfo" => version.0 < 550,
        "nvmlDeviceGetCurrentClocksEventReasons" => version.0 < 535,
        "nvmlDeviceGetMemoryInfo_v2" => version.0 < 510,
        _ if symbol.starts_with("nvmlGpm") => version.0 < 520,
        _ if symbol.ends_with("Processes_v3") => version.0 < 510 || version == Version(535, 98),
        _ => false,
    }
}

/// Misspells the name in the string table, so that the loader's comparison fails.
pub fn hide(image: &mut [u8], name: &str) {
    let entry = format!("\0{name}\0");
    while let Some(at) = memchr::memmem::find(image, entry.as_bytes()) {
        image[at + 1] = b'_';
    }
}
