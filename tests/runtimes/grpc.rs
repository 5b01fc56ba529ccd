//! Enough of gRPC on a Unix socket to drive a runtime, and to be called by a kubelet.

use std::error::Error;

use bytes::Bytes;
use h2::RecvStream;
use http::{HeaderMap, Request};
use prost::Message;
use tokio::{net::UnixStream, runtime::Runtime};

pub type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

/// Whether it is compressed, and its length.
const PREFIX: usize = 5;

pub fn runtime() -> Runtime {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build().unwrap()
}

pub fn frame(message: &impl Message) -> Bytes {
    let length = u32::try_from(message.encoded_len()).unwrap().to_be_bytes();
    [&[0][..], &length, &message.encode_to_vec()]
        .concat()
        .into()
}

/// The stream's one message.
pub async fn receive<M: Message + Default>(stream: &mut RecvStream) -> Outcome<M> {
    let mut bytes = Vec::new();
    while let Some(chunk) = stream.data().await {
        let chunk = chunk?;
        stream.flow_control().release_capacity(chunk.len())?;
        bytes.extend(chunk);
    }
    Ok(M::decode(bytes.get(PREFIX..).ok_or("no message came")?)?)
}

/// `method` is like `runtime.v1.RuntimeService/Version`.
pub fn call<M: Message + Default>(
    socket: &str,
    method: &str,
    request: &impl Message,
) -> Outcome<M> {
    runtime().block_on(async {
        let (client, connection) =
            h2::client::handshake(UnixStream::connect(socket).await?).await?;
        tokio::spawn(connection);
        let head = Request::post(format!("http://localhost/{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        let (response, mut stream) = client.ready().await?.send_request(head.body(())?, false)?;
        stream.send_data(frame(request), true)?;
        let (head, mut body) = response.await?.into_parts();
        check_status(&head.headers)?;
        let reply = receive(&mut body).await;
        check_status(&body.trailers().await?.unwrap_or_default())?;
        reply
    })
}

fn check_status(headers: &HeaderMap) -> Outcome {
    match headers.get("grpc-status") {
        Some(status) if status != "0" => Err(format!("{headers:?}").into()),
        _ => Ok(()),
    }
}
