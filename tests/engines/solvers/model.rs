//! The model file, and predictions.

use std::ops::ControlFlow;

use keopsc::ndarray::{Array2, ShapeBuilder, array};
use keopsc::solve::{AnyModel, Falkon, Kernel, Model, Ridge};
use keopsc::{EngineKind, ErrorKind};

use super::{DIM, cpu, data, gaussian, single, solve};
use crate::support::arrays::random;
use crate::support::{KINDS, assert_close, engine, settings};

fn sample() -> Vec<u8> {
    std::fs::read("tests/data/model_v1.keopsc").unwrap()
}

fn bytes_of(model: &Model<'_, impl keopsc::Float>) -> Vec<u8> {
    let mut bytes = Vec::new();
    model.write_to(&mut bytes).unwrap();
    bytes
}

fn refusal(bytes: &[u8]) -> String {
    let error = AnyModel::read_from(bytes).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input);
    error.to_string()
}

#[test]
fn the_sample_of_version_1_predicts_as_it_did() {
    let Ok(AnyModel::F64(model)) = AnyModel::read_from(&sample()[..]) else { panic!("it is in f64") };
    assert_eq!(model.kernel(), &Kernel::gaussian(0.5));
    let (centres, x) = (array![[0.0, 0.0], [1.0, 0.0], [0.0, 2.0]], array![[0.25, 0.0], [1.0, 0.5]]);
    let expected = gaussian(&x, &centres, 0.5).dot(&array![[1.0, -0.5], [-0.25, 2.0], [0.125, 0.0]]);
    let found = model.predict(engine(EngineKind::Interpreter), &x).unwrap();
    assert_close(&found, &expected, 1e-14, "the sample");
    assert_eq!([0, 1].map(|row| model.class_of(found.row(row)).unwrap()), ["coat", "café \"au lait\""]);
    let Ok(AnyModel::F64(again)) = AnyModel::read_from(&bytes_of(&model)[..]) else { panic!("it is in f64") };
    assert_eq!(again.predict(engine(EngineKind::Interpreter), &x).unwrap(), found);
}

/// Each sample of version 2 has the centres (1, 10) and (3, 30), and the Gaussian kernel.
fn version_2(name: &str) -> (Vec<u8>, AnyModel) {
    let bytes = std::fs::read(format!("tests/data/model_v2_{name}.keopsc")).unwrap();
    let model = AnyModel::read_from(&bytes[..]).unwrap();
    (bytes, model)
}

#[test]
fn the_samples_of_version_2_are_read_and_written_as_they_are() {
    let (engine, centres, x) =
        (engine(EngineKind::Interpreter), array![[1.0, 10.0], [3.0, 30.0]], array![[1.5, 12.0], [4.0, 20.0]]);
    let (bytes, AnyModel::F64(model)) = version_2("scaled") else { panic!("it is in f64") };
    let scaled = |x: &Array2<f64>| (x - &array![2.0, 20.0]) / array![1.0, 10.0];
    let expected = gaussian(&scaled(&x), &scaled(&centres), 2.0).dot(&model.coefficients()) + 6.0;
    assert_close(&model.predict(engine, &x).unwrap(), &expected, 1e-14, "scaled");
    assert_eq!(
        (model.features(), model.targets()),
        (&["länge".to_owned(), "mass, g".to_owned()][..], &["y".to_owned()][..])
    );
    assert!(model.coefficients()[[1, 0]] > 0.5 && bytes_of(&model) == bytes);

    let (bytes, AnyModel::F32(model)) = version_2("process") else { panic!("it is in f32") };
    let (system, cross) = (
        3.0 * gaussian(&centres, &centres, 20.0) + array![[0.5, 0.0], [0.0, 0.25]],
        3.0 * gaussian(&centres, &x, 20.0),
    );
    let means = cross.t().dot(&solve(&system, &array![[-1.0], [1.0]])) + 6.0;
    let variances = 3.0 - &cross.t().dot(&solve(&system, &cross)).diag();
    assert_close(&model.predict(engine, &single(&x)).unwrap().mapv(f64::from), &means, 1e-7, "the means");
    assert_close(
        &model.predict_std(engine, &single(&x)).unwrap().column(0).mapv(f64::from),
        &variances.sqrt(),
        1e-7,
        "the deviations",
    );
    assert_eq!(bytes_of(&model), bytes);
}

