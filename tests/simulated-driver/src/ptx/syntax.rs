//! Parses a module's text. It checks the form of statements, and leaves their meaning to `decode`.

use std::collections::HashMap;
use std::sync::OnceLock;

use super::Result;
use super::tokens::Tokens;
use super::types::Type;

/// A piece of the module's text, which lives as long as the process.
pub type Name = &'static str;

#[derive(Default)]
pub struct Module {
    pub variables: Vec<Variable>,
    /// Kernels, and the functions that they call.
    pub functions: HashMap<Name, Function>,
}

#[derive(Default)]
pub struct Function {
    pub is_kernel: bool,
    pub results: Vec<Variable>,
    pub parameters: Vec<Variable>,
    /// From `.maxntid`.
    pub most_threads: Option<usize>,
    /// From `.reqntid`.
    pub required_threads: Option<[usize; 3]>,
    /// From just after the opening brace.
    text: Tokens,
    body: OnceLock<Result<Vec<Statement>>>,
}

impl Function {
    /// Parsed at its first use, since a program runs few of a module's kernels.
    pub fn body(&self) -> Result<&[Statement]> {
        self.body.get_or_init(|| Parser::parse(self.text, Parser::statements)).as_deref().map_err(String::clone)
    }
}

pub struct Variable {
    /// The state space's name, or `reg`.
    pub space: Name,
    pub name: Name,
    pub ty: Type,
    pub alignment: usize,
    /// The elements of an array, or the registers of a range like `%r<9>`. An array of no stated length has 0.
    pub count: Option<usize>,
    pub initial: Vec<u64>,
}

impl Variable {
    pub fn bytes(&self) -> usize {
        self.ty.bytes() * self.count.unwrap_or(1)
    }
}

pub enum Statement {
    Label(Name),
    Declaration(Variable),
    Scope(Vec<Statement>),
    Instruction(Instruction),
}

pub struct Instruction {
    pub guard: Option<Operand>,
    /// With its modifiers: `ld.global.f32`.
    pub opcode: Name,
    pub operands: Vec<Operand>,
    pub line: usize,
}

#[derive(Debug)]
pub enum Operand {
    Name(Name),
    /// `!%p`
    Not(Name),
    /// An integer, or the bits of a float.
    Literal(u64),
    /// `[base + offset]`
    Address(Box<Operand>, u64),
    /// `{a, b}`, `(a, b)` or `a|b`
    List(Vec<Operand>),
}

impl Module {
    pub fn parse(text: Name) -> Result<Self> {
        Parser::parse(Tokens::new(text), Parser::module)
    }

    pub fn has_kernel(&self, name: &str) -> bool {
        self.functions.get(name).is_some_and(|function| function.is_kernel)
    }
}

fn literal(word: &str) -> Option<u64> {
    match word.trim_end_matches('U').split_at_checked(2) {
        Some(("0x" | "0X" | "0f" | "0F" | "0d" | "0D", digits)) => u64::from_str_radix(digits, 16).ok(),
        Some((start, _)) if start.starts_with('0') => None,
        _ => word.trim_end_matches('U').parse().ok(),
    }
}

struct Parser {
    tokens: Tokens,
}

impl Parser {
    fn parse<T>(tokens: Tokens, rule: fn(&mut Self) -> Result<T>) -> Result<T> {
        let mut parser = Self { tokens };
        rule(&mut parser).map_err(|error| format!("line {} of the PTX: {error}", parser.tokens.line()))
    }

    fn peek(&self) -> Name {
        self.tokens.peek()
    }

    fn take(&mut self) -> Result<Name> {
        Ok(self.tokens.next().ok_or("the text ends early")?)
    }

    fn skip(&mut self, count: usize) -> Result {
        (0..count).try_for_each(|_| self.take().map(drop))
    }

    fn accept(&mut self, token: &str) -> bool {
        self.peek() == token && self.tokens.next().is_some()
    }

    fn expect(&mut self, token: &str) -> Result {
        if self.accept(token) { Ok(()) } else { Err(format!("expected `{token}`, but found `{}`", self.peek())) }
    }

    fn number(&mut self) -> Result<u64> {
        let (is_negative, word) = (self.accept("-"), self.take()?);
        let number = literal(word).ok_or_else(|| format!("the literal `{word}` is not simulated"))?;
        Ok(if is_negative { number.wrapping_neg() } else { number })
    }

    /// Items between commas, and then the token `end`.
    fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn module(&mut self) -> Result<Module> {
        let mut module = Module::default();
        while !self.peek().is_empty() {
            match self.peek() {
                ".version" | ".target" | ".address_size" => self.skip(2)?,
                ".visible" | ".extern" | ".weak" => self.skip(1)?,
                ".entry" | ".func" => module.functions.extend(self.function()?),
                _ => module.variables.extend(self.declarations()?),
            }
        }
        Ok(module)
    }

