//! What a run says before its first step: what it will do, and a row as the model will see it.

use std::ops::Range;

use candle_core::DType;
use girandole_models::{Dataset, TokenBatch, Tokenizer};

use super::job::Job;
use crate::paths::{printable, quoted};

/// The most stretches of a row that are shown, and the most characters at each end of one.
const STRETCHES: usize = 8;
const CHARACTERS: usize = 120;

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn size(job: &Job) -> String {
    let model = &job.settings.model;
    let adapter = model.adapter_parameter_count().map(|count| format!(" and {count} in the adapter"));
    format!("{} parameters{}, {} rows of data", model.parameter_count(), adapter.unwrap_or_default(), job.data.rows())
}

/// What the flags and the data come to. These lines hold no text of the user's.
pub fn training(job: &Job, dtype: DType) -> Vec<String> {
    let (data, rows) = (&job.data, job.settings.batch_size.min(job.data.rows()));
    let scored = 100.0 * data.scored_tokens() as f64 / data.tokens().max(1) as f64;
    let held_out = job.held_out.as_ref().map(|data| format!("; {} held out", counted(data.rows() as u64, "row")));
    let per_epoch = data.rows().div_ceil(rows) as f64;
    let done = job.cursor.epoch() as f64 + job.cursor.row() as f64 / data.rows() as f64;
    let epochs = done + job.steps.saturating_sub(job.first_step()) as f64 / per_epoch;
    let epochs = job.flags().epochs.unwrap_or(format!("{epochs:.2e}").parse().unwrap_or(epochs));
    let mut lines = vec![
        format!(
            "tokens      {}, of which {scored:.0}% are scored; the longest row has {}{}",
            data.tokens(),
            data.longest_row() + 1,
            held_out.unwrap_or_default()
        ),
        format!(
            "steps       {} of {} each: {epochs} epoch{}",
            job.steps,
            counted(rows as u64, "row"),
            if epochs == 1.0 { "" } else { "s" }
        ),
        format!("rate        {}", job.rate),
        format!("dtype       {}", dtype.as_str()),
    ];
    lines.extend(
        job.beta()
            .map(|beta| format!("loss        DPO with beta {beta}, against the weights that the run starts from")),
    );
    let rows = job.settings.model.trained_tokens();
    lines.extend((!rows.is_empty()).then(|| format!("adapter     also trains the rows of the tokens {rows:?}")));
    lines
}

pub fn results(job: &Job) -> String {
    let (places, flags) = (&job.places, job.flags());
    let elsewhere = places.all().filter(|place| place.flag != "output");
    let elsewhere = elsewhere.map(|place| format!("--{} {}", place.flag, quoted(&place.path)));
    let all: Vec<_> = places.run.iter().map(quoted).chain(elsewhere).collect();
    let every =
        flags.checkpoint_every.filter(|&every| every > 0).map(|every| format!("{}, every ", counted(every, "step")));
    let saves = match (&places.checkpoints, &places.export) {
        (Some(_), _) => {
            format!(
                "saved every {}{} minutes, on a signal and at the end",
                every.unwrap_or_default(),
                flags.checkpoint_minutes
            )
        }
        (None, Some(_)) => "no checkpoints are kept".into(),
        (None, None) => "the weights are not kept: add --output DIR".into(),
    };
    format!("results     {}{}{saves}", all.join(", "), if all.is_empty() { "" } else { "; " })
}

/// One of the first rows that has a scored token.
pub fn row(data: &Dataset, tokenizer: &Tokenizer) -> Option<String> {
    let batch = data.batches(1).take(1000).map_while(Result::ok).find(|batch| batch.scored_tokens() > 0)?;
    let row = (0..batch.tokens().count()).find(|&row| batch.is_scored(row).any(|is_scored| is_scored))?;
    if data.has_pairs() {
        let [chosen, rejected] = [0, 1].map(|answer| marked(&batch, answer, tokenizer));
        return Some(format!(
            "a pair, with its [[scored]] parts marked\n  chosen: {}\n  rejected: {}",
            chosen?, rejected?
        ));
    }
    Some(format!("a row, with its [[scored]] part marked\n  {}", marked(&batch, row, tokenizer)?))
}

fn marked(batch: &TokenBatch, row: usize, tokenizer: &Tokenizer) -> Option<String> {
    let (tokens, scored) = (batch.tokens().nth(row)?, Vec::from_iter(batch.is_scored(row)));
    let is_text = !tokenizer.is_bytes() || tokens.iter().all(|&token| (9..256).contains(&token));
    // A token's text can depend on those before it.
    let decode = |Range { start, end }| {
        let (before, all) = (tokenizer.decode(&tokens[..start]).ok()?, tokenizer.decode(&tokens[..end]).ok()?);
        all.strip_prefix(&before).map(String::from).or_else(|| tokenizer.decode(&tokens[start..end]).ok())
    };
    let (mut line, mut start) = (String::new(), 0);
    for stretch in scored.chunk_by(|a, b| a == b).take(STRETCHES) {
        let range = start..start + stretch.len();
        let numbers = || tokens[range.clone()].iter().map(|token| format!("<{token}>")).collect();
        let text = shortened(&is_text.then(|| decode(range.clone())).flatten().unwrap_or_else(numbers));
        line += &if stretch[0] { format!("[[{text}]]") } else { text };
        start = range.end;
    }
    Some(if start < tokens.len() { line + " ..." } else { line })
}

fn shortened(text: &str) -> String {
    let characters: Vec<_> = text.chars().collect();
    match characters.len().checked_sub(CHARACTERS).filter(|&rest| rest > CHARACTERS) {
        Some(rest) => {
            let [start, end] = [&characters[..CHARACTERS], &characters[rest..]].map(String::from_iter);
            printable(&format!("{start} ... {end}"))
        }
        None => printable(text),
    }
}
