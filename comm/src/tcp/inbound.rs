//! The receiving ends of links.
//!
//! Waking another thread costs more than moving a small message. So small messages stay in the socket until the thread
//! that waits for them reads them itself, and the link's own thread only polls now and then. While large messages
//! come, the link's thread reads without pause, so that they arrive as the rank computes.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use super::{connection_broke, is_transient};
use crate::endpoint::recv_within;
use crate::error::require;
use crate::header::{Header, MAX_HEADER_BYTES};
use crate::inbox::Inbox;
use crate::message::Route;
use crate::monitor::{Monitor, TICK};
use crate::{Message, Result, bytes, os};

/// A message of this size is large, and keeps the link's thread reading for a while.
const LARGE_BYTES: usize = 256 << 10;
const BUSY_FOR: Duration = Duration::from_secs(2);
const BUFFER_BYTES: usize = 16 << 10;
/// How soon a waiting thread tries again to become the reader.
const RETRY: Duration = Duration::from_millis(1);

/// The thread that holds the lock reads. It is `None` until the peer has connected.
type Link = Arc<Mutex<Option<Reader>>>;

pub(super) struct Inbound {
    monitor: Arc<Monitor>,
    inbox: Arc<Inbox<Message>>,
    links: Mutex<HashMap<Route, Link>>,
}

enum ReadOutcome {
    Delivered,
    /// Nothing has come.
    Idle,
    /// The inbox has no room for the next message.
    Held,
    /// The peer has closed the link between two messages, which is how a job ends.
    Closed,
}

impl Inbound {
    pub fn new(monitor: Arc<Monitor>, inbox: Arc<Inbox<Message>>) -> Self {
        Self { monitor, inbox, links: Mutex::default() }
    }

    fn link(&self, route: Route) -> Link {
        self.links.lock().entry(route).or_default().clone()
    }

    /// Makes a connection the link on `route`, unless the route has one already.
    pub fn attach(&self, route: Route, stream: TcpStream) -> Option<Link> {
        stream.set_nonblocking(true).ok().filter(|()| route.peer < self.monitor.settings.world_size)?;
        let link = self.link(route);
        link.lock().get_or_insert_with(|| Reader::new(self.monitor.clone(), route.peer, stream));
        Some(link)
    }

    /// Runs on the link's own thread, until the link closes or the job ends.
    pub fn serve(&self, route: Route, stream: TcpStream) {
        let Some(link) = self.attach(route, stream) else { return };
        while self.monitor.check().is_ok() {
            if let Some(reader) = link.try_lock().as_deref_mut().and_then(Option::as_mut) {
                while self.monitor.check().is_ok() {
                    let busy = reader.last_large.is_some_and(|last| last.elapsed() < BUSY_FOR);
                    match self.read_next(route, reader, if busy { TICK } else { Duration::ZERO }) {
                        Ok(ReadOutcome::Delivered) => {}
                        Ok(ReadOutcome::Idle) if busy => {}
                        Ok(ReadOutcome::Idle | ReadOutcome::Held) => break,
                        Ok(ReadOutcome::Closed) | Err(_) => return,
                    }
                }
            }
            std::thread::sleep(2 * TICK);
        }
    }

    pub fn try_receive(&self, route: Route, slot: &Receiver<Message>, max_wait: Duration) -> Result<Option<Message>> {
        if let Ok(message) = slot.try_recv() {
            return Ok(Some(message));
        }
        let link = self.link(route);
        let mut guard = link.try_lock();
        let Some(reader) = guard.as_deref_mut().and_then(Option::as_mut) else {
            drop(guard);
            return Ok(recv_within(slot, max_wait.min(RETRY)));
        };
        // The last reader may have filled the slot just before it released the lock.
        if slot.is_empty() && matches!(self.read_next(route, reader, max_wait)?, ReadOutcome::Closed) {
            return Err(connection_broke(&self.monitor, route.peer, "closed"));
        }
        Ok(slot.try_recv().ok())
    }

