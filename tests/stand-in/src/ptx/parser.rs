//! A recursive-descent parser for the PTX that NVRTC emits.

use super::lexer::{Token, tokens};
use super::{Function, Instruction, Module, Operand, Space, Statement, Type, Variable, unsupported};
use crate::Fault;

type Parsed<T> = Result<T, String>;

pub fn parse(source: &str) -> Result<Module<'_>, Fault> {
    let mut parser = Parser { tokens: tokens(source), position: 0 };
    parser.module().map_err(|reason| unsupported(source, parser.line(), &reason))
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    position: usize,
}

impl<'a> Parser<'a> {
    /// The line of the last token taken.
    fn line(&self) -> usize {
        self.tokens[..self.position].last().map_or(1, |token| token.line)
    }

    fn peek(&self) -> &'a str {
        self.tokens.get(self.position).map_or("", |token| token.text)
    }

    fn next(&mut self) -> Parsed<&'a str> {
        let token = self.tokens.get(self.position).ok_or("the text ends too early")?;
        self.position += 1;
        Ok(token.text)
    }

    fn accept(&mut self, text: &str) -> bool {
        let found = self.peek() == text;
        self.position += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Parsed<()> {
        let found = self.next()?;
        if found == text { Ok(()) } else { Err(format!("expected `{text}`, found `{found}`")) }
    }

    fn count(&mut self) -> Parsed<u32> {
        let text = self.next()?;
        text.parse().map_err(|_| format!("expected a count, found `{text}`"))
    }

    fn skip_line(&mut self) {
        let line = self.line();
        self.position += self.tokens[self.position..].iter().take_while(|token| token.line == line).count();
    }

    fn skip_through(&mut self, end: &str) -> Parsed<()> {
        while self.next()? != end {}
        Ok(())
    }

    /// Parses items between commas, up to and including `end`.
    fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn module(&mut self) -> Parsed<Module<'a>> {
        let mut module = Module::default();
        while self.position < self.tokens.len() {
            match self.next()? {
                ".version" => {
                    let parts = self.next()?.split_once('.');
                    let version = parts.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
                    module.version = version.ok_or("expected a version such as 9.0")?;
                }
                ".target" => {
                    let digits = self.next()?.trim_matches(|c: char| !c.is_ascii_digit());
                    module.target = digits.parse().map_err(|_| "expected a target such as sm_90")?;
                    self.skip_line();
                }
                ".address_size" => self.expect("64")?,
                ".file" => self.skip_line(),
                ".section" => self.skip_through("}")?,
                ".pragma" => self.skip_through(";")?,
                ".visible" | ".extern" | ".weak" | ".common" => {}
                kind @ (".entry" | ".func") => module.functions.extend(self.function(kind == ".entry")?),
                space => {
                    module.variables.push(self.variable(space)?);
                    self.expect(";")?;
                }
            }
        }
        Ok(module)
    }

    /// Returns `None` for a declaration without a body.
    fn function(&mut self, is_kernel: bool) -> Parsed<Option<Function<'a>>> {
        let (results, name, parameters) = (self.parameters()?, self.next()?, self.parameters()?);
        let mut function = Function { name, is_kernel, results, parameters, ..Function::default() };
        loop {
            match self.next()? {
                ";" => return Ok(None),
                "{" => return Ok(Some(Function { body: self.block()?, ..function })),
                ".maxntid" => {
                    let mut threads = self.count()?;
                    while self.accept(",") {
                        threads = threads.saturating_mul(self.count()?);
                    }
                    function.max_threads = Some(threads);
                }
                ".minnctapersm" | ".maxnreg" => drop(self.count()?),
                ".noreturn" => {}
                other => return Err(format!("unknown directive `{other}`")),
            }
        }
    }

    fn parameters(&mut self) -> Parsed<Vec<Variable<'a>>> {
        if !self.accept("(") {
            return Ok(Vec::new());
        }
        self.list(")", |parser| parser.next().and_then(|space| parser.variable(space)))
    }

    fn variable(&mut self, space: &str) -> Parsed<Variable<'a>> {
        let unknown = |word: &str| format!("unknown directive `{word}`");
        let space = space.strip_prefix('.').and_then(Space::named).ok_or_else(|| unknown(space))?;
        let align = if self.accept(".align") { self.count()?.max(1) as usize } else { 1 };
        let word = self.next()?;
        let element = word.strip_prefix('.').and_then(Type::named).ok_or_else(|| unknown(word))?;
        if self.accept(".ptr") {
            self.accept(".global");
            if self.accept(".align") {
                self.count()?;
            }
        }
        let (name, mut size) = (self.next()?, Some(element.bytes()));
        if self.accept("[") {
            size = self.list("]", Self::count)?.first().map(|&count| count as usize * element.bytes());
        }
        let initial = match self.accept("=").then(|| self.operand()).transpose()? {
            Some(Operand::List(values)) => values,
            value => value.into_iter().collect(),
        };
        Ok(Variable { name, space, element, size, align: align.max(element.bytes()), initial })
    }

    /// Parses statements up to and including the closing brace.
    fn block(&mut self) -> Parsed<Vec<Statement<'a>>> {
        let mut body = Vec::new();
        loop {
            match self.next()? {
                "}" => return Ok(body),
                "{" => body.push(Statement::Block(self.block()?)),
                ";" => {}
                ".loc" => self.skip_line(),
                ".pragma" => self.skip_through(";")?,
                ".reg" => {
                    // Instructions carry their own types.
                    self.next()?;
                    body.extend(self.list(";", Self::register)?);
                }
                "@" => {
                    let (guard, opcode) = (self.operand()?, self.next()?);
                    body.push(self.instruction(Some(guard), opcode)?);
                }
                space if space.starts_with('.') => body.push(Statement::Variable(self.variable(space)?)),
                label if self.accept(":") => body.push(if self.accept(".branchtargets") {
                    Statement::BranchTargets(label, self.list(";", Self::operand)?)
                } else {
                    Statement::Label(label)
                }),
                opcode => body.push(self.instruction(None, opcode)?),
            }
        }
    }

    fn register(&mut self) -> Parsed<Statement<'a>> {
        let name = self.next()?;
        let count = if self.accept("<") { self.list(">", Self::count)?.pop() } else { None };
        Ok(Statement::Register(name, count.map(|count| count as usize)))
    }

    fn instruction(&mut self, guard: Option<Operand<'a>>, opcode: &'a str) -> Parsed<Statement<'a>> {
        let line = self.line();
        Ok(Statement::Instruction(Instruction {
            line,
            guard,
            opcode,
            operands: self.list(";", Self::operand)?,
        }))
    }

    fn operand(&mut self) -> Parsed<Operand<'a>> {
        Ok(match self.next()? {
            "{" => Operand::List(self.list("}", Self::operand)?),
            "(" => Operand::List(self.list(")", Self::operand)?),
            "!" => Operand::Negated(self.next()?),
            "-" => match self.operand()? {
                Operand::Integer(value) => Operand::Integer(value.wrapping_neg()),
                Operand::Double(bits) => Operand::Double(bits ^ 1 << 63),
                _ => return Err("only numbers can be negated".into()),
            },
            "[" => {
                let base = self.operand()?;
                let offset = if self.accept("+") { self.operand()?.literal(Type::U64) } else { Some(0) };
                self.expect("]")?;
                Operand::Address(Box::new(base), offset.ok_or("expected a constant offset")?)
            }
            // A global variable's generic address is its own.
            "generic" if self.accept("(") => self.list(")", Self::operand)?.pop().ok_or("expected a name")?,
            text if text.starts_with(|c: char| c.is_ascii_digit()) => {
                number(text).ok_or_else(|| format!("`{text}` is not a number"))?
            }
            name if self.accept("|") => Operand::Pair(name, self.next()?),
            name => Operand::Name(name),
        })
    }
}

fn number(text: &str) -> Option<Operand<'static>> {
    let text = text.trim_end_matches('U');
    let integer = |digits, radix| u64::from_str_radix(digits, radix).ok();
    match text.split_at_checked(2) {
        Some(("0f" | "0F", digits)) => u32::from_str_radix(digits, 16).ok().map(Operand::Single),
        Some(("0d" | "0D", digits)) => integer(digits, 16).map(Operand::Double),
        Some(("0x" | "0X", digits)) => integer(digits, 16).map(Operand::Integer),
        _ if text.contains('.') => text.parse().ok().map(|value: f64| Operand::Double(value.to_bits())),
        _ => integer(text, if text.starts_with('0') { 8 } else { 10 }).map(Operand::Integer),
    }
}
