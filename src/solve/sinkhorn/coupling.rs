//! The transport plan, as an operator.

use std::sync::Arc;

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis};

use super::clouds::Clouds;
use super::cost::{Cost, Tuning, Wanted};
use super::measure::Measure;
use super::once::Rows;
use crate::api::{Engine, Float, Operand};
use crate::base::{Result, bad_input};
use crate::solve::planner::{Allowance, Planner};
use crate::solve::points::{Points, zeros};
use crate::solve::status::Watch;

/// A transport plan: the N×M matrix of the mass that goes from each point of x to each point of y. It is never stored.
///
/// Its entries are a·b·exp((f + g - cost)/ε). It holds a copy of both clouds, and is cheap to clone.
///
/// ```
/// use keopsc::ndarray::array;
/// use keopsc::solve::{Cloud, Sinkhorn};
/// use keopsc::{Device, Engine};
///
/// let (engine, x, y) = (Engine::new(Device::Cpu)?, array![0.0f64, 1.0], array![4.0, 2.0]);
/// let divergence = Sinkhorn::new(0.05).run(&engine, &Cloud::new(&x), &Cloud::new(&y))?;
/// let plan = divergence.plan();
/// assert_eq!(plan.map(&engine)?.round(), array![[2.0], [4.0]]);
/// assert_eq!(plan.largest(&engine, 1)?.1, array![[1], [0]]);
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Coupling {
    shared: Arc<Shared>,
    /// The cloud of its rows.
    side: usize,
    watch: Watch,
}

#[derive(Debug)]
struct Shared {
    clouds: Clouds,
    cost: Cost,
    eps: f64,
    /// Over ε, for the clouds as they are held.
    potentials: [Vec<f64>; 2],
    tuning: Tuning,
}

impl Coupling {
    pub(super) fn new(
        clouds: Clouds,
        (cost, tuning): (Cost, Tuning),
        potentials: [Vec<f64>; 2],
        eps: f64,
        watch: Watch,
    ) -> Self {
        Self {
            shared: Arc::new(Shared { clouds, cost, eps, potentials, tuning }),
            side: 0,
            watch: watch.quiet(),
        }
    }

    fn sides(&self) -> [usize; 2] {
        [self.side, 1 - self.side]
    }

    fn measures(&self) -> [&Measure; 2] {
        self.sides().map(|side| &self.shared.clouds.measures[side])
    }

    /// Its rows and its columns.
    pub fn shape(&self) -> [usize; 2] {
        self.measures().map(Measure::len)
    }

    /// The plan from y to x.
    #[must_use]
    pub fn transposed(&self) -> Self {
        Self { side: 1 - self.side, ..self.clone() }
    }

    /// The points of its rows and of its columns.
    pub fn points(&self) -> [Array2<f64>; 2] {
        self.sides().map(|side| self.moved(self.shared.clouds.measures[side].points.clone(), side, 1.0))
    }

    /// Their weights.
    pub fn weights(&self) -> [ArrayView1<'_, f64>; 2] {
        self.measures().map(|own| ArrayView1::from(&own.weights))
    }

    /// Its own potentials f and g, which are never debiased.
    pub fn potentials(&self) -> [Array1<f64>; 2] {
        self.sides().map(|side| {
            let mut values: Vec<f64> =
                self.shared.potentials[side].iter().map(|own| own * self.shared.eps).collect();
            self.shared.clouds.add_left_out(side, 1.0, &mut values);
            values.into()
        })
    }

    fn moved(&self, mut points: Array2<f64>, side: usize, sign: f64) -> Array2<f64> {
        self.shared.clouds.centres.iter().for_each(|centres| points.scaled_add(sign, &centres[side]));
        points
    }

    /// Gives `work` the reduction's arrays for these rows, and the constant that the columns' exponents lack.
    fn with_rows<R>(
        &self,
        engine: &Engine,
        own: ArrayView2<'_, f64>,
        work: impl FnOnce(&Allowance, Rows<'_>, f64) -> Result<R>,
    ) -> Result<R> {
        let (Shared { cost, eps, potentials, .. }, other) = (&*self.shared, self.measures()[1]);
        let (columns, shift) = other.exponents(&potentials[1 - self.side]);
        let rows = Rows {
            columns: Some(&columns),
            ..Rows::new(cost, self.side, [own.view(), other.points.view()], *eps)
        };
        let result =
            Planner::new(engine, &self.watch).and_then(|planner| work(&planner.whole(), rows, shift));
        engine.ranks().agree(result)
    }

    /// The product by a matrix that has a row for each of its columns.
    pub fn apply<'a, T: Float>(&self, engine: &Engine, v: impl Into<Operand<'a, T>>) -> Result<Array2<T>> {
        let v = matrix("v", v.into())?;
        if v.nrows() != self.shape()[1] {
            return Err(bad_input!("v has {} rows, and the plan has {} columns", v.nrows(), self.shape()[1]));
        }
        Ok(self.product(engine, v.view())?.mapv(T::from_f64))
    }

