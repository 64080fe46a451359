//! A row with a `chosen` and a `rejected` answer, as two documents that start with its prompt.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::record::Record;
use super::rows::{Row, exchanges, refuse_beside_strings, refuse_unread};
use super::{Rules, encode, keys};

const ANSWERS: [&str; 2] = ["chosen", "rejected"];
/// Keys under which files have a prompt that is not read.
const OTHER_PROMPTS: [&str; 4] = ["question", "query", "input", "context"];

/// Unless `--columns` chooses another kind of row.
pub(super) fn is_pair(record: &Record) -> bool {
    let has = |key: &&str| record.raw(key).is_some();
    ANSWERS.iter().all(has) && !(record.has_kind && ["text", "messages"].iter().any(has))
}

pub(super) fn read(row: &mut Row, record: &Record, rules: &Rules) -> Result<(), String> {
    if rules.pack.is_some() {
        return Err("preference pairs cannot be packed, and have no padding anyway: leave out --pack".into());
    }
    if record.filled("completion").is_some() {
        return Err(
            "it has a completion beside chosen and rejected. Choose with --columns completion=, or chosen=".into()
        );
    }
    let given =
        ["prompt", "instruction"].into_iter().chain(keys::CONVERSATIONS).filter(|key| record.filled(key).is_some());
    let given = given.min_by_key(|&key| (key == "instruction", messages(record, key).is_none()));
    if given != Some("instruction") {
        let read = [&ANSWERS[..], given.as_slice(), &["prompt"]].concat();
        refuse_unread(record, &read, &OTHER_PROMPTS).map_err(|reason| reason.replace(",completion=answer", ""))?;
    }
    match given.is_none_or(|key| key == "prompt")
        && ["prompt"].iter().chain(&ANSWERS).all(|key| messages(record, key).is_none())
    {
        true => read_strings(row, record, rules)?,
        false => read_conversations(row, record, given, rules)?,
    }
    keys::refuse_beside_text(record)?;
    row.documents.iter().try_for_each(|document| rules.check_tokens(&document.tokens))?;

    // As in TRL, both are scored from where either is, or from where they part if a token spans the prompt's end.
    let firsts = row
        .documents
        .iter()
        .zip(ANSWERS)
        .map(|(own, key)| own.scored().next().ok_or(format!("{key} has nothing to score")));
    let firsts = firsts.collect::<Result<Vec<_>, _>>()?;
    let start = row.documents[0].common_start(&row.documents[1]).min(firsts[0]).min(firsts[1]);
    for (document, first) in row.documents.iter_mut().zip(firsts) {
        document
            .labels
            .iter_mut()
            .for_each(|labels| (start..first).for_each(|at| labels[at] = document.tokens[at] as i32));
    }
    row.prompt = Some(start);
    Ok(())
}

fn read_strings(row: &mut Row, record: &Record, rules: &Rules) -> Result<(), String> {
    refuse_beside_strings(record, "instruction=prompt")?;
    let [chosen, rejected] = ANSWERS.map(|key| record.string(key).map(Option::unwrap_or_default));
    let (chosen, rejected, end) = (chosen?, rejected?, rules.end_tokens.first().copied());
    let (prompt, start) = match record.string("prompt")? {
        Some(prompt) => (prompt, 0),
        None => {
            let same =
                chosen.floor_char_boundary(chosen.bytes().zip(rejected.bytes()).take_while(|(a, b)| a == b).count());
            // A space belongs to the word after it.
            let prompt = chosen[..same].strip_suffix(' ').unwrap_or(&chosen[..same]);
            if prompt.is_empty() {
                return Err(NO_PROMPT.into());
            }
            (prompt.into(), prompt.len())
        }
    };
    for answer in [chosen, rejected] {
        let document = encode::completion(rules.tokenizer, prompt.clone(), &answer[start..], end);
        row.documents.push(document.map_err(|error| error.to_string())?);
    }
    row.stops.extend(end);
    Ok(())
}

