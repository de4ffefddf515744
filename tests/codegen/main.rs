//! What formulas compile to. Snapshots pin its shape; the `engines` tests pin its values.

mod other_cpus;

use keopsc::{Dtype, Emit, Reduce, Reduction};

const GAUSSIAN: &str = "Exp(-SqDist(x,y)/l)*b";

fn declared(reduction: Reduction, dim: usize, columns: usize) -> Reduction {
    let aliases =
        [format!("x=Vi({dim})"), format!("y=Vj({dim})"), format!("b=Vj({columns})"), "l=Pm(1)".into()];
    reduction.declare(aliases).unwrap()
}

fn sum(formula: &str, dim: usize) -> Reduction {
    declared(Reduction::sum(formula).unwrap(), dim, 1)
}

fn emit(reduction: &Reduction, stage: Emit, target: &str, dtype: Dtype) -> String {
    String::from_utf8(reduction.emit(stage, target.parse().unwrap(), dtype).unwrap()).unwrap()
}

fn explain(reduction: &Reduction, target: &str) -> String {
    reduction.explain(target.parse().unwrap(), Dtype::F32).unwrap()
}

#[test]
fn the_gaussian_scales_by_a_factor_that_is_computed_once() {
    insta::assert_snapshot!(emit(&sum(GAUSSIAN, 2), Emit::Ir, "x86-64-v3", Dtype::F32));
}

#[test]
fn each_pass_over_the_graph_can_be_shown() {
    let reduction = sum("Sigmoid(SqDist(x,y))*b+l", 40);
    let expected = [
        (Emit::Graph, [true, false, false]),
        (Emit::Simplified, [false, false, false]),
        (Emit::Fused, [false, true, false]),
        (Emit::Gemms, [false, true, true]),
    ];
    for (stage, has) in expected {
        let graph = emit(&reduction, stage, "sm_90", Dtype::F32);
        assert_eq!(["= sigmoid", "= muladd", "= tf32x3 dot"].map(|op| graph.contains(op)), has, "{graph}");
    }
}

#[test]
fn kernels_in_one_dimension_have_the_fast_exponential_too() {
    for formula in [GAUSSIAN, "Exp(-Abs(x-y)/l)*b"] {
        assert!(explain(&sum(formula, 1), "x86-64-v3").contains("= exp2 "), "{formula}");
    }
}

#[test]
fn a_square_undoes_a_root_only_where_that_cannot_be_nan() {
    assert!(!explain(&sum("Exp(-Square(Norm2(x-y)))", 3), "sm_90").contains("sqrt"));
    assert!(explain(&sum("Square(Sqrt(x|y))", 3), "sm_90").contains("sqrt"));
}

#[test]
fn a_bandwidth_for_each_dimension_divides_each_point_once() {
    insta::assert_snapshot!(explain(&sum("Exp(-SqDist(x/l,y/l))*b", 3), "sm_90"));
}

#[test]
fn a_division_stays_exact_under_a_floor() {
    insta::assert_snapshot!(explain(&sum("Floor(SqDist(x,y)/l)", 3), "sm_90"));
}

#[test]
fn a_gradient_shares_the_forward_terms_and_takes_row_factors_out_of_its_sums() {
    insta::assert_snapshot!(explain(&sum(GAUSSIAN, 3).gradient(["x", "l", "b"], "e").unwrap(), "sm_90"));
}

#[test]
fn a_wide_distance_is_a_matrix_product() {
    insta::assert_snapshot!(explain(&sum(GAUSSIAN, 64), "sm_90"));
}

#[test]
fn the_cuda_kernel_tiles_columns_and_holds_several_rows() {
    let source = emit(&declared(Reduction::sum("x*y").unwrap(), 1, 1), Emit::Source, "sm_90", Dtype::F32);
    insta::assert_snapshot!(source[source.rfind("extern \"C\"").unwrap()..]);
}

