//! Slices of a row, and the state that layers carry from one to the next.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use parking_lot::Mutex;

use super::Context;

/// How little of a row a layer or an operation can be given at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Slicing {
    /// Whole rows. A model with such a layer gets no slices.
    WholeRows,
    /// A position depends on earlier ones only through what the layer [carries](Context::carry).
    Carried,
    /// Each position is computed apart from the others.
    PerToken,
}

/// The positions of a row that a microbatch has, if it does not have them all. They are its first tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slice {
    /// The first of them.
    pub start: usize,
    /// How many they are.
    pub length: usize,
    /// The length of the whole row. In generation it is not known.
    pub row_length: Option<usize>,
}

impl Slice {
    /// The position after its last.
    pub fn end(self) -> usize {
        self.start + self.length
    }

    /// Whether it ends its row.
    pub fn is_last(self) -> bool {
        self.row_length == Some(self.end())
    }
}

#[derive(PartialEq, Eq, Hash)]
enum Name {
    /// Of the n-th call for state in a part's pass.
    Shared(usize),
    /// Of a tensor, and the position that it is handed to.
    Handed(String, usize),
}

/// A tensor that one slice leaves, and the gradient that the next sends back.
#[derive(Default)]
struct Handed {
    value: Option<Tensor>,
    gradient: Option<Tensor>,
}

type States = HashMap<Name, Arc<dyn Any + Send + Sync>>;

/// What one rank's parts keep of sliced rows, by the row and the part.
#[derive(Default)]
pub(crate) struct RowStates(Mutex<HashMap<(usize, usize), States>>);

impl RowStates {
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// Frees what nothing needs once these parts are done with a slice, going backward or going only forward.
    pub fn release(&self, (row, slice): (usize, Slice), parts: Range<usize>, is_backward: bool) {
        let mut all = self.0.lock();
        for part in parts {
            if if is_backward { slice.start == 0 } else { slice.is_last() } {
                all.remove(&(row, part));
            } else if let Some(states) = all.get_mut(&(row, part)) {
                let used = if is_backward { slice.end() } else { slice.start };
                states.retain(|name, _| !matches!(name, Name::Handed(_, position) if *position == used));
            }
        }
    }
}

/// One pass's use of those.
#[derive(Default)]
pub(crate) struct Carrying {
    /// The part of each call for shared state.
    calls: Mutex<Vec<usize>>,
    left: Mutex<Vec<(Tensor, Arc<Mutex<Handed>>)>>,
}

impl Carrying {
    /// The tensors that it left for the next slice, each with the gradient that has come back.
    pub fn left(&self) -> Vec<(Tensor, Option<Tensor>)> {
        self.left.lock().iter().map(|(tensor, handed)| (tensor.clone(), handed.lock().gradient.clone())).collect()
    }
}

/// What a layer needs in order to [take slices](crate::Layer::slicing).
impl Context<'_> {
    /// The slice of a row that the microbatch starts with, if any. Its other rows are whole.
    pub fn slice(&self) -> Option<Slice> {
        self.rows.slice()
    }

    /// What this layer left under `name` in the slice before this one, or `None` if the first row starts here.
    pub fn carried(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(Slice { start: start @ 1.., .. }) = self.slice() else { return Ok(None) };
        let handed = self.state::<Handed>(Name::Handed(name.into(), start))?;
        let Some(value) = handed.lock().value.clone() else {
            bail!("the slice before position {start} did not carry {name:?}");
        };
        let attached = self.attach_many(&[], &[value], true, move |gradients, _| {
            let sum = &mut handed.lock().gradient;
            *sum = Some(sum.as_ref().map_or(Ok(gradients[0].clone()), |earlier| earlier + &gradients[0])?);
            Ok(Vec::new())
        })?;
        Ok(Some(attached[0].clone()))
    }

    /// Leaves the state at the end of the first row's tokens, such as a recurrent layer's, for that row's next slice.
    /// The gradient that comes back goes into the state's graph. It does nothing if the row ends here.
    ///
    /// ```
    /// use candle_core::{Result, Tensor};
    /// use girandole_runtime::{Activations, Context, Layer, Slicing};
    ///
    /// /// The sum of each row's vectors so far.
    /// struct RunningSum;
    ///
    /// impl Layer for RunningSum {
    ///     fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
    ///         let (mut start, mut rows) = (0, Vec::new());
    ///         for length in context.row_lengths().unwrap_or_default() {
    ///             rows.push(input[0].narrow(0, start, length)?.cumsum(0)?);
    ///             start += length;
    ///         }
    ///         if let Some(before) = context.carried("sum")? {
    ///             rows[0] = rows[0].broadcast_add(&before)?;
    ///         }
    ///         context.carry("sum", &rows[0].get(rows[0].dim(0)? - 1)?)?;
    ///         Ok(Tensor::cat(&rows, 0)?.into())
    ///     }
    ///
    ///     fn slicing(&self) -> Slicing {
    ///         Slicing::Carried
    ///     }
    /// }
    /// ```
    pub fn carry(&self, name: &str, state: &Tensor) -> Result<()> {
        let Some(slice) = self.slice().filter(|slice| !slice.is_last()) else { return Ok(()) };
        let handed = self.state::<Handed>(Name::Handed(name.into(), slice.end()))?;
        // A view would keep all the memory behind it.
        handed.lock().value = Some(state.detach().force_contiguous()?);
        self.carrying.left.lock().push((state.clone(), handed));
        Ok(())
    }

    /// For an operation with a backward pass of its own: state that all slices of the first row share, until the first
    /// of them has gone back. A recomputed slice gets it too. Each call in a layer's pass gives another, so make the
    /// same calls for each slice. It is `None` if the microbatch has no slice.
    pub fn row_state<T: Default + Send + 'static>(&self) -> Result<Option<Arc<Mutex<T>>>> {
        let shared = |_| {
            let mut calls = self.carrying.calls.lock();
            calls.push(self.part);
            self.state(Name::Shared(calls.iter().filter(|&&part| part == self.part).count()))
        };
        self.slice().map(shared).transpose()
    }

    fn state<T: Default + Send + 'static>(&self, name: Name) -> Result<Arc<Mutex<T>>> {
        let mut all = self.row_states.0.lock();
        let own = all.entry((self.first_row(), self.part)).or_default();
        let state = own.entry(name).or_insert_with(|| Arc::new(Mutex::new(T::default()))).clone();
        state.downcast().or_else(|_| bail!("a layer must ask for the same row states in each slice"))
    }
}
