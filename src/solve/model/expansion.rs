//! The sum that a model evaluates, in one precision.

use ndarray::Array2;

use crate::api::Float;
use crate::base::Result;
use crate::linalg::dense::is_finite;
use crate::solve::points::Points;

/// What a solver has found. The arrays are row-major.
pub struct Solution {
    pub coefficients: Vec<f64>,
    /// Of the linear kernel.
    pub slopes: Option<Vec<f64>>,
    /// One for each output, or none.
    pub intercept: Vec<f64>,
    /// Whether single precision would lose it.
    pub is_double: bool,
}

#[derive(Clone)]
pub struct Expansion<'a, T> {
    pub basis: Basis<'a, T>,
    pub coefficients: Array2<T>,
}

#[derive(Clone)]
pub enum Basis<'a, T> {
    Borrowed(Box<Points<'a, T>>),
    Owned(Vec<T>),
    /// With the linear kernel, f(x) = x·slopes, so the centres are not needed.
    Slopes(Vec<T>),
}

impl<'a, T: Float> Expansion<'a, T> {
    pub fn new(centres: Points<'a, T>, coefficients: Vec<f64>, slopes: Option<Vec<f64>>) -> Result<Self> {
        let rounded = |values: Vec<f64>| {
            let values: Vec<T> = values.into_iter().map(T::from_f64).collect();
            if is_finite(&values) { Ok(values) } else { Err(crate::linalg::cg::overflow()) }
        };
        let shape = (centres.len(), coefficients.len() / centres.len());
        Ok(Self {
            basis: slopes.map(rounded).transpose()?.map_or(Basis::Borrowed(Box::new(centres)), Basis::Slopes),
            coefficients: Array2::from_shape_vec(shape, rounded(coefficients)?).expect("the shape fits"),
        })
    }

    pub fn is_linear(&self) -> bool {
        matches!(self.basis, Basis::Slopes(_))
    }

    /// The centres, which have `dim` columns, or the slopes.
    pub fn basis_rows(&self, dim: usize) -> Points<'_, T> {
        match &self.basis {
            Basis::Borrowed(centres) => Points::clone(centres),
            Basis::Owned(centres) => Points::of_slice("the centres", centres, dim),
            Basis::Slopes(slopes) => Points::of_slice("the slopes", slopes, self.coefficients.ncols()),
        }
    }

    pub fn values(&self) -> &[T] {
        self.coefficients.as_slice().expect("it is row-major")
    }

    /// The basis and the coefficients.
    pub fn arrays(&self, dim: usize) -> [Points<'_, T>; 2] {
        [self.basis_rows(dim), Points::of_slice("the coefficients", self.values(), self.coefficients.ncols())]
    }

    pub fn into_owned(self) -> Result<Expansion<'static, T>> {
        let basis = match self.basis {
            Basis::Borrowed(centres) => Basis::Owned(centres.to_vec()?),
            Basis::Owned(centres) => Basis::Owned(centres),
            Basis::Slopes(slopes) => Basis::Slopes(slopes),
        };
        Ok(Expansion { basis, coefficients: self.coefficients })
    }

    pub fn to_f64(&self, dim: usize) -> Result<Expansion<'static, f64>> {
        let values = self.basis_rows(dim).to_vec()?.into_iter().map(T::to_f64).collect();
        let basis = if self.is_linear() { Basis::Slopes(values) } else { Basis::Owned(values) };
        Ok(Expansion { basis, coefficients: self.coefficients.mapv(T::to_f64) })
    }
}
