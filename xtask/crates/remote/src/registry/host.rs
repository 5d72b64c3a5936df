//! What the repositories of one registry share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use dunnage_store::{Context, Digest, Result};
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{Certificate, Method, Url};

use super::Settings;
use super::challenge::Challenge;
use crate::http::{
    Attempt, AttemptError, Client, Patience, PlainHttp, Request, Response, authority, is_loopback,
};

pub(super) struct Host {
    name: String,
    pub settings: Arc<Settings>,
    connection: OnceLock<Result<Connection>>,
    /// For each blob that this process put or found here, a repository to mount it from.
    pub holders: Mutex<HashMap<Digest, String>>,
}

pub(super) struct Connection {
    pub client: Client,
    /// `SCHEME://HOST/v2/`
    pub api: Url,
    pub challenge: Option<Challenge>,
}

impl Host {
    pub fn new(name: String, settings: Arc<Settings>) -> Self {
        Self {
            name,
            settings,
            connection: OnceLock::new(),
            holders: Mutex::default(),
        }
    }

    /// The registry is greeted once, so one that is down costs one wait however many transfers want
    /// it.
    pub fn connection(&self) -> Result<&Connection> {
        self.connection
            .get_or_init(|| self.connect())
            .as_ref()
            .map_err(Clone::clone)
    }

    fn connect(&self) -> Result<Connection> {
        let plain = self.api("http")?;
        let secure = self.api("https")?;
        let plain_hosts = self.plain_http_hosts();
        let is_listed_as_plain = plain_hosts.contains(&authority(&plain));
        let client = Client::new(PlainHttp::Only(plain_hosts), self.certificates()?);

        let patience = &self.settings.patience;
        let greet = |api| greet(&client, api, patience);
        let (api, response) = patience.retry(|| {
            if is_listed_as_plain {
                return greet(&plain);
            }
            if !is_loopback(&plain) {
                return greet(&secure);
            }
            // Loopback may be either. A server that wants TLS answers with 400, or hangs up.
            match greet(&plain) {
                Ok((_, response)) if response.status() == 400 => greet(&secure),
                Err(broken @ AttemptError::Broken(_)) => greet(&secure).map_err(|_| broken),
                other => other,
            }
        })?;
        Ok(Connection {
            challenge: Challenge::choose(response.headers(WWW_AUTHENTICATE)),
            client,
            api,
        })
    }

    fn api(&self, scheme: &str) -> Result<Url> {
        Url::parse(&format!("{scheme}://{}/v2/", self.name)).or_bad_input(&self.name)
    }

    /// The hosts that need no TLS, spelled as a URL spells them.
    fn plain_http_hosts(&self) -> Vec<String> {
        let hosts = self.settings.plain_http_hosts.iter();
        let urls = hosts.filter_map(|host| Url::parse(&format!("http://{host}")).ok());
        urls.map(|url| authority(&url)).collect()
    }

    /// The authorities in `certs.d/HOST/*.crt`.
    fn certificates(&self) -> Result<Vec<Certificate>> {
        let mut certificates = Vec::new();
        for folder in &self.settings.certificate_folders {
            let Ok(entries) = folder.join(&self.name).read_dir() else {
                continue;
            };
            for file in entries.flatten().map(|entry| entry.path()) {
                if file.extension().is_some_and(|extension| extension == "crt") {
                    let pem = std::fs::read(&file).or_failed(file.display())?;
                    let bundle = Certificate::from_pem_bundle(&pem).or_bad_input(file.display())?;
                    certificates.extend(bundle);
                }
            }
        }
        Ok(certificates)
    }
}

/// The first request, whose answer says how to log in.
fn greet(client: &Client, api: &Url, patience: &Patience) -> Attempt<(Url, Response)> {
    let response = client.send(&Request::new(Method::GET, api.clone()), None, patience)?;
    Ok((api.clone(), response))
}
