//! Which operation makes a layer's gradient wrong. candle does not tell what a node of its graph does, so each known
//! fault is recognised by the shapes and values around it.

use std::collections::BTreeSet;

use crate::execution::Boundary;
use candle_core::Tensor;

use super::subject::{Sample, Subject, distance};
use crate::error::Result;
use crate::execution::Pass;

const CONV1D: &str = "candle's Conv1d gives its weight a wrong gradient: use girandole::models::nn::conv1d";
const MAX_POOL: &str = "candle's max_pool2d passes on too small a gradient: use girandole::models::nn::ops::max_pool2d";
const AVG_POOL: &str = "candle's avg_pool2d is wrong where its windows leave a remainder: use \
                        girandole::models::nn::ops::avg_pool2d";
const UPSAMPLE_1D: &str = "candle's upsample_nearest1d overwrites its input's other gradients: use \
                           girandole::models::nn::ops::upsample_nearest1d";
const UPSAMPLE_2D: &str = "candle's upsample_nearest2d overwrites its input's other gradients: use \
                           girandole::models::nn::ops::upsample_nearest2d";
const NORM: &str = "candle's LayerNorm and RmsNorm cut the graph: use girandole::models::nn::layer_norm or rms_norm";
const OTHERS: &str = "Look there for a detach, a hand-written backward pass, a kink at the initial weights, or one of candle's softmax_last_dim, \
                      LayerNorm, RmsNorm, rope, scatter, scatter_add, unfold, and max or min with ties, which \
                      girandole::models::nn replaces under the same names";

/// Whether two runs of a layer on one input differ.
pub(super) fn is_random(subject: &Subject, start: usize, input: &Boundary, sample: &Sample) -> Result<bool> {
    let [first, second] = [subject.run_one(start, input, sample)?, subject.run_one(start, input, sample)?];
    for (first, second) in first.roots().iter().zip(&second.roots()) {
        if first.shape() != second.shape() || distance(first, second)? > 1e-4 * super::subject::norm(first)? {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(super) fn blame_randomness(subject: &Subject, start: usize) -> String {
    format!(
        "The fault is in {}, which gives another result each time. candle's Dropout and Tensor::rand cannot be seeded: \
         use girandole::models::layers::Dropout, or draw from Context::key",
        subject.describe(start)
    )
}

/// `pass` is that of the layer at fault alone, and `wrong` has the parameters whose gradient is wrong.
pub(super) fn blame(subject: &Subject, start: usize, pass: &Pass, wrong: &[String]) -> Result<String> {
    let parameters = &subject.local_layers.parameters.by_name;
    let roots = pass.roots();
    let nodes: Vec<&Tensor> = roots.iter().flat_map(Tensor::sorted_nodes).collect();
    let is_wrong = |tensor: &Tensor| wrong.iter().any(|name| parameters[name].working().id() == tensor.id());
    let mut causes = BTreeSet::new();
    for node in nodes.iter().filter(|node| matches!(node.rank(), 3 | 4) && node.is_contiguous()) {
        // After a node comes its last argument, and after that its own.
        let sources = node.sorted_nodes();
        let Some(argument) = sources.get(1).filter(|argument| argument.rank() == node.rank()) else { continue };
        let is_kernel = sources[1..].iter().take(2).any(|source| source.rank() == 3 && is_wrong(source));
        if is_kernel && node.rank() == 3 && node.dims()[1] == argument.dims()[0] && node.shape() != argument.shape() {
            causes.insert(CONV1D);
        }
        causes.extend(resizing(&argument.detach(), node)?);
    }
    // A norm's scale is a vector that the graph of a norm with no backward pass does not reach.
    let is_unreached_scale = |name: &String| {
        let scale = parameters[name].working();
        let is_unreached = scale.track_op() && wrong.contains(name) && nodes.iter().all(|node| node.id() != scale.id());
        let may_be_unreached = !scale.track_op() && causes.is_empty();
        scale.rank() == 1 && (name.ends_with("weight") || name.ends_with("gamma")) && (is_unreached || may_be_unreached)
    };
    let scale = subject.names_in(start).find(|name| is_unreached_scale(name));
    let is_certain = !causes.is_empty() || scale.is_some_and(|name| wrong.contains(name));
    let causes = causes.into_iter().chain(scale.map(|_| NORM)).chain((!is_certain).then_some(OTHERS));
    Ok(format!("The fault is in {}. {}", subject.describe(start), causes.collect::<Vec<_>>().join(". ")))
}

/// The fault of the pooling or upsampling that turns `input` into `output`, if one does.
fn resizing(input: &Tensor, output: &Tensor) -> Result<Option<&'static str>> {
    if input.dims()[..2] != output.dims()[..2] || input.shape() == output.shape() || input.elem_count() == 0 {
        return Ok(None);
    }
    let gives_output = |found: Tensor| distance(&found, output).map(|distance| distance == 0.0);
    match (&input.dims()[2..], &output.dims()[2..]) {
        (&[from], &[to]) if to > from => Ok(gives_output(upsampled(input, 1, to)?)?.then_some(UPSAMPLE_1D)),
        (&[height, width], &[rows, columns]) if rows >= height && columns >= width => {
            Ok(gives_output(upsampled(input, rows, columns)?)?.then_some(UPSAMPLE_2D))
        }
        (&[height, width], &[rows, columns]) => {
            let sizes = |from: usize, to: usize| (1..=from).filter(move |size| from / size == to);
            for window in sizes(height, rows).flat_map(|high| sizes(width, columns).map(move |wide| (high, wide))) {
                if gives_output(input.max_pool2d(window)?)? {
                    return Ok(Some(MAX_POOL));
                }
                if (height % window.0, width % window.1) != (0, 0) && gives_output(input.avg_pool2d(window)?)? {
                    return Ok(Some(AVG_POOL));
                }
            }
            Ok(None)
        }
        _ => Ok(None),
    }
}

/// On the host, since candle has no GPU kernel for one dimension.
fn upsampled(input: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    let input = input.to_device(&candle_core::Device::Cpu)?;
    Ok(if input.rank() == 3 { input.upsample_nearest1d(width)? } else { input.upsample_nearest2d(height, width)? })
}
