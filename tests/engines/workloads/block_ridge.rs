//! Regressions with 10×10 blocks that share one Cholesky factor: the predictions as if each candidate joined the
//! training set, with each label.

use keopsc::ndarray::{Array2, Array4, Axis, s};
use keopsc::solve::{Operator, Ridge};

use super::{empirical_kernel, load, matrix};
use crate::solvers::solve;
use crate::support::arrays::from_json;
use crate::support::{assert_close, engines};

const OUTPUTS: usize = 10;

#[test]
fn a_shared_factor_gives_the_predictions_of_fresh_fits() {
    let file = load("block_krr.json");
    let ((kernel, all), y) = (empirical_kernel(&file["dense"], None), matrix(&file["y"]));
    let [train, test, candidates] = ["train", "test", "candidates"]
        .map(|key| serde_json::from_value::<Vec<usize>>(file[key].clone()).unwrap());
    let [ridge, tolerance] = ["ridge", "tolerance"].map(|key| file[key].as_f64().unwrap());
    let (x, settings) = (all.select(Axis(0), &train), Ridge::new(kernel.clone()));
    let rows_of = |points: &[usize]| {
        points.iter().flat_map(|point| point * OUTPUTS..(point + 1) * OUTPUTS).collect::<Vec<_>>()
    };
    for (kind, engine) in engines() {
        let factor = settings.plan_cholesky(engine, &x).unwrap().factor(ridge).unwrap();
        let f = factor.fit(&y).unwrap().predict(engine, &all).unwrap();
        assert_close(&f.select(Axis(0), &test), &matrix(&file["prediction"]), tolerance, kind);

        let mut k = Array2::zeros((all.nrows() * OUTPUTS, all.nrows() * OUTPUTS));
        let mut operator = Operator::new(engine, &kernel, &all, &all, OUTPUTS).unwrap();
        operator.block(0..all.nrows(), 0..all.nrows(), k.view_mut()).unwrap();
        let mut lookahead = Array4::zeros((candidates.len(), OUTPUTS, test.len(), OUTPUTS));
        for (number, &candidate) in candidates.iter().enumerate() {
            let column = k.select(Axis(1), &rows_of(&[candidate]));
            let v = factor
                .solve(&column.select(Axis(0), &rows_of(&train)).to_shape((train.len(), 100)).unwrap())
                .unwrap();
            let left = column
                - k.select(Axis(1), &rows_of(&train))
                    .dot(&v.to_shape((train.len() * OUTPUTS, OUTPUTS)).unwrap());
            let schur = left.select(Axis(0), &rows_of(&[candidate])) + ridge * Array2::<f64>::eye(OUTPUTS);
            let surprises = Array2::<f64>::eye(OUTPUTS) - f.row(candidate).insert_axis(Axis(1));
            let changes = left.select(Axis(0), &rows_of(&test)).dot(&solve(&schur, &surprises));
            for (label, change) in changes.columns().into_iter().enumerate() {
                let updated = f.select(Axis(0), &test) + change.to_shape((test.len(), OUTPUTS)).unwrap();
                lookahead.slice_mut(s![number, label, .., ..]).assign(&updated);
            }
        }
        assert_close(&lookahead, &from_json(&file["lookahead"]), tolerance, kind);

        let (model, outcome) =
            settings.clone().rank(5).tolerance(1e-12).plan(engine, &x, &y).unwrap().fit(ridge).unwrap();
        assert_close(&model.predict(engine, &all).unwrap(), &f, tolerance, format!("{outcome} on {kind}"));
    }
}
