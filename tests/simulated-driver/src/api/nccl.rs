//! NCCL, as strict as the real one.
//!
//! Communicators are non-blocking, so a call reaches its stream only when its state is next polled, and the first not
//! until the peers have made theirs. The calls that reach it together, as those of a group do, are one launch.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::Out;
use crate::floats::Format;
use crate::machine::{Access, CURRENT_DEVICE, IS_WATCHDOG, Watched, machine};
use crate::network::{Element, Member};
use crate::settings::{SETTINGS, is_set, only_counts};
use crate::{say, violation};

const SUCCESS: c_int = 0;
const REMOTE_ERROR: c_int = 6;
const IN_PROGRESS: c_int = 7;
/// The real NCCL picks an algorithm by the size. Here an all-reduce below this takes the tree, and all else the ring.
const TREE_BYTES: usize = 4096;

/// Under `NCCL_LAUNCH_ORDER_IMPLICIT` a launch waits for the one before it on any of the device's communicators: for
/// its start, or before this version of CUDA for its end.
const CUDA_WITH_OVERLAP: i32 = 12030;

/// An abort is slow on real GPUs, and a rank must not be given up on meanwhile.
const ABORT_TIME: Duration = Duration::from_millis(900);

thread_local! {
    static GROUP_DEPTH: Cell<usize> = const { Cell::new(0) };
    static GROUP_ABORTS: Cell<bool> = const { Cell::new(false) };
}
static COMMUNICATORS: Mutex<BTreeMap<usize, Communicator>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Transfer { sender: usize },
    Broadcast { root: usize },
    AllReduce,
    Reduce { root: usize },
    ReduceScatter,
    AllGather,
}

struct Operation {
    kind: Kind,
    element: Element,
    /// Of one shard, where there are shards.
    bytes: usize,
    from: Option<u64>,
    to: Option<u64>,
}

/// What a communicator shares with its stream.
struct Shared {
    member: Member,
    is_broken: AtomicBool,
    unfinished: AtomicUsize,
}

struct Communicator {
    shared: Arc<Shared>,
    device: usize,
    thread: ThreadId,
    stream: Option<usize>,
    /// What waits for the peers, and tells whether they came.
    connecting: Option<JoinHandle<bool>>,
    algorithms: BTreeSet<&'static str>,
    unlaunched: Vec<(Operation, Access)>,
    is_finalized: bool,
}

fn communicator(handle: usize) -> MappedMutexGuard<'static, Communicator> {
    MutexGuard::map(COMMUNICATORS.lock(), |all| match all.get_mut(&handle) {
        None => violation("a communicator is used after its end"),
        Some(found) if found.thread != thread::current().id() => violation("two threads call NCCL for one rank"),
        Some(found) => found,
    })
}

/// Ends a communicator, and the operations that wait on it.
fn remove(handle: usize, call: &str) -> Communicator {
    drop(communicator(handle));
    let removed = COMMUNICATORS.lock().remove(&handle).expect("it was just found");
    removed.shared.member.close();
    let mut machine = machine();
    machine.note(0, call, handle);
    removed.unlaunched.iter().for_each(|(_, access)| machine.stream(access.stamp.stream).unlaunched -= 1);
    removed
}

pub fn break_network(device: usize) {
    for communicator in COMMUNICATORS.lock().values().filter(|communicator| communicator.device == device) {
        communicator.shared.is_broken.store(true, Ordering::Relaxed);
    }
}

impl Operation {
    fn new(kind: Kind, count: usize, data_type: c_int, from: Option<u64>, to: Option<u64>) -> Self {
        let element = match data_type {
            0 | 1 => Element::Integer(1),
            2 | 3 => Element::Integer(4),
            4 | 5 => Element::Integer(8),
            6 => Element::Float(Format::F16),
            7 => Element::Float(Format::F32),
            8 => Element::Float(Format::F64),
            9 => Element::Float(Format::Bf16),
            _ => violation(format_args!("the NCCL data type {data_type} is not simulated")),
        };
        Self { kind, element, bytes: count * element.bytes(), from, to }
    }

