//! `girandole plan`: verify, simulate and draw a schedule, alone or for a model.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use crate::adapter_flags::AdapterFlags;
use crate::flags::{LayoutFlags, WINDOW, blame_setting, check_length, count, ranks_of_file};
use girandole_comm::Transport;
use girandole_models::LanguageModel;
use girandole_runtime::{Error, Preview};
use girandole_schedules::{Cost, Plan, Planner, Slices};
use girandole_schedules::{Microbatches, ScheduleKind};
use serde::Serialize;

use crate::model_flags::{Overrides, Quantization, quantized};
use crate::plan_json::{Shape, json};
use crate::{advice, memory};

#[derive(clap::Args)]
#[command(mut_arg("dropout", |flag| flag.requires("model")), mut_arg("balance_loss", |flag| flag.requires("model")))]
#[command(allow_negative_numbers = true, args_override_self = true)]
pub struct PlanArgs {
    /// A Hugging Face folder or id, of which only config.json is read
    #[arg(long, value_name = "DIR|HUB_ID")]
    model: Option<PathBuf>,

    /// A branch, tag or commit of a hub model
    #[arg(long, value_name = "R", requires = "model")]
    revision: Option<String>,

    /// Hold the blocks' matrices in 4 bits, as the frozen base of an adapter
    #[arg(long, requires = "model")]
    quantize: Option<Quantization>,

    /// Rows in one step, over all replicas [default: 16, or what the sizes of --microbatches add up to]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20), requires = "model")]
    batch_size: Option<usize>,

    /// Tokens in a row [default: the model's context, 2048 at most]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 24), requires = "model")]
    seq_len: Option<usize>,

    /// The devices to divide into a pipeline's ranks and its replicas, as is fastest
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 10), requires = "model")]
    devices: Option<usize>,

    /// With no model: each run of this many microbatches holds the slices of one row
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20), conflicts_with = "model")]
    slices: Option<usize>,

    #[command(flatten)]
    overrides: Overrides,

    /// With no model: one rank's forward, input gradient and weight gradient for a microbatch of the mean size, and a
    /// hop's latency
    #[arg(
        long,
        value_name = "F,I,W,HOP",
        default_value = "1,1,1,0",
        allow_hyphen_values = true,
        conflicts_with = "model"
    )]
    costs: String,

    /// What to print
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,

    /// Columns of the text timeline [default: $COLUMNS, or 100]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(20..=10_000))]
    width: Option<u16>,

    #[command(flatten)]
    layout: LayoutFlags,

    #[command(flatten)]
    adapter: AdapterFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A timeline and its figures, coloured on a terminal unless NO_COLOR is set
    Text,
    /// PyTorch's compute-only schedule file
    Csv,
    /// The figures
    Json,
    /// A picture of the timeline, or with --model of the memory over time
    Svg,
    /// Chrome trace events, for Perfetto
    Trace,
}

/// Returns the output, or the message for a bad argument.
pub fn plan(args: &PlanArgs) -> Result<String, String> {
    let schedule = args.layout.schedule()?;
    let preview = args.model.as_deref().map(|model| for_model(args, model, schedule.clone())).transpose()?;
    let (kind, plan) = match &preview {
        Some((Preview { layout, plan, .. }, _)) => (layout.kind().clone(), plan.clone()),
        None => (schedule.clone().unwrap_or_default(), without_model(args, schedule)?),
    };
    let width = args.width.or_else(|| std::env::var("COLUMNS").ok()?.parse().ok()).unwrap_or(100).into();
    Ok(match (args.format, &preview) {
        (Format::Text, None) => text(&kind, &plan, width),
        (Format::Text, Some((preview @ Preview { layout, forecast, .. }, assumed))) => {
            let (timeline, memory) = (timeline(&plan, width), memory::text(preview, width));
            let idle = format!("idle {:.1}%, by counts of operations", 100.0 * plan.simulate().idle());
            format!("{layout}\n{forecast}\n{assumed}\n\n{timeline}{idle}\n\n{memory}")
        }
        (Format::Csv, _) => plan.schedule().to_csv(),
        (Format::Json, _) => json(&kind, &plan, preview.as_ref()),
        (Format::Svg, None) => plan.simulate().to_svg(),
        (Format::Svg, Some((preview, assumed))) => memory::svg(preview, &assumed.to_string()),
        (Format::Trace, _) => plan.simulate().to_trace(),
    })
}

