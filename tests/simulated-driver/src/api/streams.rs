//! The driver's streams and events.

use super::{Out, code};
use crate::machine::{Event, IS_WATCHDOG, Stream, machine, synchronize, wait_for};
use crate::settings::SETTINGS;
use crate::violation;

calls! {
    fn cuStreamCreate(stream: Out<usize>) {
        let mut machine = machine();
        let handle = *stream.write(machine.new_handle());
        let device = machine.note(handle, "stream", "");
        let is_paused = machine.devices[device].is_paused.clone();
        machine.streams.insert(handle, Stream::start(device, is_paused))
    }
    /// What is on the stream still runs.
    fn cuStreamDestroy_v2(stream: usize) { machine().streams.remove(&stream) }
    fn cuStreamSynchronize(stream: usize) {
        machine().begin(stream, "synchronize", "");
        synchronize(stream)
    }
    fn cuStreamWaitEvent(handle: usize, event: usize) {
        let mut machine = machine();
        machine.begin(handle, "wait", "");
        let (point, stream) = (machine.point_of(event), machine.stream(handle));
        let is_lost = |call: &str| call == point.after || (call == "start" && stream.has_stored);
        if SETTINGS.lost_wait.as_deref().is_some_and(is_lost) {
            return 0;
        }
        stream.clock.join(&point.clock);
        stream.queue(move || point.reached.wait_until(|reached| reached.is_some()))
    }

    fn cuEventCreate(event: Out<usize>) {
        let mut machine = machine();
        let (device, handle) = (machine.note(0, "event", ""), *event.write(machine.new_handle()));
        machine.events.insert(handle, Event { device, latest: None })
    }
    fn cuEventDestroy_v2(event: usize) { machine().events.remove(&event) }
    fn cuEventRecord(event: usize, stream: usize) {
        let mut machine = machine();
        let (device, latest) = (machine.begin(stream, "record", "").device, Some(machine.mark(stream)));
        if machine.events.insert(event, Event { device, latest }).map(|before| before.device) != Some(device) {
            violation("wrong device: an event is recorded on another device's stream");
        }
    }
    fn cuEventSynchronize(event: usize) {
        let point = machine().point_of(event);
        wait_for(&point)
    }
    fn cuEventQuery(event: usize) {
        let mut machine = machine();
        let point = machine.point_of(event);
        if !machine.observe(&point, !IS_WATCHDOG.get()) {
            return code::NOT_READY;
        }
    }
    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: usize, end: usize) {
        let [Some(start), Some(end)] = [start, end].map(|event| machine().point_of(event).reached.get()) else {
            violation("a pending event is timed")
        };
        milliseconds.write((end - start).as_secs_f32() * 1000.0)
    }
}
