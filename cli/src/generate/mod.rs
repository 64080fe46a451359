//! `girandole generate`: continues a prompt, or holds a conversation, through a pipeline.

mod conversation;
mod printer;

use std::io::{ErrorKind, Write};
use std::ops::ControlFlow;
use std::time::Instant;

use girandole_models::{LanguageModel, Sampling};
use girandole_runtime::Pipeline;

use self::conversation::{Conversation, Lines};
use self::printer::Printer;
use crate::flags::{blame, count, number};
use crate::inference::{Failure, Inference, PipelineFlags};
use crate::saved::WeightsFlags;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
pub struct GenerateArgs {
    #[command(flatten)]
    weights: WeightsFlags,
    /// The text to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present = "chat")]
    prompt: Option<String>,
    /// Give the prompt as a user's turn, through the model's chat template. With no --prompt, each line of standard
    /// input is a turn of one conversation
    #[arg(long)]
    chat: bool,
    /// The system message of the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "chat")]
    system: Option<String>,
    /// The most tokens to generate in an answer. An end token stops it sooner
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
    #[command(flatten)]
    pipeline: PipelineFlags,
}

/// Prints what follows `prompt`, and returns that without its end token.
fn answer(
    args: &GenerateArgs,
    model: &LanguageModel,
    pipeline: &mut Pipeline,
    (prompt, seed): (&[u32], u64),
) -> Result<Vec<u32>, Failure> {
    let sampling = Sampling::new(args.tokens).temperature(args.temperature).seed(seed);
    pipeline.comm().agree("prompt", &format!("{prompt:?} {sampling:?}"))?;
    let (is_first, ends) = (pipeline.comm().rank() == 0, model.end_tokens());
    let (mut printer, mut printed, mut since) = (Printer::new(model.tokenizer(), prompt), Ok(()), Instant::now());
    let mut tokens = model.sample_with(pipeline, prompt, sampling, |token| {
        if is_first && args.timings {
            let _ = writeln!(std::io::stderr(), "token {token} took {:.6} s", since.elapsed().as_secs_f64());
        }
        if is_first && !ends.contains(&token) {
            printed = printer.push(token);
        }
        since = Instant::now();
        if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    tokens.retain(|token| !ends.contains(token));
    match printed.and_then(|()| if is_first { printer.finish() } else { Ok(()) }) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot write the output: {error}").into()),
        _ => Ok(tokens),
    }
}

fn converse(args: &GenerateArgs, job: &Inference, pipeline: &mut Pipeline) -> Result<(), Failure> {
    let (model, lines) = (&job.model, Lines::of(pipeline.comm()));
    let (mut conversation, mut seed) = (Conversation::new(args.system.as_deref()), args.seed);
    while let Some(line) = lines.next()? {
        conversation.add("user", line);
        let prompt = conversation.prompt(model, args.tokens, |notice| lines.say(notice))?;
        if let Err(refusal) = check_prompt("that turn", &prompt, model) {
            lines.say(&format!("error: {refusal}"));
            conversation.take_back();
            continue;
        }
        conversation.add("assistant", model.tokenizer().decode(&answer(args, model, pipeline, (&prompt, seed))?)?);
        seed = seed.wrapping_add(1);
    }
    Ok(())
}

/// For a conversation that is still to come, it is that of a short turn, which tries the template.
fn first_prompt(args: &GenerateArgs, model: &LanguageModel) -> Result<Vec<u32>, String> {
    let (text, mut conversation) = (args.prompt.as_deref(), Conversation::new(args.system.as_deref()));
    conversation.add("user", text.unwrap_or("?").into());
    let tokens = match text.filter(|_| !args.chat) {
        Some(text) => model.tokenizer().encode(text).map_err(blame("prompt"))?,
        None => conversation.prompt(model, 0, |_| ()).map_err(blame("chat"))?,
    };
    check_prompt(if text.is_some() { "--prompt" } else { "--chat's template" }, &tokens, model).map(|()| tokens)
}

fn check_prompt(what: &str, tokens: &[u32], model: &LanguageModel) -> Result<(), String> {
    let (vocabulary, context) = (model.vocabulary(), model.context());
    match tokens.iter().find(|&&token| token as usize >= vocabulary) {
        Some(token) => Err(format!("{what} has the token {token}, beyond the model's vocabulary of {vocabulary}")),
        None if tokens.is_empty() => Err(format!("{what} is empty, and the tokenizer has no start token")),
        None if tokens.len() > context => {
            Err(format!("{what} has {} tokens, more than the model's context of {context}", tokens.len()))
        }
        None => Ok(()),
    }
}

/// Call it while the process has one thread. An error comes with its exit code.
pub fn generate(args: &GenerateArgs) -> Result<String, (String, u8)> {
    let mut job = Inference::prepare(&args.weights, &args.pipeline).map_err(|refusal| (refusal, 2))?;
    job.launch = job.launch.forward_stdin(args.prompt.is_none());
    let closer = args.chat.then(|| job.model.tokenizer().closing_token()).flatten();
    job.model = job.model.stop_at(closer);
    let prompt = first_prompt(args, &job.model).map_err(|refusal| (refusal, 2))?;
    job.run(|pipeline| {
        match args.prompt {
            Some(_) => drop(answer(args, &job.model, pipeline, (&prompt, args.seed))?),
            None => converse(args, &job, pipeline)?,
        }
        Ok(String::new())
    })
}
