//! NCCL, as strict as the real one.
//!
//! There are no tags: the n-th operation of one rank meets the n-th of the others, and none ends before all have
//! reached it. Communicators are non-blocking, so a call reaches its stream only when its state is next polled, and the
//! first not until the peers have made theirs.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_char, c_int};
use std::thread::{self, ThreadId};

use crate::cuda::{Out, calls};
use crate::machine::{CURRENT_DEVICE, Machine, Use, Work, violation, with};

const SUCCESS: c_int = 0;
const REMOTE_ERROR: c_int = 6;
const IN_PROGRESS: c_int = 7;
pub const F32: c_int = 7;
/// The bytes in an element of each `ncclDataType_t`.
const WIDTHS: [usize; 10] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2];

thread_local!(static GROUP_DEPTH: Cell<usize> = const { Cell::new(0) });

#[derive(Clone, Copy, PartialEq, Debug)]
enum Kind {
    /// From the rank at this position.
    Transfer(usize),
    Broadcast(usize),
    AllReduce,
}

#[derive(Clone, Copy)]
struct Operation {
    kind: Kind,
    element: c_int,
    bytes: usize,
    from: Option<usize>,
    to: Option<usize>,
    stream: usize,
}

#[derive(PartialEq)]
enum State {
    Open,
    Broken,
    Finalized,
    Gone,
}

struct Comm {
    id: usize,
    size: usize,
    position: usize,
    device: usize,
    thread: ThreadId,
    state: State,
    calls: usize,
    unlaunched: Vec<Operation>,
    launched: VecDeque<Operation>,
    /// Whether the stream has reached the first of `launched`, and whether that has been carried out.
    arrived: bool,
    served: bool,
}

#[derive(Default)]
pub struct Nccl {
    comms: BTreeMap<usize, Comm>,
    /// For each unique id, the communicator at each position.
    members: BTreeMap<usize, BTreeMap<usize, usize>>,
}

impl Nccl {
    pub fn break_network(&mut self, device: usize) {
        let open = self.comms.values_mut().filter(|comm| comm.device == device && comm.state == State::Open);
        open.for_each(|comm| comm.state = State::Broken);
    }

    fn comm(&mut self, handle: usize) -> &mut Comm {
        let comm = self.comms.get_mut(&handle).filter(|comm| comm.state != State::Gone);
        let comm = comm.unwrap_or_else(|| violation("a communicator is used after its end"));
        if comm.thread != thread::current().id() {
            violation("two threads call NCCL for one rank");
        }
        comm
    }
}

