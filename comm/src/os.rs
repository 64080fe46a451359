//! The few system calls that the standard library lacks.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

/// Waits up to `patience` until a read of `socket` would not block.
pub(crate) fn readable(socket: impl AsFd, patience: Duration) -> bool {
    poll(socket, libc::POLLIN, patience)
}

/// Waits up to `patience` until a write to `socket` would not block.
pub(crate) fn writable(socket: impl AsFd, patience: Duration) -> bool {
    poll(socket, libc::POLLOUT, patience)
}

fn poll(socket: impl AsFd, events: libc::c_short, patience: Duration) -> bool {
    let mut entry = libc::pollfd { fd: socket.as_fd().as_raw_fd(), events, revents: 0 };
    // SAFETY: `entry` is the one entry that the count promises.
    unsafe { libc::poll(&mut entry, 1, patience.as_micros().div_ceil(1000) as libc::c_int) > 0 }
}

/// Sets a variable that candle, CUDA or NCCL reads. They have no other way in.
pub(crate) fn set_variable(name: &str, value: &str) {
    if std::env::var_os(name).is_none_or(|old| old != value) {
        // SAFETY: Rust code reads the environment under a lock. `launch` calls this before it starts any thread, and
        // its documentation asks that no other thread be in C code that reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
}

/// Ends the process without its exit handlers, which could wait for the very thread or device that is stuck.
pub(crate) fn exit_now(last_words: impl std::fmt::Display) -> ! {
    let text = format!("{last_words}\n");
    // SAFETY: the pointer and length are those of `text`. Writing directly avoids a lock that a stuck rank may hold.
    unsafe {
        libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len());
        libc::_exit(1)
    }
}

/// Gives a worker a process group of its own and, on Linux, has it killed when the calling thread dies.
pub(crate) fn bind_to_launcher(command: &mut Command) {
    use std::os::unix::process::CommandExt;
    command.process_group(0);
    #[cfg(target_os = "linux")]
    {
        let launcher = std::process::id();
        let bind = move || {
            // SAFETY: this option takes a signal number and no pointer.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
            if std::os::unix::process::parent_id() == launcher { Ok(()) } else { Err(std::io::ErrorKind::Other.into()) }
        };
        // SAFETY: `bind` makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(bind) };
    }
}

/// Signals a worker and whatever it has started.
pub(crate) fn signal_group(worker: &Child, signal: libc::c_int) {
    // SAFETY: no memory is involved.
    unsafe { libc::killpg(worker.id() as libc::pid_t, signal) };
}

const STOP_SIGNALS: [libc::c_int; 2] = [libc::SIGINT, libc::SIGTERM];
static SIGNALS_SEEN: AtomicUsize = AtomicUsize::new(0);
/// How many traps are set, and the actions to restore after the last.
static TRAPS: Mutex<(usize, Vec<libc::sigaction>)> = Mutex::new((0, Vec::new()));

/// How many times SIGTERM or Ctrl-C came while the trap was set.
pub(crate) fn stop_signals() -> usize {
    SIGNALS_SEEN.load(Ordering::Relaxed)
}

/// Counts SIGTERM and Ctrl-C while it lives. Unlike signal-hook, it then gives the program its own handling back.
pub(crate) struct SignalTrap(());

impl SignalTrap {
    pub fn set() -> Self {
        extern "C" fn count(_signal: libc::c_int) {
            SIGNALS_SEEN.fetch_add(1, Ordering::Relaxed);
        }
        let mut traps = TRAPS.lock();
        if traps.0 == 0 {
            SIGNALS_SEEN.store(0, Ordering::Relaxed);
            // SAFETY: all zeros is a valid `sigaction`, and the handler only touches an atomic.
            let replace = |signal| unsafe {
                let [mut new, mut old]: [libc::sigaction; 2] = std::mem::zeroed();
                new.sa_sigaction = count as *const () as libc::sighandler_t;
                new.sa_flags = libc::SA_RESTART;
                libc::sigaction(signal, &new, &mut old);
                old
            };
            traps.1 = STOP_SIGNALS.map(replace).into();
        }
        traps.0 += 1;
        Self(())
    }
}

impl Drop for SignalTrap {
    fn drop(&mut self) {
        let mut traps = TRAPS.lock();
        traps.0 -= 1;
        if traps.0 == 0 {
            for (signal, old) in STOP_SIGNALS.into_iter().zip(&traps.1) {
                // SAFETY: `old` is what the system gave for this signal.
                unsafe { libc::sigaction(signal, old, std::ptr::null_mut()) };
            }
        }
    }
}
