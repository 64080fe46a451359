//! The calls of the CUDA driver, cuBLAS and cuRAND that cudarc makes. Handles and device addresses are numbers.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::mpsc;

use crate::machine::{CURRENT_DEVICE, DEVICES, Machine, THREAD, Use, Work, violation, wait_for, with};
use crate::nccl;

const NOT_READY: c_int = 600;

/// Defines C functions that succeed after running their body.
macro_rules! calls {
    ($(fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {
        $(#[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> c_int {
            $body;
            0
        })*
    };
}
pub(crate) use calls;

/// Where a C function puts a result.
pub type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

macro_rules! ignored {
    ($($name:ident)*) => { calls! { $(fn $name() {})* } };
}
ignored!(cuInit cuModuleUnload cuStreamDestroy_v2 cublasDestroy_v2 curandCreateGenerator curandDestroyGenerator);
ignored!(curandSetPseudoRandomGeneratorSeed curandSetStream curandGenerateUniform curandGenerateUniformDouble);
ignored!(curandGenerateNormal curandGenerateNormalDouble);

/// Linked by candle, but of no use to a pipeline.
macro_rules! refused {
    ($($name:ident)*) => {
        $(#[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            violation(concat!(stringify!($name), " is not simulated"))
        })*
    };
}
refused!(cuCtxDestroy_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemcpyPeerAsync cuModuleLoad cuStreamIsCapturing);

