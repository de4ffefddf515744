//! A reduction with its variables in a fixed order, and its plans.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};

use keopsc::{Args, Axis, Destination, Dtype, Float, Operand, Pruning, Reduce, Reduction};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;

use crate::argument::{self, Argument};
use crate::array::{self, Array, Element};
use crate::call::{detached, pulse};
use crate::cuda_interface::stream_of;
use crate::device_array::DeviceArray;
use crate::engine::Engine;
use crate::error::{Result, bad_value};
use crate::pairs::{Kept, Pairs};
use crate::stream::Streams;

type Object<'py> = Bound<'py, PyAny>;

#[derive(Clone, Copy)]
enum Role {
    I,
    J,
    Pair,
    Parameter,
    /// The reduction knows it.
    Known,
}

#[pyclass(frozen, module = "keopsc._native")]
pub struct Routine {
    pub reduction: Reduction,
    variables: Vec<(String, Role)>,
    is_settled: bool,
    /// For each output. It is the same for any arrays.
    are_indices: OnceLock<Vec<bool>>,
}

/// The arrays of one call.
pub struct Inputs {
    arguments: SmallVec<[Argument; 6]>,
    kept: Kept,
    pub is_single: bool,
    /// That of the library whose arrays they are.
    stream: Option<usize>,
}

impl Inputs {
    pub fn has_floats(&self) -> bool {
        self.arguments.iter().any(|argument| argument.array().is_some())
    }
}

/// Where the outputs and the workspace come from.
struct Delivery<'py> {
    /// An array or `None` for each output, or a function that makes one from its shape and whether it holds indices.
    out: Option<Object<'py>>,
    allocate: Option<Py<PyAny>>,
}

impl Routine {
    pub fn inputs(&self, arrays: &Object<'_>, pairs: Pairs<'_>, stream: Option<usize>) -> Result<Inputs> {
        let (given, expected) = (arrays.len()?, self.variables.len());
        let names = || self.variables.iter().map(|(name, _)| name.as_str());
        if given != expected {
            let names = names().collect::<Vec<_>>().join(", ");
            return Err(PyTypeError::new_err(format!(
                "the reduction takes {expected} arrays ({names}), not {given}"
            ))
            .into());
        }
        let mut arguments = SmallVec::<[Argument; 6]>::new();
        for (place, name) in names().enumerate() {
            let array = arrays.get_item(place)?;
            if stream.is_none()
                && let Some(own) = stream_of(&array)
            {
                return self.inputs(arrays, pairs, Some(own));
            }
            arguments.push(Argument::read_for(name, &array, stream)?);
        }
        let named = names().zip(&arguments).filter_map(|(name, argument)| Some((name, argument.array()?)));
        let is_single = argument::is_single(argument::check_alike(named)?);
        if is_single {
            names().zip(&arguments).try_for_each(|(name, argument)| argument.check_list_in_f32(name))?;
        }
        if arguments.iter().any(Argument::holds_integers) {
            for (place, argument) in
                arguments.iter_mut().enumerate().filter(|own| matches!(own.1, Argument::Number(_)))
            {
                arrays
                    .get_item(place)?
                    .extract()
                    .into_iter()
                    .for_each(|whole| *argument = Argument::Whole(whole));
            }
        }
        Ok(Inputs { arguments, kept: Kept::read(pairs)?, is_single, stream })
    }

