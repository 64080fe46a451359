//! Turns data files into the tables of a store, holding only a few MiB of them at a time.

mod binary;
mod csv;
mod encode;
mod input;
mod json;
mod keys;
mod pairs;
#[cfg(feature = "parquet")]
mod parquet;
#[cfg(feature = "parquet")]
mod parquet_limits;
mod plain_text;
mod queue;
mod record;
mod rows;
mod rules;
mod text;
mod windows;

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use self::input::Input;
pub(super) use self::keys::is_read;
use self::queue::{Origin, Queue, Task};
pub(super) use self::rules::Rules;
use self::text::Source;
pub(super) use self::text::Text;
use super::DataFormat;
use super::files::{DataFile, Files};
use super::progress::{Progress, Report};
use super::store::{Blocks, Spool, Writer};
use crate::{Error, Result};

/// What is read of a text to tell its kind. One that is shorter is tokenized beside others, and a longer one in parts.
const HEAD: usize = 1 << 20;

pub(super) fn files(files: &Files, rules: &Rules, spool: Spool, report: Report) -> Result<Blocks> {
    let (read, total) = (AtomicU64::new(0), files.size());
    let report = || report(Progress::tokenizing(read.load(Ordering::Relaxed), total));
    in_pool(|| {
        let mut queue = Queue::new(rules, Writer::new(spool, rules.vocabulary, rules.pack), &report);
        let read_all = files.all.iter().try_for_each(|file| read_file(file, rules, &read, &mut queue));
        // A row that is still waiting may have an earlier error, and a change to a file explains any.
        let flushed = queue.flush();
        files.check_unchanged().and(flushed).and(read_all)?;
        queue.findings.stamp = files.stamp();
        queue.finish(&files.all[0].path, files.all.len())
    })
}

/// `path` is for errors.
pub(super) fn text(text: &str, path: &Path, rules: &Rules, spool: Spool) -> Result<Blocks> {
    in_pool(|| {
        let mut queue = Queue::new(rules, Writer::new(spool, rules.vocabulary, rules.pack), &|| ());
        read_text(Text::new(Box::new(text.as_bytes()), path), rules, &mut queue)?;
        queue.flush()?;
        queue.finish(path, 1)
    })
}

fn read_file<'a>(file: &'a DataFile, rules: &Rules, read: &'a AtomicU64, queue: &mut Queue<'a>) -> Result<()> {
    let (path, read_before) = (file.path.as_path(), read.load(Ordering::Relaxed));
    let input = input::open(path, rules.format, read)?;
    match input.format {
        Some(DataFormat::Parquet) => {
            let origin = Origin { path, is_table: true, is_guessed: false };
            read_table(file, input, rules, |json, number, share| {
                file.size().inspect(|&size| read.store(read_before + (size as f64 * share) as u64, Ordering::Relaxed));
                queue.push(Task::Row { origin, number, json: json.into() })
            })?;
            queue.push(Task::EndOfRows(origin))?;
        }
        Some(format @ (DataFormat::U16 | DataFormat::U32)) => {
            queue.flush()?;
            binary::read(input.source, path, format, rules, |tokens| queue.write_tokens(tokens))?;
            queue.end_stream(path)?;
        }
        format => {
            let mut text = Text::new(input.source, path);
            text.fill(HEAD)?;
            let found = format.unwrap_or_else(|| input::guess(input.named, text.get(0..text.end()), &rules.columns));
            let origin = Origin { path, is_table: false, is_guessed: format.is_none() && input.named != Some(found) };
            let push = |json: &str, number| queue.push(Task::Row { origin, number, json: json.into() });
            match found {
                DataFormat::JsonLines => json::for_each(&mut text, push),
                DataFormat::Csv => csv::for_each(&mut text, &rules.columns, push),
                _ => return read_text(text, rules, queue),
            }
            .map_err(|error| origin.explain(error))?;
            return queue.push(Task::EndOfRows(origin));
        }
    }
    Ok(())
}

fn read_text<'a>(mut text: Text<'a>, rules: &Rules, queue: &mut Queue<'a>) -> Result<()> {
    text.fill(HEAD)?;
    if text.is_finished() {
        return queue.push(Task::Text(text));
    }
    queue.flush()?;
    plain_text::tokenize(&mut text, rules, |tokens| queue.write_tokens(tokens))?;
    queue.end_stream(text.path)?;
    if text.is_blank() { Err(Error::file(text.path, "it is empty but for white space")) } else { Ok(()) }
}

/// Parquet is read from its end, so what comes through a pipe or is compressed is copied to a file first.
#[cfg(feature = "parquet")]
fn read_table(
    file: &DataFile,
    mut input: Input,
    rules: &Rules,
    take: impl FnMut(&str, usize, f64) -> Result<()>,
) -> Result<()> {
    let opened = match file.size().is_some() && !input.is_compressed {
        true => std::fs::File::open(&file.path),
        false => tempfile::tempfile().and_then(|mut copy| std::io::copy(&mut input.source, &mut copy).map(|_| copy)),
    };
    parquet::for_each(opened.map_err(|error| Error::file(&file.path, error))?, &file.path, &rules.columns, take)
}

#[cfg(not(feature = "parquet"))]
fn read_table(file: &DataFile, _: Input, _: &Rules, _: impl FnMut(&str, usize, f64) -> Result<()>) -> Result<()> {
    Err(Error::file(&file.path, "it is Parquet, and this build lacks the parquet feature"))
}

/// Runs `work` in a pool of its own, whose threads are gone before a launch changes the environment.
fn in_pool<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let (mut threads, cores) = (Vec::new(), std::thread::available_parallelism().map_or(1, usize::from));
    let builder = || std::thread::Builder::new().stack_size(16 << 20);
    let spawn = |thread: rayon::ThreadBuilder| builder().spawn(|| thread.run()).map(|handle| threads.push(handle));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(cores).spawn_handler(spawn).build();
    let result = pool.map_err(|error| Error::Invalid(format!("no threads to tokenize with: {error}")))?.install(work);
    threads.into_iter().for_each(|thread| drop(thread.join()));
    result
}
