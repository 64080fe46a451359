//! Where paths lead, and how they are shown.

use std::io;
use std::path::{Path, PathBuf};

/// The rest of `inner`, if it is `outer` or is in it. Neither need exist yet.
pub fn within(inner: &Path, outer: &Path) -> Option<PathBuf> {
    Some(resolve(inner)?.strip_prefix(resolve(outer)?).ok()?.into())
}

/// The whole path, with the links resolved in as much of it as exists.
fn resolve(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    path.ancestors().find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)))
}

pub fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Text as one word of a shell's command, with nothing in it that a terminal would obey.
pub fn quoted(text: impl AsRef<std::ffi::OsStr>) -> String {
    let text = printable(&text.as_ref().to_string_lossy());
    shlex::try_quote(&text).map_or(text.clone(), String::from)
}

/// Text as one line, with each control character as its escape.
pub fn printable(text: &str) -> String {
    girandole_runtime::printable(text).replace('\n', "\\n")
}
