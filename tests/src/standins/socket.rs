//! A server on a Unix socket, for gRPC or HTTP/1.1, that can misbehave.

use std::{
    error::Error,
    fs,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

use bytes::Bytes;
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, HeaderValue, Response};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::oneshot,
};

use super::{
    SECRET,
    protobuf::{Fields, Message},
};

/// One more than the 16 MiB that the manual allows an answer.
const OVERSIZE: usize = 17 << 20;

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mood {
    Well,
    /// Answers after this long.
    Slow(Duration),
    /// Answers with an error that holds the secret.
    Refusing,
    /// Keeps to the transport, but its answers can't be decoded.
    Garbled,
    /// Speaks another protocol altogether.
    Babbling,
    /// Its answers are right, but padded beyond reason.
    Oversize,
}

/// gRPC's status codes.
#[derive(Clone, Copy)]
pub(super) enum Status {
    NotFound = 5,
    PermissionDenied = 7,
    FailedPrecondition = 9,
    Unimplemented = 12,
}

pub(super) struct Call<'a> {
    /// Such as `/v1.PodResourcesLister/List`.
    pub method: &'a str,
    pub headers: &'a HeaderMap,
    pub request: Fields<'a>,
}

pub(super) type Reply = Result<Message, Status>;

struct Shared {
    mood: Mutex<Mood>,
    requests: Mutex<Vec<String>>,
}

impl Shared {
    fn mood(&self) -> Mood {
        *self.mood.lock().unwrap()
    }

    /// Notes a request, and returns when it is to be answered. A new mood ends the wait.
    async fn admit(&self, request: &str) -> Mood {
        self.requests.lock().unwrap().push(request.to_owned());
        let start = tokio::time::Instant::now();
        while matches!(self.mood(), Mood::Slow(delay) if start.elapsed() < delay) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        self.mood()
    }
}

/// Dropping it cuts all connections and leaves the file behind, as a crash does.
pub struct Socket {
    shared: Arc<Shared>,
    path: PathBuf,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Socket {
    pub fn set(&self, mood: Mood) {
        *self.shared.mood.lock().unwrap() = mood;
    }

    /// gRPC's methods, or HTTP's methods and targets, in the order in which they came.
    pub fn requests(&self) -> Vec<String> {
        self.shared.requests.lock().unwrap().clone()
    }

    /// Stops as a service does, and takes the file along.
    pub fn shut_down(self) {
        fs::remove_file(&self.path).expect("the socket is there");
    }

    pub(super) fn grpc(
        path: &Path,
        answer: impl Fn(Call) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let answer = Arc::new(answer);
        Self::listen(path, move |stream, shared| {
            let answer = answer.clone();
            async move {
                let mut connection = h2::server::handshake(stream).await?;
                while let Some(call) = connection.accept().await {
                    let (request, respond) = call?;
                    if shared.mood() == Mood::Babbling {
                        break;
                    }
                    let (shared, answer) = (shared.clone(), answer.clone());
                    tokio::spawn(
                        async move { answer_grpc(request, respond, &shared, &*answer).await },
                    );
                }
                Ok(())
            }
        })
    }

    /// `answer` turns a method and target into a status and JSON.
    pub(super) fn http(
        path: &Path,
        answer: impl Fn(&str) -> (u16, String) + Send + Sync + 'static,
    ) -> Self {
        let answer = Arc::new(answer);
        Self::listen(path, move |stream, shared| {
            let answer = answer.clone();
            async move { answer_http(stream, &shared, &*answer).await }
        })
    }

    fn listen<F: Future<Output = Outcome> + Send + 'static>(
        path: &Path,
        serve: impl Fn(UnixStream, Arc<Shared>) -> F + Send + 'static,
    ) -> Self {
        fs::create_dir_all(path.parent().expect("a directory")).expect("a directory");
        // There is one only after a crash.
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path).expect("the socket can be made");
        listener.set_nonblocking(true).expect("it is a socket");
        let shared = Arc::new(Shared {
            mood: Mutex::new(Mood::Well),
            requests: Mutex::default(),
        });
        let theirs = shared.clone();
        let accept = async move {
            let listener = tokio::net::UnixListener::from_std(listener).expect("it is a socket");
            while let Ok((mut stream, _)) = listener.accept().await {
                if theirs.mood() == Mood::Babbling {
                    let greeting = format!("220 {SECRET} ESMTP\r\n\r\n").repeat(20);
                    // The client may have gone.
                    let _ = stream.write_all(greeting.as_bytes()).await;
                    tokio::spawn(async move {
                        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
                    });
                } else {
                    tokio::spawn(serve(stream, theirs.clone()));
                }
            }
        };
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || {
            let mut builder = tokio::runtime::Builder::new_current_thread();
            let runtime = builder.enable_all().build().expect("a runtime");
            runtime.spawn(accept);
            // It ends by the sender's drop.
            let _ = runtime.block_on(stopped);
        });
        Self {
            shared,
            path: path.to_owned(),
            running: Some((stop, thread)),
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // A panic there has been printed already.
            let _ = thread.join();
        }
    }
}

