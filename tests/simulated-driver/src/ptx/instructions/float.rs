//! Arithmetic on floats.
//!
//! Results are rounded exactly as the modifier says. The `.approx` instructions are computed more exactly than a GPU
//! does, and a multiplication is never fused with an addition, though the assembler may do that.

use crate::floats::{Format, Real, Rounding};
use crate::ptx::Result;
use crate::ptx::kernel::Effect;
use crate::ptx::operands::{Operands, not_simulated};

/// How an instruction reads and writes floats.
#[derive(Clone, Copy)]
pub struct Mode {
    pub format: Format,
    pub rounding: Rounding,
    /// `.ftz`: subnormal numbers count as zero.
    pub flushes: bool,
    /// `.sat`: results are clamped to between 0 and 1.
    pub saturates: bool,
}

pub fn rounding(name: &str) -> Option<Rounding> {
    match name {
        "rn" => Some(Rounding::NearestEven),
        "rz" => Some(Rounding::TowardZero),
        "rm" => Some(Rounding::Down),
        "rp" => Some(Rounding::Up),
        _ => None,
    }
}

impl Mode {
    pub fn take(operands: &mut Operands, format: Format) -> Self {
        let rounding = operands.modifier(rounding).unwrap_or(Rounding::NearestEven);
        Self { format, rounding, flushes: operands.flag("ftz"), saturates: operands.flag("sat") }
    }

    #[inline]
    pub fn read(self, bits: u64) -> f64 {
        let value = self.format.decode(bits);
        if self.flushes && self.format.is_subnormal(value) { 0f64.copysign(value) } else { value }
    }

    #[inline]
    pub fn write(self, value: Real) -> u64 {
        let bits = self.format.encode(value, self.rounding);
        let may_change = self.saturates || (self.flushes && self.format.is_subnormal(value.nearest / 2.0));
        if may_change { self.saturate_or_flush(bits, value) } else { bits }
    }

    fn saturate_or_flush(self, bits: u64, value: Real) -> u64 {
        match self.read(bits) {
            rounded if self.saturates && (rounded.is_nan() || rounded <= 0.0) => 0,
            rounded if self.saturates && rounded > 1.0 => self.format.encode(1.0.into(), self.rounding),
            _ if self.flushes && self.is_tiny(value) => bits & self.format.sign_bit(),
            _ => bits,
        }
    }

    /// A GPU rounds to the full precision first, and then flushes. Doubling gives a result at the border that precision.
    fn is_tiny(self, Real { nearest, rest }: Real) -> bool {
        let doubled = self.format.encode(Real { nearest: 2.0 * nearest, rest }, self.rounding);
        self.format.is_subnormal(self.format.decode(doubled) / 2.0)
    }

    /// A sum that is exactly zero is negative when rounding down, unless both terms are positive zeros.
    fn sum(self, a: f64, b: f64) -> Real {
        if self.rounding == Rounding::Down && a + b == 0.0 { (-(-a - b)).into() } else { Real::sum(a, b) }
    }
}

pub fn arithmetic(operands: &mut Operands, format: Format, is_pair: bool) -> Result<Effect> {
    let mode = Mode::take(operands, format);
    let is_plain = mode.rounding == Rounding::NearestEven && !mode.flushes && !mode.saturates;
    if format == Format::F32 && is_plain && matches!(operands.name, "add" | "sub" | "mul" | "fma") {
        return plain_f32(operands);
    }
    // Other roundings need the rounding error, which is known only for sums and for narrower formats' products.
    let knows_error = matches!(operands.name, "add" | "sub" | "mul" | "fma") && format != Format::F64;
    if mode.rounding != Rounding::NearestEven && !knows_error && !matches!(operands.name, "add" | "sub") {
        return not_simulated();
    }
    let mut apply = Apply { operands, mode, is_pair };
    match apply.operands.name {
        "add" => apply.exact(move |[a, b]| mode.sum(a, b)),
        "sub" => apply.exact(move |[a, b]| mode.sum(a, -b)),
        "mul" => apply.rounded(|[a, b]| a * b),
        "fma" if format == Format::F64 => apply.rounded(|[a, b, c]| a.mul_add(b, c)),
        "fma" => apply.exact(move |[a, b, c]| mode.sum(a * b, c)),
        "neg" => apply.rounded(|[a]| -a),
        "abs" => apply.rounded(|[a]| a.abs()),
        "copysign" => apply.rounded(|[sign, magnitude]| magnitude.copysign(sign)),
        name @ ("min" | "max") => {
            let (is_max, keeps_nan) = (name == "max", apply.operands.flag("NaN"));
            apply.rounded(move |[a, b]| match (a.is_nan(), b.is_nan()) {
                (false, false) if a.total_cmp(&b).is_gt() == is_max => a,
                (false, false) => b,
                _ if keeps_nan => f64::NAN,
                _ => a.max(b),
            })
        }
        name => {
            apply.operands.one_of(&["approx", "full"]);
            let function = match name {
                "div" => return apply.rounded(|[a, b]| a / b),
                "rcp" => f64::recip,
                "sqrt" => f64::sqrt,
                "rsqrt" => |a: f64| a.sqrt().recip(),
                "ex2" => f64::exp2,
                "lg2" => f64::log2,
                "sin" => f64::sin,
                "cos" => f64::cos,
                "tanh" => f64::tanh,
                _ => return not_simulated(),
            };
            apply.rounded(move |[a]| function(a))
        }
    }
}

/// The commonest instructions, in the host's own arithmetic, which is faster.
fn plain_f32(operands: &mut Operands) -> Result<Effect> {
    fn map<const N: usize>(
        operands: &mut Operands,
        f: impl Fn([f32; N]) -> f32 + Send + Sync + 'static,
    ) -> Result<Effect> {
        operands.map(move |bits: [u64; N]| f(bits.map(|bits| f32::from_bits(bits as u32))).to_bits().into())
    }
    match operands.name {
        "add" => map(operands, |[a, b]| a + b),
        "sub" => map(operands, |[a, b]| a - b),
        "mul" => map(operands, |[a, b]| a * b),
        _ => map(operands, |[a, b, c]| a.mul_add(b, c)),
    }
}

/// Applies a function of numbers to registers, and to both halves of pairs.
struct Apply<'a, 'b> {
    operands: &'a mut Operands<'b>,
    mode: Mode,
    is_pair: bool,
}

impl Apply<'_, '_> {
    fn exact<const N: usize>(&mut self, f: impl Fn([f64; N]) -> Real + Send + Sync + 'static) -> Result<Effect> {
        let Self { mode, is_pair, .. } = *self;
        let of_half =
            move |bits: [u64; N], shift: u32| mode.write(f(bits.map(|bits| mode.read(bits >> shift)))) << shift;
        self.operands.map(move |bits| of_half(bits, 0) | if is_pair { of_half(bits, 16) } else { 0 })
    }

    /// For results that are exact in f64, or that are rounded to nearest.
    fn rounded<const N: usize>(&mut self, f: impl Fn([f64; N]) -> f64 + Send + Sync + 'static) -> Result<Effect> {
        self.exact(move |values| f(values).into())
    }
}
