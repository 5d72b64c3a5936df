//! A model store that the real Ollama fills and serves.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::actor;
use crate::peers::{peer, stored_model};
use crate::support::{Server, output};

pub struct Store {
    pub ollama: Server,
    program: PathBuf,
    home: TempDir,
}

impl Store {
    /// It starts with the [`actor`] as `bare`, which has no template, and as `actor`, which has the
    /// Go template. `jinja.gguf` lies beside them, where only our front looks.
    pub fn start() -> Option<Self> {
        let program = peer("ollama")?;
        let home = tempfile::tempdir().unwrap();
        let ollama = Server::spawn("/api/version", |port| {
            let mut command = Command::new(&program);
            command.arg("serve").env("HOME", home.path());
            command.env("OLLAMA_MODELS", home.path().join("models"));
            command.env("OLLAMA_HOST", format!("127.0.0.1:{port}"));
            command.env("OLLAMA_NO_CLOUD", "1");
            command
        });
        let store = Self {
            ollama,
            program,
            home,
        };

        let jinja = actor::with_jinja_template().to_bytes();
        fs::write(store.folder().join("jinja.gguf"), jinja).unwrap();
        let weights = store.home.path().join("actor.gguf");
        fs::write(weights, actor::model().to_bytes()).unwrap();
        store.create("bare", "FROM ./actor.gguf\nPARAMETER num_thread 1");
        let stop = "PARAMETER stop <|stop|>";
        store.derive("actor", "bare", actor::GO_TEMPLATE, stop);
        Some(store)
    }

    pub fn folder(&self) -> PathBuf {
        self.home.path().join("models")
    }

    /// `commands` are further lines of the Modelfile.
    pub fn derive(&self, name: &str, base: &str, template: &str, commands: &str) {
        let modelfile = format!("FROM {base}\nTEMPLATE \"\"\"{template}\"\"\"\n{commands}");
        self.create(name, &modelfile);
    }

    /// Adds SmolLM2 in F16 as `smol`. Its weights are linked, to save copying them.
    pub fn add_smol(&self) -> Option<()> {
        let weights = stored_model("smol-f16")?;
        let blob = Path::new("blobs").join(weights.file_name().unwrap());
        std::os::unix::fs::symlink(&weights, self.folder().join(blob)).unwrap();
        let modelfile = format!("FROM {}\nPARAMETER num_thread 1", weights.display());
        self.create("smol", &modelfile);
        Some(())
    }

    fn create(&self, name: &str, modelfile: &str) {
        fs::write(self.home.path().join("Modelfile"), modelfile).unwrap();
        let mut create = Command::new(&self.program);
        create.args(["create", name]).current_dir(&self.home);
        create.env("HOME", self.home.path());
        output(create.env("OLLAMA_HOST", &self.ollama.address));
    }
}

impl Drop for Store {
    /// Ollama stops its runners on SIGTERM, and would leave them behind if it were killed.
    fn drop(&mut self) {
        self.ollama.terminate();
    }
}
