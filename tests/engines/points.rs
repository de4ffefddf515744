//! Points as geometry code holds them, and errors as `main` prints them.

use keopsc::ndarray::{ArrayRef2, array};
use keopsc::{Args, Operand, Reduction};

#[test]
fn every_way_to_hold_points_gives_the_same_neighbours() {
    let (points, matrix) =
        (vec![[0.0_f32, 0.0], [3.0, 4.0], [6.0, 8.0]], array![[0.0_f32, 0.0], [3.0, 4.0], [6.0, 8.0]]);
    let reference: &ArrayRef2<f32> = &matrix;
    let forms: [Operand<'_, f32>; 3] = [(&points).into(), points.as_slice().into(), reference.into()];
    for form in forms {
        let found = keopsc::nearest(&[[6.0, 8.0], [0.0, 0.0]], form, 2).unwrap();
        assert_eq!(
            (found.indices, found.distances),
            (array![[2, 1], [0, 1]], array![[0.0, 5.0], [0.0, 5.0]])
        );
    }
    assert!(keopsc::nearest(&points, &points, 4).unwrap_err().to_string().contains("fewer than 4"));
}

#[test]
fn an_error_prints_its_place_and_its_help() {
    let error = Reduction::sum("x*Expo(x)").and_then(|sum| sum.run(&Args::new().i("x", &[1.0]))).unwrap_err();
    let printed = format!("{error:?}");
    assert!(
        printed.contains("\n    x*Expo(x)\n      ^^^^") && printed.contains("help: did you mean `Exp`"),
        "{printed}"
    );
}
