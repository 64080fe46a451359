//! The keys of a row that change its loss, as TRL, torchtune and transformers' collators write them. Each is honoured
//! or refused.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::Value;

use super::record::Record;
use crate::IGNORED;
use crate::dataset::Columns;
use crate::text_file::excerpt;

/// A row has at least one of these.
pub(super) const MAIN: [&str; 7] =
    ["text", "input_ids", "messages", "conversations", "conversation", "prompt", "instruction"];
pub(super) const NO_KIND: &str = "has neither text nor input_ids, nor messages, nor a prompt and a completion, nor an \
    instruction and an output, nor chosen and rejected. Say which is which, as in --columns prompt=question,completion=answer";
pub(super) const CONVERSATIONS: [&str; 3] = ["messages", "conversations", "conversation"];
/// What Alpaca and Dolly have beside an instruction.
pub(super) const INPUTS: [&str; 2] = ["input", "context"];
pub(super) const ANSWERS: [&str; 2] = ["output", "response"];
/// The other keys that hold text.
const TEXTS: [&str; 8] =
    ["completion", "system", "system_prompt", "chosen", "rejected", "reasoning", "question", "query"];
/// The most numbers in a list.
pub(super) const MOST_NUMBERS: usize = 1 << 23;
/// 1 for each token that is scored.
const MASKS: [&str; 8] = [
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "assistant_tokens_mask",
    "loss_mask",
    "loss_masks",
    "label_mask",
    "labels_mask",
];
/// Four ways to mark the documents of a packed row: positions that start again, each one's length, the running sum of
/// those, or a number for each token that is the same within one.
const POSITIONS: [&str; 2] = ["position_ids", "input_pos"];
const LENGTHS: [&str; 2] = ["seq_lengths", "seq_lens"];
const ENDS: [&str; 3] = ["cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens"];
const NUMBERS: [&str; 5] = ["attention_mask", "seq_idx", "document_ids", "segment_ids", "sequence_ids"];

const WEIGHTS: [&str; 7] =
    ["weight", "weights", "loss_weight", "loss_weights", "loss_scale", "sample_weight", "token_weights"];
/// Lists that are never honoured, and what to do instead.
const REFUSED: [(&str, &str); 3] = [
    ("mask", "torchtune's is true where a token is not scored, and others' where it is: give labels instead"),
    ("shift_labels", "give labels instead, unshifted"),
    ("inputs_embeds", "give input_ids alone"),
];

/// Whether any kind of row is read from this key, or refused for it.
pub(in crate::dataset) fn is_read(key: &str) -> bool {
    const OTHERS: [&str; 9] = [
        "history",
        "tools",
        "functions",
        "chat_template_kwargs",
        "labels",
        "label",
        "label_ids",
        "kto_tag",
        "token_type_ids",
    ];
    let refused = REFUSED.map(|(key, _)| key);
    let lists = [&MAIN[..], &OTHERS, &MASKS, &POSITIONS, &LENGTHS, &ENDS, &NUMBERS, &WEIGHTS, &refused];
    holds_text(key) || lists.iter().any(|keys| keys.contains(&key))
}

/// Whether a key's value may be a plain string.
pub(super) fn holds_text(key: &str) -> bool {
    [&["text", "prompt", "instruction"][..], &INPUTS, &ANSWERS, &TEXTS].iter().any(|keys| keys.contains(&key))
}

/// Refuses what no kind of row may have.
pub(super) fn refuse_unimplemented(record: &Record, reads_token_types: bool) -> Result<(), String> {
    if let Some((key, advice)) = REFUSED.iter().find(|(key, _)| record.has_list(key)) {
        return Err(format!("{key} would change the loss, and is not implemented; {advice}"));
    }
    let token_types = reads_token_types.then_some(("token_type_ids", 0.0));
    for (key, neutral) in WEIGHTS.map(|key| (key, 1.0)).into_iter().chain(token_types) {
        let value = record.value(key)?.unwrap_or_default();
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        if let Some(number) = items.iter().filter_map(Value::as_f64).find(|&number| number != neutral) {
            return Err(format!(
                "{key} has {number}, which would change the loss, and is not implemented: remove the key"
            ));
        }
    }
    Ok(())
}

