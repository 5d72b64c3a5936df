//! Container engines besides the machine's own, each started for one command.
//!
//! The engine and the command share a new network namespace, so neither touches the machine's
//! bridges or ports. That needs root.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use crate::peers::Peers;
use crate::{Result, run};

/// Debian's stable release, whose Docker has BuildKit and the containerd store.
const STABLE_SUITE: &str = "trixie";
const DOCKER_PACKAGES: &str = "docker.io docker-cli docker-buildx docker-compose containerd";
/// Set for the copy of this program that runs inside the namespace.
const INSIDE: &str = "DUNNAGE_CI_INSIDE";
const START_ATTEMPTS: u32 = 300;

/// Downloads and unpacks packages of another suite, with lists of its own, from apt's usual mirror.
const UNPACK_FROM_SUITE: &str = r#"
    suite=$1; shift
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    [ -n "$mirror" ] || { echo "apt knows no mirror of Debian" >&2; exit 1; }
    mkdir -p lists/partial
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" > suite.list
    in_suite() {
        apt-get -qq -o "Dir::Etc::SourceList=$PWD/suite.list" -o Dir::Etc::SourceParts=- \
            -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o APT::Sandbox::User=root "$@"
    }
    in_suite update
    in_suite download "$@"
    for package in *.deb; do dpkg-deb --extract "$package" .; done
    rm -r lists *.deb"#;

/// The engines beside `builders`, by the names of their Docker contexts. A test kills the last.
const BUILDERS: [(&str, ImageStore); 2] = [
    ("classic", ImageStore::Classic),
    ("doomed", ImageStore::Containerd),
];

#[derive(Clone, Copy, PartialEq)]
enum ImageStore {
    Classic,
    Containerd,
}

/// `engine` is `docker`, `podman`, or the name of a Debian suite to take Docker from. With
/// `+builders` after it, the [`BUILDERS`] run too.
pub fn run_beside(engine: &str, command: &mut Command, peers: &Peers) -> Result {
    let with_builders = engine.strip_suffix("+builders");
    let engine = with_builders.unwrap_or(engine);
    let programs = install(engine, peers)?;
    if env::var_os(INSIDE).is_none() {
        let mut inside = Command::new("unshare");
        inside.args(["--net", "--mount"]).arg(env::current_exe()?);
        return run(inside.args(env::args_os().skip(1)).env(INSIDE, "1"));
    }

    run(Command::new("ip").args(["link", "set", "lo", "up"]))?;
    let mut running = Running::new("engine", &programs, peers)?;
    match engine {
        "podman" => running.start_podman()?,
        _ => running.start_docker(ImageStore::Containerd)?,
    }
    running.await_start()?;

    let mut builders = Vec::new();
    for (name, store) in BUILDERS.into_iter().filter(|_| with_builders.is_some()) {
        let mut builder = Running::new(name, &programs, peers)?;
        builder.start_docker(store)?;
        builder.await_start()?;
        let mut docker = Command::new("docker");
        docker.args(["context", "create", name, "--docker"]);
        run(running.with_environment(docker.arg(format!("host={}", builder.address()))))?;
        command.env("DUNNAGE_TEST_DOOMED", builder.in_state("docker.pid"));
        builders.push(builder);
    }
    run(running.with_environment(command))
}

/// Whether this machine can run [`run_beside`].
pub fn are_possible() -> bool {
    let is_debian = Path::new("/usr/share/keyrings/debian-archive-keyring.gpg").exists();
    is_debian && succeeds(Command::new("unshare").args(["--net", "--mount", "true"]))
}

fn succeeds(command: &mut Command) -> bool {
    let quiet = command.stdout(Stdio::null()).stderr(Stdio::null());
    quiet.status().is_ok_and(|status| status.success())
}

/// Returns the prefix that holds the engine's programs.
fn install(engine: &str, peers: &Peers) -> Result<PathBuf> {
    let suite = match engine {
        "podman" => return peers.install_podman(),
        "docker" => STABLE_SUITE,
        suite => suite,
    };
    let name = format!("docker-{suite}");
    peers.once(&name, DOCKER_PACKAGES, |folder| {
        fs::create_dir_all(folder)?;
        let mut shell = Command::new("sh");
        shell.args(["-ec", UNPACK_FROM_SUITE, "sh", suite]);
        run(shell.args(DOCKER_PACKAGES.split(' ')).current_dir(folder))
    })?;
    Ok(peers.folder.join(name).join("usr"))
}

/// The daemons, which are stopped when this is dropped.
struct Running {
    programs: PathBuf,
    path: std::ffi::OsString,
    state: PathBuf,
    daemons: Vec<Child>,
}

impl Running {
    fn new(name: &str, programs: &Path, peers: &Peers) -> Result<Self> {
        // The path of a socket must be short.
        let state = env::temp_dir().join(format!("dunnage-{name}-{}", std::process::id()));
        fs::create_dir(&state)?;
        let own = ["bin", "sbin"].map(|folder| programs.join(folder));
        let path = env::join_paths(own.into_iter().chain(env::split_paths(&peers.path)))?;
        Ok(Self {
            programs: programs.into(),
            path,
            state,
            daemons: Vec::new(),
        })
    }

