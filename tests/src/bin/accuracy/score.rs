//! One mode's errors, and the targets that they miss.

use crate::figures::{Card, Workload};
use crate::modes::Reference;

const SUM_TARGET_PERCENT: f64 = 0.1;
const WORKLOAD_TARGET_POINTS: f64 = 1.0;

/// The workloads' absolute errors added up, in points of card time.
#[derive(Clone, Copy)]
pub struct Errors {
    pub truth: f64,
    /// `None` where the samples give no figure for some workload.
    pub samples: Option<f64>,
}

/// Where a mode has several cards, each figure is that of the worst.
pub struct Score {
    /// Workloads and remainders against the agent's total for the card.
    pub parts_percent: f64,
    /// That total against the samples'.
    pub total_percent: f64,
    pub unattributed_points: f64,
    /// The workload that is furthest from the samples' figure, among those that have one.
    pub worst: Option<(String, f64)>,
    /// The error that the samples have themselves.
    pub samples: Option<f64>,
    pub agent: Errors,
    /// `None` if it has no figure for any workload.
    pub peer: Option<Errors>,
}

type Figure = fn(&Workload) -> Option<f64>;

impl Card {
    fn points(&self, seconds: f64) -> f64 {
        100.0 * seconds.abs() / self.seconds
    }

    /// A workload that is not reported has been given no time.
    fn error(&self, workload: &Workload, figure: Figure, reference: Figure) -> Option<f64> {
        Some(self.points(figure(workload).unwrap_or(0.0) - reference(workload)?))
    }
}

fn workloads(cards: &[Card]) -> impl Iterator<Item = (&Card, &Workload)> {
    cards
        .iter()
        .flat_map(|card| card.workloads.iter().map(move |workload| (card, workload)))
}

fn errors(cards: &[Card], figure: Figure) -> Errors {
    let against = |reference: Figure| {
        cards.iter().try_fold(0.0, |worst: f64, card| {
            let errors = card
                .workloads
                .iter()
                .map(|workload| card.error(workload, figure, reference));
            Some(worst.max(errors.sum::<Option<f64>>()?))
        })
    };
    Errors {
        truth: against(|workload| Some(workload.truth)).expect("every workload has a truth"),
        samples: against(|workload| workload.sampled),
    }
}

/// An absent or zero total is as wrong as can be.
fn percent_off(found: Option<f64>, reference: Option<f64>) -> f64 {
    match found.zip(reference) {
        Some((found, reference)) if reference > 0.0 => {
            100.0 * (found - reference).abs() / reference
        }
        _ => f64::INFINITY,
    }
}

impl Score {
    pub fn of(cards: &[Card]) -> Self {
        let most = |figure: fn(&Card) -> f64| cards.iter().map(figure).fold(0.0, f64::max);
        let distances = workloads(cards).filter_map(|(card, workload)| {
            let points = card.error(workload, |one| one.agent, |one| one.sampled)?;
            Some((workload.name.clone(), points))
        });
        let samples = errors(cards, |workload| workload.sampled);
        let peer_knows = workloads(cards).any(|(_, workload)| workload.peer.is_some());
        Self {
            parts_percent: most(|card| {
                percent_off(Some(card.attributed + card.unattributed), card.agent)
            }),
            total_percent: most(|card| percent_off(card.agent, Some(card.sampled))),
            unattributed_points: most(|card| card.points(card.unattributed)),
            worst: distances.max_by(|a, b| a.1.total_cmp(&b.1)),
            samples: samples.samples.map(|_| samples.truth),
            agent: errors(cards, |workload| workload.agent),
            peer: peer_knows.then(|| errors(cards, |workload| workload.peer)),
        }
    }

