//! Formulas that are refused, before anything is compiled.

use keopsc::{Args, Error, Reduce, Reduction, Result};
use miette::Diagnostic;

use super::refused;
use crate::support::assert_gives;
use crate::support::reductions::sum;

/// The shapes of a reduction of x and y of dimension 3, b of dimension 2, and a scalar s.
fn shapes(reduction: Result<Reduction>) -> Result<Vec<Vec<usize>>> {
    let args = Args::new().with("x", &[0.0; 3]).with("y", &[0.0; 3]).with("b", &[0.0; 2]).with("s", 1.0);
    reduction?.declare(["x=Vi(3)", "y=Vj(3)", "b=Vj(2)", "s=Pm(1)"])?.output_shapes(&args)
}

/// The parts of the formula that an error points at.
fn places(error: &Error) -> Vec<String> {
    let labels = error.labels().into_iter().flatten();
    let text = |label: miette::LabeledSpan| {
        let contents = error.source_code().unwrap().read_span(label.inner(), 0, 0).unwrap();
        String::from_utf8_lossy(&contents.data()[..label.len()]).into_owned()
    };
    labels.map(text).collect()
}

#[track_caller]
fn check(formula: &str, words: &[&str], place: &str) {
    let places = places(&refused(shapes(Reduction::sum(formula)), words));
    assert!(places.iter().any(|found| found.starts_with(place)), "`{formula:.80}` has the places {places:?}");
}

#[test]
fn a_syntax_error_points_at_its_place() {
    check("Exp(-SqDist(x,y)*b", &["never closed"], "(");
    check("x^2", &["`^`", "**"], "^");
    check("2x", &["2*x"], "x");
    check("x+*y", &["expected", "`*`"], "*");
    check("x<y<s", &["chain"], "<");
    check("x−y", &["U+2212"], "−");
    check("1e999*x", &["too large"], "1e999");
    refused(Reduction::sum(" # nothing"), &["empty"]);
}

#[test]
fn an_unknown_name_gets_a_suggestion() {
    check("Exp(-SqDst(x,y))", &["`SqDst`", "`SqDist`"], "SqDst");
    check("exp(x)", &["`exp`", "`Exp`"], "exp");
    check("radius = Norm2(x-y); Exp(-radios)", &["`radios`", "`radius`"], "radios");
    check("x*weights", &["`weights`", "missing"], "weights");
    refused(Reduce::from_name("ArgKMn", Some(2)), &["`ArgKMn`", "`ArgKMin`"]);
}

#[test]
fn dimensions_that_do_not_fit_are_named() {
    check("Exp(x)*b", &["3", "2"], "Exp(x)");
    check("SqDist(x,b)", &["3", "2"], "b");
    check("MatVecMult(x,b)", &["3", "2"], "x");
    check("ComplexMult(x,y)", &["`ComplexMult`", "even"], "x");
    check("Grad(x*y,x,b)", &["3", "2"], "b");
    refused(shapes(Reduction::weighted(Reduce::LogSumExp, "x", "b")), &["weight", "3", "2"]);
}

#[test]
fn a_wrong_number_of_arguments_is_named() {
    check("Exp(x,y)", &["`Exp`", "1", "not 2"], "Exp");
    check("SqDist(x)", &["`SqDist`", "2", "not 1"], "SqDist");
    check("Grad(x*y,x)", &["`Grad`", "3", "not 2"], "Grad");
    check("Concat(x,y,b)", &["`Concat`", "not 3"], "Concat");
    check("I(x)", &["`I`", "not 1"], "I");
}

#[test]
fn a_bad_literal_is_named_with_the_range_that_works() {
    check("Elem(x,3)", &["0 to 2", "3"], "3");
    check("Elem(x,-1)", &["0 to 2", "-1"], "-1");
    check("Elem(x,0.5)", &["whole number"], "0.5");
    check("Elem(x,s)", &["whole number"], "s");
    check("Extract(x,2,2)", &["2"], "2");
    check("OneHot(s,0)", &["from 1"], "0");
    check("TensorDot(x,y,[3],[3],[1],[0])", &["axis 1"], "[1]");
    check("x/0", &["zero"], "0");
    check("Grad(x*y,x*y,x)", &["variable"], "x*y");
    check("TraceOperator(x*Exp(x),x)", &["linear"], "x*Exp(x)");
}

#[test]
fn a_dimension_past_the_limit_is_refused() {
    const LIMIT: &str = "16777216";
    check("SumT(s,16777217)", &[LIMIT], "16777217");
    check("Zero(99999999999999999999999)", &[LIMIT], "9999");
    check("v = SumT(s,16777216); Concat(v,v)", &["33554432", LIMIT], "Concat");
    check("v = SumT(s,16777216); TensorProd(v,v)", &[LIMIT], "TensorProd");
    check("TensorDot(x,y,[4294967296,3],[3],[],[])", &[LIMIT], "4294967296");
    check("TensorDot(x,y,[16777216,16777216,16777216,3],[3],[],[])", &["shape"], "[16777216");
    refused(sum("x").declare(["x=Vi(16777217)"]), &["`x`", LIMIT]);
    refused(sum("x").declare(["x=Vi(99999999999999999999999)"]), &["too large"]);
    refused(Reduction::sum("Var(0,1000000000000,0)"), &[LIMIT]);
}

