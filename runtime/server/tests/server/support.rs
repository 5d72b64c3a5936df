//! Processes, requests and peers.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::NamedTempFile;

pub const OURS: &str = env!("CARGO_BIN_EXE_llama-server");

fn missing<T>(what: &str) -> Option<T> {
    assert!(
        std::env::var("CI").as_deref() != Ok("true"),
        "{what} is missing"
    );
    // Written past the harness, which would hide it.
    let _ = writeln!(std::io::stderr(), "skipped: {what} is missing");
    None
}

pub fn peer(program: &str) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    // Cargo may put its own output, and so our llama-server, on the path.
    let mut found = std::env::split_paths(&folders).map(|folder| folder.join(program));
    found
        .find(|path| path.is_file() && path != Path::new(OURS))
        .or_else(|| missing(program))
}

pub fn python_with_clients() -> Option<PathBuf> {
    let python = peer("python3")?;
    let imported = Command::new(&python)
        .args(["-c", "import ollama, openai"])
        .output()
        .unwrap()
        .status
        .success();
    if imported {
        Some(python)
    } else {
        missing("a python3 with the ollama and openai packages")
    }
}

/// An Ollama store that holds SmolLM2-135M-Instruct as `smol` (Q8_0) and `smol-f16`.
pub fn store() -> Option<PathBuf> {
    std::env::var_os("DUNNAGE_TEST_MODELS")
        .map(PathBuf::from)
        .or_else(|| missing("DUNNAGE_TEST_MODELS"))
}

pub fn stored_model(name: &str) -> Option<PathBuf> {
    let store = store()?;
    let host = std::fs::read_dir(store.join("manifests"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let manifest = std::fs::read(host.join("library").join(name).join("latest")).unwrap();
    let manifest: Value = serde_json::from_slice(&manifest).unwrap();
    Some(
        store.join("blobs").join(
            manifest["layers"][0]["digest"]
                .as_str()
                .unwrap()
                .replace(':', "-"),
        ),
    )
}

/// Everything that a command prints, which must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} failed: {text}");
    text
}

pub fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(
            started.elapsed() < Duration::from_secs(120),
            "gave up waiting"
        );
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A server on a loopback port of its own, killed on drop.
pub struct Server {
    pub address: String,
    child: Child,
    log: NamedTempFile,
}

impl Server {
    pub fn start(program: impl AsRef<Path>, model: impl AsRef<Path>, flags: &[&str]) -> Self {
        Self::spawn("/health", |port| {
            let mut command = Command::new(program.as_ref());
            command.arg("--model").arg(model.as_ref());
            command
                .args(["--port", port, "-t", "1", "-np", "1", "-ngl", "0"])
                .args(flags);
            command
        })
    }

    pub fn spawn(ready_path: &str, command: impl FnOnce(&str) -> Command) -> Self {
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let log = NamedTempFile::new().unwrap();
        let child = command(&address.port().to_string())
            .stdout(Stdio::null())
            .stderr(log.reopen().unwrap())
            .spawn();
        let mut server = Self {
            address: address.to_string(),
            child: child.unwrap(),
            log,
        };
        eventually(|| {
            assert!(
                server.child.try_wait().unwrap().is_none(),
                "the server exited: {}",
                server.log()
            );
            agent()
                .get(format!("http://{address}{ready_path}"))
                .call()
                .is_ok_and(|reply| reply.status() == 200)
        });
        server
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn send(&self, path: &str, body: &str) -> (u16, String) {
        let reply = agent()
            .post(format!("http://{}{path}", self.address))
            .content_type("application/json")
            .send(body);
        let mut reply = reply.unwrap_or_else(|error| panic!("{path}: {error}\n{}", self.log()));
        (
            reply.status().as_u16(),
            reply.body_mut().read_to_string().unwrap(),
        )
    }

    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (status, text) = self.send(path, &body.to_string());
        assert_eq!(status, 200, "{path} {body}: {text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The server-sent events of a streamed reply. One that is not JSON becomes a string.
    pub fn events(&self, path: &str, body: &Value) -> Vec<Value> {
        let (status, text) = self.send(path, &with(body, "stream", true).to_string());
        assert_eq!(status, 200, "{path} {body}: {text}");
        let events = text
            .split_terminator("\n\n")
            .map(|event| event.strip_prefix("data: ").unwrap());
        events
            .map(|data| serde_json::from_str(data).unwrap_or_else(|_| data.into()))
            .collect()
    }

    /// Sends a request and leaves the reply unread. Dropping the result is a client that leaves.
    pub fn open(&self, path: &str, body: &Value) -> Pending {
        let (mut socket, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        socket
            .set_read_timeout(Some(Duration::from_secs(120)))
            .unwrap();
        let head = format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        socket.write_all((head + &body).as_bytes()).unwrap();
        Pending(BufReader::new(socket))
    }

    pub fn terminate(&mut self) -> ExitStatus {
        output(Command::new("sh").args(["-c", &format!("kill -TERM {}", self.child.id())]));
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

fn agent() -> ureq::Agent {
    let config = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None);
    config
        .timeout_global(Some(Duration::from_secs(120)))
        .build()
        .into()
}

pub fn with(body: &Value, key: &str, value: impl Into<Value>) -> Value {
    let mut body = body.clone();
    body[key] = value.into();
    body
}
