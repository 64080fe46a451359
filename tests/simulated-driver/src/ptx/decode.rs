//! Turns a kernel's statements into steps: lays out its variables, resolves names, and inlines its calls.

use std::collections::HashMap;

use super::Result;
use super::instructions;
use super::kernel::{Effect, Kernel, Step, VARIABLES_ADDRESS};
use super::operands::Operands;
use super::symbols::{Symbol, Symbols};
use super::syntax::{Function, Instruction, Module, Name, Operand, Statement, Variable};
use super::types::{Space, Type};
use super::warp::Predicate;
use crate::floats::write_word;

/// Calls are inlined, so a deeper chain is taken to be recursion.
const CALL_DEPTH_LIMIT: usize = 32;
/// Dynamic shared memory starts at a multiple of this, or of what its declaration asks for.
const SHARED_ALIGNMENT: usize = 16;
const SHARED_GAP: usize = 256;

/// Of a kernel that the module has. Any instruction that is not simulated is an error, reached or not.
pub fn decode(module: &Module, name: &str) -> Result<Kernel> {
    let function = &module.functions[name];
    let Function { most_threads, required_threads, .. } = *function;
    let kernel = Kernel { name: name.into(), most_threads, required_threads, ..Kernel::default() };
    let mut decoder = Decoder { module, symbols: Symbols::new(kernel), returns: Vec::new() };
    decoder.kernel(function).map_err(|error| format!("kernel {name}: {error}"))?;
    Ok(decoder.symbols.kernel)
}

struct Decoder<'a> {
    module: &'a Module,
    symbols: Symbols,
    /// For each call that is being inlined, the label after it.
    returns: Vec<usize>,
}

/// Places a variable after the `used` bytes, and returns its offset.
fn place(used: &mut usize, variable: &Variable) -> usize {
    let offset = used.next_multiple_of(variable.alignment);
    *used = offset + variable.bytes();
    offset
}

fn is_dynamic_shared(variable: &Variable) -> bool {
    variable.space == "shared" && variable.count == Some(0)
}