// Devices, streams and events.
calls! {
    fn cuDeviceGetCount(count: Out<c_int>) { count.write(with(|machine| DEVICES - machine.hidden_devices) as c_int) }
    fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) {
        let rank = THREAD.with(|name| name.split(' ').nth(1).and_then(|rank| rank.parse().ok()));
        device.write(rank.filter(|_| with(|machine| machine.own_device_only)).unwrap_or(ordinal))
    }
    fn cuDeviceGetAttribute(value: Out<c_int>) { value.write(1) }
    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: c_int) { uuid.write([device as u8; 16]) }
    fn cuGetErrorString(_: c_int, text: Out<*const c_char>) { text.write(c"simulated".as_ptr()) }
    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: c_int) {
        let before = CURRENT_DEVICE.replace(Some(device as usize));
        with(|machine| machine.devices[machine.note(0, "context", "")].users += 1);
        CURRENT_DEVICE.set(before);
        context.write(device as usize + 1)
    }
    fn cuDevicePrimaryCtxRelease_v2(device: c_int) {
        with(|machine| {
            let device = &mut machine.devices[device as usize];
            device.users -= 1;
            if device.users == 0 {
                *device = Default::default();
            }
        })
    }
    fn cuCtxGetCurrent(context: Out<usize>) { context.write(CURRENT_DEVICE.get().map_or(0, |device| device + 1)) }
    fn cuCtxSetCurrent(context: usize) { CURRENT_DEVICE.set(context.checked_sub(1)) }
    // cudarc calls it once for a new context. It would excuse any missing wait, so here it orders nothing.
    fn cuCtxSynchronize() { with(|machine| machine.note(0, "synchronize device", "")) }
    fn cuStreamCreate(stream: Out<usize>) {
        with(|machine| {
            let handle = *stream.write(machine.new_handle());
            let device = machine.note(handle, "stream", "");
            machine.streams.insert(handle, crate::machine::Stream { device, clock: Default::default(), unlaunched: 0 })
        })
    }
    fn cuStreamSynchronize(stream: usize) {
        wait_for(with(|machine| {
            machine.begin(stream, "synchronize", "");
            machine.mark(stream)
        }))
    }
    fn cuEventCreate(event: Out<usize>) {
        with(|machine| {
            let device = machine.note(0, "event", "");
            let handle = *event.write(machine.new_handle());
            machine.events.insert(handle, (device, None))
        })
    }
    fn cuEventDestroy_v2(event: usize) { with(|machine| machine.events.remove(&event)) }
    fn cuEventRecord(event: usize, stream: usize) {
        with(|machine| {
            machine.begin(stream, "record", "");
            let recording = (machine.streams[&stream].device, Some(machine.mark(stream)));
            if machine.events.insert(event, recording).map(|(device, _)| device) != Some(recording.0) {
                violation("wrong device: an event is recorded on another device's stream");
            }
        })
    }
    fn cuStreamWaitEvent(stream: usize, event: usize) {
        with(|machine| {
            machine.begin(stream, "wait", "");
            let point = machine.point_of(event);
            machine.streams.get_mut(&stream).unwrap().clock.join(&machine.points[&point].clock);
            machine.queue(stream, Work::WaitFor(point));
        })
    }
    fn cuEventSynchronize(event: usize) { wait_for(with(|machine| machine.point_of(event))) }
    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: usize, end: usize) {
        let reached = |event| with(|machine| machine.points[&machine.point_of(event)].reached);
        let (Some(start), Some(end)) = (reached(start), reached(end)) else { violation("a pending event is timed") };
        milliseconds.write((end - start).as_secs_f32() * 1000.0)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> c_int {
    if with(|machine| machine.observe(machine.point_of(event))) { 0 } else { NOT_READY }
}

// Memory.
calls! {
    fn cuMemAllocAsync(address: Out<usize>, size: usize, stream: usize) {
        with(|machine| {
            machine.begin(stream, "allocate", size);
            address.write(machine.allocate(stream, size));
        })
    }
    fn cuMemFreeAsync(address: usize, stream: usize) {
        // A tensor may be dropped on a thread that has no device.
        let before = CURRENT_DEVICE.get();
        with(|machine| {
            CURRENT_DEVICE.set(before.or(Some(machine.streams[&stream].device)));
            machine.begin(stream, "free", "");
            machine.touch(stream, address, 0, Use::Free);
        });
        CURRENT_DEVICE.set(before)
    }
    fn cuMemsetD8Async(address: usize, value: u8, size: usize, stream: usize) {
        with(|machine| {
            machine.begin_copy(stream, "set", None, Some(address), size);
            machine.run(stream, move |machine| machine.bytes(address, size).fill(value));
        })
    }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, size: usize, stream: usize) {
        // SAFETY: the caller passes `size` bytes.
        let bytes = unsafe { std::slice::from_raw_parts(from, size) }.to_vec();
        with(|machine| {
            machine.begin_copy(stream, "upload", None, Some(to), size);
            machine.run(stream, move |machine| machine.bytes(to, size).copy_from_slice(&bytes));
        })
    }
    // Into ordinary host memory, this blocks.
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: usize, size: usize, stream: usize) {
        let (hand_over, bytes) = mpsc::channel();
        wait_for(with(|machine| {
            machine.begin_copy(stream, "download", Some(from), None, size);
            machine.run(stream, move |machine| hand_over.send(machine.bytes(from, size).to_vec()).unwrap());
            machine.mark(stream)
        }));
        // SAFETY: the caller has room for `size` bytes.
        unsafe { to.copy_from_nonoverlapping(bytes.recv().unwrap().as_ptr(), size) }
    }
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, size: usize, stream: usize) {
        with(|machine| {
            machine.begin_copy(stream, "copy", Some(from), Some(to), size);
            machine.run(stream, move |machine| machine.copy(to, from, size));
        })
    }
}

