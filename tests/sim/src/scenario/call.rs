//! Scripted calls to the driver.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::Style;
use crate::abi;

/// Calls that each process makes beyond its usual sequence, and how the driver answers them.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    pub kind: CallKind,
    #[serde(default, with = "humantime_serde")]
    pub at: Duration,
    #[serde(default = "one")]
    pub count: u32,
    /// Such as `NV_ERR_NO_MEMORY`: put in the structure, while the ioctl returns 0.
    pub status: Option<String>,
    /// Such as `EIO`.
    pub errno: Option<String>,
    #[serde(default, with = "humantime_serde")]
    pub delay: Duration,
    /// What an `alloc` asks for. More than the card has free fails unaided.
    #[serde(default = "one")]
    pub memory_mib: u32,
}

fn one() -> u32 {
    1
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CallKind {
    /// `NV_ESC_RM_ALLOC` of memory on its first GPU, and `NV_ESC_RM_FREE` if that worked.
    Alloc,
    /// `NV_ESC_RM_CONTROL`.
    Control,
    /// `NV_ESC_REGISTER_FD` on its first GPU's file. It has no status.
    RegisterFd,
    /// `UVM_CREATE_EXTERNAL_RANGE`.
    Uvm,
    /// A number that no driver defines, on `nvidiactl`. Gives `EINVAL`, as do the next two.
    UndefinedNumber,
    /// The same on `nvidia-uvm`.
    UndefinedUvm,
    /// `NV_ESC_RM_ALLOC` with a size that no driver defines.
    UndefinedSize,
}

impl Call {
    /// `end` is when its process lets go of the driver.
    pub(super) fn check(&self, style: Style, end: Duration) -> Result<()> {
        use CallKind::{Alloc, Control, UndefinedUvm, Uvm};
        ensure!(style.calls_driver(), "that style makes no driver calls");
        ensure!(
            self.at <= end,
            "a call comes after it has let go of the driver"
        );
        let is_uvm = matches!(self.kind, Uvm | UndefinedUvm);
        ensure!(!is_uvm || style.computes(), "only CUDA opens UVM");
        if let Some(status) = &self.status {
            abi::status::by_name(status)?;
            ensure!(
                matches!(self.kind, Alloc | Control | Uvm),
                "that call has no status"
            );
            ensure!(
                self.errno.is_none(),
                "a call has a status or an errno, not both"
            );
        }
        self.errno.as_deref().map(abi::errno_by_name).transpose()?;
        Ok(())
    }
}
