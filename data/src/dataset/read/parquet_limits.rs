//! Refuses a Parquet file with an oversized row before that is read. A few bytes can stand for a list of any length.

use parquet::column::page::{Page, PageReader};
use parquet::errors::Result;
use parquet::file::reader::FileReader;

use super::json::LONGEST;
use super::keys::MOST_NUMBERS;

/// The inner error is the refusal. `is_read` tells the columns that count.
pub(super) fn check(reader: &impl FileReader, is_read: impl Fn(&str) -> bool) -> Result<Result<(), String>> {
    for (at, group) in reader.metadata().row_groups().iter().enumerate() {
        for (index, chunk) in group.columns().iter().enumerate() {
            let Some(name) = chunk.column_path().parts().first().filter(|name| is_read(name)) else { continue };
            if chunk.uncompressed_size() / group.num_rows().max(1) > LONGEST as i64 {
                return Ok(Err(format!("a row's {name:?} is longer than the limit of {} MiB", LONGEST >> 20)));
            }
            let deepest = chunk.column_descr().max_rep_level();
            if deepest > 0 && chunk.num_values() > MOST_NUMBERS as i64 {
                let pages = reader.get_row_group(at)?.get_column_page_reader(index)?;
                if has_long_row(pages, deepest.ilog2() as usize + 1)? {
                    return Ok(Err(format!("a row's {name:?} is past the limit of {MOST_NUMBERS} entries")));
                }
            }
        }
    }
    Ok(Ok(()))
}

/// Each value has a repetition level of `bits` bits, which is 0 where a row starts. The crate hands those out only by
/// whole rows, so their runs are followed here.
fn has_long_row(pages: Box<dyn PageReader>, bits: usize) -> Result<bool> {
    let mut length = 0;
    for page in pages {
        let page = page?;
        let mut levels = match &page {
            Page::DataPage { buf, .. } => buf.get(4..).unwrap_or_default(),
            Page::DataPageV2 { buf, .. } => buf,
            Page::DictionaryPage { .. } => continue,
        };
        let mut left = page.num_values() as usize;
        while left > 0 && !levels.is_empty() {
            let (header, rest) = levels.split_at(levels.iter().take(9).take_while(|&&byte| byte > 127).count() + 1);
            let header = header.iter().rev().fold(0, |number, byte| number << 7 | usize::from(byte & 127));
            let is_packed = header % 2 == 1;
            let (run, rest) = rest.split_at(rest.len().min(if is_packed {
                (header / 2).saturating_mul(bits)
            } else {
                bits.div_ceil(8)
            }));
            let count = left.min(if is_packed { run.len() * 8 / bits } else { header / 2 });
            let is_start = |at: usize| (at * bits..(at + 1) * bits).all(|bit| run[bit / 8] >> (bit % 8) & 1 == 0);
            length = match is_packed {
                true => (0..count).rev().position(is_start).unwrap_or(length + count),
                false if run.iter().all(|&byte| byte == 0) => 0,
                false => length + count,
            };
            if length >= MOST_NUMBERS {
                return Ok(true);
            }
            (levels, left) = (rest, left - count);
        }
    }
    Ok(false)
}
