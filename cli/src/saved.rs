//! Chooses one of a run's checkpoints, and the model that it belongs to.

use std::path::{Path, PathBuf};

use girandole_comm::LaunchOptions;
use girandole_models::LanguageModel;
use girandole_runtime::Checkpoint;
use serde_json::Value;

use crate::flags::blame;
use crate::model_flags::ModelFlags;
use crate::paths::quoted;
use crate::train;

/// What `--step` takes.
#[derive(Clone, Copy)]
pub enum Step {
    Number(u64),
    Best,
}

impl std::str::FromStr for Step {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "best" { Ok(Self::Best) } else { text.parse().map(Self::Number).or(Err("expected a step, or best")) }
    }
}

/// The checkpoint that `--step` asks for, or else the newest if there is any. `flag` gave the folder.
pub fn choose(flag: &str, folder: &Path, step: Option<Step>) -> Result<Option<Checkpoint>, String> {
    let steps = Checkpoint::steps(folder).map_err(blame(flag))?;
    let lacking = |what: &str| {
        let steps: Vec<_> = steps.iter().map(u64::to_string).collect();
        let there = if steps.is_empty() { "none".into() } else { format!("those of steps {}", steps.join(", ")) };
        format!("--step: {} has no checkpoint {what}. It has {there}", folder.display())
    };
    let step = match step {
        None => steps.last().copied(),
        Some(Step::Number(step)) if steps.contains(&step) => Some(step),
        Some(Step::Number(step)) => return Err(lacking(&format!("of step {step}"))),
        Some(Step::Best) => Some(Checkpoint::best_step(folder).ok_or_else(|| lacking("whose loss is known"))?),
    };
    step.map(|step| Checkpoint::at(folder, step)).transpose().map_err(blame(flag))
}

/// Refuses a checkpoint that is not of `model`, and names the flags at fault. `flags` opened its base.
pub fn check(model: &LanguageModel, flags: &ModelFlags, checkpoint: &Checkpoint) -> Result<(), String> {
    let Err(error) = model.check_checkpoint(checkpoint) else { return Ok(()) };
    let with_saved_adapter = flags.open(|base| base.adapter_of(checkpoint).map_err(|error| error.to_string()));
    let other_model = |error: girandole_models::Error| {
        let advice =
            if error.to_string().contains("chat template") { ". Give the run's as --chat-template" } else { "" };
        format!("--model is not the model that --checkpoint was trained on: {error}{advice}")
    };
    let Ok(trained) = with_saved_adapter else { return Err(other_model(error)) };
    trained.check_checkpoint(checkpoint).map_err(other_model)?;
    let path = checkpoint.path().display();
    let Some(config) = trained.adapter_config() else {
        return Err(format!("{path} holds a whole model, not an adapter: leave out --lora-rank and --adapter"));
    };
    let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
    let list = |value: &Value| value.as_array().map_or(vec![text(value)], |all| all.iter().map(text).collect());
    let whole = config.get("modules_to_save").filter(|names| !names.is_null());
    let whole = whole.map(|names| format!(" --lora-train {}", quoted(list(names).join(",")))).unwrap_or_default();
    let [rank, alpha, targets] = [&["r"][..], &["lora_alpha"], &["target_modules", "target_parameters"]].map(|keys| {
        let values = keys.iter().filter_map(|&key| config.get(key).filter(|value| !value.is_null()));
        quoted(values.flat_map(list).collect::<Vec<_>>().join(","))
    });
    Err(format!(
        "{path} holds an adapter with other settings: give --lora-rank {rank} --lora-alpha {alpha} --lora-targets \
         {targets}{whole}, or the --adapter that the run started from"
    ))
}

/// The flags that say which weights `eval`, `generate` and `export` take.
#[derive(Clone, clap::Args)]
pub struct WeightsFlags {
    #[command(flatten)]
    pub model: ModelFlags,
    /// A PEFT adapter of that model
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// Take the trained weights from a run's folder, or from its folder of checkpoints. A run's tells --model too
    #[arg(long, value_name = "DIR", required_unless_present = "model")]
    pub checkpoint: Option<PathBuf>,
    /// Which checkpoint. The best has the least held-out loss, or else training loss [default: the newest]
    #[arg(long, value_name = "N|best", requires = "checkpoint")]
    pub step: Option<Step>,
}

impl WeightsFlags {
    /// Refuses a model that has no weights, unless the checkpoint gives them.
    /// Ranks that `launch` will start fetch it together.
    pub fn open(&self, launch: Option<&LaunchOptions>) -> Result<(LanguageModel, Option<Checkpoint>), String> {
        let run = self.checkpoint.as_deref().map(train::saved_run).transpose()?.flatten();
        let folder = run.as_ref().map(|run| &run.checkpoints).or(self.checkpoint.as_ref());
        let none = |folder: &Path| format!("--checkpoint: {} holds no checkpoint", folder.display());
        let checkpoint = folder.map(|folder| choose("checkpoint", folder, self.step)?.ok_or_else(|| none(folder)));
        let checkpoint = checkpoint.transpose()?;
        let mut flags = match (&self.model.name, run) {
            (None, None) => return Err("--model is needed, since --checkpoint is not a run's folder".into()),
            (None, Some(run)) => ModelFlags {
                chat_template: self.model.chat_template.clone(),
                quantize: self.model.quantize,
                ..run.model
            },
            (Some(_), _) => self.model.clone(),
        };
        launch.map_or(Ok(()), |launch| flags.fetch_together(launch))?;
        let model = flags.open(|model| match (&self.adapter, &checkpoint) {
            (_, None) if !model.is_pretrained() => {
                Err(format!("--model: {} has no weights", flags.name.clone().unwrap_or_default().display()))
            }
            (Some(folder), None) => model.adapter(folder).map_err(blame("adapter")),
            (Some(folder), Some(saved)) => {
                model.adapter(folder).and_then(|own| own.as_trained(saved)).map_err(blame("adapter"))
            }
            (None, Some(saved)) => model.adapter_of(saved).map_err(blame("checkpoint")),
            (None, None) => Ok(model),
        })?;
        checkpoint.iter().try_for_each(|checkpoint| check(&model, &flags, checkpoint))?;
        Ok((model, checkpoint))
    }
}
