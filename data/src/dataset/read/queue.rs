//! Tokenizes rows and short texts in parallel, a round at a time, and writes them in their order.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::keys::UnreadLabels;
use super::rows::Row;
use super::{Rules, Text, plain_text};
use crate::dataset::files::some_of;
use crate::dataset::store::{Blocks, Findings, Place, Writer};
use crate::{Error, Result};

/// The bytes in a round, for each thread.
const SHARE: usize = 1 << 19;
/// What a task counts for beyond its bytes.
const OVERHEAD: usize = 256;
const MIXED: &str = "preference pairs have a loss of their own, so they need a run of their own";

/// The file that a row is from.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    pub path: &'a Path,
    /// Whether its rows are numbered, and not its lines.
    pub is_table: bool,
    /// Whether only its first lines said that it has rows.
    pub is_guessed: bool,
}

impl Origin<'_> {
    /// Adds advice to an error in the file.
    pub fn explain(self, mut error: Error) -> Error {
        if let Error::File { path, reason, .. } = &mut error
            && self.is_guessed
            && path == self.path
            && !reason.contains("data format")
        {
            reason.push_str(
                ". The file looks like rows; if it is running text, set the data format to text (--data-format text)",
            );
        }
        error
    }
}

pub(super) enum Task<'a> {
    Row {
        origin: Origin<'a>,
        number: usize,
        json: String,
    },
    /// After the last row of a file.
    EndOfRows(Origin<'a>),
    /// It holds all of itself.
    Text(Text<'a>),
}

enum Done<'a> {
    Row(Row, Origin<'a>, usize),
    EndOfRows(Origin<'a>),
    Text { path: &'a Path, tokens: Vec<u32> },
}

impl<'a> Task<'a> {
    fn run(self, rules: &Rules) -> Result<Done<'a>> {
        match self {
            Self::Row { origin, number, json } => {
                Row::read(&json, rules).map(|row| Done::Row(row, origin, number)).map_err(|reason| {
                    origin.explain(if origin.is_table { Error::row } else { Error::line }(origin.path, number, reason))
                })
            }
            Self::EndOfRows(origin) => Ok(Done::EndOfRows(origin)),
            Self::Text(text) if text.is_blank() => Ok(Done::Text { path: text.path, tokens: Vec::new() }),
            Self::Text(mut text) => {
                let mut tokens = Vec::new();
                plain_text::tokenize(&mut text, rules, |run| {
                    tokens.extend_from_slice(run);
                    Ok(())
                })?;
                Ok(Done::Text { path: text.path, tokens })
            }
        }
    }
}

pub(super) struct Queue<'a> {
    rules: &'a Rules<'a>,
    writer: Writer,
    /// Is called whenever more has been written.
    report: &'a (dyn Fn() + Sync),
    tasks: Vec<Task<'a>>,
    bytes: usize,
    /// Of the file that is being written.
    unread_labels: UnreadLabels,
    has_rows: bool,
    stream_tokens: usize,
    pub findings: Findings,
    /// For each column that is named, whether any row has had it.
    has_columns: Vec<bool>,
    /// Files with nothing to train on.
    empty: Vec<PathBuf>,
}

impl<'a> Queue<'a> {
    pub fn new(rules: &'a Rules, writer: Writer, report: &'a (dyn Fn() + Sync)) -> Self {
        Self {
            rules,
            writer,
            report,
            tasks: Vec::new(),
            bytes: 0,
            unread_labels: UnreadLabels::default(),
            has_rows: false,
            stream_tokens: 0,
            findings: Findings::default(),
            has_columns: vec![false; rules.columns.named().count()],
            empty: Vec::new(),
        }
    }

    pub fn push(&mut self, task: Task<'a>) -> Result<()> {
        self.bytes += OVERHEAD;
        self.bytes += match &task {
            Task::Row { json, .. } => json.len(),
            Task::EndOfRows(_) => 0,
            Task::Text(text) => text.end(),
        };
        self.tasks.push(task);
        if self.bytes >= SHARE * rayon::current_num_threads() { self.flush() } else { Ok(()) }
    }

    /// Does all tasks. An error is that of the first one to fail.
    pub fn flush(&mut self) -> Result<()> {
        let (rules, tasks) = (self.rules, std::mem::take(&mut self.tasks));
        self.bytes = 0;
        for done in tasks.into_par_iter().map(|task| task.run(rules)).collect::<Vec<_>>() {
            match done? {
                Done::Row(row, origin, number) => self.write_row(row, origin, number)?,
                Done::EndOfRows(origin) => {
                    let labels = std::mem::take(&mut self.unread_labels);
                    labels.refuse().map_err(|reason| origin.explain(Error::file(origin.path, reason)))?;
                    self.empty.extend((!std::mem::take(&mut self.has_rows)).then(|| origin.path.into()));
                    self.writer.end_file()?;
                }
                Done::Text { path, tokens } => {
                    self.write_tokens(&tokens)?;
                    self.end_stream(path)?;
                }
            }
        }
        (self.report)();
        Ok(())
    }

    /// Adds to a stream. There must be no tasks waiting.
    pub fn write_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        self.stream_tokens += tokens.len();
        (self.report)();
        self.writer.tokens(tokens)
    }

    pub fn end_stream(&mut self, path: &Path) -> Result<()> {
        let tokens = std::mem::take(&mut self.stream_tokens);
        if tokens > 0 && !self.findings.prompts.is_empty() {
            return Err(Error::file(
                path,
                format!("it is running text, but earlier rows have chosen and rejected: {MIXED}"),
            ));
        }
        self.empty.extend((tokens < 2).then(|| path.into()));
        self.writer.end_stream()
    }

    fn write_row(&mut self, row: Row, Origin { path, is_table, .. }: Origin, number: usize) -> Result<()> {
        let (prompts, place) =
            (&mut self.findings.prompts, || Place { path: path.display().to_string(), number, is_table });
        match (row.prompt, prompts.last()) {
            (None, Some(_)) => {
                return Err(place().error(format!("it lacks chosen or rejected, but earlier rows have both: {MIXED}")));
            }
            (Some(_), None) if self.writer.len() > 0 || self.writer.has_rows() => {
                return Err(place().error(format!("it has chosen and rejected, but earlier data has not: {MIXED}")));
            }
            (Some(tokens), last) if last.is_none_or(|(most, _)| tokens > *most) => prompts.push((tokens, place())),
            _ => {}
        }
        self.has_rows = true;
        self.unread_labels.merge(row.unread_labels);
        self.findings.stops.extend(row.stops);
        self.has_columns.iter_mut().zip(row.has_columns).for_each(|(any, has)| *any |= has);
        if row.is_chat && self.findings.date.is_none() {
            self.findings.date = self.rules.date.clone();
        }
        self.writer.row(&row.documents)
    }

    /// There must be no tasks waiting. `first` is the file to name if there is nothing to train on.
    pub fn finish(mut self, first: &Path, files: usize) -> Result<Blocks> {
        if self.empty.len() == files || !self.writer.has_rows() {
            let others = if files > 1 { ", and no other file has more" } else { "" };
            return Err(Error::file(
                first,
                match self.writer.len() > 0 {
                    true => format!("it has fewer than 2 tokens, so there is nothing to predict{others}"),
                    false => format!("it is empty{others}"),
                },
            ));
        }
        if let Some(((key, column), _)) = self.rules.columns.named().zip(&self.has_columns).find(|(_, has)| !**has) {
            return Err(Error::file(first, format!("no row has the column {column:?} of --columns {key}={column}")));
        }
        self.findings.warnings.extend(some_of(&self.empty, "left out, for having nothing to predict"));
        self.writer.finish(self.findings)
    }
}
