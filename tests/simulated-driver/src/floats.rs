//! The floating-point formats, and rounding into them. Arithmetic is done in f64, which holds them all exactly.

use std::cmp::Ordering;

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    F16,
    Bf16,
    F32,
    F64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    NearestEven,
    TowardZero,
    Down,
    Up,
}

/// A real number: the nearest f64, and the rest. Only the sign of `rest` matters.
#[derive(Clone, Copy)]
pub struct Real {
    pub nearest: f64,
    pub rest: f64,
}

impl From<f64> for Real {
    fn from(nearest: f64) -> Self {
        Self { nearest, rest: 0.0 }
    }
}

impl Real {
    /// The sum with its rounding error, by Knuth's TwoSum.
    pub fn sum(a: f64, b: f64) -> Self {
        let nearest = a + b;
        let b_part = nearest - a;
        let rest = (a - (nearest - b_part)) + (b - b_part);
        match (nearest.is_finite(), a.is_finite() && b.is_finite()) {
            (true, _) => Self { nearest, rest },
            // An overflow: the sum is nearer to zero than infinity is.
            (false, true) => Self { nearest, rest: -nearest },
            (false, false) => nearest.into(),
        }
    }

    pub fn integer(value: i128) -> Self {
        let nearest = value as f64;
        Self { nearest, rest: (value - nearest as i128) as f64 }
    }

    /// How this number compares with `other`.
    fn compare(self, other: f64) -> Option<Ordering> {
        Some(self.nearest.partial_cmp(&other)?.then(self.rest.partial_cmp(&0.0)?))
    }
}

impl Format {
    pub fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    pub fn sign_bit(self) -> u64 {
        1 << (8 * self.bytes() - 1)
    }

    pub fn is_subnormal(self, value: f64) -> bool {
        let least_normal = match self {
            Self::F16 => f16::MIN_POSITIVE.into(),
            Self::Bf16 | Self::F32 => f32::MIN_POSITIVE.into(),
            Self::F64 => f64::MIN_POSITIVE,
        };
        value.abs() < least_normal
    }

    /// The value of the low bits.
    #[inline]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).to_f64_const(),
            Self::Bf16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    /// The bits of `value`, rounded once.
    #[inline]
    pub fn encode(self, value: Real, rounding: Rounding) -> u64 {
        if rounding == Rounding::NearestEven { self.nearest(value) } else { self.directed(value, rounding) }
    }

    fn directed(self, value: Real, rounding: Rounding) -> u64 {
        let bits = self.nearest(value);
        let is_negative = bits & self.sign_bit() != 0;
        let rounds_up = rounding == Rounding::Up || (rounding == Rounding::TowardZero && is_negative);
        // Floats of one sign are ordered as their bits are, so the neighbour is one step away.
        match (value.compare(self.decode(bits)), rounds_up) {
            (Some(Ordering::Greater), true) | (Some(Ordering::Less), false) if rounds_up == is_negative => bits - 1,
            (Some(Ordering::Greater), true) | (Some(Ordering::Less), false) => bits + 1,
            _ => bits,
        }
    }

    /// Rounding twice to nearest can be off by one. Rounding to odd first, with two bits to spare, cannot.
    #[inline(always)]
    fn nearest(self, value: Real) -> u64 {
        let narrow = value.nearest as f32;
        match self {
            Self::F64 => value.nearest.to_bits(),
            Self::F32 if value.rest == 0.0 => narrow.to_bits().into(),
            Self::Bf16 if value.rest == 0.0 && f64::from(narrow) == value.nearest => {
                bf16::from_f32(narrow).to_bits().into()
            }
            Self::F32 => (f64::from_bits(Self::F64.to_odd(value)) as f32).to_bits().into(),
            Self::F16 => f16::from_f32_const(f32::from_bits(Self::F32.to_odd(value) as u32)).to_bits().into(),
            Self::Bf16 => bf16::from_f32(f32::from_bits(Self::F32.to_odd(value) as u32)).to_bits().into(),
        }
    }

    fn to_odd(self, value: Real) -> u64 {
        let bits = self.encode(value, Rounding::TowardZero);
        bits | u64::from(value.compare(self.decode(bits)).is_some_and(Ordering::is_ne))
    }

    /// The value of the first element in `bytes`.
    pub fn read(self, bytes: &[u8]) -> f64 {
        self.decode(read_word(&bytes[..self.bytes()]))
    }

    /// Stores `value`, rounded to nearest, as the first element in `bytes`.
    pub fn write(self, bytes: &mut [u8], value: f64) {
        write_word(&mut bytes[..self.bytes()], self.nearest(value.into()));
    }
}

/// The little-endian number in 1, 2, 4 or 8 bytes.
#[inline]
pub fn read_word(bytes: &[u8]) -> u64 {
    match *bytes {
        [a] => a.into(),
        [a, b] => u16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => u64::from_le_bytes(bytes.try_into().expect("a word has 1, 2, 4 or 8 bytes")),
    }
}

#[inline]
pub fn write_word(bytes: &mut [u8], word: u64) {
    match bytes.len() {
        1 => bytes[0] = word as u8,
        2 => bytes.copy_from_slice(&(word as u16).to_le_bytes()),
        4 => bytes.copy_from_slice(&(word as u32).to_le_bytes()),
        _ => bytes.copy_from_slice(&word.to_le_bytes()),
    }
}

/// What memory holds until it is written: NaN in every format, and an index far out of range.
pub const POISON: u64 = 0x7ff5_7ff5_7ff5_7ff5;

pub fn poison(size: usize) -> Vec<u8> {
    let mut bytes = POISON.to_le_bytes().repeat(size.div_ceil(8));
    bytes.truncate(size);
    bytes
}
