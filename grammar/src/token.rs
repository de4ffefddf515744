//! Text to tokens, and advice on the characters that start none.

use nom::branch::alt;
use nom::bytes::complete::{tag, take_till, take_while, take_while1};
use nom::character::complete::{char, digit0, digit1, one_of, satisfy};
use nom::combinator::{eof, opt, recognize, value};
use nom::multi::many0_count;
use nom::{IResult, Parser};

use crate::error::{SyntaxError, excerpt};
use crate::tree::{Infix, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Number,
    Name,
    Operator(Infix),
    Open(Bracket),
    Close(Bracket),
    Comma,
    Semicolon,
    Assign,
    End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bracket {
    Round,
    Square,
}

impl Bracket {
    pub(crate) fn pair(self) -> (char, char) {
        match self {
            Self::Round => ('(', ')'),
            Self::Square => ('[', ']'),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Token<'a> {
    pub(crate) kind: Kind,
    pub(crate) text: &'a str,
    pub(crate) span: Span,
}

impl Token<'_> {
    /// The error for finding this token where `expected` should be.
    pub(crate) fn instead_of(self, expected: &str) -> SyntaxError {
        let found = match self.kind {
            Kind::End => "the end of the text".to_owned(),
            _ => format!("`{}`", excerpt(self.text)),
        };
        SyntaxError::new(format!("expected {expected}, found {found}"), self.span)
    }
}

/// A position in a text. Copy it to look ahead.
#[derive(Clone, Copy)]
pub(crate) struct Tokens<'a> {
    text: &'a str,
    offset: usize,
}

impl<'a> Tokens<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        Self { text, offset: 0 }
    }

    /// Takes one token; at the end of the text, `Kind::End` for ever.
    pub(crate) fn take(&mut self) -> Result<Token<'a>, SyntaxError> {
        let rest = &self.text[self.offset..];
        let rest = blank(rest).map_or(rest, |(rest, _)| rest);
        let start = self.text.len() - rest.len();
        let (after, kind) = token(rest).map_err(|_| stray_character(rest, start))?;
        // The end is placed just after the last token, where a reader looks for what is missing.
        let span = match kind {
            Kind::End => Span { start: self.offset, end: self.offset },
            _ => Span { start, end: self.text.len() - after.len() },
        };
        self.offset = span.end;
        Ok(Token { kind, text: &self.text[span.start..span.end], span })
    }

    /// Takes the next token if it is of this kind. A bad character is left for `take` to report.
    pub(crate) fn take_if(&mut self, kind: Kind) -> Option<Token<'a>> {
        let mut ahead = *self;
        let token = ahead.take().ok().filter(|token| token.kind == kind)?;
        *self = ahead;
        Some(token)
    }

    pub(crate) fn peek(mut self) -> Result<Token<'a>, SyntaxError> {
        self.take()
    }
}

pub(crate) fn is_line_break(c: char) -> bool {
    matches!(c, '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

fn blank(input: &str) -> IResult<&str, usize> {
    let space = take_while1(|c: char| c.is_whitespace() || c == '\u{feff}');
    let comment = recognize((char('#'), take_till(is_line_break)));
    many0_count(alt((space, comment))).parse(input)
}

fn token(input: &str) -> IResult<&str, Kind> {
    alt((
        value(Kind::Name, name),
        value(Kind::Number, number),
        operator.map(Kind::Operator),
        value(Kind::Open(Bracket::Round), char('(')),
        value(Kind::Close(Bracket::Round), char(')')),
        value(Kind::Open(Bracket::Square), char('[')),
        value(Kind::Close(Bracket::Square), char(']')),
        value(Kind::Comma, char(',')),
        value(Kind::Semicolon, char(';')),
        value(Kind::Assign, char('=')),
        value(Kind::End, eof),
    ))
    .parse(input)
}

fn name(input: &str) -> IResult<&str, &str> {
    let first = satisfy(|c| c.is_ascii_alphabetic() || c == '_');
    recognize((first, take_while(|c: char| c.is_ascii_alphanumeric() || c == '_'))).parse(input)
}

fn number(input: &str) -> IResult<&str, &str> {
    let mantissa = alt((recognize((digit1, opt((char('.'), digit0)))), recognize((char('.'), digit1))));
    let exponent = (one_of("eE"), opt(one_of("+-")), digit1);
    recognize((mantissa, opt(exponent))).parse(input)
}

fn operator(input: &str) -> IResult<&str, Infix> {
    let spelled = |op: Infix| value(op, tag(op.symbol()));
    // Two-character symbols go before their one-character prefixes.
    alt((
        spelled(Infix::Power),
        spelled(Infix::LessOrEqual),
        spelled(Infix::GreaterOrEqual),
        spelled(Infix::Equal),
        spelled(Infix::NotEqual),
        spelled(Infix::Add),
        spelled(Infix::Subtract),
        spelled(Infix::Multiply),
        spelled(Infix::Divide),
        spelled(Infix::Dot),
        spelled(Infix::Less),
        spelled(Infix::Greater),
    ))
    .parse(input)
}

/// The error for `rest`, which lies at offset `start` and begins with no token.
fn stray_character(rest: &str, start: usize) -> SyntaxError {
    let c = rest.chars().next().unwrap_or_default();
    let code = format!("U+{:04X}", u32::from(c));
    let shown = if c.is_ascii_graphic() {
        format!("`{c}`")
    } else if c.escape_debug().len() == 1 {
        format!("`{c}` ({code})")
    } else {
        code
    };
    let span = Span { start, end: start + c.len_utf8() };
    SyntaxError::new(format!("unexpected character {shown}"), span).with_help(advice(c))
}

fn advice(stray: char) -> &'static str {
    match stray {
        '^' | '²' | '³' => "write a power with `**`, as in `x**2`",
        '%' => "write a remainder as `Mod(x,p,0)`",
        '@' => "write a dot product as `(x|y)`, and a matrix product as `MatVecMult(A,x)`",
        '&' => "comparisons give 0 or 1, so multiply them: `(a<b)*(b<c)`",
        '!' | '~' | '≠' => "write \"not equal\" as `!=`",
        '≤' => "write `<=`",
        '≥' => "write `>=`",
        '−' | '\u{2010}'..='\u{2015}' | '﹣' | '－' => "this only looks like a minus sign: type `-`",
        '×' | '·' | '⋅' | '∗' => "write a product with `*`, and a dot product as `(x|y)`",
        '÷' | '∕' | '⁄' | '\\' => "write a quotient with `/`; a line break needs no backslash",
        '√' => "write a square root as `Sqrt(x)`",
        'π' => "write `pi`",
        '{' | '}' => "group with `(` and `)`",
        '.' => "operators are functions, not methods: write `Exp(x)`",
        '?' | ':' => "choose with `IfElse(f,g,h)`, and slice with `Extract(x,start,length)`",
        '"' | '\'' | '`' | '‘' | '’' | '“' | '”' => "remove the quotation marks",
        '\0' => "save the text as UTF-8; this may be UTF-16",
        '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' => {
            "this character is invisible: retype the text around it"
        }
        c if c.is_alphanumeric() => "names are made of ASCII letters, digits and `_`",
        _ => "the operators are `+ - * / ** |` and `< <= > >= == !=`",
    }
}
