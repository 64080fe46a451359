//! The tokenizer that transformers' `AutoTokenizer` gives for a folder. `tests/tokens.py` compares the two.

use std::path::Path;

use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::chat::Templates;
use super::classes::Class;
use super::settings::{Settings, read_if_present};
use super::{Around, Loaded, Tokenizer, build};
use crate::text_file::{is_present, read_text};
use crate::{Error, Result};

type Object = Map<String, Value>;

/// The files that can hold a vocabulary. The first makes the others needless, and those after `vocab.txt` are not read.
pub const VOCABULARY_FILES: [&str; 9] = [
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "tekken.json",
];

const AS_IT_STANDS: &str =
    "To use tokenizer.json as it stands, set tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json";

impl Tokenizer {
    /// That of a folder with this `config.json`, or bytes if it has none. One that cannot be matched is refused when it is first given text.
    pub fn of_folder(folder: &Path, config: &Object) -> Result<Self> {
        if !VOCABULARY_FILES.iter().chain(&["tokenizer_config.json"]).any(|name| is_present(&folder.join(name))) {
            return Ok(Self::bytes());
        }
        let file = read_if_present(&folder.join("tokenizer.json"))?;
        Ok(load(folder, file, config).map_or_else(Self::unusable, Self::loaded))
    }
}

fn load(folder: &Path, file: Option<Object>, config: &Object) -> Result<Loaded> {
    let mut settings = Settings::read(folder, file.as_ref())?;
    let class = class(&settings, file.as_ref(), config)?;
    class.set_defaults(&mut settings);
    let (path, file) = match file {
        Some(file) => (folder.join("tokenizer.json"), file),
        None => (folder.into(), older_files(folder, class)?),
    };
    if let Some(kind) = file.get("model").and_then(|model| model["type"].as_str())
        && class != Class::Plain
        && kind != class.model()
    {
        let reason = format!("it is {kind}, but transformers would read it as {}. {AS_IT_STANDS}", class.model());
        return Err(Error::file(&path, reason));
    }

    let rebuilt = class.rebuild(file, &settings)?;
    let (mut inner, mut around) = build(rebuilt).map_err(|error| Error::file(&path, error))?;
    let mut added = settings.tokens_to_add(&inner)?;
    if class == Class::Qwen2 {
        added.extend(settings.special_texts().map(|text| AddedToken::from(text, true)));
    }
    inner.add_tokens(added).map_err(|error| settings.error(error))?;
    inner.set_encode_special_tokens(settings.flag("split_special_tokens")? == Some(true));

    let id = |key: &str| inner.token_to_id(settings.token(key)?);
    let asked = |flag: &str, key| Ok::<_, Error>(settings.flag(flag)?.filter(|&add| add).map(|_| key));
    let keys = class.around().unwrap_or([asked("add_bos_token", "bos_token")?, asked("add_eos_token", "eos_token")?]);
    if keys != [None, None] {
        let [before, after] = keys.map(|key| key.and_then(id).into_iter().collect());
        around = Around { before, after };
    }
    Ok(Loaded { end_token: id("eos_token"), templates: Templates::read(folder, &settings, &inner), inner, around })
}

fn class(settings: &Settings, file: Option<&Object>, config: &Object) -> Result<Class> {
    let remote = settings.entries.get("auto_map").filter(|map| map.is_array() || !map["AutoTokenizer"].is_null());
    let unmatched = [
        ("auto_map", remote.is_some()),
        ("fast_tokenizer_files", settings.entries.contains_key("fast_tokenizer_files")),
        ("fix_mistral_regex", settings.flag("fix_mistral_regex")? == Some(true)),
    ];
    if let Some((key, _)) = unmatched.iter().find(|(_, is_set)| *is_set) {
        return Err(settings.error(format!("it has {key}, which is not implemented")));
    }
    let named = [&settings.entries, config].iter().find_map(|keys| keys.get("tokenizer_class")?.as_str());
    // For some families, transformers takes no notice of the class that a folder names.
    let name = match (config["model_type"].as_str(), named) {
        (Some("qwen2"), _) | (Some("qwen3" | "qwen3_moe"), None) => return Ok(Class::Qwen2),
        (Some("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text"), _) | (Some("qwen3_5_text"), None) => {
            return Ok(Class::Qwen3_5);
        }
        (Some("gemma3" | "gemma3_text"), None) => return Ok(Class::Gemma),
        (Some("gpt2"), None) => return Ok(Class::Gpt2),
        (Some("mistral" | "mixtral"), _) | (_, None) => return Ok(Class::Plain),
        (_, Some(name)) => name,
    };
    let is_byte_level = |file: &Object| {
        let parts = ["normalizer", "pre_tokenizer", "post_processor", "decoder"].map(|key| file.get(key));
        json!(parts).to_string().contains("\"ByteLevel\"")
    };
    match Class::named(name) {
        Some(Class::Llama) if file.is_some_and(is_byte_level) => Ok(Class::Plain),
        Some(class) => Ok(class),
        None => Err(settings.error(format!("the tokenizer_class {name:?} is not implemented. {AS_IT_STANDS}"))),
    }
}

/// The vocabulary of a folder that has no `tokenizer.json`, laid out as in one.
fn older_files(folder: &Path, class: Class) -> Result<Object> {
    let has = |name: &str| is_present(&folder.join(name));
    let has_unread = VOCABULARY_FILES[4..].iter().any(|name| has(name));
    let model = if class.is_byte_level() && has("vocab.json") && has("merges.txt") && !has_unread {
        let (path, text) = (folder.join("merges.txt"), read_text(&folder.join("merges.txt"))?);
        let lines =
            (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty() && !line.starts_with("#version"));
        let pair = |(number, line): (usize, &str)| match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            [left, right] => Ok(json!([left, right])),
            _ => Err(Error::line(&path, number, "a merge must be two tokens with a space between")),
        };
        let merges = lines.map(pair).collect::<Result<Value>>()?;
        if text.trim().is_empty() {
            return Err(Error::file(&path, "it is empty"));
        }
        let vocab = read_if_present(&folder.join("vocab.json"))?.unwrap_or_default();
        if let Some((token, id)) = vocab.iter().find(|(_, id)| !id.is_u64()) {
            return Err(Error::file(&folder.join("vocab.json"), format!("the id of {token:?} is {id}")));
        }
        json!({ "vocab": vocab, "merges": merges })
    } else if class == Class::Bert && has("vocab.txt") && !has_unread {
        let text = read_text(&folder.join("vocab.txt"))?;
        let vocab: Object = text.lines().zip(0..).map(|(token, id)| (token.trim_end().into(), json!(id))).collect();
        json!({ "vocab": vocab })
    } else {
        let reason = "it has no tokenizer.json, and its tokenizer cannot be built from the other files. Write one with \
                      AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER), or give rows of input_ids";
        return Err(Error::file(folder, reason));
    };
    Ok(Object::from_iter([("model".into(), model)]))
}
