//! Keeps what a row has already written out about its tools from being encoded twice, or matched to the wrong call.

use minijinja::Value;

use super::messages::{Conversation, Message};
use super::values::{get, items, with};

const OPEN: &str = "<tool_response>";
const CLOSE: &str = "</tool_response>";

/// `whole` is the conversation as the template renders it. Returns whether that has changed.
pub(super) fn mend(conversation: &mut Conversation, whole: &str) -> Result<bool, String> {
    let system = get(&conversation.messages[0].value, "content").filter(|_| conversation.messages[0].role == "system");
    let listed = system.as_ref().and_then(|text| Some(text.as_str()?.rsplit_once("<tools>")?.1));
    let is_listed = |tool: Value| {
        let name = get(&get(&tool, "function").unwrap_or(tool), "name");
        name.zip(listed).is_some_and(|(name, listed)| listed.contains(&name.to_string()))
    };
    if items(&conversation.tools).any(is_listed) {
        return Err("its system message lists the tools, and the template would again: add --columns tools=".into());
    }
    let is_doubled = whole.split(OPEN).skip(1).any(|between| between.trim().is_empty());
    let results = conversation.messages.iter_mut().filter(|message| is_doubled && message.role == "tool");
    let is_unwrapped = results.filter_map(unwrap).count() > 0;
    Ok(order(&mut conversation.messages, whole) || is_unwrapped)
}

/// Hermes' files have the tags that its template adds.
fn unwrap(result: &mut Message) -> Option<()> {
    let content = get(&result.value, "content")?;
    let inner = content.as_str()?.trim().strip_prefix(OPEN)?.strip_suffix(CLOSE)?;
    result.value = with(&result.value, "content", inner.trim());
    Some(())
}

/// Where the template shows no ids, only its place ties a result to a call.
fn order(messages: &mut [Message], whole: &str) -> bool {
    let mut has_moved = false;
    for exchange in messages.chunk_by_mut(|_, next| next.role == "tool") {
        let [caller, results @ ..] = exchange else { continue };
        let calls = get(&caller.value, "tool_calls").unwrap_or_default();
        let ids: Vec<_> = items(&calls).filter_map(|call| get(&call, "id")).collect();
        let place =
            |result: &Message| get(&result.value, "tool_call_id").and_then(|own| ids.iter().position(|id| *id == own));
        let is_mixed = results.iter().all(|result| place(result).is_some()) && !results.is_sorted_by_key(place);
        // A short id may stand in the text by chance.
        let is_shown = |id: &Value| id.as_str().is_some_and(|id| id.len() > 4 && whole.contains(id));
        if is_mixed && !ids.iter().all(is_shown) {
            results.sort_by_key(place);
            has_moved = true;
        }
    }
    has_moved
}
