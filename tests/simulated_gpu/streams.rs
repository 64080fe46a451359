//! Streams, devices and shutdown, on the communicator alone.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::{Device, Tensor};
use girandole_comm::{Communicator, Group, Message, SendHandle, launch};

use crate::driver::{self, Log, Outcome, job};

pub const CHAIN: [(usize, usize); 4] = [(0, 1), (1, 0), (1, 2), (2, 1)];

pub fn message(comm: &Communicator, value: f32) -> Outcome<Message> {
    Ok(Message::new(vec![Some(Tensor::new(&[value; 25], comm.device())?)]))
}

pub fn receive(comm: &Communicator, peer: usize) -> Outcome<Tensor> {
    Ok(comm.irecv(peer, 0)?.wait()?.tensors.remove(0).unwrap())
}

/// Waits for the other ranks without touching the device.
pub fn meet(comm: &Communicator) -> Outcome {
    Ok(comm.all_gather_bytes(&[]).map(drop)?)
}

#[test]
#[ignore = "needs the simulated driver"]
fn each_link_and_each_group_has_a_stream_and_a_communicator_of_its_own() {
    let pair = Group::new([0, 1]);
    launch(&job(3), |comm| Ok(comm.connect(&CHAIN, std::slice::from_ref(&pair))?)).unwrap();
    let log = Log::take();
    let warm_ups = ["send", "receive", "all-reduce"].map(|name| log.streams(1, name));
    assert_eq!(warm_ups.each_ref().map(BTreeSet::len), [2, 2, 2]);
    let distinct: BTreeSet<_> = warm_ups.into_iter().flatten().collect();
    let compute = log.on(1, "stream").next().unwrap().stream;
    assert!(distinct.len() == 6 && !distinct.contains(&compute));
    assert_eq!(["communicator", "destroy", "abort"].map(|name| log.count(1, name)), [6, 6, 0]);
    let on_1 = || log.0.iter().filter(|call| call.device == 1);
    assert!(log.count(1, "load module") > 0);
    assert_eq!(log.on(1, "release threshold").map(|call| &call.detail).collect::<Vec<_>>(), [&u64::MAX.to_string(); 2]);
    assert!(on_1().skip_while(|call| call.name != "communicator").all(|call| call.name != "load module"));
}

#[test]
#[ignore = "needs the simulated driver"]
fn an_issued_but_incomplete_transfer_holds_up_neither_another_peer_nor_a_collective() {
    launch(&job(3), |comm| {
        comm.connect(&CHAIN, &[])?;
        meet(&comm)?;
        let mut stalled = None;
        if comm.rank() == 1 {
            Log::take();
            stalled = Some(comm.isend(0, 0, message(&comm, 1.)?)?);
            comm.isend(2, 0, message(&comm, 2.)?)?.wait()?;
            assert_eq!(Log::take().streams(1, "send").len(), 2, "both are issued");
        } else if comm.rank() == 2 {
            assert_eq!(receive(&comm, 1)?.to_vec1::<f32>()?, [2.; 25]);
        }
        assert_eq!(comm.all_reduce(&Tensor::new(1f32, comm.device())?, &Group::world(3))?.to_scalar::<f32>()?, 3.);
        assert!(stalled.iter().all(|send| !send.is_done()));
        meet(&comm)?;
        if comm.rank() == 0 {
            assert_eq!(receive(&comm, 1)?.to_vec1::<f32>()?, [1.; 25]);
        }
        Ok(stalled.map_or(Ok(()), SendHandle::wait)?)
    })
    .unwrap();
}

