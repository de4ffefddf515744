//! Arrays of another precision than the arithmetic.

use keopsc::half::{bf16, f16};
use keopsc::ndarray::s;
use keopsc::{Args, Operand};

use crate::support::arrays::{flat, gaussian, random};
use crate::support::assert_gives;
use crate::support::reductions::sum;

#[test]
fn half_precision_inputs_are_summed_in_single_precision() {
    let x = random((3, 37), 1).mapv(f16::from_f64);
    let y = random((600, 3), 2).mapv(bf16::from_f64);
    let b = random(300, 3);
    let (x, y) = (x.t(), y.slice(s![..;-2, ..]));
    let expected = gaussian(&x.mapv(f16::to_f64), &y.mapv(bf16::to_f64)).dot(&b);
    let args = Args::<f32>::new()
        .i("x", Operand::converted(x))
        .j("y", Operand::converted(y))
        .j("b", Operand::converted(b.view()));
    assert_gives(&sum("Exp(-SqDist(x,y))*b"), &args, &[&flat(&expected)], 2e-6);
}

#[test]
fn single_precision_inputs_widen_exactly() {
    let y = keopsc::ndarray::array![0.1f32, f32::MIN_POSITIVE];
    let args = Args::<f64>::new().i("x", Operand::converted(y.view()));
    assert_gives(&sum("x"), &args, &[&flat(&y.mapv(f64::from))], 0.0);
}
