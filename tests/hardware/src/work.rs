//! A worker's process. It answers each order on its input with its totals, until the input ends.

use std::io;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::cuda::Context;

#[derive(Deserialize, Serialize)]
pub enum Order {
    /// In each period, keep the GPU busy for the share `duty` of it.
    Spin {
        duty: f64,
        period: Duration,
        length: Duration,
    },
    Manage {
        mib: usize,
    },
    Upload {
        mib: usize,
    },
}

pub fn run(library: &Path, mib: usize) -> Result<()> {
    let context = Context::open(library, mib << 20)?;
    // The first launch may allocate, so it comes before anything is measured.
    context.spin(Duration::ZERO)?;
    let answer = || {
        println!("{}", serde_json::to_string(&context.totals()?)?);
        anyhow::Ok(())
    };
    answer()?;
    for line in io::stdin().lines() {
        match serde_json::from_str(&line?)? {
            Order::Spin {
                duty,
                period,
                length,
            } => {
                // By a timetable, so that a late kernel is made up for.
                let start = Instant::now();
                for done in 1..=length.div_duration_f64(period) as u32 {
                    context.spin(period.mul_f64(duty))?;
                    sleep((period * done).saturating_sub(start.elapsed()));
                }
            }
            Order::Manage { mib } => context.manage(mib << 20)?,
            Order::Upload { mib } => context.upload(mib << 20)?,
        }
        answer()?;
    }
    Ok(())
}
