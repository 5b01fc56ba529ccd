//! Sends requests to OTLP endpoints, over gRPC or HTTP.

mod grpc;
mod http;

use std::{collections::BTreeMap, error::Error};

use anyhow::Result;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioExecutor};
use opentelemetry_otlp::Protocol;
use prost::Message;
use tokio::time::timeout;

use super::{
    settings::Endpoint,
    signal::{self, Failure, Part, Signal, Sink},
    tls,
};
use crate::identity::printable;

/// One more Resource may follow, and servers refuse more than 4 MiB.
const FULL_REQUEST_BYTES: usize = 3 << 20;
const MAX_RESPONSE_BYTES: usize = 64 << 10;
const USER_AGENT: &str = concat!("gpuledger/", env!("CARGO_PKG_VERSION"));

type Client = hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, tonic::body::Body>;

pub struct Push(BTreeMap<Signal, (Endpoint, Client)>);

/// The three signals' responses have this one shape on the wire.
#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = "1")]
    partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
struct PartialSuccess {
    #[prost(int64, tag = "1")]
    rejected: i64,
    #[prost(string, tag = "2")]
    message: String,
}

impl Push {
    pub fn new(endpoints: BTreeMap<Signal, Endpoint>) -> Result<Self> {
        let with_client = |(signal, endpoint): (Signal, Endpoint)| {
            let mut tcp = HttpConnector::new();
            tcp.enforce_http(false);
            tcp.set_nodelay(true);
            let is_grpc = endpoint.protocol == Protocol::Grpc;
            let tls = HttpsConnectorBuilder::new()
                .with_tls_config(tls::configuration(&endpoint)?)
                .https_or_http();
            let connector = if is_grpc {
                tls.enable_http2().wrap_connector(tcp)
            } else {
                tls.enable_http1().wrap_connector(tcp)
            };
            let mut builder = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
            if is_grpc {
                // Without pings, a connection whose peer has vanished is used for many minutes.
                builder
                    .timer(hyper_util::rt::TokioTimer::new())
                    .http2_keep_alive_interval(std::time::Duration::from_secs(300));
            }
            Ok((
                signal,
                (endpoint, builder.http2_only(is_grpc).build(connector)),
            ))
        };
        endpoints
            .into_iter()
            .map(with_client)
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn signals(&self) -> Vec<Signal> {
        self.0.keys().copied().collect()
    }
}

impl Sink for Push {
    async fn send<P: Part>(&mut self, parts: impl Iterator<Item = P>) -> Result<(), Failure> {
        let (endpoint, client) = &self.0[&P::SIGNAL];
        let mut body = Vec::new();
        let is_full = |body: &Vec<u8>| body.len() >= FULL_REQUEST_BYTES;
        if endpoint.protocol == Protocol::HttpJson {
            signal::write_json(parts, &mut body, is_full)
                .map_err(|error| refused(&error.to_string()))?;
        } else {
            signal::write_protobuf(parts, &mut body, is_full);
        }
        let exchange = async {
            match endpoint.protocol {
                Protocol::Grpc => grpc::send(client, endpoint, P::SIGNAL, body).await,
                _ => http::send(client, endpoint, body).await,
            }
        };
        let timed_out =
            |_| Failure::passing(format!("no answer in {} ms", endpoint.timeout.as_millis()));
        match timeout(endpoint.timeout, exchange)
            .await
            .map_err(timed_out)??
            .partial_success
        {
            Some(PartialSuccess {
                rejected: rejected @ 1..,
                message,
            }) => Err(refused(&format!(
                "{rejected} items were rejected: {message}"
            ))),
            _ => Ok(()),
        }
    }

    /// Without the query, which may hold a token.
    fn target(&self, signal: Signal) -> String {
        let uri = &self.0[&signal].0.uri;
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        format!(
            "{}://{authority}{}",
            uri.scheme_str().unwrap_or_default(),
            uri.path().trim_end_matches('/')
        )
    }

    fn fix(&self, signal: Signal, why: &str) -> String {
        if why.to_ascii_lowercase().contains("certificate") {
            return "Check OTEL_EXPORTER_OTLP_CERTIFICATE, and the client certificate if the collector wants one".to_owned();
        }
        let (endpoint, _) = &self.0[&signal];
        let (ours, other) = match endpoint.protocol {
            Protocol::Grpc => ("gRPC (port 4317 as a rule)", "http/protobuf"),
            _ => ("HTTP (port 4318 as a rule)", "grpc"),
        };
        format!(
            "Check that {} names a collector that takes OTLP {} over {ours}, or set OTEL_EXPORTER_OTLP_PROTOCOL={other}",
            endpoint.variable,
            signal.name(),
        )
    }
}

/// The text may be the server's.
fn refused(why: &str) -> Failure {
    Failure::Refused {
        why: printable(why),
    }
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&cause| cause.source());
    printable(&causes.last().unwrap_or(error).to_string())
}