#[test]
#[ignore = "needs the simulated driver"]
fn the_host_runs_ahead_of_a_busy_gpu_and_nothing_passes_through_host_memory() {
    launch(&job(2), |comm| {
        comm.connect(&[(0, 1)], &[])?;
        let mine = message(&comm, 3.)?;
        meet(&comm)?;
        if comm.rank() == 0 {
            driver::pause(0, true);
            Log::take();
        }
        meet(&comm)?;
        let sent = (comm.rank() == 0).then(|| comm.isend(1, 0, mine.clone())).transpose()?;
        let doubled = (mine.tensors[0].as_ref().unwrap() * 2.)?;
        if sent.is_some() {
            driver::pause(0, false);
        }
        let term = if sent.is_some() { doubled } else { receive(&comm, 0)? };
        let sum = comm.all_reduce(&term, &Group::world(2))?.copy()?;
        meet(&comm)?;
        if comm.rank() == 0 {
            let log = Log::take();
            assert!(log.0.iter().all(|call| !["upload", "download", "synchronize"].contains(&&*call.name)));
            assert!(log.count(1, "receive") == 1 && log.streams(1, "receive").is_subset(&log.streams(1, "allocate")));
        }
        meet(&comm)?;
        assert_eq!(sum.to_vec1::<f32>()?, [9.; 25]);
        Ok(())
    })
    .unwrap();
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_barrier_first_of_all_creates_nothing_on_the_current_device() {
    let elsewhere = CudaContext::new(0).unwrap();
    launch(&job(2), |comm| {
        elsewhere.bind_to_thread()?;
        Ok(comm.barrier()?)
    })
    .unwrap();
    let log = Log::take();
    log.assert_each_rank_kept_to_its_device();
    assert_eq!(log.on(1, "all-reduce").filter(|call| call.detail.starts_with("4 bytes")).count(), 1);
}

#[test]
#[ignore = "needs the simulated driver"]
fn tasks_that_each_see_one_gpu_run() {
    let options = job(3);
    driver::show_gpus(1, true);
    launch(&options, |comm| Ok(comm.barrier()?)).unwrap();
    driver::show_gpus(8, false);
    Log::take().assert_each_rank_kept_to_its_device();
}

#[test]
#[ignore = "needs the simulated driver"]
fn two_ranks_on_one_gpu_or_none_are_explained_at_the_start() {
    for (gpus, words) in [(2, "rank 2 failed: it has the same GPU as rank 0"), (0, "could not find a GPU")] {
        let options = job(3);
        driver::show_gpus(gpus, false);
        let report = launch(&options, |_| -> Outcome { unreachable!() }).unwrap_err().to_string();
        assert!(report.contains(words), "{report}");
    }
    driver::show_gpus(8, false);
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_tensor_on_another_device_is_refused() {
    launch(&job(1), |comm| {
        let refusal = comm.all_reduce(&Tensor::new(1f32, &Device::Cpu)?, &Group::world(1)).unwrap_err();
        assert!(refusal.to_string().contains("is bound to"), "{refusal}");
        Ok(comm.barrier()?)
    })
    .unwrap();
}

/// Rank 0's GPU never moves. Rank 1 waits for a message from it, or else reads a sum with it without `synchronize`: a
/// call with no deadline.
fn read_from_a_stuck_gpu(timeout: Duration, is_message: bool, meanwhile: impl Fn() + Sync) -> String {
    let error = launch(&job(2).timeout(timeout), |comm| {
        comm.connect(&[(0, 1)], &[])?;
        meet(&comm)?;
        if comm.rank() == 0 {
            driver::pause(0, true);
        }
        let mine = Tensor::new(1f32, comm.device())?;
        let result = match comm.rank() {
            0 if is_message => comm.isend(1, 0, message(&comm, 1.)?).map(|_| mine)?,
            _ if is_message => receive(&comm, 0)?,
            _ => comm.all_reduce(&mine, &Group::world(2))?,
        };
        if comm.rank() == 1 {
            meanwhile();
            result.to_device(&Device::Cpu)?;
        }
        Ok(())
    });
    driver::pause(0, false);
    let log = Log::take();
    assert_eq!([0, 1].map(|device| log.count(device, "abort")), [2, 2]);
    error.unwrap_err().to_string()
}

#[test]
#[ignore = "needs the simulated driver"]
fn the_watchdog_frees_a_rank_that_is_blocked_on_its_gpu() {
    for is_message in [true, false] {
        let report = read_from_a_stuck_gpu(Duration::from_secs(2), is_message, || ());
        assert!(report.starts_with("rank 0 failed: its GPU does not finish"), "{report}");
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn an_error_inside_nccl_fails_the_job_without_waiting_for_the_timeout() {
    let (start, timeout) = (Instant::now(), Duration::from_secs(50));
    let report = read_from_a_stuck_gpu(timeout, false, || driver::break_network(1));
    assert!(report.starts_with("rank 1 failed") && report.contains("ncclRemoteError"), "{report}");
    assert!(start.elapsed() < timeout);
}
