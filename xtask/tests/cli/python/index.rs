//! Wheels, and an index that serves them on loopback.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use dunnage_store::Digest;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::support::unique;

#[derive(Clone)]
pub struct Wheel {
    pub name: String,
    pub version: String,
    pub file: String,
    pub bytes: Vec<u8>,
}

/// A wheel before it is zipped.
pub struct Draft {
    name: String,
    version: String,
    tag: String,
    metadata: String,
    files: BTreeMap<String, (Vec<u8>, u32)>,
}

impl Wheel {
    /// It holds the module `name`, which no cache has seen before.
    pub fn draft(name: &str, version: &str) -> Draft {
        let draft = Draft {
            name: name.into(),
            version: version.into(),
            tag: "py3-none-any".into(),
            metadata: format!("Metadata-Version: 2.4\nName: {name}\nVersion: {version}\n"),
            files: BTreeMap::new(),
        };
        let module = format!("# {}\ndef main():\n    print('{name} ran')\n", unique());
        draft.file(&format!("{name}/__init__.py"), module)
    }

    pub fn plain(name: &str, version: &str) -> Self {
        Self::draft(name, version).zip()
    }

    pub fn sha256(&self) -> String {
        Digest::of(&self.bytes).hex()
    }
}

impl Draft {
    pub fn tag(mut self, tag: &str) -> Self {
        self.tag = tag.into();
        self
    }

    pub fn field(mut self, line: &str) -> Self {
        self.metadata += &format!("{line}\n");
        self
    }

    pub fn file(mut self, name: &str, contents: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.into(), (contents.into(), 0o644));
        self
    }

    pub fn program(mut self, name: &str, contents: &str) -> Self {
        self.files.insert(name.into(), (contents.into(), 0o755));
        self
    }

    pub fn zip(self) -> Wheel {
        let stem = format!("{}-{}", self.name, self.version);
        let about = format!(
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {}\n",
            self.tag
        );
        let metadata = self.metadata.clone();
        let draft = self
            .file(&format!("{stem}.dist-info/WHEEL"), about)
            .file(&format!("{stem}.dist-info/METADATA"), metadata);
        let record_name = format!("{stem}.dist-info/RECORD");
        let names = draft.files.keys().chain([&record_name]);
        let record: String = names.map(|name| format!("\"{name}\",,\n")).collect();
        let draft = draft.file(&record_name, record);

        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        for (name, (contents, mode)) in &draft.files {
            let options = SimpleFileOptions::default().unix_permissions(*mode);
            zip.start_file(name, options).unwrap();
            zip.write_all(contents).unwrap();
        }
        Wheel {
            file: format!("{stem}-{}.whl", draft.tag),
            name: draft.name,
            version: draft.version,
            bytes: zip.finish().unwrap().into_inner(),
        }
    }
}

#[derive(Default)]
struct State {
    wheels: Vec<Wheel>,
    downloads: Vec<String>,
    /// The value of the `Authorization` header that it demands.
    login: Option<&'static str>,
}

pub struct Index {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Index {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let served = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let state = served.clone();
                thread::spawn(move || answer(&stream.unwrap(), &state));
            }
        });
        Self { url, state }
    }

    /// Each replaces a wheel of the same file name.
    pub fn publish(&self, wheels: &[Wheel]) {
        let mut state = self.state.lock().unwrap();
        let is_replaced = |old: &Wheel| wheels.iter().any(|new| new.file == old.file);
        state.wheels.retain(|old| !is_replaced(old));
        state.wheels.extend_from_slice(wheels);
    }

    /// Publishes the wheels, and returns a lock of them.
    pub fn pylock(&self, wheels: &[Wheel]) -> String {
        self.publish(wheels);
        let mut lock = String::from("lock-version = '1.0'\ncreated-by = 'test'\n");
        for wheel in wheels {
            lock += &format!(
                "[[packages]]\nname = '{}'\nversion = '{}'\n\
                 wheels = [{{ url = '{}/files/{}', hashes.sha256 = '{}' }}]\n",
                wheel.name,
                wheel.version,
                self.url,
                wheel.file,
                wheel.sha256()
            );
        }
        lock
    }

    pub fn demand(&self, login: &'static str) {
        self.state.lock().unwrap().login = Some(login);
    }

    /// The wheels that were fetched since the last call.
    pub fn take_downloads(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().downloads)
    }
}

fn answer(mut stream: &TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return };
    let target = request.split(' ').nth(1).unwrap();

    let mut state = state.lock().unwrap();
    let mut body = Vec::new();
    for wheel in &state.wheels {
        if target == format!("/simple/{}/", wheel.name) {
            let Wheel { file, .. } = wheel;
            let sha256 = wheel.sha256();
            writeln!(body, "<a href=\"/files/{file}#sha256={sha256}\">{file}</a>").unwrap();
        } else if target == format!("/files/{}", wheel.file) {
            body = wheel.bytes.clone();
        }
    }
    if let Some(file) = target.strip_prefix("/files/") {
        state.downloads.push(file.into());
    }
    let was_sent = |login| head.iter().any(|line| line.ends_with(login));
    if !state.login.is_none_or(was_sent) {
        body.clear();
    }
    drop(state);

    let status = if body.is_empty() { "404 No" } else { "200 OK" };
    let length = body.len();
    let mut response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/html\r\n\
         Content-Length: {length}\r\nConnection: close\r\n\r\n"
    )
    .into_bytes();
    if request.starts_with("GET") {
        response.extend(body);
    }
    // A client may hang up once it has read enough.
    let _ = stream.write_all(&response);
}
