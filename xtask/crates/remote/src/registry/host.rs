//! What the repositories of one registry share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use dunnage_store::{Context, Digest, Result};
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{Certificate, Method, Url};

use super::Settings;
use super::challenge::Challenge;
use crate::http::{AttemptError, Client, PlainHttp, Request, authority, is_loopback};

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

    /// The registry is greeted once, so one that is down costs one wait however many transfers want it.
    pub fn connection(&self) -> Result<&Connection> {
        self.connection
            .get_or_init(|| self.connect())
            .as_ref()
            .map_err(Clone::clone)
    }

    fn connect(&self) -> Result<Connection> {
        let api =
            |scheme| Url::parse(&format!("{scheme}://{}/v2/", self.name)).or_bad_input(&self.name);
        let (plain, secure) = (api("http")?, api("https")?);
        let as_in_a_url =
            |host: &String| Some(authority(&Url::parse(&format!("http://{host}")).ok()?));
        let plain_hosts: Vec<_> = self
            .settings
            .plain_http_hosts
            .iter()
            .filter_map(as_in_a_url)
            .collect();
        let is_plain = plain_hosts.contains(&authority(&plain));
        let client = Client::new(PlainHttp::Only(plain_hosts), self.certificates()?);
        let patience = &self.settings.patience;
        let greet = |api: &Url| {
            let response = client.send(&Request::new(Method::GET, api.clone()), None, patience)?;
            Ok((api.clone(), response))
        };
        let (api, response) = patience.retry(|| match (is_plain, is_loopback(&plain)) {
            (true, _) => greet(&plain),
            (false, false) => greet(&secure),
            // A server that wants TLS answers plain text with 400, or hangs up.
            (false, true) => match greet(&plain) {
                Ok((_, response)) if response.status() == 400 => greet(&secure),
                Err(broken @ AttemptError::Broken(_)) => greet(&secure).map_err(|_| broken),
                other => other,
            },
        })?;
        Ok(Connection {
            challenge: Challenge::choose(response.headers(WWW_AUTHENTICATE)),
            client,
            api,
        })
    }

    /// The authorities in `certs.d/HOST/*.crt`.
    fn certificates(&self) -> Result<Vec<Certificate>> {
        let folders = self
            .settings
            .certificate_folders
            .iter()
            .filter_map(|folder| folder.join(&self.name).read_dir().ok());
        let mut certificates = Vec::new();
        for file in folders.flatten().flatten().map(|entry| entry.path()) {
            if file.extension().is_some_and(|extension| extension == "crt") {
                let pem = std::fs::read(&file).or_failed(file.display())?;
                certificates
                    .extend(Certificate::from_pem_bundle(&pem).or_bad_input(file.display())?);
            }
        }
        Ok(certificates)
    }
}