    /// What the member at `position` sends, if all are in a ring.
    fn sent_bytes(&self, size: usize, position: usize) -> usize {
        match self.kind {
            Kind::Transfer { sender } => usize::from(sender == position) * self.bytes,
            Kind::Broadcast { root } => usize::from((position + 1) % size != root) * self.bytes,
            Kind::Reduce { root } => usize::from(position != root) * self.bytes,
            Kind::AllReduce => 2 * (size - 1) * self.bytes / size,
            Kind::ReduceScatter | Kind::AllGather => (size - 1) * self.bytes,
        }
    }

    fn run(&self, shared: &Shared, access: &Access) {
        let Self { kind, element, bytes, .. } = *self;
        let [from, to] = [self.from, self.to].map(|address| address.filter(|_| !only_counts()));
        if shared.is_broken.load(Ordering::Relaxed) {
            return shared.member.wait_until_closed();
        }
        let Member { size, position, .. } = shared.member;
        let term = from.map(|from| match kind {
            Kind::ReduceScatter => access.read(from, size * bytes),
            Kind::AllGather => {
                [vec![0; position * bytes], access.read(from, bytes), vec![0; (size - 1 - position) * bytes]].concat()
            }
            _ => access.read(from, bytes),
        });
        let description = format!("{kind:?} of {bytes} bytes as {element:?}");
        // A gather is a sum with zeros, of bytes so that no bit changes.
        let element = if kind == Kind::AllGather { Element::Integer(1) } else { element };
        if let (Some(result), Some(to)) = (shared.member.exchange(&description, term, element), to) {
            let own =
                if kind == Kind::ReduceScatter { position * bytes..(position + 1) * bytes } else { 0..result.len() };
            access.write(to, &result[own]);
        }
        shared.unfinished.fetch_sub(1, Ordering::Release);
    }
}

impl Communicator {
    fn call(&mut self, handle: usize, name: &'static str, operation: Operation, stream: usize) {
        let Operation { kind, bytes, from, .. } = operation;
        let (mut machine, Member { size, position, .. }) = (machine(), &self.shared.member);
        let access = machine.begin(stream, name, format_args!("{bytes} bytes on {handle}"));
        if self.device != access.device {
            violation(format_args!("wrong device: a communicator of device {} is given another's stream", self.device));
        }
        if self.stream.replace(stream).is_some_and(|before| before != stream)
            || self.connecting.is_some() && self.algorithms.is_empty()
        {
            violation("a communicator is used on a second stream, or before it is ready");
        }
        let algorithm = match kind {
            Kind::Transfer { sender } if *size != 2 || (sender == *position) != from.is_some() => {
                violation("a transfer is not with the other rank of a communicator of two")
            }
            Kind::Transfer { .. } => "peer",
            _ if bytes == 0 => return,
            _ if is_set("NCCL_RUNTIME_CONNECT", "0") => "all",
            Kind::AllReduce if bytes < TREE_BYTES => "tree",
            _ => "ring",
        };
        if self.algorithms.is_empty() {
            let shared = self.shared.clone();
            let meet = move || shared.member.exchange("the first call", None, Element::Integer(1)).is_some();
            self.connecting = Some(thread::spawn(meet));
        }
        if self.algorithms.insert(algorithm) && self.algorithms.len() > 1 {
            say(format_args!("the {algorithm} of a collective connects late, after its communicator's first call"));
        }
        machine.devices[self.device].totals.nccl_bytes += operation.sent_bytes(*size, *position);
        machine.stream(stream).unlaunched += 1;
        self.unlaunched.push((operation, access));
    }

