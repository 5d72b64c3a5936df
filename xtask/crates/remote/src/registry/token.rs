//! Getting a bearer token from a registry's token service.

use std::collections::BTreeSet;
use std::time::Duration;

use dunnage_store::{Context, Result, failed};
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use reqwest::{Method, Url};
use serde_json::Value;

use super::credentials::Credential;
use super::session::Session;
use crate::http::{self, Body, Request};

const MAX_ANSWER: u64 = 1 << 20;
/// The specification's default, which is also the least that it allows.
const SHORTEST_LIFETIME: Duration = Duration::from_secs(60);

pub(super) struct Token {
    pub header: HeaderValue,
    pub lifetime: Duration,
}

impl Token {
    fn parse(answer: &[u8]) -> Option<Self> {
        let answer: Value = serde_json::from_slice(answer).ok()?;
        let field = |key: &str| answer[key].as_str().filter(|token| !token.is_empty());
        let token = field("token").or(field("access_token"))?;
        let mut header = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
        header.set_sensitive(true);

        let stated = Duration::from_secs(answer["expires_in"].as_u64().unwrap_or(0));
        Some(Self {
            header,
            lifetime: stated.max(SHORTEST_LIFETIME),
        })
    }
}

impl Session {
    pub fn fetch_token(
        &self,
        realm: &str,
        service: Option<&str>,
        scopes: BTreeSet<String>,
    ) -> Result<Token> {
        let url =
            Url::parse(realm).or_failed(format_args!("the token service of {}", self.name.host))?;
        let request = match self.credential() {
            Some(Credential::IdentityToken(token)) => oauth_request(url, service, scopes, token)?,
            _ => plain_request(url, service, scopes),
        };

        let client = &self.host.connection()?.client;
        let patience = self.patience();
        let answer = patience.retry(|| {
            let mut response = client.send(&request, self.login().as_ref(), &patience)?;
            if response.status() != 200 {
                return Err(self.refusal(response).into());
            }
            response.read(MAX_ANSWER)
        })?;
        Token::parse(&answer).ok_or_else(|| failed!("{} gave no token", http::shown(&request.url)))
    }
}

fn plain_request(
    mut url: Url,
    service: Option<&str>,
    scopes: BTreeSet<String>,
) -> Request<'static> {
    if let Some(service) = service {
        url.query_pairs_mut().append_pair("service", service);
    }
    for scope in &scopes {
        url.query_pairs_mut().append_pair("scope", scope);
    }
    Request::new(Method::GET, url)
}

/// Trades an identity token for an access token.
fn oauth_request(
    url: Url,
    service: Option<&str>,
    scopes: BTreeSet<String>,
    identity_token: &str,
) -> Result<Request<'static>> {
    let mut form = form_urlencoded::Serializer::new(String::new());
    form.append_pair("grant_type", "refresh_token")
        .append_pair("refresh_token", identity_token)
        .append_pair("client_id", "dunnage")
        .append_pair("scope", &Vec::from_iter(scopes).join(" "));
    if let Some(service) = service {
        form.append_pair("service", service);
    }
    Request::new(Method::POST, url)
        .body(Body::Bytes(form.finish().into()))
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
}
