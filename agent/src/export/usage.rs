//! The `gpuledger.usage` event: a workload's exact totals so far.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use opentelemetry::logs::{AnyValue, LogRecord, Logger, LoggerProvider, Severity};
use opentelemetry_proto::{
    tonic::logs::v1::ResourceLogs,
    transform::{
        common::tonic::ResourceAttributesWithSchema, logs::tonic::group_logs_by_resource_and_scope,
    },
};
use opentelemetry_sdk::{
    Resource,
    logs::{LogBatch, SdkLogRecord, SdkLogger, SdkLoggerProvider},
};

use super::{
    Context,
    catalogue::{self as names, byte_seconds, integer, joules, seconds},
    resource,
};
use crate::{
    clock::WallClock,
    ledger::{Billed, Usage, UsageAmounts, Used},
};

const NAME: &str = "gpuledger.usage";

pub struct Record {
    pub usage: Usage,
    pub clock: WallClock,
}

pub enum Amount {
    Integer(i64),
    Real(f64),
}

/// Totals under the names of their metrics, as records and spans carry them. What is unknown is
/// left out; with no call counted, nothing says that the probes were there to count.
pub fn amounts(
    used: Option<Used>,
    calls: u64,
    call_time: Duration,
) -> impl Iterator<Item = (&'static str, Amount)> {
    let amounts = [
        (
            names::HELD_TIME,
            used.map(|used| Amount::Real(used.held.as_secs_f64())),
        ),
        (
            names::BUSY_TIME,
            used.and_then(|used| used.busy_nanos)
                .map(seconds)
                .map(Amount::Real),
        ),
        (
            names::ENERGY,
            used.and_then(|used| used.energy_microjoules)
                .map(joules)
                .map(Amount::Real),
        ),
        (
            names::DRIVER_CALLS,
            (calls > 0).then(|| Amount::Integer(integer(calls))),
        ),
        (
            names::DRIVER_DURATION,
            (calls > 0).then_some(Amount::Real(call_time.as_secs_f64())),
        ),
    ];
    amounts
        .into_iter()
        .filter_map(|(metric, amount)| Some((metric.name, amount?)))
}

fn billed_amounts(billed: Billed) -> impl Iterator<Item = (&'static str, Amount)> {
    let amounts = [
        (names::SHARE_TIME, Some(seconds(billed.share_nanos))),
        (names::ASSIGNED_TIME, billed.assigned_nanos.map(seconds)),
        (names::IDLE_TIME, billed.idle_nanos.map(seconds)),
        (
            names::MEMORY_TIME,
            billed.memory_kibibyte_seconds.map(byte_seconds),
        ),
    ];
    amounts
        .into_iter()
        .filter_map(|(metric, amount)| Some((metric.name, Amount::Real(amount?))))
}

/// The SDK makes log records only through a logger. This one has nowhere to send them.
pub fn record_maker() -> SdkLogger {
    SdkLoggerProvider::builder()
        .with_resource(Resource::builder_empty().build())
        .build()
        .logger(NAME)
}

pub fn encode<'a>(
    context: &'a Context,
    records: &'a [Arc<Record>],
) -> impl Iterator<Item = ResourceLogs> + 'a {
    records
        .chunk_by(|a, b| a.usage.workload == b.usage.workload)
        .flat_map(|records| {
            let events: Vec<_> = records
                .iter()
                .map(|record| event(context, record))
                .collect();
            let Usage {
                workload, names, ..
            } = &records[records.len() - 1].usage;
            under_resource(&events, &context.resources.workload(workload, names))
        })
}

pub fn under_resource(
    events: &[SdkLogRecord],
    resource: &ResourceAttributesWithSchema,
) -> Vec<ResourceLogs> {
    let scope = resource::scope();
    let scoped: Vec<_> = events.iter().map(|event| (event, &scope)).collect();
    group_logs_by_resource_and_scope(&LogBatch::new(&scoped), resource)
}

pub fn log_record(
    context: &Context,
    name: &'static str,
    time: SystemTime,
    severity: Severity,
) -> SdkLogRecord {
    let mut event = context.record_maker.create_log_record();
    event.set_event_name(name);
    event.set_timestamp(time);
    event.set_observed_timestamp(time);
    event.set_severity_number(severity);
    event
}

fn event(context: &Context, Record { usage, clock }: &Record) -> SdkLogRecord {
    let UsageAmounts {
        used,
        billed,
        calls,
        call_time,
    } = usage.amounts;
    let mut event = log_record(context, NAME, clock.time(usage.at), Severity::Info);
    event.set_body(match (&usage.gpu, used) {
        (Some(gpu), Some(used)) => {
            format!("held {gpu} for {:.3} s", used.held.as_secs_f64()).into()
        }
        _ => format!("made {calls} driver calls").into(),
    });
    event.add_attribute("gpuledger.run.id", context.run_id.clone());
    event.add_attribute("gpuledger.sequence", integer(usage.sequence));
    event.add_attribute(
        "gpuledger.usage.since",
        humantime::format_rfc3339_millis(context.first_clock.time(usage.since)).to_string(),
    );
    event.add_attribute("gpuledger.usage.ended", usage.ended);
    event.add_attributes(usage.gpu.as_deref().map(|gpu| (names::GPU, gpu.to_owned())));
    event.add_attributes(
        amounts(used, calls, call_time)
            .chain(used.iter().flat_map(|_| billed_amounts(billed)))
            .map(|(key, amount)| match amount {
                Amount::Integer(value) => (key, AnyValue::Int(value)),
                Amount::Real(value) => (key, AnyValue::Double(value)),
            }),
    );
    event
}
