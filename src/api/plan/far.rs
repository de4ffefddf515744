//! Runs a plan's job through the far field, whose programs it loads and launches.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::launch::Launch;
use crate::api::binding::Binding;
use crate::api::instance::{Instance, Separated};
use crate::api::{Engine, EngineKind, Float, Reduction, Workspace};
use crate::base::{Dtype, Result, Scalar, lock};
use crate::compiler::separable::Obstacle;
use crate::exec::{
    Allocator, Bound, Executable, Geometry, Kept, Memory, Monitor, Placement, Problem, Pruning, Settings,
    system,
};
use crate::farfield::{self, Call, FarField, Findings, Launcher, MOST_POINTS, Needs, Rates};

/// What a run leaves for the next one on the same points.
pub struct FarState {
    allocator: Allocator,
    /// A `farfield::Kept` of the plan's type.
    kept: Box<dyn Any + Send + Sync>,
}

pub struct FarPlan {
    engine: Engine,
    separated: Arc<Separated>,
    settings: Settings,
    needs: Needs,
    /// The engine holds it, by this key, between plans.
    state: Option<((u64, Dtype), FarState)>,
    pub findings: Findings,
    /// The kernels that it has compiled, and the seconds for loading them.
    pub compiled: (usize, f64),
}

impl Drop for FarPlan {
    fn drop(&mut self) {
        self.state.take().into_iter().for_each(|(key, state)| self.engine.keep_trees(key, state));
    }
}

struct Launches<'a> {
    engine: &'a Engine,
    programs: &'a [Instance],
    monitor: &'a Monitor<'a>,
    /// With the bytes that it may keep between launches.
    workspace: (Mutex<&'a mut Workspace>, usize),
    compiled: Mutex<(usize, f64)>,
}

fn rates(engine: &Engine, executable: &Executable) -> Rates {
    let (kernels, backends) = (&executable.program.kernels, &executable.backends);
    let mut rates = Rates { pair: 0.0, interval: 0.0, lanes: 16, copies: 0 };
    for (number, kernel) in
        kernels.iter().enumerate().filter(|(_, kernel)| kernel.rows.is_some() && kernel.columns.is_some())
    {
        let (speed, parts) = (backends[0].speed(number, kernel), backends.len() * engine.ranks().size());
        rates.pair += kernel.cost as f64 * speed.operation / parts as f64;
        (rates.interval, rates.copies) = (speed.interval, if parts > 1 { backends.len() } else { 0 });
        rates.lanes = if executable.kind == EngineKind::Cuda { speed.tile[0] } else { rates.lanes };
    }
    rates
}

