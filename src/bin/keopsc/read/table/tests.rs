use ndarray::{Array2, ArrayD, array};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn read(text: &str) -> ArrayD<f64> {
    super::parse(text, &"table").unwrap_or_else(|failure| panic!("{text:?}: {failure}")).to_f64()
}

#[track_caller]
fn assert_refused(cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        match super::parse(text, &"table") {
            Ok(array) => panic!("{text:?} was read as {array:?}"),
            Err(failure) => {
                let message = failure.render(false);
                assert!(message.contains(expected) && message.contains("help:"), "{text:?}: {message}");
            }
        }
    }
}

#[test]
fn every_way_to_save_a_table_gives_the_same_numbers() {
    for text in [
        "1.5,-2\n3,0.25\n",
        "1.5,-2\r\n3,0.25",
        "1.5,-2\r3,0.25\r\x1a",
        "1.5, -2\n3, 0.25\n",
        "1.5,\t-2\n3,\t0.25\n",
        "1.5;-2\n3;0.25\n",
        "1.5\t-2\n3\t0.25\n",
        "  1.5   -2\n  3 \t0.25  \n",
        "\t1.5 -2\n\t3 0.25\n",
        "1,5;-2\n3;0,25\n",
        "1,5\t-2\n3\t0,25\n",
        "1,5 -2\n3 0,25\n",
        "\"1,5\",-2\n3,\"0,25\"\n",
        "\"1.5\", \"-2\"\n\"3\", \"0.25\"\n\"\",\"\"\n",
        "1.5,-2,\n3,0.25,\n,,\n",
        "+15e-1,−2.\n0.3D+01,.25\n",
        "\n1.5,-2\n\n   \n,\n3,0.25\n\n",
        "# x y\n% made by hand\n1.5 -2 # first\n#9 9\n#####\n3 0.25\n",
        "```csv\nx,y\n1.5,-2\n3,0.25\n```\n",
        "sep=;\nx;y\n1,5;-2\n3;0,25\n",
        "x1,x2\n1.5,-2\n3,0.25\n",
        "\"x, east\",\"y\n(mm)\"\n1.5,-2\n3,0.25\n",
        "x (mm)  y (mm)\n1.5 -2\n3 0.25\n",
        "Survey 2024,\n,\nx,y\n1.5,-2\n3,0.25\n",
        "Exported,2024-03-01\nRows,2\n\nx,y\n1.5,-2\n3,0.25\n",
        "x,y\n,mm\n1.5,-2\n3,0.25\n",
        "x,y\n-,mm\n1.5,-2\n3,0.25\n",
        ",x,y\n0.0,1.5,-2\n1.0,3,0.25\n",
        ",position\nx,y\n1.5,-2\n3,0.25\n",
        ",x,y\n0,1.5,-2\n1,3,0.25\n",
        ",0,1\n7,1.5,-2\n4,3,0.25\n",
        "\tx\ty\n0\t1.5\t-2\n1\t3\t0.25\n",
        ",x,y\n2024-01-01 10:00:00,1.5,-2\n2024-01-02 10:00:00,3,0.25\n",
        "Title,,\n,x,y\nfirst point,1.5,-2\nsecond,3,0.25\n",
        ",x,y\n,1.5,-2\n,3,0.25\n",
        "\"\",\"V1\",\"V2\"\n\"1\",1.5,-2\n\"2\",3,0.25\n",
        "\"\";\"V1\";\"V2\"\n\"1\";1,5;-2\n\"2\";3;0,25\n",
        "\"V1\" \"V2\"\n\"1\" 1.5 -2\n\"2\" 3 0.25\n",
    ] {
        assert_eq!(read(text), array![[1.5, -2.0], [3.0, 0.25]].into_dyn(), "{text:?}");
    }
}

