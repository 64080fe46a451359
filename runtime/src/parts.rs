//! ZeRO-1: each replica updates one part of every trained tensor, and keeps the optimizer's state for that part alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use candle_core::{DType, Shape, Tensor};
use girandole_comm::{CollectiveHandle, Communicator, Group, InPlace};

use crate::Result;
use crate::batch::share;
use crate::coordinates::Coordinates;
use crate::parameters::{Parameter, Parameters};
use crate::tensor_file::{self, Form};

/// Parts are whole runs of this many elements, which keeps them aligned for the kernels.
const RUN: usize = 16;

/// A replica's part of a tensor's elements, in row-major order. Tensors too small to give each replica one have none.
pub(crate) fn part_of(elements: usize, replicas: usize, replica: usize) -> Option<Range<usize>> {
    let runs = (replicas > 1 && elements / RUN >= replicas).then(|| share(elements / RUN, replicas, replica))?;
    Some(runs.start * RUN..if replica + 1 == replicas { elements } else { runs.end * RUN })
}

/// A view of these elements of a contiguous tensor, or with `None` all of it.
pub(crate) fn view(tensor: &Tensor, part: Option<&Range<usize>>) -> candle_core::Result<Tensor> {
    part.map_or(Ok(tensor.detach()), |part| tensor.detach().flatten_all()?.narrow(0, part.start, part.len()))
}

/// This rank, and those that hold the same stages in the other replicas.
pub(crate) struct Replicas {
    comm: Communicator,
    pub group: Group,
    own: usize,
}

impl Replicas {
    pub fn new(comm: &Communicator, coordinates: Coordinates) -> Self {
        Self { comm: comm.clone(), group: coordinates.replicas_of(coordinates.rank), own: coordinates.replica }
    }

    fn part(&self, elements: usize, replica: usize) -> Option<Range<usize>> {
        part_of(elements, self.group.ranks().len(), replica)
    }

    /// Leaves each trained parameter with this replica's part to update.
    pub fn divide(&self, parameters: &mut Parameters, masters_too: bool) -> Result<()> {
        for parameter in parameters.by_name.values_mut().filter(|parameter| parameter.role.is_optimized()) {
            self.part(parameter.whole().elem_count(), self.own)
                .map_or(Ok(()), |part| parameter.keep_part(part, masters_too))?;
        }
        Ok(())
    }

    /// Gives every replica the parts of the weights that the others have updated.
    pub fn share_weights(&self, parameters: &Parameters) -> Result<()> {
        let divided = || parameters.by_name.values().filter(|parameter| parameter.part.is_some());
        self.share(&divided().map(|parameter| parameter.most_exact().detach()).collect::<Vec<_>>())?;
        Ok(divided().filter(|parameter| parameter.has_whole_master()).try_for_each(Parameter::refresh)?)
    }

    fn share(&self, tensors: &[Tensor]) -> Result<()> {
        let start = |(replica, &root): (usize, &usize)| -> Result<CollectiveHandle> {
            let parts = tensors.iter().map(|tensor| view(tensor, self.part(tensor.elem_count(), replica).as_ref()));
            let parts = parts.collect::<candle_core::Result<Vec<_>>>()?;
            Ok(self.comm.start_in_place(InPlace::Broadcast(root), &parts, &self.group)?)
        };
        let roots = self.group.ranks().iter().enumerate().filter(|_| !tensors.is_empty());
        Ok(roots.map(start).collect::<Result<Vec<_>>>()?.into_iter().try_for_each(|handle| handle.wait().map(drop))?)
    }

    /// All replicas call this together.
    pub fn assemble(&self, stored: &Stored) -> Result<Tensor> {
        let Some(shape) = &stored.whole else { return Ok(stored.own.clone()) };
        let whole = Tensor::zeros(shape, stored.own.dtype(), stored.own.device())?;
        view(&whole, self.part(shape.elem_count(), self.own).as_ref())?.slice_set(&stored.own, 0, 0)?;
        self.share(std::slice::from_ref(&whole))?;
        self.comm.synchronize()?;
        Ok(whole)
    }

    /// The first replica writes the file, one whole tensor at a time, and gets their checksums. The others only send
    /// their parts.
    pub fn write(&self, path: &Path, tensors: &[Stored]) -> Result<BTreeMap<String, u32>> {
        let mut wholes = tensors.iter().map(|stored| self.assemble(stored));
        if !self.is_writer() || tensors.is_empty() {
            return wholes.try_for_each(|whole| whole.map(drop)).map(|()| BTreeMap::new());
        }
        let checksums = tensor_file::write(path, &tensors.iter().map(Stored::form).collect::<Vec<_>>(), wholes)?;
        Ok(tensors.iter().map(|stored| stored.name.clone()).zip(checksums).collect())
    }

    pub fn is_writer(&self) -> bool {
        self.own == 0
    }

    /// The first replica's rank.
    pub fn writer(&self) -> usize {
        self.group.ranks()[0]
    }
}

/// A tensor that is to be written.
pub(crate) struct Stored {
    pub name: String,
    pub own: Tensor,
    /// The shape of the whole, if `own` is only this replica's part.
    pub whole: Option<Shape>,
    /// What it is written as.
    pub dtype: DType,
}

impl Stored {
    pub fn form(&self) -> Form<'_> {
        Form { name: &self.name, dtype: self.dtype, shape: self.whole.as_ref().unwrap_or(self.own.shape()) }
    }
}
