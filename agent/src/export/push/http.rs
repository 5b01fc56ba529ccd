//! One request over OTLP/HTTP.

use std::{
    io::Write,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use opentelemetry_otlp::Protocol;
use prost::Message;
use serde_json::Value;

use super::{
    Client, MAX_RESPONSE_BYTES, PartialSuccess, Response, USER_AGENT, refused, root_cause,
};
use crate::export::{settings::Endpoint, signal::Failure};

pub async fn send(
    client: &Client,
    endpoint: &Endpoint,
    mut body: Vec<u8>,
) -> Result<Response, Failure> {
    let is_json = endpoint.protocol == Protocol::HttpJson;
    let mut headers =
        HeaderMap::from_iter([(header::USER_AGENT, HeaderValue::from_static(USER_AGENT))]);
    headers.extend(endpoint.headers.clone());
    let content_type = if is_json {
        "application/json"
    } else {
        "application/x-protobuf"
    };
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    if endpoint.gzip {
        headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        body = encoder
            .write_all(&body)
            .and_then(|()| encoder.finish())
            .expect("writing to memory cannot fail");
    }
    let mut request = Request::new(tonic::body::Body::new(Full::new(Bytes::from(body))));
    *request.method_mut() = Method::POST;
    *request.uri_mut() = endpoint.uri.clone();
    *request.headers_mut() = headers;

    let response = client
        .request(request)
        .await
        .map_err(|error| Failure::passing(root_cause(&error)))?;
    let (head, body) = response.into_parts();
    let why = format!("HTTP {}", head.status);
    match head.status {
        StatusCode::TOO_MANY_REQUESTS
        | StatusCode::BAD_GATEWAY
        | StatusCode::SERVICE_UNAVAILABLE
        | StatusCode::GATEWAY_TIMEOUT => {
            return Err(Failure::Passing {
                why,
                retry_after: retry_after(&head.headers),
            });
        }
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            return Err(refused(&format!(
                "{why}; credentials go in OTEL_EXPORTER_OTLP_HEADERS"
            )));
        }
        status if !status.is_success() => return Err(refused(&why)),
        _ => {}
    }
    if head
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|given| given.as_bytes().starts_with(b"text/html"))
    {
        return Err(refused("the answer is a web page"));
    }
    // The status has said that the data arrived, so a body that can't be read changes nothing.
    let body = Limited::new(body, MAX_RESPONSE_BYTES)
        .collect()
        .await
        .unwrap_or_default()
        .to_bytes();
    Ok(if is_json {
        Response {
            partial_success: json_partial_success(&body),
        }
    } else {
        Response::decode(body).unwrap_or_default()
    })
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?;
    let by_date = || {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(SystemTime::now())
            .ok()
    };
    text.parse().ok().map(Duration::from_secs).or_else(by_date)
}

fn json_partial_success(body: &[u8]) -> Option<PartialSuccess> {
    let response: Value = serde_json::from_slice(body).ok()?;
    let partial = response.get("partialSuccess")?.as_object()?;
    let (_, rejected) = partial
        .iter()
        .find(|(key, _)| key.starts_with("rejected"))?;
    Some(PartialSuccess {
        rejected: rejected
            .as_i64()
            .or_else(|| rejected.as_str()?.parse().ok())?,
        message: partial
            .get("errorMessage")
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned(),
    })
}
