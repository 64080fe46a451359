//! The sending end of a link. A frame is the header's length as a little-endian `u32`, the header, and the tensors.
//!
//! The caller writes what the socket has room for, which for a small message is all of it, in one system call. The
//! rest goes to the link's thread.

use std::io::{IoSlice, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::Tensor;
use crossbeam_channel::{Sender, unbounded};
use parking_lot::Mutex;

use super::{connection_broke, is_transient};
use crate::endpoint::{SendCompletion, SendGuard};
use crate::header::Header;
use crate::monitor::{Monitor, TICK};
use crate::{Message, Result, bytes, os};

struct Frame {
    head: Vec<u8>,
    message: Message,
    written: usize,
}

struct Socket {
    monitor: Arc<Monitor>,
    peer: usize,
    stream: TcpStream,
    /// Frames that the link's thread has not finished. While there are any, nobody else writes.
    backlog: AtomicUsize,
}

pub(super) struct Outbound {
    socket: Arc<Socket>,
    queue: Mutex<Sender<(Frame, SendGuard)>>,
}

impl Outbound {
    pub fn start(monitor: &Arc<Monitor>, peer: usize, stream: TcpStream) -> Result<Self> {
        let socket = Arc::new(Socket { monitor: monitor.clone(), peer, stream, backlog: AtomicUsize::new(0) });
        let (queue, frames) = unbounded::<(Frame, SendGuard)>();
        let writer = socket.clone();
        monitor.spawn("writer", move || {
            for (mut frame, _send_guard) in frames {
                if writer.finish(&mut frame).is_err() {
                    return;
                }
                writer.backlog.fetch_sub(1, Ordering::Release);
            }
        })?;
        Ok(Self { socket, queue: Mutex::new(queue) })
    }

    pub fn send(&self, header: &Header, message: Message) -> Result<SendCompletion> {
        let mut head = Vec::with_capacity(128);
        head.extend([0; 4]);
        header.encode(&mut head);
        let length = head.len() as u32 - 4;
        head[..4].copy_from_slice(&length.to_le_bytes());
        let mut frame = Frame { head, message: message.try_map(Tensor::contiguous)?, written: 0 };

        let queue = self.queue.lock();
        if self.socket.backlog.load(Ordering::Acquire) == 0 && self.socket.write(&mut frame)? {
            return Ok(SendCompletion::DONE);
        }
        let (send_guard, completion) = SendCompletion::pending();
        self.socket.backlog.fetch_add(1, Ordering::Relaxed);
        let _ = queue.send((frame, send_guard));
        Ok(completion)
    }
}

impl Socket {
    /// Writes once, straight from the tensors' memory, and returns whether the whole frame is written.
    fn write(&self, frame: &mut Frame) -> Result<bool> {
        let storages: Vec<_> = frame.message.tensors.iter().flatten().map(Tensor::storage_and_layout).collect();
        let mut parts = vec![IoSlice::new(&frame.head)];
        for (storage, layout) in &storages {
            parts.push(IoSlice::new(bytes::view(storage, layout)?));
        }
        let total: usize = parts.iter().map(|part| part.len()).sum();
        let mut rest = &mut parts[..];
        IoSlice::advance_slices(&mut rest, frame.written);
        match (&self.stream).write_vectored(rest) {
            Ok(count) => frame.written += count,
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(connection_broke(&self.monitor, self.peer, error)),
        }
        Ok(frame.written == total)
    }

    /// Has no deadline of its own: a send may stay unfinished for as long as no thread waits for it.
    fn finish(&self, frame: &mut Frame) -> Result<()> {
        while !(os::writable(&self.stream, TICK) && self.write(frame)?) {
            self.monitor.check()?;
        }
        Ok(())
    }
}
