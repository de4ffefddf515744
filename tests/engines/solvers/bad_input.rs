//! What the solvers refuse, and in which words.

use keopsc::ndarray::{Array2, array};
use keopsc::solve::{Cloud, Estimator, Falkon, GaussianProcess, Kernel, Operator, Ridge, Sinkhorn};
use keopsc::{Engine, EngineKind, ErrorKind, Operand, Result};

use super::data;
use crate::support::{engine, settings};

fn interpreter() -> &'static Engine {
    engine(EngineKind::Interpreter)
}

#[track_caller]
fn assert_refused<R>(result: Result<R>, words: &str) {
    let Err(error) = result else { panic!("it was not refused with `{words}`") };
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error:?}");
}

fn fit(falkon: &Falkon, x: &Array2<f64>, y: &Array2<f64>, penalty: f64) -> Result<()> {
    falkon.plan(interpreter(), x, y)?.fit(penalty).map(drop)
}

#[test]
fn a_value_that_is_not_finite_is_named_by_its_row_and_column() {
    let ((x, y), kernel) = (data(30, 2), Kernel::gaussian(1.0));
    let spoiled = |array: &Array2<f64>, value: f64| {
        let mut array = array.clone();
        array[[17, 1]] = value;
        array
    };
    let (bad_x, bad_y, falkon) =
        (spoiled(&x, f64::NAN), spoiled(&y, f64::NEG_INFINITY), Falkon::new(kernel.clone()));
    let (in_x, in_y) = ("x has NaN in row 17, column 1", "y has -inf in row 17, column 1");
    assert_refused(fit(&falkon, &bad_x, &y, 1e-3), in_x);
    assert_refused(fit(&falkon, &x, &bad_y, 1e-3), in_y);
    let ridge = Ridge::new(kernel.clone());
    assert_refused(ridge.plan(interpreter(), &bad_x, &y).unwrap().fit(1.0), in_x);
    assert_refused(ridge.plan(interpreter(), &x, &bad_y).unwrap().fit(1.0), in_y);
    assert_refused(ridge.plan_cholesky(interpreter(), &bad_x).unwrap().factor(1.0), in_x);
    let factor = ridge.plan_cholesky(interpreter(), &x).unwrap().factor(1.0).unwrap();
    assert_refused(factor.solve(&bad_y), in_y);
    assert_refused(factor.fit(&y).unwrap().predict(interpreter(), &bad_x), in_x);
    assert_refused(Operator::new(interpreter(), &kernel, &bad_x, &x, 1), in_x);
    assert_refused(Sinkhorn::new(0.1).run(interpreter(), &Cloud::new(&bad_x), &Cloud::new(&x)), in_x);

    let huge = spoiled(&x, 1e300);
    let [huge, y] = [&huge, &y].map(|array| Operand::<f32>::converted(array.view()));
    assert_refused(falkon.plan(interpreter(), huge, y).unwrap().fit(1.0), "x has inf in row 17, column 1");
}

#[test]
fn too_many_centres_are_refused_with_the_bytes_before_any_work() {
    let nan = array![[f32::NAN]];
    let (x, y) = (nan.broadcast((1_000_000, 4)).unwrap(), nan.broadcast((1_000_000, 1)).unwrap());
    let budget = settings(EngineKind::Interpreter).memory(8 << 30).build().unwrap();
    let falkon = Falkon::new(Kernel::gaussian(1.0));
    assert_refused(falkon.clone().centers(256_000).plan(&budget, x, y), "256000 centres in f32 needs 262 GB");
    assert_refused(falkon.centers(1_000_000).plan(interpreter(), x, y), "needs 4.0 TB");
    assert_refused(Ridge::new(Kernel::linear()).plan_cholesky(interpreter(), x), "needs 2.0 TB");
}

#[test]
fn settings_and_shapes_are_checked() {
    let ((x, y), falkon) = (data(30, 2), Falkon::new(Kernel::gaussian(1.0)));
    assert_refused(fit(&falkon, &x, &data(29, 2).1, 1.0), "x has 30 rows, and y has 29");
    assert_refused(fit(&falkon, &Array2::zeros((0, 4)), &Array2::zeros((0, 1)), 1.0), "x has no rows");
    assert_refused(fit(&falkon, &Array2::zeros((30, 0)), &y, 1.0), "x has shape [30, 0]");
    assert_refused(fit(&falkon, &x, &y, -1.0), "the penalty must be finite and not negative");
    assert_refused(fit(&falkon.clone().jitter(f64::NAN), &x, &y, 1.0), "the jitter must be");
    assert_refused(fit(&falkon.clone().tolerance(-1.0), &x, &y, 1.0), "the tolerance must be");
    assert_refused(fit(&falkon.clone().centers(0), &x, &y, 1.0), "at least one centre");
    assert_refused(fit(&falkon.clone().center_rows([3, 30]), &x, &y, 1.0), "row 30 cannot be a centre");
    assert_refused(fit(&falkon.clone().logistic(), &x, &y, 1.0), "one column of labels, not 2");
    assert_refused(fit(&falkon.clone().logistic(), &x, &Array2::zeros((30, 1)), 1.0), "y has 0 in row 0");
    assert_refused(falkon.plan_weighted(interpreter(), &x, &y, &[1.0; 29]), "must have shape (30, 1)");
    assert_refused(
        falkon.plan_weighted(interpreter(), &x, &y, &[-2.0; 30]).unwrap().fit(1.0),
        "has -2 in row 0",
    );

    let mut plan = falkon.centers(1000).plan(interpreter(), &x, &y).unwrap();
    assert_eq!(plan.center_rows().len(), 30);
    assert_refused(
        plan.fit(1.0).unwrap().0.predict(interpreter(), &y),
        "fitted to points of 4 columns, and x has 2",
    );

    let mut operator = Operator::new(interpreter(), &Kernel::linear(), &x, &x, 1).unwrap();
    assert_refused(operator.apply(&y), "v has shape (30, 2), and must have shape (30, 1)");
    assert_refused(operator.block(0..31, 0..1, Array2::zeros((31, 1)).view_mut()), "no rows 0..31");
    assert_refused(
        operator.block(0..3, 0..1, Array2::zeros((1, 3)).view_mut()),
        "the block has shape (3, 1)",
    );
}

