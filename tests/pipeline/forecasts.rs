//! Forecasts beside the heap. Each rank is this program again, in a process of its own.

use std::path::Path;

use clap::Parser;
use girandole::candle_nn::{Activation, linear, seq};
use girandole::models::layers::{Gelu, Linear, Sequence};
use girandole::models::{Cursor, Dataset, LanguageModel};
use girandole::{
    Batch, LaunchOptions, Model, Partition, Pipeline, PipelineBuilder, ScheduleKind, TensorBatch, Transport,
};
use girandole_cli::adapter_flags::AdapterFlags;
use girandole_cli::flags::LayoutFlags;

use crate::forecast_cases::{CASES, compare, foretold, prepare};
use crate::heap::take_peak;
use crate::programs::*;
use crate::support::*;

/// Set in the ranks: a folder for their figures, and then their arguments, on a line each.
const JOB: &str = "FORECAST_JOB";

/// Runs the calling test as a job. Returns each rank's peak, and its forecast if it has a budget.
fn run_as_job(ranks: usize, folder: &Path, arguments: &[String]) -> (Vec<f64>, Vec<f64>) {
    let mut launcher = girandole();
    launcher.args(["run", "--nproc", &ranks.to_string(), "--"]).arg(std::env::current_exe().unwrap());
    launcher.args(["--exact", std::thread::current().name().unwrap()]);
    succeed(launcher.env(JOB, format!("{}\n{}", folder.display(), arguments.join("\n"))));
    let read = |rank: usize| serde_json::from_slice(&std::fs::read(folder.join(rank.to_string())).unwrap()).unwrap();
    (0..ranks).map(|rank| -> (f64, f64) { read(rank) }).unzip()
}

/// In a rank, the job's arguments.
fn arguments() -> Option<Vec<String>> {
    Some(std::env::var(JOB).ok()?.lines().skip(1).map(String::from).collect())
}

fn be_a_rank<'m, B: Batch + Sync>(
    model: &'m dyn Model,
    batches: &'m [B],
    configure: impl Fn(PipelineBuilder<'m>) -> PipelineBuilder<'m> + Sync,
) {
    let ranks = LaunchOptions::launcher_world_size().unwrap().unwrap();
    let job = girandole::launch(&LaunchOptions::new(ranks).threads(1).transport(Transport::Tcp), |comm| {
        let (rank, before) = (comm.rank(), [take_peak(), take_peak()][1]);
        let mut pipeline = configure(Pipeline::builder(model, comm).profile_with(&batches[0])).build()?;
        batches.iter().try_for_each(|batch| pipeline.train_step(batch).map(drop))?;
        let forecast = pipeline.forecast().map_or(0, |forecast| forecast.ranks[rank % forecast.ranks.len()].total());
        let path = Path::new(std::env::var(JOB)?.lines().next().unwrap()).join(rank.to_string());
        Ok(std::fs::write(path, format!("[{}, {forecast}]", take_peak() - before))?)
    });
    job.unwrap();
}

#[derive(Parser)]
#[command(args_override_self = true)]
struct Flags {
    #[arg(long)]
    model: String,
    #[arg(long)]
    batch_size: usize,
    #[arg(long)]
    seq_len: usize,
    #[arg(long)]
    dropout: Option<f64>,
    #[arg(long)]
    quantize: Option<String>,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    adapter: AdapterFlags,
}

