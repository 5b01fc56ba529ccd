//! One request over OTLP/gRPC.

use std::error::Error;

use bytes::BufMut;
use http::{HeaderValue, header, uri::PathAndQuery};
use prost::Message;
use tonic::{
    Code, Request, Status,
    client::Grpc,
    codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder},
    metadata::MetadataMap,
};
use tonic_types::StatusExt;

use super::{Client, MAX_RESPONSE_BYTES, Response, USER_AGENT, refused, root_cause};
use crate::{
    export::{
        settings::Endpoint,
        signal::{Failure, Signal},
    },
    identity::printable,
};

pub async fn send(
    client: &Client,
    endpoint: &Endpoint,
    signal: Signal,
    body: Vec<u8>,
) -> Result<Response, Failure> {
    let mut grpc = Grpc::with_origin(client.clone(), endpoint.uri.clone())
        .max_decoding_message_size(MAX_RESPONSE_BYTES);
    if endpoint.gzip {
        grpc = grpc
            .send_compressed(CompressionEncoding::Gzip)
            .accept_compressed(CompressionEncoding::Gzip);
    }
    let mut headers = endpoint.headers.clone();
    headers
        .entry(header::USER_AGENT)
        .or_insert(HeaderValue::from_static(USER_AGENT));
    let mut request = Request::new(body);
    *request.metadata_mut() = MetadataMap::from_headers(headers);
    grpc.ready()
        .await
        .map_err(|error| Failure::passing(root_cause(&error)))?;
    let response = grpc
        .unary(
            request,
            PathAndQuery::from_static(signal.grpc_method()),
            Encoded,
        )
        .await;
    response
        .map(tonic::Response::into_inner)
        .map_err(|status| failure(&status))
}

fn failure(status: &Status) -> Failure {
    // Such a status was made here, from a failure of the connection.
    if let Some(cause) = status.source() {
        return Failure::passing(root_cause(cause));
    }
    let why = format!("gRPC {:?}: {}", status.code(), status.message());
    let retry_after = status
        .get_details_retry_info()
        .and_then(|info| info.retry_delay);
    match status.code() {
        Code::Unauthenticated | Code::PermissionDenied => refused(&format!(
            "gRPC {:?}; credentials go in OTEL_EXPORTER_OTLP_HEADERS",
            status.code()
        )),
        Code::ResourceExhausted if retry_after.is_none() => refused(&why),
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::ResourceExhausted
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss => Failure::Passing {
            why: printable(&why),
            retry_after,
        },
        _ => refused(&why),
    }
}

/// The codec of a request that is protobuf already.
struct Encoded;

impl Codec for Encoded {
    type Encode = Vec<u8>;
    type Decode = Response;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, request: Vec<u8>, output: &mut EncodeBuf<'_>) -> Result<(), Status> {
        output.put_slice(&request);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Response;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<Response>, Status> {
        Response::decode(input)
            .map(Some)
            .map_err(|error| Status::internal(error.to_string()))
    }
}
