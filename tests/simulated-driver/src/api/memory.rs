//! The driver's allocations and copies.

use std::ffi::c_int;
use std::sync::{Arc, mpsc};

use super::{Out, code};
use crate::machine::{CURRENT_DEVICE, Pool, Watched, machine, synchronize};
use crate::settings::{SETTINGS, only_counts};
use crate::violation;

/// The first fields of `CUmemPoolProps`.
#[repr(C)]
struct PoolProperties {
    /// The type of its allocations, of their handles and of its location.
    types: [c_int; 3],
    ordinal: c_int,
}

calls! {
    fn cuMemAllocAsync(out: Out<u64>, size: usize, stream: usize) {
        let pool = machine().stream(stream).device + 1;
        if let refusal @ 1.. = cuMemAllocFromPoolAsync(out, size, pool, stream) {
            return refusal;
        }
    }
    fn cuMemAllocFromPoolAsync(out: Out<u64>, size: usize, pool: usize, stream: usize) {
        let mut machine = machine();
        let access = machine.begin(stream, "allocate", size);
        if machine.pool(pool).device != access.device {
            violation("wrong device: memory is taken from another device's pool");
        }
        if size == 0 {
            out.write(0);
            return 0;
        }
        let Some(address) = machine.devices[access.device].reserve(access.device, size, pool) else {
            return code::OUT_OF_MEMORY;
        };
        out.write(address);
        let awaited = machine.pool(pool).awaited_by(stream);
        machine.run(access, move |access| {
            awaited.iter().for_each(|is_freed| is_freed.wait_until(|is_freed| is_freed));
            access.allocate(address, size);
        })
    }
    fn cuMemFreeAsync(address: u64, stream: usize) {
        // A tensor may be dropped on a thread that has no device.
        let (mut machine, before) = (machine(), CURRENT_DEVICE.get());
        CURRENT_DEVICE.set(before.or(Some(machine.stream(stream).device)));
        let access = machine.begin_free(stream);
        CURRENT_DEVICE.set(before);
        if address != 0 {
            let (pool, is_freed) = (machine.devices[access.device].release(address), Arc::new(Watched::default()));
            machine.pool(pool).latest_free = Some((stream, is_freed.clone()));
            machine.run(access, move |access| {
                access.free(address);
                is_freed.set(true);
            });
        }
    }
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let mut machine = machine();
        let device = machine.note(0, "memory size", "");
        free.write(machine.devices[device].free_bytes(device));
        total.write(SETTINGS.memory_bytes(device))
    }
    fn cuDeviceGetMemPool(pool: Out<usize>, device: c_int) { pool.write(device as usize + 1) }
    fn cuMemPoolCreate(pool: Out<usize>, properties: &PoolProperties) {
        const PINNED_ON_A_DEVICE: [c_int; 3] = [1, 0, 1];
        let mut machine = machine();
        let device = machine.note(0, "pool", "");
        let ordinal = if machine.own_device_only { Some(0) } else { machine.visible.iter().position(|&d| d == device) };
        if properties.types != PINNED_ON_A_DEVICE || Some(properties.ordinal as usize) != ordinal {
            violation("wrong device: a pool is not in the memory of the current device");
        }
        let handle = *pool.write(machine.new_handle());
        machine.pools.insert(handle, Pool::new(device))
    }
    /// Its allocations stay until they are freed.
    fn cuMemPoolDestroy(pool: usize) { machine().pool(pool) }
    fn cuMemPoolSetAttribute(pool: usize, attribute: c_int, value: *const c_int) {
        const ALLOW_INTERNAL_DEPENDENCIES: c_int = 3;
        const RELEASE_THRESHOLD: c_int = 4;
        let mut machine = machine();
        let device = match attribute {
            ALLOW_INTERNAL_DEPENDENCIES => {
                // SAFETY: this attribute is an int.
                machine.pool(pool).may_wait_for_frees = unsafe { *value } != 0;
                machine.note(0, "internal dependencies", "")
            }
            // SAFETY: this one is a u64.
            RELEASE_THRESHOLD => machine.note(0, "release threshold", unsafe { *value.cast::<u64>() }),
            _ => violation(format_args!("the pool attribute {attribute} is not simulated")),
        };
        if machine.pool(pool).device != device {
            violation("wrong device: another device's pool is changed");
        }
    }
    /// The most that the device's own pool has lent and reserved. It stands for all pools.
    fn cuMemPoolGetAttribute(pool: usize, attribute: c_int, value: Out<usize>) {
        const MOST_RESERVED_AND_USED: [c_int; 2] = [6, 8];
        if !MOST_RESERVED_AND_USED.contains(&attribute) {
            violation(format_args!("the pool attribute {attribute} is not simulated"));
        }
        let mut machine = machine();
        let device = machine.pool(pool).device;
        value.write(if pool == device + 1 { machine.devices[device].totals.peak_bytes } else { 0 })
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
        let is_pinned = machine.is_pinned(from, size);
        let access = machine.begin(stream, if is_pinned { "pinned upload" } else { "upload" }, size);
        machine.devices[access.device].totals.uploaded_bytes += size;
        let now = (!is_pinned && !only_counts()).then(read);
        machine.run(access, move |access| access.write(to, &now.unwrap_or_else(read)))
    }
    /// Unless the memory is pinned, this blocks. When calls are only counted it then gives zeros, with which a step goes on to its optimizer.
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, size: usize, stream: usize) {
        let ((hand_over, handed), mut locked) = (mpsc::channel(), machine());
        let (is_pinned, address) = (locked.is_pinned(to.addr(), size), to.expose_provenance());
        let access = locked.begin(stream, if is_pinned { "pinned download" } else { "download" }, size);
        locked.devices[access.device].totals.downloaded_bytes += size;
        if is_pinned {
            // SAFETY: the caller keeps room for `size` bytes until they are written.
            let write = move |bytes: Vec<u8>| unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), size) };
            locked.run(access, move |access| write(access.read(from, size)));
            return 0;
        }
        locked.run(access, move |access| drop(hand_over.send(access.read(from, size))));
        drop(locked);
        synchronize(stream);
        let bytes = handed.recv().unwrap_or_else(|_| vec![0; size]);
        // SAFETY: the caller has room for `size` bytes.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), size) }
    }
}
