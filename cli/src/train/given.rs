//! The flags as they were given: on the command line, in a `--config` file, or to an earlier start of the run.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::builder::Resettable;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory, Parser};
use toml::Value;

use super::flags::Flags;
use crate::paths::{printable, quoted};

/// The command, with no flag that requires another: that one may be in a file.
pub fn incomplete(command: Command) -> Command {
    command.mut_args(|flag| flag.requires(Resettable::Reset))
}

/// The values of each flag, by its long name. A switch has none, or `None` if a file turns it off.
#[derive(Clone, Default, PartialEq)]
pub struct Given(BTreeMap<String, Option<Vec<OsString>>>);

fn command() -> Command {
    let mut command = Flags::command().disable_help_flag(true);
    command.build();
    command
}

fn find<'c>(command: &'c Command, name: &str) -> Option<&'c Arg> {
    command.get_arguments().find(|flag| flag.get_long() == Some(name))
}

fn takes<T: 'static>(flag: &Arg) -> bool {
    flag.get_value_parser().type_id() == TypeId::of::<T>()
}

fn is_list(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Append)
}

/// clap's message, without the advice that suits only a command line.
fn reason(error: clap::Error) -> String {
    let text = error.to_string();
    let parts = text.trim_start_matches("error: ").split("\n\n");
    parts.take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more")).collect::<Vec<_>>().join("\n")
}

impl Given {
    pub fn of(matches: &ArgMatches) -> Self {
        let command = command();
        let is_given = |flag: &&Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
        let entry = |flag: &Arg| {
            let values = matches.get_raw(flag.get_id().as_str())?.filter(|_| flag.get_action().takes_values());
            Some((flag.get_long()?.into(), Some(values.map(OsString::from).collect())))
        };
        Self(command.get_arguments().filter(is_given).filter_map(entry).collect())
    }

    pub fn read(path: &Path) -> Result<Self, String> {
        let text = girandole_data::text_file::read_text(path).map_err(|error| error.to_string())?;
        let shown = |reason: String| reason.lines().map(printable).collect::<Vec<_>>().join("\n");
        Self::from_toml(&text).map_err(|reason| format!("{}: {}", path.display(), shown(reason)))
    }

    fn from_toml(text: &str) -> Result<Self, String> {
        let (command, mut given) = (command(), Self::default());
        for (key, value) in text.parse::<toml::Table>().map_err(|error| error.to_string())? {
            let name = key.trim_start_matches('-').replace('_', "-");
            let flag = find(&command, &name).filter(|_| name != "config");
            let flag = flag.ok_or_else(|| format!("{key:?} is none of the flags that a file can give: see --help"))?;
            let word = |value: &Value| match (value, std::env::home_dir().filter(|_| takes::<PathBuf>(flag))) {
                (Value::String(text), Some(home)) if text.starts_with("~/") => Ok(home.join(&text[2..]).into()),
                (Value::String(text), _) => Ok(OsString::from(text)),
                (Value::Integer(number), _) => Ok(number.to_string().into()),
                (Value::Float(number), _) => Ok(number.to_string().into()),
                (other, _) => Err(format!("{key} takes a text or a number, not a {}", other.type_str())),
            };
            let values = match (&value, flag.get_action().takes_values()) {
                (Value::Boolean(is_on), false) => is_on.then(Vec::new),
                (_, false) => return Err(format!("{key} is a switch: give true or false, with no quotes")),
                (Value::Array(all), true) => match all.iter().map(word).collect::<Result<Vec<_>, _>>()? {
                    words if words.is_empty() => None,
                    words if is_list(flag) => Some(words),
                    words => Some(vec![words.join(",".as_ref())]),
                },
                (Value::Table(pairs), true) if name == "columns" => {
                    let pair = |(key, column): (&String, _)| Ok([key.into(), word(column)?].join("=".as_ref()));
                    Some(vec![pairs.iter().map(pair).collect::<Result<Vec<_>, String>>()?.join(",".as_ref())])
                }
                (value, true) => Some(vec![word(value)?]),
            };
            if given.0.insert(name.clone(), values).is_some() {
                return Err(format!("it gives {name} twice"));
            }
        }
        incomplete(Flags::command()).try_get_matches_from(given.arguments()).map_err(reason)?;
        Ok(given)
    }

