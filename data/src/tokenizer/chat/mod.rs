//! Conversations as text, by the model's own chat template.

#[cfg(feature = "chat")]
mod calls;
#[cfg(feature = "chat")]
mod engine;
#[cfg(feature = "chat")]
mod habits;
#[cfg(feature = "chat")]
mod json;
#[cfg(feature = "chat")]
mod marks;
#[cfg(feature = "chat")]
mod messages;
#[cfg(feature = "chat")]
mod results;
#[cfg(feature = "chat")]
mod turns;
#[cfg(feature = "chat")]
mod values;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::settings::Settings;
use crate::text_file::{is_present, read_text};
use crate::{Error, Result};

const DEFAULT: &str = "default";
/// The template for conversations that have tools, if there is one of this name.
const TOOL_USE: &str = "tool_use";

pub(super) const NO_TEMPLATE: &str = "the model has no chat template. Use its instruction-tuned version, give one \
    with --chat-template FILE.jinja, or give plain text in place of a conversation";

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
    /// Their key, and the tools.
    pub tools: Option<(&'a str, &'a str)>,
    /// More variables for the template.
    pub variables: Option<&'a str>,
    /// What the template takes for today, as `2025-01-31`. Without one it gets the present time.
    pub date: Option<&'a str>,
    /// The text of the token that closes a turn if the template has none.
    pub end: Option<&'a str>,
}

/// The texts of a tokenizer's added tokens, longest first, and whether each is special.
pub(super) type AddedTokens = Arc<[(String, bool)]>;

/// What a conversation is trained as.
#[derive(Default)]
pub(crate) struct Rendered {
    /// There are several if the template renders a turn differently once more follow.
    pub documents: Vec<Scored>,
    /// The tokens that close its scored turns.
    pub closers: Vec<String>,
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
    added: AddedTokens,
    #[cfg(feature = "chat")]
    compiled: [std::sync::OnceLock<Result<Arc<engine::Template>, String>>; 2],
}

impl Templates {
    pub fn none() -> Self {
        Self::new(Ok(BTreeMap::new()), BTreeMap::new(), Arc::default())
    }

    pub fn read(folder: &Path, settings: &Settings, tokenizer: &tokenizers::Tokenizer) -> Self {
        let special_tokens = settings.named_tokens().map(|(key, text)| (key.into(), text.into())).collect();
        let added = tokenizer.get_added_tokens_decoder().into_values().map(|token| (token.content, token.special));
        let mut added: Vec<_> = added.filter(|(text, _)| !text.trim().is_empty()).collect();
        added.sort_by(|a, b| b.0.len().cmp(&a.0.len()).then(a.cmp(b)));
        Self::new(sources(folder, settings).map_err(|error| error.to_string()), special_tokens, added.into())
    }

    /// With this one in place of all.
    pub fn replaced(&self, source: &str) -> Self {
        Self::new(Ok([(DEFAULT.into(), source.into())].into()), self.special_tokens.clone(), self.added.clone())
    }

    fn new(
        sources: Result<BTreeMap<String, String>, String>,
        special_tokens: BTreeMap<String, String>,
        added: AddedTokens,
    ) -> Self {
        Self {
            sources,
            special_tokens,
            added,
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

    /// The texts of a conversation, and what is scored of them.
    pub fn render(&self, chat: &Chat) -> Result<Rendered, String> {
        self.with(chat, turns::find)
    }

    /// The text of a conversation, and then the start of the assistant's next turn.
    pub fn prompt(&self, chat: &Chat) -> Result<String, String> {
        self.with(chat, |template, conversation| {
            template.render(&conversation, conversation.values(), engine::Mode::Prompt)
        })
    }

    /// The token that closes an answer.
    pub fn closer(&self) -> Option<String> {
        let chat = Chat { key: "messages", messages: r#"[{"role": "user", "content": "?"}]"#, ..Chat::default() };
        self.with(&chat, |template, _| Ok(template.habits().closing.token())).ok()?
    }

    fn with<T: Send + 'static>(
        &self,
        chat: &Chat,
        work: fn(&engine::Template, messages::Conversation) -> Result<T, String>,
    ) -> Result<T, String> {
        let conversation = messages::Conversation::read(chat)?;
        self.template(conversation.has_tools())?
            .watch(conversation.bytes, move |template| work(template, template.habits().suit(conversation)?))
    }

    fn template(&self, has_tools: bool) -> Result<&Arc<engine::Template>, String> {
        let sources = self.sources.as_ref()?;
        let is_for_tools = has_tools && sources.contains_key(TOOL_USE);
        let source = sources.get(if is_for_tools { TOOL_USE } else { DEFAULT }).ok_or(NO_TEMPLATE)?;
        let compile = || engine::Template::compile(source, &self.special_tokens, self.added.clone()).map(Arc::new);
        Ok(self.compiled[usize::from(is_for_tools)].get_or_init(compile).as_ref()?)
    }
}

#[cfg(not(feature = "chat"))]
impl Templates {
    pub fn date(&self) -> Option<String> {
        None
    }

    pub fn render(&self, chat: &Chat) -> Result<Rendered, String> {
        self.prompt(chat).map(|_| Rendered::default())
    }

    pub fn prompt(&self, _: &Chat) -> Result<String, String> {
        Err("this build lacks the chat feature, which conversations need".into())
    }

    pub fn closer(&self) -> Option<String> {
        None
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