    /// Gives `work` the reduction, its arrays in `f64`, and the name of one of its variables.
    pub fn with_args<R>(
        &self,
        (arrays, pairs, place): (&Object<'_>, Pairs<'_>, usize),
        work: impl FnOnce(&Reduction, &Args<'_, f64>, &str) -> Result<R>,
    ) -> Result<R> {
        let inputs = self.inputs(arrays, pairs, None)?;
        let (name, _) = self.variables.get(place).ok_or_else(|| bad_value("there is no such variable"))?;
        work(&self.reduction, &self.args(&inputs)?, name)
    }

    pub fn arity(&self) -> usize {
        self.variables.len()
    }

    /// Binds an operand to each variable, in order.
    pub fn bound<'a, T: Float, E>(
        &'a self,
        operands: impl Iterator<Item = std::result::Result<Operand<'a, T>, E>>,
    ) -> std::result::Result<Args<'a, T>, E> {
        let args = Args::new().settled(self.is_settled);
        self.variables.iter().zip(operands).try_fold(args, |args, ((name, role), operand)| {
            Ok(match role {
                Role::I => args.i(name, operand?),
                Role::J => args.j(name, operand?),
                Role::Pair => args.ij(name, operand?),
                Role::Parameter => args.param(name, operand?),
                Role::Known => args.with(name, operand?),
            })
        })
    }

    pub fn args<'a, T: Float>(&'a self, inputs: &'a Inputs) -> Result<Args<'a, T>> {
        Ok(inputs.kept.apply(self.bound(inputs.arguments.iter().map(Argument::operand))?))
    }

    fn are_indices<T: Float>(&self, args: &Args<'_, T>) -> Result<&[bool]> {
        if let Some(known) = self.are_indices.get() {
            return Ok(known);
        }
        let found = self.reduction.outputs_are_indices(args)?;
        Ok(self.are_indices.get_or_init(|| found))
    }

    fn execute<'py, T: Float>(
        &self,
        py: Python<'py>,
        inputs: &Inputs,
        Delivery { out, allocate: workspace }: Delivery<'py>,
        run: impl FnOnce(&Args<'_, T>, &mut [Destination<'_, T>]) -> keopsc::Result<()> + Send,
    ) -> Result<Bound<'py, PyTuple>> {
        let args = self.args::<T>(inputs)?;
        let (shapes, are_indices) = (self.reduction.output_shapes(&args)?, self.are_indices(&args)?);
        let operands = || inputs.arguments.iter().filter_map(Argument::array);
        let gpu = operands().next().and_then(Array::gpu);
        let (allocate, given) =
            if out.as_ref().is_some_and(|out| out.is_callable()) { (out, None) } else { (None, out) };
        if let Some(count) =
            given.as_ref().map(|given| given.len()).transpose()?.filter(|&count| count != shapes.len())
        {
            return Err(bad_value(format!(
                "the reduction has {} outputs, and `out` has {count}",
                shapes.len()
            )));
        }
        let (mut results, mut outputs) = (SmallVec::<[Object<'py>; 2]>::new(), SmallVec::<[Array; 2]>::new());
        let mut detours = Vec::new();
        for (number, (shape, &is_indices)) in shapes.iter().zip(are_indices).enumerate() {
            let element = if is_indices { Element::I64 } else { Element::of::<T>() };
            let (result, array) = match (&given, &allocate, gpu) {
                (Some(given), ..) => (given.get_item(number)?, None),
                (_, Some(allocate), _) => {
                    let (result, capsule) =
                        allocate.call1((PyTuple::new(py, shape)?, is_indices))?.extract()?;
                    (result, Some(capsule))
                }
                (.., Some(gpu)) => (Bound::new(py, DeviceArray::new(gpu, shape, element)?)?.into_any(), None),
                _ => (array::empty(py, shape, element)?, None),
            };
            let mut output = Array::read_for("out", array.as_ref().unwrap_or(&result), inputs.stream)?;
            // A new array is from the library of the call's stream, or keopsc's own.
            output.is_in_stream |= given.is_none();
            output.check_destination("out", element)?;
            if given.is_some() && operands().chain(&outputs).any(|other| output.may_overlap(other)) {
                if output.gpu().is_some() {
                    return Err(bad_value("`out` shares memory with another array on the GPU"));
                }
                let detour = Array::read("out", &array::empty(py, &output.shape, element)?)?;
                detours.push((number, std::mem::replace(&mut output, detour)));
            }
            results.push(result);
            outputs.push(output);
        }
        let on_gpus = || operands().chain(&outputs).filter(|array| array.gpu().is_some());
        let streams = on_gpus().find_map(Array::gpu).map(|gpu| Streams {
            gpu: Arc::clone(gpu),
            stream: inputs.stream,
            allocate: workspace.filter(|_| !on_gpus().any(|array| array.is_own)),
            is_ordered: on_gpus().all(|array| array.is_in_stream),
        });
        let mut destinations =
            outputs.iter_mut().map(Array::destination).collect::<Result<SmallVec<[_; 2]>>>()?;
        detached(py, || match streams {
            Some(streams) => streams.run(|| run(&args, &mut destinations)),
            None => run(&args, &mut destinations),
        })?;
        drop(destinations);
        for (number, mut target) in detours {
            match target.element {
                Element::I64 => target.view_mut::<i64>().assign(&outputs[number].view::<i64>()),
                _ => target.view_mut::<T>().assign(&outputs[number].view::<T>()),
            }
        }
        Ok(PyTuple::new(py, results)?)
    }

    fn run_once<'py, T: Float>(
        &self,
        engine: &Bound<'py, Engine>,
        inputs: &Inputs,
        delivery: Delivery<'py>,
    ) -> Result<Bound<'py, PyTuple>> {
        let (py, engine) = (engine.py(), &engine.get().0);
        self.execute::<T>(py, inputs, delivery, |args, destinations| {
            self.planned(engine, args, inputs)?.run_into_all(args, destinations)
        })
    }

    fn planned<T: Float>(
        &self,
        engine: &keopsc::Engine,
        args: &Args<'_, T>,
        inputs: &Inputs,
    ) -> keopsc::Result<keopsc::Plan<T>> {
        let mut plan = engine.plan(&self.reduction, args)?;
        // A call on a GPU's arrays only enqueues, so there is nothing to interrupt.
        if inputs.arguments.iter().filter_map(Argument::array).all(|array| array.gpu().is_none()) {
            plan.on_progress(|_| pulse());
        }
        Ok(plan)
    }

    fn with(&self, reduction: Reduction, seeds: Vec<String>) -> Self {
        let seeds = seeds.into_iter().map(|seed| (seed, Role::Known));
        Self {
            reduction,
            variables: self.variables.iter().cloned().chain(seeds).collect(),
            is_settled: self.is_settled,
            are_indices: OnceLock::new(),
        }
    }
}