fn without_model(args: &PlanArgs, schedule: Option<ScheduleKind>) -> Result<Plan, String> {
    let LayoutFlags { ranks, microbatches, chunks, max_held, schedule: name, .. } = args.layout.clone();
    let usable = LayoutFlags { ranks, microbatches, chunks, max_held, schedule: name, ..LayoutFlags::default() };
    if args.adapter != AdapterFlags::default() {
        return Err("--model is needed for an adapter".into());
    }
    if usable != args.layout {
        return Err(
            "--model is needed for any flag of the pipeline but --schedule, --ranks, --microbatches, --chunks \
                    and --max-held"
                .into(),
        );
    }
    let needed = |flag: &str| format!("--{flag} is needed, unless --schedule is a file or there is a --model");
    let ranks = ranks.or(ranks_of_file(schedule.as_ref())).ok_or_else(|| needed("ranks"))?;
    let sizes = match (usable.microbatches, &schedule) {
        (Some(Microbatches::Count(count)), _) => vec![1; count],
        (Some(Microbatches::Sizes(sizes)), _) => sizes,
        (Some(other), _) => return Err(format!("--microbatches: {other} needs a --model: give a count or sizes")),
        (None, Some(ScheduleKind::Custom(file))) => vec![1; file.microbatches()],
        (None, _) => return Err(needed("microbatches")),
    };
    let (cost, hop) = parse_costs(&args.costs)?;
    let planner =
        Planner::without_model(schedule.unwrap_or_default(), ranks, cost, hop).chunks(chunks).max_held(max_held);
    let slices = Slices::new(sizes.chunks(args.slices.unwrap_or(1)).map(<[_]>::len));
    planner.layout(None, &sizes).and_then(|layout| layout.sliced_plan(&sizes, &slices)).map_err(blame_setting)
}

/// The batch that a plan is for.
#[derive(Clone, Copy, Serialize)]
pub struct Assumed {
    batch_size: usize,
    seq_len: usize,
    dtype: &'static str,
}

impl std::fmt::Display for Assumed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { batch_size, seq_len, dtype } = self;
        write!(f, "for --batch-size {batch_size} --seq-len {seq_len} --dtype {dtype}")
    }
}

fn for_model(args: &PlanArgs, folder: &Path, schedule: Option<ScheduleKind>) -> Result<(Preview, Assumed), String> {
    let flags = &args.layout;
    let (is_open, is_gpu) = (flags.leaves_depth_open(schedule.as_ref()), flags.transport()? == Transport::Nccl);
    let flags = &LayoutFlags {
        replicas: flags.replicas.or(args.devices.zip(flags.ranks).map(|(all, ranks)| (all / ranks).max(1))),
        ..flags.clone()
    };
    let of_devices = |error: String| error.replace("the launcher's", "--devices");
    let ranks = flags.depth(args.devices, flags.implied_ranks(schedule.as_ref()).unwrap_or(2)).map_err(of_devices)?;
    flags.check_lists(ranks)?;
    let rows = flags.batch_size(args.batch_size)?;
    let folder = &*LanguageModel::config_folder(folder, args.revision.as_deref())
        .map_err(|error| format!("--model: {error}"))?;
    let model =
        args.overrides.apply(LanguageModel::open_config(folder).map_err(|error| format!("--model: {error}"))?)?;
    let model = args.adapter.apply(quantized(model, args.quantize))?;
    model.check_trainable().map_err(|error| error.to_string())?;
    check_length(args.seq_len, &model)?;
    let (mut choices, length) = (flags.choices(schedule, &model), args.seq_len.unwrap_or(model.context().min(WINDOW)));
    choices.choose_replicas = is_open && args.devices.is_some() && flags.replicas.is_none();
    let assumed = Assumed { batch_size: rows, seq_len: length, dtype: choices.dtype.as_str() };
    let (devices, batch) = ((ranks, is_gpu), (rows, length));
    match girandole_runtime::preview(&model, &choices, devices, batch) {
        Ok(preview) => Ok((preview, assumed)),
        Err(Error::Schedule(error)) => Err(blame_setting(error)),
        Err(Error::TooLarge { reason, .. }) => {
            let more = advice::other_flags((&model, Some(folder)), &choices, devices, batch);
            Err(format!("--memory: {reason}{more}.\nAll of this is {assumed}"))
        }
        Err(other) => Err(other.to_string()),
    }
}

