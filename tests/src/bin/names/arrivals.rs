//! Notes in which export each container first came with all its names.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Mutex,
    time::Instant,
};

use gpuledger_tests::standins::Fields;

use crate::load::Use;

/// The last three only the runtime can tell.
const NAMES: [&str; 6] = [
    "k8s.pod.name",
    "k8s.namespace.name",
    "k8s.container.name",
    "container.image.name",
    "k8s.pod.label.team",
    "gpuledger.team",
];

#[derive(Default)]
struct Arrival {
    exports_without_names: usize,
    /// What the last of those lacked.
    lacked: Vec<&'static str>,
    named_at: Option<Instant>,
}

/// By container id.
#[derive(Default)]
pub struct Arrivals(Mutex<HashMap<String, Arrival>>);

impl Arrivals {
    /// Takes an `ExportMetricsServiceRequest`.
    pub fn note(&self, body: &[u8]) {
        let (now, mut arrivals) = (Instant::now(), self.0.lock().unwrap());
        for part in Fields::of(body).messages(1) {
            let attributes = Vec::from_iter(part.message(1).messages(1));
            let find = |key| attributes.iter().find(|pair| pair.text(1) == key);
            let Some(id) = find("container.id") else {
                continue;
            };
            let arrival = arrivals.entry(id.message(2).text(1).into()).or_default();
            let lacks = Vec::from_iter(NAMES.into_iter().filter(|key| find(key).is_none()));
            if lacks.is_empty() {
                arrival.named_at.get_or_insert(now);
            } else {
                arrival.exports_without_names += 1;
                arrival.lacked = lacks;
            }
        }
    }

    /// Returns whether each container had its names in its first export or the next.
    pub fn report(&self, uses: &[Use]) -> bool {
        let arrivals = self.0.lock().unwrap();
        let (mut counts, mut delays) = ([0; 3], Vec::new());
        for (id, first_use) in uses {
            if let Some(arrival) = arrivals.get(id)
                && let Some(at) = arrival.named_at
            {
                counts[arrival.exports_without_names.min(2)] += 1;
                delays.push(at.saturating_duration_since(*first_use).as_secs_f64());
            }
        }
        let ([first, second, later], never) = (counts, uses.len() - delays.len());
        println!(
            "  named     {first} in their first export, {second} in the next, {later} later, {never} never"
        );
        delays.sort_by(f64::total_cmp);
        if let Some(most) = delays.last() {
            let median = delays[delays.len() / 2];
            println!(
                "  received  {median:.2} s after its start at the median, {most:.2} at the most"
            );
        }
        let lacked = BTreeSet::from_iter(arrivals.values().flat_map(|it| &it.lacked));
        if !lacked.is_empty() {
            println!("  late      {lacked:?}");
        }
        later + never == 0
    }
}
