//! Norms. Each computes in at least f32, its scale and shift included.

use candle_core::{Module, ModuleT, Result, Tensor, bail};
use candle_nn::{BatchNormConfig, Init, LayerNormConfig, VarBuilder};

use super::ops::{broadcast_add, broadcast_mul, normalise};
use super::{wide_dtype, widen, widened};

wrapper!(
    /// Normalises over the last dimension.
    LayerNorm;
    layer_norm(width: usize, config: impl Into<LayerNormConfig>),
    layer_norm_no_bias(width: usize, epsilon: f64)
);

impl LayerNorm {
    /// From its tensors.
    pub fn new(weight: Tensor, bias: Tensor, epsilon: f64) -> Self {
        Self(candle_nn::LayerNorm::new(weight, bias, epsilon))
    }

    /// From its weight alone.
    pub fn new_no_bias(weight: Tensor, epsilon: f64) -> Self {
        Self(candle_nn::LayerNorm::new_no_bias(weight, epsilon))
    }

    /// One that does not subtract the mean.
    pub fn rms_norm(weight: Tensor, epsilon: f64) -> Self {
        Self(candle_nn::LayerNorm::rms_norm(weight, epsilon))
    }
}

impl Module for LayerNorm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        normalise(input, self.weight(), self.bias(), self.remove_mean(), self.eps())
    }
}

wrapper!(
    /// Divides by the root mean square over the last dimension.
    RmsNorm;
    rms_norm(width: usize, epsilon: f64)
);

impl RmsNorm {
    /// From its weight.
    pub fn new(weight: Tensor, epsilon: f64) -> Self {
        Self(candle_nn::RmsNorm::new(weight, epsilon))
    }
}

impl Module for RmsNorm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        normalise(input, self.weight(), None, false, self.eps())
    }
}

/// Normalises each group of channels in each row of `[rows, channels, ..]`.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    channels: usize,
    groups: usize,
    epsilon: f64,
}

/// `candle_nn::group_norm`, with right gradients.
pub fn group_norm(groups: usize, channels: usize, epsilon: f64, vb: VarBuilder) -> Result<GroupNorm> {
    let weight = vb.get_with_hints(channels, "weight", Init::Const(1.0))?;
    GroupNorm::new(weight, vb.get_with_hints(channels, "bias", Init::Const(0.0))?, channels, groups, epsilon)
}

impl GroupNorm {
    /// From its tensors.
    pub fn new(weight: Tensor, bias: Tensor, channels: usize, groups: usize, epsilon: f64) -> Result<Self> {
        if groups == 0 || !channels.is_multiple_of(groups) {
            bail!("{groups} groups do not divide a norm's {channels} channels");
        }
        Ok(Self { weight, bias, channels, groups, epsilon })
    }
}

impl Module for GroupNorm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let (rows, length) = match *input.dims() {
            [rows, channels, ref rest @ ..] if channels == self.channels => (rows, rest.iter().product::<usize>()),
            _ => bail!("a group norm takes [rows, {}, ..], but got {:?}", self.channels, input.dims()),
        };
        let column = |vector: &Tensor| widen(vector)?.reshape((self.channels, 1));
        widened(input, |x| {
            let grouped = x.reshape((rows, self.groups, self.channels / self.groups * length))?;
            let normal =
                super::ops::standardise(grouped, true, self.epsilon)?.reshape((rows, self.channels, length))?;
            broadcast_add(&broadcast_mul(&normal, &column(&self.weight)?)?, &column(&self.bias)?)?.reshape(x.shape())
        })
    }
}

wrapper!(
    /// Normalises each channel of `[rows, channels, ..]` over all else. In training it sees one microbatch at a time.
    BatchNorm;
);

/// `candle_nn::batch_norm`, which also trains in bf16. Its tensors are then f32, since a running mean moves by less
/// than bf16 can tell apart.
pub fn batch_norm(channels: usize, config: impl Into<BatchNormConfig>, vb: VarBuilder) -> Result<BatchNorm> {
    candle_nn::batch_norm(channels, config, vb.to_dtype(wide_dtype(vb.dtype()))).map(BatchNorm)
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, input: &Tensor, training: bool) -> Result<Tensor> {
        if training && input.rank() >= 2 && input.elem_count() <= input.dims()[1] {
            bail!("a batch norm trains on two or more values a channel, but its microbatch is {:?}", input.dims());
        }
        widened(input, |input| self.0.forward_t(&input, training))
    }
}
