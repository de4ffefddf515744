//! A reduction at one choice of dimensions.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::{Dtype, Result, Ty, lock};
use crate::compiler::graph::{self, Graph, Phase, Root, Stage, Stages, VarId, Varies};
use crate::compiler::language::{Check, Meaning, Pairing, Reading, Recipe, Shape, Variable};
use crate::compiler::lower::{Numerics, Options, Program};
use crate::compiler::pipeline;
use crate::compiler::schedule::Machine;
use crate::compiler::separable::{self, Obstacle};

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

/// An output, or a seed: an array whose shape follows from those of the inputs.
#[derive(Clone, Copy, Debug)]
pub struct Derived {
    pub extent: Varies,
    pub shape: Shape,
    pub dim: usize,
    pub is_indices: bool,
    /// What a larger K would add to it.
    pub padding: f64,
}

pub struct Instance {
    /// Unique in the process. Engines know its executables by this.
    pub id: u64,
    /// The given variables, then the seeds.
    pub variables: Vec<Variable>,
    pub outputs: Vec<Derived>,
    pub summary: String,
    pub other_readings: Vec<(VarId, Reading)>,
    pub checks: Vec<Check>,
    /// What runs in its place, if its pairs are listed.
    pub stages: Option<(Stages, Vec<Instance>)>,
    graph: Mutex<Graph>,
    roots: Vec<Root>,
    numerics: Numerics,
}

impl Instance {
    pub fn new(recipe: &Recipe, numerics: Numerics, given: &[Variable]) -> Result<Self> {
        let Meaning { graph, roots, shapes, other_readings, variables, checks } =
            pipeline::prepare(recipe, given, Phase::Fused)?;
        let outputs = roots.iter().zip(shapes).map(|(root, (shape, padding))| {
            let node = graph.node(root.node);
            Derived { extent: root.extent, shape, dim: node.dim, is_indices: node.ty == Ty::Double, padding }
        });
        let (outputs, summary) = (outputs.collect(), recipe.summary());
        let stages = (recipe.pairing == Pairing::Listed).then(|| {
            let (stages, programs) = Stages::new(&graph, &roots);
            let part = |program| Self::of_graph(program, format!("listed pairs of {summary}"), numerics);
            (stages, programs.into_iter().map(part).collect())
        });
        Ok(Self {
            variables,
            outputs,
            other_readings,
            checks,
            stages,
            ..Self::of_graph((graph, roots), summary, numerics)
        })
    }

    /// A part of a larger job, which has no variables or outputs of its own.
    fn of_graph((graph, roots): (Graph, Vec<Root>), summary: String, numerics: Numerics) -> Self {
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            variables: Vec::new(),
            outputs: Vec::new(),
            summary,
            other_readings: Vec::new(),
            checks: Vec::new(),
            stages: None,
            graph: Mutex::new(graph),
            roots,
            numerics,
        }
    }

    /// What finds up to `most` indices for each of some gathered rows of an `ArgWhere`.
    pub fn listing_rows(&self, recipe: &Recipe, most: usize) -> Result<(Stage, Self)> {
        let recipe = Recipe { pairing: Pairing::Rows(most), ..recipe.clone() };
        let Meaning { graph, roots, .. } = pipeline::prepare(&recipe, &self.given(), Phase::Fused)?;
        let (stage, program) = Stage::of_some_rows(&graph, &roots, recipe.clauses[0].over.other());
        Ok((stage, Self::of_graph(program, self.summary.clone(), self.numerics)))
    }

    /// The variables without the seeds.
    pub fn given(&self) -> Vec<Variable> {
        self.variables.iter().filter(|variable| variable.shape.is_none()).cloned().collect()
    }

    pub fn lower(&self, dtype: Dtype, machine: Machine) -> Program {
        pipeline::finish(&lock(&self.graph), &self.roots, Options { dtype, machine, numerics: self.numerics })
    }

    pub fn listing(&self) -> String {
        graph::listing(&lock(&self.graph), &self.roots, |id| {
            self.variables.get(id.0).map_or(format!("array {}", id.0), Variable::label)
        })
    }
}

/// An instance as the stages of the far field, and their programs.
pub struct Separated {
    pub stages: separable::Stages,
    pub programs: Vec<Instance>,
}

impl Separated {
    pub fn new(recipe: &Recipe, instance: &Instance) -> std::result::Result<Self, Obstacle> {
        let Meaning { graph, roots, .. } =
            recipe.meaning(&instance.given()).map_err(|error| error.to_string())?;
        let (stages, programs) = separable::separate(&graph, &roots, instance.variables.len())?;
        let program = |program| {
            Instance::of_graph(program, format!("far field of {}", instance.summary), instance.numerics)
        };
        Ok(Self { stages, programs: programs.into_iter().map(program).collect() })
    }
}
