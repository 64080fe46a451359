//! `girandole plan`: verify, simulate and draw a schedule, with no model.

use std::io::IsTerminal;

use girandole_schedules::{Cost, Error, Microbatches, Plan, Planner, ScheduleKind};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

/// Verify, simulate and draw a schedule, with no model
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct PlanArgs {
    /// gpipe, 1f1b, interleaved, looped-bfs, zb-h1, zb-h2, interleaved-zb, zbv, dualpipe-v, auto, or a CSV file
    #[arg(long, value_name = "NAME|FILE.csv", default_value = "1f1b")]
    schedule: String,

    /// Pipeline depth; a file gives its own
    #[arg(long, value_name = "P")]
    ranks: Option<usize>,

    /// A count, or the size of each microbatch; a file gives its own count
    #[arg(long, value_name = "M|3,1,3", allow_hyphen_values = true)]
    microbatches: Option<String>,

    /// Stages per rank [default: 2 where the schedule has several; auto tries 1 and 2]
    #[arg(long, value_name = "V")]
    chunks: Option<usize>,

    /// One rank's forward, input gradient and weight gradient for a microbatch of the mean size, and a hop's latency
    #[arg(long, value_name = "F,I,W,HOP", default_value = "1,1,1,0", allow_hyphen_values = true)]
    costs: String,

    /// The most microbatches that a rank may hold between a forward and its weight gradient [default for auto: P]
    #[arg(long, value_name = "N")]
    max_held: Option<usize>,

    /// What to print
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,

    /// Columns of the text timeline [default: $COLUMNS, or 100]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(20..=10_000))]
    width: Option<u16>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A timeline and its figures, coloured on a terminal unless NO_COLOR is set
    Text,
    /// PyTorch's compute-only schedule file
    Csv,
    /// The figures
    Json,
    /// A picture of the timeline
    Svg,
    /// Chrome trace events, for Perfetto
    Trace,
}

/// Returns the output, or the message for a bad argument.
pub fn plan(args: &PlanArgs) -> Result<String, String> {
    let kind = ScheduleKind::from_name_or_file(&args.schedule).map_err(with_flag)?;
    let file = if let ScheduleKind::Custom(schedule) = &kind { Some(schedule) } else { None };
    let needed = |flag: &str| format!("--{flag} is needed, unless --schedule is a file");

    let ranks = args.ranks.or(file.map(|file| file.placement().ranks())).ok_or_else(|| needed("ranks"))?;
    let sizes = match &args.microbatches {
        Some(text) => match text.parse().map_err(with_flag)? {
            Microbatches::Count(count) => vec![1; count],
            Microbatches::Sizes(sizes) => sizes,
            other => return Err(format!("--microbatches: {other} is neither a count nor sizes")),
        },
        None => vec![1; file.ok_or_else(|| needed("microbatches"))?.microbatches()],
    };
    let (cost, hop) = parse_costs(&args.costs)?;

    let planner = Planner::without_model(kind.clone(), ranks, cost, hop).chunks(args.chunks).max_held(args.max_held);
    let plan = planner.layout(None, &sizes).and_then(|layout| layout.plan(&sizes)).map_err(with_flag)?;
    Ok(match args.format {
        Format::Text => text(&kind, &plan, args.width),
        Format::Csv => plan.schedule().to_csv(),
        Format::Json => json(&kind, &plan),
        Format::Svg => plan.simulate().to_svg(),
        Format::Trace => plan.simulate().to_trace(),
    })
}

fn with_flag(error: Error) -> String {
    error.setting().map_or_else(|| error.to_string(), |flag| format!("--{flag}: {error}"))
}

fn parse_costs(text: &str) -> Result<(Cost, f64), String> {
    let numbers: Result<Vec<f64>, _> = text.split(',').map(|number| number.trim().parse()).collect();
    match numbers.as_deref() {
        Ok(&[0.0, 0.0, 0.0, _]) => Err(format!("--costs: {text:?} has no compute: F, I or W must be above 0")),
        Ok(&[forward, input_grad, weight_grad, hop]) => Ok((Cost::new(forward, input_grad, weight_grad), hop)),
        _ => Err(format!("--costs: {text:?} is not four numbers F,I,W,HOP, such as 2,2,1,0.1")),
    }
}

/// The counts that describe a plan.
#[derive(Serialize)]
struct Shape {
    ranks: usize,
    chunks: usize,
    stages: usize,
    microbatches: usize,
}

impl Shape {
    fn of(plan: &Plan) -> Self {
        let (placement, microbatches) = (plan.schedule().placement(), plan.schedule().microbatches());
        let (ranks, stages) = (placement.ranks(), placement.stages());
        Self { ranks, chunks: stages.div_ceil(ranks), stages, microbatches }
    }
}

fn text(kind: &ScheduleKind, plan: &Plan, width: Option<u16>) -> String {
    let width = width.or_else(|| std::env::var("COLUMNS").ok()?.parse().ok()).unwrap_or(100);
    let colour = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let timeline = plan.simulate();
    let Shape { ranks, chunks, stages, microbatches } = Shape::of(plan);
    format!(
        "{kind}: ranks {ranks}, chunks {chunks}, stages {stages}, microbatches {microbatches}\n\n\
         {}\nmakespan {}, bubble {:.2}%, span bubble {:.2}%, peak held {}\n",
        timeline.to_text(width.into(), colour),
        rounded(timeline.makespan()),
        timeline.bubble() * 100.0,
        timeline.span_bubble() * 100.0,
        rounded(plan.peak_held()),
    )
}

/// A number to six significant digits, since costs come in any unit.
fn rounded(number: f64) -> f64 {
    format!("{number:.5e}").parse().unwrap_or(number)
}

/// The output of `--format json`.
#[derive(Serialize)]
struct Summary {
    schedule: String,
    #[serde(flatten)]
    shape: Shape,
    makespan: Decimal,
    bubble: Decimal,
    span_bubble: Decimal,
    peak_held: Decimal,
}

/// A number that is written as `16` or `0.0000001`, where serde_json would write `16.0` or `1e-7`.
struct Decimal(f64);

impl Serialize for Decimal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        RawValue::from_string(self.0.to_string()).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

fn json(kind: &ScheduleKind, plan: &Plan) -> String {
    let timeline = plan.simulate();
    let summary = Summary {
        schedule: kind.to_string(),
        shape: Shape::of(plan),
        makespan: Decimal(timeline.makespan()),
        bubble: Decimal(timeline.bubble()),
        span_bubble: Decimal(timeline.span_bubble()),
        peak_held: Decimal(plan.peak_held()),
    };
    serde_json::to_string_pretty(&summary).expect("the limit on costs keeps every figure finite") + "\n"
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
        super::plan(&Command::parse_from(["plan"].into_iter().chain(line.split(' '))).args)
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
            ("--ranks 2 --microbatches 99999999999", "--microbatches"),
            ("--ranks 2 --microbatches 2 --schedule zbw", "--schedule"),
            ("--ranks 2 --microbatches 2 --chunks 2", "--chunks"),
            ("--ranks 2 --microbatches 2 --max-held 1", "--max-held"),
            ("--ranks 2 --microbatches 2 --costs 1,1,1", "--costs"),
            ("--ranks 2 --microbatches 2 --costs -1,1,1,nan", "--costs"),
            ("--ranks 2 --microbatches 2 --costs 0,0,0,1", "--costs"),
        ] {
            assert!(run(line).unwrap_err().starts_with(flag), "{line}");
        }
    }
}
