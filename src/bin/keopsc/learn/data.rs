//! The training data that the options of `fit` name.

use std::path::Path;
use std::rc::Rc;

use keopsc::{Float, Operand};
use ndarray::Array2;

use super::features::Record;
use super::shape_for;
use super::targets::Known;
use super::training_table::TrainingTable;
use crate::array::{Array, Origin};
use crate::failure::{Result, bad_input};
use crate::inputs::Files;
use crate::options::{FitOptions, FloatType, Loss, ModelKind};
use crate::precision::default_precision;
use crate::read::frame::Names;
use crate::read::labels::Labels;
use crate::source;

/// More classes than this, if most points have one to themselves, are measurements.
const MANY_CLASSES: usize = 100;

pub struct Data {
    pub x: Rc<Array>,
    pub targets: Targets,
    weights: Option<Rc<Array>>,
    /// Of the targets' columns, if they have names.
    pub target_names: Vec<String>,
    /// How a table was read, if the data are from one.
    pub record: Option<Record>,
}

pub enum Targets {
    Values(Rc<Array>),
    /// The names, and the code of each point's class.
    Classes(Vec<String>, Array2<i8>),
}

impl Data {
    pub fn load(options: &FitOptions) -> Result<Self> {
        let (x, y) = match (&options.table, &options.x, &options.y) {
            (Some(table), ..) => {
                return Self::of_table(table, options).map_err(|failure| failure.within(table.display()));
            }
            (_, Some(x), Some(y)) => (x, y),
            _ => unreachable!("the options require one or the other"),
        };
        let mut files = Files::default();
        let x = files.load(x)?;
        let mut weights = options.weights.as_deref().map(|source| files.load(source)).transpose()?;
        let (targets, target_names) = if options.classify {
            let labels = source::labels(y, x.rows())?;
            // With no header, the first label passes for a name.
            let mut names = source::label_name(y);
            names.retain(|name| !labels.classes.contains(name));
            let targets = Targets::of_labels(labels, &mut weights, options);
            (targets.map_err(|failure| failure.within(y.display()))?, names)
        } else {
            let values = files.load(y).map_err(|failure| match source::has_text_labels(y, x.rows()) {
                true => failure.fix("if these are class labels, add --classify"),
                false => failure,
            })?;
            (Targets::Values(values.clone()), values.names.clone())
        };
        let data = Self { x, targets, weights, target_names, record: None };
        data.check_target_is_no_feature().map(|()| data)
    }

    fn of_table(source: &Path, options: &FitOptions) -> Result<Self> {
        let TrainingTable { points, targets, target_names, weights, features, lines } =
            TrainingTable::load(source, options)?;
        let mut weights = weights.map(Rc::new);
        let targets = match targets {
            Known::Values(values) => Targets::Values(Rc::new(values)),
            Known::Labels(_) if options.model == ModelKind::Gp => {
                return Err(bad_input!(
                    "`{}` holds labels, and a Gaussian process needs numbers",
                    target_names[0]
                )
                .fix("leave out --model gp"));
            }
            Known::Labels(labels) => Targets::of_labels(labels, &mut weights, options)?,
        };
        Ok(Self {
            x: Rc::new(points),
            targets,
            weights,
            target_names,
            record: Some(Record { features, summary: lines }),
        })
    }

    /// The same name alone proves nothing: `x` and `y` of one cloud may be mapped to those of another.
    fn check_target_is_no_feature(&self) -> Result<()> {
        let features: Names = self.x.names.iter().cloned().collect();
        for (target, name) in self.target_names.iter().enumerate() {
            let Some(feature) = features.position(name) else { continue };
            let is_same = match &self.targets {
                Targets::Values(y) => self
                    .x
                    .values()
                    .skip(feature)
                    .step_by(self.x.names.len())
                    .eq(y.values().skip(target).step_by(y.names.len())),
                Targets::Classes(..) => true,
            };
            if is_same {
                return Err(bad_input!("`{name}` is the target, and among the features of --x").fix(
                    format!("choose the features, as in FILE:a,b, or use `fit TABLE --target {name}`"),
                ));
            }
        }
        Ok(())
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
    fn of_labels(labels: Labels, weights: &mut Option<Rc<Array>>, options: &FitOptions) -> Result<Self> {
        if options.balanced {
            *weights = Some(Rc::new(balanced(&labels, weights.as_deref())?));
        }
        let (doubts, Labels { classes, of_rows }) = (labels.doubts(), labels);
        let (points, count) = (of_rows.len(), classes.len());
        if count < 2 {
            return Err(bad_input!("a classifier needs two classes, and the labels have {count}"));
        } else if count > MANY_CLASSES.max(points / 2) {
            return Err(bad_input!("there are {count} different labels among {points} points")
                .fix("for a regression, leave out --classify"));
        }
        doubts.iter().for_each(|doubt| tracing::warn!("{doubt}"));
        let columns = if options.falkon.loss == Some(Loss::Logistic) && count == 2 { 1 } else { count };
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
