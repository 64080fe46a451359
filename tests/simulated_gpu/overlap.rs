//! Transfers and sums run beside a rank's work, and neither hold up the other.

use std::time::Duration;

use candle_core::{DType, Tensor};
use girandole_comm::{Group, InPlace, LaunchOptions, SendHandle, launch};

use crate::driver::{self, Log, job};
use crate::streams::{CHAIN, meet, message, receive};

/// What is held up here stays so until the deadline.
fn short_job(ranks: usize) -> LaunchOptions {
    job(ranks).timeout(Duration::from_secs(15))
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_receive_holds_no_multiprocessor_until_its_tensors_are_computed() {
    launch(&short_job(2), |comm| {
        comm.connect(&[(0, 1)], &[])?;
        meet(&comm)?;
        if comm.rank() == 1 {
            assert_eq!(receive(&comm, 0)?.to_vec1::<f32>()?, [3.; 25]);
            return Ok(());
        }
        driver::pause(0, true);
        Log::take();
        let send = comm.isend(1, 0, message(&comm, 3.)?)?;
        std::thread::sleep(Duration::from_millis(300));
        let log = Log::take();
        driver::pause(0, false);
        assert_eq!(log.count(1, "receive"), 0);
        Ok(send.wait()?)
    })
    .unwrap();
}

#[test]
#[ignore = "needs the simulated driver"]
fn products_leave_nccl_the_multiprocessors_that_it_may_take() {
    const MULTIPROCESSORS: usize = 108;
    let numbers = |log: &Log, call| -> Vec<usize> {
        log.on(0, call).map(|call| call.detail.split(' ').next().unwrap().parse().unwrap()).collect()
    };
    launch(&job(3), |comm| Ok(comm.connect(&CHAIN, &[Group::new([0, 1])])?)).unwrap();
    let log = Log::take();
    // All ranks, a link each way, and the pair.
    assert_eq!(numbers(&log, "communicator"), [4, 2, 2, 4]);
    assert_eq!(numbers(&log, "multiprocessors for products"), [MULTIPROCESSORS - 4]);

    launch(&job(1), |comm| Ok(comm.barrier()?)).unwrap();
    assert_eq!(numbers(&Log::take(), "multiprocessors for products"), [0; 0], "a rank alone keeps them all");
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_large_sum_that_waits_for_a_peer_holds_up_no_transfer() {
    let pair = Group::new([0, 1]);
    launch(&short_job(3), |comm| {
        comm.connect(&CHAIN, std::slice::from_ref(&pair))?;
        let start = || -> driver::Outcome<_> {
            let large = Tensor::zeros(33 << 20, DType::F32, comm.device())?;
            Ok(comm.start_in_place(InPlace::Sum, &[large, Tensor::new(1f64, comm.device())?], &pair)?)
        };
        let early = (comm.rank() == 1).then(start).transpose()?;
        match comm.rank() {
            1 => comm.isend(2, 0, message(&comm, 2.)?)?.wait()?,
            2 => assert_eq!(receive(&comm, 1)?.to_vec1::<f32>()?, [2.; 25]),
            _ => {}
        }
        meet(&comm)?;
        let late = (comm.rank() == 0).then(start).transpose()?;
        Ok(early.or(late).map(|sum| sum.wait()).transpose().map(drop)?)
    })
    .unwrap();
}

#[test]
#[ignore = "needs the simulated driver"]
fn two_stalled_sends_on_one_link_hold_up_no_other_link() {
    launch(&short_job(3), |comm| {
        comm.connect(&CHAIN, &[])?;
        let mut stalled = Vec::new();
        if comm.rank() == 1 {
            stalled = vec![comm.isend(0, 0, message(&comm, 1.)?)?, comm.isend(0, 0, message(&comm, 2.)?)?];
            comm.isend(2, 0, message(&comm, 3.)?)?.wait()?;
        } else if comm.rank() == 2 {
            assert_eq!(receive(&comm, 1)?.to_vec1::<f32>()?, [3.; 25]);
        }
        assert!(stalled.iter().all(|send| !send.is_done()));
        meet(&comm)?;
        for value in [1., 2.].into_iter().filter(|_| comm.rank() == 0) {
            assert_eq!(receive(&comm, 1)?.to_vec1::<f32>()?, [value; 25]);
        }
        Ok(stalled.into_iter().try_for_each(SendHandle::wait)?)
    })
    .unwrap();
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_receive_does_not_wait_for_memory_that_the_ranks_work_has_yet_to_free() {
    let pair = Group::new([1, 2]);
    launch(&short_job(3), |comm| {
        comm.connect(&CHAIN, std::slice::from_ref(&pair))?;
        let term = [Tensor::new(1f32, comm.device())?];
        let sum = || comm.start_in_place(InPlace::Sum, &term, &pair)?.wait();
        let mut kept = None;
        if comm.rank() == 0 {
            for value in [1., 2.] {
                comm.isend(1, 0, message(&comm, value)?)?.wait()?;
            }
        } else if comm.rank() == 1 {
            let to_free = (receive(&comm, 0)?, message(&comm, 0.)?);
            comm.synchronize()?;
            // From here on its work waits for rank 2.
            sum()?;
            drop(to_free);
            kept = Some(receive(&comm, 0)?);
        }
        meet(&comm)?;
        (comm.rank() == 2).then(sum).transpose()?;
        assert!(kept.is_none_or(|tensor| tensor.to_vec1::<f32>().unwrap() == [2.; 25]));
        Ok(())
    })
    .unwrap();
}