#[test]
fn tensor_cores_take_every_wide_product_that_may_be_rounded() {
    let uses_them = |reduction: &Reduction, target, dtype| {
        emit(reduction, Emit::Source, target, dtype).contains("> factors0(")
    };
    let smooth = [
        GAUSSIAN,
        "Tanh(x|y)",
        "Exp(-SqDist(x/l,y/l))",
        "Exp(-SqNorm2((x-y)/l))",
        "Exp(-SqNorm2((x-y)/b))",
        "Exp(Sum(-Square(x-y)/2))",
        "Exp(Sum(x*y/l))",
        "Exp(-SqNorm2((x-y)/Exp(x)))",
        "Exp(-WeightedSqDist(Exp(y),x,y))",
        "Norm2(x-y)*(Sin(x)|y)",
        "Exp(-Norm2(x+y))",
        "Rsqrt(1+SqDist(x,y)/l)",
        "Log1p(SqDist(x,y))",
        "Softplus(x|y)",
    ];
    for formula in smooth {
        assert!(uses_them(&sum(formula, 40), "sm_80", Dtype::F32), "{formula}");
        assert!(uses_them(&sum(formula, 40).gradient(["y"], "e").unwrap(), "sm_80", Dtype::F32), "{formula}");
    }
    for formula in ["ReLU(1-SqDist(x,y)/l)", "Sqrt(Maximum(SqDist(x,y),l))", "Clamp(x|y,0,l)"] {
        assert!(uses_them(&sum(formula, 40), "sm_80", Dtype::F32), "{formula} has no jump");
        // The gradient's own sum may be a product, but the value that meets the jump has no estimate.
        let slope = emit(&sum(formula, 40).gradient(["y"], "e").unwrap(), Emit::Gemms, "sm_80", Dtype::F32);
        assert!(!slope.contains("= fallback") && slope.contains("= contract (40"), "its slope has: {slope}");
    }
    for weights in [40, 1600] {
        let weighted = sum("Exp(-WeightedSqDist(s,x,y))", 40).declare([format!("s=Pm({weights})")]).unwrap();
        assert!(uses_them(&weighted, "sm_80", Dtype::F32), "{weights} weights");
    }

    assert!(!uses_them(&sum(GAUSSIAN, 40), "sm_75", Dtype::F32));
    assert!(!uses_them(&sum(GAUSSIAN, 40), "sm_90", Dtype::F64));
    for formula in
        ["SqDist(x,y)<l", "Sign(ReLU(x|y))", "IfElse(x|y,b,0)", "Rsqrt(x|y)*((x|y)==0)", "Log1p(x|y)"]
    {
        assert!(!uses_them(&sum(formula, 40), "sm_90", Dtype::F32), "{formula}");
    }
    let neighbours = declared(Reduction::new(Reduce::ArgKMin(3), "SqDist(x,y)").unwrap(), 40, 1);
    assert!(uses_them(&neighbours, "sm_90", Dtype::F32), "a product rules out most neighbours");
}

/// The most that a pair takes in any pass of an explanation.
fn operations(text: &str) -> usize {
    let counts = text.lines().filter_map(|line| line.trim().strip_prefix("about ")?.split(' ').next());
    counts.map(|count| count.parse().unwrap()).max().unwrap()
}

#[test]
fn no_pair_multiplies_by_a_matrix_of_parameters() {
    for (distance, dim) in
        ["SqNorm2(MatVecMult(A,x-y))", "SqNorm2(VecMatMult((x-y)/l,A))", "WeightedSqDist(A,x,y)"]
            .into_iter()
            .flat_map(|distance| [(distance, 12), (distance, 100)])
    {
        let matrix = [format!("A=Pm({})", dim * dim)];
        let [mapped, plain] = [distance, "SqDist(x,y)"].map(|distance| {
            let kernel = sum(&format!("Exp(-{distance})*b"), dim).declare(&matrix).unwrap();
            let nearest = declared(Reduction::new(Reduce::ArgKMin(3), distance).unwrap(), dim, 1);
            [
                kernel.gradient(["x"], "e").unwrap(),
                kernel.gradient(["y"], "e").unwrap(),
                kernel,
                nearest.declare(&matrix).unwrap(),
            ]
            .map(|reduction| operations(&explain(&reduction, "x86-64-v3")))
        });
        assert!(
            mapped.iter().zip(plain).all(|(&mapped, plain)| mapped <= 2 * plain),
            "{distance}: {mapped:?} {plain:?}"
        );
    }
}

