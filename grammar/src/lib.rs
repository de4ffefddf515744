//! The syntax of keopsc formulas: text to a tree with spans, and back. Internal to keopsc, with no stable API.
//!
//! A formula is any number of named intermediates, `name = expression;`, and then its result.
//!
//! | Level | Syntax | Associates |
//! |---|---|---|
//! | loosest | `<` `<=` `>` `>=` `==` `!=` | does not chain |
//! | | `\|` | left |
//! | | `+` `-` | left |
//! | | `*` `/` | left |
//! | | prefix `+` `-` | right |
//! | | `**` | right |
//! | tightest | number, name, `Name(arguments)`, `(expression)` | |
//!
//! A whole argument may be a list: `[a,b]`, `(a,b)`, `(a,)`, `[]` or `()`. A `#` starts a comment, and line
//! breaks are white space. This crate gives no meaning to any name.
//!
//! Parsing, printing, comparing and dropping take linear time and constant stack.
//!
//! ```
//! let tree = keopsc_grammar::parse("r = Norm2(x - y);  ((1 + r) * Exp(-r)) * b  # Matérn 3/2")?;
//! assert_eq!(tree.bindings()[0].name, "r");
//! assert_eq!(tree.to_string(), "r = Norm2(x-y); (1+r)*Exp(-r)*b");
//! # Ok::<(), keopsc_grammar::SyntaxError>(())
//! ```

#![forbid(unsafe_code)]

mod alias;
mod error;
mod parser;
mod print;
mod token;
mod tree;

pub use alias::{Alias, Category, parse_alias};
pub use error::SyntaxError;
pub use parser::{MAX_NESTING, MAX_TEXT_BYTES, parse};
pub use tree::{Binding, Expr, ExprId, Infix, Prefix, Span, Tree};
