//! What joins the members of an NCCL communicator, be they threads or processes: Unix sockets to the first member.
//!
//! There are no tags. The n-th operation of one member meets the n-th of the others, and none ends before all have
//! reached it. As with the real NCCL, a lost peer is no error: the operation waits until it is aborted.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::OnceLock;
use std::time::Duration;

use rand::seq::SliceRandom;

use crate::floats::{Format, read_word, write_word};
use crate::machine::Watched;
use crate::violation;

const RETRY: Duration = Duration::from_millis(1);

/// How the elements of an all-reduce are added.
#[derive(Clone, Copy, Debug)]
pub enum Element {
    /// Of this many bytes. Sums wrap, so the sign does not matter.
    Integer(usize),
    Float(Format),
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::Integer(bytes) => bytes,
            Self::Float(format) => format.bytes(),
        }
    }

    fn add(self, sums: &mut [u8], terms: &[u8]) {
        for (sum, term) in sums.chunks_exact_mut(self.bytes()).zip(terms.chunks_exact(self.bytes())) {
            match self {
                Self::Integer(_) => write_word(sum, read_word(sum).wrapping_add(read_word(term))),
                Self::Float(format) => format.write(sum, format.read(sum) + format.read(term)),
            }
        }
    }
}

pub struct Member {
    pub size: usize,
    pub position: usize,
    /// Whether the NVSwitch makes the sums, in whatever order the terms reach it.
    has_nvls: bool,
    /// The first member has one to each of the others, in their order. They have one to the first.
    sockets: OnceLock<Vec<UnixStream>>,
    is_closed: Watched<bool>,
}

fn send(mut socket: &UnixStream, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&bytes.len().to_le_bytes())?;
    socket.write_all(bytes)
}

fn receive(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let mut bytes = vec![0; usize::from_le_bytes(length)];
    socket.read_exact(&mut bytes).map(|()| bytes)
}

impl Member {
    pub fn new(size: usize, position: usize, has_nvls: bool) -> Self {
        Self { size, position, has_nvls, sockets: OnceLock::new(), is_closed: Watched::default() }
    }

    /// Waits for all members. `device` names this one's GPU, which must be no other's.
    pub fn connect(&self, id: u128, device: &str) -> io::Result<()> {
        let address = SocketAddr::from_abstract_name(format!("girandole-simulated-nccl-{id:x}"))?;
        let sockets = if self.position == 0 {
            self.accept_all(&address, device)?
        } else {
            let socket = self.retry(|| UnixStream::connect_addr(&address))?;
            send(&socket, &self.position.to_le_bytes()).and(send(&socket, device.as_bytes()))?;
            vec![socket]
        };
        let _ = self.sockets.set(sockets);
        if self.is_closed.get() {
            self.close();
        }
        self.try_exchange("connect", None, Element::Integer(1)).map(drop)
    }

    fn accept_all(&self, address: &SocketAddr, device: &str) -> io::Result<Vec<UnixStream>> {
        let listener = UnixListener::bind_addr(address)?;
        listener.set_nonblocking(true)?;
        let (mut peers, mut devices) = (Vec::new(), vec![device.as_bytes().to_vec()]);
        while devices.len() < self.size {
            let (socket, _) = self.retry(|| listener.accept())?;
            let (position, device) = (read_word(&receive(&socket)?), receive(&socket)?);
            if devices.contains(&device) {
                violation("wrong device: two ranks of a communicator are on one device");
            }
            devices.push(device);
            peers.push((position, socket));
        }
        peers.sort_by_key(|(position, _)| *position);
        Ok(peers.into_iter().map(|(_, socket)| socket).collect())
    }

    fn retry<T>(&self, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
        loop {
            match attempt() {
                Err(_) if !self.is_closed.get() => std::thread::sleep(RETRY),
                outcome => return outcome,
            }
        }
    }

    /// Gives every member the sum of the terms that members bring, or `None` once this one is closed. All must describe
    /// the operation alike.
    pub fn exchange(&self, description: &str, term: Option<Vec<u8>>, element: Element) -> Option<Vec<u8>> {
        self.try_exchange(description, term, element).inspect_err(|_| self.wait_until_closed()).ok()
    }

    fn try_exchange(&self, description: &str, term: Option<Vec<u8>>, element: Element) -> io::Result<Vec<u8>> {
        let (sockets, own) = (self.sockets.get().ok_or(io::ErrorKind::NotConnected)?, term.unwrap_or_default());
        if self.position > 0 {
            send(&sockets[0], description.as_bytes()).and(send(&sockets[0], &own))?;
            return receive(&sockets[0]);
        }
        let mut terms = vec![own];
        for socket in sockets {
            let (theirs, term) = (receive(socket)?, receive(socket)?);
            if theirs != description.as_bytes() {
                violation(format_args!("mismatch: {description} meets {}", String::from_utf8_lossy(&theirs)));
            }
            terms.push(term);
        }
        if self.has_nvls {
            terms.shuffle(&mut rand::rng());
        }
        let mut terms = terms.into_iter().filter(|term| !term.is_empty());
        let mut sum = terms.next().unwrap_or_default();
        terms.for_each(|term| element.add(&mut sum, &term));
        sockets.iter().try_for_each(|socket| send(socket, &sum)).map(|()| sum)
    }

    pub fn wait_until_closed(&self) {
        self.is_closed.wait_until(|is_closed| is_closed);
    }

    /// Ends whatever waits on this member.
    pub fn close(&self) {
        self.is_closed.set(true);
        self.sockets.get().into_iter().flatten().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}
