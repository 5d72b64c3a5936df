//! `[debian.NAME]`, beside dpkg, update-alternatives, ldconfig, the loader and OpenSSL.

mod refusals;
mod repository;

use dunnage_testkit::have;

use repository::Repository;

const LOCK_FILE: &str = "checksums/linux-64.toml";

const SYSTEM: &str = r#"
    deb base-files 1 '' '
        put etc/os-release "ID=debian\nVERSION_ID=\"13\""; mkdir -m 1777 tmp; mkdir -m 700 root'
    deb base-passwd 1 '' '
        put usr/share/base-passwd/passwd.master "root:*:0:0:root:/root:/bin/sh"
        put usr/share/base-passwd/group.master "root:*:0:\nstaff:*:50:\nnogroup:*:65534:"'
    COMPRESSION=gzip deb libdata 1 'Multi-Arch: same' 'put lib/data/one one'
    COMPRESSION=none deb small-awk 1 'Provides: awk\nPriority: required' '
        put usr/bin/small-awk small; put usr/share/small.1 manual
        put DEBIAN/postinst "set -e
            update-alternatives --install /usr/bin/awk awk /usr/bin/small-awk 5 \
                --slave /usr/share/awk.1 awk.1 /usr/share/small.1"'
    deb big-awk 1 'Provides: awk' '
        put usr/bin/big-awk big
        put DEBIAN/postinst "set -e
            for name in awk; do
                update-alternatives --install /usr/bin/\$name \$name /usr/bin/big-\$name 10
            done"'
    deb tool 1:2+b1 'Source: tools (1:2)\nPre-Depends: awk\nDepends: gone | libdata (>= 1)' '
        put bin/tool tool; chmod 4755 bin/tool; ln bin/tool bin/twin; ln -s tool bin/link
        put etc/tool.conf setting; put DEBIAN/conffiles /etc/tool.conf
        find bin etc -type f | xargs md5sum > DEBIAN/md5sums'
    deb daemon 1 '' '
        put usr/lib/sysusers.d/a.conf "u declared - \"A daemon\"\nm declared staff"
        put DEBIAN/postinst "set -e
            adduser --system --group --home /var/lib/daemon --quiet daemon >/dev/null"'
"#;

