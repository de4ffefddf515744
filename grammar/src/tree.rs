//! The syntax tree: a flat arena, so that no walk over it needs recursion.

/// A half-open range of byte offsets into the parsed text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    /// From the start of `self` to the end of `last`.
    pub fn to(self, last: Span) -> Span {
        Span { start: self.start, end: last.end }
    }
}

impl From<Span> for std::ops::Range<usize> {
    fn from(span: Span) -> Self {
        span.start..span.end
    }
}

/// A place in [`Tree::exprs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExprId(pub(crate) u32);

impl ExprId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One node of a [`Tree`]. Parentheses that only group leave no node. Equality ignores spans.
#[derive(Clone, Debug)]
pub enum Expr {
    /// Finite and not negative: a sign is a [`Prefix`].
    Number(f64),
    Name(String),
    Call {
        name: String,
        name_span: Span,
        args: Vec<ExprId>,
    },
    /// Only ever an argument of a call.
    List(Vec<ExprId>),
    Prefix(Prefix, ExprId),
    Infix(Infix, ExprId, ExprId),
}

impl PartialEq for Expr {
    fn eq(&self, other: &Self) -> bool {
        match self {
            Self::Number(a) => matches!(other, Self::Number(b) if a == b),
            Self::Name(a) => matches!(other, Self::Name(b) if a == b),
            Self::Call { name, args, .. } => {
                matches!(other, Self::Call { name: n, args: a, .. } if (name, args) == (n, a))
            }
            Self::List(a) => matches!(other, Self::List(b) if a == b),
            Self::Prefix(op, a) => matches!(other, Self::Prefix(o, b) if (op, a) == (o, b)),
            Self::Infix(op, a, b) => matches!(other, Self::Infix(o, c, d) if (op, a, b) == (o, c, d)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Prefix {
    Plus,
    Minus,
}

impl Prefix {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Plus => "+",
            Self::Minus => "-",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Infix {
    Add,
    Subtract,
    Multiply,
    Divide,
    Power,
    Dot,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Equal,
    NotEqual,
}

impl Infix {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Add => "+",
            Self::Subtract => "-",
            Self::Multiply => "*",
            Self::Divide => "/",
            Self::Power => "**",
            Self::Dot => "|",
            Self::Less => "<",
            Self::LessOrEqual => "<=",
            Self::Greater => ">",
            Self::GreaterOrEqual => ">=",
            Self::Equal => "==",
            Self::NotEqual => "!=",
        }
    }

    pub(crate) fn level(self) -> Level {
        match self {
            Self::Add | Self::Subtract => Level::Sum,
            Self::Multiply | Self::Divide => Level::Product,
            Self::Power => Level::Power,
            Self::Dot => Level::Dot,
            Self::Less
            | Self::LessOrEqual
            | Self::Greater
            | Self::GreaterOrEqual
            | Self::Equal
            | Self::NotEqual => Level::Comparison,
        }
    }
}

/// How tightly an expression holds together, loosest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Comparison,
    Dot,
    Sum,
    Product,
    Prefix,
    Power,
    Atom,
}

/// A named intermediate, `name = value;`. Equality ignores the span.
#[derive(Clone, Debug)]
pub struct Binding {
    pub name: String,
    pub name_span: Span,
    pub value: ExprId,
}

impl PartialEq for Binding {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.value == other.value
    }
}

/// A parsed formula.
///
/// Equality ignores spans. `Display` prints with the fewest parentheses, and parsing that gives an equal tree.
#[derive(Clone, Debug)]
pub struct Tree {
    pub(crate) exprs: Vec<Expr>,
    pub(crate) spans: Vec<Span>,
    pub(crate) bindings: Vec<Binding>,
    pub(crate) root: ExprId,
}

impl Tree {
    /// All nodes in post-order: operands come before their user, and one statement before the next.
    pub fn exprs(&self) -> &[Expr] {
        &self.exprs
    }

    /// The text of a node, without any parentheses around the whole of it.
    pub fn span(&self, id: ExprId) -> Span {
        self.span_at(id.index())
    }

    /// The span of `self.exprs()[index]`.
    pub fn span_at(&self, index: usize) -> Span {
        self.spans[index]
    }

    /// The named intermediates in order. A name may be bound more than once.
    pub fn bindings(&self) -> &[Binding] {
        &self.bindings
    }

    /// The result, which is the last node.
    pub fn root(&self) -> ExprId {
        self.root
    }
}

impl PartialEq for Tree {
    fn eq(&self, other: &Self) -> bool {
        // A shape has only one post-order, so comparing the arenas compares the shapes.
        self.exprs == other.exprs && self.bindings == other.bindings
    }
}
