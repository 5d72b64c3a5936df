//! One try of one request, with its redirects.
//!
//! reqwest's blocking client limits an upload's total time, and moves it 8 KiB at a time. A layer
//! needs a limit on silence instead, so the asynchronous client runs on one background thread, and
//! callers block on each piece.

use std::io::Read;
use std::pin::Pin;
use std::sync::{LazyLock, OnceLock};
use std::task::{self, Poll};
use std::time::Duration;

use bytes::Bytes;
use dunnage_oci::BlobReader;
use dunnage_store::{Context, Error, Result, failed};
use http_body::Frame;
use reqwest::header::{AUTHORIZATION, CONTENT_LENGTH, HeaderValue};
use reqwest::{Certificate, Method, Url};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::{Attempt, AttemptError, Patience, Request, Response, authority, is_loopback, shown};

const MAX_REDIRECTS: usize = 10;
/// A body is sent in pieces of this size, each of which must pass within the limit on silence.
const PIECE: u64 = 256 << 10;

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("an event loop starts");
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    handle
});

/// A client that follows no redirect by itself.
pub(crate) fn client_builder() -> reqwest::ClientBuilder {
    // It fails only if a provider has been installed already.
    #[allow(
        deprecated,
        reason = "the provider with post-quantum key exchange takes minutes to compile"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder()
        .user_agent(concat!("dunnage/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
}

/// Blocks on something that `url` has to do.
pub(super) fn wait_for<T>(url: &Url, limit: Duration, work: impl Future<Output = T>) -> Attempt<T> {
    let silent =
        |_| AttemptError::TimedOut(failed!("{} did not answer for {:.0?}", shown(url), limit));
    RUNTIME
        .block_on(async { tokio::time::timeout(limit, work).await })
        .map_err(silent)
}

/// Where a request may go without TLS.
pub(crate) enum PlainHttp {
    /// Anywhere, unless it began with TLS.
    UnlessDowngraded,
    /// To loopback, and to these `HOST[:PORT]`s.
    Only(Vec<String>),
}

pub(crate) struct Client {
    plain_http: PlainHttp,
    /// Trusted besides the system's roots.
    roots: Vec<Certificate>,
    plain_loopback: OnceLock<Result<reqwest::Client>>,
    tls_loopback: OnceLock<Result<reqwest::Client>>,
    remote: OnceLock<Result<reqwest::Client>>,
}

impl Client {
    pub const fn new(plain_http: PlainHttp, roots: Vec<Certificate>) -> Self {
        Self {
            plain_http,
            roots,
            plain_loopback: OnceLock::new(),
            tls_loopback: OnceLock::new(),
            remote: OnceLock::new(),
        }
    }

    /// Follows redirects, and fails if the server is busy. Only the first server gets
    /// `authorization`.
    pub fn send(
        &self,
        request: &Request,
        authorization: Option<&HeaderValue>,
        patience: &Patience,
    ) -> Attempt<Response> {
        let only_reads = matches!(request.method, Method::GET | Method::HEAD);
        let mut url = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            self.permit(&url, &request.url)?;
            let authorization = authorization.filter(|_| url.origin() == request.url.origin());
            let response = self.send_to(&url, request, authorization, patience)?;
            match response.status() {
                301..=303 if only_reads => url = response.location()?,
                307 | 308 => url = response.location()?,
                408 | 429 | 500 | 502..=504 | 520..=524 => {
                    let asked = response.retry_after();
                    return Err(AttemptError::Unavailable(response.into_error(), asked));
                }
                _ => return Ok(response),
            }
        }
        Err(failed!(
            "{} redirects more than {MAX_REDIRECTS} times",
            shown(&request.url)
        )
        .into())
    }

    /// Whether a request that began at `first` may go to `url`.
    fn permit(&self, url: &Url, first: &Url) -> Result<()> {
        let refusal = || failed!("refusing to use {} without TLS", shown(url));
        match (url.scheme(), &self.plain_http) {
            ("https", _) => Ok(()),
            ("http", PlainHttp::UnlessDowngraded) if first.scheme() == "http" => Ok(()),
            ("http", PlainHttp::Only(hosts))
                if is_loopback(url) || hosts.contains(&authority(url)) =>
            {
                Ok(())
            }
            ("http", PlainHttp::Only(_)) => {
                Err(refusal().hint(format!("--plain-http {} allows it", authority(url))))
            }
            _ => Err(refusal()),
        }
    }

    fn send_to(
        &self,
        url: &Url,
        request: &Request,
        authorization: Option<&HeaderValue>,
        patience: &Patience,
    ) -> Attempt<Response> {
        let client = self.client_for(url)?;
        let mut outgoing = reqwest::Request::new(request.method.clone(), url.clone());
        *outgoing.headers_mut() = request.headers.clone();
        if let Some(authorization) = authorization {
            outgoing
                .headers_mut()
                .insert(AUTHORIZATION, authorization.clone());
        }

        let body = request.body.open()?;
        let (sender, receiver) = mpsc::channel(2);
        if let Some((size, _)) = body {
            outgoing.headers_mut().insert(CONTENT_LENGTH, size.into());
            if size > 0 {
                *outgoing.body_mut() = Some(reqwest::Body::wrap(Pieces(receiver)));
            }
        }

        let mut exchange = RUNTIME.spawn(async move { client.execute(outgoing).await });
        let sent = match body {
            Some((size, reader)) => feed(url, reader, size, sender, patience),
            None => Ok(()),
        };
        let wait = match sent {
            Ok(()) => request.wait.max(patience.silence),
            Err(_) => Duration::ZERO,
        };
        let answer = match wait_for(url, wait, &mut exchange) {
            Ok(Ok(answer)) => answer.map_err(|error| classify(url, error)),
            Ok(Err(panic)) => Err(failed!("{}: {panic}", shown(url)).into()),
            Err(timed_out) => Err(timed_out),
        };
        exchange.abort();

        let response = match sent {
            Ok(()) => answer?,
            // A server that stopped reading may have said why.
            Err(timed_out @ AttemptError::TimedOut(_)) => answer.map_err(|_| timed_out)?,
            Err(failure) => return Err(failure),
        };
        Ok(Response::new(response, patience.silence))
    }

    /// Loopback never goes through a proxy. Without TLS it also skips loading the system's roots.
    fn client_for(&self, url: &Url) -> Result<reqwest::Client> {
        let with_roots = || client_builder().tls_certs_merge(self.roots.clone());
        let build =
            |builder: reqwest::ClientBuilder| builder.build().or_failed("cannot set up HTTP");

        let client = if !is_loopback(url) {
            self.remote.get_or_init(|| build(with_roots()))
        } else if url.scheme() == "https" {
            self.tls_loopback
                .get_or_init(|| build(with_roots().no_proxy()))
        } else {
            self.plain_loopback
                .get_or_init(|| build(client_builder().tls_certs_only([]).no_proxy()))
        };
        client.clone()
    }
}

/// Hands a body to the connection, until it is all gone or the connection wants no more.
fn feed(
    url: &Url,
    mut reader: BlobReader,
    size: u64,
    to: mpsc::Sender<Bytes>,
    patience: &Patience,
) -> Attempt<()> {
    let mut left = size;
    while left > 0 {
        let mut piece = vec![0; left.min(PIECE) as usize];
        reader
            .read_exact(&mut piece)
            .or_failed("cannot read what is to be sent")?;
        left -= piece.len() as u64;
        let handed_over = wait_for(url, patience.silence, to.send(piece.into()))?;
        if handed_over.is_err() {
            break;
        }
    }
    Ok(())
}

struct Pieces(mpsc::Receiver<Bytes>);

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        self.0
            .poll_recv(context)
            .map(|piece| piece.map(|piece| Ok(Frame::data(piece))))
    }
}

