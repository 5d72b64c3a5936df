//! Scripts and the image's user, against the real kernel, `env` and loader.

use std::fs;
use std::os::unix::fs::chown;
use std::process::Command;

use dunnage_inspect::{CheckOptions, Status, check};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use crate::support::*;

/// Adds `/exec`, which starts `program`. Unlike a shell, it tries nothing else if that fails.
fn add_starter(root: &Root, program: &str) {
    let source = format!(
        "#include <unistd.h>
        int main() {{ execl(\"{program}\", \"main\", NULL); return 1; }}"
    );
    root.compile("cc", "/exec", &source, &["-static"]);
}

/// With `/usr/bin/tool`, the host's `env`, and `/exec`.
fn with_env() -> Root {
    let root = Root::with_glibc();
    root.program("/usr/bin/tool", &[]);
    add_starter(&root, "/start");
    let libraries = run(Command::new("ldd").arg("/usr/bin/env"));
    for file in libraries
        .split_whitespace()
        .filter(|it| it.starts_with('/'))
    {
        let name = dunnage_store::path::file_name(file);
        if !name.starts_with("ld-") {
            root.write(&format!("{SYSTEM}/{name}"), fs::read(file).unwrap());
        }
    }
    root.write("/usr/bin/env", fs::read("/usr/bin/env").unwrap());
    root
}

#[test]
fn a_script_starts_where_linux_and_env_start_it() {
    if !can_change_root() {
        return;
    }
    let root = with_env();
    root.write("/opt/hidden", root.read("/usr/bin/tool"));
    root.write("/usr/bin/wrapper", "#!/usr/bin/env tool\n");
    root.write("/usr/bin/text", "no program\n");
    root.write("/usr/bin/plain", root.read("/usr/bin/tool"));
    root.chmod("/usr/bin/plain", 0o644);
    root.write("/1", "#!/usr/bin/tool\n");
    for depth in 2..=5 {
        root.write(&format!("/{depth}"), format!("#!/{}\n", depth - 1));
    }

    let mut lines = strings::<Vec<_>>(&["", "/4", "/5", "usr/bin/tool", "tool", "/usr/bin"]);
    lines.push(format!("{}usr/bin/tool", "/".repeat(300)));
    for command in [
        "tool",
        "absent",
        "hidden",
        "/opt/hidden",
        "wrapper",
        "text",
        "plain",
    ] {
        for before in [" ", " \t", " -S ", " -S PATH=/opt "] {
            for after in ["", " ", " -u", "\r"] {
                lines.push(format!("/usr/bin/env{before}{command}{after}"));
            }
        }
    }

    let options = CheckOptions {
        env: strings(&["PATH=/usr/bin"]),
        ..entrypoint("/start")
    };
    for line in lines {
        root.write("/start", format!("#!{line}\n"));
        let real = root.start("/exec", &options.env);
        assert_agrees(&format!("{line:?}"), &check(&root.facts(), &options), &real);
    }
}

#[test]
fn what_env_cannot_start_is_explained() {
    let root = with_env();
    for (line, fault) in [
        ("tool\r", "has a carriage return in its #! line"),
        (
            "tool -u",
            "is run through env by `tool -u`, which is not found",
        ),
        ("A=b tool", "is a script whose #! lines lead to no program"),
        ("/start", "is a script whose #! lines lead to no program"),
    ] {
        root.write("/start", format!("#!/usr/bin/env {line}\n"));
        assert_eq!(
            root.failures(&entrypoint("/start")),
            [format!("/start {fault}")]
        );
    }
}

#[test]
fn the_working_folder_cannot_be_inside_a_file() {
    let root = Root::with_glibc();
    root.program("/main", &[]);
    let failures = |folder: &str| {
        root.failures(&CheckOptions {
            working_dir: Some(folder.into()),
            ..entrypoint("/main")
        })
    };
    assert_eq!(failures("/absent"), NONE);
    assert_eq!(
        failures("/main/x"),
        ["/main is a file, so /main/x cannot be the working folder"]
    );
}

fn as_user(user: &str) -> CheckOptions {
    CheckOptions {
        user: Some(user.into()),
        ..entrypoint("/app/bin/main")
    }
}

/// `/app/bin/main` needs `/app/lib/libq.so`, and the user `app` is in the group `video`.
fn with_accounts(runpath: &str) -> Root {
    let root = Root::with_glibc();
    root.library("/app/lib/libq.so", "", &[]);
    root.program(
        "/app/bin/main",
        &[
            "/app/lib/libq.so",
            &format!("-Wl,--enable-new-dtags,-rpath,{runpath}"),
        ],
    );
    root.write(
        "/etc/passwd",
        "root:x:0:0::/:\n\n app:hunter2:4001:4002::/:\n",
    );
    root.write(
        "/etc/group",
        "# groups\napp:x:4002:\nvideo:x:4003:other,app\n",
    );
    for (path, entry) in root.facts().iter() {
        if entry.is_folder() {
            root.chmod(path, 0o755);
        }
    }
    root
}

#[test]
fn a_name_needs_an_account_and_a_number_does_not() {
    let root = with_accounts("/app/lib");
    for user in ["app", "app:video", "7", "7:8", "app:", ":video"] {
        assert_eq!(
            root.status("user", &as_user(user)),
            Status::Passed,
            "{user}"
        );
    }
    for (user, why) in [
        ("nonroot", "there is no `nonroot` in /etc/passwd"),
        ("app:render", "there is no `render` in /etc/group"),
        ("-1", "-1 is not between 0 and 2147483647"),
    ] {
        assert_eq!(
            root.failures(&as_user(user)),
            [format!("the image runs as `{user}`, but {why}")]
        );
    }

    let stored = serde_json::to_string(&root.facts()).unwrap();
    assert!(!stored.contains("hunter2"));
}

#[test]
fn a_library_that_the_user_may_not_read_fails() {
    let root = with_accounts("/app/lib");
    root.chmod("/app/lib/libq.so", 0o700);
    assert_eq!(root.failures(&as_user("root")), NONE);
    let failures = root.failures(&as_user("app"));
    let expected = "/app/bin/main needs libq.so, but /app/lib/libq.so may not be read by user 4001";
    assert!(failures[0].starts_with(expected), "{failures:?}");
}

/// The files and folders that a start touches.
fn touched() -> Vec<&'static str> {
    vec![
        "/app",
        "/app/bin",
        "/app/bin/main",
        "/app/lib",
        "/app/lib/libq.so",
        "/usr/lib/libc.so.6",
        glibc_loader(),
    ]
}

prop_compose! {
    fn rights()(
        path in select(touched()),
        mode in select(&[0o700, 0o750, 0o705, 0o711, 0o744, 0o055, 0o755][..]),
        owner in select(&[0, 4001, 4009][..]),
        group in select(&[0, 4002, 4003][..]),
    ) -> (&'static str, u32, u32, u32) {
        (path, mode, owner, group)
    }
}

#[test]
fn rights_and_the_secure_mode_agree_with_linux_and_glibc() {
    if !can_run(&["/usr/sbin/chroot", "--userspec=4001:4002", "/", "true"]) {
        return;
    }
    // An empty RUNPATH would be the working folder, so the last one names a folder that is absent.
    let roots = ["/app/lib", "$ORIGIN/../lib", "/none"].map(with_accounts);
    for root in &roots {
        root.chmod("/", 0o755);
        add_starter(root, "/app/bin/main");
        // The loader reads this link to learn the program's `$ORIGIN`.
        root.link("/proc/self/exe", "/app/bin/main");
        root.chmod("/proc", 0o755);
        root.chmod("/proc/self", 0o755);
    }
    let users = select(
        &[
            ("app", "4001:4002", "4003"),
            ("app:app", "4001:4002", ""),
            ("4009", "4009:0", ""),
        ][..],
    );
    let set_id = select(&[0, 0, 0o4000, 0o2000][..]);
    let cases = (
        0..roots.len(),
        users,
        proptest::collection::vec(rights(), 0..3),
        set_id,
    );

    let outcome = TestRunner::new(seeded(200)).run(&cases, |(root, user, changes, set_id)| {
        let root = &roots[root];
        let (name, ids, groups) = user;
        let sound = touched().into_iter().map(|path| (path, 0o755, 0, 0));
        for (path, mode, owner, group) in sound.chain(changes) {
            chown(root.on_host(path), Some(owner), Some(group)).unwrap();
            let is_program = path == "/app/bin/main";
            root.chmod(path, if is_program { mode | set_id } else { mode });
        }

        let real = Command::new("/usr/sbin/chroot")
            .args([format!("--userspec={ids}"), format!("--groups={groups}")])
            .arg(root.path())
            .arg("/exec")
            .env("LD_LIBRARY_PATH", "/app/lib")
            .output()
            .unwrap();
        let options = CheckOptions {
            env: strings(&["LD_LIBRARY_PATH=/app/lib"]),
            ..as_user(name)
        };
        assert_agrees(name, &check(&root.facts(), &options), &real);
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}
