//! The training data that the options of `fit` name.

use std::rc::Rc;

use keopsc::{Float, Operand};
use ndarray::Array2;

use super::shape_for;
use crate::array::{Array, Origin};
use crate::failure::{Result, bad_input};
use crate::inputs::Files;
use crate::options::{FitOptions, FloatType, Loss};
use crate::precision::default_precision;
use crate::read::labels::Labels;
use crate::source;

/// More classes than this, if most points have one to themselves, are measurements.
const MANY_CLASSES: usize = 100;

pub struct Data {
    pub x: Rc<Array>,
    pub targets: Targets,
    weights: Option<Rc<Array>>,
}

pub enum Targets {
    Values(Rc<Array>),
    /// The names, and the code of each point's class.
    Classes(Vec<String>, Array2<i8>),
}

impl Data {
    pub fn load(options: &FitOptions) -> Result<Self> {
        let mut files = Files::default();
        let x = files.load(&options.x)?;
        let mut weights = options.weights.as_deref().map(|source| files.load(source)).transpose()?;
        let targets = if options.classify {
            let labels = source::labels(&options.y, x.rows())?;
            if options.balanced {
                weights = Some(Rc::new(balanced(&labels, weights.as_deref())?));
            }
            Targets::of_labels(labels, options.falkon.loss.unwrap_or(Loss::Squared))
                .map_err(|failure| failure.within(options.y.display()))?
        } else {
            Targets::Values(files.load(&options.y).map_err(|failure| {
                match source::has_text_labels(&options.y, x.rows()) {
                    true => failure.fix("if these are class labels, add --classify"),
                    false => failure,
                }
            })?)
        };
        Ok(Self { x, targets, weights })
    }

    /// The points, the targets and the weights.
    pub fn operands<T: Float>(&self) -> (Operand<'_, T>, Operand<'_, T>, Option<Operand<'_, T>>) {
        let by_points = |array| Array::operand::<T>(array, &shape_for(self.x.rows(), array));
        let y = match &self.targets {
            Targets::Values(y) => by_points(y),
            Targets::Classes(_, codes) => Operand::converted(codes.view()),
        };
        (self.x.operand::<T>(&self.x.shape), y, self.weights.as_deref().map(by_points))
    }

    pub fn default_precision(&self) -> Result<FloatType> {
        let y = if let Targets::Values(y) = &self.targets { Some(y) } else { None };
        let arrays = [("--x", Some(&self.x)), ("--y", y), ("--weights", self.weights.as_ref())];
        default_precision(arrays.iter().filter_map(|&(name, array)| Some((name, &**array?))))
    }
}

impl Targets {
    /// A column of 0 and 1 for each class. For two classes, the logistic loss takes one column of -1 and 1.
    fn of_labels(Labels { classes, of_rows }: Labels, loss: Loss) -> Result<Self> {
        let (points, count) = (of_rows.len(), classes.len());
        if count < 2 {
            return Err(bad_input!("a classifier needs two classes, and the labels have {count}"));
        } else if count > MANY_CLASSES.max(points / 2) {
            return Err(bad_input!("there are {count} different labels among {points} points")
                .fix("for a regression, leave out --classify"));
        }
        let columns = if loss == Loss::Logistic && count == 2 { 1 } else { count };
        let codes = bytemuck::allocation::try_zeroed_vec(points * columns).map_err(|()| {
            bad_input!(
                "{count} classes of {points} points need {} bytes, which are not free",
                points * columns
            )
        })?;
        let mut codes = Array2::from_shape_vec([points, columns], codes).expect("it was made to fit");
        for (point, &class) in of_rows.iter().enumerate() {
            match columns {
                1 => codes[[point, 0]] = if class == 0 { -1 } else { 1 },
                _ => codes[[point, class as usize]] = 1,
            }
        }
        Ok(Self::Classes(classes, codes))
    }
}

/// Weights that give each class the same total.
fn balanced(labels: &Labels, given: Option<&Array>) -> Result<Array> {
    let points = labels.of_rows.len();
    let mut weights = given.map_or_else(|| vec![1.0; points], |given| given.values().collect());
    if weights.len() != points {
        return Err(bad_input!("there are {} weights, and {points} points", weights.len()));
    }
    // A weight that is not valid stays as it is, for the fit to refuse.
    let (mut masses, is_valid) =
        (vec![0.0; labels.classes.len()], |weight: f64| weight.is_finite() && weight > 0.0);
    let rows = labels.of_rows.iter().zip(&weights).filter(|&(_, &weight)| is_valid(weight));
    rows.for_each(|(&class, weight)| masses[class as usize] += weight);
    let share = masses.iter().sum::<f64>() / masses.len() as f64;
    let rows = labels.of_rows.iter().zip(&mut weights).filter(|(_, weight)| is_valid(**weight));
    rows.for_each(|(&class, weight)| *weight *= share / masses[class as usize]);
    Ok(Array::parsed(vec![points], weights, Origin::CommandLine))
}
