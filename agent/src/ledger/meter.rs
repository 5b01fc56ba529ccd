//! How much energy a card has drawn: by its counter, or by its power where that fails.

use super::split::fraction;
use crate::observation::Gauges;

/// No GPU comes near this, so a counter that says more has jumped.
const MAX_MILLIWATTS: u32 = 10_000_000;
/// The counter moves in steps, so a short stretch may show the energy of a longer one.
const COUNTER_STEP_NANOS: u64 = 2_000_000_000;
/// Power read this far apart says too little about the time between.
const MAX_INTEGRATED_NANOS: u64 = 10_000_000_000;

#[derive(Default)]
pub struct Meter {
    counter: Option<Counter>,
    milliwatts: Option<u32>,
}

/// The last value that the counter gave, and what has happened since.
#[derive(Default)]
struct Counter {
    millijoules: u64,
    age_nanos: u64,
    /// Booked from power meanwhile, for this much of the time.
    estimated_microjoules: u64,
    estimated_nanos: u64,
}

pub struct Drawn {
    pub microjoules: u64,
    /// Drawn in earlier stretches, when neither counter nor power could be read.
    pub overdue_microjoules: u64,
    pub is_counted: bool,
}

pub fn microjoules(milliwatts: u32, nanos: u64) -> u64 {
    u64::try_from(u128::from(milliwatts) * u128::from(nanos) / 1_000_000).unwrap_or(u64::MAX)
}

impl Meter {
    /// What was drawn in the `nanos` since the last call.
    pub fn read(&mut self, gauges: &Gauges, nanos: u64) -> Option<Drawn> {
        let (value, power) = (gauges.energy_millijoules.ok(), gauges.power_milliwatts.ok());
        let estimate = self.integrate(power, nanos);
        if let Some(counter) = &mut self.counter {
            counter.age_nanos = counter.age_nanos.saturating_add(nanos);
        }
        if let Some(millijoules) = value {
            let before = self.counter.replace(Counter {
                millijoules,
                ..Counter::default()
            });
            if let Some(counted) = before.and_then(|before| before.until(millijoules, nanos)) {
                return Some(counted);
            }
        } else if let (Some(counter), Some(estimate)) = (&mut self.counter, estimate) {
            counter.estimated_microjoules += estimate;
            counter.estimated_nanos += nanos;
        }
        // The first reading draws nothing, but shows that energy can be told.
        let microjoules = estimate.or(value.filter(|_| nanos == 0).map(|_| 0))?;
        Some(Drawn {
            microjoules,
            overdue_microjoules: 0,
            is_counted: false,
        })
    }

    fn integrate(&mut self, power: Option<u32>, nanos: u64) -> Option<u64> {
        let power = power.filter(|&power| power <= MAX_MILLIWATTS);
        let before = std::mem::replace(&mut self.milliwatts, power);
        let mean = power?.midpoint(before.or(power)?);
        (nanos <= MAX_INTEGRATED_NANOS).then(|| microjoules(mean, nanos))
    }
}

impl Counter {
    /// `None` if it has jumped, or has started again because the driver was loaded again.
    fn until(&self, millijoules: u64, nanos: u64) -> Option<Drawn> {
        let counted = millijoules
            .checked_sub(self.millijoules)?
            .checked_mul(1000)?;
        if counted
            > microjoules(
                MAX_MILLIWATTS,
                self.age_nanos.saturating_add(COUNTER_STEP_NANOS),
            )
        {
            return None;
        }
        let unbooked = counted.saturating_sub(self.estimated_microjoules);
        let microjoules = fraction(unbooked, nanos, self.age_nanos - self.estimated_nanos);
        Some(Drawn {
            microjoules,
            overdue_microjoules: unbooked - microjoules,
            is_counted: true,
        })
    }
}
