//! Requests to one repository, with the login or token that each needs.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use dunnage_store::{Error, Result};
use reqwest::header::{HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Method, Url};

use super::challenge::Challenge;
use super::credentials::{self, Credential};
use super::host::Host;
use super::lock;
use super::name::Name;
use crate::http::{self, Attempt, Patience, Request, Response};

/// What a request needs permission for.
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

/// An `Authorization` header, and the challenge that it answers.
struct Grant {
    challenge: Challenge,
    header: Option<HeaderValue>,
    renew_at: Option<Instant>,
}

/// A 401 answer.
struct Rejection<'a> {
    /// The `Authorization` that was sent.
    header: &'a Option<HeaderValue>,
    challenge: Option<Challenge>,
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

    /// [`Session::attempt`] that returns a 401 or 403 like any other answer.
    pub fn attempt_allowing_refusal(
        &self,
        request: &Request,
        access: &Access,
    ) -> Attempt<Response> {
        let connection = self.host.connection()?;
        let patience = self.patience();
        // An upload may be sent on to a store of blobs, which must not get the login.
        let is_registry = |url: &Url| url.origin() == connection.api.origin();
        if !is_registry(&request.url) {
            return connection.client.send(request, None, &patience);
        }

        let first = self.authorization(access, None)?;
        let response = connection.client.send(request, first.as_ref(), &patience)?;
        if response.status() != 401 || !is_registry(response.url()) {
            return Ok(response);
        }

        let rejection = Rejection {
            header: &first,
            challenge: Challenge::choose(response.headers(WWW_AUTHENTICATE)),
        };
        let second = self.authorization(access, Some(rejection))?;
        if second == first {
            return Ok(response);
        }
        connection.client.send(request, second.as_ref(), &patience)
    }

    /// The lock is held while a token is fetched, so that parallel transfers fetch one between
    /// them.
    fn authorization(
        &self,
        access: &Access,
        rejection: Option<Rejection>,
    ) -> Result<Option<HeaderValue>> {
        let mut grants = lock(&self.grants);
        let held = grants.get(access);
        if let Some(held) = held {
            let was_rejected = rejection
                .as_ref()
                .is_some_and(|rejection| *rejection.header == held.header);
            let is_due = held.renew_at.is_some_and(|due| due <= Instant::now());
            if !was_rejected && !is_due {
                return Ok(held.header.clone());
            }
        }

        let is_after_rejection = rejection.is_some();
        let from_greeting = &self.host.connection()?.challenge;
        let latest = rejection
            .and_then(|rejection| rejection.challenge)
            .or_else(|| held.map(|held| held.challenge.clone()))
            .or_else(|| from_greeting.clone());
        let Some(challenge) = latest else {
            return Ok(None);
        };

        let grant = self.answer(challenge, access, is_after_rejection)?;
        let header = grant.header.clone();
        grants.insert(access.clone(), grant);
        Ok(header)
    }

    fn answer(
        &self,
        challenge: Challenge,
        access: &Access,
        is_after_rejection: bool,
    ) -> Result<Grant> {
        let Challenge::Bearer {
            realm,
            service,
            scope,
        } = &challenge
        else {
            return Ok(Grant {
                challenge,
                header: self.login(),
                renew_at: None,
            });
        };

        // The greeting's scope is a placeholder, if it has one.
        let asked = scope.as_deref().filter(|_| is_after_rejection);
        let token = self.fetch_token(realm, service.as_deref(), self.scopes(access, asked))?;
        Ok(Grant {
            challenge,
            header: Some(token.header),
            // Early, so that it does not lapse during a request.
            renew_at: Instant::now().checked_add(token.lifetime / 4 * 3),
        })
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
        for scope in asked.unwrap_or_default().split_whitespace() {
            scopes.insert(scope.into());
        }
        scopes
    }

    fn looked_up(&self) -> &Result<Option<(Credential, PathBuf)>> {
        self.credential
            .get_or_init(|| credentials::find(&self.host.settings.credential_files, &self.name))
    }

    /// A broken helper does not keep anyone from a public image. It is reported if the registry
    /// refuses.
    pub fn credential(&self) -> Option<&Credential> {
        match self.looked_up() {
            Ok(Some((credential, _))) => Some(credential),
            Ok(None) | Err(_) => None,
        }
    }

    pub fn login(&self) -> Option<HeaderValue> {
        match self.credential()? {
            Credential::UsernamePassword(user, password) => Some(http::basic(user, password)),
            Credential::IdentityToken(_) => None,
        }
    }

    pub fn refusal(&self, response: Response) -> Error {
        let Name { host, path } = &self.name;
        let hint = match self.looked_up() {
            Ok(Some((_, file))) => format!(
                "the credentials from {} are wrong or give no such access to {path}; \
                 `docker login {host}` replaces them",
                file.display()
            ),
            Ok(None) => format!(
                "no credentials were found: check the name {path}, or run `docker login {host}`"
            ),
            Err(error) => format!("no credentials could be read: {error}"),
        };
        response.into_error().hint(hint)
    }
}
