//! A kernel matrix whose points and vectors stay on one GPU.

use std::ops::Range;

use super::blocks::FEWEST;
use super::shard::DEVICE_PANEL_BYTES;
use super::{Product, Storage, WIDE};
use crate::api::{Args, Destination, Float, Operand};
use crate::base::Result;
use crate::exec::cuda::blas::{Blas, View};
use crate::exec::{Memory, even, pieces};
use crate::solve::kernel::{Checked, VECTOR};
use crate::solve::planner::{Metered, Planner};
use crate::solve::points::Points;
use crate::solve::resident::{Parameters, Placed, Repeated, Reserved};
use crate::solve::status::Watch;

/// Changes these rows of K·v, before Kᵀ multiplies them.
pub type Between<'f> = &'f dyn Fn(Range<usize>, View) -> Result<()>;

enum Form<T> {
    /// K·v and Kᵀ·u, as reductions that never write K.
    Fused(Box<Repeated<T>>, Option<Box<Repeated<T>>>),
    /// Wide points cost more to evaluate than K does to read.
    Panels(Box<Panels<T>>),
    /// K = X·Yᵀ. This has a row for each dimension.
    Linear(Reserved<T>),
}

struct Panels<T> {
    plan: Metered<T>,
    /// The points of the panel that is evaluated.
    x: Reserved<T>,
    /// Each panel that is kept, with the number of the one that it holds. The others share the last.
    tiles: Vec<(Reserved<T>, Option<usize>)>,
    count: usize,
    /// What the products with Kᵀ add up to.
    sum: Option<Reserved<f64>>,
}

/// What the products with Kᵀ take.
struct Transposed<T> {
    /// The rows that the host gives, and a weight for each.
    given: Reserved<T>,
    weights: Reserved<T>,
    has_weights: bool,
}

pub struct Resident<'a, T> {
    pub blas: Blas,
    watch: Watch,
    x: Placed<'a, T>,
    /// Unless it is x.
    y: Option<Placed<'a, T>>,
    parameters: Parameters<T>,
    form: Form<T>,
    /// With a row for each point of y: v, and then the product with Kᵀ.
    pub vectors: Reserved<T>,
    /// With a row for each point of x: K·v, and what Kᵀ multiplies.
    pub image: Reserved<T>,
    transposed: Option<Transposed<T>>,
}

/// The arguments of a product, after the kernel's own.
pub fn bind<'a, T: Float>(
    args: Args<'a, T>,
    [x, y, v]: [Operand<'a, T>; 3],
    transposed: bool,
) -> Args<'a, T> {
    let args = args.i("x", x).j("y", y);
    if transposed { args.i(VECTOR, v) } else { args.j(VECTOR, v) }
}

