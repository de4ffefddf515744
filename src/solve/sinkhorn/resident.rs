//! Sinkhorn's updates on one GPU, which keeps the clouds and the potentials. Only the residual comes back.

use super::plan::{LARGEST_EXPONENT, Potential, ROLES, Side};
use super::softmin::{Formulas, slope_width};
use crate::api::{Args, Float, Operand};
use crate::base::Result;
use crate::exec::cuda::blas::{Blas, View};
use crate::solve::planner::Planner;
use crate::solve::resident::{Repeated, Reserved};

struct Cloud<T> {
    points: Reserved<T>,
    weights: Reserved<T>,
    log_weights: Reserved<T>,
    exponents: Reserved<T>,
    /// The share of its mass by which each point misses its marginal.
    missed: Reserved<f64>,
}

struct Softmin<T> {
    value: Repeated<T>,
    with_slope: Option<(Repeated<T>, Reserved<T>)>,
    values: Reserved<T>,
    updated: Reserved<T>,
}

pub struct Resident<T> {
    blas: Blas,
    clouds: [Cloud<T>; 2],
    softmins: Vec<Softmin<T>>,
    /// 1/2ε, and the mass that each potential misses.
    factor: Reserved<T>,
    missed: Reserved<f64>,
    eps: f64,
}

fn bind<T: Float>([x, y, h, c]: [Result<Operand<'_, T>>; 4]) -> Result<Args<'_, T>> {
    Ok(Args::new().i("x", x?).j("y", y?).j("h", h?).param("c", c?))
}

impl<T: Float> Resident<T> {
    pub fn new(
        planner: &mut Planner<'_>,
        (blas, formulas): (Blas, &Formulas),
        (lens, dim): ([usize; 2], usize),
        gradients: [bool; 2],
    ) -> Result<Self> {
        let gpu = blas.gpu();
        let clouds = lens.map(|len| {
            let [weights, log_weights, exponents] = [(); 3].map(|()| Reserved::new(planner, gpu, [len, 1]));
            let (points, missed) =
                (Reserved::staged(planner, gpu, [len, dim]), Reserved::new(planner, gpu, [len, 1]));
            Cloud { points, weights, log_weights, exponents, missed }
        });
        let softmin = |[own, other, _]: [usize; 3]| {
            let [x, y, h] = [&clouds[own].points, &clouds[other].points, &clouds[other].exponents]
                .map(Reserved::placeholder);
            let (args, lens) =
                (bind([x, y, h, Operand::placeholder(Some(gpu), [1])])?, [lens[own], lens[other]]);
            let [values, updated] = [(); 2].map(|()| Reserved::new(planner, gpu, [lens[0], 1]));
            let slopes = gradients[own].then(|| Reserved::new(planner, gpu, [lens[0], slope_width(dim)]));
            let mut plan = |reduction| Repeated::new(planner, reduction, &args, lens);
            let with_slope =
                slopes.map(|slopes| plan(&formulas.with_slope).map(|plan| (plan, slopes))).transpose()?;
            Ok(Softmin { value: plan(&formulas.value)?, with_slope, values, updated })
        };
        let softmins = ROLES.into_iter().map(softmin).collect::<Result<_>>()?;
        let (factor, missed) =
            (Reserved::new(planner, gpu, [1, 1]), Reserved::new(planner, gpu, [ROLES.len(), 1]));
        Ok(Self { blas, clouds, softmins, factor, missed, eps: 0.0 })
    }

    /// Uploads the clouds, and sets the potentials to 0.
    pub fn start(&mut self, sides: &[Side<'_, T>; 2]) -> Result<()> {
        for (cloud, side) in self.clouds.iter().zip(sides) {
            match side.points.on_gpu(self.blas.gpu()) {
                Some(given) => self.blas.copy(cloud.points.view()?, given.view())?,
                None => drop(cloud.points.gather(&side.points)?),
            }
            cloud.weights.upload(&side.weights)?;
            cloud.log_weights.upload(&side.log_weights)?;
        }
        self.softmins.iter().try_for_each(|own| self.blas.fill(own.values.view()?, 0.0))
    }

    /// Updates every potential from the old values, and returns the mass that each misses.
    pub fn update(&mut self, eps: f64, damping: f64, with_slopes: bool) -> Result<[f64; 4]> {
        let (blas, is_new) = (&self.blas, std::mem::replace(&mut self.eps, eps) != eps);
        blas.fill(self.factor.view()?, 0.5 / eps)?;
        for (number, [own, other, read]) in ROLES.into_iter().enumerate() {
            let (own, other, read) =
                (&self.clouds[own], &self.clouds[other], self.softmins[read].values.view()?);
            blas.axpby(
                other.exponents.view()?,
                (1.0, other.log_weights.view()?),
                (eps.recip(), View::ONES, read),
            )?;
            let [x, y, h] = [&own.points, &other.points, &other.exponents].map(Reserved::operand);
            let args = bind([x, y, h, Operand::on_device(self.factor.buffer()?.device(), &[1], &[1])])?;
            let softmin = &mut self.softmins[number];
            let (updated, missed) = (softmin.updated.view()?, own.missed.view()?);
            if let Some((plan, slopes)) = softmin.with_slope.as_mut().filter(|_| with_slopes) {
                plan.retry_pruning();
                plan.evaluate(&args, slopes.destination()?)?;
                blas.add_logarithm(updated, slopes.view()?.columns(0..1), slopes.view()?.columns(1..2))?;
            } else {
                if is_new {
                    softmin.value.retry_pruning();
                }
                softmin.value.evaluate(&args, softmin.updated.destination()?)?;
            }
            blas.scale(updated, -eps * damping, updated)?;
            blas.relative_change(missed, eps.recip(), [softmin.values.view()?, updated], LARGEST_EXPONENT)?;
            blas.dots_into(self.missed.view()?.rows(number..number + 1), missed, own.weights.view()?)?;
        }
        let mut missed = [0.0; 4];
        self.missed.download(&mut missed).map(|()| missed)
    }

    /// Moves the potentials this share of the way to their updates.
    pub fn advance(&self, share: f64) -> Result<()> {
        self.softmins.iter().try_for_each(|Softmin { values, updated, .. }| {
            self.blas.axpby(
                values.view()?,
                (1.0 - share, values.view()?),
                (share, View::ONES, updated.view()?),
            )
        })
    }

    /// Fetches the latest update, which had slopes.
    pub fn finish(&self, potentials: &mut [Potential<T>]) -> Result<()> {
        for (own, potential) in self.softmins.iter().zip(potentials) {
            own.updated.download(&mut potential.updated)?;
            if let Some((_, slopes)) = &own.with_slope {
                slopes.download(&mut potential.slopes)?;
                potential.slopes.chunks_exact_mut(slopes.shape[1]).for_each(super::softmin::normalise);
            }
        }
        Ok(())
    }
}
