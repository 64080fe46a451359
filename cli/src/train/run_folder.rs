//! A run's folder: what goes where in it, the settings that it keeps, and the name of a new one.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::ArgMatches;
use girandole_runtime::Checkpoint;

use super::flags::Flags;
use super::given::Given;
use super::{metrics, outputs};
use crate::flags::blame;
use crate::model_flags::ModelFlags;
use crate::paths::quoted;

/// Where new folders are made.
pub const RUNS: &str = "runs";
const SETTINGS: &str = "settings.toml";
const CHECKPOINTS: &str = "checkpoints";
const METRICS: &str = "metrics.jsonl";
const REFERENCE: &str = ".reference";
const HEADER: &str = "# The flags of a run of girandole train.";

/// The flags of this start of a run.
pub struct Request {
    pub flags: Flags,
    /// Those that the run keeps.
    pub lasting: Given,
    /// Those that it kept before, if it goes on.
    pub earlier: Option<Given>,
}

impl Request {
    /// The command line wins over `--config`, and that over the settings of a run that is resumed.
    pub fn of(matches: &ArgMatches) -> Result<Self, String> {
        let mut given = Given::of(matches);
        if let Some(path) = given.path("config") {
            given = given.over(Given::read(&path).map_err(blame("config"))?);
        }
        let resumed = given.path("output").filter(|_| given.values("resume").is_some());
        let saved = resumed.as_ref().map(|folder| folder.join(SETTINGS)).filter(|path| path.exists());
        let earlier = saved.map(|path| Given::read(&path)).transpose().map_err(blame("output"))?;
        let given = given.over(earlier.clone().unwrap_or_default());
        let flags = given.parse()?;
        if flags.resume && (flags.output.as_ref().or(flags.checkpoint.as_ref())).is_none() {
            return Err(format!("--resume needs the run's folder, as --output, or --checkpoint{}", latest_run()));
        }
        if let Some(folder) = resumed.filter(|_| earlier.is_none() && flags.is_demo()) {
            return Err(format!("--resume: --output {} holds no run's {SETTINGS}{}", folder.display(), latest_run()));
        }
        Ok(Self { flags, lasting: given.lasting(), earlier: earlier.map(|earlier| earlier.lasting()) })
    }
}

/// A hint that ends a message.
fn latest_run() -> String {
    let runs = outputs::entries(Path::new(RUNS)).into_iter().filter(|run| run.join(SETTINGS).exists());
    runs.max().map(|run| format!(". The latest here is --output {}", quoted(run))).unwrap_or_default()
}

/// What the other commands need of a run's folder.
pub struct SavedRun {
    pub model: ModelFlags,
    pub checkpoints: PathBuf,
    pub columns: Option<String>,
    /// The one that it started from.
    pub adapter: Option<PathBuf>,
}

/// `None` unless `folder` is a run's, or its `checkpoints`.
pub fn saved_run(folder: &Path) -> Result<Option<SavedRun>, String> {
    let above = folder.parent().filter(|_| folder.ends_with(CHECKPOINTS));
    let Some(run) = [folder].into_iter().chain(above).find(|run| run.join(SETTINGS).exists()) else { return Ok(None) };
    let saved = Given::read(&run.join(SETTINGS)).map_err(blame("checkpoint"))?;
    let elsewhere = saved.path("checkpoint").filter(|_| run == folder);
    let [revision, columns] = ["revision", "columns"].map(|name| Some(saved.path(name)?.to_string_lossy().into()));
    let byte_tokens = saved.values("byte-tokens").is_some();
    // The checkpoints hold any template that was given.
    let model = ModelFlags { quantize: None, name: saved.path("model"), revision, chat_template: None, byte_tokens };
    Ok(Some(SavedRun {
        model,
        columns,
        adapter: saved.path("adapter"),
        checkpoints: elsewhere.unwrap_or(run.join(CHECKPOINTS)),
    }))
}

/// An output, and the flag that put it there.
#[derive(Clone)]
pub struct Place {
    pub flag: &'static str,
    pub path: PathBuf,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "--{}{} {}", self.flag, if self.flag == "output" { "'s" } else { "" }, self.path.display())
    }
}

/// Where a run's results go.
#[derive(Clone)]
pub struct Places {
    pub run: Option<PathBuf>,
    pub checkpoints: Option<Place>,
    pub export: Option<Place>,
    pub metrics: Option<Place>,
    pub trace: Option<Place>,
    pub tensorboard: Option<Place>,
}