#[test]
fn plan_foretells_each_ranks_heap() {
    if let Some(arguments) = arguments() {
        let flags = Flags::parse_from([vec![String::new()], arguments].concat());
        let model = LanguageModel::open(&flags.model).unwrap();
        let model = if let Some(share) = flags.dropout { model.dropout(share) } else { model };
        let model = flags.adapter.apply(if flags.quantize.is_some() { model.quantize_nf4() } else { model }).unwrap();
        let data = Dataset::from_text(&"a".repeat(9000), &model, Some(flags.seq_len)).unwrap();
        let choices = flags.layout.choices(flags.layout.schedule().unwrap(), &model);
        let batches = [data.batches(flags.batch_size).next().unwrap().unwrap()];
        return be_a_rank(&model, &batches, |builder| builder.choices(choices.clone()));
    }
    let is_foretold = |case: &(&str, &str)| {
        let folder = tempfile::tempdir().unwrap();
        let flags = prepare(folder.path(), *case);
        let foretold = foretold(girandole(), &flags);
        let peaks = run_as_job(foretold.len(), folder.path(), &flags).0;
        // How far a sum overlaps the passes differs from run to run, and the forecast is for the worst.
        let is_enough = !case.1.contains("--replicas") || foretold.iter().zip(&peaks).all(|(most, peak)| most >= peak);
        compare(case.1, &foretold, &peaks) && is_enough
    };
    assert_eq!(CASES.into_iter().filter(|case| !is_foretold(case)).map(|case| case.1).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_sum_over_replicas_is_counted_beside_the_last_backward_pass() {
    let peak = |flags: &str| {
        let folder = tempfile::tempdir().unwrap();
        let flags = format!("--ranks 1 --microbatches 1 --recompute --whole-optimizer {flags}");
        foretold(girandole(), &prepare(folder.path(), (CASES[0].0, &flags)))[0]
    };
    let added = peak("--replicas 2 --batch-size 16") - peak("--replicas 1");
    // Three copies of the smallest bucket.
    assert!((1.0..1.03).contains(&(added / f64::from(3 * (128 << 10)))), "{added}");
}

#[test]
fn a_users_own_layers_are_measured_and_the_forecast_errs_on_the_high_side() {
    if let Some(arguments) = arguments() {
        let model = toy(6, |index, vb| {
            let (up, down) = (vb.pp(index).pp("up"), vb.pp(index).pp("down"));
            if arguments[0] == "candle" {
                return Ok(Box::new(seq().add(linear(64, 256, up)?).add(Activation::Gelu).add(linear(256, 64, down)?)));
            }
            let widened = Sequence::residual().then(Linear::new(64, 256, true, up)?);
            Ok(Box::new(widened.then(Gelu).then(Linear::new(256, 64, true, down)?)))
        });
        let batches = [TensorBatch::new(noise(&[4096, 64], 1), noise(&[4096, 64], 2)).unwrap()];
        let schedule: ScheduleKind = arguments[1].parse().unwrap();
        let partition: Partition = arguments[2].parse().unwrap();
        return be_a_rank(&model, &batches, |builder| {
            let builder = builder.memory(1 << 40).schedule(schedule.clone()).partition(partition.clone());
            builder.microbatches(4).recompute_layers([1])
        });
    }
    // The planner would choose among the partitions by measured times, so any of them must do.
    let kinds = ["candle gpipe", "candle 1f1b", "girandole gpipe", "girandole zb-h2"];
    let cases = kinds.into_iter().flat_map(|kind| (1..6).map(move |first| format!("{kind} {first},{}", 6 - first)));
    let is_foretold = |case: &String| {
        let (folder, arguments) = (tempfile::tempdir().unwrap(), Vec::from_iter(case.split(' ').map(String::from)));
        let (peaks, foretold) = run_as_job(2, folder.path(), &arguments);
        compare(case, &foretold, &peaks);
        foretold.iter().zip(peaks).all(|(foretold, peak)| (1.0..1.25).contains(&(foretold / peak)))
    };
    assert_eq!(cases.filter(|case| !is_foretold(case)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn ragged_batches_keep_a_budget_that_was_planned_for_a_short_one() {
    const BUDGET: u64 = 30 << 20;
    if let Some(arguments) = arguments() {
        let model = LanguageModel::open(&arguments[1]).unwrap();
        let lengths = [[40; 8], [30, 900, 20, 10, 500, 40, 60, 5], [300; 8], [900; 8], [2; 8]];
        let line = |length: &usize| format!("{{\"input_ids\": {:?}}}\n", vec![7; length + 1]);
        let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
        std::fs::write(&file, lengths.as_flattened().iter().map(line).collect::<String>()).unwrap();
        let (data, mut cursor) = (Dataset::open(file.path(), &model, None).unwrap(), Cursor::new(None));
        let batches = lengths.map(|_| data.next_batch(&mut cursor, 8).unwrap());
        return be_a_rank(&model, &batches, |builder| builder.memory(BUDGET).largest_batch(8, data.longest_row()));
    }
    let folder = tempfile::tempdir().unwrap();
    let (peaks, foretold) = run_as_job(2, folder.path(), &prepare(folder.path(), CASES[0]));
    let budget = BUDGET as f64;
    assert!(peaks.iter().all(|&peak| peak > 0.8 * budget && peak <= budget), "{peaks:?}");
    assert!(foretold.iter().all(|&typical| typical < 0.8 * budget), "{foretold:?}");
}
