//! Collectives in CPU memory, built from point-to-point messages on routes of their own.

use candle_core::{Device, Tensor};

use crate::endpoint::{Endpoint, SendCompletion};
use crate::header::TensorMeta;
use crate::message::Route;
use crate::report::shorten;
use crate::{Group, Message, Result};

/// An all-reduce is cut into slices of at least this size, below which a message costs more than its bytes.
const SLICE_BYTES: usize = 16 << 10;

/// One call of a collective.
pub(crate) struct CpuCollective<'a> {
    endpoint: &'a Endpoint,
    group: &'a Group,
    name: &'a str,
    /// Differs by group and by name, so ranks that call different collectives never take each other's messages.
    tag: u64,
    sends: Vec<(usize, SendCompletion)>,
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
pub(crate) fn fingerprint(words: impl Iterator<Item = usize>) -> u64 {
    words.fold(0xcbf2_9ce4_8422_2325, |hash, word| (hash ^ word as u64).wrapping_mul(0x0100_0000_01b3))
}

/// Copies a flat tensor's elements into flat views, one after another.
pub(crate) fn overwrite(views: &[Tensor], values: &Tensor) -> Result<()> {
    let mut start = 0;
    for view in views {
        view.slice_set(&values.narrow(0, start, view.elem_count())?, 0, 0)?;
        start += view.elem_count();
    }
    Ok(())
}

impl<'a> CpuCollective<'a> {
    pub fn new(endpoint: &'a Endpoint, group: &'a Group, name: &'a str) -> Self {
        let tag = fingerprint(name.bytes().map(usize::from).chain(group.ranks().iter().copied()));
        Self { endpoint, group, name, tag, sends: Vec::new() }
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<'a> {
        self.group.without(self.endpoint.monitor.rank)
    }

    fn send(&mut self, peer: usize, message: Message) -> Result<()> {
        self.sends.push((peer, self.endpoint.send(Route::collectives(peer), self.tag, message)?));
        Ok(())
    }

    fn receive(&self, peer: usize) -> Result<Message> {
        self.endpoint.wait(&self.endpoint.post(Route::collectives(peer), self.tag)?, || self.name.into())
    }

    /// Waits until all sends are done, after which the caller may change its tensors.
    fn end<T>(self, result: T) -> Result<T> {
        for (peer, completion) in &self.sends {
            completion.wait(&self.endpoint.monitor, *peer, || self.name.into())?;
        }
        Ok(result)
    }

    /// Copies the tensor if ranks share memory, so that its receiver may change it in place.
    fn own_copy(&self, tensor: &Tensor) -> candle_core::Result<Tensor> {
        if self.endpoint.backend.shares_memory() { tensor.force_contiguous() } else { Ok(tensor.clone()) }
    }

    /// A receiver that shares memory may read it after this rank has changed the views.
    fn joined(&self, views: &[Tensor]) -> candle_core::Result<Tensor> {
        if let [only] = views { self.own_copy(only) } else { Tensor::cat(views, 0) }
    }

    /// The first member receives every member's bytes, and sends them all to each.
    pub fn all_gather(mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let first = self.group.ranks()[0];
        let mut all = Message::of(Tensor::from_slice(bytes, bytes.len(), &Device::Cpu)?);
        if self.endpoint.monitor.rank == first {
            for peer in self.others() {
                all.tensors.append(&mut self.receive(peer)?.tensors);
            }
            self.others().try_for_each(|peer| self.send(peer, all.clone()))?;
        } else {
            self.send(first, all)?;
            all = self.receive(first)?;
        }
        self.end(all.tensors.iter().flatten().map(Tensor::to_vec1).collect::<Result<_, _>>()?)
    }

    /// Fails the job if a member's value differs from that of most, or on a tie from the first member's.
    pub fn agree(self, field: &str, value: &str) -> Result<()> {
        let (monitor, ranks) = (&self.endpoint.monitor, self.group.ranks());
        let values = self.all_gather(value.as_bytes())?;
        let Some(outlier) = values.iter().position(|value| *value != values[0]) else { return Ok(()) };
        let votes = |index: usize| values.iter().filter(|&value| *value == values[index]).count();
        let (outlier, majority) = if votes(outlier) > votes(0) { (0, outlier) } else { (outlier, 0) };
        // Long values are quoted from shortly before their first difference.
        let from =
            values[outlier].iter().zip(&values[majority]).take_while(|(a, b)| a == b).count().saturating_sub(100);
        let quote = |index: usize| shorten(&String::from_utf8_lossy(&values[index][from..]), 200);
        let cause = format!(
            "its {field} differs: it has `{}` where rank {} has `{}`; \
             start all ranks with the same program and settings",
            quote(outlier),
            ranks[majority],
            quote(majority)
        );
        Err(monitor.blame(ranks[outlier], &cause))
    }

