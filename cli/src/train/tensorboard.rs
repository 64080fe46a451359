//! The `--tensorboard` folder: a file of events for each start of a run.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use girandole_runtime::Metrics;
use prost::Message;

use crate::paths::naming;

/// The fields of TensorBoard's `Event` that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that a zero is written too.
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

const START: SessionLog = SessionLog { status: 1 };

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// After a failure it writes no more.
#[derive(Default)]
pub struct Events(Option<File>);

impl Events {
    /// TensorBoard drops what earlier files hold for the steps from `first_step` on, which will run again.
    pub fn start(&mut self, folder: &Path, first_step: u64) -> io::Result<()> {
        // Files are read in the order of their names.
        let path = folder.join(format!("events.out.tfevents.{:.6}.girandole.{}", now(), std::process::id()));
        self.0 = Some(fs::create_dir_all(folder).and_then(|()| File::create_new(&path)).map_err(naming(&path))?);
        self.write(Event { file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        self.write(Event { step: first_step, session_log: Some(START), ..Event::default() })
    }

    pub fn scalars(&mut self, step: u64, group: &str, scalars: &[(&str, f64)], metrics: &Metrics) -> io::Result<()> {
        let all = scalars.iter().copied().chain(metrics.iter().filter_map(|(name, own)| Some((name, own.mean()?))));
        let values =
            all.map(|(name, value)| Scalar { tag: format!("{group}/{name}"), value: Some(value as f32) }).collect();
        self.write(Event { step, summary: Some(Summary { values }), ..Event::default() })
    }

    /// As a TFRecord: the length and the bytes, each followed by its masked checksum.
    fn write(&mut self, event: Event) -> io::Result<()> {
        let Some(file) = &mut self.0 else { return Ok(()) };
        let bytes = Event { wall_time: now(), ..event }.encode_to_vec();
        let checked = |part: &[u8]| {
            [part, &crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()].concat()
        };
        let record = [checked(&(bytes.len() as u64).to_le_bytes()), checked(&bytes)].concat();
        file.write_all(&record).inspect_err(|_| self.0 = None)
    }
}
