//! Requests to the hub. The hf-hub crate's client trusts only a built-in list of certificates, which fails behind most
//! company proxies, so they are made here with the system's.

use std::cell::Cell;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{Failure, environment};

/// The deadlines of reaching the hub, and of a whole answer that is not a file.
const REACH: Duration = Duration::from_secs(15);
const SHORT_ANSWER: Duration = Duration::from_secs(60);
/// What is escaped in a file's path.
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');
const REDIRECTS: usize = 10;
/// The seconds before each new try when the hub is busy, unless it asks for others, and the most that it may ask for.
const PAUSES: [u64; 3] = [1, 2, 4];
const LONGEST_PAUSE: u64 = 600;

/// The last answer to a request, and what the hub itself said of the file on the way there.
pub(super) struct Answer {
    pub response: Response<Body>,
    pub etag: Option<String>,
    pub size: Option<u64>,
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    id: String,
    token: Option<String>,
    has_asked: Cell<bool>,
}

pub(super) fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit())
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The seconds of `Retry-After`, or of the hub's own `RateLimit: "api";r=0;t=55`.
fn asked_pause(response: &Response<Body>) -> Option<u64> {
    let reset = || header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    header(response, "retry-after").or_else(reset)?.trim().parse().ok()
}

/// The scheme, host and port.
fn origin(url: &str) -> Option<(String, String, u16)> {
    let url: Uri = url.parse().ok()?;
    let port = url.port_u16().unwrap_or(if url.scheme_str()? == "https" { 443 } else { 80 });
    Some((url.scheme_str()?.into(), url.host()?.to_ascii_lowercase(), port))
}

/// Where a redirect from `url` leads.
fn follow(url: &str, location: &str) -> Option<String> {
    let base = fluent_uri::Uri::parse(url).ok()?;
    Some(fluent_uri::UriRef::parse(location).ok()?.resolve_against(&base.strip_fragment()).ok()?.into_string())
}

impl Client {
    pub fn new(id: &str) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_resolve(Some(REACH))
            .timeout_connect(Some(REACH))
            .timeout_send_request(Some(REACH))
            .timeout_recv_response(Some(environment::patience().max(REACH)))
            .http_status_as_error(false)
            .max_redirects(0);
        let (endpoint, token) = (environment::endpoint(), environment::token());
        Self { agent: config.build().into(), endpoint, id: id.into(), token, has_asked: Cell::new(false) }
    }

    pub fn check_online(&self) -> Result<(), Failure> {
        if environment::is_offline() {
            Err("it is not whole in the cache, and HF_HUB_OFFLINE is set".into())
        } else {
            Ok(())
        }
    }

    pub fn has_asked(&self) -> bool {
        self.has_asked.get()
    }

    pub fn commit_of(&self, revision: &str) -> Result<String, Failure> {
        let url = format!("{}/{}/resolve/{}/config.json", self.endpoint, self.id, revision.replace('/', "%2F"));
        let response = self.ask(Method::HEAD, url, 0)?.response;
        self.check(&response)?
            .then_some(())
            .ok_or("it has no config.json, or the hub has no such model or revision")?;
        Ok(header(&response, "x-repo-commit")
            .filter(|commit| is_commit(commit))
            .ok_or("its answer names no commit")?
            .into())
    }

    /// Asks for a file from the byte `offset` on.
    pub fn get(&self, commit: &str, name: &str, offset: u64) -> Result<Answer, Failure> {
        tracing::info!(name, offset, "downloading");
        let url = format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.id, utf8_percent_encode(name, IN_PATH));
        self.ask(Method::GET, url, offset)
    }

    /// The paths of the files in a folder. Like transformers, it takes a mirror that has no such call to have none.
    pub fn list(&self, commit: &str, folder: &str) -> Result<Vec<String>, Failure> {
        let url = format!("{}/api/models/{}/tree/{commit}/{folder}", self.endpoint, self.id);
        let response = self.ask(Method::GET, url, 0)?.response;
        if matches!(response.status().as_u16(), 400 | 403..=405 | 501) || !self.check(&response)? {
            return Ok(Vec::new());
        }
        let listing = response.into_body().read_to_vec()?;
        let entries: Vec<Value> =
            serde_json::from_slice(&listing).map_err(|_| format!("its list of {folder} is cut short"))?;
        let is_inside =
            |path: &&str| path.rsplit_once('/').is_some_and(|(parent, name)| parent == folder && name != "..");
        let files = entries.iter().filter(|entry| entry["type"] == "file");
        Ok(files.filter_map(|entry| entry["path"].as_str()).filter(is_inside).map(String::from).collect())
    }

    /// Follows redirects. The token goes to the endpoint, as after a repository is renamed, and to no other origin.
    fn ask(&self, method: Method, mut url: String, offset: u64) -> Result<Answer, Failure> {
        self.check_online()?;
        self.has_asked.set(true);
        let (mut pauses, mut etag, mut size) = (PAUSES.into_iter(), None, None);
        let limit = Some(SHORT_ANSWER).filter(|_| method == Method::HEAD || !url.contains("/resolve/"));
        for _ in 0..=REDIRECTS + PAUSES.len() {
            let (mut request, is_hub) =
                (Request::builder().method(method.clone()).uri(&url), origin(&url) == origin(&self.endpoint));
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("Range", format!("bytes={offset}-"));
            }
            let response =
                self.agent.run(self.agent.configure_request(request.body(())?).timeout_global(limit).build())?;
            // The hub names the commit before it sends the client on to where the file is stored.
            let has_commit = header(&response, "x-repo-commit").is_some();
            let own = header(&response, "etag").filter(|_| has_commit && response.status().is_success());
            let tag = header(&response, "x-linked-etag").or(own);
            etag = etag.or(tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"').to_ascii_lowercase()));
            size = size.or(header(&response, "x-linked-size").and_then(|size| size.parse().ok()));
            match (response.status().as_u16(), header(&response, "location")) {
                (300..=399, Some(location)) if method != Method::HEAD || !has_commit => {
                    url = follow(&url, location).ok_or("it redirects to no address")?
                }
                (status @ (429 | 500 | 502..=504), _) if pauses.len() > 0 => {
                    let seconds = pauses.next().max(asked_pause(&response)).unwrap_or(0);
                    if seconds > LONGEST_PAUSE {
                        return Err(format!("the hub answers {status}, and asks for a wait of {seconds} s").into());
                    }
                    if seconds > 4 {
                        girandole_runtime::warn(format_args!(
                            "the hub answers {status}, so it is asked again in {seconds} s"
                        ));
                    }
                    std::thread::sleep(Duration::from_secs(seconds));
                }
                _ => return Ok(Answer { response, etag, size }),
            }
        }
        Err("it redirects too often".into())
    }

    /// False if only the file is missing.
    pub fn check(&self, response: &Response<Body>) -> Result<bool, Failure> {
        let status = response.status();
        match (status.as_u16(), header(response, "x-error-code")) {
            (200 | 206, _) => Ok(true),
            (300..=399, _) if header(response, "location").is_some() => Ok(true),
            (404, None | Some("EntryNotFound")) => Ok(false),
            (401 | 403, _) => {
                let token =
                    if self.token.is_some() { "The token that was sent has no access" } else { "No token was sent" };
                Err(format!(
                    "the hub answers {status}, so the model is gated, private or misspelt. {token}: accept its terms \
                     on its page, and set HF_TOKEN"
                )
                .into())
            }
            (_, code) => Err(format!("the hub answers {status} {}", code.unwrap_or_default()).trim_end().into()),
        }
    }
}
