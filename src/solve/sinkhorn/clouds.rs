//! The two clouds of a transport, as they are solved.

use ndarray::{Array1, ArrayView1};

use super::measure::{Measure, NAMES};
use super::terms::Terms;
use super::{Cloud, Sinkhorn};
use crate::api::{Engine, Float};
use crate::base::{Result, bad_input};

/// Without a reach, the clouds' masses may differ by this share, as rounded weights do.
const MASS_SLACK: f64 = 0.02;

/// Under the cost |x - y|²/2, moving a cloud changes no balanced plan. So each is centred, which keeps the potentials small:
/// f32 then lasts longer, and pruning's bounds are tighter. The cost that is left out is a term of x plus a term of y.
#[derive(Debug)]
pub struct Clouds {
    pub measures: [Measure; 2],
    /// Where the centres were.
    pub centres: Option<[Array1<f64>; 2]>,
}

impl Clouds {
    pub fn new<T: Float>(settings: &Sinkhorn, engine: &Engine, [x, y]: [&Cloud<'_, T>; 2]) -> Result<Self> {
        let mut measures =
            [Measure::new(0, x, engine, &settings.watch)?, Measure::new(1, y, engine, &settings.watch)?];
        let ([x_mass, y_mass], is_balanced) =
            ([measures[0].mass, measures[1].mass], settings.reaches == [None; 2]);
        if is_balanced && (x_mass - y_mass).abs() > MASS_SLACK * x_mass.max(y_mass) {
            return Err(bad_input!(
                "the masses are unequal: the weights of x add up to {x_mass}, and those of y to {y_mass}"
            )
            .advise("scale them to one sum, or set a reach for unbalanced transport"));
        }
        let converges = is_balanced && settings.schedule.is_none();
        if converges {
            measures[1].weights.iter_mut().for_each(|weight| *weight *= x_mass / y_mass);
            measures[1].mass = x_mass;
        }
        let is_centred = converges && settings.cost.is_none() && settings.p == 2;
        let centres = is_centred.then(|| measures.each_mut().map(Measure::centre));
        Ok(Self { measures, centres })
    }

    pub fn both(&self) -> [&Measure; 2] {
        self.measures.each_ref()
    }

    /// From the other cloud's centre to this one's.
    fn offset(&self, side: usize) -> Option<Array1<f64>> {
        self.centres.as_ref().map(|centres| &centres[side] - &centres[1 - side])
    }

    /// Adds a side's term of the cost that centring has left out, times a factor.
    pub fn add_left_out(&self, side: usize, factor: f64, values: &mut [f64]) {
        let Some(offset) = self.offset(side) else { return };
        let constant = offset.dot(&offset) / 4.0;
        for (value, point) in values.iter_mut().zip(self.measures[side].points.outer_iter()) {
            *value += factor * (point.dot(&offset) + constant);
        }
    }

    pub fn restore(&self, terms: &mut Terms) {
        for (side, measure) in self.measures.iter().enumerate() {
            let Some(offset) = self.offset(side) else { return };
            terms.value += measure.mass * offset.dot(&offset) / 4.0;
            self.add_left_out(side, 1.0, &mut terms.potentials[side]);
            self.add_left_out(side, 1.0, &mut terms.by_weights[side]);
            let rows = terms.by_points[side].iter_mut().flat_map(|slopes| slopes.outer_iter_mut());
            rows.zip(&measure.weights).for_each(|(mut row, &weight)| row.scaled_add(weight, &offset));
        }
    }

    /// The user's potentials as the solver has them.
    pub fn scaled(&self, potentials: [ArrayView1<'_, f64>; 2], eps: f64) -> Result<[Vec<f64>; 2]> {
        let scaled = |side: usize| {
            let (name, given, len) = (NAMES[side], potentials[side], self.measures[side].len());
            if given.len() != len {
                return Err(bad_input!(
                    "the potential of {name} has {} values, and {name} has {len} rows",
                    given.len()
                ));
            }
            let mut values = given.mapv(|value| value / eps).to_vec();
            self.add_left_out(side, -1.0 / eps, &mut values);
            match values.iter().position(|value| !value.is_finite()) {
                Some(row) => Err(bad_input!(
                    "the potential of {name} has {} in row {row} (counting from 0)",
                    given[row]
                )),
                None => Ok(values),
            }
        };
        Ok([scaled(0)?, scaled(1)?])
    }
}
