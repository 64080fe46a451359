//! The driver's allocations and copies.

use std::ffi::c_int;
use std::sync::mpsc;

use super::{Out, code};
use crate::machine::{CURRENT_DEVICE, machine, synchronize};
use crate::settings::{SETTINGS, only_counts};
use crate::violation;

calls! {
    fn cuMemAllocAsync(out: Out<u64>, size: usize, stream: usize) {
        let mut machine = machine();
        let access = machine.begin(stream, "allocate", size);
        if size == 0 {
            out.write(0);
            return 0;
        }
        let Some(address) = machine.devices[access.device].reserve(access.device, size) else {
            return code::OUT_OF_MEMORY;
        };
        out.write(address);
        machine.run(access, move |access| access.allocate(address, size))
    }
    fn cuMemFreeAsync(address: u64, stream: usize) {
        // A tensor may be dropped on a thread that has no device.
        let (mut machine, before) = (machine(), CURRENT_DEVICE.get());
        CURRENT_DEVICE.set(before.or(Some(machine.stream(stream).device)));
        let access = machine.begin_free(stream);
        CURRENT_DEVICE.set(before);
        if address != 0 {
            machine.devices[access.device].release(address);
            machine.run(access, move |access| access.free(address));
        }
    }
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let mut machine = machine();
        let device = machine.note(0, "memory size", "");
        free.write(machine.devices[device].free_bytes());
        total.write(SETTINGS.memory_bytes)
    }
    /// A pool's handle is that of its device's context.
    fn cuDeviceGetMemPool(pool: Out<usize>, device: c_int) { pool.write(device as usize + 1) }
    fn cuMemPoolSetAttribute(pool: usize, attribute: c_int, value: &u64) {
        const RELEASE_THRESHOLD: c_int = 4;
        if attribute != RELEASE_THRESHOLD {
            violation(format_args!("the pool attribute {attribute} is not simulated"));
        }
        if machine().note(0, "release threshold", value) + 1 != pool {
            violation("wrong device: another device's pool is changed");
        }
    }

    fn cuMemsetD8Async(to: u64, value: u8, size: usize, stream: usize) {
        machine().launch(stream, "set", size, move |access| access.modify(to, size, |bytes| bytes.fill(value)))
    }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, stream: usize) {
        machine().launch(stream, "copy", size, move |access| access.write(to, &access.read(from, size)))
    }
    fn cuMemHostRegister_v2(start: usize, size: usize) { machine().pinned.push(start..start + size) }
    /// Pageable memory is read now, and pinned memory when the stream gets there.
    fn cuMemcpyHtoDAsync_v2(to: u64, from: usize, size: usize, stream: usize) {
        // SAFETY: the caller passes `size` bytes, and keeps them until they are read.
        let read = move || unsafe { std::slice::from_raw_parts(from as *const u8, size) }.to_vec();
        let mut machine = machine();
        let is_pinned = machine.pinned.iter().any(|range| range.start <= from && from + size <= range.end);
        let access = machine.begin(stream, if is_pinned { "pinned upload" } else { "upload" }, size);
        machine.devices[access.device].totals.uploaded_bytes += size;
        let now = (!is_pinned && !only_counts()).then(read);
        machine.run(access, move |access| access.write(to, &now.unwrap_or_else(read)))
    }
    /// This blocks. When calls are only counted it gives zeros, with which a step goes on to its optimizer.
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, size: usize, stream: usize) {
        let ((hand_over, handed), mut locked) = (mpsc::channel(), machine());
        let access = locked.begin(stream, "download", size);
        locked.run(access, move |access| drop(hand_over.send(access.read(from, size))));
        drop(locked);
        synchronize(stream);
        let bytes = handed.recv().unwrap_or_else(|_| vec![0; size]);
        // SAFETY: the caller has room for `size` bytes.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), size) }
    }
}