#[test]
fn one_column() {
    for text in [
        "1.5\n3\n",
        "b\n1.5\n3\n",
        "sep=;\n1,5\n3\n",
        "\"1,5\"\n3\n",
        ",0\n0,1.5\n1,3\n",
        "\tb\n0\t1.5\n1\t3\n",
    ] {
        assert_eq!(read(text), array![[1.5], [3.0]].into_dyn(), "{text:?}");
    }
    assert_eq!(read("0\n0.5\n"), array![[0.0], [0.5]].into_dyn());
}

#[test]
fn booleans_thousands_and_an_empty_last_column_are_read() {
    for text in ["a,b,c\nTrue,\"4,450.0\",\nFALSE,2.5,\n", "true;4.450,0\nfalse;2,5\n"] {
        assert_eq!(read(text), array![[1.0, 4450.0], [0.0, 2.5]].into_dyn(), "{text:?}");
    }
    assert_eq!(read("true\n0.5\n"), array![[0.5]].into_dyn());
}

#[test]
fn a_long_table_keeps_its_line_numbers() {
    let rows = "1.5,2.5\r\n".repeat(300_000);
    assert_eq!(read(&rows).shape(), [300_000, 2]);
    assert_refused(&[(&format!("{rows}x,1"), "line 300001, column 1")]);
}

#[test]
fn whole_numbers_are_data() {
    assert_eq!(read("0,1\n1,25\n"), array![[0.0, 1.0], [1.0, 25.0]].into_dyn());
    assert_eq!(read("i,j\n0,01\n1,25\n"), array![[0.0, 1.0], [1.0, 25.0]].into_dyn());
    assert_eq!(read("1 234\n5 678\n"), array![[1.0, 234.0], [5.0, 678.0]].into_dyn());
}

#[test]
fn three_decimals_are_read_where_nothing_suggests_thousands() {
    for text in ["1.234,5.678", "1.234;5.678", "1,234;5,678", "1,2340\t5,678"] {
        assert_eq!(read(text), array![[1.234, 5.678]].into_dyn(), "{text:?}");
    }
}

#[test]
fn infinities_and_nan_are_values_even_in_the_first_row() {
    let values = read("nan,inf,-Infinity\nNaN,+Inf,-inf\n");
    assert_eq!(values.shape(), [2, 3]);
    for row in values.rows() {
        assert!(row[0].is_nan() && row[1] == f64::INFINITY && row[2] == f64::NEG_INFINITY);
    }
}

#[test]
fn text_without_values_is_an_empty_table() {
    for text in ["", "\n\n", "# nothing\n", "x,y\n"] {
        assert_eq!(read(text).shape(), [0, 0], "{text:?}");
    }
}

#[test]
fn a_bad_cell_is_named_with_its_place() {
    assert_refused(&[
        ("1,2\r\n\r\n3,x\r\n", "line 3, column 2: `x` is not a number"),
        ("1,2,3\n4,,6\n", "line 2, column 2: the cell is empty"),
        ("1\t2\t3\n\t5\t6\n", "line 2, column 1: the cell is empty"),
        ("1\n\"\"\n2\n", "line 2, column 1: the cell is empty"),
        ("1,2\nNA,4\n", "`NA` marks a missing value"),
        ("1,2\n#DIV/0!,4\n", "`#DIV/0!` marks a missing value"),
        ("1 2\n3 #N/A\n", "`#N/A` marks a missing value"),
        ("1,2\n####,4\n", "`####` is not a number"),
        ("1,2\n3,1e999\n", "too large"),
        ("1,2\n3,(4)\n", "minus sign in front"),
        ("1,2\n3,４\n", "ASCII digits"),
        ("1 234,5\t2\n", "thousands separator"),
        ("1,2\n3,4\nTotal,6\n", "line 3, column 1"),
        ("name,x\nfirst,1\n", "choose the columns of numbers"),
        ("[[1, 2],\n [3, 4]]\n", "line 1, column 1: `[[1` is not a number"),
        (&"words\n".repeat(2000), "no numbers in the first"),
    ]);
}

