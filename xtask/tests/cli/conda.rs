//! Conda packages are installed: prefixes, `noarch: python` and bytecode.

use std::fs;

use dunnage_store::Content;
use serde_json::{Value, json};

use crate::steps::{BUILD, PACK, built_file, with_payload};
use crate::support::{APP_IMAGE, Project, unique};

const PLACEHOLDER: &str = "/the/long/path/of/the/build";

/// A package that is being made in `../NAME`.
pub struct Package<'a> {
    project: &'a Project,
    name: String,
    paths: Vec<Value>,
}

impl<'a> Package<'a> {
    pub fn new(project: &'a Project, name: &str, index: Value) -> Self {
        project.write(&format!("../{name}/info/index.json"), index.to_string());
        Self {
            project,
            name: name.into(),
            paths: Vec::new(),
        }
    }

    pub fn file(mut self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        self.project
            .write(&format!("../{}/{name}", self.name), bytes);
        self.paths
            .push(json!({"_path": name, "path_type": "hardlink"}));
        self
    }

    fn link(mut self, name: &str, target: &str) -> Self {
        let at = self.project.outside(&self.name).join(name);
        std::os::unix::fs::symlink(target, at).unwrap();
        self.paths
            .push(json!({"_path": name, "path_type": "softlink"}));
        self
    }

    /// Says that the last path has the placeholder.
    fn with_prefix(mut self, mode: &str) -> Self {
        let last = self.paths.last_mut().unwrap();
        last["prefix_placeholder"] = PLACEHOLDER.into();
        last["file_mode"] = mode.into();
        self
    }

    fn entry_point(self, written: &str) -> Self {
        let link = json!({"noarch": {"type": "python", "entry_points": [written]}});
        let name = format!("../{}/info/link.json", self.name);
        self.project.write(&name, link.to_string());
        self
    }

    /// Puts it into the project's store as if it had been fetched, and returns its pin.
    pub fn pack(self, version: &str) -> Pinned {
        let Self { project, name, .. } = &self;
        let paths = json!({"paths_version": 1, "paths": self.paths});
        project.write(&format!("../{name}/info/paths.json"), paths.to_string());
        project.sh(&format!(
            "cd ../{name}; tar -cf ../packed *; rm -r ../{name}"
        ));

        let store = dunnage_store::Store::open(&project.cache).unwrap();
        let archive = fs::File::open(project.outside("packed")).unwrap();
        Pinned {
            file: format!("{name}-{version}-0.conda"),
            content: store.put_stream(archive, None).unwrap(),
        }
    }
}

#[derive(Clone)]
pub struct Pinned {
    file: String,
    content: Content,
}

/// Writes a lock file in which the set `all` is these packages.
pub fn lock(project: &Project, packages: &[Pinned]) {
    let files: Vec<_> = packages.iter().map(|package| &package.file).collect();
    let mut text = format!("format = 1\nsets.all = {files:?}\n");
    for Pinned { file, content } in packages {
        text += &format!(
            "[packages.'{file}']\nchannel = 'test'\nsubdir = 'noarch'\nsize = {}\nsha256 = '{}'\n",
            content.size,
            content.digest.hex()
        );
    }
    project.write("checksums/linux-64.toml", text);
}

/// A project whose step `env` installs the set `all`.
pub fn with_rules(rules: &str) -> Project {
    with_payload(&format!(
        "files = [{rules}]\nconda.env.packages = ['all']\n"
    ))
}

fn unpack(project: &Project) {
    project.sh(&format!(
        "{PACK}; mkdir ../root; tar -C ../root -xzf ../out.tgz"
    ));
}

#[test]
fn placeholders_become_the_prefix_but_not_in_links_picked_files_or_nvidias_libraries() {
    let project = with_rules(
        "{ step = 'env', to = '/opt/env' },
        { step = 'env', from = 'lib', to = '/usr/lib' },
        { step = 'env', from = 'lib/libtool.so', to = '/picked/lib/' }",
    );
    let binary = format!("{PLACEHOLDER}/ssl\0rest");
    let tool = Package::new(&project, "tool", json!({}))
        .file("lib/tool.pc", format!("prefix={PLACEHOLDER}\n"))
        .with_prefix("text")
        .link("lib/alias.pc", "tool.pc")
        .with_prefix("text")
        .file("lib/libtool.so", &binary)
        .with_prefix("binary");
    let license = json!({"license": "LicenseRef-NVIDIA-End-User-License-Agreement"});
    let vendor = Package::new(&project, "libcufft", license)
        .file("lib/libcufft.so", &binary)
        .with_prefix("binary");
    lock(&project, &[tool.pack("1"), vendor.pack("1")]);

    unpack(&project);
    let read = |name: &str| project.read(&format!("../root/{name}"));
    assert_eq!(read("opt/env/lib/tool.pc"), "prefix=/opt/env\n");
    assert_eq!(read("usr/lib/tool.pc"), "prefix=/usr\n");
    assert_eq!(
        project.sh("readlink ../root/opt/env/lib/alias.pc"),
        "tool.pc"
    );
    let padding = "\0".repeat(PLACEHOLDER.len() - "/opt/env".len());
    assert_eq!(
        read("opt/env/lib/libtool.so"),
        format!("/opt/env/ssl{padding}\0rest")
    );
    assert_eq!(read("picked/lib/libtool.so"), binary);
    assert_eq!(read("opt/env/lib/libcufft.so"), binary);

    project.replace("payloads/app.toml", "/opt/env", &"/long".repeat(10));
    project
        .try_sh(BUILD)
        .expect(2, &["lib/libtool.so", "room for a prefix of 27 bytes"]);
}

