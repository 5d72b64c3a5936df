//! Processes and requests.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::NamedTempFile;

pub const OURS: &str = env!("CARGO_BIN_EXE_llama-server");

const TIMEOUT: Duration = Duration::from_secs(120);

/// Runs a command that must succeed, and returns everything that it printed.
pub fn output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    let text = String::from_utf8_lossy(&printed).into_owned();
    assert!(output.status.success(), "{command:?} failed: {text}");
    text
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

pub fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIMEOUT, "gave up waiting");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A copy of a request, with one field set.
pub fn with(body: &Value, key: &str, value: impl Into<Value>) -> Value {
    let mut body = body.clone();
    body[key] = value.into();
    body
}

/// A server on a loopback port of its own, killed on drop.
pub struct Server {
    pub address: String,
    child: Child,
    log: NamedTempFile,
}

pub struct Reply {
    pub status: u16,
    pub body: String,
}

impl Server {
    /// Starts a llama-server on one CPU thread.
    pub fn start(program: impl AsRef<Path>, model: impl AsRef<Path>, flags: &[&str]) -> Self {
        Self::spawn("/health", |port| {
            let mut command = Command::new(program.as_ref());
            command.arg("--model").arg(model.as_ref());
            command.args(["--port", port, "-t", "1", "-np", "1", "-ngl", "0"]);
            command.args(flags);
            command
        })
    }

    /// Runs the command that is made for a free port, and waits until `ready_path` answers.
    pub fn spawn(ready_path: &str, command: impl FnOnce(&str) -> Command) -> Self {
        let address = free_address();
        let log = NamedTempFile::new().unwrap();
        let child = command(&address.port().to_string())
            .stdout(Stdio::null())
            .stderr(log.reopen().unwrap())
            .spawn()
            .unwrap();
        let mut server = Self {
            address: address.to_string(),
            child,
            log,
        };

        eventually(|| {
            let exit = server.child.try_wait().unwrap();
            assert!(exit.is_none(), "the server exited: {}", server.log());
            let reply = agent().get(server.url(ready_path)).call();
            reply.is_ok_and(|reply| reply.status() == 200)
        });
        server
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn log(&self) -> String {
        let bytes = std::fs::read(&self.log).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn get(&self, path: &str) -> Value {
        let mut response = agent().get(self.url(path)).call().unwrap();
        serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap()
    }

    /// Posts any text, and accepts any status.
    pub fn send(&self, path: &str, body: &str) -> Reply {
        let request = agent()
            .post(self.url(path))
            .content_type("application/json");
        let mut response = match request.send(body) {
            Ok(response) => response,
            Err(error) => panic!("{path}: {error}\n{}", self.log()),
        };
        Reply {
            status: response.status().as_u16(),
            body: response.body_mut().read_to_string().unwrap(),
        }
    }

    fn accepted(&self, path: &str, body: &Value) -> String {
        let reply = self.send(path, &body.to_string());
        assert_eq!(reply.status, 200, "{path} {body}: {}", reply.body);
        reply.body
    }

    /// The reply to a request that must succeed.
    pub fn post(&self, path: &str, body: &Value) -> Value {
        serde_json::from_str(&self.accepted(path, body)).unwrap()
    }

    /// The server-sent events of a streamed reply. One that is not JSON becomes a string.
    pub fn events(&self, path: &str, body: &Value) -> Vec<Value> {
        let stream = self.accepted(path, &with(body, "stream", true));
        let mut events = Vec::new();
        for event in stream.split_terminator("\n\n") {
            let data = event.strip_prefix("data: ").unwrap();
            events.push(serde_json::from_str(data).unwrap_or_else(|_| data.into()));
        }
        events
    }

    /// Sends a request and leaves the reply unread. Dropping the result closes the connection.
    pub fn open(&self, path: &str, body: &Value) -> Pending {
        let body = body.to_string();
        let length = body.len();
        let request = format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}"
        );

        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.write_all(request.as_bytes()).unwrap();
        Pending(BufReader::new(socket))
    }

    pub fn terminate(&mut self) -> ExitStatus {
        let kill = format!("kill -TERM {}", self.child.id());
        output(Command::new("sh").args(["-c", &kill]));
        self.child.wait().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Pending(BufReader<TcpStream>);

impl Pending {
    pub fn status(&mut self) -> u16 {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        line.split(' ').nth(1).unwrap().parse().unwrap()
    }
}

fn free_address() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap()
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .timeout_global(Some(TIMEOUT))
        .build()
        .into()
}
