//! An HTTP server on loopback that answers as it is told, for what a real collector won't do.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

pub struct Request {
    /// The request line and the headers, in lower case.
    pub head: String,
    pub body: Vec<u8>,
}

pub struct Receiver {
    pub endpoint: String,
}

impl Receiver {
    /// `answer` gives the status, such as `200 OK`, and any headers after it. The server lasts
    /// as long as the process.
    pub fn start(answer: impl Fn(Request) -> String + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let endpoint = format!("http://{}", listener.local_addr().expect("it is bound"));
        let answer = Arc::new(answer);
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let answer = answer.clone();
                thread::spawn(move || serve(&connection, &*answer));
            }
        });
        Self { endpoint }
    }
}

fn serve(mut connection: &TcpStream, answer: &dyn Fn(Request) -> String) -> io::Result<()> {
    let mut reader = BufReader::new(connection);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if reader.read_line(&mut head)? == 0 {
                return Ok(());
            }
        }
        head.make_ascii_lowercase();
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body)?;
        let response = format!(
            "HTTP/1.1 {}\r\ncontent-length: 0\r\n\r\n",
            answer(Request { head, body })
        );
        connection.write_all(response.as_bytes())?;
    }
}
