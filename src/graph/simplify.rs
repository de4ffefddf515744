//! The rewrites that trade a rounding or two for speed, and the expansion of compound functions.
//!
//! They run after all derivatives have been taken. None applies where a rounding could be amplified: upstream of a
//! comparison, a floor, an ordering or the edge of a function's domain.

use std::f64::consts::LOG2_E;

use rustc_hash::FxHashMap;

use super::{Binary, Fold, Graph, Guards, Node, NodeId, Op, Part, Root, Term, Unary, Varies};
use crate::float::Ty;
use crate::function::Function;

/// Powers up to this are within 4 ulp by multiplication.
const ACCURATE_POWER: u32 = 4;
/// A value that is already rounded loses nothing by multiplication; beyond this, `pow` is no slower.
const CHEAP_POWER: u32 = 1 << 12;

pub fn simplify(graph: &Graph, roots: &[Root]) -> (Graph, Vec<Root>) {
    let (graph, roots) = rebuild(graph, roots, rewrite);
    rebuild(&graph, &roots, fuse)
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Care {
    #[default]
    Free,
    /// Its sign matters, as under a root. Scaling keeps a sign; a difference of scaled values may not.
    Sign,
    Exact,
}

#[derive(Clone, Copy, Default)]
struct Facts {
    care: Care,
    uses: usize,
    /// Whether something computes with it, other than a fold.
    feeds_arithmetic: bool,
    /// Whether it comes from a sum of products or from a function, and so carries roundings whatever the inputs are.
    rounded: bool,
}

struct Context<'a> {
    old: &'a Graph,
    facts: FxHashMap<NodeId, Facts>,
}

fn analyse<'a>(old: &'a Graph, order: &[NodeId], roots: &[Root]) -> Context<'a> {
    let mut facts: FxHashMap<NodeId, Facts> = FxHashMap::default();
    for &id in order {
        let op = old.node(id).op;
        let rounded = match op {
            Op::Contract(..)
            | Op::Unary(Unary::Call(_) | Unary::Sqrt | Unary::Rsqrt, _)
            | Op::Reduce(_, Part::Shift) => true,
            Op::Unary(Unary::Floor, _) | Op::Compare(..) => false,
            Op::Linear(map, _) if old.map(map).reach(0) < old.map(map).iterations() => true,
            _ => op.operands().iter().any(|operand| facts[operand].rounded),
        };
        facts.insert(id, Facts { rounded, ..Facts::default() });
    }
    roots.iter().for_each(|root| facts.entry(root.node).or_default().uses += 1);
    for &id in order.iter().rev() {
        let op = old.node(id).op;
        let care = care_of_operands(old, op, facts[&id].care);
        for operand in op.operands() {
            let operand = facts.entry(operand).or_default();
            operand.care = operand.care.max(care);
            operand.uses += 1;
            operand.feeds_arithmetic |= !matches!(op, Op::Reduce(..));
        }
    }
    Context { old, facts }
}

fn care_of_operands(graph: &Graph, op: Op, own: Care) -> Care {
    let is_negative = |id| match graph.node(id).op {
        Op::Unary(Unary::Neg, _) => true,
        _ => graph.term(id).as_constant().is_some_and(|value| value < 0.0),
    };
    match op {
        Op::Reduce(reduce, Part::Indices) if matches!(reduce.fold, Fold::Least(_)) => Care::Exact,
        Op::Reduce(..) => Care::Free,
        Op::Compare(..)
        | Op::Unary(Unary::Floor | Unary::Call(Function::Asin | Function::Acos | Function::Log1p), _) => {
            Care::Exact
        }
        Op::Unary(Unary::Sqrt | Unary::Rsqrt | Unary::Call(Function::Log | Function::Rsqrt), _)
        | Op::Binary(Binary::Pow, ..) => own.max(Care::Sign),
        Op::Unary(Unary::Call(Function::Exp | Function::Exp2) | Unary::Abs, _) if own == Care::Sign => {
            Care::Free
        }
        Op::Binary(Binary::Mul(_), a, b) | Op::Contract(_, _, a, b) if a == b && own == Care::Sign => {
            Care::Free
        }
        Op::Binary(Binary::Sub, ..) if own == Care::Sign => Care::Exact,
        Op::Binary(Binary::Add, a, b) if own == Care::Sign && (is_negative(a) || is_negative(b)) => {
            Care::Exact
        }
        _ => own,
    }
}

