//! Reads OTLP JSON lines, the agent's or the collector's, without any of the agent's own types.

use std::{collections::BTreeMap, rc::Rc};

use gpuledger_sim::truth;
use serde_json::Value;

/// Every value as text, and a list as its values with commas between.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attributes(pub BTreeMap<String, String>);

impl Attributes {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.get(key).map(|text| text.parse().expect("a number"))
    }

    pub fn has(&self, wanted: &[(&str, &str)]) -> bool {
        wanted
            .iter()
            .all(|(key, value)| self.get(key) == Some(value))
    }

    pub fn includes(&self, other: &Self) -> bool {
        let mut pairs = other.0.iter();
        pairs.all(|(key, value)| self.0.get(key) == Some(value))
    }

    /// What tells this Resource's workload from the others.
    pub fn instance(&self) -> &str {
        self.get("service.instance.id")
            .expect("a service.instance.id")
    }

    /// Whether this Resource is that workload's.
    pub fn is(&self, workload: &truth::Workload) -> bool {
        workload
            .attributes
            .iter()
            .all(|(key, value)| self.get(key) == Some(value))
    }

    pub fn is_workload(&self) -> bool {
        self.get("gpuledger.workload.kind").is_some()
    }
}

#[derive(Clone, Debug)]
pub struct Point {
    /// All that its workload's Resource ever had.
    pub resource: Rc<Attributes>,
    /// The Resource as it was sent, which may lack names that came later.
    pub sent_with: Rc<Attributes>,
    pub name: String,
    pub attributes: Attributes,
    pub start: u64,
    pub time: u64,
    /// For a histogram, its count.
    pub value: f64,
    /// For a histogram, its sum.
    pub sum: f64,
    pub is_counter: bool,
    pub is_delta: bool,
    /// Trace and span ids.
    pub exemplars: Vec<(String, String)>,
    pub line: usize,
}

#[derive(Clone, Debug)]
pub struct Span {
    /// All that its workload's Resource ever had.
    pub resource: Rc<Attributes>,
    /// The Resource as it was sent, which may lack names that came later.
    pub sent_with: Rc<Attributes>,
    pub name: String,
    pub ids: (String, String),
    pub links: Vec<(String, String)>,
    pub start: u64,
    pub end: u64,
    pub attributes: Attributes,
    /// Their names.
    pub events: Vec<String>,
    pub is_error: bool,
    pub line: usize,
}

#[derive(Clone, Debug)]
pub struct Event {
    /// All that its workload's Resource ever had.
    pub resource: Rc<Attributes>,
    /// The Resource as it was sent, which may lack names that came later.
    pub sent_with: Rc<Attributes>,
    pub name: String,
    pub attributes: Attributes,
}

#[derive(Debug, Default)]
pub struct Telemetry {
    pub points: Vec<Point>,
    pub spans: Vec<Span>,
    pub events: Vec<Event>,
}

/// The latest point of each series of one Resource.
#[derive(Debug, Default)]
pub struct Latest<'a>(pub BTreeMap<(&'a str, &'a Attributes), &'a Point>);

impl<'a> Latest<'a> {
    pub fn points(&self, name: &str, wanted: &[(&str, &str)]) -> Vec<&'a Point> {
        self.0
            .values()
            .copied()
            .filter(|point| point.name == name && point.attributes.has(wanted))
            .collect()
    }

    /// `None` if no series matches.
    pub fn sum(&self, name: &str, wanted: &[(&str, &str)]) -> Option<f64> {
        self.points(name, wanted)
            .iter()
            .map(|point| point.value)
            .reduce(|a, b| a + b)
    }
}

pub type ByResource<'a> = BTreeMap<&'a Attributes, Latest<'a>>;

impl Telemetry {
    pub fn parse(text: &str) -> Self {
        let mut telemetry = Self::default();
        for (line, text) in text.lines().enumerate() {
            assert!(
                !text.contains("\":null"),
                "line {line} has a null, which the collector refuses"
            );
            let request: Value =
                serde_json::from_str(text).unwrap_or_else(|error| panic!("line {line}: {error}"));
            for (resource, metric) in items(&request, "resourceMetrics", "scopeMetrics", "metrics")
            {
                telemetry.points.extend(points(&resource, metric, line));
            }
            let spans = items(&request, "resourceSpans", "scopeSpans", "spans");
            telemetry.spans.extend(spans.map(|(resource, span)| {
                Span {
                    sent_with: resource.clone(),
                    resource,
                    name: text_of(&span["name"]),
                    ids: ids(span),
                    links: list(&span["links"]).map(ids).collect(),
                    start: integer(&span["startTimeUnixNano"]),
                    end: integer(&span["endTimeUnixNano"]),
                    attributes: attributes(span),
                    events: list(&span["events"])
                        .map(|event| text_of(&event["name"]))
                        .collect(),
                    is_error: span["status"]["code"] == 2,
                    line,
                }
            }));
            let events = items(&request, "resourceLogs", "scopeLogs", "logRecords");
            telemetry
                .events
                .extend(events.map(|(resource, event)| Event {
                    sent_with: resource.clone(),
                    resource,
                    name: text_of(&event["eventName"]),
                    attributes: attributes(event),
                }));
        }
        telemetry.unite_resources();
        telemetry
    }

