//! A worker's connection to our launcher. The worker reports a failure on it, and exits when it closes.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::{Arc, OnceLock};

use crossbeam_channel::{Receiver, unbounded};

use super::environment::variable;
use crate::error::TryingTo;
use crate::report::JobFailure;
use crate::tcp::{Hello, Listener, Purpose, read_json, write_json};
use crate::{Error, Result, os};

/// The loopback port on which the launcher listens.
pub(super) const PORT: &str = "GIRANDOLE_LAUNCHER_PORT";

static CONNECTION: OnceLock<Arc<TcpStream>> = OnceLock::new();

/// Whether our launcher started this process, and so listens for it.
pub(super) fn is_expected() -> bool {
    variable(PORT).is_some()
}

/// Connects to our launcher, if it started this process.
pub(super) fn connect(rank: usize, token: &str) -> Result<()> {
    let Some(port) = variable(PORT).filter(|_| CONNECTION.get().is_none()) else { return Ok(()) };
    let port = port.parse().map_err(|_| Error::Usage(format!("{PORT} is `{port}`, which is not a port")))?;
    let stream =
        Arc::new(TcpStream::connect(SocketAddr::from((Ipv4Addr::LOCALHOST, port))).trying_to("reach the launcher")?);
    write_json(&*stream, &Hello::new(token, rank, Purpose::Launcher)).trying_to("reach the launcher")?;
    CONNECTION.get_or_init(|| stream.clone());
    let watch = move || {
        let _ = (&*stream).read_exact(&mut [0]);
        os::exit_now(format_args!("rank {rank} stopped because its launcher is gone"))
    };
    std::thread::Builder::new()
        .name("launcher watch".into())
        .spawn::<_, ()>(watch)
        .map(drop)
        .trying_to("start a thread")
}

pub(super) fn report(failure: &JobFailure) {
    if let Some(stream) = CONNECTION.get() {
        let _ = write_json(&**stream, failure);
    }
}

/// The launcher's end: it keeps each connection open until the worker closes it, and passes on the failures.
pub(super) fn listen(token: &str) -> Result<(Listener, Receiver<JobFailure>)> {
    let (failure_sender, failures) = unbounded();
    let listener = Listener::open((Ipv4Addr::LOCALHOST, 0).into(), token, move |_, stream| {
        while let Ok(failure) = read_json(&stream) {
            let _ = failure_sender.send(failure);
        }
    })?;
    Ok((listener, failures))
}