    /// Puts the calls on their stream if it can, and returns the communicator's state.
    fn poll(&mut self) -> c_int {
        if GROUP_DEPTH.get() > 0 || self.connecting.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return IN_PROGRESS;
        }
        if self.connecting.take().is_some_and(|thread| !thread.join().unwrap_or(false)) {
            self.shared.is_broken.store(true, Ordering::Relaxed);
        }
        if self.shared.is_broken.load(Ordering::Relaxed) {
            return REMOTE_ERROR;
        }
        if let Some(stream) = self.stream.filter(|_| !self.unlaunched.is_empty()) {
            self.launch(stream);
        }
        SUCCESS
    }

    fn launch(&mut self, stream: usize) {
        let (mut machine, shared, operations) = (machine(), self.shared.clone(), std::mem::take(&mut self.unlaunched));
        shared.unfinished.fetch_add(operations.len(), Ordering::Relaxed);
        let next_turn = Arc::new(Watched::default());
        let turn = machine.devices[self.device].nccl_turn.replace(next_turn.clone());
        let (turn, stream) = (turn.filter(|_| is_set("NCCL_LAUNCH_ORDER_IMPLICIT", "1")), machine.stream(stream));
        stream.unlaunched -= operations.len();
        stream.queue(move || {
            turn.iter().for_each(|turn| turn.wait_until(|has_come| has_come));
            next_turn.set(SETTINGS.cuda_version >= CUDA_WITH_OVERLAP);
            operations.iter().for_each(|(operation, access)| operation.run(&shared, access));
            next_turn.set(true);
        });
    }
}

#[repr(C)]
struct UniqueId([[u8; 16]; 8]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
}

fn expect_sum(reduction: c_int) {
    if reduction != 0 {
        violation(format_args!("the NCCL reduction {reduction} is not simulated: only the sum is"));
    }
}

/// A shard that lies within the whole must be at its member's place.
fn check_in_place(shard: u64, whole: u64, bytes: usize, member: &Member) {
    let [own, end] = [member.position, member.size].map(|at| whole + (at * bytes) as u64);
    if shard + bytes as u64 > whole && shard < end && shard != own {
        violation("a collective's buffers overlap, but not as those of one in place do");
    }
}

