//! Launches of `cuda/routing.cu` and `cuda/grouped_product.cu`. The host never learns how many slots an expert has.

use candle_core::{DType, Result, bail};

use super::launch::{Argument, Arguments, Gpu, THREADS};
use super::{exclusive, expect_dtype};
use crate::{Buffer, Grouped, Routed, Router, Routing, Rows, Sum, Tally};

/// A warp takes a token.
const TOKENS_PER_BLOCK: usize = THREADS / 32;
const SORTING_THREADS: usize = 1024;
const PRODUCT_THREADS: usize = 128;

impl Argument for Routing {
    fn append_to(&self, arguments: &mut Arguments) -> Result<()> {
        let Router { experts, chosen, renormalises } = self.router;
        arguments.extend(&[&self.starts, &self.tokens, &self.experts, &self.slots, &self.shares])?;
        arguments.extend(&[&self.slots.rows(), &experts, &chosen, &u64::from(renormalises)])
    }
}

pub fn route(gpu: &Gpu, logits: &Buffer, router: &Router, rows: &Rows) -> Result<(Routing, Tally)> {
    let (tokens, dtype, Router { experts, chosen, .. }) = (logits.rows(), logits.dtype(), *router);
    if i32::try_from(tokens * chosen).is_err() {
        bail!("{tokens} tokens would have more than 2^31 choices of experts: use smaller microbatches");
    }
    let routing = Routing {
        router: *router,
        starts: gpu.allocate(DType::U32, experts + 1, 1)?,
        tokens: gpu.allocate(DType::U32, tokens * chosen, 1)?,
        experts: gpu.allocate(DType::U32, tokens, chosen)?,
        slots: gpu.allocate(DType::U32, tokens, chosen)?,
        shares: gpu.allocate(DType::F32, tokens, 2 * experts)?,
        weights: gpu.allocate(dtype, tokens * chosen, 1)?,
    };
    let tally =
        Tally { rows: gpu.allocate(DType::F32, rows.count(), 2 * experts)?, busiest: gpu.allocate(DType::F32, 1, 1)? };
    let arguments = gpu.arguments(&[&routing, rows, logits, &routing.weights, &tally.rows, &tally.busiest])?;
    arguments.launch(&format!("choose_{}", dtype.as_str()), [tokens.div_ceil(TOKENS_PER_BLOCK), 1], THREADS)?;
    arguments.launch(&format!("sort_{}", dtype.as_str()), [experts, 1], SORTING_THREADS)?;
    arguments.launch("tally", [rows.count(), (2 * experts).div_ceil(32)], THREADS)?;
    Ok((routing, tally))
}

pub fn route_backward(
    gpu: &Gpu,
    routing: &Routing,
    of_weights: &Buffer,
    of_tally: &Buffer,
    rows: &Rows,
) -> Result<Buffer> {
    expect_dtype(DType::F32, [of_tally])?;
    let found = gpu.allocate(of_weights.dtype(), rows.tokens(), routing.router.experts)?;
    let (kernel, blocks) =
        (format!("route_backward_{}", found.dtype().as_str()), found.rows().div_ceil(TOKENS_PER_BLOCK));
    gpu.arguments(&[routing, rows, &found, of_weights, of_tally])?.launch(&kernel, [blocks, 1], THREADS).map(|()| found)
}

pub fn collect(gpu: &Gpu, values: &Buffer, routing: &Routing) -> Result<Buffer> {
    let (Routing { slots, .. }, width) = (routing, values.width());
    let output = gpu.allocate(values.dtype(), slots.rows(), width)?;
    let arguments = gpu.arguments(&[values, &output, slots, &slots.width(), &width])?;
    arguments.launch_over_rows("collect", values.dtype(), slots.rows(), &[width]).map(|()| output)
}

/// The rows and the columns of a block's tile.
fn tile(dtype: DType) -> usize {
    if dtype == DType::BF16 { 128 } else { 64 }
}

fn append_vectors(arguments: &mut Arguments, input: Routed, routing: &Routing) -> Result<()> {
    let tokens = matches!(input, Routed::ByToken(_)).then_some(&routing.tokens);
    arguments.extend(&[input.values(), &tokens, &input.values().width()])
}

pub fn multiply(gpu: &Gpu, onto: Option<Buffer>, input: Routed, map: &Grouped, routing: &Routing) -> Result<Buffer> {
    let (dtype, experts, adds) = (input.values().dtype(), routing.router.experts, u64::from(onto.is_some()));
    map.packed.map_or_else(|| expect_dtype(dtype, [&map.weight]), |packed| packed.check(&map.weight))?;
    let output = onto.map_or_else(|| gpu.allocate(dtype, routing.count(), map.outputs), exclusive)?;
    expect_dtype(dtype, [&output])?;
    let mut arguments = gpu.arguments(&[&routing.starts, &experts])?;
    append_vectors(&mut arguments, input, routing)?;
    arguments.extend(&[&map.weight, &map.packed, &output, &map.outputs, &adds])?;
    let kernel =
        format!("grouped_{}_{}", if map.inputs_first { "inputs_first" } else { "outputs_first" }, dtype.as_str());
    // Each expert's last tile may be all but empty.
    let tiles = (routing.count() / tile(dtype) + experts) * map.outputs.div_ceil(tile(dtype));
    arguments.launch(&kernel, [tiles, 1], PRODUCT_THREADS).map(|()| output)
}

pub fn add_gradient(gpu: &Gpu, left: Routed, right: Routed, routing: &Routing, sum: &mut Sum) -> Result<()> {
    let (dtype, (sum, is_first)) = (left.values().dtype(), gpu.target(sum)?);
    expect_dtype(dtype, [right.values()])?;
    let mut arguments = gpu.arguments(&[&routing.starts, &sum, &u64::from(!is_first)])?;
    [left, right].into_iter().try_for_each(|side| append_vectors(&mut arguments, side, routing))?;
    let tiles = [left, right].map(|side| side.values().width().div_ceil(tile(dtype))).iter().product();
    arguments.launch(&format!("grouped_gradient_{}", dtype.as_str()), [tiles, routing.router.experts], PRODUCT_THREADS)
}