/// Copies what the roots need into a new graph, offering each node to `rule`, with its operands already copied.
fn rebuild(
    old: &Graph,
    roots: &[Root],
    rule: for<'g> fn(&Context<'_>, NodeId, &'g Graph, Node) -> Option<Term<'g>>,
) -> (Graph, Vec<Root>) {
    let order = old.needed(roots.iter().map(|root| root.node), |_| true);
    let context = analyse(old, &order, roots);
    let new = Graph::default();
    let mut copies: FxHashMap<NodeId, NodeId> = FxHashMap::default();
    for id in order {
        let mut node = old.node(id);
        node.op = node.op.with_operands(|operand| copies[&operand]);
        if let Op::Linear(map, _) | Op::Contract(map, ..) = &mut node.op {
            *map = new.intern(old.map(*map));
        }
        let copy =
            (node.ty == Ty::Real).then(|| rule(&context, id, &new, node)).flatten().unwrap_or_else(|| {
                match node.op {
                    Op::Input(_) | Op::Position(_) | Op::Reduce(..) => new.insert(node),
                    op => new.combine(op, node.dim, node.ty),
                }
            });
        copies.insert(id, copy.repeat(node.dim).id);
    }
    let roots = roots.iter().map(|root| Root { node: copies[&root.node], ..*root }).collect();
    (new, roots)
}

fn rewrite<'g>(context: &Context<'_>, id: NodeId, graph: &'g Graph, node: Node) -> Option<Term<'g>> {
    let facts = context.facts[&id];
    let loose = facts.care < Care::Exact && node.varies == Varies::PAIR;
    let operands = context.old.node(id).op.operands();
    let rounded = operands.first().is_some_and(|operand| context.facts[operand].rounded);
    let root = |x: Term<'g>| x.unary(if loose { Unary::LooseSqrt } else { Unary::Sqrt });
    let exp = |x: Term<'g>| {
        if loose && rounded { scale(x, graph.constant(LOG2_E)).call(Function::Exp2) } else { x.exp() }
    };
    Some(match node.op {
        Op::Unary(op, x) => {
            let x = graph.term(x);
            match op {
                Unary::Frozen => x,
                Unary::Neg if loose => scale(x, graph.constant(-1.0)),
                Unary::Sqrt => root(x),
                Unary::Rsqrt if loose => x.equals(0.0).select(0.0, x.call(Function::Rsqrt)),
                Unary::Rsqrt => x.equals(0.0).select(0.0, 1.0 / x.sqrt()),
                Unary::Call(Function::Exp) => exp(x),
                Unary::Power(n) if n.unsigned_abs() <= if rounded { CHEAP_POWER } else { ACCURATE_POWER } => {
                    let power = by_squaring(x, n.unsigned_abs());
                    if n < 0 { 1.0 / power } else { power }
                }
                Unary::Power(n) => x.binary(Binary::Pow, f64::from(n)),
                Unary::Sigmoid => 1.0 / (1.0 + exp(-x)),
                Unary::Softplus => x.less(0.0).select(0.0, x) + exp(-x.abs()).call(Function::Log1p),
                Unary::Matern32 => exp(-root(x)).guarding(1.0 + root(x)),
                Unary::Matern52 => exp(-root(x)).guarding(x * (1.0 / 3.0) + (1.0 + root(x))),
                _ => x.unary(op).cast(node.ty),
            }
        }
        Op::Binary(Binary::Mul(Guards::NONE), a, b) if loose => {
            let (a, b) = (graph.term(a), graph.term(b));
            if is_scale(a) { scale(b, a) } else { scale(a, b) }
        }
        Op::Binary(Binary::Div, a, b) if loose => {
            let (a, b) = (graph.term(a), graph.term(b));
            // A reciprocal overflows for the tiniest divisors, so a bare quotient of inputs stays a quotient.
            let hoists = if b.varies() <= Varies::ONCE { rounded || facts.feeds_arithmetic } else { rounded };
            if hoists && b.varies() != Varies::PAIR {
                scale(a, 1.0 / b)
            } else {
                a.binary(Binary::LooseDiv, b)
            }
        }
        _ => return None,
    })
}