#[test]
fn kernels_are_checked() {
    let (x, y) = data(30, 2);
    let with = |kernel: Result<Kernel>| fit(&Falkon::new(kernel?), &x, &y, 1.0);
    assert_refused(with("gausian".parse()), "unknown kernel `gausian`");
    assert_refused(with("matern:2".parse()), "0.5, 1.5 and so on");
    assert_refused(with("ntk:deep".parse()), "`deep` is not a depth");
    assert_refused(with("Exp(-SqDist(x,y)/l)".parse()), "`l`");
    assert_refused(with("(I()==J())+(x|y)".parse()), "cannot use `I`");
    assert_refused(with("Extract(x*y,0,3)".parse()), "has dimension 3");
    assert_refused(with("TensorProd(x,y)".parse()), "a multiple of 4, not 2");
    assert_refused(
        with(Ok(Kernel::gaussian(1.0).param("sigma", &[1.0; 9]))),
        "`sigma` has 9 values, and the points have 4",
    );
    assert_refused(with(Ok(Kernel::gaussian(f64::NAN))), "`sigma` must hold finite");
    assert_refused(with(Ok(Kernel::gaussian(0.0))), "the kernel is NaN between rows 0 and 0");
    let indefinite = with("-Exp(-SqDist(x,y))".parse()).unwrap_err();
    assert!(indefinite.to_string().contains("not positive definite"), "{indefinite}");
}

#[test]
fn clouds_are_checked() {
    let (x, other) = data(3, 2);
    let run = |sinkhorn: Sinkhorn, y: Cloud<'_, f64>| sinkhorn.run(interpreter(), &Cloud::new(&x), &y);
    let sinkhorn = || Sinkhorn::new(0.1);
    assert_refused(run(Sinkhorn::new(0.0), Cloud::new(&x)), "the blur must be positive");
    assert_refused(run(sinkhorn().scaling(1.0), Cloud::new(&x)), "between 0 and 1");
    assert_refused(run(sinkhorn().scaling(1.0 - 1e-12), Cloud::new(&x)), "too many steps");
    assert_refused(run(sinkhorn(), Cloud::new(&other)), "x has 4 columns, and y has 2");
    assert_refused(run(sinkhorn(), Cloud::weighted(&x, &[0.0; 3])), "every weight of y is 0");
    assert_refused(run(sinkhorn(), Cloud::weighted(&x, &[1.0; 3])), "and those of y to 3");
    assert!(run(sinkhorn().reach(1.0), Cloud::weighted(&x, &[1.0; 3])).unwrap().value() > 0.0);
}

#[test]
fn estimators_and_processes_are_checked() {
    let ((x, y), kernel) = (data(30, 2), Kernel::gaussian(1.0));
    let estimator = Estimator::new(kernel.clone());
    assert_refused(estimator.clone().penalty(-1.0).plan(interpreter(), &x, &y), "the penalty must be");
    assert_refused(
        estimator.clone().center_points(y.view()).plan(interpreter(), &x, &y),
        "has 2 columns, and x has 4",
    );
    assert_refused(
        estimator.plan_weighted(interpreter(), &x, &y, &[0.0; 30]).unwrap().fit(),
        "every weight is 0",
    );
    let (model, _) = estimator.plan(interpreter(), &x, &y).unwrap().fit().unwrap();
    assert_refused(model.predict_std(interpreter(), &x), "not a Gaussian process");

    let process = || GaussianProcess::new(kernel.clone());
    let plan = |process: GaussianProcess| process.plan(interpreter(), &x, &y);
    assert_refused(plan(process().noise(&[1.0; 29])), "the noise has 29 values, and x has 30 rows");
    assert_refused(plan(process().noise(&[-1.0])), "the noise must be");
    assert_refused(plan(process().variance(0.0)), "the variance must be");
    assert_refused(
        plan(GaussianProcess::new(Kernel::formula("a*(x|y)").unwrap().start("a", &[0.0]))),
        "`a` cannot be learned from 0",
    );
    assert_refused(plan(process().neighbors(192)), "at most 191 neighbours");
    assert_refused(plan(GaussianProcess::new("TensorProd(x,y)".parse().unwrap())), "gives a number");
    assert_refused(
        process().plan_weighted(interpreter(), &x, &y, &[0.0; 30]).unwrap().fit(),
        "row 0 (counting from 0) is 0",
    );
    let indefinite = plan(GaussianProcess::new("-Exp(-SqDist(x,y))".parse().unwrap()).noise(&[0.0]))
        .unwrap()
        .fit()
        .unwrap_err();
    assert!(indefinite.to_string().contains("not positive definite"), "{indefinite}");
}