    fn product(&self, engine: &Engine, v: ArrayView2<'_, f64>) -> Result<Array2<f64>> {
        let own = self.measures()[0];
        let mut product = self.with_rows(engine, own.points.view(), |allowance, rows, shift| {
            let exponents: Vec<f64> =
                self.shared.potentials[self.side].iter().map(|own| own + shift).collect();
            let rows = Rows { rows: Some(&exponents), vector: Some(v.view()), ..rows.reborrow() };
            rows.reduce(allowance, Wanted::Product, self.shared.tuning)
        })?;
        for (mut row, &weight) in product.outer_iter_mut().zip(&own.weights) {
            row.mapv_inplace(|sum| if weight > 0.0 { weight * sum } else { 0.0 });
        }
        Ok(product)
    }

    /// The sums of its rows and of its columns.
    pub fn marginals(&self, engine: &Engine) -> Result<[Array1<f64>; 2]> {
        let sums = |plan: &Self| {
            plan.product(engine, Array2::ones((plan.shape()[1], 1)).view())
                .map(|own| own.remove_axis(Axis(1)))
        };
        Ok([sums(self)?, sums(&self.transposed())?])
    }

    /// The barycentric map: for each row, the mean of the points that its mass goes to.
    pub fn map(&self, engine: &Engine) -> Result<Array2<f64>> {
        self.means(engine, self.measures()[0].points.view())
    }

    /// The same for new points, each as if it had joined the rows with no weight.
    pub fn map_points<'a, T: Float>(
        &self,
        engine: &Engine,
        points: impl Into<Operand<'a, T>>,
    ) -> Result<Array2<T>> {
        let (points, dim) = (matrix("the new points", points.into())?, self.measures()[0].dim());
        if points.ncols() != dim {
            return Err(bad_input!(
                "the new points have {} columns, and the plan's have {dim}",
                points.ncols()
            ));
        }
        let means = self.means(engine, self.moved(points, self.side, -1.0).view())?;
        match means.outer_iter().position(|mean| !mean.sum().is_finite()) {
            Some(row) => {
                Err(bad_input!("the cost is not finite from row {row} of the new points (counting from 0)"))
            }
            None => Ok(means.mapv(T::from_f64)),
        }
    }

    fn means(&self, engine: &Engine, points: ArrayView2<'_, f64>) -> Result<Array2<f64>> {
        let means = self.with_rows(engine, points, |allowance, rows, _| {
            Rows { vector: Some(rows.other), ..rows }.reduce(allowance, Wanted::Mean, self.shared.tuning)
        })?;
        Ok(self.moved(means, 1 - self.side, 1.0))
    }

    /// The `k` largest entries of each row, descending, and their columns. A place that no entry fills has 0 and -1.
    pub fn largest(&self, engine: &Engine, k: usize) -> Result<(Array2<f64>, Array2<i64>)> {
        let (own, k) = (self.measures()[0], k.min(self.shape()[1]));
        self.with_rows(engine, own.points.view(), |allowance, rows, shift| {
            let reduction = rows.cost.reduction(Wanted::Largest(k), Tuning::default())?;
            let mut outputs = rows.run(allowance, &reduction, self.shared.tuning.is_single)?.into_iter();
            let mut next = || {
                outputs.next().and_then(|own| own.into_dimensionality().ok()).expect("it gives two matrices")
            };
            let (mut entries, columns): (Array2<f64>, Array2<f64>) = (next(), next());
            for (row, mut entries) in entries.outer_iter_mut().enumerate() {
                let exponent = own.weights[row].ln() + self.shared.potentials[self.side][row] + shift;
                entries.mapv_inplace(|entry| (entry + exponent).exp());
            }
            Ok((entries, columns.mapv(|column| column as i64)))
        })
    }
}

fn matrix<T: Float>(name: &'static str, array: Operand<'_, T>) -> Result<Array2<f64>> {
    let points = Points::new(name, array)?;
    points.check_rows(0..points.len(), &Watch::default())?;
    let mut copy = zeros(points.len(), points.dim(), name)?;
    points.widened().gather(0..points.len(), copy.as_slice_mut().expect("it is new"));
    Ok(copy)
}
