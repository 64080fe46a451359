//! A worker's connection to our launcher. The verdict goes up it, and when it breaks the worker ends.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::{Arc, OnceLock};

use crossbeam_channel::{Receiver, unbounded};

use super::environment::variable;
use crate::error::Attempt;
use crate::report::Verdict;
use crate::tcp::{Door, Hello, Purpose, read_note, write_note};
use crate::{Error, Result, os};

/// The loopback port on which the launcher listens.
pub(super) const PORT: &str = "GIRANDOLE_LAUNCHER_PORT";

static LIFELINE: OnceLock<Arc<TcpStream>> = OnceLock::new();

pub(super) fn is_offered() -> bool {
    variable(PORT).is_some()
}

/// Connects to our launcher, if it started this process.
pub(super) fn attach(rank: usize, token: &str) -> Result<()> {
    let Some(port) = variable(PORT).filter(|_| LIFELINE.get().is_none()) else { return Ok(()) };
    let port = port.parse().map_err(|_| Error::Usage(format!("{PORT} is `{port}`, which is not a port")))?;
    let stream = Arc::new(TcpStream::connect(SocketAddr::from((Ipv4Addr::LOCALHOST, port))).to("reach the launcher")?);
    write_note(&*stream, &Hello::new(token, rank, Purpose::Lifeline)).to("reach the launcher")?;
    LIFELINE.get_or_init(|| stream.clone());
    let watch = move || {
        let _ = (&*stream).read_exact(&mut [0]);
        os::exit_now(format_args!("rank {rank} stopped because its launcher is gone"))
    };
    std::thread::Builder::new().name("lifeline".into()).spawn::<_, ()>(watch).map(drop).to("start a thread")
}

pub(super) fn report(verdict: &Verdict) {
    if let Some(stream) = LIFELINE.get() {
        let _ = write_note(&**stream, verdict);
    }
}

/// The launcher's end: it holds each lifeline for as long as the worker does, and passes on the verdicts.
pub(super) fn offer(token: &str) -> Result<(Door, Receiver<Verdict>)> {
    let (pass_on, verdicts) = unbounded();
    let door = Door::open((Ipv4Addr::LOCALHOST, 0).into(), token, move |_, stream| {
        while let Ok(verdict) = read_note(&stream) {
            let _ = pass_on.send(verdict);
        }
    })?;
    Ok((door, verdicts))
}
