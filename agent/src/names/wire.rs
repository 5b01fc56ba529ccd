//! One request over a Unix socket. Each has a connection of its own, so a restart needs no care.
//!
//! A reply may hold secrets, in an error's text too, so a failure is only ever one of a few words.

use std::{
    fs::File,
    io::ErrorKind,
    os::{
        fd::AsRawFd,
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::Path,
};

use bytes::{Buf, BufMut, Bytes};
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Collected, Full, Limited};
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tonic::Code;

const MAX_REPLY_BYTES: usize = 16 << 20;
/// Any user can run a socket of their own, and it describes only one container.
const MAX_USERS_REPLY_BYTES: usize = 512 << 10;
/// Whether it is compressed, and its length.
const GRPC_PREFIX_BYTES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Unreachable,
    Timeout,
    Refused,
    Nonsense,
}

impl Failure {
    pub fn word(self) -> &'static str {
        match self {
            Self::Unreachable => "unreachable",
            Self::Timeout => "timeout",
            Self::Refused => "refused",
            Self::Nonsense => "nonsense",
        }
    }
}

/// `None` if the server has no such thing, or no such method.
pub type Outcome<T> = Result<Option<T>, Failure>;

/// With `owner`, the path is that user's to change at any moment. So the file is held while it is
/// checked, and connected to through its descriptor.
async fn connect(path: &Path, owner: Option<u32>) -> Result<TokioIo<UnixStream>, Failure> {
    let connected = async {
        let Some(uid) = owner else {
            return UnixStream::connect(path).await;
        };
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
            .open(path)?;
        if !file
            .metadata()
            .is_ok_and(|file| file.file_type().is_socket() && file.uid() == uid)
        {
            return Err(ErrorKind::PermissionDenied.into());
        }
        UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd())).await
    };
    connected
        .await
        .map(TokioIo::new)
        .map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => Failure::Refused,
            _ => Failure::Unreachable,
        })
}

/// A connection makes progress only while it is polled, and ends with the exchange.
async fn beside<T>(connection: impl Future, exchange: impl Future<Output = T>) -> T {
    tokio::pin!(exchange);
    tokio::select! {
        outcome = &mut exchange => outcome,
        _ = connection => exchange.await,
    }
}

async fn collect(body: Incoming, most: usize) -> Result<Collected<Bytes>, Failure> {
    Limited::new(body, most)
        .collect()
        .await
        .or(Err(Failure::Nonsense))
}

pub async fn grpc<T: Message + Default>(
    path: &Path,
    method: &str,
    metadata: &[(&str, &str)],
    message: impl Message,
) -> Outcome<T> {
    let mut body = vec![0];
    body.put_u32(message.encoded_len() as u32);
    body.extend(message.encode_to_vec());
    let headers = [("content-type", "application/grpc"), ("te", "trailers")]
        .into_iter()
        .chain(metadata.iter().copied());
    let request = headers.fold(
        Request::post(format!("http://localhost/{method}")),
        |request, (name, value)| request.header(name, value),
    );
    let Ok(request) = request.body(Full::new(Bytes::from(body))) else {
        return Ok(None);
    };
    let handshake = conn::http2::handshake(TokioExecutor::new(), connect(path, None).await?);
    let (mut sender, connection) = handshake.await.or(Err(Failure::Nonsense))?;
    beside(connection, async {
        let (head, body) = sender
            .send_request(request)
            .await
            .or(Err(Failure::Nonsense))?
            .into_parts();
        let body = collect(body, MAX_REPLY_BYTES).await?;
        let status = body.trailers().unwrap_or(&head.headers).get("grpc-status");
        match Code::from_bytes(status.ok_or(Failure::Nonsense)?.as_bytes()) {
            Code::Ok => {}
            Code::NotFound | Code::Unimplemented => return Ok(None),
            _ => return Err(Failure::Refused),
        }
        let mut body = body.aggregate();
        if body.remaining() < GRPC_PREFIX_BYTES
            || body.get_u8() != 0
            || body.get_u32() as usize != body.remaining()
        {
            return Err(Failure::Nonsense);
        }
        T::decode(body).map(Some).or(Err(Failure::Nonsense))
    })
    .await
}

pub async fn json<T: DeserializeOwned>(
    path: &Path,
    owner: Option<u32>,
    target: &str,
) -> Outcome<T> {
    let Ok(request) = Request::get(target)
        .header(header::HOST, "localhost")
        .body(Full::<Bytes>::default())
    else {
        return Ok(None);
    };
    let (mut sender, connection) = conn::http1::handshake(connect(path, owner).await?)
        .await
        .or(Err(Failure::Nonsense))?;
    beside(connection, async {
        let response = sender
            .send_request(request)
            .await
            .or(Err(Failure::Nonsense))?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Ok(None),
            _ => return Err(Failure::Refused),
        }
        let body = collect(
            response.into_body(),
            owner.map_or(MAX_REPLY_BYTES, |_| MAX_USERS_REPLY_BYTES),
        )
        .await?
        .to_bytes();
        serde_json::from_slice(&body)
            .map(Some)
            .or(Err(Failure::Nonsense))
    })
    .await
}
