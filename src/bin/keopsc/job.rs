//! Joins a formula to its arrays in one float type, and works out the shapes of what comes back.

use keopsc::{Args, Float, Operand, Reduction};

use crate::array::{Array, shape_text};
use crate::failure::{Result, bad_input};
use crate::formula::Formula;
use crate::inputs::{Inputs, Role, Variable, warn_of_overflow};
use crate::write::format::table_shape;
use crate::write::store::FileLayout;

impl FileLayout {
    /// A row for each i, j or parameter vector, as in a table that could have bound the variable.
    fn of_variable(variable: &Variable, shape: &[usize]) -> Self {
        let row_axes = variable.batch_axes() + usize::from(variable.role != Role::Parameter);
        Self { shape: shape.to_vec(), row_axes: row_axes.max(1) }
    }

    /// Whether `array` holds one value for each place, in an order that leaves no doubt.
    fn admits(&self, array: &Array) -> bool {
        let (given, expected) = (array.shape.as_slice(), self.shape.as_slice());
        let long_axes = |shape: &[usize]| shape.iter().copied().filter(|&n| n != 1).collect::<Vec<_>>();
        let is_loose = array.is_text() || given.len() <= 1;
        given == expected
            || given.strip_suffix(&[1]) == Some(expected)
            || expected.strip_suffix(&[1]) == Some(given)
            || is_loose && long_axes(given) == long_axes(expected)
            || array.is_text() && given == table_shape(expected, self.row_axes)
    }
}

struct Argument<'a, T> {
    name: String,
    /// None for a cotangent or a tangent, whose role the derivative sets.
    role: Option<Role>,
    operand: Operand<'a, T>,
}

impl<'a, T: Float> Argument<'a, T> {
    fn reshaped(name: &str, role: Option<Role>, array: &'a Array, shape: &[usize]) -> Self {
        warn_of_overflow::<T>(array, name);
        Self { name: name.to_owned(), role, operand: array.operand(shape) }
    }

    fn broadcast(name: &str, value: f64) -> Self {
        Self { name: name.to_owned(), role: None, operand: T::from_f64(value).into() }
    }

    /// A cotangent or a tangent, which `what` describes, fitted to `layout`.
    fn fitted(name: &str, array: &'a Array, layout: FileLayout, what: &str) -> Result<Self> {
        if layout.admits(array) {
            return Ok(Self::reshaped(name, None, array, &layout.shape));
        }
        if matches!(array.shape[..], [] | [1]) || array.is_text() && array.shape == [1, 1] {
            return Ok(Self::broadcast(name, array.values().sum()));
        }
        let (given, expected) = (shape_text(&array.shape), shape_text(&layout.shape));
        Err(bad_input!("{what} has shape {given}, but must have shape {expected}")
            .fix("give an array of that shape, or a single number to use throughout"))
    }
}

pub struct Job<'a, T> {
    pub reduction: Reduction,
    /// One for each output, unless those have no shapes before a run.
    pub layouts: Vec<FileLayout>,
    inputs: &'a Inputs,
    arguments: Vec<Argument<'a, T>>,
}

impl<'a, T: Float> Job<'a, T> {
    /// The values of `formula`, or else its gradients by `grad`, or its derivative along the inputs' tangents.
    pub fn new(mut formula: Formula, inputs: &'a Inputs, grad: &[String]) -> Result<Self> {
        let mut arguments = Vec::new();
        // Floats are faster. But one float would round the integers that it meets, so all stay exact or none.
        let exact = inputs.variables.iter().find(|variable| variable.array.is_rounded_by::<T>());
        for variable @ Variable { name, role, array, .. } in &inputs.variables {
            formula.reserve(name);
            let (shape, is_long) =
                (variable.bound_shape(), |value: f64| value.is_finite() && value.abs() >= 2f64.powi(53));
            let mut argument = Argument::reshaped(name, Some(*role), array, &shape);
            match exact.map(|other| (other, array.integers(&shape))) {
                Some((_, Some(integers))) => argument.operand = integers,
                Some((other, None))
                    if other.array.has_long_integers() && array.is_text() && array.values().any(is_long) =>
                {
                    return Err(bad_input!(
                        "`{name}` is read as floats, which would round the integers of `{}`",
                        other.name
                    )
                    .fix("save it as a .npy array of integers too"));
                }
                _ => {}
            }
            arguments.push(argument);
        }
        let mut job = Self { reduction: formula.reduction.clone(), layouts: Vec::new(), inputs, arguments };
        job.layouts = job.reduced_layouts()?;
        if !grad.is_empty() {
            job.take_gradient(&formula, grad)?;
        } else if !inputs.tangents.is_empty() {
            job.take_directional(&formula)?;
        }
        Ok(job)
    }

