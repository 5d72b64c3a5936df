//! The commands of `docs/walkthrough.md`, as a reader would type them.

use crate::support::{Project, repository};

#[test]
fn every_command_of_the_walkthrough_works() {
    let page = std::fs::read_to_string(repository().join("docs/walkthrough.md")).unwrap();
    let blocks = page.split("```sh\n").skip(1);
    let script: String = blocks.map(|it| it.split("```").next().unwrap()).collect();

    let printed = [
        "tested on: cpu (exec)",
        "the proof holds",
        "greetings from 1.1",
    ];
    Project::with_toolchains()
        .try_sh(&script)
        .expect(0, &printed);
}
