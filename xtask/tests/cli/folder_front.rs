//! A front that is a folder: an application over a gated interpreter.

use dunnage_testkit::smallest_program;
use serde_json::json;

use crate::support::Project;

const GATED: &str = "app:1";
const SWAP: &str = "VERSION=2 dunnage swap app:1";
const BUILD: &str = "VERSION=2 dunnage image --arch cpu";

fn gated_application() -> Project {
    let project = Project::new();
    let image = "name = 'app'\ntag = '{version}'\npayloads = ['interpreter']\nfront = 'app'\n\
                 [config]\nentrypoint = ['/bin/python', '/app/main.py']\n";
    project.write("images/app.toml", image);
    project.write(
        "payloads/interpreter.toml",
        "[[files]]\nfrom = 'python'\nto = '/bin/'\n",
    );
    project.write(
        "payloads/app.toml",
        "[[files]]\nfrom = 'src'\nto = '/app'\n",
    );
    project.write_program("python", smallest_program());
    project.write("src/main.py", "one");
    project.write("src/old/gone.py", "");
    project.write("src/same.py", "");
    project.sh(&format!(
        "VERSION=1 dunnage image --arch cpu; dunnage gate {GATED} --exec true"
    ));
    project
}

#[test]
fn files_in_it_are_added_changed_and_removed_with_the_digest_of_a_full_build() {
    let project = gated_application();
    project.sh("printf two > src/main.py; rm -r src/old; mkdir src/new; touch src/new/come.py");

    let swap = project.json(SWAP);
    let comparison = &swap["proof"]["comparison"];
    let changes = json!({
        "/app/main.py": "changed",
        "/app/new": "added",
        "/app/new/come.py": "added",
        "/app/old": "removed",
        "/app/old/gone.py": "removed",
    });
    assert_eq!(comparison["front_changes"], changes);
    assert_eq!(comparison["identical_files"], 1);

    project.sh("dunnage copy app:2 oci:../swapped");
    project.sh("DUNNAGE_CACHE=../elsewhere dunnage verify oci:../swapped");
    assert_eq!(swap["digest"], project.digest(BUILD));

    // A file may become a folder, as the old layer is gone.
    project.sh("rm src/same.py; mkdir src/same.py; touch src/same.py/inside");
    assert_eq!(
        project.digest("VERSION=2 dunnage swap app:2"),
        project.digest(BUILD)
    );
}

#[test]
fn nothing_outside_it_may_change_and_nothing_in_it_may_gain_rights() {
    let project = gated_application();
    let rule = project.read("payloads/app.toml");
    let against = format!("{BUILD}; dunnage verify app:2 --against {GATED} --front /app");

    for (extra, words) in [
        ("to = '/application'", "/application"),
        ("to = '/bin/sitecustomize.py'", "/bin/sitecustomize.py"),
        ("to = '/app/root-shell'\nmode = 0o4755", "new rights"),
        ("to = '/app/open'\nmode = 0o666", "new rights"),
        ("to = '/app/theirs'\nowner = '7:7'", "new rights"),
    ] {
        let rules = format!("{rule}[[files]]\nfrom = 'src/same.py'\n{extra}\n");
        project.write("payloads/app.toml", rules);
        project.try_sh(SWAP).expect(1, &[words]);
    }
    project.try_sh(&against).expect(1, &["/app/theirs"]);

    project.write("payloads/app.toml", rule);
    project.sh("printf two > src/main.py");
    project.try_sh(&against).expect(0, &["only /app differs"]);
    project.sh("printf more >> python");
    project.try_sh(SWAP).expect(1, &["python"]);
    project.try_sh(&against).expect(1, &["/bin/python"]);
    project
        .try_sh(&format!(
            "{SWAP} --binary python --waive python --reason test"
        ))
        .expect(2, &["/app is a folder"]);
}

#[test]
fn a_folder_that_holds_another_payloads_files_is_no_front() {
    let project = gated_application();
    project.append(
        "payloads/interpreter.toml",
        "[[files]]\nfrom = 'python'\nto = '/app/.venv/'\n",
    );
    project
        .try_sh(BUILD)
        .expect(2, &["a folder that holds nothing else"]);
}

#[test]
fn a_file_may_not_pass_to_another_owner_that_the_folder_has() {
    let project = gated_application();
    let rule = project.read("payloads/app.toml");
    let data = "[[files]]\nto = '/app/data'\nowner = '7:7'\n";
    project.write("payloads/app.toml", format!("{rule}{data}"));
    project.sh(&format!(
        "VERSION=1 dunnage image --arch cpu; dunnage gate {GATED} --exec true"
    ));

    let theirs = "[[files]]\nfrom = 'src/main.py'\nto = '/app/'\nowner = '7:7'\n";
    project.write(
        "payloads/app.toml",
        format!("{rule}exclude = ['main.py']\n{data}{theirs}"),
    );
    project
        .try_sh(SWAP)
        .expect(1, &["/app/main.py", "new rights"]);
}

#[test]
fn a_link_that_a_full_build_refuses_is_refused() {
    let project = gated_application();
    project.sh("mkdir shared; touch shared/settings; ln -s ../shared/settings src/settings");
    for command in [BUILD, SWAP] {
        project.try_sh(command).expect(2, &["settings"]);
    }
}
