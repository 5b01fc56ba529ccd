//! What `cargo xtask hardware` must know before it spends minutes on building the check.

use std::path::PathBuf;

use anyhow::{Result, ensure};

#[derive(clap::Args)]
pub struct Options {
    /// The card's index or UUID, as `nvidia-smi -L` gives them [default: the first free one]
    #[arg(long)]
    pub gpu: Option<String>,
    /// The length of each of the three phases
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(4..=600))]
    pub seconds: u32,
    /// A new or empty folder for the report and the fixture [default: one in target/hardware]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Where the driver's dev/, proc/driver/, usr/bin/ and usr/lib*/ are
    #[arg(long, value_name = "DIR", default_value = "/")]
    pub driver_root: PathBuf,
}

impl Options {
    /// Fails unless NVIDIA's module is loaded. Files in `/dev` prove nothing: its libraries make
    /// them on any machine.
    pub fn require_driver(&self) -> Result<()> {
        let sign = self.driver_root.join("proc/driver/nvidia");
        ensure!(
            sign.exists(),
            "no NVIDIA GPU: there is no {}. This check needs a real card with its driver loaded; \
             `cargo xtask bench accuracy` needs neither",
            sign.display()
        );
        Ok(())
    }
}
