//! `girandole generate`: continues a prompt, through a pipeline.

use std::error::Error;
use std::io::{ErrorKind, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::flags::{DeviceKind, LayoutFlags, Precision, blame_setting, count, number};
use girandole_comm::{Communicator, LaunchOptions, Transport};
use girandole_models::{LanguageModel, Sampling, Tokenizer};
use girandole_runtime::{Choices, Model, Pipeline};
use girandole_schedules::Partition;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
pub struct GenerateArgs {
    /// A Hugging Face folder or id
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: PathBuf,
    /// A PEFT adapter of that model
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// The text to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Give the prompt as a user's turn, through the model's chat template
    #[arg(long)]
    chat: bool,
    /// The most tokens to generate. An end token stops it sooner
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = count(0..=1 << 20))]
    tokens: usize,
    /// 0 takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = number(0.0..=1e6))]
    temperature: f64,
    /// Of the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print each token's number and the seconds that it took, on standard error
    #[arg(long)]
    timings: bool,

    /// The pipeline's depth [default: 1, or what a launcher says]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 12), help_heading = "Pipeline")]
    ranks: Option<usize>,
    /// Layers per stage. The embedding is a layer, and so is the head [default: uniform]
    #[arg(long, value_name = "uniform|3,5,2", help_heading = "Pipeline")]
    partition: Option<Partition>,
    /// Of the weights and the computation [default: f32]
    #[arg(long, help_heading = "Pipeline")]
    dtype: Option<Precision>,
    /// cuda implies nccl [default: cpu]
    #[arg(long, help_heading = "Pipeline")]
    device: Option<DeviceKind>,
    /// tcp and nccl start a process per rank, unless a launcher did [default: threads, or nccl on cuda]
    #[arg(long, value_name = "threads|tcp|nccl", help_heading = "Pipeline")]
    transport: Option<Transport>,
    /// Compute threads per rank [default: the cores, shared out]
    #[arg(long, value_name = "N", value_parser = count(1..=1024), help_heading = "Pipeline")]
    threads: Option<usize>,
    /// Run the layers as candle operations, in place of Girandole's kernels
    #[arg(long, help_heading = "Pipeline")]
    composed: bool,
    /// The deadline of every wait
    #[arg(long, value_name = "SECONDS", value_parser = number(0.001..=1e6), help_heading = "Pipeline")]
    timeout: Option<f64>,
}

struct Job {
    launch: LaunchOptions,
    model: LanguageModel,
    choices: Choices,
    prompt: Vec<u32>,
}

impl Job {
    fn prepare(args: &GenerateArgs) -> Result<Self, String> {
        let GenerateArgs { ranks, dtype, device, transport, threads, composed, .. } = *args;
        let partition = args.partition.clone();
        if partition == Some(Partition::Auto) {
            return Err("--partition auto times training: give uniform, or the layers of each stage".into());
        }
        let layout =
            LayoutFlags { ranks, partition, dtype, device, transport, threads, composed, ..Default::default() };
        let ranks = layout.depth(LaunchOptions::launcher_world_size().map_err(|error| error.to_string())?, 1)?;
        let launch = layout.launch_options(ranks, args.timeout.map(Duration::from_secs_f64))?;
        launch.set_variables().map_err(|error| error.to_string())?;

        let mut model = LanguageModel::open(&args.model).map_err(|error| format!("--model: {error}"))?.frozen();
        if !model.is_pretrained() {
            return Err(format!("--model: {} has no weights", args.model.display()));
        }
        if model.lacks_tokenizer() {
            return Err(format!("--model: {} has no tokenizer", args.model.display()));
        }
        if let Some(folder) = &args.adapter {
            model = model.adapter(folder).map_err(|error| format!("--adapter: {error}"))?;
        }
        let choices = layout.choices(None, &model);
        choices.planner(ranks, model.layer_count()).check().map_err(blame_setting)?;
        Ok(Self { launch, prompt: prompt(args, &model)?, model, choices })
    }

