//! A server that a test has started on loopback, and just enough of HTTP to ask it.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

use crate::support::*;

pub struct Server {
    pub running: Running,
    pub client: Client,
}

#[derive(Clone, Copy)]
pub struct Client {
    port: u16,
}

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub head: String,
    pub body: Vec<u8>,
}

impl Server {
    pub fn start(folder: &Folder, arguments: &[&str]) -> Self {
        let mut running = folder
            .spawn(&[&["serve", "--port", "0", "--poll-seconds", "0.005"], arguments].concat());
        let port = |log: String| {
            log.split_once("listening on http://127.0.0.1:")?.1.split_once('\n')?.0.parse().ok()
        };
        wait_until("the server", || port(running.log()).is_some() || running.has_ended());
        Self {
            client: Client {
                port: port(running.log()).unwrap_or_else(|| panic!("{}", running.log())),
            },
            running,
        }
    }

    /// Returns its log.
    pub fn stop(self) -> String {
        let outcome = self.running.signal("TERM");
        outcome.printed();
        outcome.stderr
    }
}

impl Client {
    /// Sends the head of a request whose body has this length. Each of the `headers` ends with its line break.
    pub fn begin(self, target: &str, headers: &str, length: usize) -> io::Result<TcpStream> {
        let mut stream = self.connect()?;
        let head = format!(
            "{target} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n"
        );
        stream.write_all(head.as_bytes()).map(|()| stream)
    }

    pub fn connect(self) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(("127.0.0.1", self.port))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_secs(60))).map(|()| stream)
    }

    pub fn send(self, target: &str, headers: &str, body: &[u8]) -> io::Result<Reply> {
        let mut stream = self.begin(target, headers, body.len())?;
        stream.write_all(body).and_then(|()| Reply::read(stream))
    }

    pub fn get(self, path: &str) -> Reply {
        self.send(&format!("GET {path}"), "", b"").unwrap()
    }

    pub fn post(self, path: &str, body: impl ToString) -> Reply {
        self.send(&format!("POST {path}"), "", body.to_string().as_bytes()).unwrap()
    }

    /// The value of the line of `/metrics` that starts so.
    pub fn metric(self, name: &str) -> f64 {
        let text = String::from_utf8(self.get("/metrics").body).unwrap();
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
            .unwrap_or(f64::NAN)
    }
}

impl Reply {
    pub fn read(mut stream: TcpStream) -> io::Result<Self> {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes)?;
        let end = bytes
            .windows(4)
            .position(|it| it == b"\r\n\r\n")
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        let head = String::from_utf8_lossy(&bytes[..end]).into_owned();
        Ok(Self { code: head[9..12].parse().unwrap(), head, body: bytes.split_off(end + 4) })
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.code, 200, "{}", String::from_utf8_lossy(&self.body));
        serde_json::from_slice(&self.body).unwrap()
    }

    /// The output `pred` of a plain request.
    #[track_caller]
    pub fn scores(&self) -> Vec<f32> {
        serde_json::from_value(self.json()["outputs"]["pred"].clone()).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, code: u16, saying: &str) {
        let error: Value = serde_json::from_slice(&self.body).unwrap();
        assert_eq!(self.code, code, "{error}");
        assert_says(error["error"].as_str().unwrap(), &[saying]);
    }
}
