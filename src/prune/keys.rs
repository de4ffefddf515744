//! Chooses the components that the points are ordered by, and their scales. A poor choice costs time, never accuracy.

use crate::base::{Interval, Lanes};
use crate::compiler::interval::tape::{Machine, Reg, Side};
use crate::compiler::interval::{Coordinate, IntervalTape};
use crate::spatial::{Key, MOST_KEYS, Summary};

/// Points whose values show the spread of a component.
pub const SAMPLE: usize = 32;

/// The middle and the spread of the finite values, but for the outermost.
fn middle_and_spread(values: &mut [f64]) -> (f64, f64) {
    values.iter_mut().filter(|value| !value.is_finite()).for_each(|value| *value = f64::INFINITY);
    values.sort_unstable_by(f64::total_cmp);
    match &values[..values.partition_point(|value| value.is_finite())] {
        [] => (0.0, 0.0),
        all => (all[all.len() / 2], all[all.len() - 1 - all.len() / 16] - all[all.len() / 16]),
    }
}

/// The keys of the rows and of the columns, from a sample of each. The machine has its parameters.
pub fn choose<T: crate::base::Scalar>(
    tape: &IntervalTape,
    machine: &mut Machine<'_>,
    samples: &[Summary<'_, T>; 2],
) -> [Vec<Key>; 2] {
    let sides = [Side::Rows, Side::Columns];
    let statistics = samples.each_ref().map(|sample| {
        let (point_set, points) = (sample.point_set(), sample.entries());
        let of_input = |input| {
            let values = &mut [0.0; SAMPLE][..points.len()];
            point_set.read(input, points, values);
            middle_and_spread(values)
        };
        (0..point_set.dim()).map(of_input).collect::<Vec<_>>()
    });
    let mut reach = f64::MIN_POSITIVE;
    for (side, statistics) in sides.into_iter().zip(&statistics) {
        for (input, &(middle, _)) in tape.inputs(side).iter().zip(statistics) {
            machine.registers[input.reg] = Lanes::all(Interval::point(middle));
        }
        for &Coordinate { input, .. } in tape.coordinates(side) {
            reach = reach.max(256.0 * (statistics[input].0.abs() + statistics[input].1));
        }
    }
    [0, 1].map(|number| {
        let (side, statistics) = (sides[number], &statistics[number]);
        let coordinates = tape.coordinates(side);
        let measure = |coordinate: &Coordinate| {
            sensitivity(machine, tape.inputs(side)[coordinate.input].reg, coordinate.gauge, reach)
        };
        let scales: Vec<f64> = coordinates.iter().map(measure).collect();
        select(coordinates, &scales, statistics)
    })
}

/// The factor s for which the gauge grows as a power of s·input, far from the data. It is 1 if that cannot be told.
fn sensitivity(machine: &mut Machine<'_>, input: Reg, gauge: Reg, reach: f64) -> f64 {
    let middle = machine.registers[input].get(0);
    for (lane, reach) in [reach, 2.0 * reach].into_iter().enumerate() {
        machine.registers[input].set(lane, middle.plus(Interval::new(-reach, reach)));
    }
    machine.run(Side::Rows);
    machine.run(Side::Columns);
    let [near, far] =
        [0, 1].map(|lane| machine.registers[gauge].high[lane] - machine.registers[gauge].low[lane]);
    machine.registers[input] = Lanes::all(middle);
    let scale = libm::pow(near, libm::log2(far / near).round().recip()) / reach;
    if scale.is_normal() { scale } else { 1.0 }
}

/// Components of one gauge keep their proportions, and the gauges count alike. Scales are powers of two, so that
/// small changes to the parameters leave the order as it is.
fn select(coordinates: &[Coordinate], scales: &[f64], statistics: &[(f64, f64)]) -> Vec<Key> {
    let extent = |number: usize| scales[number] * statistics[coordinates[number].input].1;
    let widest = |gauge: Reg| {
        let subset = (0..coordinates.len()).filter(|&number| coordinates[number].gauge == gauge);
        subset.map(extent).filter(|extent| extent.is_normal()).reduce(f64::max).unwrap_or(1.0)
    };
    let relative: Vec<f64> =
        coordinates.iter().zip(scales).map(|(own, scale)| scale / widest(own.gauge)).collect();
    let largest = relative.iter().copied().fold(0.0, f64::max);
    let mut keys: Vec<Key> = (coordinates.iter().zip(relative))
        .map(|(&Coordinate { input, .. }, scale)| Key {
            input,
            origin: statistics[input].0,
            scale: libm::exp2(libm::log2(scale / largest).round()),
        })
        .collect();
    let extent = |key: &Key| key.scale * statistics[key.input].1;
    keys.sort_by(|a, b| extent(b).total_cmp(&extent(a)));
    keys.truncate(MOST_KEYS);
    // The keys are in single precision, whatever the unit of the data is.
    let unit = keys.first().map(extent).filter(|extent| extent.is_normal()).unwrap_or(1.0);
    keys.iter_mut().for_each(|key| key.scale /= libm::exp2(libm::log2(unit).round()));
    keys.sort_by_key(|key| key.input);
    keys
}
