//! The kernel operator, however it keeps its matrix.

use keopsc::ndarray::{Array2, Axis, ShapeBuilder, array, s};
use keopsc::solve::{Kernel, Operator, Storage};
use keopsc::{Engine, EngineKind, Operand};

use super::{DIM, OUTPUTS, gaussian, with_room};
use crate::support::arrays::random;
use crate::support::{KINDS, assert_close, engine, settings};

/// Checks every product against the dense matrix, which has p rows and columns for each point.
#[track_caller]
fn check(engine: &Engine, kernel: &Kernel, [x, y]: [&Array2<f64>; 2], dense: &Array2<f64>) -> Storage {
    let p = dense.nrows() / x.nrows();
    let mut k = Operator::new(engine, kernel, x, y, p * OUTPUTS).unwrap();
    let context = format!("{} on {engine:?}", k.storage());
    let by_points =
        |vectors: &Array2<f64>| vectors.to_shape((vectors.nrows() / p, p * OUTPUTS)).unwrap().into_owned();
    let (v, u) = (random((dense.ncols(), OUTPUTS), 3), random((dense.nrows(), OUTPUTS), 4));
    assert_close(
        &k.apply_normal(&by_points(&v)).unwrap(),
        &by_points(&dense.t().dot(&dense.dot(&v))),
        1e-12,
        &context,
    );
    let passes = if k.costs().engine() == EngineKind::Cuda && x.ncols() < 16 { 2 } else { 1 };
    assert!(
        k.costs().pairs_evaluated() as usize <= passes * x.nrows() * y.nrows(),
        "too many pairs: {context}"
    );

    let weights = random(x.nrows(), 5).abs();
    k.set_weights(&weights).unwrap();
    let weighted =
        Array2::from_shape_fn(dense.dim(), |(row, column)| weights[row / p] * dense[[row, column]]);
    assert_close(
        &k.apply_normal(&by_points(&v)).unwrap(),
        &by_points(&dense.t().dot(&weighted.dot(&v))),
        1e-12,
        &context,
    );
    assert_eq!(
        k.costs().pairs_evaluated() == 0,
        matches!(k.storage(), Storage::Stored | Storage::Reassociated)
    );
    assert_close(&k.apply(&by_points(&v)).unwrap(), &by_points(&dense.dot(&v)), 1e-12, &context);
    assert_close(
        &k.apply_transposed(&by_points(&u)).unwrap(),
        &by_points(&dense.t().dot(&u)),
        1e-12,
        &context,
    );

    let (rows, columns) = (3..x.nrows() - 1, 2..y.nrows());
    let mut block = Array2::zeros((rows.len() * p, columns.len() * p).f());
    k.block(rows.clone(), columns, block.slice_mut(s![..;-1, ..])).unwrap();
    assert_close(
        &block.slice(s![..;-1, ..]),
        &dense.slice(s![3 * p..rows.end * p, 2 * p..]),
        1e-12,
        &context,
    );
    assert!(k.costs().peak_bytes() <= k.costs().planned_bytes(), "{:?}", k.costs());
    k.storage()
}

/// The smallest budget, as the refusal of a smaller one gives it.
fn smallest(kind: EngineKind, kernel: &Kernel, [x, y]: [&Array2<f64>; 2], columns: usize) -> usize {
    let error = Operator::new(&settings(kind).memory(1).build().unwrap(), kernel, x, y, columns).unwrap_err();
    let help = miette::Diagnostic::help(&error).unwrap().to_string();
    help.split(' ').find_map(|word| word.parse().ok()).unwrap()
}

#[test]
fn every_budget_from_the_smallest_gives_the_same_products() {
    let (x, y, kernel) = (random((301, DIM), 1), random((53, DIM), 2), Kernel::gaussian(0.8));
    let dense = gaussian(&x, &y, 0.8);
    for kind in KINDS {
        let least = smallest(kind, &kernel, [&x, &y], OUTPUTS);
        assert!(
            Operator::new(&settings(kind).memory(least - 1).build().unwrap(), &kernel, &x, &y, OUTPUTS)
                .is_err()
        );
        let storages = [least, least * 3 / 2, least * 4, 1 << 30]
            .map(|budget| check(&settings(kind).memory(budget).build().unwrap(), &kernel, [&x, &y], &dense));
        assert!(storages[0] != Storage::Stored && storages[3] == with_room(kind), "{storages:?} on {kind}");
    }
}

