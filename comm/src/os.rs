//! What the standard library lacks: polling a socket, signals, and process groups.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::AsFd;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, killpg, raise, sigaction};
use nix::unistd::Pid;
use parking_lot::Mutex;

/// Waits up to `max_wait` until a read of `socket` would not block.
pub(crate) fn readable(socket: impl AsFd, max_wait: Duration) -> bool {
    poll(socket, PollFlags::POLLIN, max_wait)
}

/// Waits up to `max_wait` until a write to `socket` would not block.
pub(crate) fn writable(socket: impl AsFd, max_wait: Duration) -> bool {
    poll(socket, PollFlags::POLLOUT, max_wait)
}

fn poll(socket: impl AsFd, events: PollFlags, max_wait: Duration) -> bool {
    // Rounded up to milliseconds, so that a short wait still blocks.
    let timeout = PollTimeout::try_from(max_wait.as_micros().div_ceil(1000)).unwrap_or(PollTimeout::MAX);
    nix::poll::poll(&mut [PollFd::new(socket.as_fd(), events)], timeout).is_ok_and(|ready| ready > 0)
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
    // Writing to the descriptor avoids the lock of `Stderr`, which a stuck rank may hold.
    let _ = nix::unistd::write(std::io::stderr(), format!("{message}\n").as_bytes());
    // SAFETY: `_exit` takes no pointer and runs no code of the process. nix has no wrapper for it.
    unsafe { nix::libc::_exit(1) }
}

/// Gives a worker a process group of its own and, on Linux, has it killed when the calling thread dies.
pub(crate) fn bind_to_launcher(command: &mut Command) {
    use std::os::unix::process::CommandExt;
    command.process_group(0);
    #[cfg(target_os = "linux")]
    {
        let launcher = std::process::id();
        let bind = move || {
            let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
            // If the launcher died before that call, no signal will come.
            if std::os::unix::process::parent_id() == launcher { Ok(()) } else { Err(std::io::ErrorKind::Other.into()) }
        };
        // SAFETY: `bind` makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(bind) };
    }
}

/// Signals a worker and whatever it has started, if any of them still runs.
pub(crate) fn signal_group(worker: &Child, signal: Signal) {
    let _ = killpg(Pid::from_raw(worker.id().cast_signed()), signal);
}

const STOP_SIGNALS: [Signal; 2] = [Signal::SIGINT, Signal::SIGTERM];
/// A closed terminal's signal, and schedulers' warnings. They often come twice, or with SIGTERM, so they are not counted.
const NOTICES: [Signal; 4] = [Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGXCPU];
static NOTICE_SEEN: AtomicBool = AtomicBool::new(false);
static SIGNALS_SEEN: AtomicUsize = AtomicUsize::new(0);
static STOP_HANDLERS: Mutex<StopHandlers> = Mutex::new(StopHandlers { count: 0, actions: Vec::new() });

/// A process has one action for each signal, so all its [`StopHandler`]s share them.
struct StopHandlers {
    count: usize,
    actions: Vec<InstalledAction>,
}

/// How many times SIGTERM or Ctrl-C came while a [`StopHandler`] existed.
pub(crate) fn stop_signals() -> usize {
    SIGNALS_SEEN.load(Ordering::Relaxed)
}

/// Whether any signal that asks to stop came while a [`StopHandler`] existed.
pub(crate) fn is_asked_to_stop() -> bool {
    stop_signals() > 0 || NOTICE_SEEN.load(Ordering::Relaxed)
}

/// Catches the signals that ask to stop until it is dropped. Unlike signal-hook, it then restores the program's own
/// handling. A notice that is ignored, as under `nohup`, or that the program handles, is left alone.
pub(crate) struct StopHandler(());