impl FarPlan {
    /// `executable` is the exact program, and `geometry` that of the largest slab.
    pub fn new<T: Float>(
        (engine, executable): (&Engine, &Executable),
        (reduction, settings): (&Reduction, Settings),
        (binding, geometry, placement): (&Binding<'_, T>, &Geometry, &Placement),
        budget: usize,
    ) -> std::result::Result<Self, Obstacle> {
        let is_small = settings.pruning == Pruning::Auto
            && !farfield::is_worth_trying(geometry, rates(engine, executable).pair);
        let longest = binding.geometry.n.max(binding.geometry.m);
        match () {
            _ if settings.pruning == Pruning::Never => return Err("pruning is off".into()),
            _ if binding.ranges.is_some() || binding.blocks.is_some() => {
                return Err("ranges or blocks choose the pairs".into());
            }
            _ if binding.matched.recipe.is_where() => {
                return Err("the pairs are listed, and not summed".into());
            }
            _ if is_small || geometry.batches() * geometry.n * geometry.m == 0 => {
                return Err("the job is too small to gain".into());
            }
            _ if longest > MOST_POINTS => return Err(format!("there are more than {MOST_POINTS} points")),
            _ => {}
        }
        let separated = binding.matched.separated(reduction)?;
        if separated.stages.stages.iter().any(|stage| stage.counts_points) && !T::DTYPE.counts_to(longest) {
            return Err(format!("{} cannot hold every index that the formula uses", T::DTYPE));
        }
        let within = |budget| {
            Needs::new(
                &separated.stages,
                (geometry, T::DTYPE),
                placement,
                executable.kind == EngineKind::Cuda,
                budget,
            )
        };
        let mut needs = within(budget);
        // Ranks must all choose alike.
        if budget == usize::MAX
            && engine.ranks().size() == 1
            && needs.is_ok_and(|needs| system::is_worth_asking(needs.total))
        {
            needs = within(system::share(None, system::host_free()));
        }
        let needs = needs.map_err(|least| format!("it needs {least} bytes of working memory"))?;
        let (engine, findings) = (engine.clone(), Findings::default());
        Ok(Self { engine, separated, settings, needs, state: None, findings, compiled: (0, 0.0) })
    }

    pub fn memory(&self) -> Memory {
        self.engine
            .gpus()
            .iter()
            .fold(Memory::host(self.needs.total), |all, gpu| all.with(Some(gpu), self.needs.launch))
    }

    fn with<T: Float, R>(
        &mut self,
        (monitor, workspace): (&Monitor<'_>, &mut Workspace),
        work: impl FnOnce(&FarField<'_, T>, &mut farfield::Kept<T>) -> Result<R>,
    ) -> Result<R> {
        let (engine, Separated { stages, programs }) = (&self.engine, &*self.separated);
        let (_, FarState { allocator, kept }) = self.state.get_or_insert_with(|| {
            let fresh =
                || FarState { allocator: Allocator::default(), kept: Box::new(farfield::Kept::<T>::new()) };
            let key = (programs[0].id, T::DTYPE);
            (
                key,
                engine
                    .take_trees(key)
                    .filter(|state| state.allocator.count().live.host <= self.needs.total / 2)
                    .unwrap_or_else(fresh),
            )
        });
        let (settings, needs, compiled) = (self.settings, self.needs, Mutex::new(self.compiled));
        let launcher = &Launches {
            engine,
            programs,
            monitor,
            workspace: (Mutex::new(workspace), needs.launch),
            compiled,
        };
        allocator.count().peak = Memory::default();
        let far = FarField {
            stages,
            launcher,
            settings,
            needs,
            allocator,
            pool: engine.pool(),
            monitor,
            has_ranks: engine.ranks().size() > 1,
        };
        let outcome = work(&far, kept.downcast_mut().expect("its key has the type"));
        monitor.note_bytes(allocator.count().peak.host);
        self.compiled = *lock(&launcher.compiled);
        outcome
    }

    pub fn run<T: Float>(
        &mut self,
        context: (&Monitor<'_>, &mut Workspace),
        geometry: &Geometry,
        arrays: [&[Bound<'_, T>]; 2],
    ) -> Result<()> {
        let found = self.with(context, |far, kept| far.run(geometry, arrays, kept))?;
        self.findings = Findings { error: found.error.max(self.findings.error), ..found };
        Ok(())
    }

    /// The share of the pairs that a run would visit.
    pub fn forecast<T: Float>(&mut self, geometry: &Geometry, variables: &[Bound<'_, T>]) -> Result<f64> {
        let (share, findings) =
            self.with((&Monitor::default(), &mut Workspace::default()), |far, kept| {
                kept.clear();
                far.forecast(geometry, variables)
            })?;
        self.findings = findings;
        Ok(share)
    }
}

impl Launches<'_> {
    fn load<T: Scalar>(&self, program: usize) -> Result<Arc<Executable>> {
        let (executable, (kernels, seconds)) =
            self.engine.executable(&self.programs[program], T::PRECISION, u64::MAX)?;
        let compiled = &mut *lock(&self.compiled);
        *compiled = (compiled.0 + kernels, compiled.1 + seconds);
        Ok(executable)
    }
}

impl<T: Float> Launcher<T> for Launches<'_> {
    fn rates(&self, program: usize) -> Result<Rates> {
        Ok(rates(self.engine, &*self.load::<T>(program)?))
    }

    fn launch(
        &self,
        Call { program, geometry, mut csr, settings, variables, outputs, bytes }: Call<'_, '_, T>,
    ) -> Result<usize> {
        let (engine, executable, workspace) =
            (self.engine, self.load::<T>(program)?, &mut **lock(&self.workspace.0));
        let lists = csr.as_ref().map_or(0, |csr| csr.bytes() * (1 + rates(engine, &executable).copies));
        let mut problem = Problem::new(&executable.program, geometry, &Kept::All, settings);
        csr.iter_mut().for_each(|csr| std::mem::swap(&mut problem.csrs[0], csr));
        // The executor's count of the host's memory has the block CSR, which the far field counts itself.
        let (monitor, before) = (self.monitor, self.monitor.peak_bytes.load(Relaxed));
        let launch = Launch {
            engine,
            program: &self.programs[program],
            executable: &executable,
            problem: &problem,
            bytes: bytes + lists,
            held: bytes + lists,
            monitor,
        };
        let outcome =
            launch.run([variables, outputs], workspace).map(|memory| memory.host.saturating_sub(lists));
        monitor.peak_bytes.store(before, Relaxed);
        csr.iter_mut().for_each(|csr| std::mem::swap(&mut problem.csrs[0], csr));
        if bytes > self.workspace.1 || outcome.is_err() {
            *workspace = Workspace::default();
        }
        outcome
    }
}