#[pymethods]
impl Routine {
    #[new]
    fn new(
        formula: &str,
        reduce: &str,
        k: Option<usize>,
        weight: Option<&str>,
        over: &str,
        aliases: Vec<String>,
        numerics: (String, String),
    ) -> Result<Self> {
        let reduce = Reduce::from_name(reduce, k)?;
        let reduction = match weight {
            Some(weight) => Reduction::weighted(reduce, formula, weight)?,
            None => Reduction::new(reduce, formula)?,
        };
        let reduction = match over {
            "i" => reduction.over(Axis::I),
            "j" => reduction,
            "ij" | "ji" => reduction.over_both()?,
            _ => return Err(bad_value(format!("`over` must be \"i\", \"j\" or \"ij\", not {over:?}"))),
        };
        Ok(Self {
            reduction: reduction
                .declare(aliases)?
                .sum_scheme(numerics.0.parse()?)
                .precision(numerics.1.parse()?),
            variables: Vec::new(),
            is_settled: false,
            are_indices: OnceLock::new(),
        })
    }

    fn bind(&self, variables: Vec<(String, String)>) -> Self {
        let role = |role: &str| match role {
            "i" => Role::I,
            "j" => Role::J,
            "ij" => Role::Pair,
            "param" => Role::Parameter,
            _ => Role::Known,
        };
        let variables = variables.into_iter().map(|(name, text)| (name, role(&text))).collect();
        Self { variables, ..self.with(self.reduction.clone(), Vec::new()) }
    }

    fn settled(&self) -> Self {
        Self { is_settled: true, ..self.with(self.reduction.clone(), Vec::new()) }
    }

