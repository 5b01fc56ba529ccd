//! OTLP's three signals, and how a request of any of them is written.

use std::io::{self, Write};

use opentelemetry_proto::tonic::{
    logs::v1::ResourceLogs, metrics::v1::ResourceMetrics, trace::v1::ResourceSpans,
};
use prost::Message;
use serde::Serialize;

/// In the order in which they are sent: the exact books first, and spans before the metrics
/// whose exemplars point at them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Logs,
    Traces,
    Metrics,
}

impl Signal {
    pub const ALL: [Self; 3] = [Self::Logs, Self::Traces, Self::Metrics];

    pub fn name(self) -> &'static str {
        match self {
            Self::Logs => "logs",
            Self::Traces => "traces",
            Self::Metrics => "metrics",
        }
    }

    pub fn grpc_method(self) -> &'static str {
        match self {
            Self::Logs => "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
            Self::Traces => "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
            Self::Metrics => "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
        }
    }
}

/// One Resource's part of a request. A request is only a list of these, so it can be written
/// part by part, and a large one is never in memory as a tree.
pub trait Part: Message + Serialize {
    const SIGNAL: Signal;
    const JSON_KEY: &'static str;
}

impl Part for ResourceLogs {
    const SIGNAL: Signal = Signal::Logs;
    const JSON_KEY: &'static str = "resourceLogs";
}

impl Part for ResourceSpans {
    const SIGNAL: Signal = Signal::Traces;
    const JSON_KEY: &'static str = "resourceSpans";
}

impl Part for ResourceMetrics {
    const SIGNAL: Signal = Signal::Metrics;
    const JSON_KEY: &'static str = "resourceMetrics";
}

/// Takes parts until `is_full` says so of what has been written.
pub fn write_json<P: Part, W: Write>(
    parts: impl Iterator<Item = P>,
    output: &mut W,
    is_full: impl Fn(&W) -> bool,
) -> io::Result<()> {
    /// opentelemetry-proto writes this in every histogram, and the collector refuses it. Quotes
    /// in a string are escaped, so it matches nowhere else.
    const NULLS: &[u8] = br#","min":null,"max":null"#;

    let mut json = Vec::new();
    write!(output, "{{\"{}\":[", P::JSON_KEY)?;
    for (index, part) in parts.enumerate() {
        if index > 0 {
            output.write_all(b",")?;
        }
        json.clear();
        serde_json::to_writer(&mut json, &part)?;
        let mut from = 0;
        for at in memchr::memmem::find_iter(&json, NULLS) {
            output.write_all(&json[from..at])?;
            from = at + NULLS.len();
        }
        output.write_all(&json[from..])?;
        if is_full(output) {
            break;
        }
    }
    output.write_all(b"]}")
}

pub fn write_protobuf<P: Part>(
    parts: impl Iterator<Item = P>,
    output: &mut Vec<u8>,
    is_full: impl Fn(&Vec<u8>) -> bool,
) {
    /// The list's field number, in all three requests.
    const PARTS_FIELD: u32 = 1;
    for part in parts {
        prost::encoding::message::encode(PARTS_FIELD, &part, output);
        if is_full(output) {
            break;
        }
    }
}

#[derive(Debug)]
pub enum Failure {
    /// The same request may work later.
    Passing {
        why: String,
        retry_after: Option<std::time::Duration>,
    },
    /// Some or all of it was refused, and must not be sent again.
    Refused { why: String },
}

impl Failure {
    pub fn passing(why: String) -> Self {
        Self::Passing {
            why,
            retry_after: None,
        }
    }
}

/// Where requests go.
pub trait Sink {
    /// Sends one request, of as many of `parts` as fit.
    async fn send<P: Part>(&mut self, parts: impl Iterator<Item = P>) -> Result<(), Failure>;
    fn target(&self, signal: Signal) -> String;
    /// What the operator can do about a failure.
    fn fix(&self, signal: Signal, why: &str) -> String;
}
