//! Opens a file, unpacks it, and tells what it holds.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Source;
use crate::dataset::{Columns, DataFormat};
use crate::{Error, Result};

/// Formats that are not read: bytes that they have, where those stand, and what to say.
const FOREIGN: [(&[u8], usize, &str); 8] = [
    (b"\xfd7zXZ\0", 0, "it is compressed with xz: unpack it, or use gzip or zstd"),
    (b"1AY&SY", 4, "it is compressed with bzip2: unpack it, or use gzip or zstd"),
    (b"\x04\x22\x4d\x18", 0, "it is compressed with lz4: unpack it, or use gzip or zstd"),
    (
        b"PK\x03\x04",
        0,
        "it is a zip archive, as Excel and torch.save also write: unpack it, or save CSV or bare tokens",
    ),
    (b"ustar", 257, "it is a tar archive: unpack it, and give the folder"),
    (b"\x93NUMPY", 0, "it is a NumPy file: save it as a .bin file with array.astype(\"uint32\").tofile"),
    (b"ARROW1\0", 0, "it is an Arrow file: save it as Parquet"),
    (b"\xff\xff\xff\xff", 0, "it seems to be an Arrow file: save it as Parquet"),
];

pub(super) struct Input<'a> {
    pub source: Source<'a>,
    /// `None` for text of some kind, which is told from its first lines.
    pub format: Option<DataFormat>,
    /// What its name stands for.
    pub named: Option<DataFormat>,
    #[cfg_attr(not(feature = "parquet"), allow(dead_code))]
    pub is_compressed: bool,
}

/// `read` counts the bytes that are taken from the file.
pub(super) fn open<'a>(path: &Path, asked: Option<DataFormat>, read: &'a AtomicU64) -> Result<Input<'a>> {
    use DataFormat::{Csv, JsonLines, Parquet, Text, U16, U32};
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    let (mut head, mut source) = peek(Box::new(Counted { file, read }));
    let is_named_packed = matches!(ending(path).as_deref(), Some("gz" | "gzip" | "zst" | "zstd"));
    let named = of_name(&if is_named_packed { path.with_extension("") } else { path.into() });
    if is_named_packed && head.len() < 4 {
        return Err(Error::file(path, "it is cut short: a compressed file is never this small"));
    }
    if head.starts_with(b"version https://git-lfs.") {
        return Err(Error::file(path, "it is a pointer of Git LFS, and not the file itself: run git lfs pull"));
    }
    // Tokens can start with any bytes.
    let packing = Packing::of(&head).filter(|_| is_named_packed || named != Some(U16));
    if let Some(packing) = packing {
        (head, source) = peek(packing.unpack(source).map_err(|error| Error::file(path, error))?);
    }

    let is_text = !head.contains(&0) && str::from_utf8(&head).err().is_none_or(|error| error.error_len().is_none());
    let has = |bytes: &[u8], at: usize| !is_text && head.get(at..).is_some_and(|rest| rest.starts_with(bytes));
    if let Some((.., advice)) = FOREIGN.iter().find(|(bytes, at, _)| has(bytes, *at)) {
        return Err(Error::file(path, advice));
    }
    if is_named_packed && packing.is_none() {
        return Err(Error::file(
            path,
            "it is not compressed, though its name says so: download it again, or rename it",
        ));
    }
    let format = match (asked, named) {
        _ if has(b"PAR1", 0) => Some(Parquet),
        (Some(Parquet | U16 | U32), Some(Text | JsonLines | Csv)) if is_text => None,
        (Some(Text | JsonLines | Csv | Parquet), Some(U16)) if !is_text => named,
        (None, Some(U16)) if is_text && head.len() >= 256 => None,
        (None, Some(Parquet | U16)) => named,
        _ => asked,
    };
    Ok(Input { source, format, named, is_compressed: packing.is_some() })
}

fn ending(path: &Path) -> Option<String> {
    Some(path.extension()?.to_str()?.to_ascii_lowercase())
}