    /// Moves one message to the inbox, waiting up to `max_wait` for it to begin.
    fn read_next(&self, route: Route, reader: &mut Reader, max_wait: Duration) -> Result<ReadOutcome> {
        let header = match reader.held.take() {
            Some(header) => header,
            None => match reader.wait_for_frame(max_wait) {
                Some(outcome) => return Ok(outcome),
                None => reader.header().map_err(|error| self.monitor.blame(route.peer, &error.to_string()))?,
            },
        };
        if !self.inbox.admits(&self.monitor, route, &header)? {
            reader.held = Some(header);
            return Ok(ReadOutcome::Held);
        }
        let (tag, footprint) = (header.tag, header.footprint());
        let message = reader.message(header).map_err(|error| self.monitor.abort(&error.to_string()))?;
        self.inbox.deliver(route, tag, footprint, message);
        Ok(ReadOutcome::Delivered)
    }
}

/// Decodes frames. Small ones come through a buffer, several to a system call; large tensors are read in place.
pub(super) struct Reader {
    monitor: Arc<Monitor>,
    peer: usize,
    stream: TcpStream,
    buffer: Box<[u8]>,
    unread: std::ops::Range<usize>,
    /// The header of a message that the inbox had no room for. Its tensors are still unread.
    held: Option<Header>,
    last_large: Option<Instant>,
}

impl Reader {
    fn new(monitor: Arc<Monitor>, peer: usize, stream: TcpStream) -> Self {
        Self { monitor, peer, stream, buffer: vec![0; BUFFER_BYTES].into(), unread: 0..0, held: None, last_large: None }
    }

    /// Returns why no frame has begun, or `None` if one has.
    fn wait_for_frame(&mut self, max_wait: Duration) -> Option<ReadOutcome> {
        if !self.unread.is_empty() {
            return None;
        }
        if !max_wait.is_zero() && !os::readable(&self.stream, max_wait) {
            return Some(ReadOutcome::Idle);
        }
        match self.stream.read(&mut self.buffer) {
            Err(error) if is_transient(&error) => Some(ReadOutcome::Idle),
            Ok(0) | Err(_) => Some(ReadOutcome::Closed),
            Ok(count) => {
                self.unread = 0..count;
                None
            }
        }
    }

    /// Up to `most` bytes, and at least one.
    fn read_buffered(&mut self, most: usize) -> Result<&[u8]> {
        if self.unread.is_empty() {
            let (mut stream, buffer) = (&self.stream, &mut self.buffer);
            self.unread = 0..read_more(&self.monitor, self.peer, &self.stream, || stream.read(buffer))?;
        }
        let start = self.unread.start;
        self.unread.start += most.min(self.unread.len());
        Ok(&self.buffer[start..self.unread.start])
    }

    fn read_exactly(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count);
        while bytes.len() < count {
            bytes.extend(self.read_buffered(count - bytes.len())?);
        }
        Ok(bytes)
    }

    fn header(&mut self) -> Result<Header> {
        let length = self.read_exactly(4)?.iter().rev().fold(0, |length, &byte| length << 8 | usize::from(byte));
        require!(length <= MAX_HEADER_BYTES, "a header of {length} bytes is past the limit of {MAX_HEADER_BYTES}");
        Header::decode(&self.read_exactly(length)?)
    }

    fn message(&mut self, header: Header) -> Result<Message> {
        if header.payload_bytes() >= LARGE_BYTES {
            self.last_large = Some(Instant::now());
        }
        header.into_message(|meta| {
            bytes::build(meta, |rest| {
                if self.unread.is_empty() && rest.len() >= BUFFER_BYTES {
                    return read_more(&self.monitor, self.peer, &self.stream, || rest.read((&self.stream).into()))
                        .map(drop);
                }
                rest.put(self.read_buffered(rest.len())?);
                Ok(())
            })
        })
    }
}

/// Reads at least one more byte of a frame that has begun.
fn read_more(
    monitor: &Monitor,
    peer: usize,
    stream: &TcpStream,
    mut read: impl FnMut() -> io::Result<usize>,
) -> Result<usize> {
    let attempt = |max_wait| match os::readable(stream, max_wait).then(&mut read) {
        None => Ok(None),
        Some(Err(error)) if is_transient(&error) => Ok(None),
        Some(Err(error)) => Err(connection_broke(monitor, peer, error)),
        Some(Ok(0)) => Err(connection_broke(monitor, peer, "closed in the middle of a message")),
        Some(Ok(count)) => Ok(Some(count)),
    };
    monitor.wait(Some(peer), || format!("the rest of a message from rank {peer}"), attempt)
}
