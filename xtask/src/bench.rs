//! Chooses among the benchmarks.

use anyhow::Result;
use gpuledger_rig::peer;

use crate::rooted::{require_root, run_binary};

pub fn run(args: &[String]) -> Result<()> {
    match args {
        [name, rest @ ..] if name == "accuracy" => {
            require_root()?;
            // Here, so that root downloads nothing.
            peer::python()?;
            run_binary("accuracy", rest)
        }
        [name] if name == "names" => run_binary("names", &[]),
        _ => run_binary("bench", args),
    }
}
