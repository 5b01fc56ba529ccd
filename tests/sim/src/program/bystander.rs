//! Calls that look like the driver's, but are made on another file.

use std::fs::File;

use anyhow::{Result, ensure};

use super::client::ioctl;
use crate::abi::{escape, uvm};

pub fn call() -> Result<()> {
    let null = File::open("/dev/null")?;
    for request in [
        escape::request(escape::NV_ESC_RM_ALLOC, 48),
        uvm::UVM_REGISTER_CHANNEL,
    ] {
        ensure!(
            ioctl(&null, request, &mut [0; 56]).is_err(),
            "/dev/null took {request:#x}"
        );
    }
    Ok(())
}
