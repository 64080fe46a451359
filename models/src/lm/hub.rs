//! Fetches a model into the cache that Hugging Face's own tools use.
//!
//! hf-hub gives the cache's layout. Its small client trusts only a built-in list of certificates, which fails behind
//! most company proxies, so the requests are made here with the system's.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{Cache, Repo};
use ureq::tls::{RootCerts, TlsConfig};

use super::export::TOKENIZER_FILES;
use super::weights::{INDEX, SINGLE, shards};

type Failure = Box<dyn std::error::Error>;

/// The deadlines of reaching the hub, and of one whole file.
const PATIENCE: Duration = Duration::from_secs(60);
const DOWNLOAD_LIMIT: Duration = Duration::from_secs(2 * 3600);

/// The folder of the model's main branch. A model that is whole in the cache is used with no request.
pub(super) fn fetch(id: &str) -> Result<PathBuf, Failure> {
    let is_name = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if id.split('/').count() > 2 || !id.split('/').all(is_name) {
        return Err("it is not of the form owner/name".into());
    }
    let cache = std::env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
    let repository = cache.model(id.into());
    let hub = Hub::new(id);
    let snapshot = match repository.get("config.json") {
        Some(config) => config.with_file_name(""),
        None => repository.pointer_path(&hub.main_commit()?),
    };
    let commit = snapshot.file_name().unwrap_or_default().to_string_lossy().into_owned();
    // Where huggingface_hub, too, remembers the files that a commit does not have.
    let absent = cache.path().join(Repo::model(id.into()).folder_name()).join(".no_exist").join(&commit);
    let get = |name: &str| -> Result<bool, Failure> {
        if !snapshot.join(name).exists() && !absent.join(name).exists() && !hub.download(&commit, name, &snapshot)? {
            fs::create_dir_all(&absent).and_then(|()| fs::write(absent.join(name), ""))?;
        }
        Ok(snapshot.join(name).exists())
    };
    get("config.json")?;
    repository.create_ref(&commit)?;
    // Refuse a model that cannot be trained before fetching gigabytes of it.
    super::architecture(&super::Config::read(&snapshot.join("config.json"))?)?;
    if !get(SINGLE)? {
        if !get(INDEX)? {
            return Err("it has no safetensors weights".into());
        }
        shards(&snapshot.join(INDEX))?.iter().try_for_each(|shard| get(shard).map(drop))?;
    }
    TOKENIZER_FILES.iter().try_for_each(|name| get(name).map(drop))?;
    Ok(snapshot)
}

struct Hub {
    agent: ureq::Agent,
    url: String,
    token: Option<String>,
}

impl Hub {
    fn new(id: &str) -> Self {
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_resolve(Some(PATIENCE))
            .timeout_connect(Some(PATIENCE))
            .timeout_global(Some(DOWNLOAD_LIMIT));
        let endpoint = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let token = std::env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token());
        Self { agent: config.build().into(), url: format!("{}/{id}/resolve", endpoint.trim_end_matches('/')), token }
    }

    fn signed<B>(&self, request: ureq::RequestBuilder<B>) -> Result<ureq::RequestBuilder<B>, Failure> {
        if std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| !["", "0", "false"].contains(&value.as_str())) {
            return Err("it is not whole in the cache, and HF_HUB_OFFLINE is set".into());
        }
        Ok(match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        })
    }

    fn main_commit(&self) -> Result<String, Failure> {
        let request = self.signed(self.agent.head(format!("{}/main/config.json", self.url)))?;
        let response = request.config().timeout_global(Some(PATIENCE)).build().call()?;
        let commit = response.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
        let commit = commit.filter(|commit| !commit.is_empty() && commit.chars().all(|c| c.is_ascii_hexdigit()));
        Ok(commit.ok_or("its answer names no commit")?.into())
    }

    /// Returns false if the hub has no such file.
    fn download(&self, commit: &str, name: &str, folder: &Path) -> Result<bool, Failure> {
        fs::create_dir_all(folder)?;
        // The ranks of a host all ask at once. One fetches, and the others then find the file.
        let lock = fs::File::create(folder.join(".lock"))?;
        lock.lock()?;
        if folder.join(name).exists() {
            return Ok(true);
        }
        tracing::info!(name, "downloading");
        let response = match self.signed(self.agent.get(format!("{}/{commit}/{name}", self.url)))?.call() {
            Err(ureq::Error::StatusCode(404)) => return Ok(false),
            response => response.map_err(|error| format!("{name}: {error}"))?,
        };
        let draft = folder.join(".download");
        let mut file = fs::File::create(&draft)?;
        std::io::copy(&mut response.into_body().into_reader(), &mut file)
            .map_err(|error| format!("{name}: {error}"))?;
        file.sync_all()?;
        fs::rename(draft, folder.join(name))?;
        Ok(true)
    }
}
