//! The three kinds of lock, and what is installed from them.

use dunnage_testkit::have;

use super::index::{Index, Wheel};
use super::{BUILD, SITE, UV, environment_of, from_pylock, installed_packages, unpack};
use crate::support::Project;

fn wheel_with_every_part() -> Wheel {
    let entry_points = "[console_scripts]\ntool = tool:main [extra]\n\n[other]\nnot = a:script\n";
    Wheel::draft("tool", "1.0")
        .field("License-Expression: MIT")
        .field("Requires-Dist: native")
        .field("Requires-Dist: windows; sys_platform == 'win32'")
        .file("tool/template.py", "def {{ name }}")
        .file("tool/a,b.txt", "comma")
        .program("tool/helper", "run me")
        .file("tool-1.0.dist-info/entry_points.txt", entry_points)
        .program(
            "tool-1.0.data/scripts/old",
            "#!python\r\nprint('old ran')\r\n",
        )
        .file("tool-1.0.data/scripts/plain", "text")
        .file("tool-1.0.data/platlib/beside.py", "x = 1")
        .file("tool-1.0.data/headers/tool.h", "int x;")
        .file("tool-1.0.data/data/share/tool/notes", "notes")
        .zip()
}

/// A locked project with an extra, groups, a second index and a folder of wheels.
fn uv_project() -> Project {
    let index = Index::start();
    let native = |tag| Wheel::draft("native", "2.0").tag(tag).zip();
    index.publish(&[
        wheel_with_every_part(),
        native("py3-none-any"),
        native("cp39-abi3-manylinux_2_28_x86_64"),
        native("cp312-cp312-manylinux2014_x86_64"),
        native("cp312-cp312-manylinux_2_99_x86_64"),
        native("cp313-cp313-manylinux_2_28_x86_64"),
        Wheel::plain("windows", "1"),
        Wheel::plain("gpu", "1"),
        Wheel::plain("linter", "1"),
    ]);
    let other = Index::start();
    other.publish(&[Wheel::plain("gpu", "1+cu130")]);

    let project = environment_of("uv.lock", "extras = ['gpu']\ngroups = ['serve']");
    let local = Wheel::plain("local", "3");
    project.write(&format!("wheels/{}", local.file), &local.bytes);
    let manifest = format!(
        "[project]
        name = 'app'
        version = '1'
        requires-python = '>=3.12'
        dependencies = ['tool']
        optional-dependencies = {{ gpu = ['gpu'], lint = ['linter'] }}
        [dependency-groups]
        dev = ['linter']
        serve = ['local']
        [tool.uv]
        find-links = ['wheels']
        sources.gpu.index = 'other'
        [[tool.uv.index]]
        url = '{}/simple'
        default = true
        [[tool.uv.index]]
        name = 'other'
        url = '{}/simple'
        explicit = true
        ",
        index.url, other.url
    );
    project.write("pyproject.toml", manifest);
    project.sh(&format!("{UV} lock"));
    project
}

#[test]
fn the_environment_is_the_one_that_uv_makes() {
    if !have("uv") || !have("umoci") {
        return;
    }
    let project = uv_project();
    assert_eq!(
        installed_packages(&project),
        "gpu-1+cu130 local-3 native-2.0 tool-1.0"
    );
    project.sh(&format!(
        "umask 022
        UV_PROJECT_ENVIRONMENT=$PWD/../venv {UV} sync --locked \
            --no-dev --extra gpu --group serve"
    ));

    // Of the installers' own files, only the names and modes can be the same.
    let describe = |venv: &str| {
        project.sh(&format!(
            "cd {venv}; export LC_ALL=C
            files() {{
                find bin lib include share -type f ! -name '*activate*' ! -name '*.pyc' \
                    ! -name '_virtualenv.*' ! -name pydoc.bat ! -name uv_cache.json \"$@\"
            }}
            files -printf '%p %m\\n' | sort
            files ! -name RECORD ! -name INSTALLER ! -name tool ! -name old \
                -exec sha256sum {{}} + | sort
            cat lib/*/*/*/RECORD | grep -v uv_cache | sed 's/,[^,]*,[^,]*$//' | sort"
        ))
    };
    assert_eq!(describe("../bundle/rootfs/opt/venv"), describe("../venv"));

    let bin = "../../../bin";
    let ran = project.sh(&format!(
        "cd ../bundle/rootfs/{SITE}; head -qn1 {bin}/tool {bin}/old
        PYTHONPATH=. python3 -B {bin}/tool; python3 {bin}/old"
    ));
    let shebang = "#!/opt/venv/bin/python";
    assert_eq!(ran, format!("{shebang}\n{shebang}\ntool ran\nold ran"));

    project.write(
        "../verify.py",
        "import base64, csv, hashlib
rows = [row for row in csv.reader(open('tool-1.0.dist-info/RECORD')) if row[1]]
for name, listed, size in rows:
    data = open(name, 'rb').read()
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')
    assert (listed, int(size)) == ('sha256=' + digest, len(data)), name
print(len(rows))",
    );
    let verify = format!("top=$PWD/..; cd ../bundle/rootfs/{SITE}; python3 $top/verify.py");
    assert_eq!(project.sh(&verify), "15");
    project.sh("grep -rqF pkg:pypi/gpu@1%2Bcu130 ../layout/blobs");
}

