//! An HTTP server on loopback that does as a closure says.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use reqwest::Url;

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub url: Url,
    headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    /// Whether it has this method, and this text in its path or query.
    pub fn is(&self, method: &str, part: &str) -> bool {
        self.method == method && self.url.as_str().contains(part)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn query(&self, name: &str) -> Vec<String> {
        self.url
            .query_pairs()
            .filter(|(key, _)| key == name)
            .map(|(_, value)| value.into())
            .collect()
    }

    pub fn length(&self) -> usize {
        self.header("content-length")
            .map_or(0, |length| length.parse().unwrap())
    }
}

/// In place of a status: not even a head is sent.
const NO_ANSWER: u16 = 0;

pub struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    ending: Ending,
}

enum Ending {
    Whole,
    CutAfter(usize),
    StallAfter(usize),
    /// With no `Content-Length`.
    ByClosing,
}

impl Reply {
    pub fn new(status: u16) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: Vec::new(),
            ending: Ending::Whole,
        }
    }

    pub fn hang_up() -> Self {
        Self::new(NO_ANSWER).cut_after(0)
    }

    pub fn silence() -> Self {
        Self::new(NO_ANSWER).stall_after(0)
    }

    /// A file, or the range of it that was asked for.
    pub fn file(request: &Request, bytes: &[u8]) -> Self {
        let Some(range) = request.header("range") else {
            return Self::new(200).body(bytes);
        };
        let start: usize = range
            .strip_prefix("bytes=")
            .unwrap()
            .trim_end_matches('-')
            .parse()
            .unwrap();
        let range = format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len());
        Self::new(206)
            .header("content-range", range)
            .body(&bytes[start..])
    }

    pub fn with_status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn body(self, body: impl Into<Vec<u8>>) -> Self {
        Self {
            body: body.into(),
            ..self
        }
    }

    pub fn cut_after(self, bytes: usize) -> Self {
        Self {
            ending: Ending::CutAfter(bytes),
            ..self
        }
    }

    pub fn stall_after(self, bytes: usize) -> Self {
        Self {
            ending: Ending::StallAfter(bytes),
            ..self
        }
    }

    pub fn without_length(self) -> Self {
        Self {
            ending: Ending::ByClosing,
            ..self
        }
    }
}

pub struct Server {
    pub host: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        Self::with_early_answer(|_| None, answer)
    }

    /// `early_answer` may answer before a request's body has been read.
    pub fn with_early_answer(
        early_answer: fn(&Request) -> Option<Reply>,
        mut answer: impl FnMut(&Request) -> Reply + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            host: listener.local_addr().unwrap().to_string(),
            log: Arc::default(),
        };
        let log = server.log.clone();
        let answer = Arc::new(Mutex::new(move |request: &Request| {
            log.lock().unwrap().push(request.clone());
            answer(request)
        }));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let answer = answer.clone();
                thread::spawn(move || serve(&stream, early_answer, &answer));
            }
        });
        server
    }

    /// The requests since the last call.
    pub fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    pub fn count(&self, method: &str, part: &str) -> usize {
        self.log
            .lock()
            .unwrap()
            .iter()
            .filter(|request| request.is(method, part))
            .count()
    }
}

/// Answers the requests of one connection, until either side ends it.
fn serve(
    stream: &TcpStream,
    early_answer: fn(&Request) -> Option<Reply>,
    answer: &Mutex<impl FnMut(&Request) -> Reply>,
) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut reader = BufReader::new(stream);
    loop {
        let mut request = read_head(&mut reader)?;
        if let Some(reply) = early_answer(&request) {
            return write(stream, &request, reply.header("connection", "close"));
        }
        request.body = vec![0; request.length()];
        reader.read_exact(&mut request.body).ok()?;
        let reply = answer.lock().unwrap()(&request);
        write(stream, &request, reply)?;
    }
}

fn read_head(reader: &mut impl BufRead) -> Option<Request> {
    // A TLS greeting is no request.
    let first_byte = reader.fill_buf().ok()?.first()?;
    if !first_byte.is_ascii_uppercase() {
        return None;
    }

    let lines: Vec<String> = reader
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let (method, rest) = lines.first()?.split_once(' ')?;
    let fields = lines[1..].iter().filter_map(|line| line.split_once(": "));
    let headers: BTreeMap<_, _> = fields
        .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        .collect();
    let url = format!("http://{}{}", headers.get("host")?, rest.split(' ').next()?)
        .parse()
        .ok()?;
    Some(Request {
        method: method.into(),
        url,
        headers,
        body: Vec::new(),
    })
}

/// `None` ends the connection.
fn write(mut stream: &TcpStream, request: &Request, mut reply: Reply) -> Option<()> {
    if !matches!(reply.ending, Ending::ByClosing) {
        reply
            .headers
            .push(("content-length", reply.body.len().to_string()));
    }
    if reply.status != NO_ANSWER {
        let headers: String = reply
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n"))
            .collect();
        stream
            .write_all(format!("HTTP/1.1 {} Scripted\r\n{headers}\r\n", reply.status).as_bytes())
            .ok()?;
    }
    if let Ending::CutAfter(length) | Ending::StallAfter(length) = reply.ending {
        reply.body.truncate(length);
    }
    if request.method != "HEAD" {
        stream.write_all(&reply.body).ok()?;
    }
    match reply.ending {
        Ending::Whole => Some(()),
        Ending::CutAfter(_) | Ending::ByClosing => None,
        Ending::StallAfter(_) => loop {
            thread::park();
        },
    }
}
