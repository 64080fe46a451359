//! `girandole run`: starts a program once per rank on this host.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use girandole_comm::{Error, Workers};

/// Start a program once per rank, with RANK, WORLD_SIZE and the other variables that torchrun sets.
#[derive(clap::Args)]
pub struct RunArgs {
    /// Processes to start on this host
    #[arg(long, value_name = "N")]
    nproc: usize,
    /// Hosts in the job; set GIRANDOLE_TOKEN to the same secret on each
    #[arg(long, value_name = "K", requires_all = ["node_rank", "master"])]
    nnodes: Option<usize>,
    /// This host's number, from 0
    #[arg(long, value_name = "I")]
    node_rank: Option<usize>,
    /// Where rank 0 listens, on host 0 [default: a free port on loopback]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_master)]
    master: Option<(String, u16)>,
    /// Start all processes again after a failure, up to N times
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: u32,
    /// How long processes may take to stop after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    grace: u64,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_master(text: &str) -> Result<(String, u16), &'static str> {
    let (host, port) = text.rsplit_once(':').ok_or("write it as HOST:PORT, such as node0:29500")?;
    let host = Some(host.trim_matches(['[', ']'])).filter(|host| !host.is_empty()).ok_or("the host is missing")?;
    Ok((host.into(), port.parse().ok().filter(|&port| port > 0).ok_or("the port must be from 1 to 65535")?))
}

pub fn run(args: &RunArgs) -> ExitCode {
    let mut workers = Workers::new(args.nproc, &args.command[0], &args.command[1..])
        .host(args.node_rank.unwrap_or(0), args.nnodes.unwrap_or(1))
        .grace(Duration::from_secs(args.grace));
    if let Some((host, port)) = &args.master {
        workers = workers.master(host, *port);
    }
    let mut restarts = 0;
    loop {
        let Err(error) = workers.run() else { return ExitCode::SUCCESS };
        // `eprintln!` would panic on a closed pipe.
        let _ = writeln!(std::io::stderr(), "{error}");
        if !matches!(error, Error::Failed { .. }) || restarts == args.max_restarts {
            return ExitCode::from(if error.is_usage() { 2 } else { 1 });
        }
        restarts += 1;
        let _ = writeln!(std::io::stderr(), "restarting the job ({restarts} of {})", args.max_restarts);
    }
}
