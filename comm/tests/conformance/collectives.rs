use std::time::{Duration, SystemTime, UNIX_EPOCH};

use candle_core::{DType, Device, Tensor};
use girandole_comm::{Group, InPlace};

use crate::{Backend, Outcome, RANKS, filled, message, receive, values};

pub fn an_all_reduce_sums_any_size_in_any_group(backend: Backend) {
    let groups = [Group::world(RANKS), Group::new([3, 0]), Group::new([1, 2, 3]), Group::new([2])];
    backend.succeeds(|comm| {
        comm.connect(&[], &groups)?;
        for group in groups.iter().filter(|group| group.contains(comm.rank())) {
            let factor: usize = group.ranks().iter().map(|rank| rank + 1).sum();
            for (dims, dtype) in [(&[][..], DType::F32), (&[0, 2], DType::F32), (&[3, 1], DType::I64)]
                .into_iter()
                .chain([(&[9001][..], DType::F32), (&[7, 4099], DType::F64)])
            {
                let numbers = |factor: usize| (1..=dims.iter().product()).map(move |n: usize| (n * factor) as f64);
                let mine = Tensor::from_iter(numbers(comm.rank() + 1), &Device::Cpu)?.to_dtype(dtype)?.reshape(dims)?;
                let sum = comm.all_reduce(&mine.to_device(comm.device())?, group)?;
                assert_eq!((sum.dims(), sum.dtype()), (dims, dtype));
                assert!(values(comm, &sum)?.into_iter().eq(numbers(factor)));
            }
        }
        Ok(())
    });
}

pub fn an_all_reduce_gives_all_members_the_same_bits_every_time(backend: Backend) {
    backend.succeeds(|comm| {
        // Terms so unlike in size that the order of adding them shows.
        let terms = (0..30_000).map(|index| ((index * 7 + comm.rank()) as f32).sin() * 30f32.powi(comm.rank() as i32));
        let mine = Tensor::from_iter(terms, comm.device())?.reshape((100, 300))?.t()?;
        let mut results = Vec::new();
        for late in 0..RANKS {
            std::thread::sleep(Duration::from_millis(if comm.rank() == late { 10 } else { 0 }));
            let sum = values(comm, &comm.all_reduce(&mine, &Group::world(RANKS))?)?;
            results
                .extend(comm.all_gather_bytes(&sum.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())?);
        }
        assert!(results.iter().all(|result| *result == results[0]));
        Ok(())
    });
}

pub fn the_result_of_a_collective_is_each_ranks_own(backend: Backend) {
    backend.succeeds(|comm| {
        let (world, one) = (Group::world(RANKS), filled(comm, 1., 2)?);
        let alone = comm.all_reduce(&one, &Group::new([comm.rank()]))?;
        let shared = comm.broadcast(Some(&filled(comm, 7., 2)?), 0, &world)?;
        for result in [alone, comm.all_reduce(&one, &world)?, shared] {
            let mine = filled(comm, 10. + comm.rank() as f32, 2)?;
            result.slice_set(&mine, 0, 0)?;
            comm.barrier()?;
            assert_eq!((values(comm, &result)?, values(comm, &one)?), (values(comm, &mine)?, vec![1.; 2]));
        }
        Ok(())
    });
}

pub fn collectives_in_place_cover_many_tensors_beside_other_work(backend: Backend) {
    let (world, pair) = (Group::world(RANKS), Group::new([1, 3]));
    // In CPU memory the third spans several buckets, and each change of dtype starts one.
    let forms = [(5, DType::F32), (0, DType::F32), (600_001, DType::F32), (3, DType::F64), (7, DType::F32)];
    let numbers = |count: usize, factor: usize| (0..count).map(move |at| ((at % 1009 + count) * factor) as f64);
    backend.succeeds(|comm| {
        comm.connect(&[], std::slice::from_ref(&pair))?;
        // Each is a view, between two elements that must stay.
        let padded = |(count, dtype)| -> Outcome<Tensor> {
            let all = [-1.0].into_iter().chain(numbers(count, comm.rank() + 1)).chain([-1.0]);
            Ok(Tensor::from_iter(all, &Device::Cpu)?.to_dtype(dtype)?.to_device(comm.device())?)
        };
        let mut started = Vec::new();
        for (collective, group, factor) in [(InPlace::Sum, &world, 10), (InPlace::Broadcast(3), &pair, 4)] {
            if group.contains(comm.rank()) {
                let tensors = forms.map(padded).into_iter().collect::<Outcome<Vec<_>>>()?;
                let views = tensors.iter().map(|tensor| tensor.narrow(0, 1, tensor.elem_count() - 2));
                let handle = comm.start_in_place(collective, &views.collect::<Result<Vec<_>, _>>()?, group)?;
                started.push((handle, tensors, factor));
            }
        }
        comm.isend(comm.rank() ^ 1, 0, message(comm, 1., 1)?)?;
        assert_eq!(receive(comm, comm.rank() ^ 1, 0)?, [1.]);
        for (handle, tensors, factor) in started {
            handle.wait()?;
            for (tensor, (count, _)) in tensors.iter().zip(forms) {
                assert!(
                    values(comm, tensor)?
                        .into_iter()
                        .eq([-1.0].into_iter().chain(numbers(count, factor)).chain([-1.0]))
                );
            }
        }
        Ok(())
    });
}

