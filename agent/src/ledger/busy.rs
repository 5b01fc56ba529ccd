//! Shares out a GPU's busy time. The device gives the total; its rows give only the weights.
//! Under MIG each instance gives its own total, and there are no rows.

use std::{collections::BTreeMap, time::Duration};

use super::{
    Balance, Engine, Method, Remainder,
    account::{Place, Role, Seat},
    add,
    card::Card,
    idle::Verdict,
    process::{self, Processes},
    split::{fraction, split},
    stretch::{Stretch, Tenancy},
};
use crate::observation::{Busy, InstanceReading, Mode, ProcessId, Reading, Row, nanos};

/// The driver keeps samples no longer, so of a longer stretch only the end is known.
pub const LONGEST_SAMPLED: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// With the process, where it is known.
    Workload(Seat, Option<ProcessId>),
    Nobody(Remainder),
}

/// Amounts by owner.
pub type Shares = Vec<(Owner, u64)>;

/// Nanoseconds of work by owner.
#[derive(Default)]
pub struct Work {
    pub general: Shares,
    pub video: Shares,
}

const REMAINDERS: [Remainder; 3] = [
    Remainder::NoOwner,
    Remainder::UnknownProcess,
    Remainder::Late,
];

/// A card or an instance, over one stretch.
struct Part<'a> {
    place: Place,
    busy: Busy,
    rows: Option<&'a [Row]>,
    stretch: &'a Stretch,
}

/// How a part's busy time was divided.
#[derive(Default)]
struct Division {
    measured: Shares,
    /// Such as what an MPS server did for its clients.
    guessed: Shares,
    is_exclusive: bool,
    /// Whoever is not named did no work.
    is_complete: bool,
}

pub fn attribute(
    card: &mut Card,
    reading: &Reading,
    stretch: &Stretch,
    processes: &mut Processes,
    idle_after: Duration,
) -> Work {
    let mut work = Work::default();
    for (seat, account) in &mut card.accounts {
        let is_unmeasured = |read: &InstanceReading| {
            seat.place.as_ref() == Some(&read.instance) && read.is_due() && read.busy().is_err()
        };
        if account.held.holds() > 0 && reading.instances.iter().any(is_unmeasured) {
            account
                .idleness
                .follow(Verdict::MayHaveWorked, 0, stretch.end, idle_after);
            account.unsure_window.open = true;
        }
    }
    let Ok(busy) = reading.busy else {
        return work;
    };
    card.busy
        .get_or_insert_with(|| Balance::with_remainders(&REMAINDERS));
    let whole = reading.instances.is_empty().then(|| Part {
        place: None,
        busy,
        rows: reading.rows.as_deref().ok(),
        stretch,
    });
    let instances = reading.instances.iter().filter_map(|read| {
        Some(Part {
            place: Some(read.instance.clone()),
            busy: read.busy().ok()?,
            rows: None,
            stretch,
        })
    });
    for part in whole.into_iter().chain(instances) {
        let division = part.divide(card, processes);
        let video = part.book_engines(card, processes);
        part.judge(card, &division, &video, idle_after);
        work.general.extend(part.book(card, division, processes));
        work.video.extend(video);
    }
    work
}