    /// Returns the message of `root` on every member. Only `root` passes one.
    pub fn broadcast(mut self, message: Option<Message>, root: usize) -> Result<Message> {
        let Some(message) = message else { return self.receive(root) };
        for peer in self.others() {
            self.send(peer, message.clone().try_map(|tensor| self.own_copy(tensor))?)?;
        }
        self.end(message)
    }

    /// Each slice has one owner, which sums it in rank order and sends the sum to all. So all members get the same
    /// bits, and each sends and receives under twice the tensor's size, or a few slices if that is more.
    pub fn all_reduce(mut self, tensor: Tensor) -> Result<Tensor> {
        let (meta, shape, flat) = (TensorMeta::of(&tensor), tensor.shape().clone(), tensor.flatten_all()?);
        let (rank, members) = (self.endpoint.monitor.rank, self.group.ranks());
        let owners = &members[..(meta.bytes() / SLICE_BYTES).clamp(1, members.len())];
        let slice_start = |index: usize| meta.elements() * index / owners.len();
        let mut my_slice = None;
        for (index, &owner) in owners.iter().enumerate() {
            let slice = flat.narrow(0, slice_start(index), slice_start(index + 1) - slice_start(index))?;
            if owner == rank {
                my_slice = Some(slice);
            } else {
                self.send(owner, Message::of(slice).with_note(meta.to_string()))?;
            }
        }
        // The terms are freed once they are sent and summed, before the sums are joined.
        drop((tensor, flat));
        let my_sum = my_slice.map(|slice| self.sum_slice(&slice, &meta)).transpose()?;
        if let Some(sum) = &my_sum {
            self.others().try_for_each(|peer| self.send(peer, Message::of(sum.clone())))?;
        }
        let sums = owners.iter().map(|&owner| match &my_sum {
            Some(sum) if owner == rank => Ok(sum.clone()),
            _ => self.receive(owner)?.into_tensor(),
        });
        let whole = match &sums.collect::<Result<Vec<_>>>()?[..] {
            [only] => self.own_copy(only)?,
            sums => Tensor::cat(sums, 0)?,
        };
        self.end(whole.reshape(shape)?)
    }

    /// `shards` has flat views for each member, if any. This one's get their sum over all members, in rank order.
    pub fn reduce_shards(mut self, shards: &[Option<&[Tensor]>]) -> Result<()> {
        let (rank, mut own) = (self.endpoint.monitor.rank, None);
        for (&member, views) in self.group.ranks().iter().zip(shards).filter_map(|(at, views)| Some((at, (*views)?))) {
            let terms = self.joined(views)?;
            if member == rank {
                own = Some((views, terms));
            } else {
                let note = TensorMeta::of(&terms).to_string();
                self.send(member, Message::of(terms).with_note(note))?;
            }
        }
        if let Some((views, terms)) = own {
            overwrite(views, &self.sum_slice(&terms, &TensorMeta::of(&terms))?)?;
        }
        self.end(())
    }

    /// `shards` is as above. The others' get the values that those members have.
    pub fn gather_shards(mut self, shards: &[Option<&[Tensor]>]) -> Result<()> {
        let members = self.group.ranks().iter().zip(shards).filter_map(|(&member, views)| Some((member, (*views)?)));
        let (own, others): (Vec<_>, Vec<_>) = members.partition(|&(member, _)| member == self.endpoint.monitor.rank);
        for (_, views) in own {
            let values = self.joined(views)?;
            self.others().try_for_each(|peer| self.send(peer, Message::of(values.clone())))?;
        }
        others.into_iter().try_for_each(|(member, views)| overwrite(views, &self.receive(member)?.into_tensor()?))?;
        self.end(())
    }

    fn sum_slice(&self, mine: &Tensor, meta: &TensorMeta) -> Result<Tensor> {
        let term = |member: usize| {
            if member == self.endpoint.monitor.rank {
                return Ok(mine.clone());
            }
            self.receive_matching(member, meta)?.into_tensor()
        };
        let members = self.group.ranks();
        members[1..].iter().try_fold(term(members[0])?, |sum, &member| Ok(sum.add(&term(member)?)?))
    }

    fn receive_matching(&self, peer: usize, meta: &TensorMeta) -> Result<Message> {
        let (monitor, message) = (&self.endpoint.monitor, self.receive(peer)?);
        let theirs = String::from_utf8_lossy(&message.note);
        if theirs != meta.to_string() {
            let cause = format!("it brought {theirs} to an all-reduce to which rank {} brought {meta}", monitor.rank);
            return Err(monitor.blame(peer, &cause));
        }
        Ok(message)
    }

    /// Has the first member compare everyone's dtype and shape, as NCCL never does. On a mismatch it stays out of the
    /// collective, which therefore cannot complete.
    #[cfg(feature = "cuda")]
    pub fn check_shapes(mut self, meta: &TensorMeta) -> Result<()> {
        let first = self.group.ranks()[0];
        if self.endpoint.monitor.rank != first {
            return self.send(first, Message::default().with_note(meta.to_string()));
        }
        self.others().try_for_each(|member| self.receive_matching(member, meta).map(drop))
    }
}
