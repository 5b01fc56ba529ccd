//! When NVML is asked for a round of reads, and what it is told of the contexts that changed.

use std::time::Duration;

use tokio::{sync::mpsc, time::Instant};

use crate::{
    nvml::Poll,
    observation::{ContextKind, Fact},
};

const MAX_CHANGED_CONTEXTS: usize = 64;
/// GPM measures nothing shorter.
const SHORTEST_MIG_PERIOD: Duration = Duration::from_millis(120);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    Whole,
    ForMig,
}

pub struct Rounds {
    polls: mpsc::Sender<Poll>,
    has_probes: bool,
    under_way: Option<Round>,
    began: Instant,
    /// A whole round fell due during one for MIG.
    is_owed: bool,
    /// Since the last whole round. `None` when there were too many to list.
    changed: Option<Vec<ContextKind>>,
    /// Since the last round of either kind.
    has_changes: bool,
    pub has_mig: bool,
    /// The next round is the last, so it reads the slow values too.
    pub is_stopping: bool,
}

impl Rounds {
    pub fn new(polls: mpsc::Sender<Poll>, has_probes: bool) -> Self {
        Self {
            polls,
            has_probes,
            under_way: None,
            began: Instant::now(),
            is_owed: false,
            changed: None,
            has_changes: false,
            has_mig: false,
            is_stopping: false,
        }
    }

    /// Keeps up with a fact from the probes.
    pub fn follow(&mut self, fact: &Fact) {
        let on = match fact {
            Fact::Context { on, .. } => on,
            // A process that just exits frees nothing, on cards that the probes don't name.
            Fact::Exit { .. } if self.has_mig => &ContextKind::Channel(None),
            _ => return,
        };
        self.has_changes = true;
        if let Some(changed) = self
            .changed
            .as_mut()
            .filter(|changed| !changed.contains(on))
        {
            changed.push(on.clone());
            self.changed
                .take_if(|changed| changed.len() > MAX_CHANGED_CONTEXTS);
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    /// Does nothing while a whole round is under way.
    pub fn begin(&mut self) {
        self.is_owed = self.under_way == Some(Round::ForMig);
        if !self.is_under_way() {
            let changed = self.changed.replace(Vec::new()).filter(|_| self.has_probes);
            self.send(Round::Whole, changed);
        }
    }

    pub fn ended(&mut self) {
        self.under_way = None;
        if self.is_owed {
            self.begin();
        }
    }

    /// Only the process list names a job's instance, and GPM measures an instance only between two
    /// reads. So a card with MIG is read as its contexts begin and end.
    pub fn due_for_mig(&self) -> Option<Instant> {
        (self.has_mig && self.has_changes && !self.is_under_way())
            .then(|| self.began + SHORTEST_MIG_PERIOD)
    }

    pub fn begin_for_mig(&mut self) {
        self.send(Round::ForMig, self.changed.clone());
    }

    fn send(&mut self, round: Round, changed: Option<Vec<ContextKind>>) {
        let poll = Poll {
            changed,
            is_last: self.is_stopping,
            is_for_mig: round == Round::ForMig,
        };
        (self.began, self.has_changes) = (Instant::now(), false);
        self.under_way = self.polls.try_send(poll).ok().map(|()| round);
    }
}
