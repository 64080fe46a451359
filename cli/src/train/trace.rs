//! The `--trace` file.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use girandole_schedules::Timeline;

use super::outputs::is_stream;
use crate::paths::naming;

/// Refuses a file that holds anything but an earlier trace.
pub fn check(path: &Path) -> io::Result<()> {
    let mut start = Vec::new();
    if !is_stream(path) {
        File::open(path).and_then(|file| file.take(400).read_to_end(&mut start)).map_err(naming(path))?;
    }
    let start = String::from_utf8_lossy(&start);
    let is_picture = start.starts_with("<svg ") && start.contains("<style>text { pointer-events: none }</style>");
    match start.is_empty() || start.starts_with("{\"traceEvents\":[\n") || is_picture {
        true => Ok(()),
        false => {
            Err(naming(path)(io::Error::other("it is not an earlier trace, and would be lost: give another file")))
        }
    }
}

/// An earlier trace is replaced only once the new one is whole.
pub fn write(path: &Path, timeline: &Timeline) -> io::Result<()> {
    let is_picture = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    let text = if is_picture { timeline.to_svg() } else { timeline.to_trace() };
    if is_stream(path) {
        return File::options()
            .append(true)
            .open(path)
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .map_err(naming(path));
    }
    check(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    super::outputs::replace(&path.canonicalize().unwrap_or(path.into()), text.as_bytes())
}
