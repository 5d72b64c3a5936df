//! Picks what failed tests printed out of the output of `cargo test`.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::Result;

/// A daemon that a test left behind would keep the pipe open for ever.
const WAIT_FOR_END_OF_OUTPUT: Duration = Duration::from_secs(5);

/// Shows the command's output as it comes. If it fails, the error holds the failed tests' reports.
pub fn run_and_keep_failures(command: &mut Command) -> Result {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let output = child.stdout.take().expect("it is piped");
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(copy_and_pick_reports(BufReader::new(output), io::stdout())));

    let status = child.wait()?;
    let reports = receiver.recv_timeout(WAIT_FOR_END_OF_OUTPUT);
    let reports = reports.unwrap_or(Ok(String::new()))?;
    if !status.success() {
        return Err(format!("{reports}{status}").into());
    }
    Ok(())
}

fn copy_and_pick_reports(output: impl BufRead, mut copy: impl Write) -> io::Result<String> {
    let mut reports = String::new();
    let mut is_in_report = false;
    for line in output.split(b'\n') {
        let line = format!("{}\n", String::from_utf8_lossy(&line?));
        copy.write_all(line.as_bytes())?;

        if line == "failures:\n" {
            is_in_report = true;
        } else if line.starts_with("test result: ") {
            is_in_report = false;
        } else if is_in_report {
            reports += &line;
        }
    }
    Ok(reports)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_reports_of_failed_tests_are_picked() {
        let output = "test a ... FAILED\nfailures:\n---- a stdout ----\n1 is not 2\n\
                      test result: FAILED.\ntest b ... ok\ntest result: ok.\n";
        let mut copy = Vec::new();
        let reports = copy_and_pick_reports(output.as_bytes(), &mut copy).unwrap();
        assert_eq!(reports, "---- a stdout ----\n1 is not 2\n");
        assert_eq!(copy, output.as_bytes());
    }
}
