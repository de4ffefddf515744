//! Tokens to a tree, by operator precedence on explicit stacks.

use crate::error::{SyntaxError, excerpt};
use crate::token::{Bracket, Kind, Token, Tokens, is_line_break};
use crate::tree::{Binding, Expr, ExprId, Infix, Level, Prefix, Span, Tree};

/// The longest text that is parsed.
pub const MAX_TEXT_BYTES: usize = 1 << 20;

/// The most brackets that may be open at once. Chains of operators have no such limit.
pub const MAX_NESTING: usize = 1000;

/// Parses a formula.
pub fn parse(text: &str) -> Result<Tree, SyntaxError> {
    check_length(text)?;
    let parser = Parser {
        text,
        tokens: Tokens::new(text),
        exprs: Vec::new(),
        spans: Vec::new(),
        operators: Vec::new(),
        frames: Vec::new(),
    };
    parser.formula()
}

pub(crate) fn check_length(text: &str) -> Result<(), SyntaxError> {
    if text.len() <= MAX_TEXT_BYTES {
        return Ok(());
    }
    let message = format!("the text has {} bytes, and the limit is {MAX_TEXT_BYTES}", text.len());
    Err(SyntaxError::new(message, Span::default())
        .with_help("name the parts that repeat, as in `r = Norm2(x-y); (1+r)*Exp(-r)`"))
}

/// A finished node, and its text including any parentheses around it.
#[derive(Clone, Copy)]
struct Operand {
    id: ExprId,
    span: Span,
}

/// An operator that waits for its right operand.
#[derive(Clone, Copy)]
enum Waiting {
    Prefix(Prefix, Span),
    Infix(Infix, Operand),
}

impl Waiting {
    fn level(self) -> Level {
        match self {
            Self::Prefix(..) => Level::Prefix,
            Self::Infix(op, _) => op.level(),
        }
    }
}

#[derive(Clone, Copy)]
enum Role<'a> {
    Call(Token<'a>),
    /// Parentheses, until a comma shows them to be a list.
    Group,
    List,
}

/// An open bracket.
struct Frame<'a> {
    role: Role<'a>,
    bracket: Bracket,
    opener: Span,
    /// Whether the bracket starts an argument of a call, the one place for a list.
    starts_argument: bool,
    /// How many of the waiting operators lie outside the bracket.
    outer_operators: usize,
    items: Vec<ExprId>,
}

struct Parser<'a> {
    text: &'a str,
    tokens: Tokens<'a>,
    exprs: Vec<Expr>,
    spans: Vec<Span>,
    operators: Vec<Waiting>,
    frames: Vec<Frame<'a>>,
}

impl<'a> Parser<'a> {
    fn formula(mut self) -> Result<Tree, SyntaxError> {
        let mut bindings: Vec<Binding> = Vec::new();
        while let Some(name) = self.binding_name() {
            let value = self.statement()?.id;
            bindings.push(Binding { name: name.text.to_owned(), name_span: name.span, value });
        }
        if let Some(end) = self.tokens.take_if(Kind::End) {
            return Err(no_result(bindings.last(), end.span));
        }
        let result = self.statement()?;
        let next = self.tokens.take()?;
        match next.kind {
            Kind::End => Ok(Tree { exprs: self.exprs, spans: self.spans, bindings, root: result.id }),
            Kind::Semicolon => Err(next.instead_of("the end of the formula")),
            _ => Err(SyntaxError::new("this value has no name, and is not the last", result.span)
                .with_help("name it, as in `r = Norm2(x-y); Exp(-r)`, or remove it")),
        }
    }

