//! How the ranks find each other: all connect to rank 0, which checks them and sends each all the addresses.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use crossbeam_channel::unbounded;
use serde::{Deserialize, Serialize};

use super::listener::{Hello, Listener, PROTOCOL, Purpose, read_json, write_json};
use crate::endpoint::recv_within;
use crate::error::TryingTo;
use crate::monitor::{Monitor, TICK};
use crate::report::JobFailure;
use crate::{Result, Transport};

/// How much longer rank 0 waits once it knows that the job cannot start, so that late ranks get the reason too.
const REFUSAL_GRACE: Duration = Duration::from_secs(2);

/// The address at which ranks join the job, and the token that they must send.
#[derive(Debug, PartialEq)]
pub(crate) struct Rendezvous {
    /// The host of rank 0, if the job spans hosts. Otherwise everything stays on loopback.
    pub host: Option<String>,
    pub port: u16,
    pub token: String,
}

pub(super) struct Connections {
    /// Accepts the links into this rank.
    pub listener: Listener,
    /// The address of every rank's listener.
    pub addresses: Vec<SocketAddr>,
    /// On rank 0, a connection to each other rank. On those, the one to rank 0.
    pub controls: BTreeMap<usize, TcpStream>,
}

#[derive(Serialize, Deserialize)]
enum JoinReply {
    Welcome(Vec<SocketAddr>),
    Refusal(JobFailure),
}

/// The job's timeout, but at least 3 s, which processes need to start.
pub(super) fn startup_timeout(monitor: &Monitor) -> Duration {
    monitor.settings.timeout.clamp(Duration::from_secs(3), Duration::from_secs(1 << 30))
}

pub(super) fn connect_ranks(
    monitor: &Monitor,
    rendezvous: &Rendezvous,
    transport: Transport,
    open_listener: impl FnOnce(SocketAddr) -> Result<Listener>,
) -> Result<Connections> {
    let _span = tracing::debug_span!("rendezvous", rank = monitor.rank).entered();
    let (master, local) = match &rendezvous.host {
        None => ((Ipv4Addr::LOCALHOST, rendezvous.port).into(), IpAddr::from(Ipv4Addr::LOCALHOST)),
        Some(host) => {
            // IPv4 first, so that all hosts choose alike. Any interface, since a host's own name may mean loopback.
            let found = (host.as_str(), rendezvous.port)
                .to_socket_addrs()
                .trying_to(format_args!("look up MASTER_ADDR `{host}`"))?;
            let master =
                found.min_by_key(SocketAddr::is_ipv6).ok_or("it has no address").trying_to("look up MASTER_ADDR")?;
            (master, if master.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() })
        }
    };
    let listener = open_listener((local, 0).into())?;
    if monitor.rank == 0 {
        return accept_ranks(monitor, rendezvous, transport, local, listener);
    }
    let purpose = Purpose::Join {
        world_size: monitor.settings.world_size,
        transport: transport.to_string(),
        port: listener.port(),
    };
    let (stream, reply) = join_rank_0(monitor, master, &Hello::new(&rendezvous.token, monitor.rank, purpose))?;
    match reply {
        JoinReply::Refusal(failure) => Err(monitor.fail(failure)),
        JoinReply::Welcome(mut addresses) => {
            // A rank that reached rank 0 over loopback is on rank 0's host.
            addresses.iter_mut().filter(|peer| peer.ip().is_loopback()).for_each(|peer| peer.set_ip(master.ip()));
            Ok(Connections { listener, addresses, controls: [(0, stream)].into() })
        }
    }
}

fn join_rank_0(monitor: &Monitor, master: SocketAddr, hello: &Hello) -> Result<(TcpStream, JoinReply)> {
    let try_join = || -> io::Result<_> {
        let stream = TcpStream::connect_timeout(&master, Duration::from_secs(2))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(startup_timeout(monitor) + REFUSAL_GRACE))?;
        write_json(&stream, hello)?;
        let reply = read_json(&stream)?;
        stream.set_read_timeout(None)?;
        Ok((stream, reply))
    };
    let start = Instant::now();
    loop {
        match try_join() {
            Ok(joined) => return Ok(joined),
            Err(error) if start.elapsed() > startup_timeout(monitor) => {
                let reason = match error.kind() {
                    io::ErrorKind::UnexpectedEof => "it hangs up, as it does when GIRANDOLE_TOKEN differs".into(),
                    _ => error.to_string(),
                };
                let (rank, seconds) = (monitor.rank, start.elapsed().as_secs());
                let cause = format!("it never joined: rank {rank} tried {master} for {seconds} s ({reason})");
                return Err(monitor.fail(JobFailure::new(0, &cause)));
            }
            Err(_) => std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(1), 4 * TICK)),
        }
        monitor.check()?;
    }
}

fn accept_ranks(
    monitor: &Monitor,
    rendezvous: &Rendezvous,
    transport: Transport,
    local: IpAddr,
    listener: Listener,
) -> Result<Connections> {
    let size = monitor.settings.world_size;
    let (arrival_sender, arrivals) = unbounded();
    let join_listener = Listener::open((local, rendezvous.port).into(), &rendezvous.token, move |hello, stream| {
        let _ = arrival_sender.send((hello, stream));
    })?;
    let mut addresses = vec![SocketAddr::from((Ipv4Addr::LOCALHOST, listener.port())); size];
    let (mut controls, mut refused, mut failure) = (BTreeMap::new(), Vec::new(), None);
    let mut deadline = Instant::now() + startup_timeout(monitor);
    while controls.len() + refused.len() < size - 1 && Instant::now() < deadline {
        monitor.check()?;
        let Some((hello, stream)) = recv_within(&arrivals, TICK) else { continue };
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
        failure.get_or_insert(JobFailure::new(hello.rank, &cause));
        refused.push(stream);
        deadline = deadline.min(Instant::now() + REFUSAL_GRACE);
    }
    drop(join_listener);

    let missing: Vec<_> = (1..size).filter(|rank| !controls.contains_key(rank)).collect();
    let failure = failure.or_else(|| {
        let (seconds, port) = (startup_timeout(monitor).as_secs(), rendezvous.port);
        let cause = format!(
            "it never joined: rank 0 waited {seconds} s on port {port} for ranks {missing:?}; \
             check that they started, with the same MASTER_ADDR, MASTER_PORT and GIRANDOLE_TOKEN"
        );
        missing.first().map(|&rank| JobFailure::new(rank, &cause))
    });
    let reply = match failure {
        Some(failure) => JoinReply::Refusal(JobFailure { reporter: 0, ..failure }),
        None => JoinReply::Welcome(addresses),
    };
    for stream in controls.values().chain(&refused) {
        // A rank that has died meanwhile is found by the control plane.
        let _ = write_json(stream, &reply);
    }
    match reply {
        JoinReply::Refusal(failure) => Err(monitor.fail(failure)),
        JoinReply::Welcome(addresses) => Ok(Connections { listener, addresses, controls }),
    }
}
