//! The empirical NTK of a small convolutional network, from the factors of its layers.

use keopsc::ndarray::Array2;
use keopsc::solve::{Kernel, Operator};

use super::{empirical_kernel, load, matrix};
use crate::support::arrays::from_json;
use crate::support::{assert_close, engines};

#[test]
fn the_kernel_and_its_summed_first_layer_match() {
    let file = load("ntk_empirical.json");
    let (kernel, x) = empirical_kernel(&file["dense"], Some(&file["conv"]["e"]));
    let (features, tolerance) = (matrix(&file["first_layer_features"]), file["tolerance"].as_f64().unwrap());
    let by_point_and_output = from_json(&file["ntk"]).permuted_axes(vec![0, 2, 1, 3]);
    for (kind, engine) in engines() {
        let mut ntk = Array2::zeros((14, 14));
        Operator::new(engine, &kernel, &x, &x, 2).unwrap().block(0..7, 0..7, ntk.view_mut()).unwrap();
        assert_close(&ntk, &by_point_and_output.to_shape((14, 14)).unwrap(), tolerance, kind);

        let mut summed = Array2::zeros((7, 7));
        let mut linear = Operator::new(engine, &Kernel::linear(), &features, &features, 2).unwrap();
        linear.block(0..7, 0..7, summed.view_mut()).unwrap();
        assert_close(&summed, &matrix(&file["first_layer_summed"]), tolerance, kind);
    }
}
