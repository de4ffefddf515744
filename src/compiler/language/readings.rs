//! Notes where a formula would take a variable in another shape too. An array of such a shape needs an alias.

use super::call::Call;
use crate::compiler::graph::{Binary, Op, Term, Unary, VarId, Varies};

/// The most scalings between a variable and its use.
const DEEPEST: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reading {
    /// A scalar is broadcast in a distance to points of this dimension, and may be meant as such points.
    Points(usize),
    /// A parameter is a matrix that is one row of its vector's length, and its rows may have been taken for a batch.
    AnyRows,
    /// The same for a matrix that would have this many rows.
    Rows(usize),
}

pub fn other_readings(call: &Call<'_>) -> Vec<(VarId, Reading)> {
    let term = |position: usize| call.args.get(position)?.term().ok();
    let matrix = |position, reading| {
        let matrix = term(position).filter(|matrix| matrix.varies() == Varies::ONCE)?;
        Some((variable_behind(matrix)?, reading))
    };
    let points = |first: usize| {
        let (f, g) = (term(first)?, term(first + 1)?);
        let (scalar, wide) = if f.dim() < g.dim() { (f, g) } else { (g, f) };
        // A difference from a row of parameters is how features are made.
        let is_distance = call.name != "Subtract" || wide.varies().axis().is_some();
        let is_broadcast = scalar.dim() == 1 && wide.dim() > 1 && scalar.varies().axis().is_some();
        Some((variable_behind(scalar).filter(|_| is_distance && is_broadcast)?, Reading::Points(wide.dim())))
    };
    let (first, second) = (term(0).map_or(0, Term::dim), term(1).map_or(0, Term::dim));
    let readings = match call.name {
        "SqDist" | "Subtract" | "Scalprod" => [points(0), None],
        "WeightedSqDist" => [points(1), matrix(0, Reading::Rows(second)).filter(|_| first == second)],
        "WeightedSqNorm" => [None, matrix(0, Reading::Rows(second)).filter(|_| first == second)],
        "MatVecMult" => [None, matrix(0, Reading::AnyRows).filter(|_| first == second)],
        "Lookup" => [
            None,
            matrix(0, Reading::AnyRows).filter(|_| term(2).and_then(Term::as_constant) == Some(first as f64)),
        ],
        "VecMatMult" => [None, matrix(1, Reading::Rows(first))],
        _ => [None, None],
    };
    readings.into_iter().flatten().collect()
}

/// The variable that a term is, up to a scaling or a shift by parameters.
fn variable_behind(mut term: Term<'_>) -> Option<VarId> {
    let graph = term.graph;
    for _ in 0..DEEPEST {
        let is_setting =
            |id, of| graph.node(id).dim == 1 && graph.node(id).varies < graph.node(of).varies.min(Varies::I);
        term = graph.term(match term.node().op {
            Op::Input(variable) => return Some(variable),
            Op::Unary(Unary::Neg, a) => a,
            Op::Binary(Binary::Mul(_) | Binary::Div | Binary::Add | Binary::Sub, a, b)
                if is_setting(b, a) =>
            {
                a
            }
            Op::Binary(Binary::Mul(_) | Binary::Add | Binary::Sub, a, b) if is_setting(a, b) => b,
            _ => return None,
        });
    }
    None
}