    /// Gives `None` for a declaration with no body.
    fn function(&mut self) -> Result<Option<(Name, Function)>> {
        let mut function = Function { is_kernel: self.take()? == ".entry", ..Function::default() };
        function.results = self.parameters()?;
        let name = self.take()?;
        function.parameters = self.parameters()?;
        loop {
            match self.take()? {
                ";" => return Ok(None),
                "{" => {
                    function.text = self.tokens;
                    self.tokens.skip_scope()?;
                    return Ok(Some((name, function)));
                }
                ".maxntid" => function.most_threads = Some(self.dimensions()?.iter().product()),
                ".reqntid" => function.required_threads = Some(self.dimensions()?),
                // These guide the assembler, and do not change what the code computes.
                ".minnctapersm" | ".maxnreg" => self.skip(1)?,
                ".noreturn" => {}
                other => return Err(format!("the directive `{other}` is not simulated")),
            }
        }
    }

    fn dimensions(&mut self) -> Result<[usize; 3]> {
        let mut dimensions = [self.number()? as usize, 1, 1];
        for dimension in &mut dimensions[1..] {
            if self.accept(",") {
                *dimension = self.number()? as usize;
            }
        }
        Ok(dimensions)
    }

    fn parameters(&mut self) -> Result<Vec<Variable>> {
        if !self.accept("(") {
            return Ok(Vec::new());
        }
        self.list(")", |parser| {
            let attributes = parser.attributes()?;
            parser.variable(attributes)
        })
    }

    fn declarations(&mut self) -> Result<Vec<Variable>> {
        let attributes = self.attributes()?;
        self.list(";", |parser| parser.variable(attributes))
    }

    /// The state space, type and alignment that start a declaration.
    fn attributes(&mut self) -> Result<(Name, Type, usize)> {
        let space = self.take()?;
        let alignment = if self.accept(".align") { self.number()? as usize } else { 1 };
        let word = self.take()?;
        let ty = word.strip_prefix('.').and_then(Type::parse);
        let ty = ty.ok_or_else(|| format!("the declaration `{space} {word}` is not simulated"))?;
        if self.accept(".ptr") {
            // What follows describes the memory that it points to.
            self.accept(".global");
            self.skip(2 * usize::from(self.peek() == ".align"))?;
        }
        Ok((space.trim_start_matches('.'), ty, alignment.max(ty.bytes())))
    }

    fn variable(&mut self, (space, ty, alignment): (Name, Type, usize)) -> Result<Variable> {
        let mut variable = Variable { space, name: self.take()?, ty, alignment, count: None, initial: Vec::new() };
        for (open, close) in [("<", ">"), ("[", "]")] {
            if self.accept(open) {
                variable.count = Some(self.list(close, Self::number)?.first().map_or(0, |&count| count as usize));
            }
        }
        if self.accept("=") {
            variable.initial = if self.accept("{") { self.list("}", Self::number)? } else { vec![self.number()?] };
        }
        Ok(variable)
    }

    /// The statements up to the closing brace.
    fn statements(&mut self) -> Result<Vec<Statement>> {
        let mut statements = Vec::new();
        while !self.accept("}") {
            if self.accept("{") {
                statements.push(Statement::Scope(self.statements()?));
            } else if self.peek().starts_with('.') {
                statements.extend(self.declarations()?.into_iter().map(Statement::Declaration));
            } else {
                let guard = if self.accept("@") { Some(self.operand()?) } else { None };
                let (word, line) = (self.take()?, self.tokens.line());
                statements.push(if self.accept(":") {
                    Statement::Label(word)
                } else {
                    let operands = self.list(";", Self::operand)?;
                    Statement::Instruction(Instruction { guard, opcode: word, operands, line })
                });
            }
        }
        Ok(statements)
    }

    fn operand(&mut self) -> Result<Operand> {
        if self.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
            return self.number().map(Operand::Literal);
        }
        Ok(match self.take()? {
            "{" => Operand::List(self.list("}", Self::operand)?),
            "(" => Operand::List(self.list(")", Self::operand)?),
            "!" => Operand::Not(self.take()?),
            "[" => {
                let base = self.operand()?;
                let offset = if self.accept("+") { self.number()? } else { 0 };
                self.expect("]")?;
                Operand::Address(base.into(), offset)
            }
            name if self.accept("|") => Operand::List(vec![Operand::Name(name), Operand::Name(self.take()?)]),
            name => Operand::Name(name),
        })
    }
}
