//! What to tell the operator about the driver: once for each change, with the fix.

use tracing::{info, warn};

use crate::{
    driver::{DriverRoot, LIBRARY},
    nvml::Problem,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverState {
    pub has_files: bool,
    pub nvml: Option<Problem>,
}

impl DriverState {
    pub const WORKING: Self = Self {
        has_files: true,
        nvml: None,
    };

    pub fn announce(&self, root: &DriverRoot) {
        const ROOT_FIX: &str = "pass --driver-root with the place where it is (/run/nvidia/driver under the GPU Operator)";
        let root = root.0.display();
        let cause_and_fix = match (&self.nvml, self.has_files) {
            (None, true) => return info!("the NVIDIA driver under {root} is working"),
            (None, false) => {
                return warn!(
                    "there is no dev/nvidia* under {root}, so driver calls are not counted. \
                     Mount the host's /dev there"
                );
            }
            (Some(Problem::NoLibrary), false) => {
                return warn!(
                    "no NVIDIA driver found under {root}: it has no dev/nvidia* and no {LIBRARY}. \
                     Install the driver, or {ROOT_FIX}. The agent keeps looking"
                );
            }
            (Some(Problem::NoLibrary), true) => {
                format!("there is no {LIBRARY} under {root}. Install the driver's utilities, or {ROOT_FIX}")
            }
            (Some(Problem::DriverNotLoaded), _) => "the driver is not loaded. Run `modprobe nvidia`".to_owned(),
            (Some(Problem::NoPermission), _) => {
                "no permission to open /dev/nvidia*. Run as root, and in a container allow those devices".to_owned()
            }
            (Some(Problem::VersionMismatch), _) => format!(
                "{LIBRARY} and the kernel module are of different versions. Reboot to finish the \
                 driver's upgrade, or correct --driver-root"
            ),
            (Some(Problem::Unresponsive), _) => "it hangs in the driver. Look for Xid errors in `dmesg`".to_owned(),
            (Some(Problem::Other(why)), _) => format!("{why}. Check that `nvidia-smi` works here"),
        };
        warn!(
            "NVML is unavailable, so busy time, energy and memory are unknown: {cause_and_fix}. The agent keeps trying"
        );
    }
}

pub fn reason(problem: &Problem) -> &'static str {
    match problem {
        Problem::NoLibrary => "no_library",
        Problem::DriverNotLoaded => "driver_not_loaded",
        Problem::NoPermission => "no_permission",
        Problem::VersionMismatch => "version_mismatch",
        Problem::Unresponsive => "unresponsive",
        Problem::Other(_) => "failed",
    }
}
