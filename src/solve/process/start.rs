//! Where learning starts, from the scales of the data.

use super::GaussianProcess;
use super::learn::Scan;
use super::likelihood::Parameters;
use super::space::{Space, Variable};
use crate::solve::kernel::{Family, Kernel};
use crate::solve::scaling::Moments;

/// The ratio at the start, and the least, for a kernel whose diagonal is 1.
const RATIO: f64 = 0.05;
const LEAST_RATIO: f64 = 1e-8;
/// A scan for a period tries up to this many cycles across the data.
const CYCLES: i32 = 100;

/// Whether the user has given no value at all. A named kernel's parameters are 1 until then, or 0.
fn is_open(kernel: &Kernel, name: &str) -> bool {
    kernel.value(name).is_none_or(|value| kernel.family != Family::Formula && matches!(value, [0.0 | 1.0]))
}

fn has_open_width(kernel: &Kernel) -> bool {
    kernel.family == Family::Radial
        && kernel.unstated().iter().any(|name| name == "sigma")
        && is_open(kernel, "sigma")
}

/// The kernel with a value of the right length for every parameter.
pub fn complete(kernel: &Kernel, dim: usize) -> Kernel {
    let open = kernel.unstated().into_iter().filter(|name| is_open(kernel, name));
    let whole = open.fold(kernel.clone(), |kernel, name| kernel.start(&name, &[1.0]));
    if has_open_width(kernel) { whole.start("sigma", &vec![1.0; dim]) } else { whole }
}

/// The kernels to start from. An open width is tried alike for all columns, and in proportion to their deviations.
pub fn kernels(kernel: &Kernel, moments: &Moments) -> Vec<Kernel> {
    let (dim, mut whole) = (moments.means.len(), complete(kernel, moments.means.len()));
    let alike = vec![1.0; dim];
    if kernel.unstated().iter().any(|name| name == "period") && is_open(kernel, "period") {
        // The length of an evenly filled interval.
        whole = whole.start("period", &[moments.spread(&alike) * (12.0 / dim as f64).sqrt()]);
    }
    if !has_open_width(kernel) {
        return vec![whole];
    }
    let with = |scales: Vec<f64>| {
        whole
            .clone()
            .start("sigma", &scales.iter().map(|scale| scale * moments.spread(&scales)).collect::<Vec<_>>())
    };
    [Some(alike), moments.is_uneven().then(|| moments.scales())].into_iter().flatten().map(with).collect()
}

/// `typical` is the mean of the kernel's diagonal, and `square` that of the targets' squares.
pub fn space(
    settings: &GaussianProcess,
    kernel: Kernel,
    noise: Option<f64>,
    [typical, square]: [f64; 2],
) -> (Space, Vec<Scan>) {
    let (given, is_bounded) = (&settings.kernel, matches!(kernel.family, Family::Radial | Family::Periodic));
    let start = Parameters {
        kernel,
        variance: settings.variance.unwrap_or(square / typical),
        ratio: RATIO * typical,
    };
    let variables = [
        settings.variance.is_none().then_some(Variable::Variance),
        noise.is_none().then_some(Variable::Ratio),
    ];
    // Another kernel's diagonal may shrink as it is learned.
    let least_ratio = typical * if is_bounded { LEAST_RATIO } else { LEAST_RATIO.powi(3) };
    let mut space = Space {
        start,
        names: given.unstated(),
        variables: variables.into_iter().flatten().collect(),
        noise,
        least_ratio,
    };
    let (mut scans, places): (Vec<Scan>, Vec<_>) =
        (Vec::new(), space.places().map(|(name, places)| (name.to_owned(), places)).collect());
    for (name, places) in places {
        if !is_open(given, &name) {
            space.variables.extend(places.map(|place| Variable::Kernel(place..place + 1)));
            continue;
        }
        let powers = |range: std::ops::RangeInclusive<i32>| {
            range.filter(|&k| k != 0).map(|k| f64::from(k) * 4f64.ln()).collect()
        };
        let scan = |values| (space.variables.len(), values);
        match name.as_str() {
            "period" => scans.insert(0, scan((1..=2 * CYCLES).map(|k| (2.0 / f64::from(k)).ln()).collect())),
            _ if is_bounded => scans.push(scan(powers(-4..=1))),
            _ => scans.push(scan(powers(-9..=9))),
        }
        space.variables.push(Variable::Kernel(places));
    }
    (space, scans)
}
