//! JSON Lines: one row of tokens a line.

use std::path::Path;

use serde_json::Value;

use crate::layers::IGNORED;
use crate::{Error, Result, Tokenizer};

/// A row's tokens and, if they differ, its labels: one for each token, not yet shifted.
#[derive(Clone, Debug)]
pub(super) struct Row {
    pub tokens: Vec<u32>,
    pub labels: Option<Vec<i32>>,
}

/// The rows, each cut to `longest` tokens, and how many were cut.
pub(super) fn parse(
    text: &str,
    path: &Path,
    tokenizer: &Tokenizer,
    vocabulary: usize,
    longest: usize,
) -> Result<(Vec<Row>, usize)> {
    let (mut rows, mut cut) = (Vec::new(), 0);
    // Files joined end to end have a byte order mark at each seam.
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}'));
    for (number, line) in (1..).zip(lines).filter(|(_, line)| !line.trim().is_empty()) {
        let mut row = parse_row(line, tokenizer, vocabulary).map_err(|reason| Error::line(path, number, reason))?;
        if row.tokens.len() > longest {
            cut += 1;
            row =
                Row { tokens: row.tokens[..longest].into(), labels: row.labels.map(|labels| labels[..longest].into()) };
        }
        rows.push(row);
    }
    Ok((rows, cut))
}

fn parse_row(line: &str, tokenizer: &Tokenizer, vocabulary: usize) -> Result<Row, String> {
    let object = match serde_json::from_str(line) {
        Ok(Value::Object(object)) => object,
        Ok(_) => return Err(format!("expected one JSON object a line, but found {}", excerpt(line))),
        Err(error) => {
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            return Err(format!("expected one JSON object a line, but found {}: {cause}", excerpt(line)));
        }
    };
    let field = |key: &str| object.get(key).filter(|value| !value.is_null());
    let numbers = |key: &str| field(key).map(|value| whole_numbers(key, value)).transpose();

    let mut tokens = match (numbers("input_ids")?, field("text")) {
        (Some(ids), _) => ids,
        (None, Some(Value::String(text))) => {
            tokenizer.encode(text).map_err(|error| error.to_string())?.into_iter().map(i64::from).collect()
        }
        (None, Some(other)) => return Err(format!("text is {}, but must be a string", excerpt(&other.to_string()))),
        (None, None) => return Err(format!("{} has neither text nor input_ids", excerpt(line))),
    };
    // Beside text, `labels` is some other task's answer, and as foreign as any other key.
    let (mut labels, mut mask) = (None, None);
    if field("input_ids").is_some() {
        (labels, mask) = (numbers("labels")?, numbers("attention_mask")?);
    }
    if let Some(labels) = labels.as_ref().filter(|labels| labels.len() != tokens.len()) {
        return Err(format!(
            "there are {} labels for {} input_ids; give one for each, unshifted",
            labels.len(),
            tokens.len()
        ));
    }
    // Rows are padded later, so padding that the file marks is taken out.
    if let Some(mask) = mask {
        if mask.len() != tokens.len() {
            return Err(format!("attention_mask has {} entries for {} input_ids", mask.len(), tokens.len()));
        }
        for values in [&mut tokens].into_iter().chain(&mut labels) {
            *values = values.iter().zip(&mask).filter(|&(_, &kept)| kept != 0).map(|(&value, _)| value).collect();
        }
    }

    let is_token = |token: &i64| (0..vocabulary as i64).contains(token);
    if let Some(token) = tokens.iter().find(|token| !is_token(token)) {
        return Err(format!("the token {token} is beyond the model's vocabulary of {vocabulary}"));
    }
    if let Some(label) = labels.iter().flatten().find(|&label| !is_token(label) && *label != IGNORED) {
        return Err(format!(
            "the label {label} is beyond the model's vocabulary of {vocabulary}, and is not {IGNORED}"
        ));
    }
    let labels = labels.map(|labels| labels.iter().map(|&label| label as i32).collect());
    Ok(Row { tokens: tokens.iter().map(|&token| token as u32).collect(), labels })
}

/// Accepts `3.0` for 3, since data frames write whole numbers that way.
fn whole_numbers(key: &str, value: &Value) -> Result<Vec<i64>, String> {
    let refuse =
        |value: &Value| format!("{key} must be a list of whole numbers, but has {}", excerpt(&value.to_string()));
    let whole =
        |item: &Value| item.as_i64().or(item.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < 1e15).map(|x| x as i64));
    let whole = |item: &Value| whole(item).or(item.as_bool().filter(|_| key == "attention_mask").map(i64::from));
    value.as_array().ok_or_else(|| refuse(value))?.iter().map(|item| whole(item).ok_or_else(|| refuse(item))).collect()
}

/// The start of a user's text, safe to print.
fn excerpt(text: &str) -> String {
    let start: String = text.chars().take(60).map(|c| if c.is_control() { ' ' } else { c }).collect();
    format!("`{start}{}`", if text.chars().nth(60).is_some() { "..." } else { "" })
}
