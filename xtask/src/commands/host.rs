use dunnage_release::host::this_machine;

use crate::output::Output;

pub fn run() -> Output {
    let host = this_machine();
    let json = serde_json::to_string_pretty(&host).expect("a profile is plain data");
    Output::new(json, host)
}