    fn tune(&self, tolerance: f64, prune: Option<bool>, accuracy: f64) -> Result<Self> {
        let pruning =
            prune.map_or(Pruning::Auto, |prune| if prune { Pruning::Always } else { Pruning::Never });
        Ok(self.with(
            self.reduction.clone().tolerance(tolerance)?.accuracy(accuracy)?.pruning(pruning),
            Vec::new(),
        ))
    }

    fn excluding_self(&self) -> Self {
        self.with(self.reduction.clone().excluding_self(), Vec::new())
    }

    fn join(&self, other: &Self) -> Result<Self> {
        Ok(self.with(self.reduction.clone().and(other.reduction.clone())?, Vec::new()))
    }

    fn gradient(&self, by: Vec<String>, cotangents: Vec<String>) -> Result<Self> {
        Ok(self.with(self.reduction.gradient_of_all(by, &cotangents)?, cotangents))
    }

    /// The routine with further outputs, and a gradient that takes the cotangent and then those.
    fn halves(&self, by: Vec<String>, cotangent: String) -> Result<Option<(Self, Self, [&'static str; 2])>> {
        let Some(([forward, backward], saved)) = self.reduction.with_saved_sums(by, &cotangent)? else {
            return Ok(None);
        };
        let seeds = [cotangent].into_iter().chain(saved.map(String::from)).collect();
        Ok(Some((self.with(forward, Vec::new()), self.with(backward, seeds), saved)))
    }

    fn directional(&self, by: Vec<String>, tangents: Vec<String>) -> Result<Self> {
        Ok(self.with(self.reduction.directional(by.iter().zip(&tangents))?, tangents))
    }

    #[pyo3(signature = (arrays, pairs=None, /))]
    fn outputs(&self, arrays: &Object<'_>, pairs: Pairs<'_>) -> Result<Vec<(Vec<usize>, bool)>> {
        let inputs = self.inputs(arrays, pairs, None)?;
        let args = self.args::<f64>(&inputs)?;
        Ok(self
            .reduction
            .output_shapes(&args)?
            .into_iter()
            .zip(self.reduction.outputs_are_indices(&args)?)
            .collect())
    }

    fn is_linear_in(&self, names: Vec<String>, arrays: &Object<'_>, pairs: Pairs<'_>) -> Result<bool> {
        let inputs = self.inputs(arrays, pairs, None)?;
        Ok(self.reduction.is_linear_in(names, &self.args::<f64>(&inputs)?)?)
    }

    #[pyo3(signature = (engine, arrays, pairs=None, out=None, stream=None, allocate=None, /))]
    fn run<'py>(
        &self,
        engine: &Bound<'py, Engine>,
        arrays: &Object<'py>,
        pairs: Pairs<'py>,
        out: Option<Object<'py>>,
        stream: Option<usize>,
        allocate: Option<Py<PyAny>>,
    ) -> Result<Bound<'py, PyTuple>> {
        let (inputs, delivery) = (self.inputs(arrays, pairs, stream)?, Delivery { out, allocate });
        if inputs.is_single {
            self.run_once::<f32>(engine, &inputs, delivery)
        } else {
            self.run_once::<f64>(engine, &inputs, delivery)
        }
    }

    /// The offsets and the indices of an `ArgWhere`.
    fn pair_lists<'py>(
        &self,
        engine: &Engine,
        arrays: &Object<'py>,
        pairs: Pairs<'py>,
    ) -> Result<Vec<Object<'py>>> {
        fn run<'py, T: Float>(
            py: Python<'py>,
            routine: &Routine,
            engine: &Engine,
            inputs: &Inputs,
        ) -> Result<Vec<Object<'py>>> {
            let args = routine.args::<T>(inputs)?;
            array::outputs_to_numpy(
                py,
                detached(py, || routine.planned(&engine.0, &args, inputs)?.run(&args))?,
            )
        }
        let (py, inputs) = (arrays.py(), self.inputs(arrays, pairs, None)?);
        if inputs.is_single {
            run::<f32>(py, self, engine, &inputs)
        } else {
            run::<f64>(py, self, engine, &inputs)
        }
    }

    fn plan(this: &Bound<'_, Self>, engine: &Engine, arrays: &Object<'_>, pairs: Pairs<'_>) -> Result<Plan> {
        let (py, routine) = (this.py(), this.get());
        let inputs = routine.inputs(arrays, pairs, None)?;
        let plan = if inputs.is_single {
            let args = routine.args(&inputs)?;
            AnyPlan::Single(detached(py, || routine.planned(&engine.0, &args, &inputs))?)
        } else {
            let args = routine.args(&inputs)?;
            AnyPlan::Double(detached(py, || routine.planned(&engine.0, &args, &inputs))?)
        };
        Ok(Plan { routine: this.clone().unbind(), plan: Mutex::new(plan) })
    }

    fn precompile(&self, py: Python<'_>, engine: &Engine, target: &str, is_single: bool) -> Result<usize> {
        let dtype = if is_single { Dtype::F32 } else { Dtype::F64 };
        detached(py, || engine.0.precompile(&self.reduction, target.parse()?, dtype))
    }
}

