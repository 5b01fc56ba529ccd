//! The `gpuledger.unassigned_use` event, as a log record and on its span.

use std::sync::Arc;

use opentelemetry::{
    KeyValue,
    logs::{LogRecord, Severity},
    trace::{self, SpanContext},
};
use opentelemetry_proto::tonic::logs::v1::ResourceLogs;

use super::{Context, catalogue as names, usage, words::Word};
use crate::{clock::WallClock, ledger::UnassignedUse};

const NAME: &str = "gpuledger.unassigned_use";
const SCHEDULER: &str = "gpuledger.scheduler";

pub struct Event {
    pub what: UnassignedUse,
    pub clock: WallClock,
    /// `None` if its span is not sampled.
    pub span: Option<SpanContext>,
}

impl Event {
    pub fn on_span(&self) -> trace::Event {
        let UnassignedUse {
            gpu, scheduler, at, ..
        } = &self.what;
        let attributes = vec![
            KeyValue::new(names::GPU, gpu.clone()),
            KeyValue::new(SCHEDULER, scheduler.word()),
        ];
        trace::Event::new(NAME, self.clock.time(*at), attributes, 0)
    }
}

pub fn encode<'a>(
    context: &'a Context,
    events: &'a [Arc<Event>],
) -> impl Iterator<Item = ResourceLogs> + 'a {
    events.iter().flat_map(|event| {
        let UnassignedUse { workload, names: known, process, gpu, scheduler, at } = &event.what;
        let mut record = usage::log_record(context, NAME, event.clock.time(*at), Severity::Warn);
        let scheduler = scheduler.word();
        let body = format!(
            "process {} holds {gpu}, which {scheduler} has not given to its workload. Have it ask for a GPU, or keep it from the device",
            process.pid
        );
        record.set_body(body.into());
        record.add_attribute(names::GPU, gpu.to_string());
        record.add_attribute(SCHEDULER, scheduler);
        record.add_attribute("process.pid", i64::from(process.pid));
        if let Some(span) = &event.span {
            record.set_trace_context(span.trace_id(), span.span_id(), Some(span.trace_flags()));
        }
        usage::under_resource(&[record], &context.resources.workload(workload, known))
    })
}
