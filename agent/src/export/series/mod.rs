//! Which series a snapshot holds, with their attributes and values.

mod agent;
mod device;
mod ports;
mod vitals;
mod workload;

use std::{borrow::Cow, sync::Arc};

use super::{
    Report,
    catalogue::{GPU, MIG_PROFILE, MIG_UUID, Metric, seconds},
};
use crate::{
    ledger::{Ratio, WorkloadTotals},
    observation::{Durations, Instance},
};

pub type Labels<'a> = Vec<(&'static str, Cow<'a, str>)>;

pub struct Series<'a> {
    pub metric: &'static Metric,
    pub labels: Labels<'a>,
    pub value: Value,
}

#[derive(Clone, Copy)]
pub enum Value {
    Integer(u64),
    Real(f64),
    Durations(Durations),
}

impl Value {
    fn seconds(nanos: u64) -> Self {
        Self::Real(seconds(nanos))
    }

    fn divided(amount: impl Into<u64>, by: f64) -> Self {
        Self::Real(amount.into() as f64 / by)
    }
}

impl From<Ratio> for Value {
    fn from(Ratio { part, whole }: Ratio) -> Self {
        Self::divided(part, whole as f64)
    }
}

#[derive(Default)]
struct List<'a>(Vec<Series<'a>>);

impl<'a> List<'a> {
    /// Returns the series, for a label that is not text to be added.
    fn add(
        &mut self,
        metric: &'static Metric,
        labels: impl IntoIterator<Item = (&'static str, &'a str)>,
        value: Value,
    ) -> &mut Series<'a> {
        let labels = labels
            .into_iter()
            .map(|(key, value)| (key, value.into()))
            .collect();
        self.0.push_mut(Series {
            metric,
            labels,
            value,
        })
    }

    /// One metric's points must be together, and each keeps its place among them.
    fn by_metric(mut self) -> Vec<Series<'a>> {
        self.0.sort_by_cached_key(|series| series.metric.name);
        self.0
    }
}

impl Series<'_> {
    fn with(&mut self, key: &'static str, value: Option<impl ToString>) -> &mut Self {
        self.labels
            .extend(value.map(|value| (key, value.to_string().into())));
        self
    }
}

fn of_instance(instance: &Instance) -> [(&'static str, &str); 2] {
    [(MIG_UUID, &instance.uuid), (MIG_PROFILE, &instance.profile)]
}

fn on_instance<'a>(
    gpu: &'a str,
    instance: &'a Option<Arc<Instance>>,
) -> impl Iterator<Item = (&'static str, &'a str)> {
    [(GPU, gpu)]
        .into_iter()
        .chain(instance.as_deref().into_iter().flat_map(of_instance))
}

pub fn of_workload(totals: &WorkloadTotals) -> Vec<Series<'_>> {
    let mut list = List::default();
    workload::add(&mut list, totals);
    list.by_metric()
}

pub fn of_host(report: &Report) -> Vec<Series<'_>> {
    let mut list = List::default();
    for totals in &report.snapshot.devices {
        device::add(&mut list, totals);
    }
    for totals in &report.snapshot.ports {
        ports::add(&mut list, totals);
    }
    agent::add(&mut list, report);
    list.by_metric()
}