enum AnyPlan {
    Single(keopsc::Plan<f32>),
    Double(keopsc::Plan<f64>),
}

#[pyclass(frozen, module = "keopsc._native")]
pub struct Plan {
    routine: Py<Routine>,
    plan: Mutex<AnyPlan>,
}

/// Never waits, since the thread that holds the lock may need the GIL, or be lost in a fork.
pub fn exclusive<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Ok(guard),
        Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => {
            Err(PyRuntimeError::new_err("the plan is running already; give each thread its own").into())
        }
    }
}

fn describe<'py, T: Float>(py: Python<'py>, plan: &keopsc::Plan<T>) -> PyResult<Bound<'py, PyDict>> {
    let (report, facts) = (plan.report(), PyDict::new(py));
    facts.set_item("engine", plan.engine().to_string())?;
    facts.set_item("kernels_compiled", report.kernels_compiled())?;
    facts.set_item("compile_seconds", report.compile_seconds())?;
    facts.set_item("planned_bytes", report.planned_bytes())?;
    facts.set_item("peak_bytes", report.peak_bytes())?;
    facts.set_item("pairs_evaluated", report.pairs_evaluated())?;
    facts.set_item("measured_error", report.measured_error())?;
    Ok(facts)
}

#[pymethods]
impl Plan {
    #[pyo3(signature = (arrays, pairs=None, out=None, stream=None, allocate=None, /))]
    fn run<'py>(
        &self,
        arrays: &Object<'py>,
        pairs: Pairs<'py>,
        out: Option<Object<'py>>,
        stream: Option<usize>,
        allocate: Option<Py<PyAny>>,
    ) -> Result<Bound<'py, PyTuple>> {
        let (py, routine, delivery) = (arrays.py(), self.routine.get(), Delivery { out, allocate });
        let inputs = routine.inputs(arrays, pairs, stream)?;
        match (&mut *exclusive(&self.plan)?, inputs.is_single) {
            (AnyPlan::Single(plan), true) => {
                routine.execute(py, &inputs, delivery, |args, to| plan.run_into_all(args, to))
            }
            (AnyPlan::Double(plan), false) => {
                routine.execute(py, &inputs, delivery, |args, to| plan.run_into_all(args, to))
            }
            (_, is_single) => {
                let (planned, name) =
                    (if is_single { "float64" } else { "float32" }, &routine.variables[0].0);
                Err(PyTypeError::new_err(format!(
                    "the plan is for {planned}, which is not the dtype of `{name}`"
                ))
                .into())
            }
        }
    }

    fn costs<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        Ok(match &*exclusive(&self.plan)? {
            AnyPlan::Single(plan) => describe(py, plan),
            AnyPlan::Double(plan) => describe(py, plan),
        }?)
    }

    fn explain(&self) -> Result<String> {
        Ok(match &*exclusive(&self.plan)? {
            AnyPlan::Single(plan) => plan.explain(),
            AnyPlan::Double(plan) => plan.explain(),
        })
    }
}
