//! The rows of a Parquet file, as the JSON objects that they stand for.

use std::fmt::Write;
use std::fs::File;
use std::panic::AssertUnwindSafe;
use std::path::Path;

use parquet::basic::{Compression, ConvertedType, LogicalType};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::{keys, parquet_limits};
use crate::dataset::Columns;
use crate::text_file::excerpt;
use crate::{Error, Result};

/// Gives `take` each row, its number, and the share of the file that has been read.
pub(super) fn for_each(
    file: File,
    path: &Path,
    named: &Columns,
    mut take: impl FnMut(&str, usize, f64) -> Result<()>,
) -> Result<()> {
    let damaged = |cause| format!("it is damaged, cut short, or not Parquet ({cause})");
    let reader = guarded(|| SerializedFileReader::new(file)).map_err(|cause| Error::file(path, damaged(cause)))?;
    let (columns, total) = (columns(&reader, named).map_err(|reason| Error::file(path, reason))?, row_count(&reader));
    let too_large = guarded(|| parquet_limits::check(&reader, |name| named.key_of(name).is_some()));
    too_large.map_err(damaged).flatten().map_err(|reason| Error::file(path, reason))?;
    let schema = columns.clone();
    let mut rows = guarded(|| reader.get_row_iter(Some(columns))).map_err(|cause| Error::file(path, damaged(cause)))?;
    for number in 1.. {
        let refuse = |reason| Error::row(path, number, reason);
        let Some(row) = guarded(|| rows.next().transpose()).map_err(|cause| refuse(damaged(cause)))? else {
            let cause = || format!("it should have {total} rows");
            return if number - 1 == total { Ok(()) } else { Err(refuse(damaged(cause()))) };
        };
        let mut json = String::new();
        write_row(&row, Some(&schema), &mut json).map_err(refuse)?;
        take(&json, number, number as f64 / total.max(number) as f64)?;
    }
    Ok(())
}

fn row_count(reader: &impl FileReader) -> usize {
    reader.metadata().file_metadata().num_rows() as usize
}

/// The columns that a row is read from. The others may be large, or of any type.
fn columns(reader: &impl FileReader, named: &Columns) -> Result<Type, String> {
    let schema = reader.metadata().file_metadata().schema();
    let all = if schema.is_group() { schema.get_fields() } else { &[] };
    keys::check_columns(all.iter().map(|column| column.name()), named)?;
    let is_read = |name: &str| named.key_of(name).is_some();
    let chunks = reader.metadata().row_groups().iter().flat_map(|group| group.columns());
    let mut chunks = chunks.filter(|chunk| chunk.column_path().parts().first().is_some_and(|name| is_read(name)));
    if let Some(chunk) = chunks.find(|chunk| matches!(chunk.compression(), Compression::BROTLI(_) | Compression::LZO)) {
        let column = chunk.column_path();
        return Err(format!("the column {column} is compressed with Brotli or LZO: use snappy, zstd, gzip or lz4"));
    }
    let read = all.iter().filter(|column| is_read(column.name())).cloned().collect();
    Type::group_type_builder(schema.name()).with_fields(read).build().map_err(|error| error.to_string())
}

/// A table gives every row the keys that any row has, so a null stands for a key that is absent.
fn write_row(row: &Row, kind: Option<&Type>, json: &mut String) -> Result<(), String> {
    let present = row.get_column_iter().filter(|(_, field)| **field != Field::Null);
    write_all(present, ['{', '}'], json, |(key, field), json| {
        let _ = write!(json, "{}:", Value::from(key.as_str()));
        write_field(field, fields(kind).find(|own| own.name() == key), json)
            .map_err(|reason| format!("{key}: {reason}"))
    })
}

fn fields(kind: Option<&Type>) -> impl Iterator<Item = &Type> {
    kind.filter(|kind| kind.is_group()).into_iter().flat_map(Type::get_fields).map(|field| &**field)
}

/// The type of a list's items or of a map's values. Both stand in a repeated group, except in the oldest files.
fn item_type(kind: Option<&Type>) -> Option<&Type> {
    let repeated = fields(kind).next();
    fields(repeated)
        .last()
        .filter(|_| repeated.is_some_and(|own| ["list", "key_value"].contains(&own.name())))
        .or(repeated)
}

fn is_json(kind: Option<&Type>) -> bool {
    kind.map(Type::get_basic_info).is_some_and(|info| {
        info.converted_type() == ConvertedType::JSON || matches!(info.logical_type_ref(), Some(LogicalType::Json))
    })
}

fn write_field(field: &Field, kind: Option<&Type>, json: &mut String) -> Result<(), String> {
    let value = match field {
        Field::Group(row) => return write_row(row, kind, json),
        Field::ListInternal(list) => {
            return write_all(list.elements(), ['[', ']'], json, |item, json| write_field(item, item_type(kind), json));
        }
        Field::MapInternal(map) => {
            return write_all(map.entries(), ['{', '}'], json, |(key, field), json| {
                let key = if let Field::Str(key) = key { key.clone() } else { key.to_string() };
                let _ = write!(json, "{}:", Value::from(key));
                write_field(field, item_type(kind), json)
            });
        }
        Field::Str(text) if is_json(kind) => {
            serde_json::from_str::<serde::de::IgnoredAny>(text).map_err(|error| format!("it is not JSON: {error}"))?;
            json.push_str(text);
            return Ok(());
        }
        Field::Null => Value::Null,
        Field::Bool(value) => (*value).into(),
        Field::Byte(number) => (*number).into(),
        Field::Short(number) => (*number).into(),
        Field::Int(number) => (*number).into(),
        Field::Long(number) => (*number).into(),
        Field::UByte(number) => (*number).into(),
        Field::UShort(number) => (*number).into(),
        Field::UInt(number) => (*number).into(),
        Field::ULong(number) => (*number).into(),
        Field::Float16(number) => number.to_f64().into(),
        Field::Float(number) => (*number).into(),
        Field::Double(number) => (*number).into(),
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(bytes) => str::from_utf8(bytes.data()).map_err(|_| "it has bytes that are not UTF-8 text")?.into(),
        // No key that is read takes these, and a message may have a time.
        _ => serde_json::json!({ "unread": "a date, a time or a decimal" }),
    };
    let _ = write!(json, "{value}");
    Ok(())
}

fn write_all<T>(
    items: impl IntoIterator<Item = T>,
    [open, close]: [char; 2],
    json: &mut String,
    write: impl Fn(T, &mut String) -> Result<(), String>,
) -> Result<(), String> {
    json.push(open);
    for (index, item) in items.into_iter().enumerate() {
        json.extend((index > 0).then_some(','));
        write(item, json)?;
    }
    json.push(close);
    Ok(())
}

/// The crate panics on some damaged files.
fn guarded<T>(call: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, String> {
    match std::panic::catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| excerpt(error.to_string().trim_start_matches("Parquet error: "))),
        Err(_) => Err("its parts do not fit each other".into()),
    }
}
