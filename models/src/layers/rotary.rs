//! Rotary position embedding. candle's fused one cuts the graph.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use candle_core::{Device, Result, Tensor, bail};
use girandole_kernels::{Buffer, Rotation, Rows, upload};
use girandole_runtime::Slicing;
use girandole_runtime::operation::{Backward, Call, Hidden, Operation, OperationCost, Origin, Sizes, Vectors};

use super::forks;

/// The table has at least this many positions and grows by doubling, so that it is seldom made and uploaded again.
const LEAST_POSITIONS: usize = 256;

thread_local! {
    /// A rank builds its layers on one thread. Those with the same frequencies share a table, which is large for long rows.
    static IN_USE: RefCell<Vec<Weak<Angles>>> = RefCell::default();
}

struct Angles {
    frequencies: Vec<f32>,
    scale: f32,
    table: Mutex<Option<Buffer>>,
}

impl Angles {
    fn shared(frequencies: Vec<f32>, scale: f32) -> Arc<Self> {
        IN_USE.with_borrow_mut(|all| {
            all.retain(|angles| angles.strong_count() > 0);
            let is_same = |angles: &Arc<Self>| angles.frequencies == frequencies && angles.scale == scale;
            all.iter().filter_map(Weak::upgrade).find(is_same).unwrap_or_else(|| {
                let angles = Arc::new(Self { frequencies, scale, table: Mutex::default() });
                all.push(Arc::downgrade(&angles));
                angles
            })
        })
    }
}

/// Turns the leading heads of each vector by angles that grow with its position, and leaves the rest alone.
///
/// Element `i` of a head is paired with element `i + half`, as in transformers' Llama.
pub struct Rotary {
    heads: usize,
    head_width: usize,
    angles: Arc<Angles>,
}

impl Rotary {
    /// Turns `heads` heads, the queries and then the keys, each twice as wide as `frequencies` is long.
    pub fn new(heads: usize, frequencies: Vec<f32>) -> Result<Self> {
        if heads == 0 || frequencies.is_empty() {
            bail!("a rotary embedding needs at least one head and one frequency");
        }
        Ok(Self { heads, head_width: 2 * frequencies.len(), angles: Angles::shared(frequencies, 1.0) })
    }

    /// Also multiplies the heads that it turns by this, as YaRN does.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { angles: Angles::shared(self.angles.frequencies.clone(), scale), ..self }
    }

    /// For heads of this width, of which only the first elements turn.
    #[must_use]
    pub fn partial(self, head_width: usize) -> Self {
        Self { head_width: head_width.max(self.head_width), ..self }
    }

    fn table_positions(length: usize) -> usize {
        length.max(LEAST_POSITIONS).next_power_of_two()
    }

    /// For each of at least `length` positions, the cosines and then the sines.
    fn table(&self, length: usize, device: &Device) -> Result<Buffer> {
        let mut kept = self.angles.table.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(table) = kept.as_ref().filter(|table| table.rows() >= length && table.device().same_device(device))
        {
            return Ok(table.clone());
        }
        let positions = Self::table_positions(length);
        let of_position = |position: usize| {
            let angles = self.angles.frequencies.iter().map(move |frequency| position as f32 * frequency);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|value| value * self.angles.scale)
        };
        let table = Tensor::from_iter((0..positions).flat_map(of_position), &Device::Cpu)?.reshape((positions, ()))?;
        Ok(kept.insert(Buffer::of(&upload(&table, device)?)?).clone())
    }
}

impl Operation for Rotary {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let (heads, head_width, width) = (self.heads, self.head_width, input.width());
        if width < heads * head_width {
            bail!("a rotary embedding of {heads} heads of {head_width} got vectors of width {width}");
        }
        let (kernels, rows, input) = (call.kernels, call.rows.clone(), input.into_values(call)?);
        let whole = call.context.slice().and_then(|slice| slice.row_length).unwrap_or(0);
        let table = self.table(rows.end().max(whole), &input.device())?;
        let (table, rows) = match forks::positions(call) {
            Some(positions) => (kernels.gather(&table, &positions)?, Rows::new([(0, positions.len())])),
            None => (table, rows),
        };
        let rotation = Rotation { heads, head_width, table, reverse: false };
        let output = kernels.rotate(input, &rotation, &rows)?;
        let backward: Backward = Box::new(move |gradient, _| {
            Ok(kernels.rotate(gradient.values, &Rotation { reverse: true, ..rotation }, &rows)?.into())
        });
        Ok((Hidden::new(output, Origin::Unsaved), backward))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        let whole = sizes.microbatch.slice.and_then(|slice| slice.row_length).unwrap_or(0);
        let angles =
            Self::table_positions(whole.max(sizes.microbatch.longest as usize)) * 2 * self.angles.frequencies.len();
        let (output, forward_workspace) = (Vectors::unsaved(input.width), sizes.vectors(input.width));
        OperationCost { forward_workspace, shared_table: 4.0 * angles as f64, ..OperationCost::of(output) }
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}