fn of_name(path: &Path) -> Option<DataFormat> {
    match ending(path)?.as_str() {
        "jsonl" | "ndjson" | "json" => Some(DataFormat::JsonLines),
        "csv" | "tsv" => Some(DataFormat::Csv),
        "txt" | "md" => Some(DataFormat::Text),
        "parquet" | "pq" => Some(DataFormat::Parquet),
        "bin" => Some(DataFormat::U16),
        _ => None,
    }
}

/// Rows that are trained on as text give no error, so whatever looks like rows is taken for them.
pub(super) fn guess(named: Option<DataFormat>, start: &str, columns: &Columns) -> DataFormat {
    let opens_object =
        |text: &str| text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
    let opens_rows = |text: &str| opens_object(text.trim_start().strip_prefix('[').unwrap_or(text));
    let has_key =
        |line: &str| super::keys::MAIN.iter().chain(&["rejected"]).any(|key| line.contains(&format!("\"{key}\"")));
    let is_row = |line: &str| opens_rows(line) && has_key(line);
    let mut first_lines = start.lines().filter(|line| !line.trim().is_empty()).take(3);
    let is_object = |line: &str| opens_object(line) && serde_json::from_str::<serde::de::IgnoredAny>(line).is_ok();
    let is_json = match named {
        Some(DataFormat::JsonLines) => true,
        Some(DataFormat::Csv) => first_lines.next().is_some_and(is_object),
        // A text may quote a row. One that spreads JSON over many lines is nothing else.
        Some(DataFormat::Text) => {
            let is_spread = opens_rows(start) && first_lines.clone().next().is_some_and(|line| !line.contains('}'));
            is_spread || first_lines.all(|line| is_row(line) || is_object(line))
        }
        // A part that `split` cut from a larger file may start in the middle of a row.
        _ => opens_rows(start) || first_lines.any(is_row),
    };
    match named {
        _ if is_json => DataFormat::JsonLines,
        Some(DataFormat::Csv) => DataFormat::Csv,
        _ if super::csv::has_header(start, columns) => DataFormat::Csv,
        _ => DataFormat::Text,
    }
}

/// The first bytes, and a source that starts with them again. An error is kept for the reader, who knows its line.
fn peek(mut source: Source) -> (Vec<u8>, Source) {
    const HEAD: usize = 4096;
    let mut head = Vec::new();
    let rest: Source = match source.by_ref().take(HEAD as u64).read_to_end(&mut head) {
        Ok(HEAD) => source,
        // A terminal that is asked again waits for another end.
        Ok(_) => Box::new(io::empty()),
        Err(error) => Box::new(Failed(error)),
    };
    (head.clone(), Box::new(Cursor::new(head).chain(rest)))
}

struct Failed(io::Error);

impl Read for Failed {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other(self.0.to_string()))
    }
}

struct Counted<'a> {
    file: File,
    read: &'a AtomicU64,
}

impl Read for Counted<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(bytes)?;
        self.read.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }
}

#[derive(Clone, Copy)]
enum Packing {
    Gzip,
    Zstd,
}

impl Packing {
    fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            // pzstd starts with a frame that is to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
        }
    }

    #[cfg(feature = "compression")]
    fn unpack(self, source: Source) -> io::Result<Source> {
        struct Unpacked<R>(R, &'static str);

        impl<R: Read> Read for Unpacked<R> {
            fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
                self.0.read(bytes).map_err(|error| match error.raw_os_error() {
                    None => io::Error::other(format!("the {} data is damaged or cut short ({error})", self.1)),
                    Some(_) => error,
                })
            }
        }

        Ok(match self {
            Self::Gzip => Box::new(Unpacked(flate2::read::MultiGzDecoder::new(source), self.name())),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::new(source)?;
                // What `zstd --long=31` writes, as some published corpora are.
                decoder.window_log_max(31)?;
                Box::new(Unpacked(decoder, self.name()))
            }
        })
    }

    #[cfg(not(feature = "compression"))]
    fn unpack(self, _: Source) -> io::Result<Source> {
        let reason = format!("it is compressed with {}, and this build lacks the compression feature", self.name());
        Err(io::Error::other(reason))
    }
}
