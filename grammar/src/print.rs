//! A tree back to text, with the fewest parentheses.

use std::fmt::{self, Display, Formatter};

use crate::tree::{Expr, ExprId, Level, Tree};

impl Display for Tree {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for binding in self.bindings() {
            write!(f, "{} = ", binding.name)?;
            write_expr(self, binding.value, f)?;
            f.write_str("; ")?;
        }
        write_expr(self, self.root(), f)
    }
}

enum Piece {
    Text(&'static str),
    /// An expression, in parentheses if it is looser than the level.
    Expr(ExprId, Level),
}

fn write_expr(tree: &Tree, root: ExprId, f: &mut Formatter<'_>) -> fmt::Result {
    // What is left to write, last piece first.
    let mut pieces = vec![Piece::Expr(root, Level::Comparison)];
    while let Some(piece) = pieces.pop() {
        let (expr, needed) = match piece {
            Piece::Text(text) => {
                f.write_str(text)?;
                continue;
            }
            Piece::Expr(id, needed) => (&tree.exprs()[id.index()], needed),
        };
        if level(expr) < needed {
            f.write_str("(")?;
            pieces.push(Piece::Text(")"));
        }
        match expr {
            Expr::Number(value) if *value == 0.0 || (1e-4..1e16).contains(value) => write!(f, "{value}")?,
            Expr::Number(value) => write!(f, "{value:e}")?,
            Expr::Name(name) => f.write_str(name)?,
            Expr::Call { name, args, .. } => {
                write!(f, "{name}(")?;
                push_items(&mut pieces, args, ")");
            }
            Expr::List(items) => {
                f.write_str("[")?;
                push_items(&mut pieces, items, "]");
            }
            Expr::Prefix(op, operand) => {
                f.write_str(op.symbol())?;
                pieces.push(Piece::Expr(*operand, Level::Prefix));
            }
            Expr::Infix(op, left, right) => {
                let (left_level, right_level) = operand_levels(op.level());
                pieces.push(Piece::Expr(*right, right_level));
                pieces.push(Piece::Text(op.symbol()));
                pieces.push(Piece::Expr(*left, left_level));
            }
        }
    }
    Ok(())
}

fn push_items(pieces: &mut Vec<Piece>, items: &[ExprId], closer: &'static str) {
    pieces.push(Piece::Text(closer));
    for (place, item) in items.iter().enumerate().rev() {
        pieces.push(Piece::Expr(*item, Level::Comparison));
        if place > 0 {
            pieces.push(Piece::Text(","));
        }
    }
}

fn level(expr: &Expr) -> Level {
    match expr {
        Expr::Number(_) | Expr::Name(_) | Expr::Call { .. } | Expr::List(_) => Level::Atom,
        Expr::Prefix(..) => Level::Prefix,
        Expr::Infix(op, ..) => op.level(),
    }
}

/// The loosest expressions that can stand bare on the left and on the right of an infix operator.
fn operand_levels(operator: Level) -> (Level, Level) {
    match operator {
        Level::Comparison => (Level::Dot, Level::Dot),
        Level::Dot => (Level::Dot, Level::Sum),
        Level::Sum => (Level::Sum, Level::Product),
        Level::Product => (Level::Product, Level::Prefix),
        Level::Prefix | Level::Power | Level::Atom => (Level::Atom, Level::Prefix),
    }
}
