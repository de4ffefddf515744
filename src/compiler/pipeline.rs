//! The compiler's passes, in their order. In a debug build, a verifier runs after each.
//!
//! ```text
//! recipe → elaborate → simplify → fuse → find GEMMs → lower → tidy → IR, for `codegen` or the interpreter
//! ```
//!
//! The first three do not depend on the target, so a reduction runs them once for all its types and devices. The passes that
//! tidy an IR function are listed in [`Builder::finish`](super::ir::Builder::finish).

use super::graph::{self, Graph, Phase, Root};
use super::language::{Meaning, Recipe, Variable};
use super::lower::{self, Options, Program, SumScheme};
use crate::base::Result;

type Pass = fn(&Graph, &[Root]) -> (Graph, Vec<Root>);

/// Each with the phase that it leaves a graph in.
const PORTABLE_PASSES: [(Pass, Phase); 2] =
    [(graph::simplify, Phase::Simplified), (graph::fuse, Phase::Fused)];

/// Elaborates a recipe with its derivatives, and runs the passes up to `last` that need no target.
pub fn prepare(recipe: &Recipe, given: &[Variable], last: Phase) -> Result<Meaning> {
    let meaning = recipe.meaning(given)?;
    let (graph, roots) = run_portable(meaning.graph, meaning.roots, last);
    Ok(recipe.half.into_iter().fold(Meaning { graph, roots, ..meaning }, Meaning::into_half))
}

/// Runs those passes on an elaborated graph.
pub fn run_portable(mut graph: Graph, mut roots: Vec<Root>, last: Phase) -> (Graph, Vec<Root>) {
    verify(&graph, &roots, Phase::Elaborated, None);
    for (pass, phase) in PORTABLE_PASSES.into_iter().filter(|&(_, phase)| phase <= last) {
        (graph, roots) = pass(&graph, &roots);
        verify(&graph, &roots, phase, None);
    }
    (graph, roots)
}

/// Brings the target's own operations into a prepared graph.
pub fn specialise(graph: &Graph, roots: &[Root], options: Options) -> (Graph, Vec<Root>) {
    let strategy = options.machine.gemm_strategy(options.dtype, options.numerics.precision);
    // Tensor cores make plain sums.
    let strategy = graph::GemmStrategy {
        sums: strategy.sums.filter(|_| options.numerics.scheme == SumScheme::Block),
        ..strategy
    };
    let (graph, roots) = graph::find_gemms(graph, roots, strategy, options.dtype);
    verify(&graph, &roots, Phase::Specialised, Some(strategy));
    (graph, roots)
}

/// Runs all the passes that are left for a prepared graph.
pub fn finish(graph: &Graph, roots: &[Root], options: Options) -> Program {
    let (graph, roots) = specialise(graph, roots, options);
    let program = lower::lower(&graph, &roots, options);
    if cfg!(debug_assertions)
        && let Err(fault) = lower::verify(&program)
    {
        panic!("lowering made a bad program: {fault}");
    }
    program
}

fn verify(graph: &Graph, roots: &[Root], phase: Phase, strategy: Option<graph::GemmStrategy>) {
    if cfg!(debug_assertions)
        && let Err(fault) = graph::verify(graph, roots, phase, strategy)
    {
        panic!("the graph is bad once {phase:?}: {fault}");
    }
}