#[test]
fn a_stale_lock_is_an_error_and_other_settings_are_no_inputs() {
    if !have("uv") {
        return;
    }
    let project = uv_project();
    project.sh(BUILD);
    project.append("pyproject.toml", "[tool.linter]\nstrict = true\n");
    assert!(
        !project
            .try_sh(BUILD)
            .expect(0, &[])
            .stderr
            .contains("running")
    );

    let rebuilt = Wheel::plain("local", "3");
    project.write(&format!("wheels/{}", rebuilt.file), &rebuilt.bytes);
    project.sh(&format!("{UV} lock"));
    project.try_sh(BUILD).expect(0, &[&rebuilt.file, "changed"]);

    let required = "[tool.uv]\nrequired-version = '<0.10'";
    project.replace("pyproject.toml", "[tool.uv]", required);
    project.try_sh(BUILD).expect(2, &["toolchain = [\"uv="]);
    project.replace("pyproject.toml", required, "[tool.uv]");

    let lock = project.read("uv.lock");
    project.replace("pyproject.toml", "['tool']", "['tool', 'linter']");
    project
        .try_sh(BUILD)
        .expect(2, &["needs to be updated", "run `uv lock`"]);
    assert_eq!(project.read("uv.lock"), lock);
}

#[test]
fn a_file_that_declares_dynamic_dependencies_makes_the_lock_stale_too() {
    if !have("uv") {
        return;
    }
    let project = uv_project();
    let backend = "import pathlib
def prepare_metadata_for_build_editable(folder, *_, **__):
    needs = pathlib.Path('needs.txt').read_text().split()
    lines = ['Metadata-Version: 2.1', 'Name: app', 'Version: 1', 'Requires-Python: >=3.12']
    info = pathlib.Path(folder, 'app-1.dist-info')
    info.mkdir()
    (info / 'METADATA').write_text('\\n'.join(lines + [f'Requires-Dist: {it}' for it in needs]))
    return info.name";
    project.write("backend.py", backend);
    project.write("needs.txt", "tool");
    project.replace(
        "pyproject.toml",
        "dependencies = ['tool']",
        "dynamic = ['dependencies']",
    );
    project.replace("pyproject.toml", "optional-dependencies", "# ");
    project.replace("pyproject.toml", "sources.gpu", "# ");
    project.replace("payloads/app.toml", "extras = ['gpu']", "");
    project.append(
        "pyproject.toml",
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n\
         [tool.setuptools.dynamic]\ndependencies.file = ['needs.txt']\n",
    );
    project.sh(&format!("{UV} lock; {BUILD}"));

    project.append("needs.txt", " linter");
    project.try_sh(BUILD).expect(2, &["needs to be updated"]);
}

#[test]
fn a_member_of_a_workspace_is_chosen_and_another_must_be_omitted() {
    if !have("uv") || !have("umoci") {
        return;
    }
    let project = uv_project();
    for (name, needs) in [("server", "common"), ("common", "linter")] {
        let manifest = format!(
            "project = {{ name = '{name}', version = '1', dependencies = ['{needs}'] }}\n\
             build-system.requires = []\n"
        );
        project.write(&format!("members/{name}/pyproject.toml"), manifest);
    }
    let workspace = "[tool.uv]\nworkspace.members = ['members/*']\nsources.common.workspace = true";
    project.replace("pyproject.toml", "[tool.uv]", workspace);
    project.sh(&format!("{UV} lock"));

    let chosen = "extras = ['gpu']\ngroups = ['serve']";
    project.replace("payloads/app.toml", chosen, "package = 'server'");
    project.try_sh(BUILD).expect(2, &["no wheel of common"]);
    project.append("payloads/app.toml", "omit = ['common']\n");
    assert_eq!(installed_packages(&project), "linter-1 server-1");

    project.replace("members/common/pyproject.toml", "linter", "native");
    project.try_sh(BUILD).expect(2, &["needs to be updated"]);
}

