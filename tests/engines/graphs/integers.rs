use keopsc::ndarray::{Array1, Array2, arr0, array, indices};
use keopsc::{Args, Operand, Pruning, Reduce};

use crate::support::arrays::{flat, random};
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{KINDS, assert_gives, plan};

#[test]
fn integers_are_exact_in_64_bits() {
    let values =
        array![i64::MAX, i64::MAX - 1, (1 << 53) + 1, 1 << 53, (1 << 24) + 1, 1 << 21, 0, -1, i64::MIN];
    let (ids, other) = (Operand::integers(values.view()), arr0((1_i64 << 53) + 1));
    let args = Args::<f32>::new().i("a", ids.clone()).j("b", ids).param("c", Operand::integers(other.view()));
    type Exact = fn(i128, i128) -> i128;
    let cases: [(&str, Exact); 6] = [
        ("a==b", |a, b| (a == b).into()),
        ("a+1>b", |a, b| (a + 1 > b).into()),
        ("b-a", |a, b| b - a),
        ("Mod(a,1000,0)", |a, _| a.rem_euclid(1000)),
        ("Minimum(a,b)-c", |a, b| a.min(b) - (1 << 53) - 1),
        ("a>9007199254740992", |a, _| (a > 1 << 53).into()),
    ];
    for (formula, exact) in cases {
        let pairs = values
            .iter()
            .flat_map(|&a| values.iter().map(move |&b| f64::from(exact(a.into(), b.into()) as f32)));
        assert_gives(&reduce(Reduce::None, formula), &args, &[&Vec::from_iter(pairs)], 0.0);
    }
}

#[test]
fn look_ups_read_their_entries_and_gradients_add_up_in_them() {
    let (s, t) = (Array1::from_iter((0..37).map(|i| i % 3)), Array1::from_iter((0..300_u32).map(|j| j % 3)));
    let (b, [n, m]) = (random(t.len(), 1), [s.len(), t.len()]);
    type Index = fn(u32, u32) -> u32;
    let cases: [(&str, Index); 3] = [("s*3+t", |s, t| s * 3 + t), ("s", |s, _| s), ("8-t", |_, t| 8 - t)];
    for ((formula, index), dim) in cases.into_iter().zip([2, 20, 1]) {
        let (table, e) = (random(9 * dim, 2), random([n, dim], 3));
        let (mut sums, mut by_table) = (Array2::zeros([n, dim]), Array1::zeros(9 * dim));
        for (i, j, k) in indices((n, m, dim)) {
            let place = index(s[i], t[j]) as usize * dim + k;
            sums[[i, k]] += table[place] * b[j];
            by_table[place] += e[[i, k]] * b[j];
        }
        let args = Args::new()
            .i("s", Operand::integers(s.view()))
            .j("t", Operand::integers(t.view()))
            .j("b", &b)
            .param("T", &table);
        let look = sum(&format!("Lookup(T,{formula},{dim})*b"));
        assert_gives(&look, &args, &[&flat(&sums)], 1e-13);
        assert_gives(&gradient(&look, &["T"]), &args.clone().with("e", &e), &[&flat(&by_table)], 1e-13);
        if dim == 2 {
            assert_gives(
                &sum(&format!("Grad(Lookup(T,{formula},2)*b,T,u)")).over_both().unwrap(),
                &args.i("u", &e),
                &[&flat(&by_table)],
                1e-13,
            );
        }
    }
}

#[test]
fn a_long_scatter_add_keeps_its_digits() {
    let (k, b) = (Array1::from_iter((0..300_000).map(|j| j % 2)), Array1::from_elem(300_000, 0.1_f32));
    let args =
        Args::new().j("k", Operand::integers(k.view())).j("b", &b).param("T", &[1.0, 2.0]).with("e", 1.0);
    assert_gives(&gradient(&sum("Lookup(T,k+I(),1)*b"), &["T"]), &args, &[&[15_000.0; 2]], 3e-7);
}

#[test]
fn an_index_out_of_range_is_refused_with_its_place() {
    let (mut s, t) = (Array1::from_elem(500, 1), Array1::from_iter((0..400).map(|j| i32::from(j == 123))));
    s[321] = 2;
    let args = Args::new()
        .i("s", Operand::integers(s.view()))
        .j("t", Operand::integers(t.view()))
        .param("T", &[1.0_f32, 2.0, 3.0]);
    for (index, text) in [
        ("s+t", "index 3 from row 321 of `s` and row 123 of `t`"),
        ("-t", "index -1 from row 123 of `t`"),
        ("J()", "index 3 from j = 3"),
        ("7", "index 7, which"),
    ] {
        for (kind, pruning) in KINDS.into_iter().zip([Pruning::Never, Pruning::Always, Pruning::Always]) {
            let look = sum(&format!("Lookup(T,{index},1)")).pruning(pruning);
            let error = plan(kind, &look, &args).run(&args).unwrap_err().to_string();
            assert!(error.contains(text), "{index} on {kind}: {error}");
        }
    }
}

#[test]
fn means_both_indices_gates_and_infinity() {
    let (x, y) = ([1.0, 2.0, 4.0], [1.0, 3.0]);
    let (args, mean) = (Args::new().i("x", &x).j("y", &y), reduce(Reduce::Mean, "x*y"));
    assert_gives(&mean, &args, &[&[2.0, 4.0, 8.0]], 0.0);
    assert_gives(&mean.clone().excluding_self(), &args, &[&[3.0, 2.0, 8.0]], 0.0);
    assert_gives(&mean, &args.clone().ranges(&[[0, 1, 0, 2], [1, 2, 1, 2]]), &[&[2.0, 6.0, 0.0]], 0.0);
    assert_gives(
        &gradient(&mean.over_both().unwrap(), &["y"]),
        &args.clone().with("e", 6.0),
        &[&[7.0, 7.0]],
        1e-15,
    );
    let largest = reduce(Reduce::Max, "IfElse(x<3,x*y,-inf)").over_both().unwrap();
    assert_gives(&largest, &args, &[&[6.0]], 0.0);
    assert_gives(
        &gradient(&largest, &["x", "y"]),
        &args.clone().with("e", 1.0),
        &[&[0.0, 3.0, 0.0], &[0.0, 2.0]],
        0.0,
    );
    assert_gives(
        &reduce(Reduce::LogSumExp, "Log(x*y)").over_both().unwrap(),
        &args,
        &[&[28_f64.ln()]],
        1e-15,
    );
    assert!(
        reduce(Reduce::ArgMin, "x*y").over_both().unwrap_err().to_string().contains("cannot reduce both")
    );

    let args = Args::new().i("x", &[f64::NEG_INFINITY, -1.0, 0.0, 2.0]);
    assert_gives(&sum("GELU(x)"), &args, &[&[0.0, -0.15865525393145707, 0.0, 1.9544997361036416]], 1e-15);
    assert_gives(&sum("SiLU(x)"), &args, &[&[0.0, -0.2689414213699951, 0.0, 1.7615941559557649]], 1e-15);
}