#[test]
fn any_changed_or_missing_byte_is_refused() {
    let bytes = sample();
    for place in 0..bytes.len() {
        assert!(refusal(&bytes[..place]).contains("cut short"), "{}", refusal(&bytes[..place]));
        for bit in [1, 4, 128] {
            let mut changed = bytes.clone();
            changed[place] ^= bit;
            let message = refusal(&changed);
            assert!(message.contains("damaged") || (8..12).contains(&place), "{message}");
        }
    }
    assert!(refusal(&[&bytes[..], b"\n"].concat()).contains("other bytes follow"));
    assert!(refusal(b"\x93NUMPY\x01\x00").contains("not a keopsc model"));
    let newer = [&bytes[..8], &[3, 0, 0, 0], &bytes[12..]].concat();
    assert_eq!(refusal(&newer), "the model file has format version 3, which is newer than this keopsc's 2");
}

#[test]
fn a_saved_model_predicts_the_same_bits_and_replaces_the_old_file() {
    let ((x, y), folder) = (data(60, 2), tempfile::tempdir().unwrap());
    let (x, y, path) =
        (x.mapv(|value| value as f32), y.mapv(|value| value as f32), folder.path().join("model"));
    let cauchy = Kernel::formula("d = SqDist(x/s,y/s); # scaled\n1/(1+d)")
        .unwrap()
        .param("s", &[0.1 + 0.2, 1.0, 2.0, 1e-1]);
    for kernel in [cauchy, Kernel::linear()] {
        let (model, _) =
            Falkon::new(kernel.clone()).centers(15).plan(cpu(), &x, &y).unwrap().fit(1e-3).unwrap();
        model.save(&path).unwrap();
        let Ok(AnyModel::F32(loaded)) = AnyModel::load(&path) else { panic!("it is in f32") };
        assert_eq!(
            (loaded.kernel(), loaded.coefficients(), loaded.classes()),
            (&kernel, model.coefficients(), &[][..])
        );
        assert_eq!(loaded.predict(cpu(), &x).unwrap(), model.predict(cpu(), &x).unwrap());
        assert_eq!(bytes_of(&model.into_owned().unwrap()), std::fs::read(&path).unwrap());

        assert!(loaded.save(path.join("within")).unwrap_err().to_string().contains("cannot write"));
        assert!(loaded.save(folder.path()).is_err());
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    }
    assert!(
        AnyModel::load(folder.path().join("absent")).unwrap_err().to_string().contains("absent: cannot read")
    );
}

#[test]
fn centres_that_do_not_fit_the_budget_are_read_in_tiles() {
    let (x, y) = data(900, 2);
    let (model, _) = Falkon::new(Kernel::gaussian(0.3))
        .centers(190)
        .max_iterations(1)
        .plan(cpu(), &x, &y)
        .unwrap()
        .fit(1.0)
        .unwrap();
    let test = random((37, DIM), 5);
    let expected = model.predict(cpu(), &test).unwrap();
    for kind in KINDS {
        let mut found = Array2::zeros(expected.dim().f());
        let engine = settings(kind).memory(60_000).build().unwrap();
        let costs =
            model.predict_into(&engine, &test, found.view_mut(), |_| ControlFlow::Continue(())).unwrap();
        assert!(costs.peak_bytes() <= costs.planned_bytes() && costs.planned_bytes() <= 60_000, "{costs:?}");
        assert_close(&found, &expected, 1e-13, kind);
        assert_eq!(model.predict(&engine, &Array2::zeros((0, DIM))).unwrap().dim(), (0, 2));
    }
}

#[test]
fn one_output_can_tell_two_classes_apart() {
    let engine = engine(EngineKind::Interpreter);
    let (model, _) =
        Ridge::new(Kernel::gaussian(1.0)).plan(engine, &[0.0, 3.0], &[-1.0, 1.0]).unwrap().fit(0.1).unwrap();
    assert!(model.clone().with_classes(vec![String::new(); 3]).is_err());
    let model = model.with_classes(vec!["no".into(), "yes".into()]).unwrap();
    let found = model.predict(engine, &[0.5, 2.5]).unwrap();
    assert_eq!([0, 1].map(|row| model.class_of(found.row(row))), [Some("no"), Some("yes")]);
}