/// Says whether another try may help, and what else would.
pub(super) fn classify(url: &Url, error: reqwest::Error) -> AttemptError {
    let error = error.without_url();
    let cause = root_cause(&error);
    let described = failed!("{}: {cause}", shown(url));

    match cause.downcast_ref() {
        Some(rustls::Error::InvalidCertificate(_)) => {
            let hint = "add its authority to the system's certificates, \
                        or name a file of them in SSL_CERT_FILE";
            described.hint(hint).into()
        }
        Some(rustls::Error::InvalidMessage(_)) if error.is_connect() => {
            let host = authority(url);
            let hint = format!("if this is a registry without TLS, pass --plain-http {host}");
            described.hint(hint).into()
        }
        _ if error.is_connect() => AttemptError::Unavailable(described, None),
        _ => AttemptError::Broken(described),
    }
}

fn root_cause<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> &'a (dyn std::error::Error + 'static) {
    // An `io::Error` does not give the error that it wraps as its source.
    let deeper = match error.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().map(|wrapped| wrapped as _),
        None => error.source(),
    };
    deeper.map_or(error, root_cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_needs_loopback_or_permission() {
        let permits = |policy, url: &str, first: &str| {
            Client::new(policy, Vec::new())
                .permit(&url.parse().unwrap(), &first.parse().unwrap())
                .is_ok()
        };
        let listed = |url| {
            permits(
                PlainHttp::Only(vec!["lab.example.com:5000".into()]),
                url,
                url,
            )
        };
        for url in [
            "http://localhost:1",
            "http://127.0.0.2",
            "http://[::1]:5000",
            "http://lab.example.com:5000",
        ] {
            assert!(listed(url), "{url}");
        }
        for url in [
            "http://lab.example.com",
            "http://localhost.example.com",
            "http://127.0.0.1.example.com",
            "ftp://a",
        ] {
            assert!(!listed(url), "{url}");
        }
        assert!(permits(
            PlainHttp::UnlessDowngraded,
            "http://b.example.com",
            "http://a.example.com"
        ));
        assert!(!permits(
            PlainHttp::UnlessDowngraded,
            "http://a.example.com",
            "https://a.example.com"
        ));
    }
}
