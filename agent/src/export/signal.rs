//! OTLP's three signals, and how a request of any of them is written.

use std::io::{self, Write};

use opentelemetry_proto::tonic::{logs::v1::ResourceLogs, trace::v1::ResourceSpans};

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
pub trait Part {
    const SIGNAL: Signal;
    const JSON_KEY: &'static str;
    fn write_protobuf(&self, field: u32, out: &mut Vec<u8>);
    fn write_json(&self, out: &mut Vec<u8>);
}

macro_rules! part {
    ($kind:ty, $signal:ident, $key:literal) => {
        impl Part for $kind {
            const SIGNAL: Signal = Signal::$signal;
            const JSON_KEY: &'static str = $key;

            fn write_protobuf(&self, field: u32, out: &mut Vec<u8>) {
                prost::encoding::message::encode(field, self, out);
            }

            fn write_json(&self, out: &mut Vec<u8>) {
                serde_json::to_writer(out, self).expect("memory takes any value");
            }
        }
    };
}

part!(ResourceLogs, Logs, "resourceLogs");
part!(ResourceSpans, Traces, "resourceSpans");

/// Takes parts until `is_full` says so of what has been written.
pub fn write_json<P: Part, W: Write>(
    parts: impl Iterator<Item = P>,
    output: &mut W,
    is_full: impl Fn(&W) -> bool,
) -> io::Result<()> {
    let mut json = Vec::new();
    write!(output, "{{\"{}\":[", P::JSON_KEY)?;
    for (index, part) in parts.enumerate() {
        if index > 0 {
            output.write_all(b",")?;
        }
        json.clear();
        part.write_json(&mut json);
        output.write_all(&json)?;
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
        part.write_protobuf(PARTS_FIELD, output);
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