// Kernels.
calls! {
    fn cuModuleLoadData(module: Out<usize>) { module.write(with(|machine| machine.note(0, "load module", "")) + 1) }
    fn cuModuleGetFunction(kernel: Out<usize>, _: usize, name: *const c_char) {
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        with(|machine| {
            machine.kernels.push(name);
            kernel.write(machine.kernels.len());
        })
    }
    fn cuLaunchKernel(
        kernel: usize, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint,
        stream: usize, arguments: *const *const u32
    ) {
        with(|machine| {
            let name = machine.kernels[kernel - 1].clone();
            machine.begin(stream, "launch", &name);
            // SAFETY: only a few of candle's kernels are decoded, and their arguments have these types.
            let word = |index| unsafe { *(*arguments.add(index)).cast::<usize>() };
            // SAFETY: as above.
            let half_word = |index| unsafe { **arguments.add(index) } as usize;
            let width = || name.split(|c: char| !c.is_ascii_digit()).filter_map(|bits| bits.parse::<usize>().ok());
            if name.starts_with("ucopy_") {
                machine.gather(stream, width().next().unwrap() / 8, [0, 1, 2].map(word), vec![word(3)], word(4));
            } else if name == "badd_f32" {
                machine.gather(stream, 4, [0, 1, 2].map(word), vec![word(3), word(4)], word(5));
            } else if name.starts_with("copy2d_") {
                let sizes = [2, 3, 4, 5].map(half_word);
                machine.copy_rows(stream, width().nth(1).unwrap() / 8, word(0), word(1), sizes);
            }
        })
    }
    fn cublasCreate_v2(handle: Out<usize>) { handle.write(with(Machine::new_handle)) }
    fn cublasSetStream_v2(handle: usize, stream: usize) { with(|machine| machine.blas_streams.insert(handle, stream)) }
    fn cublasGemmStridedBatchedEx(
        handle: usize, _: c_int, _: c_int, _: c_int, _: c_int, _: c_int, _: usize,
        left: usize, _: c_int, _: c_int, _: i64, right: usize, _: c_int, _: c_int, _: i64, _: usize, product: usize
    ) {
        with(|machine| {
            let stream = machine.blas_streams[&handle];
            machine.begin(stream, "launch", "gemm");
            for (address, usage) in [(left, Use::Read), (right, Use::Read), (product, Use::Write)] {
                machine.touch(stream, address, 0, usage);
            }
        })
    }
    fn cublasDgemmStridedBatched(handle: usize) {
        with(|machine| machine.begin(machine.blas_streams[&handle], "launch", "gemm"))
    }
}

impl Machine {
    fn point_of(&self, event: usize) -> usize {
        self.events[&event].1.unwrap_or_else(|| violation("an event is used before it is recorded"))
    }

    fn begin_copy(&mut self, stream: usize, call: &str, from: Option<usize>, to: Option<usize>, size: usize) {
        self.begin(stream, call, size);
        for (address, usage) in [(from, Use::Read), (to, Use::Write)] {
            address.into_iter().for_each(|address| self.touch(stream, address, size, usage));
        }
    }

    /// What `Tensor::cat` and `Tensor::slice_set` launch.
    fn copy_rows(&mut self, stream: usize, width: usize, from: usize, to: usize, sizes: [usize; 4]) {
        let (rows, [_, length, from_stride, to_stride]) = (sizes[0], sizes.map(|size| size * width));
        self.touch(stream, from, 0, Use::Read);
        self.touch(stream, to, 0, Use::Write);
        self.run(stream, move |machine| {
            (0..rows).for_each(|row| machine.copy(to + row * to_stride, from + row * from_stride, length));
        });
    }

    /// Copies one strided tensor, or adds two of f32, as candle does to every gradient. `layout` is null if they are
    /// contiguous, and otherwise points to the dimensions, then the strides of each.
    fn gather(&mut self, stream: usize, width: usize, [count, rank, layout]: [usize; 3], from: Vec<usize>, to: usize) {
        from.iter().for_each(|&from| self.touch(stream, from, 0, Use::Read));
        self.touch(stream, to, count * width, Use::Write);
        self.run(stream, move |machine| {
            let rank = if layout == 0 { 0 } else { rank };
            let word = |index| usize::from_le_bytes(machine.bytes(layout + 8 * index, 8).try_into().unwrap());
            let words: Vec<_> = (0..rank * (1 + from.len())).map(word).collect();
            let terms = from.iter().enumerate().map(|(term, from)| {
                let mut bytes = Vec::new();
                for index in 0..count {
                    let peel = |(rest, offset), (dim, stride)| (rest / dim, offset + rest % dim * stride);
                    let dims = words[..rank].iter().zip(&words[rank * (term + 1)..]);
                    let (rest, offset): (usize, usize) = dims.rev().fold((index, 0), peel);
                    bytes.extend_from_slice(machine.bytes(from + (offset + rest) * width, width));
                }
                bytes
            });
            let result = terms.reduce(|sum, term| nccl::add(nccl::F32, &sum, &term)).unwrap();
            machine.bytes(to, result.len()).copy_from_slice(&result);
        });
    }
}
