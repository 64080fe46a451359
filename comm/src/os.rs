//! The few system calls that the standard library lacks.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

/// Waits up to `max_wait` until a read of `socket` would not block.
pub(crate) fn readable(socket: impl AsFd, max_wait: Duration) -> bool {
    poll(socket, libc::POLLIN, max_wait)
}

/// Waits up to `max_wait` until a write to `socket` would not block.
pub(crate) fn writable(socket: impl AsFd, max_wait: Duration) -> bool {
    poll(socket, libc::POLLOUT, max_wait)
}

fn poll(socket: impl AsFd, events: libc::c_short, max_wait: Duration) -> bool {
    let mut entry = libc::pollfd { fd: socket.as_fd().as_raw_fd(), events, revents: 0 };
    // SAFETY: `entry` is the one entry that the count promises.
    unsafe { libc::poll(&mut entry, 1, max_wait.as_micros().div_ceil(1000) as libc::c_int) > 0 }
}

/// Sets variables that candle, CUDA or NCCL read, since they cannot be configured otherwise. Returns false, with
/// nothing set, if another thread could be reading the environment.
pub(crate) fn set_variables(variables: &[(&str, String)]) -> bool {
    if variables.is_empty() {
        return true;
    }
    let is_alone = || std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    // A thread that has just been joined is still listed for a moment.
    let is_alone_soon = (0..10).any(|_| {
        is_alone() || {
            std::thread::sleep(Duration::from_millis(1));
            false
        }
    });
    if is_alone_soon {
        // SAFETY: this is the process's only thread, and it starts no other here.
        variables.iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
    }
    is_alone_soon
}

/// Ends the process without its exit handlers, which could wait for the very thread or device that is stuck.
pub(crate) fn exit_now(message: impl std::fmt::Display) -> ! {
    let text = format!("{message}\n");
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
/// How many [`StopHandler`]s exist, and the signal actions that they share.
static STOP_HANDLERS: Mutex<(usize, Vec<Handler>)> = Mutex::new((0, Vec::new()));

/// How many times SIGTERM or Ctrl-C came while a [`StopHandler`] existed.
pub(crate) fn stop_signals() -> usize {
    SIGNALS_SEEN.load(Ordering::Relaxed)
}

/// Counts SIGTERM and Ctrl-C while it lives. Unlike signal-hook, it then gives the program its own handling back.
pub(crate) struct StopHandler(());

impl StopHandler {
    pub fn install() -> Self {
        extern "C" fn count(_signal: libc::c_int) {
            SIGNALS_SEEN.fetch_add(1, Ordering::Relaxed);
        }
        let mut handlers = STOP_HANDLERS.lock();
        if handlers.0 == 0 {
            SIGNALS_SEEN.store(0, Ordering::Relaxed);
            handlers.1 = STOP_SIGNALS.map(|signal| Handler::install(signal, count)).into();
        }
        handlers.0 += 1;
        Self(())
    }
}

impl Drop for StopHandler {
    fn drop(&mut self) {
        let mut handlers = STOP_HANDLERS.lock();
        handlers.0 -= 1;
        if handlers.0 == 0 {
            handlers.1.clear();
        }
    }
}

static SUSPEND_SEEN: AtomicBool = AtomicBool::new(false);

/// Notes Ctrl-Z while it lives, so that a launcher can suspend its workers before itself.
pub(crate) struct SuspendHandler {
    _handler: Handler,
}

impl SuspendHandler {
    pub fn install() -> Self {
        extern "C" fn note(_signal: libc::c_int) {
            SUSPEND_SEEN.store(true, Ordering::Relaxed);
        }
        Self { _handler: Handler::install(libc::SIGTSTP, note) }
    }

    /// Whether Ctrl-Z came since the last call.
    pub fn take(&self) -> bool {
        SUSPEND_SEEN.swap(false, Ordering::Relaxed)
    }
}

/// Suspends this process, and returns when it is continued.
pub(crate) fn suspend() {
    // SAFETY: no memory is involved.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Handles a signal until it is dropped, and then restores the earlier action.
struct Handler {
    signal: libc::c_int,
    earlier: libc::sigaction,
}

impl Handler {
    fn install(signal: libc::c_int, handler: extern "C" fn(libc::c_int)) -> Self {
        // SAFETY: all zeros is a valid `sigaction`, and this module's handlers only touch an atomic.
        unsafe {
            let [mut new, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
            new.sa_sigaction = handler as *const () as libc::sighandler_t;
            new.sa_flags = libc::SA_RESTART;
            libc::sigaction(signal, &new, &mut earlier);
            Self { signal, earlier }
        }
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        // SAFETY: `earlier` is what the system gave for this signal.
        unsafe { libc::sigaction(self.signal, &self.earlier, std::ptr::null_mut()) };
    }
}