    /// These, and those of `lower` that they neither replace nor contradict.
    pub fn over(self, mut lower: Self) -> Self {
        let command = command();
        let excludes = |one: &str, other: &str| {
            let excluded = find(&command, one).map(|flag| command.get_arg_conflicts_with(flag)).unwrap_or_default();
            excluded.iter().any(|flag| flag.get_long() == Some(other))
        };
        let own = || self.0.keys().filter(|name| self.values(name).is_some());
        lower.0.retain(|name, _| !own().any(|own| excludes(own, name) || excludes(name, own)));
        if self.values("model").is_some_and(|own| Some(own) != lower.values("model")) {
            lower.0.remove("revision");
        }
        lower.0.extend(self.0);
        lower
    }

    fn arguments(&self) -> Vec<OsString> {
        let mut arguments = vec![OsString::from("girandole train")];
        for (name, values) in self.0.iter().filter_map(|(name, values)| Some((name, values.as_ref()?))) {
            arguments.extend(values.is_empty().then(|| format!("--{name}").into()));
            arguments.extend(values.iter().map(|value| [format!("--{name}").into(), value.clone()].join("=".as_ref())));
        }
        arguments
    }

    pub fn parse(&self) -> Result<Flags, String> {
        Flags::try_parse_from(self.arguments()).map_err(reason)
    }

    pub fn values(&self, name: &str) -> Option<&[OsString]> {
        self.0.get(name)?.as_deref()
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.0.insert(name.into(), Some(vec![value.into()]));
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.values(name)?.first().map(PathBuf::from)
    }

    /// Those that a run keeps, with whole paths, so that it can go on from any folder.
    pub fn lasting(&self) -> Self {
        let (command, mut lasting) = (command(), self.clone());
        lasting.0.retain(|name, values| values.is_some() && !["config", "output", "resume", "step"].contains(&&**name));
        for (name, values) in &mut lasting.0 {
            let is_path = |value: &&mut OsString| match name.as_str() {
                "model" | "schedule" => Path::new(value).exists(),
                _ => find(&command, name).is_some_and(takes::<PathBuf>),
            };
            for value in values.iter_mut().flatten().filter(is_path) {
                *value = std::path::absolute(&value).map_or(value.clone(), PathBuf::into_os_string);
            }
        }
        lasting
    }

    pub fn to_toml(&self) -> String {
        let command = command();
        let line = |(name, values): (&String, &Option<Vec<OsString>>)| {
            let (flag, values) = (find(&command, name)?, values.as_ref()?);
            let mut texts = values.iter().map(|value| Value::from(&*value.to_string_lossy()));
            let number = values.first().and_then(|value| value.to_str()?.parse::<Value>().ok());
            let value = match number.filter(|number| number.is_integer() || number.is_float()) {
                _ if is_list(flag) => Value::Array(texts.collect()),
                Some(number) if !takes::<PathBuf>(flag) && !takes::<String>(flag) => number,
                _ => texts.next().unwrap_or(Value::Boolean(true)),
            };
            Some(format!("{name} = {value}\n"))
        };
        self.0.iter().filter_map(line).collect()
    }

    /// Each flag that `earlier` has otherwise, with its values then and now.
    pub fn changes_from(&self, earlier: &Self) -> Vec<(String, [String; 2])> {
        let shown = |values: Option<&[OsString]>| match values {
            None => "its default".into(),
            Some([]) => "on".into(),
            Some(values) => values.iter().map(quoted).collect::<Vec<_>>().join(" "),
        };
        let names: std::collections::BTreeSet<_> = self.0.keys().chain(earlier.0.keys()).collect();
        let all =
            names.into_iter().map(|name| (format!("--{name}"), [earlier, self].map(|own| shown(own.values(name)))));
        all.filter(|(_, [then, now])| {
            then != now && then.parse::<f64>().ok().is_none_or(|then| now.parse() != Ok(then))
        })
        .collect()
    }
}
