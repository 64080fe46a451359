//! PTX's types and state spaces.

use crate::floats::Format;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Predicate,
    /// Also the untyped `.b` types, which are unsigned.
    Integer(Integer),
    Float(Format),
    /// Two 16-bit floats in one register, the first in the low half.
    Pair(Format),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Integer {
    pub bits: u32,
    pub signed: bool,
}

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "f16" => Self::Float(Format::F16),
            "bf16" => Self::Float(Format::Bf16),
            "f32" => Self::Float(Format::F32),
            "f64" => Self::Float(Format::F64),
            "f16x2" => Self::Pair(Format::F16),
            "bf16x2" => Self::Pair(Format::Bf16),
            _ => match name.split_at_checked(1)? {
                (kind @ ("b" | "u" | "s"), bits @ ("8" | "16" | "32" | "64")) => {
                    Self::Integer(Integer { bits: bits.parse().ok()?, signed: kind == "s" })
                }
                _ => return None,
            },
        })
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Predicate => 1,
            Self::Integer(integer) => integer.bits as usize / 8,
            Self::Float(format) => format.bytes(),
            Self::Pair(_) => 4,
        }
    }
}

impl Integer {
    /// The low bits of a register, extended to 64 by their sign or by zeros. The bits above a type's own are arbitrary,
    /// so every instruction that could see them calls this first.
    #[inline]
    pub fn extend(self, register: u64) -> u64 {
        let unused = 64 - self.bits;
        let (low, sign) = (register & u64::MAX >> unused, u64::from(self.signed) << 63 >> unused);
        (low ^ sign).wrapping_sub(sign)
    }

    /// The number that a register holds.
    #[inline]
    pub fn value(self, register: u64) -> i128 {
        if self.signed { (self.extend(register) as i64).into() } else { self.extend(register).into() }
    }

    pub fn clamp(self, value: i128) -> i128 {
        let magnitude = 1i128 << (self.bits - u32::from(self.signed));
        value.clamp(if self.signed { -magnitude } else { 0 }, magnitude - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    /// Also constant memory.
    Global,
    Shared,
    Local,
    /// A kernel's parameters.
    Parameter,
    /// Any of the above, told apart by the address's top bits.
    Generic,
}

const WINDOW_BITS: u32 = 60;

impl Space {
    pub fn parse(name: &str) -> Option<Self> {
        match name {
            "global" | "const" => Some(Self::Global),
            "shared" | "shared::cta" => Some(Self::Shared),
            "local" => Some(Self::Local),
            "param" => Some(Self::Parameter),
            _ => None,
        }
    }

    /// Where the space starts among generic addresses.
    pub fn window(self) -> u64 {
        if self == Self::Generic { 0 } else { (self as u64) << WINDOW_BITS }
    }

    /// The space that an address of this one points into, and the address there.
    #[inline]
    pub fn resolve(self, address: u64) -> (Self, u64) {
        match (self, address >> WINDOW_BITS) {
            (Self::Generic, window @ 1..=3) => {
                let space = [Self::Shared, Self::Local, Self::Parameter][window as usize - 1];
                (space, address - space.window())
            }
            (Self::Generic | Self::Global, _) => (Self::Global, address),
            // These addresses are often kept in 32-bit registers.
            _ => (self, address & u64::from(u32::MAX)),
        }
    }
}