    pub fn args(&self) -> Args<'_, T> {
        let mut args = Args::new();
        for Argument { name, role, operand } in &self.arguments {
            let operand = operand.clone();
            args = match role {
                Some(Role::I) => args.i(name, operand),
                Some(Role::J) => args.j(name, operand),
                Some(Role::Parameter) => args.param(name, operand),
                Some(Role::Pair) => args.ij(name, operand),
                None => args.with(name, operand),
            };
        }
        if let Some(ranges) = &self.inputs.ranges {
            args = args.ranges(ranges);
        }
        if let Some(blocks) = &self.inputs.blocks {
            args = args.blocks(blocks);
        }
        if let Some((pairs, _)) = &self.inputs.pairs {
            args = args.pairs(pairs);
        }
        args
    }

    /// A row for each batch element and each value of the index that is not reduced.
    fn reduced_layouts(&self) -> Result<Vec<FileLayout>> {
        if self.reduction.lists_pairs() {
            return Ok(Vec::new());
        }
        let of_list = self.inputs.pairs.iter().map(|pairs| pairs.1);
        let row_axes =
            self.inputs.variables.iter().map(Variable::batch_axes).chain(of_list).max().unwrap_or(0) + 1;
        let layout = |shape: Vec<usize>| FileLayout { row_axes: row_axes.min(shape.len() - 1).max(1), shape };
        Ok(self.reduction.output_shapes(&self.args())?.into_iter().map(layout).collect())
    }

    fn take_gradient(&mut self, formula: &Formula, names: &[String]) -> Result<()> {
        let (reduction, name) = formula.gradient(names)?;
        self.reduction = reduction;
        // The values are the first output.
        let values = self.layouts.swap_remove(0);
        self.arguments.push(match &self.inputs.cotangent {
            Some(array) => Argument::fitted(&name, array, values, "the cotangent")?,
            None => Argument::broadcast(&name, 1.0),
        });
        let layout = |name| self.variable(formula, name).map(|v| FileLayout::of_variable(v, &v.array.shape));
        self.layouts = names.iter().map(|name| layout(name)).collect::<Result<_>>()?;
        Ok(())
    }

    fn take_directional(&mut self, formula: &Formula) -> Result<()> {
        let tangents = &self.inputs.tangents;
        let varied: Vec<&str> = tangents.iter().map(|(name, _)| name.as_str()).collect();
        let (reduction, names) = formula.directional(&varied)?;
        self.reduction = reduction;
        for (name, (varied, array)) in names.iter().zip(tangents) {
            let variable = self.variable(formula, varied)?;
            let layout = FileLayout::of_variable(variable, &variable.bound_shape());
            self.arguments.push(if array.shape == variable.array.shape {
                Argument::reshaped(name, None, array, &layout.shape)
            } else {
                Argument::fitted(name, array, layout, &format!("the tangent of `{varied}`"))?
            });
        }
        self.layouts = self.reduced_layouts()?;
        Ok(())
    }

    fn variable(&self, formula: &Formula, name: &str) -> Result<&'a Variable> {
        let variables = &self.inputs.variables;
        let wanted = formula.declared_name(name);
        variables.iter().find(|variable| formula.declared_name(&variable.name) == wanted).ok_or_else(|| {
            let names: Vec<&str> = variables.iter().map(|variable| variable.name.as_str()).collect();
            bad_input!("cannot differentiate by `{name}`: no array is bound to it")
                .fix(format!("the bound variables are {}", names.join(", ")))
        })
    }
}