    fn in_state(&self, name: &str) -> String {
        self.state.join(name).display().to_string()
    }

    fn address(&self) -> String {
        format!("unix://{}", self.in_state("engine.sock"))
    }

    fn with_environment<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .env("PATH", &self.path)
            .env("DOCKER_HOST", self.address())
            .env("DOCKER_CONFIG", self.state.join("client"))
            .env("CONTAINERS_CONF", self.state.join("containers.conf"))
            .env("DUNNAGE_TEST_CDI", self.state.join("cdi"))
    }

    fn spawn(&mut self, program: &str, options: &[&str]) -> Result {
        let log = File::create(self.state.join(format!("{program}.log")))?;
        let mut command = Command::new(program);
        command.args(options).stdout(log.try_clone()?).stderr(log);
        command.env("HOME", &self.state);
        let daemon = self.with_environment(&mut command).spawn()?;
        self.daemons.push(daemon);
        Ok(())
    }

    fn start_docker(&mut self, store: ImageStore) -> Result {
        let plugins = self.programs.join("libexec/docker/cli-plugins");
        fs::create_dir(self.state.join("client"))?;
        let client = format!(r#"{{"cliPluginsExtraDirs": [{plugins:?}]}}"#);
        fs::write(self.state.join("client/config.json"), client)?;

        let containerd = format!(
            "version = 2\nroot = {:?}\nstate = {:?}\ngrpc.address = {:?}\n\
             disabled_plugins = ['io.containerd.grpc.v1.cri']\n",
            self.in_state("containerd"),
            self.in_state("containerd-run"),
            self.in_state("containerd.sock"),
        );
        fs::write(self.state.join("containerd.toml"), containerd)?;
        self.spawn(
            "containerd",
            &["--config", &self.in_state("containerd.toml")],
        )?;

        let settings = format!(
            r#"{{"features": {{"containerd-snapshotter": {}, "cdi": true}},
                "iptables": false, "ip6tables": false, "ip-masq": false,
                "hosts": [{:?}], "containerd": {:?}, "cdi-spec-dirs": [{:?}],
                "data-root": {:?}, "exec-root": {:?}, "pidfile": {:?}}}"#,
            store == ImageStore::Containerd,
            self.address(),
            self.in_state("containerd.sock"),
            self.in_state("cdi"),
            self.in_state("docker"),
            self.in_state("docker-run"),
            self.in_state("docker.pid"),
        );
        fs::create_dir(self.state.join("cdi"))?;
        fs::write(self.state.join("daemon.json"), settings)?;
        self.spawn("dockerd", &["--config-file", &self.in_state("daemon.json")])
    }

    fn start_podman(&mut self) -> Result {
        // Podman's own default limits are higher than a sandboxed root may set.
        let settings = format!(
            "[containers]\ndefault_ulimits = ['nofile=1024:1024', 'nproc=4096:4096']\n\
             [network]\nnetwork_config_dir = {:?}\n\
             [engine]\nruntime = 'runc'\ncgroup_manager = 'cgroupfs'\nevents_logger = 'file'\n\
             cdi_spec_dirs = [{:?}]\nhelper_binaries_dir = [{:?}]\n",
            self.in_state("networks"),
            self.in_state("cdi"),
            self.programs.join("lib/podman"),
        );
        fs::create_dir(self.state.join("cdi"))?;
        fs::write(self.state.join("containers.conf"), settings)?;

        // Podman loads no image without a policy, and a machine that never had it has none.
        let own_settings = self.state.join(".config/containers");
        fs::create_dir_all(&own_settings)?;
        let policy = r#"{"default": [{"type": "insecureAcceptAnything"}]}"#;
        fs::write(own_settings.join("policy.json"), policy)?;

        let options = [
            &format!("--root={}", self.in_state("storage")),
            &format!("--runroot={}", self.in_state("run")),
            &format!("--tmpdir={}", self.in_state("tmp")),
            "system",
            "service",
            "--time=0",
            &self.address(),
        ];
        self.spawn("podman", &options)
    }

    fn await_start(&self) -> Result {
        for _ in 0..START_ATTEMPTS {
            if succeeds(self.with_environment(Command::new("docker").arg("version"))) {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(100));
        }
        let logs = ["containerd.log", "dockerd.log", "podman.log"];
        let logs = logs.map(|log| fs::read_to_string(self.state.join(log)).unwrap_or_default());
        Err(format!("the engine did not start:\n{}", logs.concat()).into())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let remove_containers = "docker ps --all --quiet | xargs -r docker rm --force";
        succeeds(self.with_environment(Command::new("sh").args(["-c", remove_containers])));
        for daemon in self.daemons.iter_mut().rev() {
            succeeds(Command::new("kill").arg(daemon.id().to_string()));
            let _ = daemon.wait();
        }

        // What the engine left mounted would keep its folder from being removed.
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        let mounted = mounts
            .lines()
            .rev()
            .filter_map(|line| line.split(' ').nth(1));
        for path in mounted.filter(|path| Path::new(path).starts_with(&self.state)) {
            succeeds(Command::new("umount").args(["--lazy", path]));
        }
        let _ = fs::remove_dir_all(&self.state);
    }
}
