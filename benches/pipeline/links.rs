//! One transfer between two ranks, timed as half of a round trip, beside a plain socket and a memory copy.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use girandole::Transport;
use girandole::candle_core::{DType, Tensor};
use girandole::comm::Message;

use crate::{ON_GPUS, group, ranks};

pub fn bench(criterion: &mut Criterion) {
    let mut group = group(criterion, "links");
    for (name, bytes) in [("4B", 4), ("256KiB", 1 << 18), ("16MiB", 1 << 24)] {
        group.throughput(Throughput::Bytes(bytes as u64));
        for transport in [Transport::Threads, Transport::Tcp].into_iter().chain(ON_GPUS.then_some(Transport::Nccl)) {
            group.bench_function(format!("{name}/{transport}"), |bencher| {
                bencher.iter_custom(|trips| ours(transport, bytes, trips))
            });
        }
        group.bench_function(format!("{name}/plain-socket"), |bencher| {
            bencher.iter_custom(|trips| socket(bytes, trips))
        });
        let (from, mut to) = (vec![1u8; bytes], vec![0u8; bytes]);
        group.bench_function(format!("{name}/memory-copy"), |bencher| {
            bencher.iter(|| std::hint::black_box(&mut to).copy_from_slice(&from));
        });
    }
}

/// Half the time of `trips` round trips, after one that is not timed.
fn one_way(trips: u64, mut trip: impl FnMut()) -> Duration {
    trip();
    let start = Instant::now();
    (0..trips).for_each(|_| trip());
    start.elapsed() / 2
}

fn ours(transport: Transport, bytes: usize, trips: u64) -> Duration {
    let times = girandole::launch(&ranks(2, transport), |comm| {
        comm.connect(&[(0, 1), (1, 0)], &[])?;
        let (peer, mut ball) = (1 - comm.rank(), Some(Tensor::ones(bytes / 4, DType::F32, comm.device())?));
        let send = |ball| comm.isend(peer, 0, Message::new(vec![ball])).unwrap().wait().unwrap();
        let receive = || comm.irecv(peer, 0).unwrap().wait().unwrap().tensors.remove(0);
        Ok(one_way(trips, || {
            if comm.rank() == 0 {
                send(ball.take());
                ball = receive();
                comm.synchronize().unwrap();
            } else {
                send(receive());
            }
        }))
    });
    times.unwrap()[0]
}

fn socket(bytes: usize, trips: u64) -> Duration {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (near, (far, _)) = (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap());
    let play = |mut stream: TcpStream, serves: bool| {
        let mut ball = vec![1u8; bytes];
        stream.set_nodelay(true).unwrap();
        one_way(trips, || {
            for sends in [serves, !serves] {
                if sends { stream.write_all(&ball) } else { stream.read_exact(&mut ball) }.unwrap();
            }
        })
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play(far, false));
        play(near, true)
    })
}
