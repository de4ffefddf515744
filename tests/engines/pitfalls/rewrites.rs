//! Places where the faster way of compiling a formula would be the wrong one.

use keopsc::{Args, EngineKind, Reduce};

use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{assert_gives, engine};

#[test]
fn a_power_of_a_whole_number_is_exact_where_it_is_compared() {
    let (x, y) = ([3.0, 7.0, -5.0], [243.0, 16807.0, -3125.0]);
    assert_gives(&sum("x**5==y"), &Args::<f32>::new().i("x", &x).j("y", &y), &[&[1.0; 3]], 0.0);
}

#[test]
fn indices_have_a_gradient_of_zero() {
    let args = Args::<f64>::new().i("x", &[1.0, 2.0]).j("y", &[0.5, 3.0]).with("e", 1.0);
    assert_gives(&gradient(&reduce(Reduce::ArgMin, "Abs(x-y)"), &["x"]), &args, &[&[0.0; 2]], 0.0);
}

#[test]
fn a_kernel_that_would_take_minutes_to_compile_is_interpreted() {
    let series: Vec<f64> = (0..60).map(f64::from).collect();
    let warping = sum("SoftDTW_SqDist(x,y,0.001)").declare(["x=Vi(60)", "y=Vj(60)"]).unwrap();
    let args = Args::new().with("x", &series).with("y", &series);
    let mut plan = engine(EngineKind::Native).plan(&warping, &args).unwrap();
    assert_eq!(plan.engine(), EngineKind::Interpreter);
    assert_eq!(plan.run(&args).unwrap().remove(0).into_values().unwrap()[[0, 0]], 0.0);
}
