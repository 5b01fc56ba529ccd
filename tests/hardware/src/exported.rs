//! What the agent exported about the card.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use gpuledger_tests::Telemetry;
use gpuledger_tests::telemetry::Point;

use crate::cgroups::Cgroup;
use crate::nvml::Micros;

pub struct Exported<'a> {
    pub telemetry: &'a Telemetry,
    pub uuid: &'a str,
}

impl Exported<'_> {
    /// Those of one cgroup's workload, or with `None` the host's.
    fn points(&self, owner: Option<&Cgroup>, name: &str) -> impl Iterator<Item = &Point> {
        self.telemetry.points.iter().filter(move |point| {
            let is_owners = match owner {
                Some(cgroup) => point
                    .resource
                    .has(&[("container.id", &cgroup.container_id)]),
                None => !point.resource.is_workload(),
            };
            point.name == name
                && is_owners
                && point.attributes.get("hw.id") == Some(self.uuid)
                // Where a metric has several engines or sensors, nvidia-smi's figure is for these.
                && matches!(point.attributes.get("hw.gpu.task"), None | Some("general"))
                && point.attributes.get("hw.sensor_location") != Some("memory")
        })
    }

    /// How much a counter rose between two exports. One that starts again is a new series.
    pub fn increase(
        &self,
        owner: Option<&Cgroup>,
        name: &str,
        from: Micros,
        until: Micros,
    ) -> Option<f64> {
        let mut series = BTreeMap::new();
        for point in self
            .points(owner, name)
            .filter(|point| point.time / 1000 <= until)
        {
            let (before, after) = series
                .entry((&point.attributes, point.start))
                .or_insert((0.0, 0.0));
            *after = point.value;
            if point.time / 1000 <= from {
                *before = point.value;
            }
        }
        series
            .values()
            .map(|(before, after)| after - before)
            .reduce(|a, b| a + b)
    }

    pub fn median(
        &self,
        owner: Option<&Cgroup>,
        name: &str,
        times: &RangeInclusive<Micros>,
    ) -> Option<f64> {
        let points = self
            .points(owner, name)
            .filter(|point| times.contains(&(point.time / 1000)));
        median(points.map(|point| point.value))
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
