//! What a job does with bytes and callers that it did not expect.

use std::io::Write;
use std::net::{Ipv4Addr, Shutdown, TcpListener};

use candle_core::{DType, Device, Tensor};
use crossbeam_channel::{bounded, unbounded};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::monitor::{ReportedBy, Settings};
use crate::{Communicator, Error};

fn monitor(rank: usize, world_size: usize) -> (Arc<Monitor>, Receiver<Alarm>) {
    let (timeout, spin) = (Duration::from_secs(3), Duration::ZERO);
    let settings = Settings {
        world_size,
        timeout,
        spin,
        stash_limit: 1 << 20,
        graceful_stop: false,
        reported_by: ReportedBy::ThisProcess,
    };
    let (alarm_sender, alarms) = unbounded();
    (Monitor::new(rank, settings, alarm_sender), alarms)
}

/// Feeds `bytes` to a link, closes it, and returns the first message with tag 7.
fn decode(bytes: &[u8]) -> Result<Message> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    sender.write_all(bytes).and_then(|()| sender.shutdown(Shutdown::Write)).unwrap();
    let (monitor, route, (slot_sender, slot)) = (monitor(0, 2).0, Route::transfers(1), bounded(1));
    let inbox = Arc::new(Inbox::new(monitor.settings.stash_limit, false));
    inbox.post(route, 7, slot_sender);
    let inbound = Inbound::new(monitor.clone(), inbox);
    inbound.attach(route, listener.accept().unwrap().0).unwrap();
    monitor.wait(None, || "a test".into(), |max_wait| inbound.try_receive(route, &slot, max_wait))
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
            prop_assert!(read_json::<Hello>(&bytes[..]).is_err());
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
fn with_rank_0(size: usize, others: impl FnOnce(&Rendezvous)) -> Result<()> {
    let (port, _reservation) = reserve_port()?;
    let rendezvous = Rendezvous { host: None, port, token: "secret".into() };
    std::thread::scope(|scope| {
        let first = scope.spawn(|| run_rank(0, size, &rendezvous, Transport::Tcp));
        others(&rendezvous);
        first.join().unwrap()
    })
}

fn run_rank(rank: usize, size: usize, rendezvous: &Rendezvous, transport: Transport) -> Result<()> {
    let (monitor, alarms) = monitor(rank, size);
    let outcome =
        join(&monitor, rendezvous, transport, alarms).and_then(|endpoint| Communicator::on_cpu(endpoint).finish());
    monitor.end();
    outcome
}

fn connect(rendezvous: &Rendezvous) -> TcpStream {
    let attempt =
        |_| TcpStream::connect((Ipv4Addr::LOCALHOST, rendezvous.port)).inspect_err(|_| std::thread::yield_now()).ok();
    (0..1_000_000).find_map(attempt).unwrap()
}

fn hello(token: &str) -> Hello {
    Hello::new(token, 1, Purpose::Join { world_size: 2, transport: "tcp".into(), port: 0 })
}

#[test]
fn connections_without_the_token_do_not_disturb_a_job() {
    with_rank_0(2, |rendezvous| {
        let _silent = connect(rendezvous);
        for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 64], &frame(b"{}", &[]), &[9, 0]] {
            connect(rendezvous).write_all(bytes).unwrap();
        }
        for token in ["", "secre", "secreT", "secret2"] {
            let stream = connect(rendezvous);
            write_json(&stream, &hello(token)).unwrap();
            assert!(read_json::<serde_json::Value>(&stream).is_err(), "a wrong token gets no reply");
        }
        run_rank(1, 2, rendezvous, Transport::Tcp).unwrap();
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
        let second =
            |rendezvous: &Rendezvous| assert_blames(&run_rank(1, size, rendezvous, transport).unwrap_err(), &start);
        assert_blames(&with_rank_0(2, second).unwrap_err(), &start);
    }
    let mut newer = hello("secret");
    newer.protocol += 1;
    let error = with_rank_0(2, |rendezvous| write_json(connect(rendezvous), &newer).unwrap()).unwrap_err();
    assert_blames(&error, "rank 1 failed: its protocol version differs");
}

#[test]
fn a_rank_that_never_joins_is_named_to_those_that_did() {
    let start = "rank 1 failed: it never joined";
    let third =
        |rendezvous: &Rendezvous| assert_blames(&run_rank(2, 3, rendezvous, Transport::Tcp).unwrap_err(), start);
    assert_blames(&with_rank_0(3, third).unwrap_err(), start);
}