impl<'a, T: Float> Resident<'a, T> {
    /// Without `all_products` it has only K·v, and stores either all of K or nothing.
    pub fn new(
        planner: &mut Planner<'_>,
        (blas, kernel): (&Blas, &Checked<T>),
        points @ [of_x, of_y]: [&Points<'a, T>; 2],
        columns: usize,
        (all_products, may_store): (bool, bool),
    ) -> Result<Self> {
        let (gpu, width, lens) = (blas.gpu(), columns * kernel.block, points.map(Points::len));
        let x = Placed::new(planner, gpu, of_x);
        let y = (!std::ptr::eq(of_x, of_y)).then(|| Placed::new(planner, gpu, of_y));
        let parameters = Parameters::new(planner, gpu, kernel);
        let [image, vectors] = lens.map(|len| Reserved::new(planner, gpu, [len, width]));
        let transposed = all_products.then(|| Transposed {
            given: Reserved::staged(planner, gpu, image.shape),
            weights: Reserved::new(planner, gpu, [lens[0], 1]),
            has_weights: false,
        });
        let columns_side = || y.as_ref().unwrap_or(&x).placeholder();
        let (before, mut form) = (planner.reserved.clone(), None);
        if kernel.is_linear {
            form = Some(Form::Linear(Reserved::new(planner, gpu, [kernel.dim, width])));
        } else if kernel.dim >= WIDE && kernel.block == 1 && (all_products || may_store) {
            let row_bytes = Memory::of::<T>(&[lens[1].saturating_add(kernel.dim)]).host;
            let height = even(lens[0], (planner.allow(DEVICE_PANEL_BYTES) / row_bytes).max(FEWEST));
            let own = Reserved::new(planner, gpu, [height, kernel.dim]);
            let args = parameters.args()?.i("x", own.placeholder()?).j("y", columns_side()?);
            let mut panels = Panels {
                plan: planner.plan(planner.engine, &kernel.entries, &args)?,
                x: own,
                tiles: vec![(Reserved::new(planner, gpu, [height, lens[1]]), None)],
                count: lens[0].div_ceil(height),
                sum: all_products.then(|| Reserved::new(planner, gpu, vectors.shape)),
            };
            if !all_products {
                panels.keep(planner, blas);
            }
            if all_products || panels.tiles.len() == panels.count && planner.spare(Some(gpu)) > 0 {
                form = Some(Form::Panels(Box::new(panels)));
            } else {
                planner.reserved = before;
            }
        }
        let mut fuse = |transposed: bool| {
            let v = if transposed { &image } else { &vectors };
            let args =
                bind(parameters.args()?, [x.placeholder()?, columns_side()?, v.placeholder()?], transposed);
            Repeated::new(planner, &kernel.product(columns, transposed)?, &args, lens).map(Box::new)
        };
        let form = match form {
            Some(form) => form,
            None => Form::Fused(fuse(false)?, all_products.then(|| fuse(true)).transpose()?),
        };
        Ok(Self {
            blas: blas.clone(),
            watch: planner.watch.clone(),
            x,
            y,
            parameters,
            form,
            vectors,
            image,
            transposed,
        })
    }

    /// Spends what the budget leaves on keeping panels.
    pub fn keep(&mut self, planner: &mut Planner<'_>) {
        if let Form::Panels(panels) = &mut self.form {
            panels.keep(planner, &self.blas);
        }
    }

    pub fn storage(&self) -> Storage {
        match &self.form {
            Form::Linear(_) => Storage::Reassociated,
            Form::Panels(panels) if panels.tiles.len() == panels.count => Storage::Stored,
            Form::Panels(panels) if panels.tiles.len() > 1 => Storage::PartlyStored,
            Form::Panels(_) | Form::Fused(..) => Storage::Recomputed,
        }
    }

    /// Sends the points and the parameters, unless they are there.
    pub fn upload(&mut self) -> Result<()> {
        [&mut self.x].into_iter().chain(&mut self.y).try_for_each(Placed::upload)?;
        self.parameters.upload()
    }

    /// Replaces the image with K times the vectors.
    pub fn forward(&mut self) -> Result<()> {
        self.pass(true, None)
    }

    /// Replaces the vectors with `scale`·Kᵀ·u. `between` makes u in the image, from K times the vectors if it `starts_forward`.
    pub fn backward(&mut self, starts_forward: bool, between: Between<'_>, scale: f64) -> Result<()> {
        self.pass(starts_forward, Some((between, scale)))
    }

    fn pass(&mut self, is_forward: bool, backward: Option<(Between<'_>, f64)>) -> Result<()> {
        self.upload()?;
        let Self { blas, x, y, parameters, form, watch, .. } = self;
        let (y, vectors, image) = (y.as_ref().unwrap_or(x), self.vectors.view()?, self.image.view()?);
        let all = 0..image.shape[0];
        match form {
            Form::Fused(forward, transposed) => {
                let args = |v, transposed| {
                    Ok::<_, crate::base::Error>(bind(
                        parameters.args()?,
                        [x.operand()?, y.operand()?, v],
                        transposed,
                    ))
                };
                if is_forward {
                    forward.evaluate(&args(self.vectors.operand()?, false)?, self.image.destination()?)?;
                }
                let Some(((between, scale), transposed)) = backward.zip(transposed.as_mut()) else {
                    return Ok(());
                };
                between(all, image)?;
                transposed.evaluate(&args(self.image.operand()?, true)?, self.vectors.destination()?)?;
                blas.scale(vectors, scale, vectors)
            }
            Form::Linear(slopes) => {
                let (x, y, slopes) = (x.view()?, y.view()?, slopes.view()?);
                if is_forward {
                    blas.gemm(slopes, 1.0, [y.transposed(), vectors], 0.0)?;
                    blas.gemm(image, 1.0, [x, slopes], 0.0)?;
                }
                let Some((between, scale)) = backward else { return Ok(()) };
                between(all, image)?;
                blas.gemm(slopes, scale, [x.transposed(), image], 0.0)?;
                blas.gemm(vectors, 1.0, [y, slopes], 0.0)
            }
            Form::Panels(panels) => {
                let backward = backward.zip(panels.sum.as_ref().map(Reserved::view).transpose()?);
                for (number, rows) in pieces(all, panels.x.shape[0]).enumerate() {
                    watch.pulse()?;
                    let args = || Ok(parameters.args()?.j("y", y.operand()?));
                    let panel = panels.get(blas, number, x.view()?.rows(rows.clone()), args)?;
                    let own = image.rows(rows.clone());
                    if is_forward {
                        blas.gemm(own, 1.0, [panel, vectors], 0.0)?;
                    }
                    if let Some(((between, _), sum)) = backward {
                        between(rows, own)?;
                        blas.gemm(sum, 1.0, [panel.transposed(), own], if number == 0 { 0.0 } else { 1.0 })?;
                    }
                }
                backward.map_or(Ok(()), |((_, scale), sum)| blas.scale(vectors, scale, sum))
            }
        }
    }

    fn transposed(&mut self) -> &mut Transposed<T> {
        self.transposed.as_mut().expect("it was planned for all products")
    }

    pub fn forget_weights(&mut self) {
        self.transposed.iter_mut().for_each(|own| own.has_weights = false);
    }

    /// The diagonal of W, which is uploaded once. With none, it is all ones.
    pub fn weights(&mut self, weights: Option<&[T]>) -> Result<View> {
        let (own, Some(weights)) = (self.transposed(), weights) else { return Ok(View::ONES) };
        if !own.has_weights {
            own.weights.upload(weights)?;
        }
        own.has_weights = true;
        own.weights.view()
    }

    /// Uploads an array of the image's shape, which stays until the next one comes.
    pub fn give(&mut self, rows: &Points<'_, T>) -> Result<View> {
        self.transposed().given.gather(rows)
    }

    /// As [`KernelMatrix::run`](super::KernelMatrix::run), for vectors on the host.
    pub fn run(
        &mut self,
        product: Product<'_, T>,
        weights: Option<&[T]>,
        scale: f64,
        out: &mut [T],
    ) -> Result<()> {
        product.vectors().map(|v| self.vectors.upload(v)).transpose()?;
        let (given, sign) = match product {
            Product::Forward(_) => return self.forward().and_then(|()| self.image.download(out)),
            Product::Normal(_) => (None, 1.0),
            Product::Residual(_, u) => (Some(self.give(u)?), -1.0),
            Product::Transposed(u) | Product::Weighted(u) => (Some(self.give(u)?), 0.0),
        };
        let weights = self.weights(weights.filter(|_| !matches!(product, Product::Transposed(_))))?;
        let blas = self.blas.clone();
        let between = |rows: Range<usize>, image: View| {
            if let Some(given) = given {
                blas.axpby(image, (sign, image), (1.0, View::ONES, given.rows(rows.clone())))?;
            }
            blas.weigh(image, weights.rows(rows))
        };
        self.backward(product.vectors().is_some(), &between, scale)?;
        self.vectors.download(out)
    }

    /// Yᵀ·v, if the kernel is linear.
    pub fn collapse(&mut self, v: &[T]) -> Result<Option<Vec<T>>> {
        self.upload()?;
        let Form::Linear(slopes) = &self.form else { return Ok(None) };
        let (y, mut out) = (
            self.y.as_ref().unwrap_or(&self.x).view()?,
            vec![T::default(); slopes.shape[0] * slopes.shape[1]],
        );
        self.vectors.upload(v)?;
        self.blas.gemm(slopes.view()?, 1.0, [y.transposed(), self.vectors.view()?], 0.0)?;
        slopes.download(&mut out).map(|()| Some(out))
    }
}

impl<T: Float> Panels<T> {
    fn keep(&mut self, planner: &mut Planner<'_>, blas: &Blas) {
        let (shape, gpu) = (self.tiles[0].0.shape, blas.gpu());
        let affordable = planner.spare(Some(gpu)) / Memory::of::<T>(&shape).on_gpu(gpu).largest();
        let more = affordable.min(self.count - self.tiles.len());
        self.tiles.extend((0..more).map(|_| (Reserved::new(planner, gpu, shape), None)));
    }

    /// The panel of these points. `args` gives the kernel's other arrays.
    fn get<'k>(
        &mut self,
        blas: &Blas,
        number: usize,
        points: View,
        args: impl FnOnce() -> Result<Args<'k, T>>,
    ) -> Result<View> {
        let (place, len) = (number.min(self.tiles.len() - 1), points.shape[0]);
        let (tile, holds) = &mut self.tiles[place];
        if holds.take() != Some(number) {
            // The last point fills any rows to spare, so that one plan serves every panel.
            let (x, [height, width]) = (self.x.view()?, tile.shape);
            blas.copy(x.rows(0..len), points)?;
            blas.copy(x.rows(len..height), points.rows(len - 1..len))?;
            let out = Destination::on_device(tile.buffer()?.device(), &tile.shape, false)?;
            self.plan.run(&args()?.i("x", self.x.operand()?), out)?;
            self.plan.meter.add_pairs((len * width) as u64);
        }
        *holds = Some(number);
        Ok(tile.view()?.rows(0..len))
    }
}