impl Decoder<'_> {
    fn kernel(&mut self, function: &Function) -> Result {
        let (body, dynamic_shared) = (function.body()?, self.symbols.new_register());
        for variable in &self.module.variables {
            if is_dynamic_shared(variable) {
                self.symbols.define(variable.name, Symbol::Register(dynamic_shared));
            } else if variable.space != "shared" || self.mentions(body, variable.name, 0) {
                // A module's shared variables take room only in the kernels that use them.
                self.declare(variable)?;
            }
        }
        let mut used = 0;
        for parameter in &function.parameters {
            let offset = place(&mut used, parameter);
            self.symbols.kernel.parameters.push(offset..used);
            self.symbols.define(parameter.name, Symbol::Variable(Space::Parameter, offset as u64));
        }
        self.scope(body)?;
        let kernel = &mut self.symbols.kernel;
        kernel.steps.push(Step { guard: Predicate::TRUE, effect: Effect::Exit, opcode: "exit", line: 0 });
        let dynamic = self.module.variables.iter().filter(|variable| is_dynamic_shared(variable));
        let alignment = dynamic.map(|variable| variable.alignment).fold(SHARED_ALIGNMENT, usize::max);
        kernel.shared_bytes = kernel.shared_bytes.next_multiple_of(alignment);
        kernel.dynamic_shared_start = kernel.dynamic_shared_start.next_multiple_of(alignment);
        kernel.constants.push((dynamic_shared, kernel.dynamic_shared_start as u64));
        Ok(())
    }

    /// Whether the statements, or a function that they call, name this variable.
    fn mentions(&self, statements: &[Statement], variable: Name, depth: usize) -> bool {
        let is_or_calls = |name: &Name| {
            let callee = self.module.functions.get(name).filter(|_| depth < CALL_DEPTH_LIMIT);
            let body = callee.and_then(|callee| callee.body().ok());
            *name == variable || body.is_some_and(|body| self.mentions(body, variable, depth + 1))
        };
        statements.iter().any(|statement| match statement {
            Statement::Scope(inner) => self.mentions(inner, variable, depth),
            Statement::Instruction(instruction) => instruction.operands.iter().any(|operand| match operand {
                Operand::Address(base, _) => matches!(&**base, Operand::Name(name) if is_or_calls(name)),
                Operand::Name(name) => is_or_calls(name),
                _ => false,
            }),
            _ => false,
        })
    }

    fn declare(&mut self, variable: &Variable) -> Result {
        let kernel = &mut self.symbols.kernel;
        let symbol = match variable.space {
            "reg" => {
                self.symbols.declare_registers(variable.name, variable.count, variable.ty == Type::Predicate);
                return Ok(());
            }
            "shared" => {
                place(&mut kernel.shared_bytes, variable);
                let offset = place(&mut kernel.dynamic_shared_start, variable);
                kernel.shared_gaps.push(kernel.dynamic_shared_start..kernel.dynamic_shared_start + SHARED_GAP);
                kernel.dynamic_shared_start += SHARED_GAP;
                Symbol::Variable(Space::Shared, offset as u64)
            }
            // The arguments and results of calls are kept in local memory.
            "local" | "param" => Symbol::Variable(Space::Local, place(&mut kernel.local_bytes, variable) as u64),
            "global" | "const" => {
                let offset = place(&mut kernel.variables.len(), variable);
                kernel.variables.resize(offset + variable.bytes(), 0);
                let elements = kernel.variables[offset..].chunks_exact_mut(variable.ty.bytes());
                elements.zip(&variable.initial).for_each(|(element, &value)| write_word(element, value));
                Symbol::Variable(Space::Global, VARIABLES_ADDRESS + offset as u64)
            }
            other => return Err(format!("the state space `.{other}` is not simulated")),
        };
        self.symbols.define(variable.name, symbol);
        Ok(())
    }

    fn new_label(&mut self) -> usize {
        self.symbols.kernel.labels.push(usize::MAX);
        self.symbols.kernel.labels.len() - 1
    }

    fn mark_next_step(&mut self, label: usize) {
        self.symbols.kernel.labels[label] = self.symbols.kernel.steps.len();
    }

    fn scope(&mut self, statements: &[Statement]) -> Result {
        self.symbols.scopes.push(HashMap::new());
        for statement in statements {
            if let Statement::Label(name) = statement {
                let label = self.new_label();
                self.symbols.define(name, Symbol::Label(label));
            }
        }
        for statement in statements {
            match statement {
                Statement::Label(name) => self.mark_next_step(self.symbols.label(name)?),
                Statement::Declaration(variable) => self.declare(variable)?,
                Statement::Scope(inner) => self.scope(inner)?,
                Statement::Instruction(instruction) => self
                    .instruction(instruction)
                    .map_err(|error| format!("`{}` on line {}: {error}", instruction.opcode, instruction.line))?,
            }
        }
        self.symbols.scopes.pop();
        Ok(())
    }

    fn instruction(&mut self, instruction: &Instruction) -> Result {
        let guard = instruction.guard.as_ref().map_or(Ok(Predicate::TRUE), |guard| self.symbols.predicate(guard))?;
        let effect = match (instruction.opcode.trim_end_matches(".uni"), &instruction.operands[..]) {
            ("bra", [Operand::Name(label)]) => Effect::Branch(self.symbols.label(label)?),
            ("ret", []) => self.returns.last().map_or(Effect::Exit, |&label| Effect::Branch(label)),
            ("exit", []) => Effect::Exit,
            ("call", [Operand::Name("__assertfail"), _]) | ("trap", []) => {
                Effect::Lanes(Box::new(|_, _, _| Err("a device assert failed".into())))
            }
            ("call", _) => return self.inline(instruction, guard),
            _ => {
                let mut operands = Operands::new(instruction, &mut self.symbols);
                let effect = instructions::decode(&mut operands)?;
                operands.finish()?;
                effect
            }
        };
        self.push(instruction, guard, effect);
        Ok(())
    }

    fn push(&mut self, &Instruction { opcode, line, .. }: &Instruction, guard: Predicate, effect: Effect) {
        self.symbols.kernel.steps.push(Step { guard, effect, opcode, line });
    }

    /// The function's parameters and results become other names for the caller's variables.
    fn inline(&mut self, call: &Instruction, guard: Predicate) -> Result {
        let (results, name, arguments): (&[_], _, &[_]) = match &call.operands[..] {
            [Operand::List(results), Operand::Name(name), Operand::List(arguments)] => (results, name, arguments),
            [Operand::Name(name), Operand::List(arguments)] => (&[], name, arguments),
            _ => return Err("this form of call is not simulated".into()),
        };
        let callee = self.module.functions.get(name).ok_or_else(|| format!("the function {name} is not simulated"))?;
        if self.returns.len() == CALL_DEPTH_LIMIT {
            return Err("recursion is not simulated".into());
        }
        let mut aliases = HashMap::new();
        for (formal, actual) in callee.results.iter().zip(results).chain(callee.parameters.iter().zip(arguments)) {
            let Operand::Name(actual) = actual else { return Err("an argument is not a variable".into()) };
            aliases.insert(formal.name, self.symbols.find(actual)?);
        }
        let after = self.new_label();
        self.push(call, !guard, Effect::Branch(after));
        self.returns.push(after);
        self.symbols.scopes.push(aliases);
        self.scope(callee.body()?)?;
        self.symbols.scopes.pop();
        self.returns.pop();
        self.mark_next_step(after);
        Ok(())
    }
}
