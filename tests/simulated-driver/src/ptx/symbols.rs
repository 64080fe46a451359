//! What the names in a kernel stand for.

use std::collections::HashMap;

use super::Result;
use super::kernel::{Kernel, Special};
use super::syntax::{Name, Operand};
use super::types::Space;
use super::warp::{LANES, Predicate, Register};

#[derive(Clone, Copy)]
pub enum Symbol {
    Register(Register),
    Predicate(Predicate),
    /// The registers or predicates that `%r<9>` declares under the name `%r`.
    Numbered {
        first: usize,
        count: usize,
        are_predicates: bool,
    },
    Variable(Space, u64),
    Label(usize),
}

/// The names in scope, and the kernel that is being built from them.
pub struct Symbols {
    pub kernel: Kernel,
    /// The innermost is last.
    pub scopes: Vec<HashMap<Name, Symbol>>,
    constants: HashMap<u64, Register>,
}

fn slot(index: usize, is_predicate: bool) -> Symbol {
    if is_predicate { Symbol::Predicate(Predicate::new(index)) } else { Symbol::Register(index) }
}

impl Symbols {
    pub fn new(kernel: Kernel) -> Self {
        // The first predicate is `Predicate::TRUE`.
        let kernel = Kernel { predicates: 1, ..kernel };
        let mut symbols = Self { kernel, scopes: vec![HashMap::new()], constants: HashMap::new() };
        // `_` takes results that are not wanted.
        symbols.declare_registers("_", None, false);
        symbols
    }

    pub fn define(&mut self, name: Name, symbol: Symbol) {
        self.scopes.last_mut().expect("the module's scope stays").insert(name, symbol);
    }

    pub fn new_register(&mut self) -> Register {
        self.kernel.registers += 1;
        self.kernel.registers - 1
    }

    pub fn declare_registers(&mut self, name: Name, count: Option<usize>, are_predicates: bool) {
        let used = if are_predicates { &mut self.kernel.predicates } else { &mut self.kernel.registers };
        let first = std::mem::replace(used, *used + count.unwrap_or(1));
        self.define(
            name,
            count.map_or(slot(first, are_predicates), |count| Symbol::Numbered { first, count, are_predicates }),
        );
    }

    pub fn find(&self, name: &str) -> Result<Symbol> {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let number = name[prefix.len()..].parse::<usize>().ok();
        let in_scope = |scope: &HashMap<Name, Symbol>| match (scope.get(name), scope.get(prefix), number) {
            (Some(&symbol), ..) => Some(symbol),
            (_, Some(&Symbol::Numbered { first, count, are_predicates }), Some(number)) if number < count => {
                Some(slot(first + number, are_predicates))
            }
            _ => None,
        };
        self.scopes.iter().rev().find_map(in_scope).ok_or_else(|| format!("`{name}` is not declared, or not simulated"))
    }

    pub fn label(&self, name: &str) -> Result<usize> {
        match self.find(name)? {
            Symbol::Label(label) => Ok(label),
            _ => Err(format!("`{name}` is not a label")),
        }
    }

    pub fn constant(&mut self, value: u64) -> Register {
        if !self.constants.contains_key(&value) {
            let register = self.new_register();
            self.constants.insert(value, register);
            self.kernel.constants.push((register, value));
        }
        self.constants[&value]
    }

    /// The register that holds an operand. For a variable, that is its address.
    pub fn register(&mut self, operand: &Operand) -> Result<Register> {
        let name = match *operand {
            Operand::Literal(value) => return Ok(self.constant(value)),
            Operand::Name("WARP_SZ") => return Ok(self.constant(LANES as u64)),
            Operand::Name(name) => name,
            _ => return Err(format!("{operand:?} is not a register")),
        };
        if let Some(special) = Special::parse(name) {
            let register = self.new_register();
            self.kernel.specials.push((register, special));
            return Ok(register);
        }
        match self.find(name)? {
            Symbol::Register(register) => Ok(register),
            Symbol::Variable(_, address) => Ok(self.constant(address)),
            _ => Err(format!("`{name}` is not a register")),
        }
    }

    pub fn predicate(&self, operand: &Operand) -> Result<Predicate> {
        match *operand {
            Operand::Literal(value) => Ok(if value == 0 { !Predicate::TRUE } else { Predicate::TRUE }),
            Operand::Not(name) => self.predicate(&Operand::Name(name)).map(|predicate| !predicate),
            Operand::Name(name) => match self.find(name)? {
                Symbol::Predicate(predicate) => Ok(predicate),
                _ => Err(format!("`{name}` is not a predicate")),
            },
            _ => Err(format!("{operand:?} is not a predicate")),
        }
    }
}
