use candle_core::{DType, Device, Tensor, Var};
use girandole_comm::{Group, Message, SendHandle};

use crate::{Backend, Outcome, RANKS, filled, message, receive, values};

/// More floats than the sockets of a link can buffer.
const LARGE: usize = 4 << 20;

fn arrives_unchanged(backend: Backend, make: impl Fn(&Device) -> Outcome<Vec<Option<Tensor>>> + Sync) {
    backend.succeeds(|comm| {
        if comm.rank() == 0 {
            comm.isend(1, u64::MAX, Message::new(make(comm.device())?).with_note(*b"note"))?.wait()?;
        } else if comm.rank() == 1 {
            let (got, sent) = (comm.irecv(0, u64::MAX)?.wait()?, make(comm.device())?);
            assert_eq!((&got.note[..], got.tensors.len()), (&b"note"[..], sent.len()));
            let describe = |tensor: &Tensor| (tensor.dtype(), tensor.dims().to_vec(), values(comm, tensor).unwrap());
            for (got, sent) in got.tensors.iter().zip(&sent) {
                assert_eq!(got.as_ref().map(describe), sent.as_ref().map(describe));
            }
        }
        Ok(())
    });
}

pub fn every_dtype_arrives_with_its_values(backend: Backend) {
    use DType::*;
    arrives_unchanged(backend, |device| {
        let numbers = Tensor::arange(0f32, 15., &Device::Cpu)?.reshape((3, 5))?;
        let convert = |dtype| Ok(Some(numbers.to_dtype(dtype)?.to_device(device)?));
        [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3].into_iter().map(convert).collect()
    });
}

pub fn views_scalars_empty_tensors_and_gaps_arrive_together(backend: Backend) {
    arrives_unchanged(backend, |device| {
        let matrix = Tensor::arange(0f32, 12., device)?.reshape((3, 4))?;
        Ok(vec![
            Some(Tensor::new(&[i64::MIN, 7], device)?),
            None,
            Some(matrix.t()?),
            Some(matrix.narrow(0, 1, 2)?),
            Some(matrix.narrow(1, 1, 2)?),
            Some(Tensor::new(2.5f32, device)?.broadcast_as((2, 3))?),
            Some(Tensor::new(-1f64, device)?),
            Some(Tensor::zeros((0, 3), DType::F32, device)?),
            None,
        ])
    });
}

pub fn tags_are_honoured_out_of_order(backend: Backend) {
    backend.succeeds(|comm| {
        if comm.rank() == 0 {
            let sends = [comm.isend(1, 1, message(comm, 10., 3)?)?, comm.isend(1, 2, message(comm, 20., 3)?)?];
            sends.into_iter().try_for_each(SendHandle::wait)?;
        } else if comm.rank() == 1 {
            assert_eq!(receive(comm, 0, 2)?, [20.; 3]);
            assert_eq!(receive(comm, 0, 1)?, [10.; 3]);
        }
        Ok(())
    });
}

pub fn one_tag_is_first_in_first_out_whatever_the_shapes(backend: Backend) {
    let sizes = || [3, 1, 0, 5000, 70_000, 2, LARGE, 1, 4095, 4096, 4097].into_iter().enumerate();
    backend.succeeds(|comm| {
        if comm.rank() == 2 {
            for (index, size) in sizes() {
                comm.isend(1, 7, message(comm, index as f32, size)?)?;
            }
        } else if comm.rank() == 1 {
            let posted = sizes().map(|_| comm.irecv(2, 7)).collect::<Result<Vec<_>, _>>()?;
            // The order of posting counts, not that of waiting.
            for (handle, (index, size)) in posted.into_iter().zip(sizes().collect::<Vec<_>>()).rev() {
                assert!(values(comm, handle.wait()?.tensors[0].as_ref().unwrap())? == vec![index as f64; size]);
            }
        }
        Ok(())
    });
}

pub fn two_kinds_of_message_to_one_peer_are_never_confused(backend: Backend) {
    backend.succeeds(|comm| {
        let peer = comm.rank() ^ 1;
        let value = |sender: usize, tag: u64, microbatch: u64| (sender as u64 * 100 + tag * 10 + microbatch) as f32;
        for (microbatch, tag) in (0..4).flat_map(|microbatch| [(microbatch, 0), (microbatch, 1)]) {
            comm.isend(peer, tag, message(comm, value(comm.rank(), tag, microbatch), 6)?)?;
        }
        for (microbatch, tag) in [1, 0].into_iter().flat_map(|tag| (0..4).map(move |microbatch| (microbatch, tag))) {
            assert_eq!(receive(comm, peer, tag)?, [f64::from(value(peer, tag, microbatch)); 6]);
        }
        Ok(())
    });
}

pub fn neighbours_that_both_send_first_finish(backend: Backend) {
    backend.succeeds(|comm| {
        let peer = comm.rank() ^ 1;
        let send = comm.isend(peer, 0, message(comm, comm.rank() as f32, LARGE)?)?;
        assert!(receive(comm, peer, 0)? == vec![peer as f64; LARGE]);
        Ok(send.wait()?)
    });
}

