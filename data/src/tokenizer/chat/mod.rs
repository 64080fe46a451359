//! Conversations as text, by the model's own chat template.

#[cfg(feature = "chat")]
mod engine;
#[cfg(feature = "chat")]
mod json;
#[cfg(feature = "chat")]
mod messages;
#[cfg(feature = "chat")]
mod turns;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use serde_json::Value;

use super::settings::Settings;
use crate::text_file::{is_present, read_text};
use crate::{Error, Result};

const DEFAULT: &str = "default";
/// The template for conversations that have tools, if there is one of this name.
const TOOL_USE: &str = "tool_use";

pub(super) const NO_TEMPLATE: &str = "the model has no chat template. Use its instruction-tuned version, put a \
    chat_template.jinja beside its tokenizer, or give plain text in place of a conversation";

/// A conversation. Each part is the text of a JSON value.
#[derive(Default)]
#[cfg_attr(not(feature = "chat"), allow(dead_code))]
pub(crate) struct Chat<'a> {
    /// The key that the messages stand under, for errors.
    pub key: &'a str,
    pub messages: &'a str,
    /// More messages. If there are any, they are scored in place of the assistant's turns.
    pub completion: Option<&'a str>,
    /// The system's message, if the messages do not start with one.
    pub system: Option<&'a str>,
    pub tools: Option<&'a str>,
    /// More variables for the template.
    pub variables: Option<&'a str>,
    /// What the template takes for today, as `2025-01-31`. Without one it gets the present time.
    pub date: Option<&'a str>,
}

/// A text, and the bytes of it that the model is to learn to write, in order.
pub(crate) struct Scored {
    pub text: String,
    pub spans: Vec<Range<usize>>,
    /// Whether a token counts if any of it is in a span. Otherwise its last byte must be.
    pub by_overlap: bool,
}

/// A folder's templates. What is wrong with them is an error only once they are used.
pub(super) struct Templates {
    /// By name.
    sources: Result<BTreeMap<String, String>, String>,
    /// Such as `eos_token`.
    special_tokens: BTreeMap<String, String>,
    #[cfg(feature = "chat")]
    compiled: [std::sync::OnceLock<Result<engine::Template, String>>; 2],
}

impl Templates {
    pub fn none() -> Self {
        Self::new(Ok(BTreeMap::new()), BTreeMap::new())
    }

    pub fn read(folder: &Path, settings: &Settings) -> Self {
        let special_tokens = settings.named_tokens().map(|(key, text)| (key.into(), text.into())).collect();
        Self::new(sources(folder, settings).map_err(|error| error.to_string()), special_tokens)
    }

    fn new(sources: Result<BTreeMap<String, String>, String>, special_tokens: BTreeMap<String, String>) -> Self {
        Self {
            sources,
            special_tokens,
            #[cfg(feature = "chat")]
            compiled: Default::default(),
        }
    }

    /// The text of the one that is used when there are no tools.
    pub fn source(&self) -> Option<&str> {
        self.sources.as_ref().ok()?.get(DEFAULT).map(String::as_str)
    }

    /// All that decides their output.
    pub fn describe(&self) -> String {
        format!("{:?} {:?}", self.sources, self.special_tokens)
    }
}

#[cfg(feature = "chat")]
impl Templates {
    /// Today's date, if a template asks for it.
    pub fn date(&self) -> Option<String> {
        let asks = self.sources.iter().flat_map(BTreeMap::values).any(|source| source.contains("strftime_now"));
        asks.then(|| chrono::Local::now().date_naive().to_string())
    }

    /// The text of a conversation, and what is scored of it.
    pub fn render(&self, chat: &Chat) -> Result<Scored, String> {
        let conversation = messages::Conversation::read(chat)?;
        turns::find(self.template(conversation.has_tools())?, &conversation)
    }

    /// The text of a conversation, and then the start of the assistant's next turn.
    pub fn prompt(&self, chat: &Chat) -> Result<String, String> {
        let conversation = messages::Conversation::read(chat)?;
        let messages = conversation.messages.iter().map(|message| message.value.clone()).collect();
        self.template(conversation.has_tools())?.render(&conversation, messages, engine::Mode::Prompt)
    }

    fn template(&self, has_tools: bool) -> Result<&engine::Template, String> {
        let sources = self.sources.as_ref()?;
        let is_for_tools = has_tools && sources.contains_key(TOOL_USE);
        let source = sources.get(if is_for_tools { TOOL_USE } else { DEFAULT }).ok_or(NO_TEMPLATE)?;
        let compile = || engine::Template::compile(source, &self.special_tokens);
        Ok(self.compiled[usize::from(is_for_tools)].get_or_init(compile).as_ref()?)
    }
}

#[cfg(not(feature = "chat"))]
impl Templates {
    pub fn date(&self) -> Option<String> {
        None
    }

    pub fn render(&self, _: &Chat) -> Result<Scored, String> {
        Err("this build lacks the chat feature, which conversations need".into())
    }

    pub fn prompt(&self, chat: &Chat) -> Result<String, String> {
        Ok(self.render(chat)?.text)
    }
}

/// As in transformers, templates in files of their own replace all those of `tokenizer_config.json`.
fn sources(folder: &Path, settings: &Settings) -> Result<BTreeMap<String, String>> {
    if settings.flag("sanitize_control_tokens")? == Some(true) {
        return Err(settings.error("it has sanitize_control_tokens, which is not implemented"));
    }
    let more = |name: &'static str| (name, folder.join(format!("additional_chat_templates/{name}.jinja")));
    let files = [(DEFAULT, folder.join("chat_template.jinja")), more(DEFAULT), more(TOOL_USE)];
    let files = files.iter().filter(|(_, path)| is_present(path));
    let sources =
        files.map(|(name, path)| Ok((name.to_string(), read_text(path)?))).collect::<Result<BTreeMap<_, _>>>()?;
    if !sources.is_empty() {
        return Ok(sources);
    }
    let refusal = || settings.error("chat_template must be a string, or a list of objects with a name and a template");
    let named = |name: Option<&str>, source: &Value| match (name, source.as_str()) {
        // Jinja reads every line ending as `\n`.
        (Some(name), Some(source)) => Ok::<_, Error>((name.into(), source.replace("\r\n", "\n").replace('\r', "\n"))),
        _ => Err(refusal()),
    };
    match settings.entries.get("chat_template") {
        None | Some(Value::Null) => Ok(sources),
        Some(Value::Array(all)) => all.iter().map(|entry| named(entry["name"].as_str(), &entry["template"])).collect(),
        Some(Value::Object(all)) => all.iter().map(|(name, source)| named(Some(name), source)).collect(),
        Some(source) => Ok([named(Some(DEFAULT), source)?].into()),
    }
}