pub fn a_reduce_scatter_and_then_an_all_gather_give_the_sum(backend: Backend) {
    let group = Group::new([0, 1, 3]);
    // One has no shards, one has equal ones, and the last shard of the others is longer.
    let forms = [(47, DType::F32), (96, DType::F32), (0, DType::F32), (600_001, DType::F32), (50, DType::F64)];
    let numbers = |count: usize, factor: usize| (0..count).map(move |at| ((at % 1009 + count) * factor) as f64);
    backend.succeeds(|comm| {
        comm.connect(&[], std::slice::from_ref(&group))?;
        let Some(position) = group.ranks().iter().position(|&rank| rank == comm.rank()) else { return Ok(()) };
        let own = |(count, dtype)| {
            Tensor::from_iter(numbers(count, comm.rank() + 1), &Device::Cpu)?.to_dtype(dtype)?.to_device(comm.device())
        };
        let tensors = forms.map(own).into_iter().collect::<Result<Vec<_>, _>>()?;
        for collective in [InPlace::ReduceScatter, InPlace::AllGather] {
            comm.start_in_place(collective, &tensors, &group)?.wait()?;
            for (tensor, (count, _)) in tensors.iter().zip(forms) {
                let shard = InPlace::shard(count, 3, position).filter(|_| matches!(collective, InPlace::ReduceScatter));
                let (part, sums) = (shard.unwrap_or(0..count), Vec::from_iter(numbers(count, 7)));
                assert!(values(comm, tensor)?[part.clone()] == sums[part], "{collective:?} of {count}");
            }
        }
        Ok(())
    });
}

pub fn a_broadcast_carries_shape_and_dtype(backend: Backend) {
    let groups = [Group::world(RANKS), Group::new([1, 2]), Group::new([2])];
    backend.succeeds(|comm| {
        comm.connect(&[], &groups)?;
        for group in groups.iter().filter(|group| group.contains(comm.rank())) {
            let tensor = Tensor::new(&[[1u32, 2, 3], [4, 5, 6]], comm.device())?.t()?;
            let got = comm.broadcast((comm.rank() == 2).then_some(&tensor), 2, group)?;
            assert_eq!((got.dims(), got.dtype()), (&[3, 2][..], DType::U32));
            assert_eq!(values(comm, &got)?, [1., 4., 2., 5., 3., 6.]);
        }
        Ok(())
    });
}

pub fn bytes_of_any_length_are_gathered_in_rank_order(backend: Backend) {
    let bytes = |rank: usize| vec![rank as u8; [0, 1, 3 << 20, 17][rank]];
    backend.succeeds(|comm| {
        assert!(comm.all_gather_bytes(&bytes(comm.rank()))?.into_iter().eq((0..RANKS).map(bytes)));
        Ok(())
    });
}

pub fn a_barrier_waits_for_the_last_rank(backend: Backend) {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos().to_be_bytes();
    backend.succeeds(|comm| {
        std::thread::sleep(Duration::from_millis(if comm.rank() == 2 { 100 } else { 0 }));
        let entered = now();
        comm.barrier()?;
        let left = now();
        assert!(comm.all_gather_bytes(&entered)?.iter().all(|entered| entered[..] <= left[..]));
        Ok(())
    });
}

pub fn marks_measure_time_in_order(backend: Backend) {
    backend.succeeds(|comm| {
        let start = comm.mark()?;
        comm.synchronize()?;
        std::thread::sleep(Duration::from_millis(20));
        let end = comm.mark()?;
        comm.synchronize()?;
        assert!((0.019..19.).contains(&end.seconds_since(&start)?));
        Ok(())
    });
}