fn parse_costs(text: &str) -> Result<(Cost, f64), String> {
    let numbers: Result<Vec<f64>, _> = text.split(',').map(|number| number.trim().parse()).collect();
    match numbers.as_deref() {
        Ok(&[0.0, 0.0, 0.0, _]) => Err(format!("--costs: {text:?} has no compute: F, I or W must be above 0")),
        Ok(&[forward, input_grad, weight_grad, hop]) => Ok((Cost::new(forward, input_grad, weight_grad), hop)),
        _ => Err(format!("--costs: {text:?} is not four numbers F,I,W,HOP, such as 2,2,1,0.1")),
    }
}

fn timeline(plan: &Plan, width: usize) -> String {
    let colour = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    plan.simulate().to_text(width, colour)
}

fn text(kind: &ScheduleKind, plan: &Plan, width: usize) -> String {
    let (picture, timeline) = (timeline(plan, width), plan.simulate());
    let Shape { ranks, chunks, stages, microbatches } = Shape::of(plan);
    format!(
        "{kind}: ranks {ranks}, chunks {chunks}, stages {stages}, microbatches {microbatches}\n\n\
         {picture}\nmakespan {}, idle {:.2}%, bubble {:.2}%, span bubble {:.2}%, peak held {}\n",
        rounded(timeline.makespan()),
        timeline.idle() * 100.0,
        timeline.bubble() * 100.0,
        timeline.span_bubble() * 100.0,
        rounded(plan.peak_held()),
    )
}

/// A number to six significant digits, since costs come in any unit.
fn rounded(number: f64) -> f64 {
    format!("{number:.5e}").parse().unwrap_or(number)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: super::PlanArgs,
    }

    fn run(line: &str) -> Result<String, String> {
        let command = Command::try_parse_from(["plan"].into_iter().chain(line.split(' ')));
        super::plan(&command.map_err(|error| error.to_string())?.args)
    }

    #[test]
    fn json_has_the_figures_of_the_simulation() {
        let json = run("--schedule gpipe --ranks 2 --microbatches 3 --costs 2,1,1,0 --format json").unwrap();
        let expected = r#"{
  "schedule": "gpipe",
  "ranks": 2,
  "chunks": 1,
  "stages": 2,
  "microbatches": 3,
  "makespan": 16,
  "idle": 0.25,
  "bubble": 0.25,
  "span_bubble": 0.25,
  "peak_held": 3
}
"#;
        assert_eq!(json, expected);
    }

    #[test]
    fn a_file_gives_its_own_ranks_and_microbatches() {
        let csv = run("--schedule zbv --ranks 3 --microbatches 5 --format csv").unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &csv).unwrap();
        assert_eq!(run(&format!("--schedule {} --format csv", file.path().display())), Ok(csv));
    }

    #[test]
    fn a_bad_argument_is_named_by_its_flag() {
        for (line, flag) in [
            ("--microbatches 2", "--ranks"),
            ("--ranks 2", "--microbatches"),
            ("--ranks 2 --microbatches 2 --memory 1GiB", "--model"),
            ("--ranks 2 --microbatches 99999999999", "--microbatches"),
            ("--ranks 2 --microbatches 2 --schedule zbw", "--schedule"),
            ("--ranks 2 --microbatches 2 --chunks 2", "--chunks"),
            ("--ranks 2 --microbatches 2 --max-held 1", "--max-held"),
            ("--ranks 2 --microbatches 2 --costs 1,1,1", "--costs"),
            ("--ranks 2 --microbatches 2 --costs -1,1,1,nan", "--costs"),
            ("--ranks 2 --microbatches 2 --costs 0,0,0,1", "--costs"),
        ] {
            assert!(run(line).unwrap_err().lines().next().unwrap().contains(flag), "{line}");
        }
    }
}
