//! A process's own totals, and the segments that report them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    CardIndex, Event, Happening, Segment, Used, WorkloadRef,
    account::{Place, Presence, Role},
    card::Card,
    holds::Signs,
    stopwatch::Stopwatch,
};
use crate::observation::{
    CallKind, CpuSet, Durations, ExitStatus, Moment, Names, ProcessId, nanos,
};

const SEGMENT: Duration = Duration::from_secs(60);
/// A process's last work is in a sample taken at most this long after its exit.
const LONGEST_SAMPLE: Duration = Duration::from_millis(1100);
/// Time for that sample to be polled, on a GPU that nothing tied the process to.
const SHORTEST_WAIT: Duration = Duration::from_millis(2200);
/// The driver keeps no sample longer.
const LONGEST_WAIT: Duration = Duration::from_secs(12);
const MAX_CALL_KINDS: usize = 64;

pub type Processes = BTreeMap<ProcessId, Process>;

pub struct Process {
    pub id: ProcessId,
    pub name: String,
    pub workload: WorkloadRef,
    pub slurm_step: Option<String>,
    pub cpus: Option<CpuSet>,
    pub run: Option<Arc<Names>>,
    pub gpus: BTreeMap<CardIndex, Hold>,
    /// It had a context, even if on a GPU that can't be told. A monitor never does.
    pub had_context: bool,
    pub exit: Option<(Moment, Option<ExitStatus>)>,
    /// This and all below are of the current segment.
    calls: Durations,
    calls_by_kind: Vec<(Option<CardIndex>, CallKind, u64)>,
    peak_memory_bytes: Option<u64>,
    segment_start: Moment,
    segment_index: u32,
}

/// A process on one GPU.
#[derive(Default)]
pub struct Hold {
    pub signs: Signs,
    pub probed_at: Option<Moment>,
    /// When the present hold began.
    pub since: Moment,
    /// Whether NVML's list has told the next three since then.
    pub is_described: bool,
    pub memory_bytes: Option<u64>,
    pub place: Place,
    pub role: Role,
    /// What the card's accounts have of it.
    pub presence: Option<Presence>,
    /// Busy time and energy of the current segment.
    pub segment: Used,
    held: Stopwatch,
    /// Held time up to the last reading of its GPU.
    held_when_read: Duration,
}

impl Hold {
    pub fn start(&mut self, now: Moment) {
        self.since = now;
        self.held.start(now);
    }

    pub fn stop(&mut self, now: Moment) {
        self.held.stop(now);
        (self.is_described, self.memory_bytes, self.presence) = (false, None, None);
    }

    pub fn held_since_last_reading(&mut self, now: Moment) -> u64 {
        let total = self.held.total(now);
        nanos(total.saturating_sub(std::mem::replace(&mut self.held_when_read, total)))
    }

    pub fn add_energy(&mut self, microjoules: u64) {
        *self.segment.energy_microjoules.get_or_insert(0) += microjoules;
    }
}

impl Process {
    pub fn new(
        id: ProcessId,
        name: String,
        workload: WorkloadRef,
        slurm_step: Option<String>,
        now: Moment,
    ) -> Self {
        Self {
            id,
            name,
            workload,
            slurm_step,
            cpus: None,
            run: None,
            gpus: BTreeMap::new(),
            had_context: false,
            exit: None,
            calls: Durations::default(),
            calls_by_kind: Vec::new(),
            peak_memory_bytes: None,
            segment_start: now,
            segment_index: 0,
        }
    }

    pub fn on(&mut self, card: CardIndex) -> &mut Hold {
        self.had_context = true;
        self.gpus.entry(card).or_default()
    }

    pub fn count_calls(&mut self, card: Option<CardIndex>, kind: CallKind, durations: Durations) {
        self.calls += durations;
        let kinds = &mut self.calls_by_kind;
        match kinds
            .iter()
            .position(|known| (known.0, known.1) == (card, kind))
        {
            Some(index) => kinds[index].2 += durations.count(),
            None if kinds.len() < MAX_CALL_KINDS => kinds.push((card, kind, durations.count())),
            None => {}
        }
    }

    pub fn holds(&self, card: CardIndex) -> bool {
        self.gpus.get(&card).is_some_and(|hold| hold.signs.any())
    }

    pub fn event(&self, card: &Card, what: Happening, at: Moment) -> Event {
        Event {
            workload: self.workload.clone(),
            names: Arc::default(),
            process: self.id,
            gpu: card.gpu.uuid.clone(),
            at,
            what,
        }
    }

