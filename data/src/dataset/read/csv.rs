//! The rows of a CSV or TSV file, as the JSON objects that they stand for.

use std::io::{self, Read};

use csv::{ReaderBuilder, StringRecord};
use serde_json::Value;

use super::json::LONGEST;
use super::{Text, keys};
use crate::dataset::Columns;
use crate::text_file::excerpt;
use crate::{Error, Result};

/// Excel parts cells with semicolons where a comma is the decimal mark.
const DELIMITERS: [u8; 3] = [b',', b';', b'\t'];

/// Where the header starts, after blank lines and Excel's `sep=;`, and the delimiter that parts it most.
fn find_header(start: &str, by_default: u8) -> (usize, u8) {
    let rest = start.trim_start_matches('\n');
    let (line, blank) = (rest.lines().next().unwrap_or_default(), start.len() - rest.len());
    if let Some(&[delimiter]) = line.trim_matches('"').strip_prefix("sep=").map(str::as_bytes) {
        return (start.len().min(blank + line.len() + 1), delimiter);
    }
    let count =
        |delimiter: &u8| line.split('"').step_by(2).flat_map(str::bytes).filter(|byte| byte == delimiter).count();
    (blank, DELIMITERS.into_iter().chain([by_default]).max_by_key(count).unwrap_or(by_default))
}

/// People capitalise a header, and put spaces in it.
fn column_name(cell: &str, columns: &Columns) -> String {
    let (name, lower) = (cell.trim(), cell.trim().to_lowercase());
    let named = |is_same: &dyn Fn(&str) -> bool| columns.named().map(|(_, column)| column).find(|own| is_same(own));
    let named = named(&|own| own == name).or(named(&|own| own.to_lowercase() == lower));
    named.map_or(if keys::is_read(&lower) { lower.clone() } else { name.into() }, String::from)
}

/// Whether a text starts with the header of a table that can be read, and has several columns.
pub(super) fn has_header(start: &str, columns: &Columns) -> bool {
    let (at, delimiter) = find_header(start, b',');
    let cells = start[at..].lines().next().unwrap_or_default().split(char::from(delimiter));
    let names: Vec<_> = cells.map(|cell| column_name(cell.trim_matches('"'), columns)).collect();
    let has = |keys: &[&str]| names.iter().any(|name| columns.key_of(name).is_some_and(|key| keys.contains(&key)));
    let is_header = names.len() > 1 && names.iter().all(|name| name.split(' ').count() <= 3 && !name.ends_with('.'));
    let has_answer = !has(&["prompt", "instruction"]) || has(&["completion", "output", "response"]);
    is_header && (has(&keys::MAIN) && has_answer || has(&["chosen"]) && has(&["rejected"]))
}

/// Hands a text to the parser, and still holds the row that is being read.
struct Feed<'t, 'a> {
    text: &'t mut Text<'a>,
    row_start: usize,
    next: usize,
}

impl Read for Feed<'_, '_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.next - self.row_start > LONGEST {
            let reason = format!("a row is longer than the limit of {} MiB, or a quote is not closed", LONGEST >> 20);
            return Err(io::Error::other(self.text.error(self.row_start, reason)));
        }
        self.text.discard(self.row_start);
        self.text.fill(self.next + 1).map_err(io::Error::other)?;
        let count = self.text.bytes(self.next..self.text.end()).read(bytes)?;
        self.next += count;
        Ok(count)
    }
}

/// Whether each cell that opens with a quote ends with its closing one. The parser would drop any other quotes, or take
/// in the rows that follow.
fn has_sound_quotes(row: &[u8], delimiter: u8) -> bool {
    let (mut is_start, mut is_quoted, mut was_quoted) = (true, false, false);
    for &byte in row {
        let is_end = byte == delimiter || byte == b'\n';
        match byte {
            b'"' if is_start || was_quoted => (is_quoted, was_quoted) = (!is_quoted, true),
            _ if is_quoted => {}
            _ if is_end => was_quoted = false,
            _ if was_quoted => return false,
            _ => {}
        }
        is_start = is_end && !is_quoted;
    }
    !is_quoted
}