    /// Takes `name =` if that comes next.
    fn binding_name(&mut self) -> Option<Token<'a>> {
        let mut ahead = self.tokens;
        let name = ahead.take_if(Kind::Name)?;
        ahead.take_if(Kind::Assign)?;
        self.tokens = ahead;
        Some(name)
    }

    /// Reads an expression, and the `;` or the end of the text after it.
    fn statement(&mut self) -> Result<Operand, SyntaxError> {
        let mut current = self.operand()?;
        loop {
            let token = self.tokens.take()?;
            current = match token.kind {
                Kind::Operator(op) => {
                    self.push_infix(op, token.span, current)?;
                    self.operand()?
                }
                Kind::Comma => {
                    self.push_item(current, token.span)?;
                    self.operand()?
                }
                Kind::Close(bracket) => {
                    let last = self.reduce_all(current);
                    self.close(bracket, token.span, Some(last))?
                }
                Kind::Semicolon | Kind::End => {
                    return match self.frames.last() {
                        Some(frame) => Err(unclosed(frame)),
                        None => Ok(self.reduce_all(current)),
                    };
                }
                Kind::Number | Kind::Name | Kind::Open(_) | Kind::Assign => {
                    return Err(self.missing_operator(current, token));
                }
            };
        }
    }

    /// Reads past signs and opening brackets to the first whole operand.
    fn operand(&mut self) -> Result<Operand, SyntaxError> {
        loop {
            let token = self.tokens.take()?;
            match token.kind {
                Kind::Number => return Ok(self.add(Expr::Number(number(token)?), token.span)),
                Kind::Name => match self.tokens.take_if(Kind::Open(Bracket::Round)) {
                    Some(opener) => self.open(Role::Call(token), Bracket::Round, opener.span)?,
                    None => return Ok(self.add(Expr::Name(token.text.to_owned()), token.span)),
                },
                Kind::Operator(Infix::Add) => self.operators.push(Waiting::Prefix(Prefix::Plus, token.span)),
                Kind::Operator(Infix::Subtract) => {
                    self.operators.push(Waiting::Prefix(Prefix::Minus, token.span));
                }
                Kind::Open(Bracket::Round) => self.open(Role::Group, Bracket::Round, token.span)?,
                Kind::Open(Bracket::Square) => self.open(Role::List, Bracket::Square, token.span)?,
                // Empty brackets, or a trailing comma.
                Kind::Close(bracket) if self.waiting().is_none() => {
                    return self.close(bracket, token.span, None);
                }
                _ => return Err(self.missing_operand(token)),
            }
        }
    }

    fn add(&mut self, expr: Expr, span: Span) -> Operand {
        // Each node takes at least a byte of text, so the limit on its length keeps this in range.
        let id = ExprId(self.exprs.len() as u32);
        self.exprs.push(expr);
        self.spans.push(span);
        Operand { id, span }
    }

    /// The latest waiting operator inside the innermost bracket.
    fn waiting(&self) -> Option<Waiting> {
        let outer = self.frames.last().map_or(0, |frame| frame.outer_operators);
        self.operators[outer..].last().copied()
    }

    /// Applies waiting operators to `right` for as long as their level is `ready`.
    fn reduce(&mut self, mut right: Operand, ready: impl Fn(Level) -> bool) -> Operand {
        while let Some(waiting) = self.waiting().filter(|waiting| ready(waiting.level())) {
            self.operators.pop();
            right = match waiting {
                Waiting::Prefix(op, sign) => self.add(Expr::Prefix(op, right.id), sign.to(right.span)),
                Waiting::Infix(op, left) => {
                    self.add(Expr::Infix(op, left.id, right.id), left.span.to(right.span))
                }
            };
        }
        right
    }

    fn reduce_all(&mut self, right: Operand) -> Operand {
        self.reduce(right, |_| true)
    }

    fn push_infix(&mut self, op: Infix, span: Span, left: Operand) -> Result<(), SyntaxError> {
        let level = op.level();
        let to_the_left = !matches!(level, Level::Power | Level::Comparison);
        let left = self.reduce(left, |earlier| earlier > level || (earlier == level && to_the_left));
        if level == Level::Comparison && self.waiting().is_some() {
            return Err(SyntaxError::new("comparisons do not chain", span)
                .with_help("write `a<b<c` as `(a<b)*(b<c)`"));
        }
        self.operators.push(Waiting::Infix(op, left));
        Ok(())
    }

    fn open(&mut self, role: Role<'a>, bracket: Bracket, opener: Span) -> Result<(), SyntaxError> {
        if self.frames.len() == MAX_NESTING {
            return Err(SyntaxError::new(
                format!("brackets are nested more than {MAX_NESTING} deep"),
                opener,
            )
            .with_help("name the inner parts, as in `r = Norm2(x-y); Exp(-r)`"));
        }
        let in_call = self.frames.last().is_some_and(|frame| matches!(frame.role, Role::Call(_)));
        let starts_argument = in_call && self.waiting().is_none();
        let outer_operators = self.operators.len();
        self.frames.push(Frame {
            role,
            bracket,
            opener,
            starts_argument,
            outer_operators,
            items: Vec::new(),
        });
        Ok(())
    }

    fn push_item(&mut self, last: Operand, comma: Span) -> Result<(), SyntaxError> {
        let item = self.reduce_all(last);
        let Some(frame) = self.frames.last_mut() else {
            return Err(SyntaxError::new("a comma outside any call", comma)
                .with_help("write decimals with a point, as in `0.5`, and join results with `Concat(f,g)`"));
        };
        if let Role::Group = frame.role {
            frame.role = Role::List;
        }
        frame.items.push(item.id);
        Ok(())
    }

    /// Closes the innermost bracket. `last` is what stands between its opener or last comma and `closer`.
    fn close(
        &mut self,
        bracket: Bracket,
        closer: Span,
        last: Option<Operand>,
    ) -> Result<Operand, SyntaxError> {
        let (open, close) = bracket.pair();
        let Some(mut frame) = self.frames.pop() else {
            return Err(SyntaxError::new(format!("this `{close}` closes nothing"), closer)
                .with_help(format!("remove it, or add a `{open}` before it")));
        };
        let span = frame.opener.to(closer);
        if frame.bracket != bracket {
            let (opened, expected) = frame.bracket.pair();
            return Err(SyntaxError::new(format!("`{opened}` is closed by `{close}`"), span)
                .with_help(format!("close it with `{expected}`")));
        }
        if let (Role::Group, Some(inner)) = (frame.role, last) {
            return Ok(Operand { id: inner.id, span });
        }
        frame.items.extend(last.map(|operand| operand.id));
        if let Role::Call(name) = frame.role {
            let call = Expr::Call { name: name.text.to_owned(), name_span: name.span, args: frame.items };
            return Ok(self.add(call, name.span.to(closer)));
        }
        if !frame.starts_argument || matches!(self.tokens.peek()?.kind, Kind::Operator(_)) {
            return Err(misplaced_list(frame.items.len(), bracket, span));
        }
        Ok(self.add(Expr::List(frame.items), span))
    }

    fn missing_operand(&self, found: Token) -> SyntaxError {
        let error = found.instead_of("a number, a name or `(`");
        match (self.waiting(), found.kind, self.frames.last()) {
            (None, Kind::End, Some(frame)) => unclosed(frame),
            (Some(Waiting::Infix(first, _)), Kind::Operator(second), _) if first == second => match first {
                Infix::Divide => {
                    error.with_help("write floor division as `Floor(x/y)`; comments start with `#`")
                }
                Infix::Multiply => error.with_help("write `**` with no space in it"),
                Infix::Dot => error.with_help("`|` is the dot product; write a norm as `Norm2(x)`"),
                _ => error,
            },
            (_, Kind::Operator(Infix::Dot), _) => {
                error.with_help("`|` is the dot product; write `Abs(x)` or `Norm2(x)` for a magnitude")
            }
            _ => error,
        }
    }

    fn missing_operator(&self, before: Operand, found: Token) -> SyntaxError {
        let gap = &self.text[before.span.end..found.span.start];
        let after_number = matches!(self.exprs[before.id.index()], Expr::Number(_));
        let help = match found.kind {
            Kind::Assign => {
                "compare with `==`, `<=` or `>=`; name a value as `r = value;`, before the result"
            }
            Kind::Open(Bracket::Square) => "take a component with `Elem(x,0)`; calls use round brackets",
            _ if gap.contains(is_line_break) && self.frames.is_empty() => {
                "a line break is only white space: end each named intermediate with `;`"
            }
            Kind::Number if after_number && gap.is_empty() => {
                "a number has at most one point, before any exponent"
            }
            Kind::Name if after_number && gap.is_empty() => {
                "write a product with `*`, as in `2*x`; numbers look like `3`, `0.5` or `1e-3`"
            }
            _ if self.frames.is_empty() => "write a product with `*`, as in `2*x`",
            _ => "write a product with `*`, as in `2*x`, and separate arguments with `,`",
        };
        found.instead_of("an operator").with_help(help)
    }
}

