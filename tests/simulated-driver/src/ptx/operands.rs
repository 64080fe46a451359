//! One instruction's modifiers and operands, for its decoder to take in turn. What is left over is an error, so no
//! part of an instruction is ever ignored.

use std::slice::Iter;

use super::Result;
use super::kernel::Effect;
use super::symbols::{Symbol, Symbols};
use super::syntax::{Instruction, Name, Operand};
use super::types::{Space, Type};
use super::warp::{Predicate, Register, Warp};

pub struct Operands<'a> {
    /// The opcode without its modifiers.
    pub name: Name,
    pub symbols: &'a mut Symbols,
    modifiers: Vec<Name>,
    operands: Iter<'a, Operand>,
}

/// A memory operand.
#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Register,
    offset: u64,
}

impl Address {
    #[inline]
    pub fn of(self, warp: &Warp, lane: usize) -> (Space, u64) {
        self.space.resolve(warp.registers[self.base][lane].wrapping_add(self.offset))
    }
}

pub fn not_simulated<T>() -> Result<T> {
    Err("this instruction is not simulated".into())
}

impl<'a> Operands<'a> {
    pub fn new(instruction: &'a Instruction, symbols: &'a mut Symbols) -> Self {
        let mut modifiers: Vec<_> = instruction.opcode.split('.').collect();
        Self { name: modifiers.remove(0), symbols, modifiers, operands: instruction.operands.iter() }
    }

    pub fn finish(self) -> Result {
        match (self.modifiers.first(), self.operands.as_slice()) {
            (Some(modifier), _) => Err(format!("the modifier `.{modifier}` is not simulated")),
            (None, [operand, ..]) => Err(format!("the operand {operand:?} is not simulated")),
            (None, []) => Ok(()),
        }
    }

    /// Takes the first modifier that `parse` knows.
    pub fn modifier<T>(&mut self, parse: impl Fn(Name) -> Option<T>) -> Option<T> {
        let (index, value) = self.modifiers.iter().enumerate().find_map(|(index, name)| Some((index, parse(name)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<Name> {
        self.modifier(|name| names.contains(&name).then_some(name))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    /// Takes modifiers without which the instruction is another one.
    pub fn require(&mut self, names: &[&str]) -> Result {
        if names.iter().all(|name| self.flag(name)) { Ok(()) } else { not_simulated() }
    }

    pub fn ty(&mut self) -> Result<Type> {
        self.modifier(Type::parse).map_or_else(not_simulated, Ok)
    }

    pub fn space(&mut self) -> Space {
        self.modifier(Space::parse).unwrap_or(Space::Generic)
    }

    pub fn peek(&self, ahead: usize) -> Option<&'a Operand> {
        self.operands.as_slice().get(ahead)
    }

    pub fn next(&mut self) -> Result<&'a Operand> {
        Ok(self.operands.next().ok_or("an operand is missing")?)
    }

    pub fn literal(&mut self) -> Result<u64> {
        match *self.next()? {
            Operand::Literal(value) => Ok(value),
            ref other => Err(format!("{other:?} is not a literal")),
        }
    }

    pub fn register(&mut self) -> Result<Register> {
        let operand = self.next()?;
        self.symbols.register(operand)
    }

    pub fn registers<const N: usize>(&mut self) -> Result<[Register; N]> {
        let mut registers = [0; N];
        for register in &mut registers {
            *register = self.register()?;
        }
        Ok(registers)
    }

    /// The registers of one operand, which may be in braces.
    pub fn vector(&mut self) -> Result<Vec<Register>> {
        match self.next()? {
            Operand::List(items) => items.iter().map(|item| self.symbols.register(item)).collect(),
            single => Ok(vec![self.symbols.register(single)?]),
        }
    }

    pub fn predicate(&mut self) -> Result<Predicate> {
        let operand = self.next()?;
        self.symbols.predicate(operand)
    }

    /// The place of an access of `size` bytes.
    pub fn address(&mut self, mut space: Space, size: usize) -> Result<Address> {
        let Operand::Address(base, offset) = self.next()? else { return Err("an address is missing".into()) };
        if let Operand::Name(name) = **base
            && let Symbol::Variable(home, _) = self.symbols.find(name)?
        {
            space = home;
        }
        if matches!(space, Space::Shared | Space::Generic) {
            let narrowest = &mut self.symbols.kernel.narrowest_shared_access;
            *narrowest = Some(narrowest.map_or(size, |other| other.min(size)));
        }
        Ok(Address { space, base: self.symbols.register(base)?, offset: *offset })
    }

    /// Takes a destination and `N` sources, and applies `f` in each lane.
    pub fn map<const N: usize>(&mut self, f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static) -> Result<Effect> {
        let (to, from) = (self.register()?, self.registers()?);
        Ok(map_registers(to, from, f))
    }
}

pub fn map_registers<const N: usize>(
    to: Register,
    from: [Register; N],
    f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Effect {
    Effect::Lanes(Box::new(move |warp, _, mask| {
        let sources = from.map(|register| &warp.registers[register]);
        let result = super::warp::each_lane(mask, |lane| f(std::array::from_fn(|index| sources[index][lane])));
        warp.set(to, &result, mask);
        Ok(())
    }))
}