    pub fn misses(&self, contest: Option<Reference>) -> Vec<String> {
        let mut misses = Vec::new();
        for (percent, what) in [
            (
                self.parts_percent,
                "workloads and remainders differ from the card's total",
            ),
            (
                self.total_percent,
                "the card's total differs from the samples'",
            ),
        ] {
            if percent >= SUM_TARGET_PERCENT {
                misses.push(format!(
                    "{what} by {percent:.3}%, not under {SUM_TARGET_PERCENT}%"
                ));
            }
        }
        if let Some((name, points)) = &self.worst
            && *points > WORKLOAD_TARGET_POINTS
        {
            misses.push(format!(
                "{name} is {points:.2} points from the samples, not within {WORKLOAD_TARGET_POINTS}"
            ));
        }
        if let Some(reference) = contest {
            let pick = |errors: Errors| match reference {
                Reference::Truth => Some(errors.truth),
                Reference::Samples => errors.samples,
            };
            match pick(self.agent).zip(self.peer.and_then(pick)) {
                Some((ours, theirs)) if ours < theirs => {}
                Some((ours, theirs)) => misses.push(format!(
                    "the error of {ours:.3} points is not below the peer's {theirs:.3}"
                )),
                None => misses.push("the peer has no figure to compare with".to_owned()),
            }
        }
        misses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In 100 s, so that seconds are points. The samples credit 30 s and 20 s of a true 28 and 22.
    fn card(agent: [f64; 2], peer: [Option<f64>; 2]) -> Card {
        let workload = |n: usize| Workload {
            name: format!("w{n}"),
            truth: [28.0, 22.0][n],
            sampled: Some([30.0, 20.0][n]),
            agent: Some(agent[n]),
            peer: peer[n],
        };
        Card {
            seconds: 100.0,
            sampled: 50.0,
            agent: Some(50.0),
            attributed: agent.iter().sum(),
            unattributed: 0.0,
            workloads: vec![workload(0), workload(1)],
        }
    }

    #[track_caller]
    fn assert_one_miss(card: Card, contest: Option<Reference>, words: &str) {
        let misses = Score::of(&[card]).misses(contest);
        assert!(misses.len() == 1 && misses[0].contains(words), "{misses:?}");
    }

    #[test]
    fn errors_add_up_and_an_unreported_workload_counts_whole() {
        let score = Score::of(&[card([30.5, 19.5], [Some(29.0), None])]);
        assert_eq!(
            (score.samples, score.agent.truth, score.agent.samples),
            (Some(4.0), 5.0, Some(1.0))
        );
        assert_eq!(
            score.peer.map(|peer| (peer.truth, peer.samples)),
            Some((23.0, Some(21.0)))
        );
        assert_eq!(score.misses(Some(Reference::Truth)), [""; 0]);
    }

    #[test]
    fn each_target_can_be_missed() {
        let exact = || card([30.0, 20.0], [Some(28.0), Some(22.0)]);
        assert_one_miss(
            Card {
                unattributed: 0.06,
                ..exact()
            },
            None,
            "remainders",
        );
        assert_one_miss(
            Card {
                sampled: 50.06,
                ..exact()
            },
            None,
            "from the samples'",
        );
        assert_one_miss(card([31.5, 18.5], [None; 2]), None, "1.50 points");
        assert_one_miss(exact(), Some(Reference::Truth), "not below the peer's");
        assert_one_miss(
            card([30.0, 20.0], [None; 2]),
            Some(Reference::Truth),
            "no figure",
        );
        assert_eq!(
            Score::of(&[exact()]).misses(Some(Reference::Samples)),
            [""; 0]
        );
        assert_eq!(
            Score::of(&[Card {
                agent: None,
                ..exact()
            }])
            .misses(None)
            .len(),
            2
        );
    }

    #[test]
    fn without_a_best_figure_only_the_sums_are_judged() {
        let mut card = card([25.0, 25.0], [None; 2]);
        card.workloads
            .iter_mut()
            .for_each(|workload| workload.sampled = None);
        let score = Score::of(&[card]);
        assert_eq!(
            (score.samples, score.agent.truth, score.agent.samples),
            (None, 6.0, None)
        );
        assert_eq!(score.misses(None), [""; 0]);
    }
}
