//! A signed Debian repository on loopback, of packages that `dpkg-deb` builds.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;

use dunnage_testkit::have;

use crate::support::Project;

/// Shell functions. The repository is `../mirror`, and its public key is `key.asc`.
const TOOLS: &str = r#"
    export GNUPGHOME="$PWD/../gnupg"
    top="$PWD/.."
    umask 022

    # put PATH TEXT
    put() { mkdir -p "$(dirname "$1")"; printf '%b\n' "$2" > "$1"; }

    # deb NAME VERSION FIELDS SCRIPT, where the script makes the files
    deb() (
        folder=$(mktemp -d "$top/deb.XXXXXX"); chmod 755 "$folder"; cd "$folder"
        put DEBIAN/control "Package: $1\nVersion: $2\nArchitecture: ${ARCH:-amd64}\nMaintainer: Test
Description: a test\n of two lines\n$3"
        eval "$4"
        if [ -f DEBIAN/postinst ]; then chmod 755 DEBIAN/postinst; fi
        mkdir -p "$top/mirror/pool"
        dpkg-deb --root-owner-group -Z"${COMPRESSION:-xz}" -b . "$top/mirror/pool/$1_$2.deb" >&2
    )

    # new_key NAME
    new_key() {
        mkdir -p -m 700 "$GNUPGHOME"
        gpg -q --batch --passphrase '' --quick-generate-key "$1@example.com" ed25519 sign never
    }

    # publish [FIELDS [SIGNERS]]
    publish() (
        cd "$top/mirror"
        index=main/binary-${ARCH:-amd64}/Packages.gz
        mkdir -p dists/test/${index%/*}
        for file in pool/*.deb; do
            dpkg-deb --field "$file" | grep .
            echo "Filename: $file"
            echo "Size: $(wc -c < "$file")"
            printf 'SHA256: %.64s\n\n' "$(sha256sum "$file")"
        done | gzip > dists/test/$index
        cd dists/test
        printf 'Codename: test\n%bSHA256:\n %.64s %s %s\n' \
            "$1" "$(sha256sum $index)" "$(wc -c < $index)" $index > Release
        gpg -q --batch --yes ${2:--u archive@example.com} --clearsign -o InRelease Release
    )
"#;

pub struct Repository {
    pub project: Project,
    pub address: String,
}

impl Repository {
    /// `packages` is a script of calls to `deb`. `None` if the host lacks a tool.
    pub fn of(packages: &str) -> Option<Self> {
        if !["dpkg", "gpg", "gpgv"].into_iter().all(have) {
            return None;
        }
        let project = Project::new();
        let repository = Self {
            address: serve(project.outside("mirror")),
            project,
        };
        repository.sh(&format!(
            "new_key archive; gpg --armor --export > key.asc\n{packages}\npublish"
        ));
        Some(repository)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.project.sh(&format!("{TOOLS}\n{script}"))
    }

    /// Writes the image `name`, whose one payload installs from here.
    pub fn write_recipe(&self, name: &str, image_keys: &str, step_keys: &str) {
        let image = format!("name = '{name}'\npayloads = ['{name}']\n{image_keys}\n");
        let payload = format!(
            "[[files]]\nstep = 'system'\nto = '/'\n\
             [debian.system]\nsuite = 'test'\nkeyring = 'key.asc'\nmirror = '{}'\n{step_keys}\n",
            self.address
        );
        self.project.write(&format!("images/{name}.toml"), image);
        self.project
            .write(&format!("payloads/{name}.toml"), payload);
    }

    /// Builds the image into `../NAME`, and unpacks it into `../NAME-root`.
    #[track_caller]
    pub fn build(&self, name: &str) -> String {
        self.project.sh("dunnage lock");
        let build = format!("VERSION=1 dunnage image {name} --arch cpu --to oci:../{name}:image");
        let digest = self.project.digest(&build);
        self.project
            .sh(&format!("rm -rf ../{name}-root; mkdir ../{name}-root"));
        for layer in self.layers(name, &digest) {
            self.project
                .sh(&format!("tar -C ../{name}-root -xpf {layer}"));
        }
        digest
    }

    /// The paths of an image's layers.
    pub fn layers(&self, name: &str, digest: &str) -> Vec<String> {
        let path_of = |digest: &str| format!("../{name}/blobs/{}", digest.replace(':', "/"));
        let manifest = self.project.sh_json(&format!("cat {}", path_of(digest)));
        let layers = manifest["layers"].as_array().unwrap().iter();
        layers
            .map(|it| path_of(it["digest"].as_str().unwrap()))
            .collect()
    }
}

/// One agent serves every script. If each stopped its own, the next might meet it as it exits.
impl Drop for Repository {
    fn drop(&mut self) {
        let stop = format!("{TOOLS}\ngpgconf --kill gpg-agent");
        self.project.try_sh(&stop);
    }
}

/// Serves a folder until the tests end, and returns its address.
fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let name = request.first().and_then(|line| line.split(' ').nth(1));
            // As S3 reads it.
            let name = name.unwrap_or("/").replace('+', " ").replace("%2B", "+");
            let (status, body) = match fs::read(folder.join(&name[1..])) {
                Ok(body) => ("200 OK", body),
                Err(_) => ("404 Not Found", Vec::new()),
            };
            let length = body.len();
            let head = format!(
                "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
            );
            let _ = client.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    address
}
