//! When a run began.

use std::fmt;

use dunnage_store::{Error, bad_input};
use serde::{Deserialize, Serialize};

/// A time in UTC, to the second, kept in RFC 3339 form so that it sorts as text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Time(String);

impl TryFrom<String> for Time {
    type Error = Error;

    /// Takes both of ISO 8601's forms: `20260927T213816` and `2026-09-27T21:38:16Z`.
    fn try_from(text: String) -> Result<Self, Error> {
        let in_utc = text
            .strip_suffix('Z')
            .or(text.strip_suffix("+00:00"))
            .unwrap_or(&text);
        let (whole, fraction) = in_utc.split_once('.').unwrap_or((in_utc, ""));
        let shape: String = whole
            .chars()
            .map(|c| if c.is_ascii_digit() { '0' } else { c })
            .collect();
        let is_known = [
            "00000000T000000",
            "0000-00-00T00:00:00",
            "0000-00-00 00:00:00",
        ]
        .contains(&shape.as_str());
        if !is_known || !fraction.chars().all(|c| c.is_ascii_digit()) {
            return Err(bad_input!(
                "`{text}` is not a time in UTC such as 20260927T213816 or 2026-09-27T21:38:16Z"
            ));
        }
        let digits: String = whole.chars().filter(char::is_ascii_digit).collect();
        let [month, day, hour, minute, second] = [4, 6, 8, 10, 12].map(|at| &digits[at..at + 2]);
        Ok(Self(format!(
            "{}-{month}-{day}T{hour}:{minute}:{second}Z",
            &digits[..4]
        )))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