#[test]
fn both_products_of_a_backward_pass_are_on_tensor_cores() {
    let attention = Reduction::weighted(Reduce::SumSoftMaxWeight, "(x|y)", "b").unwrap();
    for forward in [attention, Reduction::sum("IfElse(l,(x|y)*b*(x|y),0)").unwrap()] {
        let text = explain(&declared(forward, 40, 40).gradient(["x"], "e").unwrap(), "sm_90");
        let last = text.lines().rfind(|line| line.contains("operations for each pair")).unwrap();
        assert!(last.contains("on tensor cores") && operations(last) < 200, "{text}");
    }
}

#[test]
fn a_product_that_is_summed_in_blocks_keeps_its_register_tile() {
    for dim in [64, 784] {
        assert!(explain(&sum(GAUSSIAN, dim), "x86-64-v3").contains("a register tile of 3 by"), "D = {dim}");
    }
}

#[test]
fn a_gpu_holds_wide_sums_in_registers_as_far_as_they_fit() {
    for (dim, width, place) in
        [(3, 150, "in registers"), (3, 170, "in memory"), (64, 64, "there too"), (128, 128, "there too")]
    {
        let text = explain(&declared(Reduction::sum(GAUSSIAN).unwrap(), dim, width), "sm_90");
        assert!(text.contains(&format!("wide sums {place}")), "{text}");
    }
    for (dim, place) in [(64, "there too"), (128, "there too"), (200, "in memory")] {
        let text = explain(&sum(GAUSSIAN, dim).gradient(["x"], "e").unwrap(), "sm_90");
        assert!(text.contains(&format!("wide sums {place}")), "{text}");
    }
}

#[test]
fn only_the_cpus_that_gain_by_a_special_product_use_it() {
    let neighbours = declared(Reduction::new(Reduce::ArgKMin(3), "SqDist(x,y)").unwrap(), 40, 1);
    for (target, is_crossed, is_short) in [
        ("x86-64-v4-zen", true, true),
        ("x86-64-v4", false, true),
        ("x86-64-v2-zen", false, true),
        ("aarch64", false, false),
    ] {
        assert_eq!(explain(&sum(GAUSSIAN, 40), target).contains("Winograd"), is_crossed, "{target}");
        assert_eq!(explain(&neighbours, target).contains("16 bits"), is_short, "{target}");
        assert!(!explain(&sum("(x|y)", 40), target).contains("Winograd"), "{target}");
    }
}

#[test]
fn source_does_not_grow_with_the_dimension() {
    for formula in
        ["(x|y)*b", GAUSSIAN, "Max(Normalize(x)*Sin(y))*b", "Concat(x*y,b)", "TensorProd(Extract(x,1,2),b)"]
    {
        for target in ["x86-64-v3", "sm_90"] {
            let lines = |dim| {
                emit(&declared(Reduction::sum(formula).unwrap(), dim, dim), Emit::Source, target, Dtype::F32)
                    .lines()
                    .count()
            };
            assert_eq!(lines(1000), lines(51000), "{formula} for {target}");
        }
    }
}

#[test]
fn source_does_not_depend_on_names_or_on_the_order_of_declarations() {
    let renamed = Reduction::sum("Exp(-SqDist(secret,v)/w)*u # a comment").unwrap();
    let renamed = renamed.declare(["w=Pm(1)", "unused=Vi(7)", "u=Vj(1)", "v=Vj(3)", "secret=Vi(3)"]).unwrap();
    for target in ["x86-64-v4", "sm_90"] {
        assert_eq!(
            emit(&renamed, Emit::Source, target, Dtype::F32),
            emit(&sum(GAUSSIAN, 3), Emit::Source, target, Dtype::F32)
        );
    }
}