#[test]
fn a_requirements_file_is_held_to_its_own_hashes() {
    if !have("umoci") {
        return;
    }
    let index = Index::start();
    let remote = Wheel::plain("remote", "1");
    index.publish(&[remote.clone(), Wheel::plain("remote", "2")]);
    let local = Wheel::plain("local", "1");
    let hash = |wheel: &Wheel| format!("--hash=sha256:{}", wheel.sha256());

    let project = environment_of("requirements.txt", "");
    project.write(&format!("wheels/{}", local.file), &local.bytes);
    let requirements = format!(
        "--index-url {}/simple\n--find-links wheels\n\
         Remote==1 \\\n    {}\n    # via app\nlocal==1 {}\n\
         absent==1 ; os_name == 'nt' {}\n",
        index.url,
        hash(&remote),
        hash(&local),
        hash(&local)
    );
    project.write("requirements.txt", requirements);
    assert_eq!(installed_packages(&project), "local-1 remote-1");

    // As PowerShell's `>` writes it, and for a glibc that uv has no name for.
    let clean = project.read("requirements.txt");
    let for_windows = format!("\u{feff}# made there\n{clean}").replace('\n', "\r\n");
    let utf16 = for_windows.encode_utf16().flat_map(u16::to_le_bytes);
    project.write("requirements.txt", Vec::from_iter(utf16));
    project.append("payloads/app.toml", "glibc = '2.41'\n");
    assert_eq!(installed_packages(&project), "local-1 remote-1");

    project.write("requirements.txt", clean.replace('\n', "\r"));
    assert_eq!(installed_packages(&project), "local-1 remote-1");

    let manifest = "project = { name = 'common', version = '1' }";
    project.write("libs/common/pyproject.toml", manifest);
    project.write("requirements.txt", clean + "./libs/common\n");
    project.try_sh(BUILD).expect(2, &["common", "`omit`"]);
    project.append("payloads/app.toml", "omit = ['common']\n");
    project.sh(BUILD);

    project.replace("requirements.txt", "Remote==1", "Remote==2");
    project.try_sh(BUILD).expect(2, &["remote", "listed hash"]);
    project.replace("requirements.txt", &hash(&remote), "");
    project
        .try_sh(BUILD)
        .expect(2, &["`remote` has no --hash", "--generate-hashes"]);
}

#[test]
fn a_pylock_is_read_with_its_markers_extras_and_groups() {
    if !have("umoci") {
        return;
    }
    let markers = [
        ("base", "'default' in dependency_groups"),
        ("gpu", "'gpu' in extras"),
        ("linter", "'dev' in dependency_groups"),
        ("old", "python_version < '3.9'"),
    ];
    let wheels = markers.map(|(name, _)| Wheel::plain(name, "1"));
    let project = from_pylock(&Index::start(), &wheels);
    let uses = "extras = ['gpu']\ndependency-groups = ['dev']\ndefault-groups = ['default']";
    project.replace("pylock.toml", "created-by", &format!("{uses}\ncreated-by"));
    for (name, marker) in markers {
        let line = format!("name = '{name}'");
        project.replace(
            "pylock.toml",
            &line,
            &format!("{line}\nmarker = {marker:?}"),
        );
    }
    assert_eq!(installed_packages(&project), "base-1");

    project.append("payloads/app.toml", "extras = ['GPU']\n");
    assert_eq!(installed_packages(&project), "base-1 gpu-1");
    project.append("payloads/app.toml", "groups = ['typo']\n");
    project.try_sh(BUILD).expect(2, &["no group `typo`"]);
}

#[test]
fn two_wheels_may_share_a_path_only_with_the_same_bytes_or_a_choice() {
    if !have("umoci") {
        return;
    }
    let index = Index::start();
    let holding = |name, text| Wheel::draft(name, "1").file("shared.py", text).zip();
    let same = [holding("first", "print(1)"), holding("second", "print(1)")];
    let project = from_pylock(&index, &same);
    project.sh(BUILD);

    let differing = [holding("first", "print(1)"), holding("second", "print(2)")];
    project.write("pylock.toml", index.pylock(&differing));
    project
        .try_sh(BUILD)
        .expect(2, &["first and second both hold", "shared.py", "prefer"]);

    project.append("payloads/app.toml", "prefer = ['second']\n");
    unpack(&project);
    let both = "python3 shared.py; python3 __pycache__/shared.cpython-312.pyc";
    let printed = project.sh(&format!("cd ../bundle/rootfs/{SITE}; {both}"));
    assert_eq!(printed, "2\n2");
}

