//! What a job does with bytes and callers that it did not expect.

use std::io::Write;
use std::net::{Ipv4Addr, Shutdown, TcpListener};

use candle_core::{DType, Device, Tensor};
use crossbeam_channel::{bounded, unbounded};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::job::{Settings, Voice};
use crate::{Communicator, Error};

fn job(rank: usize, world_size: usize) -> (Arc<Job>, Receiver<Alarm>) {
    let (timeout, spin) = (Duration::from_secs(3), Duration::ZERO);
    let settings =
        Settings { world_size, timeout, spin, stash_limit: 1 << 20, graceful_stop: false, voice: Voice::Sole };
    let (raise, alarms) = unbounded();
    (Job::new(rank, settings, raise), alarms)
}

/// Feeds `bytes` to a link, closes it, and returns the first message with tag 7.
fn decode(bytes: &[u8]) -> Result<Message> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    sender.write_all(bytes).and_then(|()| sender.shutdown(Shutdown::Write)).unwrap();
    let (job, route, (fill, slot)) = (job(0, 2).0, Route::transfers(1), bounded(1));
    let inbox = Arc::new(Inbox::new(job.settings.stash_limit, false));
    inbox.post(route, 7, fill);
    let inbound = Inbound::new(job.clone(), inbox);
    inbound.adopt(route, listener.accept().unwrap().0).unwrap();
    job.wait(None, || "a test".into(), |patience| inbound.collect(route, &slot, patience))
}

fn frame(header: &[u8], payload: &[u8]) -> Vec<u8> {
    [&(header.len() as u32).to_le_bytes(), header, payload].concat()
}

fn good_header() -> Vec<u8> {
    let tensors = vec![None, Some(Tensor::zeros((2, 3), DType::U8, &Device::Cpu).unwrap())];
    let mut bytes = Vec::new();
    Header::of(7, &Message::new(tensors).with_note(*b"hi")).unwrap().encode(&mut bytes);
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::with_cases(400)
    })]

    #[test]
    fn arbitrary_bytes_are_an_error_and_never_a_panic_or_a_wait(bytes in prop::collection::vec(any::<u8>(), 0..200)) {
        for bytes in [&bytes, &frame(&bytes, &[])] {
            prop_assert_eq!(decode(bytes).unwrap_err().rank_at_fault(), Some(1));
            prop_assert!(read_note::<Hello>(&bytes[..]).is_err());
        }
    }

    #[test]
    fn a_damaged_frame_is_an_error_or_exactly_what_its_bytes_say(
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![0..4u8, any::<u8>()]), 0..3),
        payload in prop::collection::vec(any::<u8>(), 0..12),
    ) {
        let mut header = good_header();
        for (place, byte) in &damage {
            *place.get_mut(&mut header) = *byte;
        }
        match decode(&frame(&header, &payload)) {
            Ok(message) => {
                let mut again = Vec::new();
                Header::of(7, &message).unwrap().encode(&mut again);
                prop_assert_eq!(again, header);
                for tensor in message.tensors.iter().flatten().take(1) {
                    let (storage, layout) = tensor.storage_and_layout();
                    prop_assert!(payload.starts_with(crate::bytes::view(&storage, layout).unwrap()));
                }
            }
            Err(error) => {
                prop_assert!(!damage.is_empty() || payload.len() < 6, "{error}");
                prop_assert!(!error.to_string().contains("a test"), "it timed out: {error}");
            }
        }
    }
}

#[test]
fn sizes_past_the_limits_are_refused_before_anything_is_allocated() {
    let mut header = good_header();
    let last_dimension = header.len() - 8;
    header[last_dimension..].fill(0xff);
    for bytes in [frame(&header, &[]), vec![0xff; 4]] {
        let report = decode(&bytes).unwrap_err().to_string();
        assert!(report.starts_with("rank 1 failed") && report.contains("past the limit"), "{report}");
    }
}

/// Runs rank 0 of a job of `size`, beside `others`, and returns how its barrier ended.
fn with_rank_0(size: usize, others: impl FnOnce(&Venue)) -> Result<()> {
    let (port, _reservation) = reserve_port()?;
    let venue = Venue { host: None, port, token: "secret".into() };
    std::thread::scope(|scope| {
        let first = scope.spawn(|| run_rank(0, size, &venue, Transport::Tcp));
        others(&venue);
        first.join().unwrap()
    })
}

fn run_rank(rank: usize, size: usize, venue: &Venue, transport: Transport) -> Result<()> {
    let (job, alarms) = job(rank, size);
    let outcome = join(&job, venue, transport, alarms).and_then(|host| Communicator::on_cpu(host).finish());
    job.end();
    outcome
}

fn dial(venue: &Venue) -> TcpStream {
    let attempt =
        |_| TcpStream::connect((Ipv4Addr::LOCALHOST, venue.port)).inspect_err(|_| std::thread::yield_now()).ok();
    (0..1_000_000).find_map(attempt).unwrap()
}

fn hello(token: &str) -> Hello {
    Hello::new(token, 1, Purpose::Join { world_size: 2, transport: "tcp".into(), port: 0 })
}

#[test]
fn strangers_do_not_disturb_a_job() {
    with_rank_0(2, |venue| {
        let _silent = dial(venue);
        for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 64], &frame(b"{}", &[]), &[9, 0]] {
            dial(venue).write_all(bytes).unwrap();
        }
        for token in ["", "secre", "secreT", "secret2"] {
            let stream = dial(venue);
            write_note(&stream, &hello(token)).unwrap();
            assert!(read_note::<serde_json::Value>(&stream).is_err(), "a stranger is told nothing");
        }
        run_rank(1, 2, venue, Transport::Tcp).unwrap();
    })
    .unwrap();
}

fn assert_blames(error: &Error, start: &str) {
    assert!(error.to_string().starts_with(start), "{error}");
}

#[test]
fn a_mismatch_at_the_start_names_the_rank_and_the_field() {
    for (size, transport, field) in [(3, Transport::Tcp, "world size"), (2, Transport::Nccl, "transport")] {
        let start = format!("rank 1 failed: its {field} differs");
        let second = |venue: &Venue| assert_blames(&run_rank(1, size, venue, transport).unwrap_err(), &start);
        assert_blames(&with_rank_0(2, second).unwrap_err(), &start);
    }
    let mut newer = hello("secret");
    newer.protocol += 1;
    let error = with_rank_0(2, |venue| write_note(dial(venue), &newer).unwrap()).unwrap_err();
    assert_blames(&error, "rank 1 failed: its protocol version differs");
}

#[test]
fn a_rank_that_never_joins_is_named_to_those_that_did() {
    let start = "rank 1 failed: it never joined";
    let third = |venue: &Venue| assert_blames(&run_rank(2, 3, venue, Transport::Tcp).unwrap_err(), start);
    assert_blames(&with_rank_0(3, third).unwrap_err(), start);
}