/// Labels that are not read: `labels` beside `text`, and the two keys that transformers' collators rename to it.
///
/// A list of a few classes is some other task's answer, and as foreign as any other key. It may be as long as its row by
/// chance, so it is taken for a label of each token only if that holds in every row, or if it has an [`IGNORED`].
#[derive(Default)]
pub(super) struct UnreadLabels {
    is_for_each_token: BTreeMap<&'static str, bool>,
}

impl UnreadLabels {
    pub fn note(&mut self, record: &Record, tokens: usize) -> Result<(), String> {
        let beside_text = record.raw("input_ids").is_none().then_some("labels");
        for key in ["label", "label_ids"].into_iter().chain(beside_text) {
            let Ok(Some(labels)) = record.whole_numbers(key) else { continue };
            if labels.contains(&IGNORED) {
                return Err(Self::refusal(key));
            }
            *self.is_for_each_token.entry(key).or_insert(true) &= labels.len() == tokens;
        }
        Ok(())
    }

    /// Adds what another row has.
    pub fn merge(&mut self, other: Self) {
        other
            .is_for_each_token
            .into_iter()
            .for_each(|(key, is)| *self.is_for_each_token.entry(key).or_insert(true) &= is);
    }

    /// After the last row.
    pub fn refuse(&self) -> Result<(), String> {
        self.is_for_each_token.iter().find(|(_, is)| **is).map_or(Ok(()), |(key, _)| Err(Self::refusal(key)))
    }

    fn refusal(key: &str) -> String {
        format!("{key} would change the loss, but a label for each token is read only from labels beside input_ids")
    }
}

/// Refuses what speaks of single tokens beside text or a conversation, whose tokens the file does not give.
pub(super) fn refuse_beside_text(record: &Record) -> Result<(), String> {
    let has_padding =
        record.whole_numbers("attention_mask").ok().flatten().is_some_and(|mask| mask.iter().any(|&kept| kept != 1));
    let mut keys = [&MASKS[..], &POSITIONS, &LENGTHS, &ENDS, &NUMBERS[1..2]].concat();
    keys.extend(has_padding.then_some("attention_mask"));
    if let Some(key) = keys.iter().find(|key| record.has_list(key)) {
        return Err(format!("{key} would change the loss, but needs input_ids in place of text"));
    }
    Ok(())
}

/// A row of `input_ids`, without its padding.
pub(super) struct Tokenized {
    pub tokens: Vec<i64>,
    pub labels: Option<Vec<i64>>,
    pub documents: Vec<Range<usize>>,
}

