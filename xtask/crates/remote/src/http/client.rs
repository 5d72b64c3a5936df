//! One try of one request, with its redirects.
//!
//! reqwest's blocking client limits an upload's total time, and moves it 8 KiB at a time. A layer needs a limit on
//! silence instead, so the asynchronous client runs on one background thread, and callers block on each piece.

use std::io::Read;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{LazyLock, OnceLock};
use std::task::{self, Poll};
use std::time::Duration;

use bytes::Bytes;
use dunnage_oci::BlobReader;
use dunnage_store::{Context, Error, Result, failed};
use http_body::Frame;
use reqwest::header::{AUTHORIZATION, CONTENT_LENGTH, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Method, Url};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::{Attempt, AttemptError, Patience, Response, shown};

const MAX_REDIRECTS: usize = 10;
/// Small enough to pass within the limit on silence on a slow link, and large enough to make its overhead vanish.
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

pub(crate) enum Body<'a> {
    None,
    Bytes(Bytes),
    /// That many bytes, opened anew for each try.
    Stream(u64, &'a (dyn Fn() -> Result<BlobReader> + Sync)),
}

pub(crate) struct Request<'a> {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Body<'a>,
    /// How long the answer may take to begin, where that is longer than the limit on silence.
    wait: Duration,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, url: Url) -> Self {
        Self {
            method,
            url,
            headers: HeaderMap::new(),
            body: Body::None,
            wait: Duration::ZERO,
        }
    }

    pub fn header(mut self, name: HeaderName, value: &str) -> Result<Self> {
        self.headers
            .insert(&name, value.parse().or_bad_input(&name)?);
        Ok(self)
    }

    pub fn body(self, body: Body<'a>) -> Self {
        Self { body, ..self }
    }

    pub fn waiting(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }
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

    /// Gives any answer but a redirect or one that says "later". `authorization` never leaves the first server.
    pub fn send(
        &self,
        request: &Request,
        authorization: Option<&HeaderValue>,
        patience: &Patience,
    ) -> Attempt<Response> {
        let mut url = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            self.permit(&url, &request.url)?;
            let authorization = authorization.filter(|_| url.origin() == request.url.origin());
            let response = self.send_to(&url, request, authorization, patience)?;
            let only_reads = matches!(request.method, Method::GET | Method::HEAD);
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
        outgoing
            .headers_mut()
            .extend(authorization.map(|value| (AUTHORIZATION, value.clone())));
        let content: Option<(u64, BlobReader)> = match &request.body {
            Body::None => None,
            Body::Bytes(bytes) => Some((
                bytes.len() as u64,
                Box::new(std::io::Cursor::new(bytes.clone())),
            )),
            Body::Stream(size, open) => Some((*size, open()?)),
        };
        let (pieces, receiver) = mpsc::channel(2);
        if let Some((size, _)) = content {
            outgoing.headers_mut().insert(CONTENT_LENGTH, size.into());
            *outgoing.body_mut() = (size > 0).then(|| reqwest::Body::wrap(Pieces(receiver)));
        }
        let mut answer = RUNTIME.spawn(async move { client.execute(outgoing).await });
        let sent = content.map_or(Ok(()), |(size, reader)| {
            feed(url, reader, size, pieces, patience)
        });
        // A server that stopped reading may have said why.
        let wait = if sent.is_ok() {
            request.wait.max(patience.silence)
        } else {
            Duration::ZERO
        };
        let answered = wait_for(url, wait, &mut answer);
        answer.abort();
        match (sent, answered) {
            (Err(AttemptError::TimedOut(_)) | Ok(()), Ok(Ok(Ok(response)))) => {
                Ok(Response::new(response, patience.silence))
            }
            (Err(failure), _) | (_, Err(failure)) => Err(failure),
            (Ok(()), Ok(Ok(Err(error)))) => Err(classify(url, error)),
            (Ok(()), Ok(Err(panic))) => Err(failed!("{}: {panic}", shown(url)).into()),
        }
    }

    /// Loopback never goes through a proxy, and without TLS it is spared the loading of the system's roots.
    fn client_for(&self, url: &Url) -> Result<reqwest::Client> {
        let (loopback, tls) = (is_loopback(url), url.scheme() == "https");
        let build = || {
            let builder = client_builder();
            let builder = if loopback {
                builder.no_proxy()
            } else {
                builder
            };
            let builder = if loopback && !tls {
                builder.tls_certs_only([])
            } else {
                builder.tls_certs_merge(self.roots.clone())
            };
            builder.build().or_failed("cannot set up HTTP")
        };
        let slot = match (loopback, tls) {
            (true, false) => &self.plain_loopback,
            (true, true) => &self.tls_loopback,
            (false, _) => &self.remote,
        };
        slot.get_or_init(build).clone()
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
        if wait_for(url, patience.silence, to.send(piece.into()))?.is_err() {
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

pub(super) fn classify(url: &Url, error: reqwest::Error) -> AttemptError {
    let mut cause: &(dyn std::error::Error + 'static) = &error;
    // An `io::Error` does not give the error that it wraps as its source.
    while let Some(deeper) = cause
        .downcast_ref::<std::io::Error>()
        .map_or(cause.source(), |io| Some(io.get_ref()? as _))
    {
        cause = deeper;
    }
    let described = failed!("{}: {cause}", shown(url));
    match cause.downcast_ref() {
        Some(rustls::Error::InvalidCertificate(_)) => described
            .hint("add its authority to the system's certificates, or name a file of them in SSL_CERT_FILE")
            .into(),
        Some(rustls::Error::InvalidMessage(_)) if error.is_connect() => {
            described.hint(format!("if this is a registry without TLS, pass --plain-http {}", authority(url))).into()
        }
        _ if error.is_connect() => AttemptError::Unavailable(described, None),
        _ => AttemptError::Broken(described),
    }
}

/// `HOST[:PORT]`
pub(crate) fn authority(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    url.port()
        .map_or(host.into(), |port| format!("{host}:{port}"))
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host
            .trim_matches(['[', ']'])
            .parse()
            .is_ok_and(|address: IpAddr| address.is_loopback())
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
