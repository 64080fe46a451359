//! Cuts JSON Lines, or one JSON array, into the texts of its rows, without holding more than a row.

use super::Text;
use crate::{Error, Result};

/// The most bytes in a row.
pub(super) const LONGEST: usize = 1 << 28;

/// Gives `take` each row, and the line on which it starts. The text must hold its own start.
pub(super) fn for_each(text: &mut Text, mut take: impl FnMut(&str, usize) -> Result<()>) -> Result<()> {
    let head = text.get(0..text.end());
    if let Some(rest) = head.trim_start().strip_prefix('[')
        && rest.trim_start().starts_with(['{', ']'])
    {
        return for_each_item(text, head.len() - rest.len(), take);
    }
    let mut start = 0;
    for line in 1.. {
        let end = find(text, start, |more| more.find('\n'))?;
        // Files joined end to end have a byte order mark at each seam.
        let row = text.get(start..end.unwrap_or(text.end())).trim_start_matches('\u{feff}');
        if !row.trim_start().is_empty() {
            take(row, line)?;
        }
        let Some(end) = end else { break };
        start = end + 1;
    }
    Ok(())
}

/// `start` is just after the opening bracket.
fn for_each_item(text: &mut Text, mut start: usize, mut take: impl FnMut(&str, usize) -> Result<()>) -> Result<()> {
    let refuse =
        |text: &Text, line, cause| Error::line(text.path, line, format!("expected one JSON array of rows, {cause}"));
    let (first, mut line) = (start, 1 + text.get(0..start).matches('\n').count());
    loop {
        let mut nesting = Nesting::default();
        let end = find(text, start, |more| more.bytes().position(|byte| nesting.ends_item(byte)))?;
        let item = text.get(start..end.unwrap_or(text.end()));
        let item_line = line + item[..item.len() - item.trim_start().len()].matches('\n').count();
        let end = end.ok_or_else(|| refuse(text, item_line, "but the file ends within it"))?;
        let is_last = text.bytes(end..end + 1) == b"]";
        if !item.trim().is_empty() {
            take(item.trim(), item_line)?;
        } else if start != first || !is_last {
            return Err(refuse(text, item_line, "but a comma has no row on one side"));
        }
        (start, line) = (end + 1, line + item.matches('\n').count());
        if is_last {
            let more = find(text, start, |more| more.find(|c: char| !c.is_whitespace()))?;
            return more
                .map_or(Ok(()), |at| Err(text.error(at, "expected one JSON array of rows, but more follows it")));
        }
    }
}

/// Shows `search` the text from `start` on, piece by piece, and returns the offset of what it finds. The text then still
/// holds all from `start` to there.
fn find(text: &mut Text, start: usize, mut search: impl FnMut(&str) -> Option<usize>) -> Result<Option<usize>> {
    let mut searched = start;
    loop {
        let found = search(text.get(searched..text.end())).map(|at| searched + at);
        if found.is_some() || text.is_finished() {
            return Ok(found);
        }
        searched = text.end();
        if searched - start > LONGEST {
            return Err(text.error(start, format!("a row is longer than the limit of {} MiB", LONGEST >> 20)));
        }
        text.discard(start);
        text.fill(searched + 1)?;
    }
}

/// Follows strings and brackets only far enough to tell where an item ends. Parsing the item finds what else is wrong.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    fn ends_item(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.is_escaped = byte == b'\\',
            b',' | b']' if self.depth == 0 => return true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        false
    }
}
