//! One run of one check.

use keopsc::diagnostics::PairKernel;
use keopsc::{Args, Destination, DeviceArray, Float, Operand, Output, Plan, Pruning};
use ndarray::{Array2, ArrayD};

use super::checks::{Check, Mode};
use super::data::{Data, Pairs};
use super::subject::{SPLITS, Setup, Subject};
use crate::failure::{Failure, Result};

/// A check's budget is this many times less than it would take.
const SQUEEZE: usize = 3;

pub struct Trial<'a> {
    pub subject: &'a Subject,
    pub setup: &'a Setup,
    pub check: &'a Check,
    pub data: &'a Data,
}

pub struct Outcome<T> {
    pub outputs: Vec<Output<T>>,
    /// The kernels that were shown to reach their main loop.
    pub kernels: Vec<PairKernel>,
}

enum OnDevice<T> {
    Values(DeviceArray<T>),
    Indices(DeviceArray<i64>),
}

impl Trial<'_> {
    /// Fills the cache. A failure shows again in the run.
    pub fn compile<T: Float>(&self) {
        let arrays = self.arrays::<T>();
        drop(self.plan(&self.args(arrays.iter().map(Operand::from))));
    }

    /// Gives nothing if the reduction has no kernel of the variant.
    pub fn run<T: Float>(&self) -> Result<Option<Outcome<T>>> {
        let (arrays, engine) = (self.arrays::<T>(), &self.setup.engine);
        let on_device = self.check.on_device;
        let uploaded: Vec<DeviceArray<T>> = arrays
            .iter()
            .filter(|_| on_device)
            .map(|array| Ok(engine.upload(array)?))
            .collect::<Result<_>>()?;
        let args = match on_device {
            true => self.args(uploaded.iter().map(Operand::from)),
            false => self.args(arrays.iter().map(Operand::from)),
        };
        let mut plan = self.plan(&args)?;
        if self.setup.variant.is_some() && self.forced(&plan).is_empty() {
            return Ok(None);
        }
        let outputs = if on_device { self.run_on_device(&mut plan, &args)? } else { plan.run(&args)? };
        Ok(Some(Outcome { outputs, kernels: self.exercised(&plan)? }))
    }

    fn run_on_device<T: Float>(&self, plan: &mut Plan<T>, args: &Args<'_, T>) -> Result<Vec<Output<T>>> {
        let (engine, are_indices) = (&self.setup.engine, self.check.reduction.outputs_are_indices(args)?);
        let allocate = |(shape, is_indices): (&Vec<usize>, bool)| match is_indices {
            true => engine.index_zeros(shape).map(OnDevice::Indices),
            false => engine.zeros(shape).map(OnDevice::Values),
        };
        let mut outputs: Vec<_> =
            plan.output_shapes().iter().zip(are_indices).map(allocate).collect::<keopsc::Result<_>>()?;
        let destinations = outputs.iter_mut().map(|output| match output {
            OnDevice::Values(values) => values.into(),
            OnDevice::Indices(indices) => Destination::device_indices(indices),
        });
        plan.run_into_all(args, &mut Vec::from_iter(destinations))?;
        let fetch = |output: &OnDevice<T>| match output {
            OnDevice::Values(values) => Ok(Output::Values(values.to_host()?)),
            OnDevice::Indices(indices) => Ok(Output::Indices(indices.to_host()?)),
        };
        outputs.iter().map(fetch).collect()
    }

    /// In the order of the check's variables.
    fn arrays<T: Float>(&self) -> Vec<ArrayD<T>> {
        let Data { x, y, b, e, u, w, l, layout, .. } = self.data;
        let rows = |array: &Array2<f64>| {
            let shape = match layout.pairs {
                Pairs::Batches(batches) => vec![batches, array.nrows() / batches, array.ncols()],
                _ => array.shape().to_vec(),
            };
            array.mapv(T::from_f64).into_shape_with_order(shape).expect("the rows divide")
        };
        let array = |variable| match variable {
            'x' => rows(x),
            'y' => rows(y),
            'b' => rows(b),
            'e' => rows(e),
            'u' => rows(u),
            'w' => rows(w),
            _ => ArrayD::from_elem(vec![1], T::from_f64(*l)),
        };
        layout.variables.chars().map(array).collect()
    }

    fn args<'a, T: Float>(&'a self, operands: impl Iterator<Item = Operand<'a, T>>) -> Args<'a, T> {
        let layout = self.data.layout;
        let args = operands.enumerate().fold(Args::new(), |args, (place, operand)| {
            match &layout.variables[place..=place] {
                name @ "x" => args.i(name, operand),
                name @ ("y" | "b") => args.j(name, operand),
                name @ "w" => args.ij(name, operand),
                name @ "l" => args.param(name, operand),
                name => args.with(name, operand),
            }
        });
        if layout.pairs == Pairs::Ranges { args.ranges(&self.data.ranges) } else { args }
    }

    fn plan<T: Float>(&self, args: &Args<'_, T>) -> Result<Plan<T>> {
        let mut reduction = self.check.reduction.clone();
        if self.setup.variant.is_some() && self.check.mode != Mode::Pruned {
            reduction = reduction.pruning(Pruning::Never);
        }
        let mut plan = self.setup.engine.plan(&reduction, args)?;
        if self.check.mode == Mode::Budget {
            let engine = self.setup.settings.clone().memory(plan.memory() / SQUEEZE).build()?;
            plan = engine.plan(&reduction, args)?;
        }
        self.subject.did_the_work(plan.engine())?;
        if plan.lacks_tensor_cores() {
            return Err(Failure::job("the tensor cores failed their check"));
        }
        Ok(plan)
    }

    fn forced<T: Float>(&self, plan: &Plan<T>) -> Vec<PairKernel> {
        plan.pair_kernels().into_iter().filter(|kernel| Some(kernel.variant) == self.setup.variant).collect()
    }

    /// Fails unless the run did what the check is there for.
    fn exercised<T: Float>(&self, plan: &Plan<T>) -> Result<Vec<PairKernel>> {
        let report = plan.report();
        if report.peak_bytes() > plan.memory() {
            let (peak, planned) = (report.peak_bytes(), plan.memory());
            return Err(Failure::job(format!("it took {peak} bytes, and had planned {planned}")));
        }
        if self.check.mode == Mode::Pruned && report.share_visited() >= 1.0 {
            return Err(Failure::job("it pruned no pair"));
        }
        if matches!(self.check.mode, Mode::Pruned | Mode::Budget) {
            return Ok(Vec::new());
        }
        let kernels = self.forced(plan);
        match kernels.iter().find(|kernel| kernel.full_tiles < 2 || kernel.splits < SPLITS) {
            Some(PairKernel { kernel, launches, full_tiles, splits, .. }) => Err(Failure::job(format!(
                "kernel {kernel} missed its main loop, with {launches} launches, {full_tiles} full tiles and {splits} splits"
            ))),
            None => Ok(kernels),
        }
    }
}
