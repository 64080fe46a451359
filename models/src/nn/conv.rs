//! The four convolution layers.

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig, VarBuilder};

use super::convolve::{Settings, convolve};

macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident, $config:ident, [$($make:ident),*], |$c:ident| $rest:expr) => {
        wrapper!($(#[$doc])* $name;);

        impl $name {
            /// From its tensors.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self(candle_nn::$name::new(weight, bias, config))
            }

            fn settings($c: &$config) -> Settings {
                let (dimensions, groups, output_padding) = $rest;
                let (stride, padding, dilation) = ($c.stride, $c.padding, $c.dilation);
                Settings { dimensions, stride, padding, dilation, groups, output_padding }
            }
        }

        impl Module for $name {
            fn forward(&self, input: &Tensor) -> Result<Tensor> {
                convolve(input, self.weight(), self.bias(), Self::settings(self.config()))
            }
        }

        $(
            #[doc = concat!("`candle_nn::", stringify!($make), "`, with right gradients.")]
            pub fn $make(inputs: usize, outputs: usize, kernel: usize, config: $config, vb: VarBuilder) -> Result<$name> {
                check_groups(inputs, outputs, $name::settings(&config).groups)?;
                candle_nn::$make(inputs, outputs, kernel, config, vb).map($name)
            }
        )*
    };
}

fn check_groups(inputs: usize, outputs: usize, groups: usize) -> Result<()> {
    if groups == 0 || !inputs.is_multiple_of(groups) || !outputs.is_multiple_of(groups) {
        bail!("{groups} groups do not divide a convolution's {inputs} input and {outputs} output channels");
    }
    Ok(())
}

convolution!(
    /// A convolution over `[rows, channels, length]`.
    Conv1d, Conv1dConfig, [conv1d, conv1d_no_bias], |config| (1, config.groups, None)
);
convolution!(
    /// A convolution over `[rows, channels, height, width]`.
    Conv2d, Conv2dConfig, [conv2d, conv2d_no_bias], |config| (2, config.groups, None)
);
convolution!(
    /// A transposed convolution over `[rows, channels, length]`.
    ConvTranspose1d, ConvTranspose1dConfig, [conv_transpose1d, conv_transpose1d_no_bias],
    |config| (1, config.groups, Some(config.output_padding))
);
convolution!(
    /// A transposed convolution over `[rows, channels, height, width]`.
    ConvTranspose2d, ConvTranspose2dConfig, [conv_transpose2d, conv_transpose2d_no_bias],
    |config| (2, 1, Some(config.output_padding))
);