fn is_scale(term: Term<'_>) -> bool {
    term.varies() <= Varies::ONCE && term.dim() == 1
}

/// `x·factor`, folded into a scaling that `x` has already. Only constants move, as two variables could overflow.
fn scale<'g>(x: Term<'g>, factor: Term<'g>) -> Term<'g> {
    let term = |id| x.graph.term(id);
    let is_moderate =
        |term: Term<'g>| term.as_constant().is_some_and(|value| (1e-4..=1e4).contains(&value.abs()));
    if factor.varies() == Varies::PAIR || x.varies() != Varies::PAIR {
        return x * factor;
    }
    match x.node().op {
        Op::Unary(Unary::Neg, inner) => term(inner) * merge_scales(x.graph.constant(-1.0), factor),
        Op::Binary(Binary::Mul(Guards::NONE), a, b) => {
            let (inner, own) =
                if term(a).varies() == Varies::PAIR { (term(a), term(b)) } else { (term(b), term(a)) };
            let folds = own.varies() != Varies::PAIR && inner.varies() == Varies::PAIR;
            if folds && (is_moderate(own) || is_moderate(factor)) {
                inner * merge_scales(own, factor)
            } else {
                x * factor
            }
        }
        _ => x * factor,
    }
}

/// The product of two hoisted factors. A constant joins a constant numerator, which saves a rounding.
fn merge_scales<'g>(a: Term<'g>, b: Term<'g>) -> Term<'g> {
    let (other, constant) = if a.as_constant().is_some() { (b, a) } else { (a, b) };
    match other.node().op {
        Op::Binary(Binary::Div, above, below)
            if constant.as_constant().and(a.graph.term(above).as_constant()).is_some() =>
        {
            a.graph.term(above) * constant / a.graph.term(below)
        }
        _ => a * b,
    }
}

fn by_squaring(x: Term<'_>, exponent: u32) -> Term<'_> {
    (0..exponent.ilog2())
        .rev()
        .fold(x, |power, bit| if exponent >> bit & 1 == 1 { power.square() * x } else { power.square() })
}

/// Joins a sum and a product that nothing else uses.
fn fuse<'g>(context: &Context<'_>, id: NodeId, graph: &'g Graph, node: Node) -> Option<Term<'g>> {
    let Op::Binary(op @ (Binary::Add | Binary::Sub), a, b) = node.op else { return None };
    if node.varies != Varies::PAIR || context.facts[&id].care == Care::Exact {
        return None;
    }
    // The product in a remainder must round as the quotient did, or the remainder could fall out of its range.
    let is_floor = |id| matches!(graph.node(id).op, Op::Unary(Unary::Floor, _));
    let factors = |id: NodeId| match graph.node(id).op {
        Op::Binary(Binary::Mul(Guards::NONE), x, y) if !is_floor(x) && !is_floor(y) => {
            Some((graph.term(x), graph.term(y)))
        }
        _ => None,
    };
    // Equal products must cancel exactly, as in the cross product of a vector with itself.
    if op == Binary::Sub && factors(a).is_some() && factors(b).is_some() {
        return None;
    }
    let old = context.old.node(id).op.operands();
    let fusable = |place: usize, id: NodeId| {
        let product = graph.node(id);
        factors(id).filter(|_| {
            context.facts[&old[place]].uses == 1 && product.varies == Varies::PAIR && product.dim == node.dim
        })
    };
    let signed = |term: Term<'g>| if op == Binary::Sub { -term } else { term };
    let (x, y, addend) = match (fusable(0, a), fusable(1, b)) {
        // The sign goes on the factor that is more likely to be hoisted.
        (_, Some((x, y))) if x.varies() <= y.varies() => (signed(x), y, graph.term(a)),
        (_, Some((x, y))) => (x, signed(y), graph.term(a)),
        (Some((x, y)), None) => (x, y, signed(graph.term(b))),
        (None, None) => return None,
    };
    Some(graph.combine(Op::MulAdd(x.id, y.id, addend.id), node.dim, Ty::Real))
}
