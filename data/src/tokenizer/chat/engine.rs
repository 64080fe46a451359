//! minijinja, set up as transformers sets up Jinja. `tests/tokens.py` compares the two.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::AddedTokens;
use super::habits::Habits;
use super::json::tojson;
use super::messages::Conversation;

const NAME: &str = "chat template";
/// Variables that our functions read, under names that no template uses.
const DATE: &str = "girandole_date";
const AROUND_GENERATION: &str = "girandole_around_generation";

/// The work that any rendering may do, in minijinja's fuel: about one for an instruction, or for 64 bytes.
const BASE_FUEL: u64 = 2_000_000;
/// Fuel misses some work, such as on a list that is added to itself, so a rendering also has this many seconds, and
/// one for each MiB.
const BASE_SECONDS: usize = 4;
const TOO_MUCH: &str = "it does more work than a conversation of this size may need";

thread_local! {
    /// Is set whenever a rendering on this thread ends.
    static PROGRESS: Arc<AtomicBool> = Arc::default();
}

#[derive(Clone, Copy)]
pub(super) enum Mode<'a> {
    Plain,
    /// With the generation prompt, which starts the assistant's next turn.
    Prompt,
    /// With these two texts around each `{% generation %}` block.
    Blocks([&'a str; 2]),
}

pub(super) struct Template {
    environment: Environment<'static>,
    /// Whether it marks the assistant's text itself.
    pub has_generation_blocks: bool,
    pub added: AddedTokens,
    habits: OnceLock<Habits>,
    is_stuck: AtomicBool,
}

impl Template {
    pub fn compile(
        source: &str,
        special_tokens: &BTreeMap<String, String>,
        added: AddedTokens,
    ) -> Result<Self, String> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?);
        environment.set_debug(false);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", |message: Value| Err::<Value, _>(invalid(message)));
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("girandole_generation", generation);
        // In Python, None cannot be iterated, and strings and dictionaries pass for sequences.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
        });
        special_tokens.iter().for_each(|(key, text)| environment.add_global(key.clone(), text));

        // transformers makes it a call block, but minijinja's miss some of the variables around them.
        let rewritten = replace_tag(source, "generation", "with %}{% filter girandole_generation");
        let has_generation_blocks = rewritten != source;
        environment
            .add_template_owned(NAME, replace_tag(&rewritten, "endgeneration", "endfilter %}{% endwith"))
            .map_err(failed)?;
        Ok(Self { environment, has_generation_blocks, added, habits: OnceLock::new(), is_stuck: false.into() })
    }

    pub fn habits(&self) -> &Habits {
        self.habits.get_or_init(|| Habits::of(self))
    }

    /// Does `work` on a conversation of this many bytes, on a thread that is left behind if a rendering never ends.
    pub fn watch<T: Send + 'static>(
        self: &Arc<Self>,
        bytes: usize,
        work: impl FnOnce(&Self) -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let stuck = || format!("the model's chat template failed: {TOO_MUCH}");
        if self.is_stuck.load(Ordering::Relaxed) {
            return Err(stuck());
        }
        let (template, (sender, receiver)) = (self.clone(), channel());
        let run = move || {
            let _ = sender.send(PROGRESS.with(Arc::clone));
            work(&template)
        };
        // Templates may recurse.
        let thread = std::thread::Builder::new().stack_size(16 << 20).spawn(run).map_err(|error| error.to_string())?;
        let (progress, mut ticks) = (receiver.recv().unwrap_or_default(), 0);
        // Ticks are counted, and not the clock, which runs on while a process is suspended.
        while receiver.recv_timeout(Duration::from_millis(100)).is_err_and(|error| error == RecvTimeoutError::Timeout) {
            ticks = if progress.swap(false, Ordering::Relaxed) { 0 } else { ticks + 1 };
            if ticks > 10 * (BASE_SECONDS + (bytes >> 20)) {
                self.is_stuck.store(true, Ordering::Relaxed);
                return Err(stuck());
            }
        }
        thread.join().unwrap_or_else(|_| Err("the model's chat template failed: it could not be rendered".into()))
    }

    /// Renders `messages` with the conversation's tools and variables.
    pub fn render(&self, conversation: &Conversation, messages: Vec<Value>, mode: Mode) -> Result<String, String> {
        // Templates look ahead from each message, and build their output by adding to a string.
        let (count, bytes) = (messages.len() as u64, conversation.bytes as u64);
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(BASE_FUEL + count * (count + 100) * 50 + bytes * (16 + count / 8)));

        let around = if let Mode::Blocks(around) = mode { Value::from_iter(around) } else { Value::from(()) };
        let defaults = [("tools", conversation.tools.clone()), ("documents", Value::from(()))];
        let ours = [
            ("messages", Value::from(messages)),
            ("add_generation_prompt", matches!(mode, Mode::Prompt).into()),
            (DATE, conversation.date.clone().into()),
            (AROUND_GENERATION, around),
        ];
        let named = |(key, value): (&str, Value)| (Value::from(key), value);
        let variables = defaults.map(named).into_iter().chain(conversation.variables.clone()).chain(ours.map(named));
        let text = environment.get_template(NAME).and_then(|template| template.render(Value::from_pairs(variables)));
        PROGRESS.with(|progress| progress.store(true, Ordering::Relaxed));
        text.map_err(failed)
    }
}

/// Replaces the name in each `{% name %}`, and keeps its control of white space.
fn replace_tag(source: &str, name: &str, replacement: &str) -> String {
    let (mut replaced, mut copied) = (String::new(), 0);
    for (at, _) in source.match_indices(name) {
        let opens = source[..at].trim_end().trim_end_matches(['-', '+']).ends_with("{%");
        let closes = source[at + name.len()..].trim_start().trim_start_matches(['-', '+']).starts_with("%}");
        if opens && closes {
            replaced.extend([&source[copied..at], replacement]);
            copied = at + name.len();
        }
    }
    replaced + &source[copied..]
}

fn generation(state: &State, text: &str) -> String {
    let around = state.lookup(AROUND_GENERATION).unwrap_or_default();
    let [before, after] = [0, 1].map(|side| around.get_item_by_index(side).unwrap_or_default());
    format!("{before}{text}{after}")
}

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    let time = match state.lookup(DATE).as_ref().and_then(Value::as_str) {
        Some(date) => date.parse::<chrono::NaiveDate>().map_err(invalid)?.and_time(chrono::NaiveTime::MIN),
        None => chrono::Local::now().naive_local(),
    };
    let mut text = String::new();
    write!(text, "{}", time.format(format)).map_err(|_| invalid(format!("strftime_now cannot write {format:?}")))?;
    Ok(text)
}

pub(super) fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

fn failed(error: Error) -> String {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => TOO_MUCH.into(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    format!("the model's chat template failed{line}: {cause}")
}
