//! The receiving ends of links.
//!
//! Waking another thread costs more than moving a small message. So small messages lie in the socket until the thread
//! that waits for them reads them itself, and the link's own thread only looks in now and then. While large messages
//! come, it takes over, so that they arrive as the rank computes.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use super::{broken, is_transient};
use crate::error::require;
use crate::header::{Header, MAX_HEADER_BYTES};
use crate::host::take;
use crate::inbox::Inbox;
use crate::job::{Job, TICK};
use crate::message::Route;
use crate::{Message, Result, bytes, os};

/// A message of this size is large, and keeps the link's thread reading for a while.
const LARGE_BYTES: usize = 256 << 10;
const BUSY_FOR: Duration = Duration::from_secs(2);
const BUFFER_BYTES: usize = 16 << 10;
/// How soon a waiting thread tries again to become the reader.
const RETRY: Duration = Duration::from_millis(1);

/// Whoever holds the lock reads. It is empty until the peer has dialled.
type Link = Arc<Mutex<Option<Reader>>>;

pub(super) struct Inbound {
    job: Arc<Job>,
    inbox: Arc<Inbox<Message>>,
    links: Mutex<HashMap<Route, Link>>,
}

enum Progress {
    Delivered,
    /// Nothing has come.
    Idle,
    /// The next message has no room.
    Held,
    /// The peer has closed the link between two messages, which is how a job ends.
    Closed,
}

impl Inbound {
    pub fn new(job: Arc<Job>, inbox: Arc<Inbox<Message>>) -> Self {
        Self { job, inbox, links: Mutex::default() }
    }

    fn link(&self, route: Route) -> Link {
        self.links.lock().entry(route).or_default().clone()
    }

    /// Takes a connection as the link on `route`, unless there is one.
    pub fn adopt(&self, route: Route, stream: TcpStream) -> Option<Link> {
        stream.set_nonblocking(true).ok().filter(|()| route.peer < self.job.settings.world_size)?;
        let link = self.link(route);
        link.lock().get_or_insert_with(|| Reader::new(self.job.clone(), route.peer, stream));
        Some(link)
    }

    /// The life of the link's own thread.
    pub fn serve(&self, route: Route, stream: TcpStream) {
        let Some(link) = self.adopt(route, stream) else { return };
        while self.job.check().is_ok() {
            if let Some(reader) = link.try_lock().as_deref_mut().and_then(Option::as_mut) {
                while self.job.check().is_ok() {
                    let busy = reader.last_large.is_some_and(|last| last.elapsed() < BUSY_FOR);
                    match self.advance(route, reader, if busy { TICK } else { Duration::ZERO }) {
                        Ok(Progress::Delivered) => {}
                        Ok(Progress::Idle) if busy => {}
                        Ok(Progress::Idle | Progress::Held) => break,
                        Ok(Progress::Closed) | Err(_) => return,
                    }
                }
            }
            std::thread::sleep(2 * TICK);
        }
    }

    pub fn collect(&self, route: Route, slot: &Receiver<Message>, patience: Duration) -> Result<Option<Message>> {
        if let Ok(message) = slot.try_recv() {
            return Ok(Some(message));
        }
        let link = self.link(route);
        let mut guard = link.try_lock();
        let Some(reader) = guard.as_deref_mut().and_then(Option::as_mut) else {
            drop(guard);
            return Ok(take(slot, patience.min(RETRY)));
        };
        // The last reader may have filled the slot just before it let go.
        if slot.is_empty() && matches!(self.advance(route, reader, patience)?, Progress::Closed) {
            return Err(broken(&self.job, route.peer, "closed"));
        }
        Ok(slot.try_recv().ok())
    }

