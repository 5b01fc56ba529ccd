//! `gpu.process` spans. Each segment is a trace of its own, linked to the one before, because
//! back ends limit how long a trace may last.

use std::{collections::HashMap, sync::Arc};

use opentelemetry::{
    Array, KeyValue, StringValue, Value,
    trace::{Link, SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceState},
};
use opentelemetry_proto::{
    tonic::trace::v1::ResourceSpans, transform::trace::tonic::group_spans_by_resource_and_scope,
};
use opentelemetry_sdk::trace::{
    IdGenerator, RandomIdGenerator, Sampler, SamplingDecision, ShouldSample, SpanData, SpanEvents,
    SpanLinks,
};

use super::{
    Context,
    catalogue::{self as names, integer},
    events::Event,
    resource, usage,
};
use crate::{
    clock::WallClock,
    identity::SLURM_STEP,
    ledger::{self, Segment, Used},
    observation::{ExitStatus, ProcessId},
};

const NAME: &str = "gpu.process";

pub struct Span {
    pub segment: Segment,
    pub context: SpanContext,
    pub clock: WallClock,
    previous: Option<SpanContext>,
    events: Vec<Arc<Event>>,
}

/// Gives segments their ids.
pub struct Tracer {
    sampler: Sampler,
    /// The latest segment of each process that will have another; the ledger bounds those.
    latest: HashMap<ProcessId, SpanContext>,
    /// The ids and events of segments that are still open. Each process with an event gets one.
    open: HashMap<ProcessId, (Option<SpanContext>, Vec<Arc<Event>>)>,
}

impl Tracer {
    pub fn new(sampler: Sampler) -> Self {
        Self {
            sampler,
            latest: HashMap::new(),
            open: HashMap::new(),
        }
    }

    /// `None` if it is not sampled.
    pub fn trace(&mut self, segment: Segment, clock: WallClock) -> Option<Span> {
        let previous = if segment.is_last {
            self.latest.remove(&segment.process)
        } else {
            self.latest.get(&segment.process).cloned()
        };
        let (context, events) = self
            .open
            .remove(&segment.process)
            .unwrap_or_else(|| (new_ids(&self.sampler), Vec::new()));
        let context = context?;
        if !segment.is_last {
            self.latest.insert(segment.process, context.clone());
        }
        Some(Span {
            segment,
            context,
            clock,
            previous,
            events,
        })
    }

    /// Ties an event to the segment of its process that is open.
    pub fn event(&mut self, what: ledger::Event, clock: WallClock) -> Arc<Event> {
        let (span, events) = self
            .open
            .entry(what.process)
            .or_insert_with(|| (new_ids(&self.sampler), Vec::new()));
        events
            .push_mut(Arc::new(Event {
                what,
                clock,
                span: span.clone(),
            }))
            .clone()
    }
}

fn new_ids(sampler: &Sampler) -> Option<SpanContext> {
    let ids = RandomIdGenerator::default();
    let trace_id = ids.new_trace_id();
    let sampling = sampler.should_sample(None, trace_id, NAME, &SpanKind::Internal, &[], &[]);
    (sampling.decision == SamplingDecision::RecordAndSample).then(|| {
        SpanContext::new(
            trace_id,
            ids.new_span_id(),
            TraceFlags::SAMPLED,
            false,
            TraceState::NONE,
        )
    })
}

pub fn encode<'a>(
    context: &'a Context,
    spans: &'a [Arc<Span>],
) -> impl Iterator<Item = ResourceSpans> + 'a {
    spans
        .chunk_by(|a, b| a.segment.workload == b.segment.workload)
        .flat_map(|spans| {
            let Segment {
                workload, names, ..
            } = &spans[spans.len() - 1].segment;
            let resource = context.resources.workload(workload, names);
            group_spans_by_resource_and_scope(
                spans.iter().map(|span| data(span)).collect(),
                &resource,
            )
        })
}

fn data(span: &Span) -> SpanData {
    let segment = &span.segment;
    let mut links = SpanLinks::default();
    links
        .links
        .extend(span.previous.clone().map(Link::with_context));
    let mut events = SpanEvents::default();
    events
        .events
        .extend(span.events.iter().map(|event| event.on_span()));
    SpanData {
        span_context: span.context.clone(),
        parent_span_id: SpanId::INVALID,
        parent_span_is_remote: false,
        span_kind: SpanKind::Internal,
        name: NAME.into(),
        start_time: span.clock.time(segment.start),
        end_time: span.clock.time(segment.end),
        attributes: attributes(segment, &span.clock),
        dropped_attributes_count: 0,
        events,
        links,
        status: match segment.exit {
            Some(ExitStatus::Code(code @ 1..)) => Status::error(format!("exited with code {code}")),
            Some(ExitStatus::Signal(signal)) => Status::error(format!("killed by signal {signal}")),
            Some(ExitStatus::Code(0)) | None => Status::Unset,
        },
        instrumentation_scope: resource::scope(),
    }
}

fn attributes(segment: &Segment, clock: &WallClock) -> Vec<KeyValue> {
    let created =
        humantime::format_rfc3339_millis(clock.process_start(segment.process.start_ticks));
    let gpus: Vec<StringValue> = segment
        .gpus
        .iter()
        .map(|(gpu, _)| gpu.clone().into())
        .collect();
    let mut attributes = vec![
        KeyValue::new("process.pid", i64::from(segment.process.pid)),
        KeyValue::new("process.creation.time", created.to_string()),
        KeyValue::new("process.executable.name", segment.name.clone()),
        KeyValue::new("gpuledger.segment", i64::from(segment.index)),
    ];
    if let [only] = &gpus[..] {
        attributes.push(KeyValue::new(names::GPU, only.clone()));
    }
    attributes.push(KeyValue::new(
        "gpuledger.gpus",
        Value::Array(Array::String(gpus)),
    ));
    attributes.extend(
        segment
            .slurm_step
            .clone()
            .map(|step| KeyValue::new(SLURM_STEP, step)),
    );
    attributes.extend(
        segment
            .run
            .iter()
            .flat_map(|run| run.iter())
            .map(|(key, value)| {
                // Ours are ranks and sizes. The tools' ids are text, even where they are all digits.
                match value.parse::<i64>() {
                    Ok(number) if key.starts_with("gpuledger.") => {
                        KeyValue::new(key.to_owned(), number)
                    }
                    _ => KeyValue::new(key.to_owned(), value.to_owned()),
                }
            }),
    );
    let used = segment
        .gpus
        .iter()
        .map(|(_, used)| *used)
        .reduce(Used::plus);
    attributes.extend(
        usage::amounts(used, segment.calls.count(), segment.calls.total).map(|(key, amount)| {
            match amount {
                usage::Amount::Integer(value) => KeyValue::new(key, value),
                usage::Amount::Real(value) => KeyValue::new(key, value),
            }
        }),
    );
    attributes.extend(
        segment
            .peak_memory_bytes
            .map(|bytes| KeyValue::new("gpuledger.memory.peak", integer(bytes))),
    );
    attributes.extend(segment.exit.map(|status| match status {
        ExitStatus::Code(code) => KeyValue::new("process.exit.code", i64::from(code)),
        ExitStatus::Signal(signal) => KeyValue::new("gpuledger.exit.signal", i64::from(signal)),
    }));
    attributes
}
