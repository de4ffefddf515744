//! What a transport gives.

use ndarray::{Array1, Array2, ArrayView1, ArrayView2};

use super::Coupling;
use crate::api::Float;
use crate::linalg::Outcome;

/// The value of a transport, with its plan, its potentials and gradients. Each pair is for x, then for y.
#[derive(Clone, Debug)]
pub struct Divergence<T> {
    pub(super) value: f64,
    pub(super) outcome: Outcome,
    pub(super) schedule: Vec<f64>,
    pub(super) potentials: [Array1<T>; 2],
    pub(super) weight_gradients: [Array1<T>; 2],
    pub(super) point_gradients: [Option<Array2<T>>; 2],
    pub(super) param_gradients: Vec<(String, Array1<T>)>,
    pub(super) plan: Coupling,
}

impl<T: Float> Divergence<T> {
    /// The divergence, which is 0 for equal clouds; or with no debiasing, the entropic cost.
    pub fn value(&self) -> f64 {
        self.value
    }

    /// The iterations, and how far the transport plans are from their marginals.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// The values that ε takes, from a cold start.
    pub fn schedule(&self) -> &[f64] {
        &self.schedule
    }

    /// The transport plan from x to y.
    pub fn plan(&self) -> &Coupling {
        &self.plan
    }

    /// The dual potentials, less those within each cloud if the value is debiased. They then make no plan: see
    /// [`Coupling::potentials`].
    pub fn potentials(&self) -> [ArrayView1<'_, T>; 2] {
        self.potentials.each_ref().map(|values| values.view())
    }

    /// The gradients by the weights.
    pub fn weight_gradients(&self) -> [ArrayView1<'_, T>; 2] {
        self.weight_gradients.each_ref().map(|values| values.view())
    }

    /// The gradients by the points that [`Sinkhorn::gradients`](super::Sinkhorn::gradients) asked for.
    pub fn point_gradients(&self) -> [Option<ArrayView2<'_, T>>; 2] {
        self.point_gradients.each_ref().map(|values| values.as_ref().map(|values| values.view()))
    }

    /// The gradient by each of the cost's parameters, if those were [asked for](super::Sinkhorn::param_gradients).
    pub fn param_gradients(&self) -> impl Iterator<Item = (&str, ArrayView1<'_, T>)> {
        self.param_gradients.iter().map(|(name, values)| (name.as_str(), values.view()))
    }
}