    /// Moves one message to the inbox, waiting up to `patience` for it to begin.
    fn advance(&self, route: Route, reader: &mut Reader, patience: Duration) -> Result<Progress> {
        let header = match reader.held.take() {
            Some(header) => header,
            None => match reader.begin(patience) {
                Some(progress) => return Ok(progress),
                None => reader.header().map_err(|error| self.job.blame(route.peer, &error.to_string()))?,
            },
        };
        if !self.inbox.admits(&self.job, route, &header)? {
            reader.held = Some(header);
            return Ok(Progress::Held);
        }
        let (tag, footprint) = (header.tag, header.footprint());
        let message = reader.message(header).map_err(|error| self.job.abort(&error.to_string()))?;
        self.inbox.deliver(route, tag, footprint, message);
        Ok(Progress::Delivered)
    }
}

/// Decodes frames. Small ones come through a buffer, several to a system call; large tensors are read in place.
pub(super) struct Reader {
    job: Arc<Job>,
    peer: usize,
    stream: TcpStream,
    buffer: Box<[u8]>,
    unread: std::ops::Range<usize>,
    held: Option<Header>,
    last_large: Option<Instant>,
}

impl Reader {
    fn new(job: Arc<Job>, peer: usize, stream: TcpStream) -> Self {
        Self { job, peer, stream, buffer: vec![0; BUFFER_BYTES].into(), unread: 0..0, held: None, last_large: None }
    }

    /// Returns why no frame has begun, or `None` if one has.
    fn begin(&mut self, patience: Duration) -> Option<Progress> {
        if !self.unread.is_empty() {
            return None;
        }
        if !patience.is_zero() && !os::readable(&self.stream, patience) {
            return Some(Progress::Idle);
        }
        match self.stream.read(&mut self.buffer) {
            Err(error) if is_transient(&error) => Some(Progress::Idle),
            Ok(0) | Err(_) => Some(Progress::Closed),
            Ok(count) => {
                self.unread = 0..count;
                None
            }
        }
    }

    /// Up to `most` bytes, and at least one.
    fn buffered(&mut self, most: usize) -> Result<&[u8]> {
        if self.unread.is_empty() {
            let (mut stream, buffer) = (&self.stream, &mut self.buffer);
            self.unread = 0..read_more(&self.job, self.peer, &self.stream, || stream.read(buffer))?;
        }
        let start = self.unread.start;
        self.unread.start += most.min(self.unread.len());
        Ok(&self.buffer[start..self.unread.start])
    }

    fn exactly(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count);
        while bytes.len() < count {
            bytes.extend(self.buffered(count - bytes.len())?);
        }
        Ok(bytes)
    }

    fn header(&mut self) -> Result<Header> {
        let length = self.exactly(4)?.iter().rev().fold(0, |length, &byte| length << 8 | usize::from(byte));
        require!(length <= MAX_HEADER_BYTES, "a header of {length} bytes is past the limit of {MAX_HEADER_BYTES}");
        Header::decode(&self.exactly(length)?)
    }

    fn message(&mut self, header: Header) -> Result<Message> {
        if header.payload_bytes() >= LARGE_BYTES {
            self.last_large = Some(Instant::now());
        }
        header.into_message(|outline| {
            bytes::build(outline, |rest| {
                if self.unread.is_empty() && rest.len() >= BUFFER_BYTES {
                    return read_more(&self.job, self.peer, &self.stream, || rest.read((&self.stream).into()))
                        .map(drop);
                }
                rest.put(self.buffered(rest.len())?);
                Ok(())
            })
        })
    }
}

/// Reads at least one more byte of a frame that has begun.
fn read_more(job: &Job, peer: usize, stream: &TcpStream, mut read: impl FnMut() -> io::Result<usize>) -> Result<usize> {
    let attempt = |patience| match os::readable(stream, patience).then(&mut read) {
        None => Ok(None),
        Some(Err(error)) if is_transient(&error) => Ok(None),
        Some(Err(error)) => Err(broken(job, peer, error)),
        Some(Ok(0)) => Err(broken(job, peer, "closed in the middle of a message")),
        Some(Ok(count)) => Ok(Some(count)),
    };
    job.wait(Some(peer), || format!("the rest of a message from rank {peer}"), attempt)
}