    fn run(&self, args: &GenerateArgs, comm: Communicator) -> Result<(), Box<dyn Error + Send + Sync>> {
        let sampling = Sampling::new(args.tokens).temperature(args.temperature).seed(args.seed);
        comm.agree("prompt", &format!("{:?} {sampling:?}", self.prompt))?;
        let (is_first, ends) = (comm.rank() == 0, self.model.end_tokens());
        let mut pipeline = Pipeline::builder(&self.model, comm).choices(self.choices.clone()).build()?;
        let (mut printer, mut printed) = (Printer::new(self.model.tokenizer(), &self.prompt), Ok(()));
        let mut since = Instant::now();
        self.model.sample_with(&mut pipeline, &self.prompt, sampling, |token| {
            if is_first && args.timings {
                let _ = writeln!(std::io::stderr(), "token {token} took {:.6} s", since.elapsed().as_secs_f64());
            }
            if is_first && !ends.contains(&token) {
                printed = printer.push(token);
            }
            since = Instant::now();
            if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        match printed.and_then(|()| if is_first { printer.finish() } else { Ok(()) }) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                Err(format!("cannot write the output: {error}").into())
            }
            _ => Ok(()),
        }
    }
}

fn prompt(args: &GenerateArgs, model: &LanguageModel) -> Result<Vec<u32>, String> {
    let tokens = match args.chat {
        true => model.tokenizer().chat_prompt(&args.prompt).map_err(|error| format!("--chat: {error}"))?,
        false => model.tokenizer().encode(&args.prompt).map_err(|error| format!("--prompt: {error}"))?,
    };
    let (vocabulary, context) = (model.vocabulary(), model.context());
    match tokens.iter().find(|&&token| token as usize >= vocabulary) {
        Some(token) => Err(format!("--prompt has the token {token}, beyond the model's vocabulary of {vocabulary}")),
        None if tokens.is_empty() => Err("--prompt is empty, and the tokenizer has no start token".into()),
        None if tokens.len() > context => {
            Err(format!("--prompt has {} tokens, more than the model's context of {context}", tokens.len()))
        }
        None => Ok(tokens),
    }
}

/// Prints text as soon as its characters are whole.
struct Printer<'a> {
    tokenizer: &'a Tokenizer,
    /// A token's text can depend on those before it, so the first `shown` of these are decoded again.
    tokens: Vec<u32>,
    shown: usize,
}

impl<'a> Printer<'a> {
    /// After this many tokens that end in no whole character, they are printed as they are.
    const MOST_HELD: usize = 256;

    fn new(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        Self { tokenizer, tokens: prompt.to_vec(), shown: prompt.len() }
    }

    fn unshown(&self) -> std::io::Result<String> {
        let decode = |tokens| self.tokenizer.decode(tokens).map_err(std::io::Error::other);
        let (before, all) = (decode(&self.tokens[..self.shown])?, decode(&self.tokens)?);
        // Byte tokens are decoded in runs, so one that is no text can spoil those before it.
        all.strip_prefix(&before).map_or_else(|| decode(&self.tokens[self.shown..]), |new| Ok(new.into()))
    }

    fn push(&mut self, token: u32) -> std::io::Result<()> {
        self.tokens.push(token);
        let text = self.unshown()?;
        let may_be_cut = text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER);
        if may_be_cut && self.tokens.len() - self.shown < Self::MOST_HELD {
            return Ok(());
        }
        self.tokens.drain(..self.shown);
        self.shown = self.tokens.len();
        print(&text)
    }

    fn finish(self) -> std::io::Result<()> {
        print(&(self.unshown()? + "\n"))
    }
}

/// A model must not be able to give a terminal commands.
fn print(text: &str) -> std::io::Result<()> {
    let mut out = std::io::stdout();
    let is_terminal = out.is_terminal();
    let shown = text.replace(|c: char| is_terminal && c.is_control() && !"\n\t".contains(c), "\u{fffd}");
    out.write_all(shown.as_bytes()).and_then(|()| out.flush())
}

/// Call it while the process has one thread. An error comes with its exit code.
pub fn generate(args: &GenerateArgs) -> Result<String, (String, u8)> {
    crate::train::show_events();
    let job = Job::prepare(args).map_err(|refusal| (refusal, 2))?;
    let ended = girandole_comm::launch(&job.launch, |comm| job.run(args, comm));
    ended.map(|_| String::new()).map_err(|error| (error.to_string(), if error.is_usage() { 2 } else { 1 }))
}
