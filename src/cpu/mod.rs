//! The two CPU engines. They differ only in what runs the pair body: compiled C, or the interpreter.
//!
//! The bodies that run once for each point are always interpreted. They are a small share of the work, and leaving
//! them out of the C keeps compiles short.

mod across;
pub mod frame;
mod heap;
pub mod interpreter;
mod pass;
mod pool;
mod product;
mod sizes;
pub mod tape;
mod transfer;
mod workspace;

use keopsc_runtime::cpu::Level;
use keopsc_runtime::native::Kernel;
use keopsc_runtime::strided::Strided;
use ndarray::ArrayViewMut1;
use smallvec::SmallVec;

pub use pool::Pool;
pub use workspace::Workspace;

use sizes::Sizes;
use tape::Tape;

use crate::error::Result;
use crate::float::{Float, Ty};
use crate::lower::{Pass, Program};
use crate::run::{Band, Bound, Chunking, Data, Job, Problem};

/// The bodies of one pass, ready to run.
pub struct PassCode {
    once: Tape,
    pack_rows: Tape,
    pack_columns: Tape,
    start: Tape,
    pairs: Tape,
    kernel: Option<Kernel>,
    across: Option<Tape>,
    merge: Tape,
    finish: Tape,
    level: Level,
}

impl PassCode {
    /// With no kernel, the interpreter visits the pairs.
    pub fn new(pass: &Pass, kernel: Option<Kernel>, level: Level) -> Self {
        let tape = |body, packed| Tape::new(body, pass.panels, packed);
        Self {
            once: tape(&pass.once.body, pass.panels.params),
            pack_rows: tape(&pass.pack_rows.body, pass.panels.rows),
            pack_columns: tape(&pass.pack_columns.body, pass.panels.columns),
            start: tape(&pass.start, 0),
            pairs: tape(&pass.pairs.body, 0),
            kernel,
            across: across::tape(pass),
            merge: tape(&pass.merge, 0),
            finish: tape(&pass.finish.body, 0),
            level,
        }
    }
}

/// How a job is cut up, and the memory that this takes.
pub struct Layout {
    passes: SmallVec<[Sizes; 1]>,
    workspace_bytes: usize,
    pub bytes: usize,
}

impl Layout {
    /// Takes the smallest pieces there are if the budget is too small for any.
    pub fn new<T: Float>(
        program: &Program,
        code: &[PassCode],
        problem: &Problem,
        threads: usize,
        budget: Option<usize>,
    ) -> Self {
        let temporaries =
            problem.temporary_bytes(program).map(workspace::padded).fold(0, usize::saturating_add);
        let patterns = problem.pattern_bytes(program);
        let room = budget.map(|budget| budget.saturating_sub(temporaries.saturating_add(patterns)));
        let passes: SmallVec<[Sizes; 1]> = (program.passes.iter().zip(code).zip(&problem.patterns))
            .map(|((pass, code), pattern)| {
                Sizes::choose::<T>(pass, code, pattern, &problem.geometry, threads, room)
            })
            .collect();
        let workspace_bytes =
            temporaries.saturating_add(passes.iter().map(Sizes::bytes::<T>).max().unwrap_or(0));
        Self { passes, workspace_bytes, bytes: workspace_bytes.saturating_add(patterns) }
    }

    pub fn chunkings(&self) -> Vec<Chunking> {
        self.passes.iter().map(|sizes| sizes.chunking).collect()
    }
}

pub fn run<T: Float>(
    program: &Program,
    code: &[PassCode],
    layout: &Layout,
    job: &Job<'_, T>,
    pool: &Pool,
    workspace: &mut Workspace,
) -> Result<()> {
    let (problem, geometry) = (job.problem, &job.problem.geometry);
    let (mut memory, bands) = workspace.open(layout.workspace_bytes)?;
    let mut temporaries = Vec::new();
    for (number, temporary) in program.temporaries.iter().enumerate() {
        let len = problem.temporary_len(program, number);
        let data = match temporary.port.ty {
            Ty::Double => Data::Indices(Strided::of_mut(ArrayViewMut1::from(memory.take(len)))),
            _ => Data::Values(Strided::of_mut(ArrayViewMut1::from(memory.take(len)))),
        };
        temporaries.push(Bound::compact(data, geometry, temporary.varies, temporary.port.dim));
    }
    let fixed_bytes: usize = problem.patterns.iter().map(|pattern| pattern.bytes()).sum();
    for (((pass, code), sizes), pattern) in
        program.passes.iter().zip(code).zip(&layout.passes).zip(&problem.patterns)
    {
        let selected = pass.support.map(|number| {
            let Data::Indices(indices) = temporaries[number].data else {
                unreachable!("a support holds indices")
            };
            problem.select(
                program,
                pass,
                number,
                sizes.chunking.band,
                indices.read(0, 1, problem.temporary_len(program, number)),
            )
        });
        let arrays = transfer::Arrays { job, temporaries: &temporaries };
        let mut memory = memory.reborrow();
        pass::Run { pass, code, sizes, arrays, pool }.run(
            selected.as_ref().unwrap_or(pattern),
            &mut memory,
            bands,
        )?;
        let lists = sizes.chunking.bands * size_of::<Band>() + selected.map_or(0, |pattern| pattern.bytes());
        job.monitor.note_bytes(memory.used() + lists + fixed_bytes);
    }
    Ok(())
}
