//! Arguments and destinations of any layout.

use keopsc::ndarray::{Array2, Array3, ArrayView2, Axis, ShapeBuilder, array, aview1, s};
use keopsc::{Args, Destination, Float, Operand, Reduce};

use crate::support::arrays::{flat, gaussian, random};
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{KINDS, assert_close, assert_gives, is_full, plan, with_slow};

/// Views of one shape: row-major, column-major, with gaps, reversed, and with a stride of 0 on each axis.
fn layouts(store: &Array2<f64>, rows: usize, columns: usize) -> [ArrayView2<'_, f64>; 7] {
    let (all, shape) = (store.as_slice().unwrap(), (rows, columns));
    [
        ArrayView2::from_shape(shape, all).unwrap(),
        ArrayView2::from_shape(shape.f(), all).unwrap(),
        store.slice(s![1..1 + 2 * rows; 2, ..3 * columns; 3]),
        store.slice(s![..rows; -1, ..columns; -1]),
        store.slice(s![..2 * columns; -2, 5..5 + rows]).reversed_axes(),
        ArrayView2::from_shape(shape.strides((0, 1)), all).unwrap(),
        ArrayView2::from_shape(shape.strides((1, 0)), all).unwrap(),
    ]
}

#[test]
fn variables_and_cotangents_can_have_any_strides() {
    let store = random((220, 220), 1);
    let forward = sum("Exp(-SqDist(x*p,y))*w*b");
    let backward = gradient(&forward, &["b", "w"]);
    let shapes = [(37, 3), (70, 3), (70, 2), (37, 70), (37, 2), (3, 2)];
    let views = shapes.map(|(rows, columns)| layouts(&store, rows, columns));
    for turn in 0..7 {
        let [x, y, b, w, e, p] = std::array::from_fn(|number| views[number][(turn + number) % 7]);
        let (p, args) = (p.column(1), Args::new().i("x", x).j("y", y).j("b", b).ij("w", w));
        let (kernel, args) = (gaussian(&(&x * &p), &y), args.param("p", p));
        assert_gives(&forward, &args, &[&flat(&(&kernel * &w).dot(&b))], 1e-13);
        let (db, dw) = ((&kernel * &w).t().dot(&e), &kernel * &e.dot(&b.t()));
        assert_gives(&backward, &args.with("e", e), &[&flat(&db), &flat(&dw)], 1e-13);
    }
}

/// The same values with the axes stored in this order, the slowest first.
fn stored<T: Float>(values: &Array3<f64>, order: [usize; 3]) -> Array3<T> {
    let turned = values.mapv(T::from_f64).permuted_axes(order).as_standard_layout().into_owned();
    turned.permuted_axes(std::array::from_fn::<_, 3, _>(|axis| {
        order.iter().position(|&at| at == axis).unwrap()
    }))
}

#[test]
fn arrays_of_pairs_and_of_wide_points_are_read_and_written_in_every_order_of_their_axes() {
    fn check<T: Float>(dim: usize, tolerance: f64) {
        let (w, y) = (random((19, 67, dim), 1), random((1, 67, dim), 2));
        let (products, reduction) = (&w * &y, sum("w*y").and(reduce(Reduce::None, "w*y")).unwrap());
        for order in with_slow([[0, 1, 2], [1, 2, 0], [2, 0, 1]], [[0, 2, 1], [1, 0, 2], [2, 1, 0]]) {
            let (same, doubles, y) =
                (stored::<T>(&w, order), stored::<f64>(&w, order), stored::<T>(&y, order));
            for (kind, converts) in KINDS.into_iter().zip([order[0] == 0, order[0] == 1, false]) {
                let args = Args::new().j("y", y.index_axis(Axis(0), 0));
                let args = if converts {
                    args.ij("w", Operand::converted(doubles.view()))
                } else {
                    args.ij("w", &same)
                };
                let mut sums = stored::<T>(&Array3::zeros((19, 1, dim)), order);
                let mut pairs = stored::<T>(&Array3::zeros(w.dim()), order);
                let outputs = &mut [sums.index_axis_mut(Axis(1), 0).into(), (&mut pairs).into()];
                plan(kind, &reduction, &args).run_into_all(&args, outputs).unwrap();
                let context = format!("{dim} components in the order {order:?} on {kind}");
                let expected = products.sum_axis(Axis(1)).insert_axis(Axis(1));
                assert_close(&sums.mapv(T::to_f64), &expected, tolerance, &context);
                assert_close(&pairs.mapv(T::to_f64), &products, tolerance, &context);
            }
        }
    }
    with_slow([1, 3, 66], [5]).into_iter().for_each(|dim| check::<f32>(dim, 1e-6));
    if is_full() {
        check::<f64>(66, 1e-14);
    }
}

