//! Declarations of variables, such as `x=Vi(3)`.

use crate::error::{SyntaxError, excerpt};
use crate::parser::check_length;
use crate::token::{Bracket, Kind, Token, Tokens};

/// What a variable varies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Category {
    /// `Vi`, or 0 in `Var`.
    I,
    /// `Vj`, or 1 in `Var`.
    J,
    /// `Pm`, or 2 in `Var`.
    Parameter,
    /// `Vij`, or 3 in `Var`.
    Pair,
}

impl Category {
    /// The category that `Vi`, `Vj`, `Pm` or `Vij` declares.
    pub fn from_keyword(keyword: &str) -> Option<Self> {
        match keyword {
            "Vi" => Some(Self::I),
            "Vj" => Some(Self::J),
            "Pm" => Some(Self::Parameter),
            "Vij" => Some(Self::Pair),
            _ => None,
        }
    }

    /// The category for the last argument of `Var`.
    pub fn from_code(code: usize) -> Option<Self> {
        [Self::I, Self::J, Self::Parameter, Self::Pair].get(code).copied()
    }
}

/// The declaration of one argument of a formula.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Alias {
    pub name: Option<String>,
    /// The place among the arguments, where the alias states one.
    pub position: Option<usize>,
    /// At least 1.
    pub dim: usize,
    pub category: Category,
}

const FORMS: &str = "an alias looks like `x=Vi(3)`, `y=Vj(3)`, `l=Pm(1)` or `k=Vij(1)`";

/// Parses `Vi(dim)`, `Vi(position,dim)`, the same with `Vj`, `Pm` or `Vij`, or `Var(position,dim,category)`,
/// each with or without `name=` before it.
pub fn parse_alias(text: &str) -> Result<Alias, SyntaxError> {
    check_length(text)?;
    let mut tokens = Tokens::new(text);
    let first = expect(&mut tokens, Kind::Name, "a name")?;
    let (name, keyword) = match tokens.take_if(Kind::Assign) {
        Some(_) => (Some(first.text.to_owned()), expect(&mut tokens, Kind::Name, "a kind of variable")?),
        None => (None, first),
    };
    expect(&mut tokens, Kind::Open(Bracket::Round), if name.is_some() { "`(`" } else { "`=` or `(`" })?;
    let declared = Category::from_keyword(keyword.text);
    if declared.is_none() && keyword.text != "Var" {
        return Err(unknown_keyword(keyword));
    }
    let mut numbers = vec![expect(&mut tokens, Kind::Number, "a whole number")?];
    while tokens.take_if(Kind::Comma).is_some() {
        numbers.push(expect(&mut tokens, Kind::Number, "a whole number")?);
    }
    let closer = expect(&mut tokens, Kind::Close(Bracket::Round), "`,` or `)`")?;
    let next = tokens.take()?;
    if next.kind != Kind::End {
        return Err(next.instead_of("the end of the alias").with_help("declare each variable separately"));
    }

    let (position, dim, category) = match (declared, &numbers[..]) {
        (Some(category), &[dim]) => (None, dim, category),
        (Some(category), &[position, dim]) => (Some(position), dim, category),
        (None, &[position, dim, code]) => (Some(position), dim, category(code)?),
        _ => {
            let (keyword, span) = (keyword.text, keyword.span.to(closer.span));
            let help = match declared {
                Some(_) => format!("write `{keyword}(dimension)` or `{keyword}(position,dimension)`"),
                None => "write `Var(position,dimension,category)`".to_owned(),
            };
            return Err(
                SyntaxError::new(format!("wrong number of arguments for `{keyword}`"), span).with_help(help)
            );
        }
    };
    Ok(Alias { name, position: position.map(whole_number).transpose()?, dim: dimension(dim)?, category })
}

fn expect<'a>(tokens: &mut Tokens<'a>, kind: Kind, expected: &str) -> Result<Token<'a>, SyntaxError> {
    // Advice on stray characters is about formulas, so it is replaced.
    let token = tokens.take().map_err(|error| error.with_help(format!("{FORMS}, all in ASCII")))?;
    if token.kind == kind { Ok(token) } else { Err(token.instead_of(expected).with_help(FORMS)) }
}

fn unknown_keyword(keyword: Token) -> SyntaxError {
    let help = match keyword.text {
        "Vx" => "`Vx` is an old spelling: write `Vi`",
        "Vy" => "`Vy` is an old spelling: write `Vj`",
        _ => "the kinds are `Vi`, `Vj`, `Pm`, `Vij` and `Var`",
    };
    SyntaxError::new(format!("unknown kind of variable `{}`", excerpt(keyword.text)), keyword.span)
        .with_help(help)
}

fn whole_number(token: Token) -> Result<usize, SyntaxError> {
    if !token.text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(token.instead_of("a whole number").with_help("write it with digits only"));
    }
    let too_large =
        |_| SyntaxError::new(format!("the number `{}` is too large", excerpt(token.text)), token.span);
    token.text.parse().map_err(too_large)
}

fn dimension(token: Token) -> Result<usize, SyntaxError> {
    match whole_number(token)? {
        0 => Err(SyntaxError::new("a variable cannot have dimension 0", token.span)
            .with_help("a scalar has dimension 1")),
        dim => Ok(dim),
    }
}

fn category(token: Token) -> Result<Category, SyntaxError> {
    let code = whole_number(token)?;
    Category::from_code(code).ok_or_else(|| {
        SyntaxError::new(format!("unknown category {code}"), token.span)
            .with_help("use 0 for i, 1 for j, 2 for a parameter, or 3 for a pair")
    })
}
