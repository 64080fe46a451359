//! Accepts connections, and drops those that do not send the job's token.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use socket2::{Domain, SockRef, Socket, Type};

use crate::error::TryingTo;
use crate::message::Traffic;
use crate::monitor::TICK;
use crate::{Result, os};

/// Raised whenever anything on the wire changes, except [`Hello`], which every version must be able to read.
/// The names of serialised fields and variants are on the wire, so renaming one needs a `serde(rename)`.
pub(super) const PROTOCOL: u32 = 1;
const MAX_HELLO_BYTES: usize = 4 << 10;
const MAX_JSON_BYTES: usize = 1 << 20;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// The first message on every connection.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub protocol: u32,
    token: String,
    pub rank: usize,
    pub purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// To join the job, with the port on which this rank accepts links.
    Join {
        world_size: usize,
        transport: String,
        port: u16,
    },
    Link(Traffic),
    /// A worker's connection to our launcher.
    #[serde(rename = "Lifeline")]
    Launcher,
}

impl Hello {
    pub fn new(token: &str, rank: usize, purpose: Purpose) -> Self {
        Self { protocol: PROTOCOL, token: token.into(), rank, purpose }
    }
}

pub(crate) fn random_token() -> String {
    format!("{:032x}", rand::random::<u128>())
}

/// Writes the JSON's length as a little-endian `u32`, then the JSON.
pub(crate) fn write_json(mut stream: impl Write, value: &impl Serialize) -> io::Result<()> {
    let text = serde_json::to_vec(value)?;
    stream.write_all(&[&(text.len() as u32).to_le_bytes()[..], &text].concat())
}

pub(crate) fn read_json<T: DeserializeOwned>(stream: impl Read) -> io::Result<T> {
    read_json_up_to(stream, MAX_JSON_BYTES)
}

fn read_json_up_to<T: DeserializeOwned>(mut stream: impl Read, limit: usize) -> io::Result<T> {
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

/// Finds a free loopback port. On Linux the socket keeps others off it, yet lets a [`Listener`] open there.
pub(crate) fn reserve_port() -> Result<(u16, Option<TcpListener>)> {
    let socket = TcpListener::from(bind((Ipv4Addr::LOCALHOST, 0).into()).trying_to("find a free port")?);
    Ok((socket.local_addr().trying_to("find a free port")?.port(), cfg!(target_os = "linux").then_some(socket)))
}

/// Listens until it is dropped.
pub(crate) struct Listener {
    socket: Arc<TcpListener>,
    port: u16,
    closed: Arc<AtomicBool>,
    accept_thread: Option<JoinHandle<()>>,
}

impl Listener {
    /// Calls `serve`, on a thread of its own, for each connection that sends the token. Any other is dropped.
    pub fn open(
        address: SocketAddr,
        token: &str,
        serve: impl Fn(Hello, TcpStream) + Send + Sync + 'static,
    ) -> Result<Self> {
        let listen = || -> io::Result<_> {
            let socket = bind(address)?;
            socket.listen(4096)?;
            socket.set_nonblocking(true)?;
            let socket = TcpListener::from(socket);
            Ok((socket.local_addr()?.port(), Arc::new(socket)))
        };
        let (port, socket) = listen().trying_to(format_args!("listen on {address}"))?;
        let token = token.to_owned();
        let authenticate = Arc::new(move |stream| match read_hello(&stream, &token) {
            Ok(hello) => serve(hello, stream),
            Err(error) => tracing::debug!(%error, "dropped a stray connection"),
        });
        let closed = Arc::new(AtomicBool::new(false));
        let (accepting, stop) = (socket.clone(), closed.clone());
        let accept_loop = move || {
            while !stop.load(Ordering::Relaxed) {
                match accepting.accept() {
                    Ok((stream, _)) => {
                        let authenticate = authenticate.clone();
                        let _ = thread::Builder::new().name("link".into()).spawn(move || authenticate(stream));
                    }
                    Err(error) if super::is_transient(&error) => drop(os::readable(&*accepting, 4 * TICK)),
                    // Probably out of file descriptors, until a connection without the token times out.
                    Err(_) => thread::park_timeout(TICK),
                }
            }
        };
        let accept_thread =
            thread::Builder::new().name("listener".into()).spawn(accept_loop).trying_to("start a thread")?;
        Ok(Self { socket, port, closed, accept_thread: Some(accept_thread) })
    }

    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::Relaxed);
        // On Linux this wakes the accept thread at once.
        let _ = SockRef::from(&*self.socket).shutdown(std::net::Shutdown::Read);
        if let Some(accept_thread) = self.accept_thread.take() {
            accept_thread.thread().unpark();
            let _ = accept_thread.join();
        }
    }
}

fn read_hello(stream: &TcpStream, token: &str) -> io::Result<Hello> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(HELLO_TIMEOUT))?;
    let hello: Hello = read_json_up_to(stream, MAX_HELLO_BYTES)?;
    // Every byte is compared, so the time taken does not tell how much of a guess was right.
    let difference = hello.token.bytes().zip(token.bytes()).fold(0, |difference, (a, b)| difference | (a ^ b));
    if difference != 0 || hello.token.len() != token.len() {
        return Err(io::Error::other("it has the wrong token"));
    }
    stream.set_read_timeout(None)?;
    Ok(hello)
}
