//! The variables that huggingface_hub reads, with its defaults.

use std::path::PathBuf;
use std::time::Duration;

/// The first of these that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(names: &[&str]) -> bool {
    variable(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str()))
}

fn user_home() -> PathBuf {
    std::env::home_dir().unwrap_or_default()
}

/// A path, in which `~` and whole parts such as `$SCRATCH` are expanded.
fn path(names: &[&str]) -> Option<PathBuf> {
    let expand = |(index, part): (usize, &str)| match part.strip_prefix('$') {
        Some(name) => variable(&[name.trim_matches(['{', '}'])]).unwrap_or(part.into()),
        None if index == 0 && part == "~" => user_home().to_string_lossy().into_owned(),
        None => part.into(),
    };
    Some(variable(names)?.split('/').enumerate().map(expand).collect::<Vec<_>>().join("/").into())
}

fn home() -> PathBuf {
    let caches = || path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| user_home().join(".cache"));
    path(&["HF_HOME"]).unwrap_or_else(|| caches().join("huggingface"))
}

pub(super) fn cache() -> PathBuf {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home().join("hub"))
}

pub(super) fn endpoint() -> String {
    variable(&["HF_ENDPOINT"]).as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into()
}

pub(super) fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub(super) fn token() -> Option<String> {
    let clean =
        |token: String| Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty());
    let saved = || std::fs::read_to_string(path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home().join("token"))).ok();
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean).or_else(|| clean(saved()?));
    token.filter(|_| !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]))
}

/// How long the hub may be silent in an answer.
pub(super) fn patience() -> Duration {
    let seconds = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse().ok());
    Duration::from_secs(seconds.unwrap_or(20).clamp(1, 86_400))
}