#[test]
fn a_spoilt_first_row_is_not_taken_for_a_header() {
    assert_refused(&[
        ("1,x\n3,4\n", "line 1, column 2"),
        ("x,y\n1,n/a\n3,4\n", "line 2, column 2"),
        ("x,y\n,2\n3,4\n", "line 2, column 1"),
        (",2\n3,4\n", "line 1, column 1"),
        ("n/a\n3\n", "line 1, column 1"),
        ("x,y\n-,-\n3,4\n", "line 2, column 1"),
        ("b\n\"\"\n3\n", "line 2, column 1: the cell is empty"),
        ("x,y\n,-\n3,4\n", "line 2, column 1"),
        ("#N/A\n3\n", "line 1, column 1"),
        ("$1.50\n3\n", "line 1, column 1"),
        ("about 1.5\n3\n", "line 1, column 1"),
        ("1.5mm,2mm\n3,4\n", "line 1, column 1"),
        (",x,y\n0,1,oops\n1,3,4\n", "line 2, column 3"),
        (",x,y\n0,1,\n1,3,4\n", "line 2"),
    ]);
}

#[test]
fn ragged_tables_are_refused() {
    assert_refused(&[
        ("1,2,3\n4,5\n", "line 2: `4,5` has 2 values, but line 1 has 3"),
        ("1,2,\n4,5,6\n", "line 2: `4,5,6` has 3 values, but line 1 has 2"),
        ("2\n1,5\n3,4\n", "sep=;"),
        ("1,5\n3\n", "sep=;"),
        ("x,y,z\n1,2\n3,4\n", "line 1 has 3 names, but line 2 has 2 values"),
        ("x,y\n1,5,2,5\n", "line 1 has 2 names, but line 2 has 4 values"),
    ]);
}

#[test]
fn tables_with_two_readings_are_refused() {
    assert_refused(&[
        ("1,234\t5\n", "decimal mark or a thousands separator"),
        ("\"1,234\",5\n", "decimal mark or a thousands separator"),
        ("1.234;500\n", "decimal mark or a thousands separator"),
        ("1.234;0,5\n", "one decimal mark throughout"),
        ("b\n1,5\n2,25\n", "two numbers, or one with a decimal comma"),
        ("1,5\n0,05\n", "line 2: `0,05` may be two numbers"),
        ("0,8414709848\n", "may be two numbers"),
        ("0,1,2\n0.5,1.0,2.5\n", "column names that pandas makes up"),
        ("400,410,420\n0.5,1,2.5\n0.5,1,2.5\n", "--header yes"),
        ("id,x\n1,0.5\n2,0.7\n", "may be an index or data"),
        ("  x y\n0 1.5 2\n1 3 4\n", "may be an index or data"),
        (",y\n0.5,1\n", "has no name, like an index"),
    ]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 2000, ..Default::default() })]

    #[test]
    fn written_numbers_come_back(
        numbers in prop::collection::vec(prop_oneof![prop::num::f64::NORMAL, -1e4..1e4], 12),
        columns in prop::sample::select(vec![1, 2, 3, 12]),
        separator in prop::sample::select(vec![",", ", ", ";", "\t", "  "]),
    ) {
        let row = |row: &[f64]| row.iter().map(|x| format!("{x:?}")).collect::<Vec<_>>().join(separator);
        let text = numbers.chunks(columns).map(row).collect::<Vec<_>>().join("\n");
        prop_assert_eq!(read(&text), Array2::from_shape_vec((12 / columns, columns), numbers)?.into_dyn());
    }

    #[test]
    fn no_text_gives_more_values_than_it_has_digits(text in "[0-2x−\u{a0}#\"\\-.,; \t\r\n]{0,24}") {
        if let Ok(array) = super::parse(&text, &"table") {
            prop_assert!(array.to_f64().len() <= text.matches(['0', '1', '2']).count());
        }
    }
}
