//! Events, as log records and on their spans.

use std::sync::Arc;

use opentelemetry::{
    KeyValue, Value,
    logs::{LogRecord, Severity},
    trace::{self, SpanContext},
};
use opentelemetry_proto::tonic::logs::v1::ResourceLogs;

use super::{
    Context,
    catalogue::{GPU, integer},
    usage,
    words::Word,
};
use crate::{
    clock::WallClock,
    ledger::{self, Happening},
};

pub struct Event {
    pub what: ledger::Event,
    pub clock: WallClock,
    /// `None` if its span is not sampled.
    pub span: Option<SpanContext>,
}

impl Event {
    /// Its name, a sentence to act on, and its attributes.
    fn describe(&self) -> (&'static str, String, Vec<KeyValue>) {
        let (gpu, pid) = (&self.what.gpu, self.what.process.pid);
        let (name, sentence, mut attributes) = match self.what.what {
            Happening::UnassignedUse(scheduler) => (
                "gpuledger.unassigned_use",
                format!(
                    "process {pid} holds {gpu}, which {} has not given to its workload. Have it ask for a GPU, or keep it from the device",
                    scheduler.word()
                ),
                vec![KeyValue::new("gpuledger.scheduler", scheduler.word())],
            ),
            Happening::DegradedLink { width, max_width } => (
                "gpuledger.device.link_degraded",
                format!(
                    "{gpu} works over {width} of its {max_width} PCIe lanes, so copies to and from it are slower. Check its seating and its riser"
                ),
                vec![
                    KeyValue::new("gpuledger.device.pcie.width", integer(width)),
                    KeyValue::new("gpuledger.device.pcie.max_width", integer(max_width)),
                ],
            ),
        };
        attributes.extend([
            KeyValue::new(GPU, gpu.clone()),
            KeyValue::new("process.pid", i64::from(pid)),
        ]);
        (name, sentence, attributes)
    }

    pub fn on_span(&self) -> trace::Event {
        let (name, _, attributes) = self.describe();
        trace::Event::new(name, self.clock.time(self.what.at), attributes, 0)
    }
}

pub fn encode<'a>(
    context: &'a Context,
    events: &'a [Arc<Event>],
) -> impl Iterator<Item = ResourceLogs> + 'a {
    events.iter().flat_map(|event| {
        let (name, sentence, attributes) = event.describe();
        let mut record = usage::log_record(
            context,
            name,
            event.clock.time(event.what.at),
            Severity::Warn,
        );
        record.set_body(sentence.into());
        for KeyValue { key, value, .. } in attributes {
            match value {
                Value::I64(number) => record.add_attribute(key, number),
                text => record.add_attribute(key, text.to_string()),
            }
        }
        if let Some(span) = &event.span {
            record.set_trace_context(span.trace_id(), span.span_id(), Some(span.trace_flags()));
        }
        usage::under_resource(
            &[record],
            &context
                .resources
                .workload(&event.what.workload, &event.what.names),
        )
    })
}
