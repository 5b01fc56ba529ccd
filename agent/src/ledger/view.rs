//! What a card's books show in a snapshot, with all that is stale or unknown left out.

use super::{
    DeviceTotals, Engine, GpuUse, InstanceTotals, Ratio,
    account::{Account, Seat},
    activity::ACTIVITIES,
    card::Card,
};
use crate::observation::{Gauges, Known, Mode, Moment};

impl Card {
    pub fn totals(&self, now: Moment) -> DeviceTotals {
        let fresh = self.freshness(now);
        let instances = self.instances.iter().filter(|_| fresh.is_ok());
        let instances = instances.map(|(instance, (memory, profiler))| InstanceTotals {
            instance: instance.clone(),
            memory: *memory,
            activity: profiler.show(fresh),
        });
        let busy = fresh.and(self.busy_state);
        DeviceTotals {
            gpu: self.gpu.clone(),
            busy_nanos: self.busy.clone(),
            energy_microjoules: self.energy.clone(),
            wall_nanos: self.wall,
            mode: self.mode,
            gauges: fresh.map_or_else(Gauges::absent, |()| self.gauges.clone()),
            utilization: busy.map(|()| self.of_window(self.busy_window.closed)),
            activity: self.profiler.show(fresh),
            instances: instances.collect(),
            levels: self.vitals.levels(fresh, now),
            counts: self.vitals.counts(fresh),
            workload_busy: busy.and(self.names_workers()),
            workload_memory: fresh.and(self.list_state).and(self.listed_memory_state),
            workload_share: if self.instances.is_empty() {
                Ok(())
            } else {
                self.list_state
            },
        }
    }

    /// Under MIG there are no rows, but the list tells whose an instance is.
    fn names_workers(&self) -> Known<()> {
        if self.mode == Some(Mode::Mig) {
            self.list_state
        } else {
            self.rows_state
        }
    }

    pub fn gpu_use(&self, seat: &Seat, account: &Account, now: Moment) -> GpuUse {
        let fresh = self.freshness(now);
        let processes = account.held.holds();
        let has_rows = fresh.and(self.busy_state).and(self.rows_state).is_ok();
        let idle_for = self.read_at.and_then(|at| account.idleness.duration(at));
        let idle_for = idle_for.filter(|_| {
            (processes > 0 || account.grant.is_some()) && fresh.and(self.busy_state).is_ok()
        });
        let is_alone = || {
            self.accounts.iter().all(|(other, account)| {
                other == seat || other.place != seat.place || account.held.holds() == 0
            })
        };
        let knows_busy = fresh.and(self.busy_state).is_ok()
            && !account.busy.is_empty()
            && !account.unsure_window.closed
            && (has_rows || account.mps_clients > 0 || is_alone());

        let video = [Engine::Encoder, Engine::Decoder]
            .into_iter()
            .filter(|_| account.has_used_video);
        let engines = video
            .chain([Engine::Memory])
            .filter(|_| knows_busy && has_rows);
        let engines = engines.filter_map(|engine| {
            let nanos = account.engine_window.closed.get(&engine);
            Some((engine, self.of_window(nanos.copied().unwrap_or(0))?))
        });
        let activity = ACTIVITIES
            .into_iter()
            .filter(|_| fresh.is_ok() && account.alone_since.is_some());
        let activity =
            activity.filter_map(|activity| Some((activity, account.activity.mean(activity)?)));
        let memory_bytes = match processes {
            0 if self.mode != Some(Mode::Passthrough) => Some(0),
            _ => account.memory_bytes(),
        };
        GpuUse {
            gpu: self.gpu.uuid.clone(),
            instance: seat.place.clone(),
            busy_nanos: account.busy.clone(),
            energy_microjoules: account.energy.clone(),
            held: account.held.total(now),
            billed: account.billed(now),
            standing: None,
            has_used_unassigned: account.was_reported,
            throttle_nanos: account.throttle.clone().into_iter().collect(),
            idle_for,
            utilization: self
                .of_window(account.busy_window.closed)
                .filter(|_| knows_busy),
            engines: engines.collect(),
            activity: activity.collect(),
            memory_bytes: memory_bytes.filter(|_| fresh.and(self.list_state).is_ok()),
            processes,
            local_cpus: None,
            local_memory: None,
        }
    }

    fn of_window(&self, nanos: u64) -> Option<Ratio> {
        Ratio::new(nanos, self.window_length.closed)
    }
}