impl Part<'_> {
    fn has(&self, place: &Place) -> bool {
        self.place.is_none() || self.place == *place
    }

    fn tenancies(&self) -> impl Iterator<Item = &Tenancy> {
        self.stretch
            .tenancies
            .iter()
            .filter(|tenancy| self.has(&tenancy.place))
    }

    fn divide(&self, card: &Card, processes: &Processes) -> Division {
        let total = nanos(self.busy.time);
        let all_to = |owner| vec![(owner, total)];
        if self.stretch.is_late {
            return Division {
                measured: all_to(Owner::Nobody(Remainder::Late)),
                ..Division::default()
            };
        }
        let of_stopped = if card.mode == Some(Mode::VgpuHost) {
            self.of_stopped_guests(total)
        } else {
            Shares::new()
        };
        let unnamed: u64 = of_stopped.iter().map(|(_, part)| part).sum();
        let mut by_row = self.by_row(total - unnamed, |row| row.general, processes);
        by_row.guessed.extend(of_stopped);
        if !by_row.measured.is_empty()
            || !by_row.guessed.is_empty()
            || (total == 0 && self.rows.is_some())
        {
            return by_row;
        }

        // A reading's oldest sample reaches back into the stretch before, so that one counts too.
        // GPM's does not.
        let earlier = card
            .earlier_tenancies
            .iter()
            .filter(|_| self.place.is_none());
        let tenancies: Vec<_> = self
            .tenancies()
            .chain(earlier)
            .filter(|tenancy| tenancy.held_nanos > 0)
            .collect();
        let first = tenancies.first().and_then(|tenancy| tenancy.seat());
        if let Some(seat) = first.filter(|first| {
            tenancies
                .iter()
                .all(|other| other.seat().as_ref() == Some(first))
        }) {
            let mut visits = self
                .stretch
                .visits
                .iter()
                .filter(|visit| visit.seat == seat);
            let process = visits
                .next()
                .filter(|_| visits.next().is_none())
                .map(|visit| visit.id);
            // A job that ended before it was listed may have been on this instance.
            let is_unplaced = |other: &Tenancy| {
                other.place.is_none()
                    && other.held_nanos > 0
                    && other.workload.as_ref() != Some(&seat.workload)
            };
            let has_rival =
                total > 0 && self.place.is_some() && self.stretch.tenancies.iter().any(is_unplaced);
            let was_working = card
                .accounts
                .get(&seat)
                .is_some_and(|account| account.idleness.has_just_worked());
            let shares = all_to(Owner::Workload(seat, process));
            let complete = Division {
                is_complete: true,
                ..Division::default()
            };
            if !has_rival {
                return Division {
                    measured: shares,
                    is_exclusive: true,
                    ..complete
                };
            }
            if was_working {
                return Division {
                    guessed: shares,
                    ..complete
                };
            }
        }
        let guessed = self.among_mps_clients(total);
        if !guessed.is_empty() && tenancies.iter().all(|tenancy| !tenancy.is_outside_mps) {
            return Division {
                guessed,
                is_complete: true,
                ..Division::default()
            };
        }
        Division {
            measured: all_to(Owner::Nobody(Remainder::NoOwner)),
            ..Division::default()
        }
    }

    fn by_row(&self, total: u64, weight: impl Fn(&Row) -> u32, processes: &Processes) -> Division {
        let mut division = Division {
            is_complete: true,
            ..Division::default()
        };
        let rows = self.rows.into_iter().flatten();
        for (pid, part) in split(total, rows.map(|row| (row.pid, weight(row).into()))) {
            let Some(process) = process::by_pid(processes, pid, self.stretch.card) else {
                division
                    .measured
                    .push((Owner::Nobody(Remainder::UnknownProcess), part));
                continue;
            };
            let hold = process.gpus.get(&self.stretch.card);
            let is_server = hold.is_some_and(|hold| hold.role == Role::MpsServer);
            let clients = if is_server {
                self.among_mps_clients(part)
            } else {
                Shares::new()
            };
            if clients.is_empty() {
                let seat = Seat {
                    workload: process.workload.clone(),
                    place: None,
                };
                division
                    .measured
                    .push((Owner::Workload(seat, Some(process.id)), part));
            }
            division.guessed.extend(clients);
        }
        division
    }

    /// A vGPU that has gone has no row, so the work that no row explains is taken to be its.
    fn of_stopped_guests(&self, total: u64) -> Shares {
        let rows = self.rows.unwrap_or_default();
        let stopped = self
            .stretch
            .visits
            .iter()
            .filter(|visit| visit.has_exited && rows.iter().all(|row| row.pid != visit.id.pid));
        let weights = stopped.map(|visit| {
            (
                Owner::Workload(visit.seat.clone(), Some(visit.id)),
                visit.held_nanos.max(1),
            )
        });
        let explained = fraction(
            nanos(self.busy.window),
            rows.iter().map(|row| u64::from(row.general)).sum(),
            100,
        );
        split(total.saturating_sub(explained), weights)
    }

    /// The driver tells nothing of a client's work, so only the time that it was there is left.
    fn among_mps_clients(&self, amount: u64) -> Shares {
        let clients = self
            .stretch
            .visits
            .iter()
            .filter(|visit| visit.role == Role::MpsClient && self.has(&visit.seat.place));
        // The last work of a client that has just exited is in a later sample.
        let weights = clients.map(|visit| {
            (
                Owner::Workload(visit.seat.clone(), Some(visit.id)),
                visit.held_nanos.max(visit.has_exited.into()),
            )
        });
        split(amount, weights)
    }

    /// These engines have no total of their own, so the rows are taken as they are.
    /// Returns the work of the video engines.
    fn book_engines(&self, card: &mut Card, processes: &Processes) -> Shares {
        let mut video = Shares::new();
        let Some(rows) = self.rows.filter(|_| !self.stretch.is_late) else {
            return video;
        };
        for engine in [Engine::Memory, Engine::Encoder, Engine::Decoder] {
            let percent = |row: &Row| match engine {
                Engine::Memory => row.memory,
                Engine::Encoder => row.encoder,
                Engine::Decoder => row.decoder,
            };
            let sum = rows.iter().map(|row| u64::from(percent(row))).sum();
            let division = self.by_row(
                fraction(nanos(self.busy.window), sum, 100),
                percent,
                processes,
            );
            for (owner, part) in division.measured.into_iter().chain(division.guessed) {
                if let Owner::Workload(seat, _) = &owner {
                    let account = card.account(seat);
                    add(&mut account.engine_window.open, engine, part);
                    account.has_used_video |= engine != Engine::Memory;
                }
                video.extend((engine != Engine::Memory).then_some((owner, part)));
            }
        }
        video
    }

    fn judge(&self, card: &mut Card, division: &Division, video: &Shares, idle_after: Duration) {
        let end = self.stretch.end;
        let has_gap = card
            .busy_read_at
            .is_some_and(|last| end - last > LONGEST_SAMPLED);
        let knows_video =
            (self.rows.is_some() && !self.stretch.is_late) || !card.vitals.uses_video();
        let others =
            if (division.is_complete || self.busy.time.is_zero()) && knows_video && !has_gap {
                Verdict::Rested
            } else {
                Verdict::MayHaveWorked
            };
        let mut verdicts: BTreeMap<Seat, (Verdict, u64)> = self
            .tenancies()
            .filter_map(|tenancy| {
                let verdict = if tenancy.held_nanos == 0 {
                    Verdict::Rested
                } else {
                    others
                };
                Some((tenancy.seat()?, (verdict, tenancy.held_nanos)))
            })
            .collect();
        let clients: Vec<_> = workers(&division.guessed).collect();
        let of_clients = if clients.iter().all(|seat| *seat == clients[0]) {
            Verdict::Worked
        } else {
            Verdict::MayHaveWorked
        };
        // An MPS server works for as long as its clients do.
        let servers = self.stretch.visits.iter().filter(|visit| {
            visit.role == Role::MpsServer && self.has(&visit.seat.place) && !clients.is_empty()
        });
        let guessed = clients
            .iter()
            .copied()
            .chain(servers.map(|visit| &visit.seat))
            .map(|seat| (seat, of_clients));
        let measured = workers(&division.measured)
            .chain(workers(video))
            .map(|seat| (seat, Verdict::Worked));
        for (seat, verdict) in guessed.chain(measured) {
            verdicts.insert(seat.clone(), (verdict, 0));
        }
        // The first reading is of no time at all.
        if card.busy_read_at.is_some() {
            for (seat, (verdict, held_nanos)) in verdicts {
                if let Some(account) = card.accounts.get_mut(&seat) {
                    account
                        .idleness
                        .follow(verdict, held_nanos, end, idle_after);
                }
            }
        }
    }

    fn book(&self, card: &mut Card, division: Division, processes: &mut Processes) -> Shares {
        let method = match division {
            _ if self.busy.estimated => Method::Estimated,
            Division {
                is_exclusive: true, ..
            } => Method::Exclusive,
            _ => Method::Sampled,
        };
        // A holder that no row names did no work, but only if the driver gives rows.
        let has_rows = self.rows.is_some() && division.is_complete;
        let known = self
            .tenancies()
            .filter(|tenancy| has_rows || tenancy.held_nanos == 0);
        for seat in known.filter_map(Tenancy::seat) {
            let account = card.account(&seat);
            if account.busy.is_empty() {
                let is_client = account.mps_clients > 0;
                add(
                    &mut account.busy,
                    if is_client { Method::Estimated } else { method },
                    0,
                );
            }
        }
        if has_rows {
            process::know_busy(processes, self.stretch.card);
        }

        if !division.is_complete && !self.busy.time.is_zero() {
            for seat in self
                .tenancies()
                .filter(|tenancy| tenancy.held_nanos > 0)
                .filter_map(Tenancy::seat)
            {
                card.account(&seat).unsure_window.open = true;
            }
        }

        let mut balance = card.busy.take().unwrap_or_default();
        for (shares, method) in [
            (&division.measured, method),
            (&division.guessed, Method::Estimated),
        ] {
            for (owner, part) in shares {
                balance.total += part;
                card.busy_window.open += part;
                match owner {
                    Owner::Nobody(why) => add(&mut balance.unattributed, *why, *part),
                    Owner::Workload(seat, id) => {
                        let account = card.account(seat);
                        add(&mut account.busy, method, *part);
                        account.busy_window.open += part;
                        if let Some(process) = id.and_then(|id| processes.get_mut(&id)) {
                            *process
                                .on(self.stretch.card)
                                .segment
                                .busy_nanos
                                .get_or_insert(0) += part;
                        }
                    }
                }
            }
        }
        card.busy = Some(balance);
        [division.measured, division.guessed].concat()
    }
}

fn workers(shares: &Shares) -> impl Iterator<Item = &Seat> {
    shares.iter().filter_map(|share| match share {
        (Owner::Workload(seat, _), 1..) => Some(seat),
        _ => None,
    })
}
