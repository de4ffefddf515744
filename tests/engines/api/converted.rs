//! Arrays of another type than the arithmetic.

use keopsc::half::{bf16, f16};
use keopsc::ndarray::s;
use keopsc::{Args, Element, Operand};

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

#[test]
fn integers_masks_and_the_callers_own_types_are_read() {
    #[derive(Clone, Copy)]
    struct Quarters([u8; 3]);
    impl Element for Quarters {
        fn value(self) -> f64 {
            f64::from(self.0[1]) / 4.0
        }
    }
    let x = keopsc::ndarray::array![-3_i64, 1 << 40];
    let mask = keopsc::ndarray::array![[true, false], [true, true], [false, true]];
    let y = keopsc::ndarray::array![1, 2, 8].mapv(|quarters| Quarters([0, quarters, 0]));
    let args = Args::<f64>::new()
        .i("x", Operand::converted(x.view()))
        .j("y", Operand::converted(y.view()))
        .ij("m", Operand::converted(mask.t()));
    assert_gives(&sum("x*y*m"), &args, &[&[-2.25, 2.5 * 2_f64.powi(40)]], 0.0);
}
