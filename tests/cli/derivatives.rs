//! `--grad`, `--cotangent` and `--tangent`.

use ndarray::array;

use crate::support::Sandbox;

/// a_i = 30 w x_i², whose derivative by x_i is 120 x_i.
const JOB: &str = "w*x*x*y --i x=1,2,3 --j y=10,20 --p w=2";

#[test]
fn gradients_come_in_the_order_asked() {
    let sandbox = Sandbox::new();
    for grad in ["--grad w --grad y --grad x", "--grad w,y,x", "--grad w y x"] {
        sandbox.run(&format!("{JOB} {grad}")).prints("420.0\n\n28.0\n28.0\n\n120.0\n240.0\n360.0\n");
    }
    sandbox.run("Var(0,1,0)**2 --i 0=1,2 --grad 0").prints("2.0\n4.0\n");
    sandbox.run("x**2 --var x=Vi(1) --i 0=1,2 --grad x").prints("2.0\n4.0\n");
    sandbox.run("x**2 --var x=Vi(1) --i x=1,2 --grad 0").prints("2.0\n4.0\n");
    sandbox.run("cotangent**2 --i cotangent=1,2 --grad cotangent").prints("2.0\n4.0\n");
}

#[test]
fn a_gradient_has_the_shape_that_its_array_was_given_in() {
    let sandbox = Sandbox::new();
    sandbox.save("x.npy", &[2], [1.0, 2.0]);
    sandbox.write("y.csv", "3\n4\n");
    sandbox.write("w.csv", "1,1\n");
    sandbox.save("s.npy", &[], [1.0]);
    sandbox.write("k.csv", "1,1\n1,1\n");
    let arrays = "--i x=x.npy --j y=y.csv --p w=w.csv --p s=s.npy --ij k=k.csv";
    sandbox.run(&format!("x*y*w*s*k {arrays} --grad x,y,w,s,k -o 0.npy 1.npy 2.npy 3.npy 4.npy")).prints("");
    assert_eq!(sandbox.load::<f64>("0.npy"), array![14.0, 14.0].into_dyn());
    assert_eq!(sandbox.load::<f64>("1.npy"), array![[6.0], [6.0]].into_dyn());
    assert_eq!(sandbox.load::<f64>("2.npy"), array![[21.0, 21.0]].into_dyn());
    assert_eq!(sandbox.load::<f64>("3.npy"), ndarray::arr0(42.0).into_dyn());
    assert_eq!(sandbox.load::<f64>("4.npy"), array![[6.0, 8.0], [12.0, 16.0]].into_dyn());
}

#[test]
fn a_cotangent_is_reshaped_where_that_leaves_no_doubt() {
    let sandbox = Sandbox::new();
    sandbox.write("row.csv", "-1,0,2\n");
    sandbox.write("column.csv", "-1\n0\n2\n");
    sandbox.save("vector.npy", &[3], [-1_f32, 0.0, 2.0]);
    sandbox.save("exact.npy", &[3, 1], [-1.0, 0.0, 2.0]);
    for source in ["-1,0,2", "row.csv", "column.csv", "vector.npy", "exact.npy"] {
        let outcome = sandbox.run(&format!("{JOB} --grad x --cotangent {source}"));
        assert_eq!(outcome.numbers(), [-120.0, 0.0, 720.0]);
    }
    sandbox.run(&format!("{JOB} --grad x --cotangent -0.5")).prints("-60.0\n-120.0\n-180.0\n");
}

#[test]
fn a_table_that_run_wrote_is_a_cotangent() {
    let sandbox = Sandbox::new();
    let job = "x*y --i x=1,2;3,4 --j y=1,10 --reduce None";
    sandbox.run(&format!("{job} -o e.csv")).prints("");
    sandbox.run(&format!("{job} --grad x --cotangent e.csv")).prints("101.0,202.0\n303.0,404.0\n");
}

#[test]
fn the_cotangent_applies_to_the_values_and_not_the_indices() {
    let outcome =
        Sandbox::new().run("x*y --i x=1,2 --j y=5,3,4 --reduce Min_ArgMin --grad y --cotangent 1,10");
    assert_eq!(outcome.numbers(), [0.0, 21.0, 0.0]);
}

#[test]
fn tangents_give_the_directional_derivative() {
    let sandbox = Sandbox::new();
    sandbox.write("u.csv", "1\n0\n-1\n");
    assert_eq!(sandbox.run(&format!("{JOB} --tangent x=u.csv")).numbers(), [120.0, 0.0, -360.0]);
    sandbox.run(&format!("{JOB} --tangent x=-1")).prints("-120.0\n-240.0\n-360.0\n");
    sandbox.run(&format!("{JOB} --tangent x=u.csv --tangent w=1")).prints("150.0\n120.0\n-90.0\n");
}

#[test]
fn wrong_shapes_are_refused_with_the_right_one() {
    let sandbox = Sandbox::new();
    sandbox.save("across.npy", &[1, 3], [1.0; 3]);
    for (options, message) in [
        ("--grad x --cotangent 1,2", "the cotangent has shape (2,), but must have shape (3, 1)"),
        ("--grad x --cotangent across.npy", "the cotangent has shape (1, 3), but must have shape (3, 1)"),
        ("--tangent y=1,2,3", "the tangent of `y` has shape (3,), but must have shape (2,)"),
    ] {
        sandbox.run(&format!("{JOB} {options}")).fails(2, &[message]);
    }
    // Four numbers could fill two rows of two in either order.
    sandbox.run("x --i x=1,2;3,4 --grad x --cotangent 1,2,3,4").fails(2, &["must have shape (2, 2)"]);
}

#[test]
fn unknown_variables_and_mixed_options_are_refused() {
    let sandbox = Sandbox::new();
    for (options, part) in [
        ("--grad z", "`z`"),
        ("--tangent z=1", "`z`"),
        ("--tangent x=1 --tangent x=2", "two tangents"),
        ("--cotangent 1", "--grad"),
        ("--grad x --tangent x=1", "cannot be used with"),
    ] {
        sandbox.run(&format!("{JOB} {options}")).fails(2, &[part]);
    }
    sandbox.keopsc("compile x --var x=Vi(1) --grad z").fails(2, &["`z`"]);
}