calls! {
    fn ncclGetVersion(version: Out<c_int>) { version.write(SETTINGS.nccl_version) }
    fn ncclGetUniqueId(id: Out<UniqueId>) { id.write(UniqueId(rand::random())) }
    fn ncclGroupStart() { GROUP_DEPTH.set(GROUP_DEPTH.get() + 1) }
    fn ncclGroupEnd() {
        GROUP_DEPTH.set(GROUP_DEPTH.get().checked_sub(1).unwrap_or_else(|| violation("there is no group to end")));
        if GROUP_ABORTS.take() {
            thread::sleep(ABORT_TIME);
        }
    }
    fn ncclCommInitRankConfig(out: Out<usize>, size: c_int, id: UniqueId, position: c_int, config: &Config) {
        if config.magic != 0xcafe_beef || config.blocking != 0 {
            violation("a communicator is not non-blocking, so it cannot be aborted");
        }
        IS_WATCHDOG.set(true);
        // Like the CUDA runtime, NCCL takes device 0 on a thread that has none.
        CURRENT_DEVICE.set(CURRENT_DEVICE.get().or(Some(0)));
        let handle = *out.write(machine().new_handle());
        // Each of its thread blocks takes a whole multiprocessor. With no limit, NCCL takes up to 32.
        let most_blocks = if config.max_ctas > 0 { config.max_ctas } else { 32 };
        let device = machine().note(0, "communicator", format_args!("{most_blocks} blocks for {handle}"));
        let has_nvls = SETTINGS.compute_capability == 90 && !is_set("NCCL_NVLS_ENABLE", "0");
        let member = Member::new(size as usize, position as usize, has_nvls);
        let shared = Arc::new(Shared { member, is_broken: false.into(), unfinished: 0.into() });
        let (joining, identity) = (shared.clone(), format!("{device} {:?}", std::env::var_os("NCCL_HOSTID")));
        let connect = move || joining.member.connect(u128::from_le_bytes(id.0[0]), &identity).is_ok();
        let (thread, connecting) = (thread::current().id(), Some(thread::spawn(connect)));
        let (stream, algorithms, unlaunched, is_finalized) = Default::default();
        let new = Communicator { shared, device, thread, stream, connecting, algorithms, unlaunched, is_finalized };
        COMMUNICATORS.lock().insert(handle, new)
    }
    fn ncclCommCuDevice(handle: usize, ordinal: Out<c_int>) {
        let device = communicator(handle).device;
        ordinal.write(machine().visible.iter().position(|&visible| visible == device).unwrap_or(0) as c_int)
    }
    fn ncclCommGetAsyncError(handle: usize, state: Out<c_int>) { state.write(communicator(handle).poll()) }
    fn ncclSend(from: u64, count: usize, data_type: c_int, peer: c_int, handle: usize, stream: usize) {
        let sender = peer as usize ^ 1;
        let operation = Operation::new(Kind::Transfer { sender }, count, data_type, Some(from), None);
        communicator(handle).call(handle, "send", operation, stream)
    }
    fn ncclRecv(to: u64, count: usize, data_type: c_int, peer: c_int, handle: usize, stream: usize) {
        let operation = Operation::new(Kind::Transfer { sender: peer as usize }, count, data_type, None, Some(to));
        communicator(handle).call(handle, "receive", operation, stream)
    }
    fn ncclBroadcast(from: u64, to: u64, count: usize, data_type: c_int, root: c_int, handle: usize, stream: usize) {
        let (mut communicator, root) = (communicator(handle), root as usize);
        let is_root = communicator.shared.member.position == root;
        let (from, to) = (is_root.then_some(from), (!is_root || to != from).then_some(to));
        let operation = Operation::new(Kind::Broadcast { root }, count, data_type, from, to);
        communicator.call(handle, "broadcast", operation, stream)
    }
    fn ncclAllReduce(
        from: u64, to: u64, count: usize, data_type: c_int, reduction: c_int, handle: usize, stream: usize
    ) {
        expect_sum(reduction);
        let operation = Operation::new(Kind::AllReduce, count, data_type, Some(from), Some(to));
        communicator(handle).call(handle, "all-reduce", operation, stream)
    }
    fn ncclReduce(
        from: u64, to: u64, count: usize, data_type: c_int, reduction: c_int, root: c_int, handle: usize, stream: usize
    ) {
        expect_sum(reduction);
        let (mut communicator, root) = (communicator(handle), root as usize);
        let to = (communicator.shared.member.position == root).then_some(to);
        communicator.call(handle, "reduce", Operation::new(Kind::Reduce { root }, count, data_type, Some(from), to), stream)
    }
    fn ncclReduceScatter(
        from: u64, to: u64, count: usize, data_type: c_int, reduction: c_int, handle: usize, stream: usize
    ) {
        expect_sum(reduction);
        let operation = Operation::new(Kind::ReduceScatter, count, data_type, Some(from), Some(to));
        check_in_place(to, from, operation.bytes, &communicator(handle).shared.member);
        communicator(handle).call(handle, "reduce-scatter", operation, stream)
    }
    fn ncclAllGather(from: u64, to: u64, count: usize, data_type: c_int, handle: usize, stream: usize) {
        let operation = Operation::new(Kind::AllGather, count, data_type, Some(from), Some(to));
        check_in_place(from, to, operation.bytes, &communicator(handle).shared.member);
        communicator(handle).call(handle, "all-gather", operation, stream)
    }
    fn ncclCommFinalize(handle: usize) {
        let mut communicator = communicator(handle);
        if communicator.shared.unfinished.load(Ordering::Acquire) > 0 {
            violation("a communicator is finalized with an operation under way, which may never end");
        }
        communicator.is_finalized = true
    }
    fn ncclCommDestroy(handle: usize) {
        if !remove(handle, "destroy").is_finalized {
            violation("a communicator is destroyed without being finalized");
        }
    }
    fn ncclCommAbort(handle: usize) {
        if GROUP_DEPTH.get() == 0 {
            violation("a communicator is aborted outside a group, which can hang");
        }
        GROUP_ABORTS.set(true);
        remove(handle, "abort")
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString() -> *const c_char {
    c"the simulated network is broken".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError() -> *const c_char {
    c"".as_ptr()
}
