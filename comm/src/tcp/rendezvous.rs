//! How the ranks find each other: all dial rank 0, which checks them and hands out the addresses.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use crossbeam_channel::unbounded;
use serde::{Deserialize, Serialize};

use super::door::{Door, Hello, PROTOCOL, Purpose, read_note, write_note};
use crate::error::Attempt;
use crate::host::take;
use crate::job::{Job, TICK};
use crate::report::Verdict;
use crate::{Result, Transport};

/// How much longer rank 0 waits once it knows that the job cannot start, so that latecomers hear why.
const LATECOMERS: Duration = Duration::from_secs(2);

/// Where a job meets.
#[derive(Debug, PartialEq)]
pub(crate) struct Venue {
    /// The host of rank 0, if the job spans hosts. Otherwise everything stays on loopback.
    pub host: Option<String>,
    pub port: u16,
    pub token: String,
}

pub(super) struct Meeting {
    /// Takes this rank's links.
    pub door: Door,
    /// Every rank's door.
    pub addresses: Vec<SocketAddr>,
    /// On rank 0, a connection to each other rank. On those, the one to rank 0.
    pub controls: BTreeMap<usize, TcpStream>,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Welcome(Vec<SocketAddr>),
    Refusal(Verdict),
}

/// Processes need a moment to start, however short the timeout.
pub(super) fn patience(job: &Job) -> Duration {
    job.settings.timeout.clamp(Duration::from_secs(3), Duration::from_secs(1 << 30))
}

pub(super) fn meet(
    job: &Job,
    venue: &Venue,
    transport: Transport,
    open_door: impl FnOnce(SocketAddr) -> Result<Door>,
) -> Result<Meeting> {
    let _span = tracing::debug_span!("rendezvous", rank = job.rank).entered();
    let (master, local) = match &venue.host {
        None => ((Ipv4Addr::LOCALHOST, venue.port).into(), IpAddr::from(Ipv4Addr::LOCALHOST)),
        Some(host) => {
            // IPv4 first, so that all hosts choose alike. Any interface, since a host's own name may mean loopback.
            let found =
                (host.as_str(), venue.port).to_socket_addrs().to(format_args!("look up MASTER_ADDR `{host}`"))?;
            let master = found.min_by_key(SocketAddr::is_ipv6).ok_or("it has no address").to("look up MASTER_ADDR")?;
            (master, if master.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() })
        }
    };
    let door = open_door((local, 0).into())?;
    if job.rank == 0 {
        return receive_ranks(job, venue, transport, local, door);
    }
    let purpose =
        Purpose::Join { world_size: job.settings.world_size, transport: transport.to_string(), port: door.port() };
    let (stream, answer) = call_rank_0(job, master, &Hello::new(&venue.token, job.rank, purpose))?;
    match answer {
        Answer::Refusal(verdict) => Err(job.fail(verdict)),
        Answer::Welcome(mut addresses) => {
            // Whoever rank 0 sees on loopback is on its host.
            addresses.iter_mut().filter(|door| door.ip().is_loopback()).for_each(|door| door.set_ip(master.ip()));
            Ok(Meeting { door, addresses, controls: [(0, stream)].into() })
        }
    }
}

fn call_rank_0(job: &Job, master: SocketAddr, hello: &Hello) -> Result<(TcpStream, Answer)> {
    let call = || -> io::Result<_> {
        let stream = TcpStream::connect_timeout(&master, Duration::from_secs(2))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(patience(job) + LATECOMERS))?;
        write_note(&stream, hello)?;
        let answer = read_note(&stream)?;
        stream.set_read_timeout(None)?;
        Ok((stream, answer))
    };
    let start = Instant::now();
    loop {
        match call() {
            Ok(answered) => return Ok(answered),
            Err(error) if start.elapsed() > patience(job) => {
                let reason = match error.kind() {
                    io::ErrorKind::UnexpectedEof => "it hangs up, as it does when GIRANDOLE_TOKEN differs".into(),
                    _ => error.to_string(),
                };
                let (rank, seconds) = (job.rank, start.elapsed().as_secs());
                let cause = format!("it never joined: rank {rank} tried {master} for {seconds} s ({reason})");
                return Err(job.fail(Verdict::bare(0, &cause)));
            }
            Err(_) => std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(1), 4 * TICK)),
        }
        job.check()?;
    }
}

fn receive_ranks(job: &Job, venue: &Venue, transport: Transport, local: IpAddr, door: Door) -> Result<Meeting> {
    let size = job.settings.world_size;
    let (announce, arrivals) = unbounded();
    let entrance = Door::open((local, venue.port).into(), &venue.token, move |hello, stream| {
        let _ = announce.send((hello, stream));
    })?;
    let mut addresses = vec![SocketAddr::from((Ipv4Addr::LOCALHOST, door.port())); size];
    let (mut controls, mut refused, mut verdict) = (BTreeMap::new(), Vec::new(), None);
    let mut deadline = Instant::now() + patience(job);
    while controls.len() + refused.len() < size - 1 && Instant::now() < deadline {
        job.check()?;
        let Some((hello, stream)) = take(&arrivals, TICK) else { continue };
        let (Purpose::Join { world_size, transport: theirs, port }, Ok(from)) = (hello.purpose, stream.peer_addr())
        else {
            continue;
        };
        let fields = [
            ("protocol version", hello.protocol.to_string(), PROTOCOL.to_string()),
            ("world size", world_size.to_string(), size.to_string()),
            ("transport", theirs, transport.to_string()),
        ];
        let cause = match fields.iter().find(|(_, theirs, ours)| theirs != ours) {
            Some((field, theirs, ours)) => format!("its {field} differs: it has {theirs} where rank 0 has {ours}"),
            None if !(1..size).contains(&hello.rank) || controls.contains_key(&hello.rank) => {
                "two processes claim to be this rank; give each its own RANK".into()
            }
            None => {
                addresses[hello.rank] = (from.ip().to_canonical(), port).into();
                controls.insert(hello.rank, stream);
                continue;
            }
        };
        verdict.get_or_insert(Verdict::bare(hello.rank, &cause));
        refused.push(stream);
        deadline = deadline.min(Instant::now() + LATECOMERS);
    }
    drop(entrance);

    let missing: Vec<_> = (1..size).filter(|rank| !controls.contains_key(rank)).collect();
    let verdict = verdict.or_else(|| {
        let (seconds, port) = (patience(job).as_secs(), venue.port);
        let cause = format!(
            "it never joined: rank 0 waited {seconds} s on port {port} for ranks {missing:?}; \
             check that they started, with the same MASTER_ADDR, MASTER_PORT and GIRANDOLE_TOKEN"
        );
        missing.first().map(|&rank| Verdict::bare(rank, &cause))
    });
    let answer = match verdict {
        Some(verdict) => Answer::Refusal(Verdict { reporter: 0, ..verdict }),
        None => Answer::Welcome(addresses),
    };
    for stream in controls.values().chain(&refused) {
        // A rank that has died meanwhile is found by the control plane.
        let _ = write_note(stream, &answer);
    }
    match answer {
        Answer::Refusal(verdict) => Err(job.fail(verdict)),
        Answer::Welcome(addresses) => Ok(Meeting { door, addresses, controls }),
    }
}
