//! What a fit gives: a kernel, centres and coefficients.

mod expansion;
mod file;
mod header;
mod predict;

use std::fmt;

use expansion::Expansion;
pub use expansion::Solution;
pub use file::AnyModel;
use ndarray::{Array2, ArrayView1, ArrayView2};

use super::kernel::Kernel;
use super::points::Points;
use super::process::Process;
use super::scaling::Scaling;
use crate::api::Float;
use crate::base::{Dtype, Result, bad_input};

/// The function f(x) = intercept + Σ k(x, centre)·coefficient, with all that is known of its inputs and outputs.
///
/// A model that was just fitted borrows its centres from the training points. A saved one needs nothing else.
#[derive(Clone)]
pub struct Model<'a, T> {
    pub(super) header: Header,
    terms: Terms<'a, T>,
}

/// All of a model but its arrays.
#[derive(Clone)]
pub struct Header {
    pub kernel: Kernel,
    pub dim: usize,
    pub scaling: Option<Scaling>,
    pub intercept: Vec<f64>,
    pub is_logistic: bool,
    pub process: Option<Process>,
    classes: Vec<String>,
    features: Vec<String>,
    targets: Vec<String>,
    metadata: String,
}

#[derive(Clone)]
enum Terms<'a, T> {
    Own(Expansion<'a, T>),
    /// A model for `f32` whose terms cancel too far for that. Its coefficients are also kept rounded.
    Double(Expansion<'a, f64>, Array2<T>),
}

impl<'a, T: Float> Terms<'a, T> {
    fn double(expansion: Expansion<'a, f64>) -> Self {
        let rounded = expansion.coefficients.mapv(T::from_f64);
        Self::Double(expansion, rounded)
    }
}

impl Header {
    fn new(kernel: Kernel, dim: usize) -> Self {
        let (scaling, intercept, is_logistic, process, classes, features, targets, metadata) =
            Default::default();
        Self { kernel, dim, scaling, intercept, is_logistic, process, classes, features, targets, metadata }
    }
}

impl<T: Float> fmt::Debug for Model<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("kernel", self.kernel())
            .field("dim", &self.dim())
            .field("centers", &self.coefficients().nrows())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}

impl<'a, T: Float> Model<'a, T> {
    pub(super) fn new(kernel: Kernel, centres: Points<'a, T>, solution: Solution) -> Result<Self> {
        let Solution { coefficients, slopes, intercept, is_double } = solution;
        let header = Header { intercept, ..Header::new(kernel, centres.dim()) };
        let terms = match is_double && T::DTYPE == Dtype::F32 {
            true => Terms::double(Expansion::new(centres.widened(), coefficients, slopes)?),
            false => Terms::Own(Expansion::new(centres, coefficients, slopes)?),
        };
        Ok(Self { header, terms })
    }

    /// The kernel, with its parameters. It sees points after their [`Self::scaling`].
    pub fn kernel(&self) -> &Kernel {
        &self.header.kernel
    }

    /// What is done to a point, and to a centre, before the kernel sees it.
    pub fn scaling(&self) -> Option<&Scaling> {
        self.header.scaling.as_ref()
    }

    /// What is added to each output. It is empty if nothing is.
    pub fn intercept(&self) -> &[f64] {
        &self.header.intercept
    }

    /// What a Gaussian process has beside its mean.
    pub fn process(&self) -> Option<&Process> {
        self.header.process.as_ref()
    }

    /// The columns of a point.
    pub fn dim(&self) -> usize {
        self.header.dim
    }

    /// The columns of a prediction.
    pub fn outputs(&self) -> usize {
        self.coefficients().ncols()
    }