#[test]
fn a_linear_kernel_is_reassociated_however_it_is_written() {
    let (x, y) = (random((150, 20), 1), random((41, 20), 2));
    for kind in KINDS {
        let tight =
            settings(kind).memory(smallest(kind, &Kernel::linear(), [&x, &y], OUTPUTS)).build().unwrap();
        for (engine, text) in [(engine(kind), "linear"), (&tight, " ( x | y ) # the dot product")] {
            assert_eq!(
                check(engine, &text.parse().unwrap(), [&x, &y], &x.dot(&y.t())),
                Storage::Reassociated
            );
        }
    }
}

#[test]
fn a_matrix_valued_kernel_need_not_be_symmetric() {
    let (x, y) = (random((145, 2), 1), random((37, 2), 2));
    let kernel =
        Kernel::formula("k = Exp(-SqDist(x,y)); # a comment; with a semicolon\n k*TensorProd(x,y+s)")
            .unwrap();
    let (kernel, scalar) = (kernel.param("s", &[0.5, 2.0]), gaussian(&x, &y, 0.5f64.sqrt()));
    let dense = Array2::from_shape_fn((290, 74), |(row, column)| {
        scalar[[row / 2, column / 2]]
            * x[[row / 2, row % 2]]
            * (y[[column / 2, column % 2]] + [0.5, 2.0][column % 2])
    });
    for kind in KINDS {
        let tight = settings(kind).memory(smallest(kind, &kernel, [&x, &y], 2 * OUTPUTS)).build().unwrap();
        assert_eq!(check(engine(kind), &kernel, [&x, &y], &dense), with_room(kind));
        assert_ne!(check(&tight, &kernel, [&x, &y], &dense), Storage::Stored);
    }
}

#[test]
fn points_may_have_any_strides_and_float_type() {
    let (stored, y) = (random((2 * DIM, 60), 1).mapv(|value| value as f32), random((9, DIM).f(), 2));
    let x = stored.slice(s![..;2, ..;-1]).reversed_axes();
    let mut k =
        Operator::new(super::cpu(), &Kernel::gaussian(1.0), Operand::converted(x), &y, OUTPUTS).unwrap();
    let v = random((9, OUTPUTS).f(), 3);
    assert_close(&k.apply(&v).unwrap(), &gaussian(&x.mapv(f64::from), &y, 1.0).dot(&v), 1e-13, "strides");
}

#[test]
fn each_name_means_its_documented_formula() {
    let (x, y) = (array![[1.0, 2.0]], array![[4.0, 6.0]]);
    let (root_3, root_5) = (3f64.sqrt() * 2.5, 5f64.sqrt() * 2.5);
    for (name, expected) in [
        ("gaussian", f64::exp(-25.0 / 8.0)),
        ("laplacian", 0.0820849986238988),
        ("matern:0.5", 0.0820849986238988),
        ("matern:1.5", (1.0 + root_3) * (-root_3).exp()),
        ("Matern", (1.0 + root_5 + root_5 * root_5 / 3.0) * (-root_5).exp()),
        ("linear", 16.0),
        ("polynomial", 289.0),
        ("polynomial:3", 4913.0),
    ] {
        let kernel = name.parse::<Kernel>().unwrap();
        let kernel = if kernel.text().contains("sigma") { kernel.param("sigma", &[2.0]) } else { kernel };
        let found = Operator::new(engine(EngineKind::Interpreter), &kernel, &x, &y, 1)
            .unwrap()
            .apply(&[1.0])
            .unwrap();
        assert_close(&found.index_axis(Axis(0), 0), &array![expected], 1e-14, name);
    }
}