impl Places {
    pub fn of(flags: &Flags, run: Option<PathBuf>) -> Self {
        let given = |flag, path: &Option<PathBuf>| path.clone().map(|path| Place { flag, path });
        let in_run = |name| run.as_ref().map(|run| Place { flag: "output", path: run.join(name) });
        Self {
            checkpoints: given("checkpoint", &flags.checkpoint).or(in_run(CHECKPOINTS)),
            export: given("export", &flags.export).or(in_run("model")),
            metrics: given("metrics", &flags.metrics).or(in_run(METRICS)),
            trace: given("trace", &flags.trace),
            tensorboard: given("tensorboard", &flags.tensorboard),
            run,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Place> {
        [&self.metrics, &self.trace, &self.tensorboard, &self.checkpoints, &self.export].into_iter().flatten()
    }

    pub fn settings(&self) -> Option<PathBuf> {
        self.run.as_ref().map(|run| run.join(SETTINGS))
    }

    /// Where the reference of preference pairs is kept until a checkpoint has it.
    pub fn reference(&self) -> Option<PathBuf> {
        self.checkpoints.as_ref().map(|place| place.path.join(REFERENCE))
    }

    pub fn how_to_resume(&self) -> String {
        let with_folder = self.run.as_ref().map(|run| format!("run girandole train --output {} --resume", quoted(run)));
        with_folder.unwrap_or("add --resume".into())
    }

    /// Refuses, for a new run, a folder whose settings are the user's own.
    pub fn check_settings(&self) -> Result<(), String> {
        match self.settings().filter(|path| fs::read(path).is_ok_and(|bytes| !bytes.starts_with(HEADER.as_bytes()))) {
            Some(path) => Err(format!("--output: {} is not a run's, and would be lost: move it", path.display())),
            None => Ok(()),
        }
    }

    /// `remarks` are comments on what the flags came to.
    pub fn write_settings(&self, request: &Request, remarks: &[String]) -> io::Result<()> {
        let is_same = request.earlier.as_ref().is_some_and(|earlier| request.lasting.changes_from(earlier).is_empty());
        let Some(path) = self.settings().filter(|path| !is_same || !path.exists()) else { return Ok(()) };
        let remarks: String = remarks.iter().map(|remark| format!("# {remark}\n")).collect();
        let uses = "--resume goes on with them, and --config takes them for another run.";
        outputs::replace(&path, format!("{HEADER} {uses}\n{}\n{remarks}", request.lasting.to_toml()).as_bytes())
    }
}

/// A folder under `runs/` that this process has made. It is removed again if the run leaves nothing in it.
pub struct NewFolder(pub PathBuf);

impl NewFolder {
    pub fn create(flags: &Flags) -> Result<Self, String> {
        let model = flags.model.name.as_deref().and_then(Path::file_name).unwrap_or("gpt".as_ref()).to_string_lossy();
        let model: String = model.chars().filter(|&c| c.is_alphanumeric() || "-_.".contains(c)).take(48).collect();
        let name = format!("{RUNS}/{}-{model}", chrono::Local::now().format("%Y-%m-%d-%H%M%S"));
        let create = |number: u32| {
            let path = PathBuf::from(if number == 1 { name.clone() } else { format!("{name}-{number}") });
            match fs::create_dir_all(RUNS).and_then(|()| fs::create_dir(&path)) {
                Err(_) if path.exists() => None,
                created => Some(created.map(|()| Self(path))),
            }
        };
        let created = (1..).find_map(create).expect("a folder has fewer entries");
        created.map_err(|error| format!("{name} cannot be made: {error}. Give --output another folder, or --no-save"))
    }
}

impl Drop for NewFolder {
    fn drop(&mut self) {
        let checkpoints = self.0.join(CHECKPOINTS);
        let has_checkpoint = !Checkpoint::steps(&checkpoints).is_ok_and(|steps| steps.is_empty());
        let has_results = [self.0.join("model"), checkpoints.join(REFERENCE)].iter().any(|path| path.exists());
        if !has_checkpoint && !has_results && !metrics::has_steps(&self.0.join(METRICS)) {
            for file in [checkpoints.join(".lock"), self.0.join(METRICS), self.0.join(SETTINGS)] {
                let _ = fs::remove_file(file);
            }
            [&checkpoints, &self.0, Path::new(RUNS)].into_iter().for_each(|folder| drop(fs::remove_dir(folder)));
        }
    }
}