impl StopHandler {
    pub fn install() -> Self {
        extern "C" fn count(_signal: c_int) {
            SIGNALS_SEEN.fetch_add(1, Ordering::Relaxed);
        }
        extern "C" fn set_seen(_signal: c_int) {
            NOTICE_SEEN.store(true, Ordering::Relaxed);
        }
        extern "C" fn pass(_signal: c_int) {}
        let mut handlers = STOP_HANDLERS.lock();
        if handlers.count == 0 {
            NOTICE_SEEN.store(false, Ordering::Relaxed);
            SIGNALS_SEEN.store(0, Ordering::Relaxed);
            handlers.actions = STOP_SIGNALS.map(|signal| InstalledAction::new(signal, count)).into();
            let fatal = NOTICES.into_iter().filter(|&signal| has_default_action(signal));
            handlers.actions.extend(fatal.map(|signal| InstalledAction::new(signal, set_seen)));
            // A write past `ulimit -f` then fails as on a full disk, and does not end the job.
            let too_large = Some(Signal::SIGXFSZ).filter(|&signal| has_default_action(signal));
            handlers.actions.extend(too_large.map(|signal| InstalledAction::new(signal, pass)));
        }
        handlers.count += 1;
        Self(())
    }
}

impl Drop for StopHandler {
    fn drop(&mut self) {
        let mut handlers = STOP_HANDLERS.lock();
        handlers.count -= 1;
        if handlers.count == 0 {
            handlers.actions.clear();
        }
    }
}

fn has_default_action(signal: Signal) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it in. nix cannot ask
    // without setting one.
    unsafe {
        let mut action: nix::libc::sigaction = std::mem::zeroed();
        nix::libc::sigaction(signal as c_int, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == nix::libc::SIG_DFL
    }
}

static TERMINATION_SEEN: AtomicBool = AtomicBool::new(false);

/// Holds SIGTERM back until it is dropped.
pub(crate) struct DelayedTermination(Option<InstalledAction>);

impl DelayedTermination {
    /// `None` if the program ignores or handles it.
    pub fn install() -> Option<Self> {
        extern "C" fn set_seen(_signal: c_int) {
            TERMINATION_SEEN.store(true, Ordering::Relaxed);
        }
        has_default_action(Signal::SIGTERM).then(|| Self(Some(InstalledAction::new(Signal::SIGTERM, set_seen))))
    }

    pub fn is_pending(&self) -> bool {
        TERMINATION_SEEN.load(Ordering::Relaxed)
    }
}

impl Drop for DelayedTermination {
    fn drop(&mut self) {
        drop(self.0.take());
        if self.is_pending() {
            let _ = raise(Signal::SIGTERM);
        }
    }
}

static SUSPEND_SEEN: AtomicBool = AtomicBool::new(false);

/// Catches Ctrl-Z until it is dropped, so that a launcher can suspend its workers before itself.
pub(crate) struct SuspendHandler {
    _action: InstalledAction,
}

impl SuspendHandler {
    pub fn install() -> Self {
        extern "C" fn set_seen(_signal: c_int) {
            SUSPEND_SEEN.store(true, Ordering::Relaxed);
        }
        Self { _action: InstalledAction::new(Signal::SIGTSTP, set_seen) }
    }

    /// Whether Ctrl-Z came since the last call.
    pub fn take(&self) -> bool {
        SUSPEND_SEEN.swap(false, Ordering::Relaxed)
    }
}

/// Suspends this process, and returns when it is continued.
pub(crate) fn suspend() {
    let _ = raise(Signal::SIGSTOP);
}

/// Handles a signal until it is dropped, and then restores the earlier action.
struct InstalledAction {
    signal: Signal,
    /// `None` if the system refused the new action, which leaves nothing to restore.
    earlier: Option<SigAction>,
}

impl InstalledAction {
    fn new(signal: Signal, handler: extern "C" fn(c_int)) -> Self {
        let action = SigAction::new(SigHandler::Handler(handler), SaFlags::SA_RESTART, SigSet::empty());
        // SAFETY: this module's handlers only touch an atomic, and the earlier handler is never read or called here.
        let earlier = unsafe { sigaction(signal, &action) }.ok();
        Self { signal, earlier }
    }
}

impl Drop for InstalledAction {
    fn drop(&mut self) {
        if let Some(earlier) = &self.earlier {
            // SAFETY: `earlier` is what the system gave for this signal.
            let _ = unsafe { sigaction(self.signal, earlier) };
        }
    }
}
