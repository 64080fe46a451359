//! Listening, and telling the job's own connections from strangers'.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use socket2::{Domain, SockRef, Socket, Type};

use crate::error::Attempt;
use crate::job::TICK;
use crate::message::Lane;
use crate::{Result, os};

/// Raised whenever anything on the wire changes, except [`Hello`], which every version must be able to read.
pub(super) const PROTOCOL: u32 = 1;
const MAX_HELLO_BYTES: usize = 4 << 10;
const MAX_NOTE_BYTES: usize = 1 << 20;
const HELLO_PATIENCE: Duration = Duration::from_secs(10);

/// The first thing said on every connection.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub protocol: u32,
    token: String,
    pub rank: usize,
    pub purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// To join the job, with the port that takes this rank's links.
    Join {
        world_size: usize,
        transport: String,
        port: u16,
    },
    Link(Lane),
    Lifeline,
}

impl Hello {
    pub fn new(token: &str, rank: usize, purpose: Purpose) -> Self {
        Self { protocol: PROTOCOL, token: token.into(), rank, purpose }
    }
}

pub(crate) fn random_token() -> String {
    format!("{:032x}", rand::random::<u128>())
}

/// A note is JSON after its length, a little-endian `u32`.
pub(crate) fn write_note(mut stream: impl Write, note: &impl Serialize) -> io::Result<()> {
    let text = serde_json::to_vec(note)?;
    stream.write_all(&[&(text.len() as u32).to_le_bytes()[..], &text].concat())
}

pub(crate) fn read_note<T: DeserializeOwned>(stream: impl Read) -> io::Result<T> {
    read_within(stream, MAX_NOTE_BYTES)
}

fn read_within<T: DeserializeOwned>(mut stream: impl Read, limit: usize) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > limit {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a control message is past the size limit"));
    }
    let mut text = vec![0; length];
    stream.read_exact(&mut text)?;
    Ok(serde_json::from_slice(&text)?)
}

fn bind(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Finds a free loopback port. On Linux the socket keeps others off it, yet lets a [`Door`] open there.
pub(crate) fn reserve_port() -> Result<(u16, Option<TcpListener>)> {
    let socket = TcpListener::from(bind((Ipv4Addr::LOCALHOST, 0).into()).to("find a free port")?);
    Ok((socket.local_addr().to("find a free port")?.port(), cfg!(target_os = "linux").then_some(socket)))
}

/// Listens until it is dropped.
pub(crate) struct Door {
    listener: Arc<TcpListener>,
    port: u16,
    closed: Arc<AtomicBool>,
    keeper: Option<JoinHandle<()>>,
}

impl Door {
    /// Calls `serve`, on a thread of its own, for each connection that shows the token. Any other is dropped.
    pub fn open(
        address: SocketAddr,
        token: &str,
        serve: impl Fn(Hello, TcpStream) + Send + Sync + 'static,
    ) -> Result<Self> {
        let listen = || -> io::Result<_> {
            let socket = bind(address)?;
            socket.listen(4096)?;
            socket.set_nonblocking(true)?;
            let listener = TcpListener::from(socket);
            Ok((listener.local_addr()?.port(), Arc::new(listener)))
        };
        let (port, listener) = listen().to(format_args!("listen on {address}"))?;
        let token = token.to_owned();
        let admit = Arc::new(move |stream| match greet(&stream, &token) {
            Ok(hello) => serve(hello, stream),
            Err(error) => tracing::debug!(%error, "dropped a stray connection"),
        });
        let closed = Arc::new(AtomicBool::new(false));
        let (door, stop) = (listener.clone(), closed.clone());
        let keep = move || {
            while !stop.load(Ordering::Relaxed) {
                match door.accept() {
                    Ok((stream, _)) => {
                        let admit = admit.clone();
                        let _ = thread::Builder::new().name("link".into()).spawn(move || admit(stream));
                    }
                    Err(error) if super::is_transient(&error) => drop(os::readable(&*door, 4 * TICK)),
                    // Out of descriptors, perhaps, until some stranger is dropped.
                    Err(_) => thread::park_timeout(TICK),
                }
            }
        };
        let keeper = thread::Builder::new().name("door".into()).spawn(keep).to("start a thread")?;
        Ok(Self { listener, port, closed, keeper: Some(keeper) })
    }

    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::Relaxed);
        // On Linux this wakes the keeper at once.
        let _ = SockRef::from(&*self.listener).shutdown(std::net::Shutdown::Read);
        if let Some(keeper) = self.keeper.take() {
            keeper.thread().unpark();
            let _ = keeper.join();
        }
    }
}

fn greet(stream: &TcpStream, token: &str) -> io::Result<Hello> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(HELLO_PATIENCE))?;
    let hello: Hello = read_within(stream, MAX_HELLO_BYTES)?;
    // Every byte is compared, so the time taken does not tell how much of a guess was right.
    let difference = hello.token.bytes().zip(token.bytes()).fold(0, |difference, (a, b)| difference | (a ^ b));
    if difference != 0 || hello.token.len() != token.len() {
        return Err(io::Error::other("it has the wrong token"));
    }
    stream.set_read_timeout(None)?;
    Ok(hello)
}
