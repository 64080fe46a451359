//! `girandole train`, which `pipeline_gpt` calls too.

mod console;
mod data;
mod defaults;
mod flags;
mod given;
mod heartbeat;
mod job;
mod metrics;
mod outputs;
mod preamble;
mod rank;
mod reference;
mod resume;
mod run_folder;
mod saving;
mod settings;
mod space;
mod stories;
mod tensorboard;
mod trace;
mod trainer;

use std::io::Write;
use std::process::ExitCode;

use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::prelude::*;

pub use self::flags::Flags;
pub use self::given::incomplete;
use self::job::Job;
use self::rank::Ending;
pub use self::resume::run_of;
pub use self::run_folder::saved_run;
use self::settings::Settings;

/// Shows on standard error the events and spans that `RUST_LOG` asks for. It may be meant for another program, so
/// what cannot be read is only a warning.
pub fn show_events() {
    let Some(filter) = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty()) else { return };
    match filter.parse::<Targets>() {
        Ok(targets) => {
            let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_span_events(FmtSpan::CLOSE);
            tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(targets).init();
        }
        Err(error) => drop(writeln!(std::io::stderr(), "warning: RUST_LOG is {filter:?}, which is ignored: {error}")),
    }
}

/// How each rank of this process ended. The outer error is a refusal of the input.
fn run(matches: &clap::ArgMatches) -> Result<girandole_comm::Result<Vec<Ending>>, String> {
    let settings = Settings::check(run_folder::Request::of(matches)?)?;
    let launch = settings.launch.clone();
    if settings.starts_workers() {
        drop(settings);
        return Ok(girandole_comm::launch(&launch, |_| unreachable!("ranks run in the workers")));
    }
    let job = Job::prepare(settings)?;
    Ok(girandole_comm::launch(&launch, |comm| rank::train(&job, comm)))
}

/// `matches` are those of an [`incomplete`] command. Call it while the process has one thread.
pub fn main(matches: &clap::ArgMatches) -> ExitCode {
    show_events();
    // The Parquet reader panics on some damaged files, which is caught and reported as an error in the file.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panic.location().is_some_and(|at| at.file().contains("/parquet-")) {
            report(panic);
        }
    }));
    let (message, code) = match run(matches) {
        Ok(Ok(ranks)) if ranks.iter().all(|&ending| ending == Ending::Complete) => return ExitCode::SUCCESS,
        Ok(Ok(ranks)) if ranks.contains(&Ending::Refused) => return ExitCode::from(2),
        Ok(Ok(_)) => ("error: not all of the run's output could be written".into(), 1),
        Ok(Err(error)) => (error.to_string(), if error.is_usage() { 2 } else { 1 }),
        Err(refusal) => (format!("error: {refusal}"), 2),
    };
    // One write, so that the messages of several processes do not mix.
    let _ = std::io::stderr().write_all(format!("{}\n", girandole_runtime::printable(&message)).as_bytes());
    ExitCode::from(code)
}