    pub fn note_memory(&mut self) {
        self.peak_memory_bytes = self.peak_memory_bytes.max(self.memory_bytes());
    }

    fn memory_bytes(&self) -> Option<u64> {
        self.gpus
            .values()
            .filter_map(|hold| hold.memory_bytes)
            .reduce(u64::saturating_add)
    }

    /// The first report gives the time, and any report may give the status.
    pub fn exited(&mut self, now: Moment, status: Option<ExitStatus>) {
        let (_, known) = self.exit.get_or_insert((now, None));
        *known = known.or(status);
    }

    /// Whether it has exited, and no sample of its work can still come.
    pub fn is_fully_counted(&self, now: Moment, cards: &[Card]) -> bool {
        let Some((exit, _)) = self.exit else {
            return false;
        };
        let is_read = |&index: &CardIndex| {
            cards[index]
                .read_at
                .is_none_or(|at| at - exit >= LONGEST_SAMPLE)
        };
        now - exit >= LONGEST_WAIT || (now - exit >= SHORTEST_WAIT && self.gpus.keys().all(is_read))
    }

    pub fn due_segment(&mut self, now: Moment, cards: &[Card]) -> Option<Segment> {
        if self.exit.is_some() || now - self.segment_start < SEGMENT {
            return None;
        }
        self.segment_so_far(now, cards)
    }

    pub fn segment_so_far(&mut self, now: Moment, cards: &[Card]) -> Option<Segment> {
        let segment = self.cut(now, cards);
        // A process that has let go of its GPUs may live on for months.
        let is_news = segment.gpus.iter().any(|(_, used)| {
            !used.held.is_zero() || used.busy_nanos > Some(0) || used.energy_microjoules > Some(0)
        }) || (self.had_context && segment.calls.count() > 0);
        self.segment_index += u32::from(is_news);
        is_news.then_some(segment)
    }

    pub fn last_segment(&mut self, now: Moment, cards: &[Card]) -> Option<Segment> {
        let (end, exit) = self.exit.unwrap_or((now, None));
        self.had_context.then(|| Segment {
            is_last: true,
            exit,
            ..self.cut(end, cards)
        })
    }

    fn cut(&mut self, end: Moment, cards: &[Card]) -> Segment {
        let gpus = self.gpus.iter_mut().map(|(&index, hold)| {
            let used = Used {
                held: hold.held.lap(end),
                ..std::mem::take(&mut hold.segment)
            };
            (cards[index].gpu.uuid.clone(), used)
        });
        let gpus = gpus.collect();
        let calls_by_kind = self.calls_by_kind.drain(..).map(|(card, kind, count)| {
            (card.map(|index| cards[index].gpu.uuid.clone()), kind, count)
        });
        let calls_by_kind = calls_by_kind.collect();
        let memory_now = self.memory_bytes();
        Segment {
            workload: self.workload.clone(),
            names: Arc::default(),
            run: self.run.clone(),
            process: self.id,
            name: self.name.clone(),
            slurm_step: self.slurm_step.clone(),
            index: self.segment_index,
            start: std::mem::replace(&mut self.segment_start, end),
            end,
            gpus,
            peak_memory_bytes: std::mem::replace(&mut self.peak_memory_bytes, memory_now),
            calls: std::mem::take(&mut self.calls),
            calls_by_kind,
            is_last: false,
            exit: None,
        }
    }
}

/// Newest first.
fn with_pid(processes: &Processes, pid: u32) -> impl Iterator<Item = &Process> {
    let ids = ProcessId {
        pid,
        start_ticks: 0,
    }..=ProcessId {
        pid,
        start_ticks: u64::MAX,
    };
    processes.range(ids).rev().map(|(_, process)| process)
}

pub fn latest(processes: &Processes, pid: u32) -> Option<&Process> {
    with_pid(processes, pid).next()
}

/// The process that a row of `card` means. A pid may be reused before its last sample is read.
pub fn by_pid(processes: &Processes, pid: u32, card: CardIndex) -> Option<&Process> {
    with_pid(processes, pid)
        .find(|process| process.gpus.contains_key(&card))
        .or(latest(processes, pid))
}

/// Turns unknown into zero for the processes on `card`, once the driver says who worked.
pub fn know_busy(processes: &mut Processes, card: CardIndex) {
    for hold in processes
        .values_mut()
        .filter_map(|process| process.gpus.get_mut(&card))
    {
        hold.segment.busy_nanos.get_or_insert(0);
    }
}
