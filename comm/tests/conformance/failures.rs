use std::time::Duration;

use girandole_comm::{Communicator, Group};

use crate::{Backend, Outcome, RANKS, filled, message, receive};

fn with_short_timeout(backend: Backend) -> Backend {
    // Real NCCL needs seconds to connect.
    let on_hardware = std::env::var_os("GIRANDOLE_TEST_GPU").is_some();
    backend.with(|options| options.timeout(Duration::from_secs(if on_hardware { 30 } else { 2 })))
}

/// Stands for a user's code that is stuck, but lets the test end.
fn stall(comm: &Communicator) -> Outcome {
    loop {
        comm.check()?;
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn an_error_stops_every_rank_with_its_cause(backend: Backend) {
    let report = backend.fails(2, "no such file", |comm| {
        comm.barrier()?;
        match comm.rank() {
            0 => Ok(comm.barrier()?),
            1 => receive(comm, 2, 0).map(drop),
            2 => Err("no such file\nrank 0 failed, says the file".into()),
            _ => stall(comm),
        }
    });
    assert!(!report.lines().any(|line| line.starts_with("rank 0 failed")), "{report}");
}

pub fn a_panic_stops_every_rank_with_its_text(backend: Backend) {
    backend.fails(0, "it panicked: index 9", |comm| {
        assert!(comm.rank() != 0, "index {}", 9);
        Ok(comm.all_reduce(&filled(comm, 1., 1)?, &Group::world(RANKS)).map(drop)?)
    });
}

pub fn the_first_failure_is_the_one_reported(backend: Backend) {
    backend.fails(3, "first", |comm| {
        if comm.rank() == 3 {
            // Even an abort that is ignored fails the job.
            comm.abort("first");
            return Ok(());
        }
        let _ = stall(comm);
        Err(comm.abort("second").into())
    });
}

pub fn a_timeout_blames_the_rank_at_the_end_of_the_waits(backend: Backend) {
    let report = with_short_timeout(backend).fails(3, "in the forward of microbatch 5", |comm| {
        if comm.rank() == 3 {
            comm.set_activity("the forward of microbatch 5".into());
            return stall(comm);
        }
        std::thread::sleep(Duration::from_millis(100 * comm.rank() as u64));
        Ok(comm.irecv(comm.rank() + 1, 0)?.describe("the gradient of microbatch 3".into()).wait().map(drop)?)
    });
    assert!(report.contains("s for the gradient of microbatch 3 from rank"), "{report}");
    if report.starts_with("rank 3 failed") {
        assert_eq!(report.lines().count(), 1 + RANKS, "{report}");
    }
}

pub fn a_deadlock_shows_its_cycle(backend: Backend) {
    with_short_timeout(backend).fails(1, "wait for each other (1 -> 2 -> 1)", |comm| {
        std::thread::sleep(Duration::from_millis(if comm.rank() == 1 { 0 } else { 700 }));
        receive(comm, [1, 2, 1, 2][comm.rank()], 0).map(drop)
    });
}

pub fn a_rank_that_leaves_early_is_named(backend: Backend) {
    with_short_timeout(backend)
        .fails(2, "it finished while", |comm| if comm.rank() == 2 { Ok(()) } else { Ok(comm.barrier()?) });
}

pub fn a_disagreement_names_the_odd_rank_and_the_field(backend: Backend) {
    for odd in [0, 2] {
        backend.fails(odd, "its plan differs: it has `gpipe` where", |comm| {
            comm.agree("model", "same")?;
            Ok(comm.agree("plan", if comm.rank() == odd { "gpipe" } else { "1f1b" })?)
        });
    }
}

pub fn ranks_that_connect_differently_are_stopped(backend: Backend) {
    backend.fails(1, "links and groups", |comm| Ok(comm.connect(&[(0, if comm.rank() == 1 { 2 } else { 3 })], &[])?));
}

pub fn an_all_reduce_of_different_shapes_is_an_error(backend: Backend) {
    backend.fails(3, "it brought f32 [50000]", |comm| {
        let mine = filled(comm, 1., if comm.rank() == 3 { 50_000 } else { 2 })?;
        comm.all_reduce(&mine, &Group::world(RANKS))?;
        Ok(comm.synchronize()?)
    });
}

pub fn a_receive_behind_a_full_stash_is_an_error(backend: Backend) {
    backend.with(|options| options.stash_limit(10_000)).fails(1, "stash limit", |comm| {
        for tag in (0..5).filter(|_| comm.rank() == 0) {
            comm.isend(1, tag, message(comm, 0., 1000)?)?;
        }
        if comm.rank() == 1 { receive(comm, 0, 4).map(drop) } else { Ok(()) }
    });
}
