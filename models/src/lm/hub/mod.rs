//! Fetches a model into the cache that Hugging Face's own tools use.

mod cache;
mod client;
mod download;
mod environment;

use std::path::PathBuf;

use self::cache::{Repository, Snapshot};
use self::client::Client;
use super::companions::{GENERATION_FILES, PROCESSOR_FILES, TEMPLATES};
use super::weights::{INDEX, SINGLE, shards};
use girandole_data::tokenizer::{SETTINGS_FILES, VOCABULARY_FILES};

/// It is not read beside `tokenizer.json`, but llama.cpp needs it in an export.
const SENTENCEPIECE: &str = "tokenizer.model";

type Failure = Box<dyn std::error::Error>;

/// The folder of a revision of the model, and whether a tokenizer may be missing from it. A model that is known to be
/// whole in the cache is used with no request, and one whose weights are there also when the hub does not answer.
pub(super) fn fetch(id: &str, revision: &str, config_only: bool) -> Result<(PathBuf, bool), Failure> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let is_name = |part: &str| part.starts_with(is_word) && part.chars().all(|c| is_word(c) || "-.".contains(c));
    if id.split('/').count() > 2 || !id.split('/').all(is_name) || id.contains("--") || id.contains("..") {
        return Err("it is not of the form owner/name".into());
    }
    if !revision.split('/').all(is_name) {
        return Err(format!("{revision:?} is no branch, tag or commit").into());
    }
    let (repository, client) = (Repository::new(id), Client::new(id));
    let snapshot = match repository.at(revision).filter(|snapshot| snapshot.has("config.json")) {
        Some(snapshot) => snapshot,
        None => repository.snapshot(client.commit_of(revision)?),
    };
    let get = |name: &str| snapshot.get(name, &client);
    if !get("config.json")? {
        return Err("it has no config.json".into());
    }
    repository.set(revision, &snapshot)?;
    // Refuse a model that cannot be trained before fetching gigabytes of it.
    let config = super::Config::read(&snapshot.folder.join("config.json"))?;
    super::read_decoder(&config)?;
    let processor_files = if super::text_config(&config)?.is_some() { &PROCESSOR_FILES[..] } else { &[] };
    if config_only {
        return Ok((snapshot.folder, false));
    }

    // The weights come last, so that a fetch which is cut short never passes for a whole one.
    let had_weights = has_weights(&snapshot);
    let is_complete = match fetch_small_files(&snapshot, &client, processor_files) {
        Err(error) if had_weights && !error.is::<std::io::Error>() => {
            girandole_runtime::warn(format_args!("the hub did not answer, so the cache's files are used: {error}"));
            false
        }
        fetched => fetched.map(|()| true)?,
    };
    if !had_weights && !get(SINGLE)? {
        if !get(INDEX)? {
            return Err("it has no safetensors weights".into());
        }
        for shard in shards(&snapshot.folder.join(INDEX))? {
            get(&shard)?.then_some(()).ok_or_else(|| format!("it has no {shard}, which its index names"))?;
        }
    }
    let has_tokenizer = VOCABULARY_FILES.iter().any(|name| snapshot.has(name));
    let may_lack_tokenizer = !is_complete && !has_tokenizer && !snapshot.is_absent(VOCABULARY_FILES[0]);
    Ok((snapshot.folder, may_lack_tokenizer))
}

fn has_weights(snapshot: &Snapshot) -> bool {
    snapshot.has(SINGLE)
        || shards(&snapshot.folder.join(INDEX)).is_ok_and(|all| all.iter().all(|name| snapshot.has(name)))
}

fn fetch_small_files(snapshot: &Snapshot, client: &Client, more: &[&str]) -> Result<(), Failure> {
    let older_files =
        if snapshot.get(VOCABULARY_FILES[0], client)? { &[SENTENCEPIECE] } else { &VOCABULARY_FILES[1..] };
    for name in older_files.iter().chain(&SETTINGS_FILES).chain(&GENERATION_FILES).chain(more) {
        snapshot.get(name, client)?;
    }
    // The cache cannot say that a folder is whole, so it is listed whenever anything else has to be asked for.
    if client.has_asked() || !has_weights(snapshot) {
        for name in client.list(&snapshot.commit, TEMPLATES)? {
            snapshot
                .get(&name, client)?
                .then_some(())
                .ok_or_else(|| format!("it lists {name}, but does not give it"))?;
        }
    }
    Ok(())
}
