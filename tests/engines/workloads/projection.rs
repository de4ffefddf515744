//! The Jacobian of a variable-projection residual, by the inducing points u and the lengthscale l.
//!
//! With A = [K; σI], c minimises |[y; 0] - A c|, and r is the residual. A parameter that changes K by dK has the
//! column -[E; 0] - A Z, where E = dK c and AᵀA Z = dKᵀ r - Kᵀ E.

use keopsc::ndarray::{self, Array2, ArrayViewMut3, ShapeBuilder, concatenate, s};
use keopsc::{Args, Axis, Reduce, Reduction};

use super::load;
use crate::solvers::solve;
use crate::support::arrays::from_json;
use crate::support::reductions::{reduce, sum};
use crate::support::{KINDS, assert_close, plan, run};

#[test]
fn the_jacobian_is_written_straight_into_its_matrix() {
    let file = load("varpro_jacobian.json");
    let [x, y, u] = ["x", "y", "u"].map(|name| from_json(&file[name]));
    let [l, scale, sigma, tolerance] =
        ["l", "s", "sigma", "tolerance"].map(|name| file[name].as_f64().unwrap());
    let (n, m, d) = (x.shape()[0], u.shape()[0], u.shape()[1]);
    let (y, last) = (y.into_shape_with_order((n, 1)).unwrap(), m * d);
    let base = Args::new().i("x", &x).j("u", &u).param("l", l).param("s", scale);
    let of_kernel = |result: &str| format!("K = s*Exp(-SqDist(x,u)/(2*Square(l))); {result}");
    let (over_j, over_i) = (|result| sum(&of_kernel(result)), |result| sum(&of_kernel(result)).over(Axis::I));
    for kind in KINDS {
        let matrix = |reduction: Reduction, args: &Args<'_, f64>| {
            let values = run(kind, &reduction, args);
            let (rows, len) = (values.shape()[0], values.len());
            values.into_shape_with_order((rows, len / rows)).unwrap()
        };
        let kernel = matrix(reduce(Reduce::None, &of_kernel("K")), &base);
        let normal = kernel.t().dot(&kernel) + sigma * sigma * Array2::<f64>::eye(m);
        let c = solve(&normal, &kernel.t().dot(&y));
        let r = &y - &kernel.dot(&c);
        let residual = concatenate![ndarray::Axis(0), r, -sigma * &c];
        assert_close(&residual.column(0), &from_json(&file["residual"]), tolerance, kind);

        // E goes where the Jacobian will be: each row's first m·d entries, seen as m points, and then its last.
        let mut jacobian = Array2::from_elem((n + m, last + 1), f64::NAN);
        let args = base.clone().j("c", &c).i("r", &r);
        let by_points = (n, m, d).strides((last + 1, d, 1));
        let by_points = ArrayViewMut3::from_shape(by_points, jacobian.as_slice_mut().unwrap()).unwrap();
        plan(kind, &reduce(Reduce::None, &of_kernel("Grad(K,u,c)")), &args)
            .run_into(&args, by_points)
            .unwrap();
        let (rest_of_rows, ridge_rows) = (jacobian.slice(s![.., last]), jacobian.slice(s![n.., ..]));
        assert!(
            rest_of_rows.iter().chain(ridge_rows).all(|entry| entry.is_nan()),
            "{kind} wrote outside the view"
        );
        plan(kind, &over_j("Grad(K,l,c)"), &args).run_into(&args, jacobian.slice_mut(s![..n, last])).unwrap();

        let mut right = -matrix(over_i("K*E"), &base.clone().i("E", jacobian.slice(s![..n, ..])));
        for (j, slopes) in matrix(over_i("Concat(Grad(K,u,r),Grad(K,l,r))"), &args).outer_iter().enumerate() {
            right.slice_mut(s![j, j * d..(j + 1) * d]).scaled_add(1.0, &slopes.slice(s![..d]));
            right[[j, last]] += slopes[d];
        }
        let z = solve(&normal, &right);
        let change = matrix(over_j("K*Z"), &base.clone().j("Z", &z));
        jacobian.slice_mut(s![..n, ..]).zip_mut_with(&change, |entry, change| *entry = -*entry - change);
        jacobian.slice_mut(s![n.., ..]).assign(&(-sigma * &z));
        assert_close(&jacobian, &from_json(&file["jacobian"]), tolerance, kind);
    }
}