pub fn a_stalled_transfer_holds_up_neither_other_peers_nor_collectives(backend: Backend) {
    backend.with(|options| options.stash_limit(0)).succeeds(|comm| {
        let mut stalled = None;
        if comm.rank() == 1 {
            stalled = Some(comm.isend(0, 0, message(comm, 1., 2 * LARGE)?)?);
            comm.isend(2, 0, message(comm, 2., 1)?)?.wait()?;
        } else if comm.rank() == 2 {
            assert_eq!(receive(comm, 1, 0)?, [2.]);
        }
        assert_eq!(values(comm, &comm.all_reduce(&filled(comm, 1., 1)?, &Group::world(RANKS))?)?, [4.]);
        assert!(stalled.iter().all(|send| !send.is_done()));
        comm.barrier()?;
        if comm.rank() == 0 {
            assert!(receive(comm, 1, 0)? == vec![1.; 2 * LARGE]);
        }
        Ok(stalled.map_or(Ok(()), SendHandle::wait)?)
    });
}

pub fn a_tensor_dropped_right_after_its_send_arrives_whole(backend: Backend) {
    backend.succeeds(|comm| {
        if comm.rank() == 3 {
            drop(comm.isend(2, 0, message(comm, 5., LARGE)?)?);
            // This would take the memory over, were it free.
            filled(comm, -1., LARGE)?;
        }
        comm.barrier()?;
        if comm.rank() == 2 {
            assert!(receive(comm, 3, 0)? == vec![5.; LARGE]);
        }
        Ok(())
    });
}

pub fn a_posted_receive_lets_a_large_send_end_while_its_rank_waits_elsewhere(backend: Backend) {
    backend.with(|options| options.stash_limit(0)).succeeds(|comm| {
        let posted = (comm.rank() == 1).then(|| comm.irecv(0, 0)).transpose()?;
        if comm.rank() == 0 {
            comm.isend(1, 0, message(comm, 1., LARGE)?)?.wait()?;
        }
        comm.barrier()?;
        if let Some(posted) = posted {
            assert_eq!(posted.wait()?.tensors[0].as_ref().unwrap().dims(), [LARGE]);
        }
        Ok(())
    });
}

pub fn a_variable_arrives_detached_and_as_it_was_when_sent(backend: Backend) {
    backend.succeeds(|comm| {
        if comm.rank() == 0 {
            let weight = Var::new(&[1f32, 2.], comm.device())?;
            let tracked = weight.reshape((2, 1))?.copy()?;
            comm.isend(1, 0, Message::new(vec![Some(weight.as_tensor().clone()), Some(tracked)]))?;
            weight.set(&filled(comm, 9., 2)?)?;
        }
        comm.barrier()?;
        if comm.rank() == 1 {
            for tensor in comm.irecv(0, 0)?.wait()?.tensors.iter().flatten() {
                assert!(!tensor.track_op());
                assert_eq!(values(comm, tensor)?, [1., 2.]);
            }
        }
        Ok(())
    });
}

pub fn a_sender_ahead_of_a_full_stash_is_only_held_back(backend: Backend) {
    backend.with(|options| options.stash_limit(10_000)).succeeds(|comm| {
        for tag in (0..50).filter(|_| comm.rank() == 0) {
            comm.isend(1, tag, message(comm, tag as f32, 1000)?)?;
        }
        comm.barrier()?;
        for tag in (0..50).filter(|_| comm.rank() == 1) {
            assert_eq!(receive(comm, 0, tag)?, [tag as f64; 1000]);
        }
        Ok(())
    });
}

pub fn a_job_ends_well_with_transfers_left_unmatched(backend: Backend) {
    backend.succeeds(|comm| {
        match comm.rank() {
            0 => drop(comm.isend(1, 0, message(comm, 0., 1)?)?),
            1 => drop(comm.isend(2, 0, message(comm, 0., 4 * LARGE)?)?),
            2 => drop(comm.irecv(3, 0)?),
            _ => {}
        }
        Ok(())
    });
}

pub fn connecting_again_adds_links(backend: Backend) {
    backend.succeeds(|comm| {
        comm.connect(&[(3, 0), (0, 1)], &[])?;
        comm.isend((comm.rank() + 1) % RANKS, 0, message(comm, comm.rank() as f32, 1)?)?;
        let previous = (comm.rank() + RANKS - 1) % RANKS;
        assert_eq!(receive(comm, previous, 0)?, [previous as f64]);
        Ok(())
    });
}

pub fn a_call_that_cannot_be_served_is_refused_and_the_job_goes_on(backend: Backend) {
    fn refused<T>(result: girandole_comm::Result<T>, words: &str) {
        let text = result.err().expect(words).to_string();
        assert!(text.contains(words), "{text}");
    }
    backend.succeeds(|comm| {
        let (near, far, one) = (comm.rank() ^ 1, comm.rank() ^ 2, filled(comm, 1., 1)?);
        refused(comm.isend(far, 0, Message::default()), "no link");
        refused(comm.irecv(usize::MAX, 0), "no link");
        refused(comm.isend(near, 0, Message::default().with_note(vec![0; 65_537])), "64 KiB");
        refused(comm.isend(near, 0, Message::new(vec![None; 4097])), "4096");
        refused(comm.isend(near, 0, Message::new(vec![Some(one.broadcast_as(1 << 33)?)])), "16 GiB");
        refused(comm.all_reduce(&one, &Group::new([comm.rank(), far])), "no group");
        refused(comm.all_reduce(&one, &Group::new([far])), "not one of them");
        refused(comm.broadcast(None, comm.rank(), &Group::world(RANKS)), "must pass a tensor");
        refused(comm.broadcast(None, RANKS, &Group::world(RANKS)), "is not in");
        refused(comm.connect(&[(0, RANKS)], &[]), "does not join");
        refused(comm.connect(&[], &[Group::new([])]), "not a group");
        Ok(comm.barrier()?)
    });
}