#[test]
fn k_must_be_positive_bounded_and_wanted() {
    refused(Reduction::new(Reduce::KMin(0), "x"), &["K", "at least 1"]);
    for k in [1 << 23, 1 << 40, usize::MAX] {
        refused(shapes(Reduction::new(Reduce::ArgKMax(k), "x*y")), &["`ArgKMax`", "limit"]);
    }
    refused(Reduce::from_name("KMin", None), &["needs K"]);
    refused(Reduce::from_name("Sum", Some(3)), &["no K"]);
}

#[test]
fn a_weight_goes_only_with_the_exponential_reductions() {
    refused(Reduction::new(Reduce::SumSoftMaxWeight, "x"), &["needs a weight"]);
    refused(Reduction::weighted(Reduce::Min, "x", "b"), &["no weight"]);
}

#[test]
fn bad_declarations_are_refused() {
    refused(sum("x").declare(["x=Vi(3)", "x=Vj(3)"]), &["`x`", "twice"]);
    refused(sum("x").declare(["x=Vi(0)"]), &["dimension 0"]);
    refused(sum("x").declare(["x=Vx(3)"]), &["`Vi`"]);
    refused(Reduction::sum("Var(0,3,0)*Var(0,2,0)"), &["argument 0", "twice"]);
}

#[test]
fn a_derivative_needs_a_known_variable_and_its_cotangents() {
    let gradient = |reduction: Reduction, by: &str, e: &str| {
        let args = Args::new().i("points", &[0.0]).j("y", &[0.0]).with("e", 1.0);
        reduction.gradient([by], e)?.output_shapes(&args)
    };
    refused(gradient(sum("points*y"), "pionts", "e"), &["`pionts`", "`points`"]);
    refused(gradient(sum("r = points*y; r"), "r", "e"), &["`r`", "not a variable"]);
    refused(gradient(sum("y").and(sum("points")).unwrap(), "y", "e"), &["2 outputs", "1 cotangent"]);
    refused(sum("y").gradient([""; 0], "e"), &["at least one"]);
}

#[test]
fn nesting_past_the_limit_is_refused() {
    for opener in ["(", "Exp(", "-(", "["] {
        refused(Reduction::sum(&(opener.repeat(100_000) + "x")), &["nested", "1000"]);
    }
}

#[test]
fn deep_formulas_within_the_limits_are_right() {
    let args = Args::new().i("x", &[2.0]).j("y", &[3.0]);
    let nested = format!("{}x{}", "(y-".repeat(999), ")".repeat(999));
    assert_gives(&sum(&nested), &args, &[&[1.0]], 0.0);
    assert_gives(&sum(&("-".repeat(200_001) + "x*y")), &args, &[&[-6.0]], 0.0);
    // Written without names, this would have 2^200 terms.
    let doubling: String = (0..200).map(|k| format!("a{} = Maximum(a{k},y)+a{k};", k + 1)).collect();
    assert_gives(&sum(&format!("a0 = x; {doubling} a200")), &args, &[&[5.0 * 2f64.powi(199)]], 0.0);
}

#[test]
fn a_formula_of_a_megabyte_is_checked_or_refused() {
    let terms = |count| "x*y+".repeat(count);
    assert_eq!(shapes(Reduction::sum(&(terms(260_000) + "s"))).unwrap(), [[1, 3]]);
    check(&(terms(260_000) + "b"), &["3", "2"], "b");
    check(&(terms(260_000) + "$"), &["`$`"], "$");
    refused(Reduction::sum(&(terms(270_000) + "s")), &["1048576"]);
}

#[test]
fn a_long_name_is_not_repeated_in_full() {
    refused(shapes(Reduction::sum(&"z".repeat(1_000_000))), &["unknown name"]);
    refused(shapes(Reduction::sum(&("Z".repeat(1_000_000) + "(x)"))), &["unknown operator"]);
}

#[test]
fn a_derivative_past_the_size_limit_is_refused() {
    const KERNEL: &str = "Exp(Sin(x*y)/(1+Cos(x+y)))";
    let nested = format!("{}{KERNEL}{}", "Grad(".repeat(200), ",x,y)".repeat(200));
    check(&nested, &["limit", "524288"], "Grad(");

    let names = Vec::from_iter((0..200).map(|order| format!("e{order}")));
    let derivative = names.iter().try_fold(sum(KERNEL), |reduction, e| reduction.gradient(["x"], e));
    let args = names.iter().fold(Args::new().i("x", &[0.0]).j("y", &[0.0]), |args, e| args.with(e, 1.0));
    refused(derivative.and_then(|derivative| derivative.output_shapes(&args)), &["limit", "524288"]);
}

#[test]
fn a_derivative_of_a_huge_dimension_is_refused() {
    let wide = keopsc::ndarray::Array2::<f32>::zeros((1, 100_000));
    let jacobian = sum("GradMatrix(Exp(x*y),x)");
    refused(jacobian.output_shapes(&Args::new().i("x", &wide).j("y", &wide)), &["`GradMatrix`", "limit"]);
}