/// A cell holds text, or else JSON under a key that takes a list or a number.
fn json_of(key: &str, cell: &str) -> Option<String> {
    let is_json = || serde_json::from_str::<serde::de::IgnoredAny>(cell).is_ok();
    let is_messages = || ["prompt", "completion"].contains(&key) && cell.starts_with("[{") && cell.contains("\"role\"");
    match keys::holds_text(key) && !is_messages() {
        false if cell.trim().is_empty() => None,
        false if is_json() => Some(cell.into()),
        false if cell.eq_ignore_ascii_case("false") => Some("false".into()),
        _ => Some(Value::from(cell).to_string()),
    }
}

/// Gives `take` each row, and the line on which it starts. The text must hold its own start.
pub(super) fn for_each(
    text: &mut Text,
    columns: &Columns,
    mut take: impl FnMut(&str, usize) -> Result<()>,
) -> Result<()> {
    let (path, start) = (text.path, text.get(0..text.end()));
    let is_tsv = path.to_string_lossy().to_lowercase().contains(".tsv");
    let (first, delimiter) = find_header(start, if is_tsv { b'\t' } else { b',' });
    let (mut line, feed) = (1 + start[..first].matches('\n').count(), Feed { text, row_start: first, next: first });
    let mut reader = ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(feed);
    let (mut cells, mut names, mut is_spaced) = (StringRecord::new(), Vec::new(), false);
    let failed = |error: csv::Error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error.downcast().unwrap_or_else(|error| Error::file(path, error)),
        other => Error::file(path, format!("{other:?}")),
    };
    while reader.read_record(&mut cells).map_err(failed)? {
        let end = first + reader.position().byte() as usize;
        let start = std::mem::replace(&mut reader.get_mut().row_start, end);
        let row = reader.get_ref().text.bytes(start..end);
        let number = line + row.iter().take_while(|&&byte| byte == b'\n').count();
        line += row.iter().filter(|&&byte| byte == b'\n').count();
        let refuse = |reason: String| Err(Error::line(path, number, reason));
        if !has_sound_quotes(row, delimiter) {
            return refuse(
                "a cell opens with a quote, but does not end with one: quote all of it, and double those in it".into(),
            );
        }
        if names.is_empty() {
            names = cells.iter().map(|cell| column_name(cell, columns)).collect();
            is_spaced = cells.iter().skip(1).all(|cell| cell.starts_with(' '));
            check_header(&names, columns).or_else(refuse)?;
        } else if cells.iter().any(|cell| !cell.trim().is_empty()) {
            if cells.len() < names.len() || cells.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
                let (found, wanted, mark) = (cells.len(), names.len(), char::from(delimiter));
                return refuse(format!(
                    "it has {found} cells, but the header has {wanted}. A cell with {mark:?} or a line break needs quotes"
                ));
            }
            let cells = unspaced(&cells, is_spaced).map_err(|reason| Error::line(path, number, reason))?;
            let is_python =
                |cell: &str| cell.starts_with("[{'") && ["'role'", "'from'"].iter().any(|key| cell.contains(key));
            if let Some((name, _)) =
                names.iter().zip(&cells).find(|(name, cell)| is_python(cell) && columns.key_of(name).is_some())
            {
                return refuse(format!("{} is a list as Python prints it: save it with json.dumps", excerpt(name)));
            }
            let entry = |(name, cell): (&String, &str)| {
                Some(format!("{}:{}", Value::from(&**name), json_of(columns.key_of(name)?, cell)?))
            };
            take(&format!("{{{}}}", names.iter().zip(cells).filter_map(entry).collect::<Vec<_>>().join(",")), number)?;
        }
    }
    Ok(())
}

/// Where the header has a space after each delimiter, that space is no part of a cell.
fn unspaced(cells: &StringRecord, is_spaced: bool) -> Result<Vec<&str>, &'static str> {
    let bare = |(at, cell)| match str::strip_prefix(cell, ' ').filter(|_| is_spaced && at > 0) {
        Some(rest) if rest.starts_with('"') => Err("a space stands before a cell's opening quote: remove it"),
        rest => Ok(rest.unwrap_or(cell)),
    };
    cells.iter().enumerate().map(bare).collect()
}

fn check_header(names: &[String], columns: &Columns) -> Result<(), String> {
    let read: Vec<_> = names.iter().filter(|name| columns.key_of(name).is_some()).collect();
    if let Some((_, twice)) = read.iter().enumerate().find(|(at, name)| read[..*at].contains(name)) {
        return Err(format!("the header has {} twice", excerpt(twice)));
    }
    let checked = keys::check_columns(names.iter().map(String::as_str), columns);
    checked.map_err(|reason| format!("{reason}. The header must be the first line"))
}
