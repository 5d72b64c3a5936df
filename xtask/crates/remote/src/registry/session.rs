//! Requests to one repository, with the login or token that each needs.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use dunnage_store::{Context, Error, Result, failed};
use reqwest::header::{CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Method, Url};
use serde_json::Value;

use super::challenge::Challenge;
use super::credentials::{self, Credential};
use super::host::Host;
use super::lock;
use super::name::Name;
use crate::http::{self, Attempt, Body, Patience, Request, Response};

/// What a request needs leave to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Access {
    Pull,
    Push,
    MountFrom(String),
}

pub(super) struct Session {
    pub host: Arc<Host>,
    pub name: Name,
    credential: OnceLock<Result<Option<(Credential, PathBuf)>>>,
    grants: Mutex<HashMap<Access, Grant>>,
}

/// An `Authorization` header, and how it was come by.
struct Grant {
    challenge: Challenge,
    header: Option<HeaderValue>,
    renew_at: Option<Instant>,
}

impl Session {
    pub fn new(host: Arc<Host>, name: Name) -> Self {
        Self {
            host,
            name,
            credential: OnceLock::new(),
            grants: Mutex::default(),
        }
    }

    pub fn patience(&self) -> Patience {
        self.host.settings.patience
    }

    /// A request for `/v2/NAME/PATH`.
    pub fn request<'a>(&self, method: Method, path: &str) -> Result<Request<'a>> {
        let mut url = self.host.connection()?.api.clone();
        url.set_path(&format!("/v2/{}/{path}", self.name.path));
        Ok(Request::new(method, url))
    }

    /// [`Session::attempt`], for as long as it is worth trying.
    pub fn send(&self, request: &Request, access: &Access) -> Result<Response> {
        self.patience().retry(|| self.attempt(request, access))
    }

    /// One try, in which a refused token is renewed. A refusal after that is an error.
    pub fn attempt(&self, request: &Request, access: &Access) -> Attempt<Response> {
        let response = self.attempt_allowing_refusal(request, access)?;
        Ok(self.unless_refused(response)?)
    }

    /// Turns a refusal into an error that says how to log in.
    pub fn unless_refused(&self, response: Response) -> Result<Response> {
        match response.status() {
            401 | 403 => Err(self.refusal(response)),
            _ => Ok(response),
        }
    }

    pub fn attempt_allowing_refusal(
        &self,
        request: &Request,
        access: &Access,
    ) -> Attempt<Response> {
        let (connection, patience) = (self.host.connection()?, self.patience());
        // An upload may be sent on to a store of blobs, which has no business with the login.
        let is_registry = |url: &Url| url.origin() == connection.api.origin();
        if !is_registry(&request.url) {
            return connection.client.send(request, None, &patience);
        }
        let first = self.authorization(access, None)?;
        let response = connection.client.send(request, first.as_ref(), &patience)?;
        let challenge = Challenge::choose(response.headers(WWW_AUTHENTICATE));
        if response.status() != 401 || !is_registry(response.url()) {
            return Ok(response);
        }
        match self.authorization(access, Some((&first, challenge)))? {
            second if second == first => Ok(response),
            second => connection.client.send(request, second.as_ref(), &patience),
        }
    }

    /// The lock is held while a token is fetched, so that parallel transfers fetch one between them.
    fn authorization(
        &self,
        access: &Access,
        refused: Option<(&Option<HeaderValue>, Option<Challenge>)>,
    ) -> Result<Option<HeaderValue>> {
        let mut grants = lock(&self.grants);
        let (refused, asked) = refused.unzip();
        let held = grants.get(access);
        let is_good = |held: &&Grant| {
            refused != Some(&held.header) && held.renew_at.is_none_or(|at| Instant::now() < at)
        };
        if let Some(held) = held.filter(is_good) {
            return Ok(held.header.clone());
        }
        let known = held
            .map(|held| &held.challenge)
            .or(self.host.connection()?.challenge.as_ref());
        let Some(challenge) = asked.flatten().or_else(|| known.cloned()) else {
            return Ok(None);
        };
        let (header, renew_at) = match &challenge {
            Challenge::Basic => (self.login(), None),
            Challenge::Bearer {
                realm,
                service,
                scope,
            } => {
                // The greeting's scope is a placeholder, if it has one.
                let scopes = self.scopes(access, scope.as_deref().filter(|_| refused.is_some()));
                let (header, lifetime) = self.fetch_token(realm, service.as_deref(), scopes)?;
                (Some(header), Instant::now().checked_add(lifetime / 4 * 3))
            }
        };
        grants.insert(
            access.clone(),
            Grant {
                challenge,
                header: header.clone(),
                renew_at,
            },
        );
        Ok(header)
    }