#[test]
fn a_noarch_package_lands_where_python_looks_with_its_entry_points() {
    let project = with_rules("{ step = 'env', to = '/opt/env' }");
    let bytecode = "lib/python3.12/__pycache__/os.cpython-312.pyc";
    let python = Package::new(&project, "python", json!({}))
        .file(bytecode, "MAGI\0\0\0\0TIMESIZEcode")
        .pack("3.12.1");
    let greeter = |entry_point| {
        Package::new(&project, "greeter", json!({"noarch": "python"}))
            .file(
                "site-packages/greeter/cli.py",
                "class App:\n  def run(): print('hello')",
            )
            .file("python-scripts/wave", "wave")
            .entry_point(entry_point)
            .pack("1")
    };
    lock(
        &project,
        &[python.clone(), greeter("greet = greeter.cli:App.run")],
    );

    unpack(&project);
    let in_prefix = |script: &str| project.sh(&format!("cd ../root/opt/env; {script}"));
    assert_eq!(in_prefix("echo * bin/*"), "bin lib bin/greet bin/wave");
    assert_eq!(
        in_prefix("test -x bin/greet; head -1 bin/greet"),
        "#!/opt/env/bin/python"
    );
    let greeting = in_prefix("PYTHONPATH=lib/python3.12/site-packages python3 bin/greet");
    assert_eq!(greeting, "hello");
    assert_eq!(
        in_prefix(&format!("cat {bytecode}")),
        "MAGI\0\0\0\0\0\0\0\0SIZEcode"
    );

    lock(&project, &[python, greeter("../greet = greeter.cli:main")]);
    project.try_sh(BUILD).expect(
        2,
        &["greeter-1-0.conda", "is not COMMAND = MODULE:FUNCTION"],
    );
}

#[test]
fn toolchains_share_a_packages_files_but_not_its_prefix_and_not_damage() {
    let project = with_payload(
        "files = [{ step = 'make', to = '/app' }]
        [command.make]
        toolchain = ['all']
        inputs = ['nonce']
        run = 'cd $TOOLCHAIN; cat share/data > $OUT/data; [ $(cat share/prefix) = $TOOLCHAIN ]'",
    );
    let shared = Package::new(&project, "shared", json!({}))
        .file("share/data", "right")
        .file("share/prefix", PLACEHOLDER)
        .with_prefix("text")
        .pack("1");
    let build_beside = |other: &str| {
        let other = Package::new(&project, other, json!({})).file("share/other", other);
        lock(&project, &[shared.clone(), other.pack("1")]);
        let sets = "sets.'@cc' = []\nsets.'all with dependencies'";
        project.replace("checksums/linux-64.toml", "sets.all", sets);
        project.write("nonce", unique());
        assert_eq!(built_file(&project, "data"), "right");
    };
    let copies = "$DUNNAGE_CACHE/v1/work/tools-*/share/data";

    build_beside("one");
    build_beside("two");
    let inodes = project.sh(&format!("stat -c %i {copies} | uniq -c"));
    assert!(inodes.trim().starts_with("2 "), "{inodes}");

    project.sh(&format!("echo wrong | tee {copies}"));
    build_beside("two");
    build_beside("three");
}

#[test]
fn conda_forges_python_trusts_certificates_and_runs_pip() {
    let project = Project::with_toolchains();
    let prefix = project.outside("env").display().to_string();
    let payload = format!(
        "host_libraries = ['libc.so.6']
        files = [{{ step = 'env', to = '{prefix}', exclude = ['bin/wish*', 'lib/libtk*', '**/_tkinter*'] }}]
        conda.env = {{ packages = ['python=3.12', 'pip'], dependencies = true }}"
    );
    let scope = format!("install_root = '{prefix}'\ninstall_omits = ['/usr']");
    project.write("images/app.toml", format!("{APP_IMAGE}{scope}"));
    project.write("payloads/app.toml", payload);
    project.sh(&format!(
        "dunnage lock; {PACK}; mkdir ../env; tar -C ../env -xzf ../out.tgz"
    ));

    let count = "import ssl; print(ssl.create_default_context().cert_store_stats()['x509_ca'])";
    let trusted = project.sh(&format!("env -i ../env/bin/python -c \"{count}\""));
    assert!(trusted.parse::<u32>().unwrap() > 100, "{trusted}");
    let version = project.sh("env -i ../env/bin/pip --version");
    assert!(version.contains(&format!("{prefix}/lib/python3.12/site-packages/pip")));

    let imports = project.sh("env -i ../env/bin/python -v -c 'import json' 2>&1");
    assert!(imports.contains("json/__pycache__/decoder.cpython-312.pyc matches"));
}