fn number(token: Token) -> Result<f64, SyntaxError> {
    token.text.parse().ok().filter(|value: &f64| value.is_finite()).ok_or_else(|| {
        SyntaxError::new(format!("the number `{}` is too large", excerpt(token.text)), token.span)
            .with_help("the largest number is about 1.8e308")
    })
}

fn unclosed(frame: &Frame) -> SyntaxError {
    let (open, close) = frame.bracket.pair();
    SyntaxError::new(format!("this `{open}` is never closed"), frame.opener)
        .with_help(format!("add a `{close}`"))
}

fn misplaced_list(length: usize, bracket: Bracket, span: Span) -> SyntaxError {
    let help = match (length, bracket) {
        (0, _) => "put a value between the brackets",
        (1, Bracket::Square) => "group with `(` and `)`",
        _ => "build a vector with `Concat(f,g)`, and write decimals with a point, as in `0.5`",
    };
    SyntaxError::new("a list can only be a whole argument of a call", span).with_help(help)
}

fn no_result(last: Option<&Binding>, end: Span) -> SyntaxError {
    match last {
        None => {
            SyntaxError::new("the formula is empty", end).with_help("write one such as `Exp(-SqDist(x,y))*b`")
        }
        Some(binding) => {
            SyntaxError::new("the formula names a value but has no result", binding.name_span).with_help(
                format!("end it with a `;` and then the result, as in `...; {}`", excerpt(&binding.name)),
            )
        }
    }
}