    fn scopes(&self, access: &Access, asked: Option<&str>) -> BTreeSet<String> {
        let actions = if *access == Access::Pull {
            "pull"
        } else {
            "pull,push"
        };
        let mut scopes = BTreeSet::from([format!("repository:{}:{actions}", self.name.path)]);
        if let Access::MountFrom(other) = access {
            scopes.insert(format!("repository:{other}:pull"));
        }
        scopes.extend(
            asked
                .unwrap_or_default()
                .split_whitespace()
                .map(str::to_owned),
        );
        scopes
    }

    fn fetch_token(
        &self,
        realm: &str,
        service: Option<&str>,
        scopes: BTreeSet<String>,
    ) -> Result<(HeaderValue, Duration)> {
        let mut url =
            Url::parse(realm).or_failed(format_args!("the token service of {}", self.name.host))?;
        let service = service.map(|service| ("service", service));
        let request = if let Some(Credential::IdentityToken(token)) = self.credential() {
            let scope = Vec::from_iter(scopes).join(" ");
            let fields = [
                ("grant_type", "refresh_token"),
                ("refresh_token", token),
                ("client_id", "dunnage"),
                ("scope", &scope),
            ];
            let form = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(fields)
                .extend_pairs(service)
                .finish();
            let request = Request::new(Method::POST, url).body(Body::Bytes(form.into()));
            request.header(CONTENT_TYPE, "application/x-www-form-urlencoded")?
        } else {
            url.query_pairs_mut()
                .extend_pairs(service)
                .extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
            Request::new(Method::GET, url)
        };
        let (client, patience) = (&self.host.connection()?.client, self.patience());
        let body = patience.retry(|| {
            match client.send(&request, self.login().as_ref(), &patience)? {
                mut response if response.status() == 200 => response.read(1 << 20),
                response => Err(self.refusal(response).into()),
            }
        })?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        let token = ["token", "access_token"]
            .iter()
            .find_map(|key| answer[key].as_str().filter(|token| !token.is_empty()));
        let header = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
        let mut header =
            header.ok_or_else(|| failed!("{} gave no token", http::shown(&request.url)))?;
        header.set_sensitive(true);
        // The specification's default is also its least.
        Ok((
            header,
            Duration::from_secs(answer["expires_in"].as_u64().unwrap_or(0).max(60)),
        ))
    }

    fn looked_up(&self) -> &Result<Option<(Credential, PathBuf)>> {
        self.credential
            .get_or_init(|| credentials::find(&self.host.settings.credential_files, &self.name))
    }

    /// A broken helper does not keep anyone from a public image. It is reported if the registry refuses.
    fn credential(&self) -> Option<&Credential> {
        Some(&self.looked_up().as_ref().ok()?.as_ref()?.0)
    }

    fn login(&self) -> Option<HeaderValue> {
        match self.credential()? {
            Credential::UsernamePassword(user, password) => Some(http::basic(user, password)),
            Credential::IdentityToken(_) => None,
        }
    }

    pub fn refusal(&self, response: Response) -> Error {
        let Name { host, path } = &self.name;
        response.into_error().hint(match self.looked_up() {
            Ok(Some((_, file))) => format!(
                "the credentials from {} are wrong or give no such access to {path}; `docker login {host}` replaces them",
                file.display()
            ),
            Ok(None) => format!("no credentials were found: check the name {path}, or run `docker login {host}`"),
            Err(error) => format!("no credentials could be read: {error}"),
        })
    }
}
