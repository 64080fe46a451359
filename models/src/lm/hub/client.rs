//! Requests to the hub. The hf-hub crate's client trusts only a built-in list of certificates, which fails behind most
//! company proxies, so they are made here with the system's.

use std::cell::Cell;
use std::io::Read;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{Failure, environment};

/// The deadlines of reaching the hub, of an answer from it, and of one whole file of weights.
const REACH: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(60);
const DOWNLOAD_LIMIT: Duration = Duration::from_secs(2 * 3600);
/// What is escaped in a file's path.
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');
const REDIRECTS: usize = 10;
/// The pauses before each new try, when the hub says that it is busy.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(2)];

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

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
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
            .timeout_global(Some(DOWNLOAD_LIMIT))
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

    pub fn main_commit(&self) -> Result<String, Failure> {
        let response =
            self.ask(Method::HEAD, format!("{}/{}/resolve/main/config.json", self.endpoint, self.id), PATIENCE)?;
        let response = self.found(response)?.ok_or("it has no config.json, or the hub has no such model")?;
        Ok(header(&response, "x-repo-commit")
            .filter(|commit| is_commit(commit))
            .ok_or("its answer names no commit")?
            .into())
    }

    /// `None` if the commit has no such file.
    pub fn download(&self, commit: &str, name: &str) -> Result<Option<impl Read>, Failure> {
        tracing::info!(name, "downloading");
        let url = format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.id, utf8_percent_encode(name, IN_PATH));
        let limit = if name.ends_with(".safetensors") { DOWNLOAD_LIMIT } else { 5 * PATIENCE };
        let response = self.ask(Method::GET, url, limit).and_then(|response| self.found(response));
        Ok(response.map_err(|error| format!("{name}: {error}"))?.map(|response| response.into_body().into_reader()))
    }

    /// The paths of the files in a folder. Like transformers, it takes a mirror that cannot list one to have none.
    pub fn list(&self, commit: &str, folder: &str) -> Result<Vec<String>, Failure> {
        let url = format!("{}/api/models/{}/tree/{commit}/{folder}", self.endpoint, self.id);
        let listing = self.ask(Method::GET, url, PATIENCE)?.into_body().read_to_vec()?;
        let entries: Vec<Value> = serde_json::from_slice(&listing).unwrap_or_default();
        let is_inside =
            |path: &&str| path.rsplit_once('/').is_some_and(|(parent, name)| parent == folder && name != "..");
        let files = entries.iter().filter(|entry| entry["type"] == "file");
        Ok(files.filter_map(|entry| entry["path"].as_str()).filter(is_inside).map(String::from).collect())
    }

    /// Follows redirects. The token goes to the endpoint, as after a repository is renamed, and to no other origin.
    fn ask(&self, method: Method, mut url: String, limit: Duration) -> Result<Response<Body>, Failure> {
        self.check_online()?;
        self.has_asked.set(true);
        let mut pauses = PAUSES.into_iter();
        for _ in 0..=REDIRECTS + PAUSES.len() {
            let mut request = Request::builder().method(method.clone()).uri(&url);
            if let Some(token) = self.token.as_ref().filter(|_| origin(&url) == origin(&self.endpoint)) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let response =
                self.agent.run(self.agent.configure_request(request.body(())?).timeout_global(Some(limit)).build())?;
            // The hub names the commit before it sends the client on to where the file is stored.
            let is_answer = method == Method::HEAD && header(&response, "x-repo-commit").is_some();
            match (response.status().as_u16(), header(&response, "location")) {
                (300..=399, Some(location)) if !is_answer => {
                    url = follow(&url, location).ok_or("it redirects to no address")?
                }
                (429 | 500 | 502..=504, _) if pauses.len() > 0 => {
                    pauses.next().into_iter().for_each(std::thread::sleep)
                }
                _ => return Ok(response),
            }
        }
        Err("it redirects too often".into())
    }

    /// `None` if only the file is missing.
    fn found(&self, response: Response<Body>) -> Result<Option<Response<Body>>, Failure> {
        let status = response.status();
        match (status.as_u16(), header(&response, "x-error-code")) {
            (200, _) => Ok(Some(response)),
            (300..=399, _) if header(&response, "location").is_some() => Ok(Some(response)),
            (404, None | Some("EntryNotFound")) => Ok(None),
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
