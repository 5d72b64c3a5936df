//! Sources: archives, commits, patches, and a vendor's libraries.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use crate::steps::{BUILD, built_file, with_command, with_payload};
use crate::support::Project;

const TEXT: &str = "one\ntwo\nthree\nfour\nfive\nsix\nseven\neight\nnine\n";
const PATCH: &str = "--- a/text
+++ b/text
@@ -1,2 +1,2 @@
-one
+ONE
 two
@@ -8,2 +8,2 @@
 eight
-nine
+NINE
";

/// Serves `../www` on loopback.
pub struct Server {
    python: Child,
    /// It ends with a slash.
    pub url: String,
}

impl Server {
    pub fn start(project: &Project) -> Self {
        let mut shell = project.shell(
            "exec python3 -u -m http.server --bind 127.0.0.1 --directory ../www 0 2>/dev/null",
        );
        let mut python = shell.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(python.stdout.take().unwrap()).lines();
        let greeting = lines.next().unwrap().unwrap();
        let url = greeting.split(['(', ')']).nth(1).unwrap().into();
        Self { python, url }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.python.kill().unwrap();
        self.python.wait().unwrap();
    }
}

#[test]
fn a_git_commit_is_patched_and_a_patch_that_fails_stops_the_build_before_any_compile() {
    let project = with_command("true");
    project.write("../upstream/text", TEXT);
    let commit = project.sh("git init -q; cd ../upstream
        git init -q; git add .; git commit -qm one; git rev-parse HEAD
        echo later > text; git commit -qam two");
    let tables = format!(
        "files = [{{ step = 'first', to = '/app' }}, {{ step = 'make', to = '/app' }}]
        [command.first]
        inputs = ['src']
        run = 'touch $OUT/first'
        [source.make]
        git = '../upstream'
        commit = '{commit}'
        patches = ['patches/*.patch']"
    );
    project.write("payloads/app.toml", tables);
    project.write("patches/1.patch", PATCH);
    project.write("patches/2.patch", PATCH.replace("-one\n+ONE", "-ONE\n+One"));
    let failed = project
        .try_sh(BUILD)
        .expect(2, &["patches/2.patch does not apply", "hunk #2"]);
    assert!(!failed.stderr.contains("command.first: running"));

    project.sh("rm patches/2.patch");
    let expected = TEXT.replace("one", "ONE").replace("nine", "NINE");
    assert_eq!(built_file(&project, "text"), expected.trim_end());

    let before = project.digest(BUILD);
    project.replace("patches/1.patch", "+NINE", "+Nine");
    let after = project.digest(BUILD);
    project
        .try_sh(&format!("dunnage diff {before} {after}"))
        .expect(1, &["patches/1.patch"]);
}

#[test]
fn archives_are_pinned_verified_and_then_not_needed() {
    let project = with_payload("");
    project.write("../www/top/text", TEXT);
    project.write("../www/top/LICENSE", "terms");
    project.sh("cd ../www
        for kind in gz xz bz2; do python3 -m tarfile -c a.tar.$kind top; done
        python3 -m zipfile -c a.whl top
        cp a.tar.xz data.tar.xz; echo 2.0 > debian-binary; ar rc a.deb debian-binary data.tar.xz");
    let server = Server::start(&project);
    let archives = ["a.tar.gz", "a.tar.xz", "a.tar.bz2", "a.whl", "a.deb"];
    for (number, archive) in archives.iter().enumerate() {
        let tables = format!(
            "[source.s{number}]
            url = '{}{archive}'
            subfolder = 'top'
            [[files]]
            step = 's{number}'
            to = '/app/{number}'\n",
            server.url
        );
        project.append("payloads/app.toml", &tables);
    }
    project.try_sh(BUILD).expect(2, &["not pinned"]);
    project.sh("DUNNAGE_CACHE=../locker dunnage lock; cd ../www; cp a.deb whole.deb");

    project.damage("../www/a.deb", 100);
    project
        .try_sh(BUILD)
        .expect(2, &["a.deb", "digest mismatch"]);
    project.sh("head -c 100 ../www/whole.deb > ../www/a.deb");
    assert_ne!(project.try_sh(BUILD).status, 0);
    project.sh(&format!(
        "cp ../www/whole.deb ../www/a.deb; {BUILD}; dunnage cache verify"
    ));

    // The edit makes each step run again.
    drop(server);
    project.replace(
        "payloads/app.toml",
        "subfolder",
        "license = 'MIT'\nsubfolder",
    );
    for number in 0..archives.len() {
        assert_eq!(
            built_file(&project, &format!("{number}/text")),
            TEXT.trim_end()
        );
    }
    let license = project.sh("tar -xzOf ../out.tgz usr/share/licenses/s3/LICENSE");
    assert_eq!(license, "terms");

    let other_sha256 = format!("[source.s0]\nsha256 = '{}'", "0".repeat(64));
    project.replace("payloads/app.toml", "[source.s0]", &other_sha256);
    project.try_sh(BUILD).expect(2, &["not pinned"]);
}

#[test]
fn a_vendor_library_comes_with_its_closure_its_links_and_only_the_wanted_data() {
    let project = with_payload(
        "[[files]]
        from = 'vendor/lib/librocblas.so.4'
        to = '/app'
        closure = true
        prune = true",
    );
    project.sh(r#"mkdir -p vendor/lib/rocblas/library; cd vendor/lib
        library() {
            name=$1; shift
            echo "int in_$$_${#name};" | cc -x c - -x none -shared -nostdlib \
                -Wl,--no-as-needed,-rpath,'$ORIGIN',-soname,$name -o $name.0 "$@"
            ln -s $name.0 $name
        }
        library libdeep.so.1
        library libhelper.so.2 libdeep.so.1
        library librocblas.so.4 libhelper.so.2
        library libunrelated.so.1
        for gfx in gfx1100 gfx1151; do
            head -c 5000 /dev/zero > rocblas/library/TensileLibrary_lazy_$gfx.dat
            echo > rocblas/library/TensileLibrary_Type_HH_$gfx.co
        done"#);
    project
        .try_sh("dunnage payload --arch gfx1151 --out ../out.tgz")
        .expect(0, &["left out 2 files for other GPUs, which saves 5.00 kB"]);

    let listed = project.sh("tar -tzf ../out.tgz | grep -v '/$' | sed 's,.*/,,'");
    let expected = [
        "libdeep.so.1",
        "libdeep.so.1.0",
        "libhelper.so.2",
        "libhelper.so.2.0",
        "librocblas.so.4",
        "librocblas.so.4.0",
        "TensileLibrary_Type_HH_gfx1151.co",
        "TensileLibrary_lazy_gfx1151.dat",
    ];
    assert_eq!(listed, expected.join("\n"));
}

#[test]
fn a_patch_may_be_a_link() {
    let project = with_payload(
        "files = [{ step = 'make', to = '/app' }]
        source.make = { path = 'upstream', patches = ['patches/*.patch'] }",
    );
    project.write("upstream/text", TEXT);
    project.write("shared/fix", PATCH);
    project.sh("mkdir patches; ln -s ../shared/fix patches/1.patch");
    assert!(built_file(&project, "text").starts_with("ONE"));
}

#[test]
fn the_login_and_the_query_of_a_url_are_written_nowhere() {
    let project = with_payload("");
    project.sh("mkdir ../www; echo text > ../www/text; tar -C ../www -cf ../www/a.tar text");
    let server = Server::start(&project);
    let url = |file: &str| {
        let with_login = server.url.replace("://", "://me:SECRET@");
        format!("{with_login}{file}?token=SECRET")
    };
    let assert_hidden = |keys: &str, command: &str, status: i32| {
        let payload = format!("files = [{{ step = 's', to = '/app' }}]\n[source.s]\n{keys}");
        project.write("payloads/app.toml", payload);
        let ran = project.try_sh(command).expect(status, &[]);
        let printed = ran.stdout + &ran.stderr;
        assert!(!printed.contains("SECRET"), "{printed}");
        let search = "mkdir -p checksums; grep -rl SECRET checksums $DUNNAGE_CACHE";
        assert_eq!(project.try_sh(search).stdout, "");
    };

    let archive = format!("url = '{}'", url("a.tar"));
    assert_hidden(&archive, BUILD, 2);
    assert_hidden(&format!("{archive} oops"), BUILD, 2);
    assert_hidden(
        &format!("url = '{}'", url("absent.tar")),
        "! dunnage lock --json",
        0,
    );
    let commit = format!(
        "git = '{}'\ncommit = '{}'",
        url("absent.git"),
        "0".repeat(40)
    );
    assert_hidden(&commit, BUILD, 3);
    assert_hidden(&archive, &format!("dunnage lock --json; {BUILD} --json"), 0);

    // The first release wrote the whole URL. That still holds, and `lock` rewrites it.
    let lock_file = "checksums/linux-64.toml";
    let current = project.read(lock_file);
    let heading = current
        .lines()
        .find(|line| line.starts_with("[archives"))
        .unwrap();
    project.replace(
        lock_file,
        heading,
        &format!("[archives.'{}']", url("a.tar")),
    );
    project.sh(&format!("rm ../www/a.tar; {BUILD}; dunnage lock"));
    assert_eq!(project.read(lock_file), current);
}
