//! JUnit XML, as pytest, CTest, GoogleTest, Maven, nextest and their like write it.

use dunnage_store::{Context, Result, bad_input};
use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use super::run::{CheckId, CheckResult, ResultStatus, Run};

const NOT_JUNIT: &str = "not a JUnit report";
const VERSION_PROPERTY: &str = "dunnage.version";
const PLATFORM_PROPERTY: &str = "dunnage.platform";

#[derive(Default)]
struct Report {
    run: Run,
    /// The test whose element is open.
    test: Option<CheckResult>,
    is_marked_not_run: bool,
    /// Some suite counts failures or errors, whether or not its tests show them.
    counts_a_failure: bool,
}

pub(super) fn parse(xml: &[u8]) -> Result<Run> {
    let mut reader = Reader::from_reader(xml);
    reader.config_mut().expand_empty_elements = true;
    let mut report = Report::default();
    let mut depth = 0_usize;
    loop {
        match reader.read_event().or_bad_input(NOT_JUNIT)? {
            Event::Start(element) => {
                let name = element.local_name();
                if depth == 0 && !matches!(name.as_ref(), b"testsuites" | b"testsuite") {
                    return Err(bad_input!(
                        "{NOT_JUNIT}: it does not begin with <testsuites>"
                    ));
                }
                depth += 1;
                report.open(&element)?;
            }
            Event::End(element) => {
                depth -= 1;
                if element.local_name().as_ref() == b"testcase" {
                    report.run.results.extend(report.test.take());
                }
            }
            Event::Eof if depth > 0 => return Err(bad_input!("the report is cut short")),
            Event::Eof => return report.finish(),
            _ => {}
        }
    }
}

impl Report {
    fn open(&mut self, element: &BytesStart) -> Result<()> {
        match element.local_name().as_ref() {
            b"testsuites" | b"testsuite" => {
                for count in ["failures", "errors"] {
                    let count = attribute(element, count)?.and_then(|it| it.parse::<u64>().ok());
                    self.counts_a_failure |= count.is_some_and(|count| count > 0);
                }
            }
            b"testcase" => {
                self.is_marked_not_run = attribute(element, "status")?.as_deref() == Some("notrun");
                self.run
                    .results
                    .extend(self.test.replace(test_of(element)?));
            }
            b"failure" => self.weaken(ResultStatus::Fail),
            b"error" => self.weaken(ResultStatus::Error),
            b"skipped" if self.test.is_some() => self.weaken(self.status_of_skip(element)?),
            b"property" => self.read_property(element)?,
            _ => {}
        }
        Ok(())
    }

    /// CTest also writes `<skipped>` for a test that it could not start, which fails its run. It marks
    /// both as not run, and begins the message of a true skip with `SKIP_`.
    fn status_of_skip(&self, element: &BytesStart) -> Result<ResultStatus> {
        let message = attribute(element, "message")?;
        let could_not_start =
            self.is_marked_not_run && message.is_some_and(|it| !it.starts_with("SKIP_"));
        Ok(match could_not_start {
            true => ResultStatus::Error,
            false => ResultStatus::Skip,
        })
    }

    /// Outside any test, it is the suite's own set-up that went wrong.
    fn weaken(&mut self, status: ResultStatus) {
        match &mut self.test {
            Some(test) => test.status = test.status.min(status),
            None => self.run.results.push(result("the suite".into(), status)),
        }
    }

    fn read_property(&mut self, element: &BytesStart) -> Result<()> {
        let name = attribute(element, "name")?.unwrap_or_default();
        let known = match name.as_str() {
            VERSION_PROPERTY => &mut self.run.meta.version,
            PLATFORM_PROPERTY => &mut self.run.meta.platform,
            _ => return Ok(()),
        };
        let value = attribute(element, "value")?.unwrap_or_default();
        match known.replace(value.clone()) {
            Some(other) if other != value => {
                Err(bad_input!("{name} is both `{other}` and `{value}`"))
            }
            _ => Ok(()),
        }
    }

    fn finish(mut self) -> Result<Run> {
        if self.counts_a_failure && self.run.failures().is_empty() {
            self.weaken(ResultStatus::Error);
        }
        if self.run.results.is_empty() {
            return Err(bad_input!("the report holds no test"));
        }
        self.run.meta.finished = Some(true);
        self.run.meta.from_junit = true;
        Ok(self.run)
    }
}

fn test_of(element: &BytesStart) -> Result<CheckResult> {
    // pytest writes a test with no name when it is interrupted.
    let Some(name) = attribute(element, "name")? else {
        return Ok(result("a test with no name".into(), ResultStatus::Error));
    };
    let name = match attribute(element, "classname")? {
        Some(class) if !class.is_empty() && class != name => format!("{class}.{name}"),
        _ => name,
    };

    // CTest and GoogleTest say in attributes what others say in elements.
    let mut status = ResultStatus::Pass;
    for key in ["status", "result"] {
        let said = match attribute(element, key)?
            .unwrap_or_default()
            .to_lowercase()
            .as_str()
        {
            "fail" | "failed" | "failure" => ResultStatus::Fail,
            "error" => ResultStatus::Error,
            "notrun" | "disabled" | "skipped" | "suppressed" | "untested" => ResultStatus::Skip,
            _ => ResultStatus::Pass,
        };
        status = status.min(said);
    }
    Ok(result(name, status))
}

fn result(check: String, status: ResultStatus) -> CheckResult {
    CheckResult {
        id: CheckId {
            check: Some(check),
            arch: None,
        },
        status,
        summary: None,
    }
}

fn attribute(element: &BytesStart, name: &str) -> Result<Option<String>> {
    let Some(found) = element.try_get_attribute(name).or_bad_input(NOT_JUNIT)? else {
        return Ok(None);
    };
    let escaped = String::from_utf8_lossy(&found.value);
    let value = quick_xml::escape::unescape(&escaped).or_bad_input(NOT_JUNIT)?;
    Ok(Some(value.trim().into()))
}
