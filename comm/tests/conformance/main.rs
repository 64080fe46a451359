//! What every backend must do. Each case runs unchanged on all of them, with four ranks.
//!
//! The ranks are threads of this process, unless a launcher started it, as `tests/gpu.sh` does.

mod collectives;
mod failures;
mod transfers;

use std::time::Duration;

use candle_core::{DType, Device, Tensor};
use girandole_comm::{Communicator, Error, LaunchOptions, Message, Transport, launch};

const RANKS: usize = 4;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

struct Backend(LaunchOptions);

impl Backend {
    fn new(transport: Transport, unbuffered: bool) -> Self {
        let alone = LaunchOptions::launcher_world_size().unwrap().is_none();
        let options = LaunchOptions::new(RANKS).transport(transport).unbuffered(unbuffered).in_process(alone);
        Self(options.threads(1).timeout(Duration::from_secs(60)))
    }

    fn with(self, change: impl FnOnce(LaunchOptions) -> LaunchOptions) -> Self {
        Self(change(self.0))
    }

    /// Runs `rank` with a link each way between neighbours.
    fn launch(&self, rank: impl Fn(&Communicator) -> Outcome + Sync) -> Result<Vec<()>, Error> {
        let links: Vec<_> = (1..RANKS).flat_map(|next| [(next - 1, next), (next, next - 1)]).collect();
        launch(&self.0, |comm| {
            comm.connect(&links, &[])?;
            rank(&comm)
        })
    }

    fn succeeds(&self, rank: impl Fn(&Communicator) -> Outcome + Sync) {
        self.launch(rank).unwrap_or_else(|error| panic!("{error}"));
    }

    /// Returns the report, which must blame `culprit` and hold `words`.
    fn fails(&self, culprit: usize, words: &str, rank: impl Fn(&Communicator) -> Outcome + Sync) -> String {
        let error = self.launch(rank).expect_err("the job should fail");
        assert_eq!(error.rank_at_fault(), Some(culprit), "{error}");
        assert!(error.to_string().contains(words), "{error}");
        error.to_string()
    }
}

fn filled(comm: &Communicator, value: f32, count: usize) -> Outcome<Tensor> {
    Ok(Tensor::new(vec![value; count], comm.device())?)
}

fn message(comm: &Communicator, value: f32, count: usize) -> Outcome<Message> {
    Ok(Message::new(vec![Some(filled(comm, value, count)?)]))
}

/// The values, converted on the host so that no kernel is needed.
fn values(comm: &Communicator, tensor: &Tensor) -> Outcome<Vec<f64>> {
    assert!(tensor.device().same_device(comm.device()));
    comm.synchronize()?;
    let tensor = tensor.to_device(&Device::Cpu)?;
    // candle never returns from converting f8 straight to f64.
    let tensor = if tensor.dtype() == DType::F8E4M3 { tensor.to_dtype(DType::F32)? } else { tensor };
    Ok(tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

fn receive(comm: &Communicator, peer: usize, tag: u64) -> Outcome<Vec<f64>> {
    values(comm, comm.irecv(peer, tag)?.wait()?.tensors[0].as_ref().unwrap())
}

macro_rules! suite {
    ($($file:ident::$case:ident,)*) => {
        suite!(threads, Threads, false, $($file $case)*);
        suite!(unbuffered, Threads, true, $($file $case)*);
        suite!(tcp, Tcp, false, $($file $case)*);
        #[cfg(feature = "cuda")]
        suite!(nccl, Nccl, false, $($file $case)*);
    };
    ($backend:ident, $transport:ident, $unbuffered:expr, $($file:ident $case:ident)*) => {
        mod $backend {
            $(#[test]
            fn $case() {
                crate::$file::$case(crate::Backend::new(crate::Transport::$transport, $unbuffered));
            })*
        }
    };
}

suite! {
    transfers::every_dtype_arrives_with_its_values,
    transfers::views_scalars_empty_tensors_and_gaps_arrive_together,
    transfers::tags_are_honoured_out_of_order,
    transfers::one_tag_is_first_in_first_out_whatever_the_shapes,
    transfers::two_kinds_of_message_to_one_peer_are_never_confused,
    transfers::neighbours_that_both_send_first_finish,
    transfers::a_stalled_transfer_holds_up_neither_other_peers_nor_collectives,
    transfers::a_tensor_dropped_right_after_its_send_arrives_whole,
    transfers::a_posted_receive_lets_a_large_send_end_while_its_rank_waits_elsewhere,
    transfers::a_variable_arrives_detached_and_as_it_was_when_sent,
    transfers::a_sender_ahead_of_a_full_stash_is_only_held_back,
    transfers::a_job_ends_well_with_transfers_left_unmatched,
    transfers::connecting_again_adds_links,
    transfers::a_call_that_cannot_be_served_is_refused_and_the_job_goes_on,
    collectives::an_all_reduce_sums_any_size_in_any_group,
    collectives::an_all_reduce_gives_all_members_the_same_bits_every_time,
    collectives::the_result_of_a_collective_is_each_ranks_own,
    collectives::collectives_in_place_cover_many_tensors_beside_other_work,
    collectives::a_reduce_scatter_and_then_an_all_gather_give_the_sum,
    collectives::a_broadcast_carries_shape_and_dtype,
    collectives::bytes_of_any_length_are_gathered_in_rank_order,
    collectives::a_barrier_waits_for_the_last_rank,
    collectives::marks_measure_time_in_order,
    failures::an_error_stops_every_rank_with_its_cause,
    failures::a_panic_stops_every_rank_with_its_text,
    failures::the_first_failure_is_the_one_reported,
    failures::a_timeout_blames_the_rank_at_the_end_of_the_waits,
    failures::a_deadlock_shows_its_cycle,
    failures::a_rank_that_leaves_early_is_named,
    failures::a_disagreement_names_the_odd_rank_and_the_field,
    failures::ranks_that_connect_differently_are_stopped,
    failures::an_all_reduce_of_different_shapes_is_an_error,
    failures::a_receive_behind_a_full_stash_is_an_error,
}

#[test]
fn an_unbuffered_send_is_not_done_until_its_receive_is_posted() {
    Backend::new(Transport::Threads, true).succeeds(|comm| {
        let send = (comm.rank() == 0).then(|| comm.isend(1, 0, Message::default())).transpose()?;
        comm.barrier()?;
        assert!(send.iter().all(|send| !send.is_done()));
        comm.barrier()?;
        let _posted = (comm.rank() == 1).then(|| comm.irecv(0, 0)).transpose()?;
        comm.barrier()?;
        assert!(send.iter().all(|send| send.is_done()));
        Ok(())
    });
}
