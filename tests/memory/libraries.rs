//! Factors by cuSOLVER and cuBLAS, against the stand-in's mocks of those.

use std::ffi::{CString, c_char};

use keopsc::ndarray::Array2;
use keopsc::solve::{Costs, Estimator, Falkon, Kernel, Method, Ridge};
use keopsc::{Device, Engine, Float};

use crate::books::take_turn;
use crate::driver::stand_in;
use crate::jobs::on;
use crate::solvers::random;

const ROUTINES: [&str; 3] = ["trsm", "syrk", "potrf"];
/// More than one panel of a factor.
const SIZE: usize = 260;

/// The calls of a routine so far. After `right` more, its results are wrong.
fn calls(routine: &str, right: u64) -> u64 {
    let name = CString::new(routine).unwrap();
    // SAFETY: this is the function's signature, and the name ends in a null.
    unsafe {
        stand_in()
            .unwrap()
            .get::<unsafe extern "C" fn(*const c_char, u64) -> u64>(b"stand_in_library_calls")
            .unwrap()(name.as_ptr(), right)
    }
}

/// Has new engines load the mocks, for as long as it lives. The stand-in is open under the driver's name.
struct Mocks;

impl Mocks {
    fn set(library: &str) {
        // SAFETY: the tests of this binary take turns, and no other thread reads the environment meanwhile.
        ["KEOPSC_CUBLAS", "KEOPSC_CUSOLVER"]
            .into_iter()
            .for_each(|name| unsafe { std::env::set_var(name, library) });
    }

    fn load() -> Option<Self> {
        stand_in().map(|_| Self::set("libcuda.so.1")).map(|()| Self)
    }
}

impl Drop for Mocks {
    fn drop(&mut self) {
        Self::set("0");
    }
}

#[derive(Clone, Copy, Debug)]
enum Job {
    Cholesky,
    Direct,
    Iterative,
    /// With an intercept, and a kernel of low rank.
    Centred,
}

impl Job {
    /// Its predictions.
    fn run<T: Float>(self, engine: &Engine) -> (Array2<f64>, Costs) {
        let [x, y, weights] = [(4, 1), (2, 2), (1, 3)]
            .map(|(columns, seed)| random((300, columns), seed).abs().mapv(T::from_f64));
        let kernel = Kernel::gaussian(0.1);
        let falkon =
            Falkon::new(kernel.clone()).center_rows((0..SIZE).chain((size_of::<T>() == 8).then_some(5)));
        let (model, costs) = match self {
            Self::Cholesky => {
                let factor = Ridge::new(kernel).plan_cholesky(engine, &x).unwrap().factor(0.01).unwrap();
                (factor.fit(&y).unwrap(), factor.costs())
            }
            Self::Direct | Self::Iterative => {
                let falkon = if let Self::Direct = self {
                    falkon.method(Method::Direct)
                } else {
                    falkon.max_iterations(2)
                };
                let mut plan = falkon.plan_weighted(engine, &x, &y, &weights).unwrap();
                (plan.fit(1e-3).unwrap().0, plan.costs())
            }
            Self::Centred => {
                let estimator = Estimator::new("polynomial:2".parse().unwrap()).centers(SIZE).penalty(1e-3);
                let mut plan = estimator.method(Method::Direct).plan(engine, &x, &y).unwrap();
                (plan.fit().unwrap().0, plan.costs())
            }
        };
        (model.predict(&Engine::new(Device::Cpu).unwrap(), &x).unwrap().mapv(T::to_f64), costs)
    }

    /// Checks it on a new engine against the CPU, and gives the calls of each routine. One may go wrong after some calls.
    fn check<T: Float>(self, wrong: Option<(&str, u64)>) -> [u64; 3] {
        let right = |routine| wrong.filter(|(name, _)| *name == routine).map_or(u64::MAX, |(_, right)| right);
        let before = ROUTINES.map(|routine| calls(routine, right(routine)));
        let (found, costs) = self.run::<T>(&on(Device::Cuda(0)).build().unwrap());
        let (expected, _) = self.run::<T>(&Engine::new(Device::Cpu).unwrap());
        let error = (&found - &expected).abs().sum() / expected.abs().sum();
        assert!(
            error < if size_of::<T>() == 8 { 1e-10 } else { 1e-4 },
            "{self:?} with {wrong:?} is off by {error:e}"
        );
        assert!(costs.peak_bytes() <= costs.planned_bytes(), "{self:?}: {costs:?}");
        std::array::from_fn(|k| calls(ROUTINES[k], u64::MAX) - before[k])
    }
}

#[test]
fn right_results_pass_their_checks() {
    let _turn = take_turn();
    let Some(_mocks) = Mocks::load() else { return };
    // L and Lᵀ·W·L take two panels each, and the Gram matrix one. A triangle is checked both ways, and a product has four solves.
    for (job, expected) in
        [(Job::Cholesky, [0, 0, 1]), (Job::Direct, [1, 3, 1]), (Job::Iterative, [16, 4, 1])]
    {
        assert_eq!([job.check::<f32>(None), job.check::<f64>(None)], [expected; 2], "{job:?}");
    }
    // An estimator solves twice: to validate, and to fit.
    assert_eq!(Job::Centred.check::<f64>(None), [1, 2, 2]);
}

#[test]
fn a_wrong_result_ends_their_use_and_changes_no_answer() {
    let _turn = take_turn();
    let Some(_mocks) = Mocks::load() else { return };
    for (job, wrong, expected) in [
        (Job::Cholesky, ("potrf", 0), [0, 0, 1]),
        (Job::Direct, ("syrk", 0), [0, 2, 0]),
        (Job::Direct, ("syrk", 2), [1, 3, 0]),
        (Job::Direct, ("trsm", 0), [1, 2, 0]),
        (Job::Iterative, ("syrk", 3), [0, 4, 0]),
        (Job::Iterative, ("trsm", 3), [4, 4, 1]),
    ] {
        assert_eq!(job.check::<f32>(Some(wrong)), expected, "{job:?} with {wrong:?}");
    }
}

#[test]
fn a_library_that_does_not_load_leaves_the_factor_to_the_host() {
    let _turn = take_turn();
    let Some(_mocks) = Mocks::load() else { return };
    for library in ["0", "libm.so.6", "no-such-library.so"] {
        Mocks::set(library);
        assert_eq!(Job::Cholesky.check::<f64>(None), [0; 3]);
    }
}

#[test]
fn a_matrix_that_is_not_positive_definite_is_refused_as_on_the_host() {
    let _turn = take_turn();
    let Some(_mocks) = Mocks::load() else { return };
    let (x, kernel) = (random((SIZE, 4), 1), Kernel::formula("Sqrt(SqDist(x,y)+0.01)").unwrap());
    let [found, expected] = [Device::Cuda(0), Device::Cpu].map(|device| {
        let engine = on(device).build().unwrap();
        let factor = Ridge::new(kernel.clone()).plan_cholesky(&engine, &x).unwrap().factor(0.0).map(drop);
        let fit = Falkon::new(kernel.clone()).centers(SIZE).plan(&engine, &x, &x).unwrap().fit(1.0).map(drop);
        [factor, fit].map(|result| result.unwrap_err().to_string())
    });
    assert_eq!(found, expected);
}