    /// α, with a row for each centre. A Gaussian process by Vecchia's method has its centred targets here.
    pub fn coefficients(&self) -> ArrayView2<'_, T> {
        match &self.terms {
            Terms::Own(Expansion { coefficients, .. }) | Terms::Double(_, coefficients) => {
                coefficients.view()
            }
        }
    }

    /// A copy of the centres, before any [`Self::scaling`]. A model with the linear kernel keeps none.
    pub fn centers(&self) -> Option<Array2<T>> {
        let is_linear = match &self.terms {
            Terms::Own(expansion) => expansion.is_linear(),
            Terms::Double(expansion, _) => expansion.is_linear(),
        };
        let [centres, _] = self.arrays();
        let shape = (centres.len(), centres.dim());
        (!is_linear)
            .then(|| Array2::from_shape_fn(shape, |(row, column)| T::from_f64(centres.get(row, column))))
    }

    /// The type that it computes in. That is `f64` for a model of `f32` whose coefficients need more digits, which
    /// [`Self::to_f64`] has.
    pub fn arithmetic(&self) -> Dtype {
        if matches!(self.terms, Terms::Double(..)) { Dtype::F64 } else { T::DTYPE }
    }

    /// Makes it a classifier, with a name for each output. A single output may have two: that of a negative
    /// prediction, and that of the others.
    pub fn with_classes(mut self, classes: Vec<String>) -> Result<Self> {
        if classes.len() != self.outputs() && (classes.len(), self.outputs()) != (2, 1) {
            return Err(bad_input!(
                "there are {} classes, and the model has {} outputs",
                classes.len(),
                self.outputs()
            ));
        }
        self.header.classes = classes;
        Ok(self)
    }

    /// The names of its classes, or none if it is not a classifier.
    pub fn classes(&self) -> &[String] {
        &self.header.classes
    }

    /// The class of one row of predictions: the first with the largest score.
    pub fn class_of(&self, prediction: ArrayView1<'_, T>) -> Option<&str> {
        let place = match (self.header.classes.len(), prediction.len()) {
            (2, 1) => usize::from(prediction[0] >= T::default()),
            (_, len) => (0..len)
                .reduce(|best, place| if prediction[place] > prediction[best] { place } else { best })?,
        };
        self.header.classes.get(place).map(String::as_str)
    }

    /// Names the columns of a point, and those of a prediction. Either list may be empty.
    pub fn with_names(mut self, features: Vec<String>, targets: Vec<String>) -> Result<Self> {
        for (names, count, what) in
            [(&features, self.dim(), "features"), (&targets, self.outputs(), "outputs")]
        {
            if ![0, count].contains(&names.len()) {
                return Err(bad_input!("there are {} names, and the model has {count} {what}", names.len()));
            }
        }
        (self.header.features, self.header.targets) = (features, targets);
        Ok(self)
    }

    /// The names of a point's columns, if they are known.
    pub fn features(&self) -> &[String] {
        &self.header.features
    }

    /// The names of a prediction's columns, if they are known.
    pub fn targets(&self) -> &[String] {
        &self.header.targets
    }

    /// Keeps a text of your own with the model, and in its file.
    pub fn with_metadata(mut self, metadata: String) -> Self {
        self.header.metadata = metadata;
        self
    }

    /// That text. `keopsc fit` keeps there how it read its table.
    pub fn metadata(&self) -> &str {
        &self.header.metadata
    }

    /// Whether it was fitted with the logistic loss, so that it has [`Self::probabilities`].
    pub fn is_logistic(&self) -> bool {
        self.header.is_logistic
    }

    /// The probability of each class, from one row of predictions. A single output gives two.
    pub fn probabilities(&self, prediction: ArrayView1<'_, T>) -> Option<Vec<f64>> {
        let zero = (prediction.len() == 1).then_some(0.0);
        let mut scores: Vec<_> =
            zero.into_iter().chain(prediction.iter().map(|score| score.to_f64())).collect();
        let total = super::falkon::log_partition(&scores);
        scores.iter_mut().for_each(|score| *score = (*score - total).exp());
        self.is_logistic().then_some(scores)
    }

    /// Copies the centres, so that the model outlives the training points.
    pub fn into_owned(self) -> Result<Model<'static, T>> {
        let terms = match self.terms {
            Terms::Own(expansion) => Terms::Own(expansion.into_owned()?),
            Terms::Double(expansion, rounded) => Terms::Double(expansion.into_owned()?, rounded),
        };
        Ok(Model { header: self.header, terms })
    }

    /// The same model in double precision, for points whose digits single precision would lose.
    pub fn to_f64(&self) -> Result<Model<'static, f64>> {
        let expansion = match &self.terms {
            Terms::Own(expansion) => expansion.to_f64(self.dim())?,
            Terms::Double(expansion, _) => expansion.to_f64(self.dim())?,
        };
        Ok(Model { header: self.header.clone(), terms: Terms::Own(expansion) })
    }

    /// The centres or the slopes, and the coefficients.
    pub(super) fn arrays(&self) -> [Points<'_, f64>; 2] {
        match &self.terms {
            Terms::Own(expansion) => expansion.arrays(self.dim()).map(|array| array.widened()),
            Terms::Double(expansion, _) => expansion.arrays(self.dim()),
        }
    }
}