#[repr(C)]
struct UniqueId([usize; 16]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

calls! {
    fn ncclGetUniqueId(id: Out<[u8; 8]>) { id.write(with(Machine::new_handle).to_ne_bytes()) }
    fn ncclGroupStart() { GROUP_DEPTH.set(GROUP_DEPTH.get() + 1) }
    fn ncclGroupEnd() {
        GROUP_DEPTH.set(GROUP_DEPTH.get().checked_sub(1).unwrap_or_else(|| violation("there is no group to end")))
    }
    fn ncclCommInitRankConfig(out: Out<usize>, size: c_int, id: UniqueId, position: c_int, config: &Config) {
        if config.magic != 0xcafe_beef || config.blocking != 0 {
            violation("a communicator is not non-blocking, so it cannot be aborted");
        }
        // Like the CUDA runtime, NCCL takes device 0 on a thread that has none.
        CURRENT_DEVICE.set(CURRENT_DEVICE.get().or(Some(0)));
        with(|machine| {
            let (handle, id, position) = (*out.write(machine.new_handle()), id.0[0], position as usize);
            let device = machine.note(0, "communicator", handle);
            let Nccl { comms, members } = &mut machine.nccl;
            if members.entry(id).or_default().values().any(|other| comms[other].device == device) {
                violation(format!("wrong device: two ranks of a communicator are on device {device}"));
            }
            members.entry(id).or_default().insert(position, handle);
            let (size, thread, state) = (size as usize, thread::current().id(), State::Open);
            let (unlaunched, launched) = Default::default();
            let comm = Comm {
                id, size, position, device, thread, state, calls: 0, unlaunched, launched, arrived: false, served: false
            };
            comms.insert(handle, comm)
        })
    }
    fn ncclCommCuDevice(comm: usize, ordinal: Out<c_int>) {
        ordinal.write(with(|machine| if machine.own_device_only { 0 } else { machine.nccl.comm(comm).device as c_int }))
    }
    fn ncclCommGetAsyncError(comm: usize, state: Out<c_int>) { state.write(with(|machine| machine.launch(comm))) }
    fn ncclSend(from: usize, count: usize, element: c_int, peer: c_int, comm: usize, stream: usize) {
        call(comm, "send", Kind::Transfer((peer ^ 1) as usize), element, count, Some(from), None, stream)
    }
    fn ncclRecv(to: usize, count: usize, element: c_int, peer: c_int, comm: usize, stream: usize) {
        call(comm, "receive", Kind::Transfer(peer as usize), element, count, None, Some(to), stream)
    }
    fn ncclBroadcast(from: usize, to: usize, count: usize, element: c_int, root: c_int, comm: usize, stream: usize) {
        let is_root = with(|machine| machine.nccl.comm(comm).position == root as usize);
        let (from, to) = (is_root.then_some(from), (!is_root || to != from).then_some(to));
        call(comm, "broadcast", Kind::Broadcast(root as usize), element, count, from, to, stream)
    }
    fn ncclAllReduce(from: usize, to: usize, count: usize, element: c_int, _: c_int, comm: usize, stream: usize) {
        call(comm, "all-reduce", Kind::AllReduce, element, count, Some(from), Some(to), stream)
    }
    fn ncclCommFinalize(handle: usize) {
        with(|machine| {
            let comm = machine.nccl.comm(handle);
            if !comm.launched.is_empty() {
                violation("a communicator is finalized with an operation under way, which may never end");
            }
            comm.state = State::Finalized;
        })
    }
    fn ncclCommDestroy(handle: usize) {
        with(|machine| {
            machine.note(0, "destroy", handle);
            if std::mem::replace(&mut machine.nccl.comm(handle).state, State::Gone) != State::Finalized {
                violation("a communicator is destroyed without being finalized");
            }
        })
    }
    fn ncclCommAbort(handle: usize) {
        if GROUP_DEPTH.get() == 0 {
            violation("a communicator is aborted outside a group, which can hang");
        }
        with(|machine| {
            machine.note(0, "abort", handle);
            let comm = machine.nccl.comm(handle);
            comm.state = State::Gone;
            for operation in std::mem::take(&mut comm.unlaunched) {
                machine.streams.get_mut(&operation.stream).unwrap().unlaunched -= 1;
            }
        })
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

fn call(
    handle: usize,
    name: &str,
    kind: Kind,
    element: c_int,
    count: usize,
    from: Option<usize>,
    to: Option<usize>,
    stream: usize,
) {
    let bytes = count * WIDTHS[element as usize];
    with(|machine| {
        machine.begin(stream, name, format_args!("{bytes} bytes on {handle}"));
        let comm = machine.nccl.comm(handle);
        if comm.device != machine.streams[&stream].device {
            violation(format!("wrong device: a communicator of device {} is given another's stream", comm.device));
        }
        if let Kind::Transfer(sender) = kind
            && (comm.size != 2 || (sender == comm.position) != from.is_some())
        {
            violation("a transfer is not with the other rank of a communicator of two");
        }
        if count == 0 && !matches!(kind, Kind::Transfer(_)) {
            return;
        }
        comm.calls += 1;
        comm.unlaunched.push(Operation { kind, element, bytes, from, to, stream });
        machine.streams.get_mut(&stream).unwrap().unlaunched += 1;
        from.into_iter().for_each(|from| machine.touch(stream, from, bytes, Use::Read));
        to.into_iter().for_each(|to| machine.touch(stream, to, bytes, Use::Write));
    });
}

impl Machine {
    /// Puts a communicator's calls on their streams if it can, and returns its state.
    fn launch(&mut self, handle: usize) -> c_int {
        let comm = self.nccl.comm(handle);
        let (id, size, calls) = (comm.id, comm.size, comm.calls);
        if comm.state == State::Broken {
            return REMOTE_ERROR;
        }
        let members = &self.nccl.members[&id];
        let peers_called = calls == 0 || members.values().all(|member| self.nccl.comms[member].calls > 0);
        if members.len() < size || !peers_called || GROUP_DEPTH.get() > 0 {
            return IN_PROGRESS;
        }
        for operation in std::mem::take(&mut self.nccl.comm(handle).unlaunched) {
            self.nccl.comm(handle).launched.push_back(operation);
            self.streams.get_mut(&operation.stream).unwrap().unlaunched -= 1;
            self.queue(operation.stream, Work::Nccl(handle));
        }
        SUCCESS
    }

    /// A stream has reached an operation of this communicator. Returns whether the stream may go on.
    pub fn meet(&mut self, handle: usize, stream: usize, moved: &mut bool) -> bool {
        let Nccl { comms, members } = &mut self.nccl;
        let comm = comms.get_mut(&handle).unwrap();
        if comm.state == State::Gone {
            return true;
        }
        if comm.launched[0].stream != stream {
            return false;
        }
        if std::mem::take(&mut comm.served) {
            comm.launched.pop_front();
            return true;
        }
        comm.arrived = true;
        let members: Vec<_> = members[&comm.id].values().copied().collect();
        if members.iter().all(|member| comms[member].arrived && comms[member].state == State::Open) {
            let serve = |member| {
                let comm = comms.get_mut(member).unwrap();
                (comm.arrived, comm.served) = (false, true);
                comm.launched[0]
            };
            let operations: Vec<_> = members.iter().map(serve).collect();
            self.exchange(&operations);
            *moved = true;
        }
        false
    }

    fn exchange(&mut self, operations: &[Operation]) {
        let Operation { kind, element, bytes, .. } = operations[0];
        if let Some(odd) =
            operations.iter().find(|other| (other.kind, other.element, other.bytes) != (kind, element, bytes))
        {
            violation(format!("mismatch: {kind:?} of {bytes} bytes meets {:?} of {} bytes", odd.kind, odd.bytes));
        }
        let terms = operations.iter().filter_map(|operation| operation.from);
        let terms: Vec<_> = terms.map(|from| self.bytes(from, bytes).to_vec()).collect();
        let result = terms.into_iter().reduce(|sum, term| add(element, &sum, &term)).unwrap();
        for to in operations.iter().filter_map(|operation| operation.to) {
            self.bytes(to, bytes).copy_from_slice(&result);
        }
    }
}

pub fn add(element: c_int, left: &[u8], right: &[u8]) -> Vec<u8> {
    macro_rules! sum {
        ($type:ty, $add:expr) => {{
            let pairs = left.as_chunks().0.iter().zip(right.as_chunks().0);
            pairs
                .flat_map(|(a, b)| $add(<$type>::from_le_bytes(*a), <$type>::from_le_bytes(*b)).to_le_bytes())
                .collect()
        }};
    }
    match element {
        0 | 1 => sum!(u8, u8::wrapping_add),
        2 | 3 => sum!(u32, u32::wrapping_add),
        4 | 5 => sum!(u64, u64::wrapping_add),
        F32 => sum!(f32, |a: f32, b: f32| a + b),
        8 => sum!(f64, |a: f64, b: f64| a + b),
        _ => violation("sums of 16-bit floats are not simulated"),
    }
}
