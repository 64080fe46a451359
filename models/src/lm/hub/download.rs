//! One file from the hub. A download that stalls or is cut goes on from where it was, and only a verified file is kept.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::client::{Answer, Client, header, is_commit};
use super::{Failure, environment};

/// It gives up after this many tries in a row that bring nothing new.
const TRIES: usize = 3;
/// A smaller file shows no progress.
const LARGE: u64 = 1 << 24;

pub(super) enum Outcome {
    Whole,
    /// It `is_sure` if the hub itself has said so, and not some proxy on the way.
    Absent {
        is_sure: bool,
    },
}

/// Fills `part`, which may hold the file's start. What is not an [`io::Error`] is the hub's failure.
pub(super) fn fill(part: &mut File, client: &Client, commit: &str, name: &str) -> Result<Outcome, Failure> {
    let (mut longest, mut tries) = (part.metadata()?.len(), 0);
    loop {
        let offset = part.metadata()?.len();
        let cause = match client.get(commit, name, offset) {
            Err(error) if matches!(error.downcast_ref(), Some(ureq::Error::Timeout(ureq::Timeout::RecvResponse))) => {
                error.to_string()
            }
            Err(error) if offset > 0 => error.to_string(),
            Err(error) => return Err(error),
            Ok(answer) if answer.response.status() == 416 => {
                part.set_len(0).map(|()| "it is shorter than its part")?.into()
            }
            Ok(answer) if !client.check(&answer.response)? => {
                return Ok(Outcome::Absent { is_sure: header(&answer.response, "x-error-code").is_some() });
            }
            Ok(answer) => match take(part, answer, name)? {
                Ok(()) => return Ok(Outcome::Whole),
                Err(cause) => cause,
            },
        };
        let length = part.metadata()?.len();
        (tries, longest) = (if length > longest { 0 } else { tries + 1 }, longest.max(length));
        if tries == TRIES {
            return Err(cause.into());
        }
        girandole_runtime::warn(format_args!("{name}: {cause}. Its download goes on from {}", HumanBytes(length)));
        std::thread::sleep(Duration::from_secs(tries as u64));
    }
}

/// Adds an answer's body to `part`. The inner error says why the file is not yet whole.
fn take(part: &mut File, Answer { response, etag, size }: Answer, name: &str) -> io::Result<Result<(), String>> {
    let range = header(&response, "content-range").and_then(|range| range.strip_prefix("bytes ")?.split_once('-'));
    let start = range.filter(|_| response.status() == 206).and_then(|(start, _)| start.parse().ok()).unwrap_or(0);
    let of_range = range.and_then(|(_, rest)| rest.split_once('/')?.1.parse().ok());
    let size = size.or(of_range).or(response.body().content_length().map(|length| start + length));
    let is_framed = header(&response, "transfer-encoding").is_some_and(|coding| coding.contains("chunked"));
    let hash = etag.filter(|etag| is_commit(etag) && [40, 64].contains(&etag.len()));
    part.set_len(start.min(part.metadata()?.len()))?;
    if part.seek(io::SeekFrom::End(0))? != start {
        return Ok(Err("the hub sent another part than was asked for".into()));
    }
    if let Err(cause) = copy(response.into_body().into_reader(), part, (name, size.unwrap_or(0)))? {
        return Ok(Err(cause));
    }
    let length = part.metadata()?.len();
    let cause = match (size, hash) {
        (Some(size), _) if length < size => return Ok(Err(format!("it was cut at {length} of {size} bytes"))),
        (Some(size), _) if length > size => "it is longer than the hub says",
        (_, Some(hash)) if !has_hash(part, &hash)? => "it does not match the hub's checksum",
        (None, None) if !is_framed => "the answer has neither a length nor a checksum, so it may be cut short",
        _ => return part.sync_all().map(Ok),
    };
    part.set_len(0).map(|()| Err(cause.into()))
}

/// ureq has no deadline for a single read, so the body is read on a thread, which is left behind if it stalls.
fn copy(
    mut body: impl Read + Send + 'static,
    part: &mut File,
    (name, size): (&str, u64),
) -> io::Result<Result<(), String>> {
    let (sender, pieces) = sync_channel(16);
    let reader = std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while let count @ 1.. = body.read(&mut buffer)? {
            sender.send(buffer[..count].to_vec()).map_err(io::Error::other)?;
        }
        Ok::<_, io::Error>(())
    });
    let style = ProgressStyle::with_template("{bar:30} {msg} {bytes} of {total_bytes}  {eta} left")
        .expect("the template is valid");
    let bar = if size >= LARGE { ProgressBar::new(size) } else { ProgressBar::hidden() };
    let bar = bar.with_style(style).with_message(name.to_string()).with_finish(ProgressFinish::AndClear);
    let (bar, patience, mut said) =
        (bar.with_position(part.stream_position()?), environment::patience(), Instant::now());
    loop {
        match pieces.recv_timeout(patience) {
            Ok(piece) => part.write_all(&piece).map(|()| bar.inc(piece.len() as u64))?,
            Err(RecvTimeoutError::Timeout) => return Ok(Err(format!("nothing came for {} s", patience.as_secs()))),
            Err(RecvTimeoutError::Disconnected) => break,
        }
        if bar.is_hidden() && said.elapsed() > Duration::from_secs(10) {
            let _ =
                writeln!(io::stderr(), "downloading {name}: {} of {}", HumanBytes(bar.position()), HumanBytes(size));
            said = Instant::now();
        }
    }
    Ok(reader
        .join()
        .unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
        .map_err(|error| format!("it was cut ({error})")))
}

/// The hub knows a large file by its SHA-256, and a small one as git does. Some mirrors give the plain SHA-1.
fn has_hash(file: &mut File, hash: &str) -> io::Result<bool> {
    let as_blob = format!("blob {}\0", file.metadata()?.len());
    let mut matches = |algorithm: &'static Algorithm, prefix: &str| {
        let (mut context, mut buffer) = (Context::new(algorithm), vec![0; 1 << 20]);
        context.update(prefix.as_bytes());
        file.rewind()?;
        while let count @ 1.. = file.read(&mut buffer)? {
            context.update(&buffer[..count]);
        }
        Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>() == hash)
    };
    if hash.len() == 64 {
        return matches(&SHA256, "");
    }
    Ok(matches(&SHA1_FOR_LEGACY_USE_ONLY, &as_blob)? || matches(&SHA1_FOR_LEGACY_USE_ONLY, "")?)
}
