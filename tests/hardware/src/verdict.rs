//! The outcome of one comparison.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Pass,
    Miss,
    /// There was nothing to compare with.
    Unchecked,
}

pub struct Verdict {
    pub outcome: Outcome,
    what: String,
    detail: String,
}

impl Verdict {
    pub fn that(what: &str, holds: bool, detail: String) -> Self {
        let outcome = if holds { Outcome::Pass } else { Outcome::Miss };
        Self {
            outcome,
            what: what.to_owned(),
            detail,
        }
    }

    /// A figure that the reference has, and the agent lacks, is a miss.
    pub fn near(
        what: &str,
        found: Option<f64>,
        reference: Option<f64>,
        tolerance: f64,
        unit: &str,
    ) -> Self {
        let shown = found.map_or("absent".to_owned(), |found| format!("{found:.2}"));
        match reference {
            Some(reference) => Self::that(
                what,
                found.is_some_and(|found| (found - reference).abs() <= tolerance),
                format!("{shown}, expected {reference:.2} ± {tolerance:.2} {unit}"),
            ),
            None => Self {
                outcome: Outcome::Unchecked,
                what: what.to_owned(),
                detail: format!("{shown}, but the reference gives no figure"),
            },
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let word = match self.outcome {
            Outcome::Pass => "pass",
            Outcome::Miss => "MISS",
            Outcome::Unchecked => "unchecked",
        };
        write!(formatter, "  {word:<9} {}: {}", self.what, self.detail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_figure_never_passes() {
        let outcome = |found, reference| Verdict::near("", found, reference, 1.0, "s").outcome;
        assert_eq!(outcome(Some(1.0), Some(0.0)), Outcome::Pass);
        assert_eq!(outcome(Some(-1.1), Some(0.0)), Outcome::Miss);
        assert_eq!(outcome(Some(f64::NAN), Some(0.0)), Outcome::Miss);
        assert_eq!(outcome(None, Some(0.0)), Outcome::Miss);
        assert_eq!(outcome(Some(0.0), None), Outcome::Unchecked);
        assert_eq!(outcome(None, None), Outcome::Unchecked);
    }
}