    /// Back ends key on `service.instance.id`, so a late name makes no second workload.
    fn unite_resources(&mut self) {
        let points = self.points.iter_mut().map(|point| &mut point.resource);
        let spans = self.spans.iter_mut().map(|span| &mut span.resource);
        let events = self.events.iter_mut().map(|event| &mut event.resource);
        let mut resources: Vec<_> = points.chain(spans).chain(events).collect();
        let mut united = BTreeMap::<String, Rc<Attributes>>::new();
        for run in resources.chunk_by(|a, b| Rc::ptr_eq(a, b)) {
            let all = united.entry(run[0].instance().to_owned()).or_default();
            if !all.includes(run[0]) {
                Rc::make_mut(all).0.extend(run[0].0.clone());
            }
        }
        for resource in &mut resources {
            **resource = united[resource.instance()].clone();
        }
    }

    pub fn latest(&self) -> ByResource<'_> {
        let mut latest = ByResource::new();
        for point in &self.points {
            latest
                .entry(&point.resource)
                .or_default()
                .0
                .insert((&point.name, &point.attributes), point);
        }
        latest
    }

    pub fn host(&self) -> Latest<'_> {
        self.only(|resource| !resource.is_workload(), "the host")
    }

    pub fn workload(&self, workload: &truth::Workload) -> Latest<'_> {
        self.only(|resource| resource.is(workload), &workload.name)
    }

    fn only(&self, is_wanted: impl Fn(&Attributes) -> bool, name: &str) -> Latest<'_> {
        let mut found = self
            .latest()
            .into_iter()
            .filter(|(resource, _)| is_wanted(resource));
        let (_, latest) = found
            .next()
            .unwrap_or_else(|| panic!("{name} has no metrics"));
        assert!(found.next().is_none(), "{name} has two Resources");
        latest
    }

    /// Every value that one workload's metric had, in order.
    pub fn history(&self, workload: &truth::Workload, name: &str) -> Vec<f64> {
        let points = self
            .points
            .iter()
            .filter(|point| point.name == name && point.resource.is(workload));
        points.map(|point| point.value).collect()
    }

    pub fn spans_of(&self, workload: &truth::Workload) -> Vec<&Span> {
        self.spans
            .iter()
            .filter(|span| span.resource.is(workload))
            .collect()
    }

    /// The usage records as a reader keeps them: the latest for each run, workload and GPU.
    pub fn usage(&self) -> BTreeMap<&Attributes, Vec<&Attributes>> {
        let mut records: Vec<_> = self
            .events
            .iter()
            .filter(|event| event.name == "gpuledger.usage")
            .collect();
        records.sort_by_key(|event| {
            event
                .attributes
                .number("gpuledger.sequence")
                .expect("a sequence") as u64
        });
        let keyed = records.into_iter().map(
            |Event {
                 resource,
                 attributes,
                 ..
             }| {
                (
                    (
                        &**resource,
                        attributes.get("gpuledger.run.id").expect("a run id"),
                        attributes.get("hw.id"),
                    ),
                    attributes,
                )
            },
        );
        let mut usage: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for ((resource, ..), attributes) in keyed.collect::<BTreeMap<_, _>>() {
            usage.entry(resource).or_default().push(attributes);
        }
        usage
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn items<'a>(
    request: &'a Value,
    resources: &str,
    scopes: &'a str,
    items: &'a str,
) -> impl Iterator<Item = (Rc<Attributes>, &'a Value)> {
    list(&request[resources]).flat_map(move |part| {
        let resource = Rc::new(attributes(&part["resource"]));
        list(&part[scopes])
            .flat_map(move |scope| list(&scope[items]))
            .map(move |item| (resource.clone(), item))
    })
}

fn points(resource: &Rc<Attributes>, metric: &Value, line: usize) -> Vec<Point> {
    let kind = ["sum", "gauge", "histogram"]
        .into_iter()
        .find(|kind| metric[kind].is_object())
        .expect("a known kind");
    let data = &metric[kind];
    let point = |point: &Value| Point {
        resource: resource.clone(),
        sent_with: resource.clone(),
        name: text_of(&metric["name"]),
        attributes: attributes(point),
        start: integer(&point["startTimeUnixNano"]),
        time: integer(&point["timeUnixNano"]),
        value: match kind {
            "histogram" => integer(&point["count"]) as f64,
            _ => point["asDouble"].as_f64().unwrap_or_else(|| {
                point["asInt"]
                    .as_str()
                    .expect("a value")
                    .parse()
                    .expect("an integer")
            }),
        },
        sum: point["sum"].as_f64().unwrap_or(0.0),
        is_counter: kind == "histogram" || data["isMonotonic"] == true,
        is_delta: data["aggregationTemporality"] == 1,
        exemplars: list(&point["exemplars"]).map(ids).collect(),
        line,
    };
    // The flag says that the series has ended, and that the point has no value.
    let has_value = |point: &&Value| point["flags"] != 1;
    list(&data["dataPoints"])
        .filter(has_value)
        .map(point)
        .collect()
}

fn attributes(owner: &Value) -> Attributes {
    let pair = |attribute: &Value| (text_of(&attribute["key"]), any_value(&attribute["value"]));
    Attributes(list(&owner["attributes"]).map(pair).collect())
}

fn any_value(value: &Value) -> String {
    if let Some(array) = value.get("arrayValue") {
        return Vec::from_iter(list(&array["values"]).map(any_value)).join(",");
    }
    let only = value.as_object().and_then(|value| value.values().next());
    text_of(only.expect("a value"))
}

fn ids(owner: &Value) -> (String, String) {
    (text_of(&owner["traceId"]), text_of(&owner["spanId"]))
}

fn text_of(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

/// OTLP JSON writes 64-bit integers as strings, and may leave out a zero.
fn integer(value: &Value) -> u64 {
    if value.is_null() {
        0
    } else {
        value
            .as_str()
            .expect("an integer as a string")
            .parse()
            .expect("an integer")
    }
}