async fn answer_grpc(
    request: http::Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    shared: &Shared,
    answer: &(dyn Fn(Call) -> Reply + Sync),
) -> Outcome {
    let (head, mut body) = request.into_parts();
    let mut frame = Vec::new();
    while let Some(chunk) = body.data().await {
        let chunk = chunk?;
        body.flow_control().release_capacity(chunk.len())?;
        frame.extend(chunk);
    }
    let mood = shared.admit(head.uri.path()).await;
    let call = Call {
        method: head.uri.path(),
        headers: &head.headers,
        request: Fields::of(frame.get(5..).ok_or("a call has no message")?),
    };
    let reply = match mood {
        Mood::Refusing => Err(Status::PermissionDenied),
        // Field 1, with a length beyond the end.
        Mood::Garbled => Ok(Message([b"\x0a\xff\x7f", SECRET.as_bytes()].concat())),
        Mood::Oversize => answer(call).map(|message| message.with(1000, vec![0; OVERSIZE])),
        _ => answer(call),
    };
    let response = Response::builder().header("content-type", "application/grpc");
    match reply {
        Ok(Message(message)) => {
            let mut stream = respond.send_response(response.body(())?, false)?;
            let length = u32::try_from(message.len())?.to_be_bytes();
            stream.send_data([&[0][..], &length, &message].concat().into(), false)?;
            let mut trailers = HeaderMap::new();
            trailers.insert("grpc-status", HeaderValue::from(0));
            stream.send_trailers(trailers)?;
        }
        Err(status) => {
            let response = response
                .header("grpc-status", status as u16)
                .header("grpc-message", format!("failed with TOKEN={SECRET}"));
            respond.send_response(response.body(())?, true)?;
        }
    }
    Ok(())
}

async fn answer_http(
    stream: UnixStream,
    shared: &Shared,
    answer: &(dyn Fn(&str) -> (u16, String) + Sync),
) -> Outcome {
    let mut stream = BufReader::new(stream);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        let (request, rest) = head.split_once(" HTTP/").ok_or("not HTTP")?;
        let (status, body) = match shared.admit(request).await {
            Mood::Babbling => return Ok(()),
            Mood::Refusing => (403, format!(r#"{{"message":"bad token {SECRET}"}}"#)),
            // Valid JSON of the wrong shape, which a decoder's error would quote.
            Mood::Garbled => (200, format!(r#"{{"Name":"/x","Config":"{SECRET}"}}"#)),
            Mood::Oversize => {
                let (status, body) = answer(request);
                (status, " ".repeat(OVERSIZE) + &body)
            }
            _ => answer(request),
        };
        // Go's server sends a body of over 2 KiB in chunks, where the client can take them.
        let is_old = rest.starts_with("1.0");
        let (version, framed) = if is_old {
            ("1.0", format!("\r\n{body}"))
        } else {
            let length = body.len();
            let chunks = format!("{length:x}\r\n{body}\r\n0\r\n\r\n");
            ("1.1", format!("Transfer-Encoding: chunked\r\n\r\n{chunks}"))
        };
        let status = http::StatusCode::from_u16(status)?;
        let response =
            format!("HTTP/{version} {status}\r\nContent-Type: application/json\r\n{framed}");
        stream.write_all(response.as_bytes()).await?;
        if is_old || rest.to_ascii_lowercase().contains("connection: close") {
            return Ok(());
        }
    }
}
