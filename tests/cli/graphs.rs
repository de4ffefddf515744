//! Integers and lists of pairs.

use crate::support::Sandbox;

#[test]
fn a_list_goes_from_one_run_to_the_next_in_either_format() {
    let sandbox = Sandbox::new();
    sandbox.write("x.csv", "0\n1\n2\n10\n");
    let points = "--i x=x.csv --j y=x.csv";
    sandbox
        .run(&format!("Abs(x-y)<1.5 --reduce ArgWhere --exclude-self {points}"))
        .prints("0\n1\n3\n4\n4\n\n1\n0\n2\n1\n");
    for format in ["npy", "csv"] {
        let [offsets, indices] = ["offsets", "indices"].map(|name| format!("{name}.{format}"));
        sandbox
            .run(&format!("Abs(x-y)<1.5 --reduce ArgWhere --exclude-self {points} -o {offsets} -o {indices}"))
            .succeeds();
        let over = |options: &str| sandbox.run(&format!("{options} {points} --pairs {offsets} {indices}"));
        assert_eq!(over("y --reduce Mean").numbers(), [1.0, 1.0, 1.0, 0.0]);
        assert_eq!(over("x-y --reduce None").numbers(), [-1.0, 1.0, -1.0, 1.0]);
        sandbox.write("w.csv", "1\n2\n3\n4\n");
        assert_eq!(over("w*y --ij w=w.csv --over ij").numbers(), [11.0]);
        assert_eq!(over("w*y --ij w=w.csv --grad w").numbers(), [1.0, 0.0, 2.0, 1.0]);
    }
    sandbox.write("table.csv", "3,-1\n0,2\n-1,-1\n3,3\n");
    assert_eq!(sandbox.run(&format!("y {points} --pairs table.csv")).numbers(), [10.0, 2.0, 0.0, 20.0]);
    sandbox.write("table.csv", "3,-1\n0,4\n-1,-1\n3,3\n");
    sandbox.run(&format!("y {points} --pairs table.csv")).fails(2, &["row 1 of the pairs has the index 4"]);
    sandbox.write("table.csv", "3,-1\n0,0.5\n-1,-1\n3,3\n");
    sandbox.run(&format!("y {points} --pairs table.csv")).fails(2, &["table.csv: row 2, column 2"]);
}

#[test]
fn integers_keep_their_digits_and_index_a_table() {
    let sandbox = Sandbox::new();
    sandbox.save("t.npy", &[3], [1_700_000_000_000_000_001_i64, 1_700_000_000_000_000_004, 7]);
    sandbox.save("k.npy", &[3], [(1 << 24) + 1_i32, 1 << 24, 1 << 24]);
    assert_eq!(
        sandbox.run("Abs(t-s) --reduce Min --exclude-self --i t=t.npy --j s=t.npy").numbers()[..2],
        [3.0, 3.0]
    );
    assert_eq!(sandbox.run("a==b --i a=k.npy --j b=k.npy --dtype f32").numbers(), [1.0, 2.0, 2.0]);
    assert_eq!(sandbox.run("Lookup(T,k-16777216,1) --i k=k.npy --p T=5,6").numbers(), [6.0, 5.0, 5.0]);
    sandbox.run("Lookup(T,k,1) --i k=k.npy --p T=5,6").fails(2, &["row 1 of `k`", "from 0 to 1"]);
}