#[test]
fn packages_are_installed_as_dpkg_installs_them() {
    let Some(repository) = Repository::of(SYSTEM) else {
        return;
    };
    let project = &repository.project;
    repository.write_recipe("app", "", "packages = ['tool']");
    project
        .try_sh("dunnage image --arch cpu")
        .expect(2, &["not pinned", "dunnage lock"]);
    let digest = repository.build("app");

    let lock = project.read(LOCK_FILE);
    assert!(lock.contains("pool/small-awk_1.deb"), "{lock}");
    assert!(
        !lock.contains("big-awk") && !lock.contains("127.0.0.1"),
        "{lock}"
    );

    // dpkg unpacks the same packages, and runs no script.
    project.sh(r#"
        PATH=$PATH:/usr/sbin:/sbin; cd ..
        mkdir -p peer/var/lib/dpkg peer/usr/bin peer/usr/lib
        ln -s usr/bin usr/lib peer
        dpkg --root="$PWD/peer" --log=/dev/null --force-not-root --force-depends --unpack \
            mirror/pool/base-* mirror/pool/libdata* mirror/pool/small* mirror/pool/tool*
        for root in peer app-root; do
            (cd $root; stat -c '%n %a %F %N' tmp root usr/bin/tool usr/bin/twin usr/bin/link bin
             cat lib/data/one bin/twin
             dpkg-query --admindir=var/lib/dpkg -W \
                -f '${binary:Package} ${Version} ${Description}\n'
             dpkg-query --admindir=var/lib/dpkg -L tool libdata | sort) > $root.txt
        done
        diff peer.txt app-root.txt >&2"#);
    let dpkg = "dpkg --root=\"$PWD/../app-root\"";
    assert_eq!(project.sh(&format!("{dpkg} --verify tool")), "");
    let edited = project.sh(&format!(
        "echo >> ../app-root/etc/tool.conf; {dpkg} --verify tool"
    ));
    assert!(edited.ends_with("c /etc/tool.conf"), "{edited}");

    let sbom = project.sh("cat $(grep -l spdxVersion ../app/blobs/sha256/*)");
    let purl = "pkg:deb/debian/tool@1:2%2Bb1?arch=amd64&distro=debian-13&upstream=tools%401:2";
    assert!(sbom.contains(purl), "{sbom}");

    // The cache is enough, and another cache gives the same image.
    project.sh("mv ../mirror ../away");
    assert_eq!(repository.build("app"), digest);
    project.sh("mv ../away ../mirror; rm -rf ../cache");
    assert_eq!(repository.build("app"), digest);
}

#[test]
fn on_a_base_only_what_it_lacks_is_added_and_its_records_go_on() {
    let Some(repository) = Repository::of(SYSTEM) else {
        return;
    };
    let project = &repository.project;
    repository.write_recipe("base", "", "packages = ['tool']");
    repository.build("base");

    repository.sh("deb libdata 2 'Multi-Arch: same' 'put lib/data/one two'
        deb user 1 'Depends: tool, libdata (>= 2)' 'put sbin/user user'
        publish");
    let image = "base = 'oci:../base:image'\n[users.app]\nuid = 100";
    repository.write_recipe("app", image, "packages = ['user', 'big-awk', 'daemon']");
    let digest = repository.build("app");

    let pins = project.json("dunnage lock");
    let pinned = |image: &str| pins["debian"][image]["packages"].as_object().unwrap();
    let added = Vec::from_iter(pinned("app/system").keys());
    assert_eq!(added, ["big-awk", "daemon", "libdata", "user"]);
    assert_eq!(pinned("base/system")["libdata"]["version"], "1");

    let in_root = |script: &str| project.sh(&format!("cd ../app-root; {script}"));
    assert_eq!(in_root("cat lib/data/one usr/sbin/user"), "two\nuser");
    assert_eq!(
        in_root("dpkg-query --admindir=var/lib/dpkg -W -f '${Version} ' libdata tool"),
        "2 1:2+b1"
    );

    let awk = in_root("update-alternatives --root \"$PWD\" --query awk");
    for line in [
        "Best: /usr/bin/big-awk",
        "Value: /usr/bin/big-awk",
        "Alternative: /usr/bin/small-awk\nPriority: 5\nSlaves:\n awk.1 /usr/share/small.1",
    ] {
        assert!(awk.contains(line), "{awk}");
    }
    assert_eq!(in_root("readlink usr/bin/awk"), "/etc/alternatives/awk");

    assert_eq!(
        in_root("cat etc/passwd"),
        "root:*:0:0:root:/root:/bin/sh\n\
         app:x:100:100::/home/app:/sbin/nologin\n\
         declared:x:101:101:A daemon:/:/usr/sbin/nologin\n\
         daemon:x:102:102::/var/lib/daemon:/usr/sbin/nologin"
    );
    assert_eq!(in_root("grep staff etc/group"), "staff:*:50:declared");
    let layer = repository.layers("app", &digest).pop().unwrap();
    let home = project.sh(&format!(
        "tar --numeric-owner -tvf {layer} | grep lib/daemon"
    ));
    assert!(home.contains(" 102/102 "), "{home}");
}

#[test]
fn the_loader_cache_is_ldconfigs_and_the_real_loader_finds_a_library_by_it() {
    if !have("cc") {
        return;
    }
    let packages = r#"
        library() { mkdir -p "$(dirname "$1")"; echo 'int f(void) { return 0; }' |
            cc -shared -fPIC -xc - -Wl,-soname,"$2" -o "$1"; }
        deb libc 1 '' '
            lib=lib/x86_64-linux-gnu; mkdir -p $lib lib64
            cp /$lib/libc.so.6 /$lib/ld-linux-x86-64.so.2 $lib
            ln -s /$lib/ld-linux-x86-64.so.2 lib64
            put etc/ld.so.conf "include /etc/ld.so.conf.d/*.conf"'
        deb libs 1 'Depends: libc' '
            put etc/ld.so.conf.d/a.conf "/opt/a # first\n/opt/missing"
            library opt/a/libq.so.1.2 libq.so.1; library opt/a/libq.so.1.10 libq.so.1
            ln -s libq.so.1.10 opt/a/libq.so
            for name in libq.so.1 libq.so.9 libq.so.10 libq2.so libq-a.so libqa.so libQ.so; do
                library usr/lib/$name $name
            done
            library usr/lib/blas/libblas.so.3 libblas.so.3; put usr/lib/libtext.so text
            put DEBIAN/postinst "set -e
                update-alternatives --install /usr/lib/libblas.so.3 blas \
                    /usr/lib/blas/libblas.so.3 1"
            mkdir usr/bin; echo "int f(void); int main(void) { return f(); }" |
                cc -xc - -xnone opt/a/libq.so -o usr/bin/app'
    "#;
    let Some(repository) = Repository::of(packages) else {
        return;
    };
    let project = &repository.project;
    let image = "[config]\nentrypoint = ['/usr/bin/app']";
    repository.write_recipe("app", image, "packages = ['libs']");
    repository.build("app");
    assert_eq!(
        project.sh("readlink ../app-root/opt/a/libq.so.1"),
        "libq.so.1.10"
    );

    let list = "/sbin/ldconfig -p -C ../app-root/etc/ld.so.cache | grep '=>'";
    let ours = project.sh(list);
    assert!(ours.contains("/lib/libblas.so.3"), "{ours}");

    let can_chroot = project.try_sh("unshare -r true").status == 0;
    if !dunnage_testkit::require("user namespaces", can_chroot) {
        return;
    }
    // Only the cache leads to /opt/a, and the loader falls back to /lib without it.
    let loaded = project.sh("unshare -r --root=../app-root /usr/bin/app
        unshare -r --root=../app-root /lib64/ld-linux-x86-64.so.2 --list /usr/bin/app");
    assert!(loaded.contains("/opt/a/libq.so.1"), "{loaded}");
    project.sh("rm ../app-root/etc/ld.so.cache; unshare -r /sbin/ldconfig -r ../app-root");
    assert_eq!(ours, project.sh(list));
}

#[test]
fn certificates_are_bundled_and_linked_as_openssl_links_them() {
    if !have("openssl") {
        return;
    }
    let packages = r#"
        root() { openssl req -x509 -newkey ed25519 -nodes -keyout /dev/null -utf8 -subj "$2" \
            -out "usr/share/ca-certificates/mozilla/$1.crt"; }
        deb ca-certificates 1 '' '
            mkdir -p usr/share/ca-certificates/mozilla
            root "Plain (one)" "/C=US/O=Example/CN=Root"
            root Same "/C=us/O= EXAMPLE /CN=root"
            root Főtanúsítvány "/O=Fő  Tanúsítvány+OU=Two/L=$(printf %0128d 2)"'
    "#;
    let Some(repository) = Repository::of(packages) else {
        return;
    };
    repository.write_recipe("app", "", "packages = ['ca-certificates']");
    repository.build("app");
    let links = repository.project.sh(r#"cd ../app-root; mkdir ../peer
        cat usr/share/ca-certificates/mozilla/* | cmp - etc/ssl/certs/ca-certificates.crt >&2
        for link in etc/ssl/certs/*.pem; do cp ".$(readlink "$link")" "../peer/${link##*/}"; done
        openssl rehash ../peer
        (cd ../peer; ls *.[0-9]) > ../peer.txt
        cd etc/ssl/certs; ls *.[0-9] | diff - ../../../../peer.txt >&2
        readlink *.[0-9] | LC_ALL=C sort"#);
    assert_eq!(links, "Főtanúsítvány.pem\nPlain_=one=.pem\nSame.pem");
}

#[test]
fn with_no_mirror_in_the_recipe_that_of_apt_is_used() {
    let Some(repository) = Repository::of("deb tool 1 '' 'put bin/tool tool'") else {
        return;
    };
    let project = &repository.project;
    let address = &repository.address;
    repository.write_recipe("app", "", "packages = ['tool']");
    project.replace("payloads/app.toml", &format!("mirror = '{address}'"), "");
    project.write("../sources.list", format!("deb {address} test main\n"));
    let sources = project.outside("sources.list");
    let settings = format!("Dir::Etc::SourceList {sources:?};\nDir::Etc::SourceParts \"-\";\n");
    project.write("../apt.conf", settings);

    project.sh("export APT_CONFIG=../apt.conf; dunnage lock; dunnage image --arch cpu");
    assert!(project.read(LOCK_FILE).contains("pool/tool_1.deb"));
}

#[test]
fn a_diverted_file_moves_aside_whether_it_is_a_packages_or_the_bases() {
    let packages = r#"
        diverter() { deb $1 1 '' "put usr/bin/$2 $1
            put DEBIAN/preinst 'dpkg-divert --package $1 --add --rename $3 /usr/bin/$2
                dpkg-divert --divert /usr/bin/unused.old /usr/bin/unused'
            chmod 755 DEBIAN/preinst"; }
        deb middle 1 '' 'put usr/bin/one middle; put usr/bin/two middle; put usr/bin/three middle'
        diverter early one '--divert /usr/bin/one.real'
        diverter tardy two
        diverter upper three
    "#;
    let Some(repository) = Repository::of(packages) else {
        return;
    };
    repository.write_recipe("base", "", "packages = ['early', 'middle', 'tardy']");
    repository.build("base");
    repository.write_recipe("app", "base = 'oci:../base:image'", "packages = ['upper']");
    repository.build("app");

    let in_root = |script: &str| repository.project.sh(&format!("cd ../app-root; {script}"));
    assert_eq!(
        in_root("cd usr/bin; LC_ALL=C grep . * | xargs"),
        "one:early one.real:middle three:upper three.distrib:middle two:tardy two.distrib:middle"
    );
    assert_eq!(
        in_root("dpkg-divert --admindir var/lib/dpkg --truename /usr/bin/three"),
        "/usr/bin/three.distrib"
    );

    repository.sh("deb middle 2 '' 'put usr/bin/one upgraded'; publish");
    repository.write_recipe(
        "app",
        "base = 'oci:../base:image'",
        "packages = ['middle=2']",
    );
    repository.build("app");
    assert_eq!(
        in_root("cat usr/bin/one usr/bin/one.real"),
        "early\nupgraded"
    );
}

#[test]
fn a_backport_is_taken_only_where_it_is_needed() {
    let packages = "deb lib 1 '' 'put usr/lib/data one'; deb tool 1 'Depends: lib' ''";
    let Some(repository) = Repository::of(packages) else {
        return;
    };
    repository.sh("cp -r ../mirror ../stable
        deb lib 2 '' 'put usr/lib/data two'; deb tool 2 'Depends: lib' ''
        rm ../mirror/pool/*_1.deb; publish 'NotAutomatic: yes\\n'
        mv ../mirror ../stable/backports; mv ../stable ../mirror");
    let keys = format!(
        "packages = ['tool (>= 2)']\n\
         repositories = [{{ suite = 'test', mirror = '{}/backports', keyring = 'key.asc' }}]",
        repository.address
    );
    repository.write_recipe("app", "", &keys);
    let pinned = &repository.project.json("dunnage lock")["debian"]["app/system"]["packages"];
    assert_eq!(pinned["tool"]["version"], "2");
    assert_eq!(pinned["lib"]["version"], "1");
}

#[test]
fn a_distroless_base_is_known_and_a_flat_repository_adds_to_the_first() {
    let packages = "deb lib 1 '' 'put usr/lib/data one'
        deb tool 1 'Depends: lib' 'put usr/bin/tool old'";
    let Some(repository) = Repository::of(packages) else {
        return;
    };
    let project = &repository.project;
    project.write("lib", "Package: lib\nVersion: 1\nArchitecture: amd64\n");
    project.write("images/base.toml", "name = 'base'\npayloads = ['base']\n");
    project.write(
        "payloads/base.toml",
        "[[files]]\nfrom = 'lib'\nto = '/var/lib/dpkg/status.d/'\n",
    );
    repository.build("base");

    repository.sh(r#"
        deb tool 2 'Depends: lib' 'put usr/bin/tool new'; publish
        (cd ../mirror; mkdir flat; cp dists/test/main/binary-amd64/Packages.gz flat
         sed 's|main/binary-amd64/||; /Codename/d' dists/test/Release |
            gpg -q --clearsign > flat/InRelease)
        mv ../mirror/pool/tool_2.deb ..; publish; mv ../tool_2.deb ../mirror/pool"#);
    let keys = format!(
        "packages = ['tool']\n\
         repositories = [{{ suite = 'flat/', mirror = '{}', keyring = 'key.asc' }}]",
        repository.address
    );
    repository.write_recipe("app", "base = 'oci:../base:image'", &keys);
    repository.build("app");
    assert_eq!(project.read("../app-root/usr/bin/tool"), "new\n");
    assert!(!project.read(LOCK_FILE).contains("lib_1.deb"));
}

#[test]
fn each_platform_has_its_own_packages() {
    let Some(repository) = Repository::of(SYSTEM).filter(|_| have("umoci")) else {
        return;
    };
    let project = &repository.project;
    repository.write_recipe("app", "", "packages = ['libdata']");
    project.sh("dunnage lock");
    repository.sh(&format!(
        "export ARCH=arm64; mv ../mirror/pool ../pool-amd64
        {}
        publish; mv ../pool-amd64/* ../mirror/pool",
        SYSTEM.replace(" 1 '", " 1+arm '")
    ));

    let both = "--platform linux/amd64,linux/arm64";
    project
        .try_sh(&format!("dunnage image --arch cpu {both}"))
        .expect(2, &["linux/arm64: ", &format!("dunnage lock {both}")]);
    project.sh(&format!(
        "dunnage lock {both}; dunnage image --arch cpu {both}"
    ));
    for (architecture, version) in [("amd64", "1"), ("arm64", "1+arm")] {
        let installed = project.sh(&format!(
            "dunnage image --arch cpu --platform linux/{architecture} --to oci:../out:t >&2
            umoci raw unpack --rootless --image ../out:t ../{architecture}
            dpkg-query --admindir=../{architecture}/var/lib/dpkg -W libdata"
        ));
        assert_eq!(installed, format!("libdata:{architecture}\t{version}"));
    }
}