#[test]
fn one_changed_dependency_is_all_that_is_fetched() {
    let index = Index::start();
    let kept = Wheel::plain("kept", "1");
    let project = from_pylock(&index, &[kept.clone(), Wheel::plain("small", "1")]);
    project.sh(BUILD);
    assert_eq!(index.take_downloads().len(), 2);

    project.write(
        "pylock.toml",
        index.pylock(&[kept, Wheel::plain("small", "2")]),
    );
    project.try_sh(BUILD).expect(0, &["pylock.toml changed"]);
    assert_eq!(index.take_downloads(), ["small-2-py3-none-any.whl"]);
}

#[test]
fn a_private_index_gets_its_login_from_netrc() {
    let index = Index::start();
    index.demand("Basic bWU6cEBzcw==");
    let project = from_pylock(&index, &[Wheel::plain("private", "1")]);
    let build = format!("NETRC=../netrc {BUILD}");

    project.write("../netrc", "machine 127.0.0.1 login me password SECRET");
    let refused = project.try_sh(&build);
    assert!(refused.status != 0 && !refused.stderr.contains("SECRET"));
    project.replace("../netrc", "SECRET", "p@ss");
    project.sh(&build);
}

#[test]
fn bytecode_depends_on_neither_the_cache_nor_the_cores_nor_the_neighbours() {
    let index = Index::start();
    let with_modules = |name: &str| {
        let mut draft = Wheel::draft(name, "1");
        for number in 0..100 {
            let text = format!("def f{number}(x):\n    return x in {{'a b', 'f7', '{name}', 1.5}}");
            draft = draft.file(&format!("{name}/m{number}.py"), text);
        }
        draft.zip()
    };
    let wheels = [with_modules("early"), with_modules("late")];

    // Here `late` is compiled by itself first.
    let project = from_pylock(&index, &wheels[1..]);
    project.sh(BUILD);
    project.write("pylock.toml", index.pylock(&wheels));
    let digest = project.digest(BUILD);

    // Only the downloads are shared with this store.
    let elsewhere = "mkdir -p ../cache/v1/blobs/sha256 ../cache/v1/tmp
        for blob in $(sed -n 's/^sha256 = \"\\(.*\\)\"/\\1/p' checksums/*); do
            cp -p $DUNNAGE_CACHE/v1/blobs/sha256/$blob ../cache/v1/blobs/sha256/ || true
        done
        DUNNAGE_CACHE=$PWD/../cache PYTHONHASHSEED=7 VERSION=1 \
            taskset -c 0 dunnage image --arch cpu";
    assert_eq!(project.digest(elsewhere), digest);
}

#[test]
fn each_platform_gets_the_wheels_that_its_tags_and_markers_choose() {
    if !have("umoci") {
        return;
    }
    let index = Index::start();
    let native = |name, machine| {
        let tag = format!("cp312-cp312-manylinux_2_28_{machine}");
        let wheel = Wheel::draft(name, "1").tag(&tag);
        wheel.file("machine.txt", machine).zip()
    };
    let wheels = [
        native("native", "x86_64"),
        native("native", "aarch64"),
        Wheel::plain("grace", "1"),
    ];
    index.publish(&wheels);
    let [x86, arm, grace] = wheels.map(|wheel| format!("--hash=sha256:{}", wheel.sha256()));
    let project = environment_of("requirements.txt", "");
    let url = &index.url;
    project.write(
        "requirements.txt",
        format!(
            "--index-url {url}/simple\nnative==1 {x86} {arm}\n\
             grace==1 ; platform_machine == 'aarch64' {grace}\n"
        ),
    );

    // The lock's only platform is what a build is for unless it names another.
    for (platform, machine, packages) in [
        ("linux/arm64", "aarch64", "grace-1 native-1"),
        ("linux/amd64", "x86_64", "native-1"),
    ] {
        project.sh(&format!("dunnage lock --platform {platform}"));
        assert_eq!(installed_packages(&project), packages);
        let marked = format!("../bundle/rootfs/{SITE}/machine.txt");
        assert_eq!(project.read(&marked), machine);
    }
}