#[test]
fn batch_axes_can_have_any_strides() {
    let (store, y) = (random((5, 2, 4, 3), 1), random((6, 2), 2));
    let x = store.slice(s![.., .., ..;-1, ..]).permuted_axes([3, 2, 0, 1]);
    let expected = (&x * &y.sum_axis(Axis(0))).sum_axis(Axis(3));
    let args = Args::new().i("x", x).j("y", y.broadcast((4, 6, 2)).unwrap());
    assert_gives(&sum("(x|y)"), &args, &[&flat(&expected)], 1e-14);
}

#[test]
fn a_slice_holds_row_after_row_of_a_declared_variable() {
    let product = sum("(x|y)").declare(["x=Vi(2)", "y=Vj(2)"]).unwrap();
    let (x, y) = (vec![1f32, 2.0, 3.0, 4.0, 5.0, 6.0], [1.0, 0.0, 0.0, 10.0]);
    assert_gives(&product, &Args::new().with("x", &x).with("y", &y[..]), &[&[21.0, 43.0, 65.0]], 0.0);
}

#[test]
fn a_destination_of_any_strides_is_filled_and_nothing_else_is() {
    let (x, y, b) = (random((37, 3), 1), random((70, 3), 2), random((70, 2), 3));
    let (args, expected) = (Args::new().i("x", &x).j("y", &y).j("b", &b), gaussian(&x, &y).dot(&b));
    let parts = [s![..37, ..2], s![1..75; 2, 3..9; 3], s![..37; -1, 4..6; -1], s![3..5; -1, 2..39]];
    for kind in KINDS {
        let mut plan = plan(kind, &sum("Exp(-SqDist(x,y))*b"), &args);
        for part in parts {
            let mut store = Array2::from_elem((80, 40), f64::NAN);
            let mut view = store.slice_mut(part);
            if view.nrows() == 2 {
                view.swap_axes(0, 1);
            }
            plan.run_into(&args, &mut view).unwrap();
            assert_close(&view, &expected, 1e-13, kind);
            assert_eq!(store.iter().filter(|entry| !entry.is_nan()).count(), 74, "{kind}");
        }
        let mut entries = vec![f64::NAN; 74];
        plan.run_into(&args, &mut entries[..]).unwrap();
        assert_close(&aview1(&entries), &expected.flatten(), 1e-13, kind);
    }
}

#[test]
fn values_and_indices_go_to_their_own_destinations() {
    let (x, y) = (array![[1.0, -1.0]], array![[3.0, 3.0], [1.0, 1.0], [2.0, 2.0]]);
    let args = Args::new().i("x", &x).j("y", &y);
    for kind in KINDS {
        let (mut values, mut indices) = (Array3::zeros((1, 2, 2).f()), Array3::from_elem((1, 4, 2), 9));
        let every_other = Destination::indices(indices.slice_mut(s![.., ..;-2, ..]));
        let mut plan = plan(kind, &reduce(Reduce::KMinArgKMin(2), "x*y"), &args);
        plan.run_into_all(&args, &mut [(&mut values).into(), every_other]).unwrap();
        assert_eq!(values, array![[[1.0, -3.0], [2.0, -2.0]]], "{kind}");
        assert_eq!(indices, array![[[9, 9], [2, 2], [9, 9], [1, 0]]], "{kind}");
    }
}

#[test]
fn rows_outside_every_range_are_overwritten_too() {
    let args = Args::new().i("x", &[1.0, 2.0, 3.0]).j("y", &[5.0, 7.0]).ranges(&[[1, 2, 0, 2]]);
    for kind in KINDS {
        let mut sums = [f64::NAN; 3];
        plan(kind, &sum("x*y"), &args).run_into(&args, &mut sums[..]).unwrap();
        assert_eq!(sums, [0.0, 24.0, 0.0], "{kind}");
    }
}

#[test]
fn the_default_engine_needs_no_setting() {
    // The driver is chosen once for the process, so the stand-in must be open by then.
    crate::support::stand_in();
    let (square, args) = (sum("Square(x-y)"), Args::new().i("x", &[1.0, 2.0]).j("y", &[0.0, 4.0]));
    assert_eq!(square.run(&args).unwrap(), array![[10.0], [8.0]].into_dyn());
    let [dx, dy] = square.vjp(["x", "y"], &args, &[1.0, 10.0]).unwrap();
    assert_eq!((dx, dy), (array![-4.0, 0.0].into_dyn(), array![-42.0, 46.0].into_dyn()));
    assert_eq!(square.jvp([("y", &[1.0, 0.0])], &args).unwrap(), array![[-2.0], [-4.0]].into_dyn());
}
