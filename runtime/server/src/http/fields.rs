//! A JSON object whose fields are taken one by one. What is left over is refused, so nothing is dropped in silence.

use std::ops::RangeInclusive;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ApiError, ApiResult};
use super::{MAX_BODY_BYTES, aside};

pub struct Fields(pub Map<String, Value>);

impl<S: Send + Sync> FromRequest<S> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> ApiResult<Self> {
        let body =
            Bytes::from_request(request, state)
                .await
                .map_err(|rejection| match rejection.status() {
                    status @ StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(
                        status,
                        format!("the request is larger than {} MiB", MAX_BODY_BYTES >> 20),
                    ),
                    status => ApiError::new(status, rejection),
                })?;
        aside(move || {
            let parsed =
                serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body));
            parsed.map(Self).map_err(|error| {
                ApiError::invalid(format!("the request is not a JSON object: {error}"))
            })
        })
        .await
    }
}

impl Fields {
    /// Null counts as absent.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<Option<T>> {
        let value = self.0.remove(name).unwrap_or_default();
        serde_json::from_value(value)
            .map_err(|error| ApiError::invalid(format!("\"{name}\": {error}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<T> {
        self.take(name)?
            .ok_or_else(|| ApiError::invalid(format!("\"{name}\" is required")))
    }

    pub fn flag(&mut self, name: &str, default: bool) -> ApiResult<bool> {
        Ok(self.take(name)?.unwrap_or(default))
    }

    pub fn number(
        &mut self,
        name: &str,
        default: f32,
        range: RangeInclusive<f32>,
    ) -> ApiResult<f32> {
        let value = self.take(name)?.unwrap_or(default);
        if range.contains(&value) {
            return Ok(value);
        }
        Err(ApiError::invalid(format!(
            "\"{name}\" must be from {} to {}, not {value}",
            range.start(),
            range.end()
        )))
    }

    /// A count for which a negative number means "no limit".
    pub fn limit(&mut self, name: &str) -> ApiResult<Option<usize>> {
        Ok(self
            .take::<i64>(name)?
            .map(|count| count.try_into().unwrap_or(usize::MAX)))
    }

    /// Takes a field if it has the value that changes nothing.
    pub fn allow(&mut self, name: &str, neutral: Value) {
        if self.0.get(name) == Some(&neutral) {
            self.0.remove(name);
        }
    }

    pub fn ignore(&mut self, names: &[&str]) {
        self.0.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Refuses what was not taken. An empty value asks for nothing, and clients send many.
    pub fn finish(self) -> ApiResult<()> {
        let asks = |value: &Value| match value {
            Value::Null => false,
            Value::Bool(set) => *set,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
        };
        self.0
            .iter()
            .find(|(_, value)| asks(value))
            .map_or(Ok(()), |(name, _)| Err(ApiError::unsupported(name)))
    }
}
