//! A JSON object whose fields are taken one by one. What is left over is refused, so nothing is
//! dropped in silence.

use std::ops::RangeInclusive;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ApiError, ApiResult};
use super::{MAX_BODY_MIB, run_blocking};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Fields(Map<String, Value>);

impl<S: Send + Sync> FromRequest<S> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> ApiResult<Self> {
        let body = Bytes::from_request(request, state)
            .await
            .map_err(unreadable_body)?;
        run_blocking(move || Self::parse(&body)).await
    }
}

fn unreadable_body(rejection: BytesRejection) -> ApiError {
    let status = rejection.status();
    if status == StatusCode::PAYLOAD_TOO_LARGE {
        let message = format!("the request is larger than {MAX_BODY_MIB} MiB");
        return ApiError::new(status, message);
    }
    ApiError::new(status, rejection)
}

impl Fields {
    pub fn new(object: Map<String, Value>) -> Self {
        Self(object)
    }

    fn parse(body: &[u8]) -> ApiResult<Self> {
        let json = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
        let object = serde_json::from_slice(json).map_err(|error| {
            ApiError::invalid(format!("the request is not a JSON object: {error}"))
        })?;
        Ok(Self(object))
    }

    /// Looks at a field without taking it.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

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
        let count: Option<i64> = self.take(name)?;
        Ok(count.map(|count| usize::try_from(count).unwrap_or(usize::MAX)))
    }

    /// Takes a field only if it has this value.
    pub fn allow(&mut self, name: &str, value: Value) {
        if self.peek(name) == Some(&value) {
            self.0.remove(name);
        }
    }

    pub fn ignore(&mut self, names: &[&str]) {
        self.0.retain(|name, _| !names.contains(&name.as_str()));
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.0.insert(name.into(), value);
    }

    /// Refuses what was not taken. Empty values pass: they ask for nothing, and clients send many.
    pub fn finish(self) -> ApiResult<()> {
        for (name, value) in &self.0 {
            if !is_empty(value) {
                return Err(ApiError::unsupported(name));
            }
        }
        Ok(())
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(set) => !set,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}
