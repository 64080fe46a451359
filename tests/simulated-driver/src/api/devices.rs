//! The driver's devices and contexts. A device has one context, whose handle is its number plus one.

use std::ffi::{c_char, c_int};
use std::sync::Once;

use super::{Out, code};
use crate::machine::{CURRENT_DEVICE, machine, thread_name};
use crate::settings::SETTINGS;
use crate::violation;

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

extern "C" fn write_totals() {
    machine().write_totals().unwrap_or_else(|error| violation(format_args!("the totals cannot be written: {error}")));
}

calls! {
    fn cuInit() {
        static REGISTERED: Once = Once::new();
        REGISTERED.call_once(|| assert_eq!(atexit(write_totals), 0))
    }
    fn cuGetErrorString(_: c_int, text: Out<*const c_char>) { text.write(c"simulated".as_ptr()) }
    fn cuDeviceGetCount(count: Out<c_int>) { count.write(machine().visible.len() as c_int) }
    fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) {
        let machine = machine();
        let Some(&number) = machine.visible.get(ordinal as usize) else { return code::INVALID_DEVICE };
        let rank = thread_name().split(' ').nth(1).and_then(|rank| rank.parse().ok());
        device.write(rank.filter(|_| machine.own_device_only).unwrap_or(number as c_int))
    }
    fn cuDeviceGetAttribute(value: Out<c_int>, attribute: c_int) {
        const MULTIPROCESSORS: c_int = 16;
        const CAPABILITY_MAJOR: c_int = 75;
        const CAPABILITY_MINOR: c_int = 76;
        const SHARED_BYTES_OF_MULTIPROCESSOR: c_int = 81;
        const HAS_MEMORY_POOLS: c_int = 115;
        value.write(match attribute {
            MULTIPROCESSORS => SETTINGS.card().0,
            SHARED_BYTES_OF_MULTIPROCESSOR => SETTINGS.card().1,
            CAPABILITY_MAJOR => SETTINGS.compute_capability / 10,
            CAPABILITY_MINOR => SETTINGS.compute_capability % 10,
            HAS_MEMORY_POOLS => 1,
            _ => violation(format_args!("the device attribute {attribute} is not simulated")),
        })
    }
    /// Devices of one size are of one kind.
    fn cuDeviceGetName(name: Out<[u8; 32]>, length: c_int, device: c_int) {
        let (text, mut bytes) = (format!("simulated {}", SETTINGS.memory_bytes(device as usize)), [0; 32]);
        assert!(length >= 32);
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        name.write(bytes)
    }
    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: c_int) { uuid.write([device as u8; 16]) }
    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: c_int) {
        let (mut machine, before) = (machine(), CURRENT_DEVICE.replace(Some(device as usize)));
        machine.note(0, "context", "");
        machine.devices[device as usize].users += 1;
        CURRENT_DEVICE.set(before);
        context.write(device as usize + 1)
    }
    fn cuDevicePrimaryCtxRelease_v2(device: c_int) {
        let device = &mut machine().devices[device as usize];
        device.users -= 1;
        if device.users == 0 {
            device.seen = Default::default();
        }
    }
    fn cuCtxGetCurrent(context: Out<usize>) { context.write(CURRENT_DEVICE.get().map_or(0, |device| device + 1)) }
    fn cuCtxSetCurrent(context: usize) { CURRENT_DEVICE.set(context.checked_sub(1)) }
    /// It waits, but orders nothing: cudarc calls it for each new context, and it would excuse any missing event.
    fn cuCtxSynchronize() {
        let mut locked = machine();
        let device = locked.note(0, "synchronize device", "");
        locked.devices[device].totals.synchronisations += 1;
        let streams = locked.streams.iter().filter(|(_, stream)| stream.device == device && stream.unlaunched == 0);
        let streams: Vec<_> = streams.map(|(&handle, _)| handle).collect();
        let points: Vec<_> = streams.into_iter().map(|stream| locked.mark(stream)).collect();
        drop(locked);
        points.iter().for_each(|point| point.block_host())
    }
}