pub(super) fn read(record: &Record, tokens: Vec<i64>) -> Result<Tokenized, String> {
    let count = tokens.len();
    let each_token = |key: &str| match record.whole_numbers(key)? {
        Some(values) if values.len() != count && key == "labels" => {
            Err(format!("there are {} labels for {count} input_ids; give one for each, unshifted", values.len()))
        }
        Some(values) if values.len() != count => {
            Err(format!("{key} has {} entries for {count} input_ids", values.len()))
        }
        values => Ok(values),
    };
    // Rows are padded later, so padding that the file marks is taken out.
    let padding = each_token("attention_mask")?;
    let kept: Vec<usize> = (0..count).filter(|&at| padding.as_ref().is_none_or(|mask| mask[at] != 0)).collect();
    let without_padding = |values: Vec<i64>| kept.iter().map(|&at| values[at]).collect::<Vec<_>>();
    let each_kept = |key: &str| Ok::<_, String>(each_token(key)?.map(without_padding));

    let (tokens, mut labels) = (without_padding(tokens), each_kept("labels")?);
    for key in MASKS {
        let Some(mask) = each_kept(key)? else { continue };
        if let Some(odd) = mask.iter().find(|bit| !matches!(bit, 0 | 1)) {
            return Err(format!("{key} has {odd}, but a mask must be 0 or 1"));
        }
        let labels = labels.get_or_insert_with(|| tokens.clone());
        for (label, _) in labels.iter_mut().zip(mask).filter(|(_, bit)| *bit == 0) {
            *label = IGNORED;
        }
    }

    let mut edges = vec![0, kept.len()];
    for (key, is_positions) in POSITIONS.map(|key| (key, true)).into_iter().chain(NUMBERS.map(|key| (key, false))) {
        // Some of these names are also given to a row's own id, or to a list of its sources.
        let is_metadata =
            NUMBERS[1..].contains(&key) && (!record.has_list(key) || (key != "seq_idx" && each_token(key).is_err()));
        let values = if is_metadata { None } else { each_kept(key)? }.unwrap_or_default();
        edges
            .extend((1..values.len()).filter(|&at| values[at].wrapping_sub(values[at - 1]) != i64::from(is_positions)));
    }
    for key in LENGTHS.into_iter().chain(ENDS) {
        edges.extend(
            document_ends(record, key, count, kept.len())?.into_iter().map(|end| kept.partition_point(|&at| at < end)),
        );
    }
    edges.sort_unstable();
    edges.dedup();
    let mut documents: Vec<_> = edges.windows(2).map(|pair| pair[0]..pair[1]).collect();
    // Packers fill a row up with a document that is all padding.
    let is_scored = |document: &Range<usize>| {
        document.len() > 1
            && labels.as_ref().is_none_or(|labels| labels[document.clone()][1..].iter().any(|&label| label != IGNORED))
    };
    if documents.len() > 1 {
        documents.retain(is_scored);
    }
    for key in POSITIONS {
        let Some(positions) = each_kept(key)? else { continue };
        if let Some(first) = documents.iter().map(|document| positions[document.start]).find(|&first| first != 0) {
            return Err(format!(
                "{key} starts a document at {first}, but only positions that count from 0 are implemented"
            ));
        }
    }
    Ok(Tokenized { tokens, labels, documents })
}

/// Where documents end among a row's `count` tokens, by a key of [`LENGTHS`] or [`ENDS`]. Padding may be left out.
fn document_ends(record: &Record, key: &str, count: usize, unpadded: usize) -> Result<Vec<usize>, String> {
    if record.raw(key).is_some_and(|text| text.parse() == Ok(unpadded)) {
        return Ok(Vec::new());
    }
    let Some(mut ends) = record.whole_numbers(key)? else { return Ok(Vec::new()) };
    if LENGTHS.contains(&key) {
        (1..ends.len()).for_each(|at| ends[at] = ends[at].saturating_add(ends[at - 1]));
    }
    let last = ends.last().copied().unwrap_or(0);
    if !ends.is_sorted() || ends.first().is_some_and(|&end| end < 0) || ![count, unpadded].contains(&(last as usize)) {
        return Err(format!("{key} must cover the {count} input_ids in order, but ends at {last}"));
    }
    let padding_before = if last as usize == count { 0 } else { leading_padding(record) };
    Ok(ends.into_iter().map(|end| end as usize + padding_before).collect())
}

fn leading_padding(record: &Record) -> usize {
    record
        .whole_numbers("attention_mask")
        .ok()
        .flatten()
        .unwrap_or_default()
        .iter()
        .take_while(|&&kept| kept == 0)
        .count()
}

/// Refuses a table whose columns make no kind of row.
pub(super) fn check_columns<'a>(names: impl Iterator<Item = &'a str> + Clone, columns: &Columns) -> Result<(), String> {
    let keys: Vec<_> = names.clone().filter_map(|name| columns.key_of(name)).collect();
    if keys.iter().any(|key| MAIN.contains(key) || *key == "rejected") {
        return Ok(());
    }
    Err(format!("with the columns {}, it {NO_KIND}", names.take(20).map(excerpt).collect::<Vec<_>>().join(", ")))
}