const NO_PROMPT: &str = "chosen and rejected have no prompt, and no common start to take for one. Name its column, as in \
    --columns prompt=question";

/// The JSON text of each message under a key: of a list of them, of one alone, or of a list that is saved as a string.
fn messages(record: &Record, key: &str) -> Option<Vec<String>> {
    let raw = record.raw(key)?;
    let unquoted = serde_json::from_str::<String>(raw).ok();
    let text = unquoted.as_deref().unwrap_or(raw);
    let all = serde_json::from_str::<Vec<&RawValue>>(text).map(|all| all.iter().map(|own| own.get().into()).collect());
    let all: Vec<String> = all.ok().or_else(|| raw.starts_with('{').then(|| vec![raw.into()]))?;
    (unquoted.is_none() || all.first().is_some_and(|first| role(first).is_some())).then_some(all)
}

fn parsed(message: &str) -> Value {
    serde_json::from_str(message).unwrap_or_default()
}

fn role(message: &str) -> Option<String> {
    ["role", "from"].into_iter().find_map(|key| Some(parsed(message)[key].as_str()?.to_lowercase()))
}

/// How many messages both start with.
fn common_start(one: &[String], other: &[String]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| parsed(one) == parsed(other)).count()
}

/// `given` is the key that has its prompt.
fn read_conversations(row: &mut Row, record: &Record, given: Option<&str>, rules: &Rules) -> Result<(), String> {
    let turns = |key: &str, role: &str| match messages(record, key) {
        Some(all) if all.is_empty() => Err(format!("{key} has no messages")),
        Some(all) => Ok(all),
        None => Ok(vec![json!({ "role": role, "content": record.string(key)? }).to_string()]),
    };
    let mut answers = [turns(ANSWERS[0], "assistant")?, turns(ANSWERS[1], "assistant")?];
    let mut prompt = match given {
        Some("instruction") => exchanges(record, "output")?.iter().rev().skip(1).rev().map(Value::to_string).collect(),
        Some(key) => turns(key, "user")?,
        None => Vec::new(),
    };
    let is_question =
        |message: &String| role(message).is_some_and(|role| ["system", "developer", "user", "human"].contains(&&*role));
    if answers.iter().any(|answer| is_question(&answer[0])) {
        let count = common_start(&answers[0], &answers[1]).min(answers[0].len() - 1).min(answers[1].len() - 1);
        let [common, _] = answers.each_mut().map(|answer| Vec::from_iter(answer.drain(..count)));
        // Files often have the prompt twice: in a column of its own, and in each conversation.
        let text = given.and_then(|key| record.string(key).ok()?).map(|text| json!(text.trim()).to_string());
        let has_text = |text: &str| common.iter().any(|own| parsed(own).to_string().contains(text.trim_matches('"')));
        match given {
            _ if common.is_empty() => {
                return Err(
                    "chosen and rejected are conversations that start differently, so they share no prompt".into()
                );
            }
            _ if common_start(&prompt, &common) > 0 || text.as_deref().is_some_and(has_text) => prompt = common,
            Some(key) if text.is_some() => {
                return Err(format!(
                    "{key} is not in the conversations of chosen and rejected, and would be lost: add --columns {key}="
                ));
            }
            _ => prompt.extend(common),
        }
    }
    if prompt.is_empty() {
        return Err(NO_PROMPT.into());
    }
    let list = |messages: &[String]| format!("[{}]", messages.join(","));
    for (count, (key, answer)) in (1..).zip(ANSWERS.into_iter().zip(answers)) {
        let rendered = row.chat(record, given.unwrap_or("prompt"), (&list(&prompt), Some(&list(&answer))), rules);
        rendered.map_err(|reason| format!("with {key} as its completion: {reason}"))?;
        if row.documents.len() > count {
            return Err(format!(
                "{key} has several turns, and the chat template changes the earlier ones, so they are no one text"
            ));
        }
    }
    Ok(())
}
