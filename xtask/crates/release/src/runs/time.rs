//! When a run began.

use std::fmt;

use dunnage_store::{Error, bad_input};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(Timestamp);

impl TryFrom<String> for Time {
    type Error = Error;

    /// Takes the forms of ISO 8601. One with no offset is in UTC.
    fn try_from(text: String) -> Result<Self, Error> {
        let in_utc = |_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?);
        text.parse().or_else(in_utc).map(Self).map_err(|_| {
            bad_input!("`{text}` is not a time such as 20260927T213816 or 2026-09-27T21:38:16Z")
        })
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        time.to_string()
    }
}

impl fmt::Display for Time {
    /// To the second.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0}", self.0)
    }
}
