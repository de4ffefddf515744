//! Runs one of the programs that a larger job is made of.

use std::sync::Arc;

use super::placement;
use crate::api::instance::Instance;
use crate::api::{Engine, Float, Workspace};
use crate::base::Result;
use crate::exec::{Bound, Budget, Executable, Job, Memory, Monitor, Problem};

pub type Load<'a> = &'a mut dyn FnMut(&Instance) -> Result<Arc<Executable>>;

pub struct Launch<'a> {
    pub engine: &'a Engine,
    pub program: &'a Instance,
    pub executable: &'a Executable,
    pub problem: &'a Problem,
    /// Its part of the budget, which is the same on all ranks.
    pub bytes: usize,
    /// What earlier programs have left in the workspace goes if that would hold more than this.
    pub held: usize,
    pub monitor: &'a Monitor<'a>,
}

impl Launch<'_> {
    /// Returns the memory that it took.
    pub fn run<T: Float>(
        self,
        [variables, outputs]: [&[Bound<'_, T>]; 2],
        workspace: &mut Workspace,
    ) -> Result<Memory> {
        let Self { engine, program, executable, problem, bytes, held, monitor } = self;
        let (executor, placement) = (
            engine.executor(executable, Budget::Part(bytes)),
            placement(engine, executable, variables, outputs, program)?,
        );
        let mut shards = executor.plan(problem, (placement, 0), usize::MAX, &|| workspace.held())?;
        executor.open(
            (problem, &mut shards),
            (workspace, held),
            [&|| engine.release_workspaces(), &|| false],
        )?;
        if engine.ranks().size() > 1 {
            let job = (program.listing(), problem.geometry.n, problem.pairs(&executable.program));
            engine.ranks().agree_on(executor.fingerprint(&shards, job), Ok(()))?;
        }
        let job = Job { problem, variables, outputs, temporaries: &[], monitor, permutation: None };
        executor.run(&shards, &job, workspace).map(|()| shards.memory)
    }
}
