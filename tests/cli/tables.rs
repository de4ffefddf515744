//! One table in, one table out.

use crate::support::{Sandbox, assert_close, assert_mentions};

const HEADER: [&str; 9] = ["bird_id", "kind", "island", "length", "mass", "seen", "ringed", "note", "year"];

/// The mass follows from the length, the island and the date.
fn birds() -> Vec<Vec<String>> {
    let row = |k: usize| {
        let (length, island, day) = (30.25 + (k * 37 % 60) as f64 / 2.0, k % 3, 1 + k * 11 % 28);
        let mass = 100.0 * length + 400.0 * island as f64 + 20.0 * day as f64 + 0.5;
        vec![
            (k + 1).to_string(),
            if length < 45.0 { "Small" } else { "Large" }.into(),
            ["Alder", "Birch Rock", "Cedar"][island].into(),
            if k == 7 { "NA".into() } else { length.to_string() },
            if k == 9 { String::new() } else { mass.to_string() },
            format!("2021-03-{day:02}"),
            if k % 5 < 2 { "True" } else { "False" }.into(),
            format!("=note{k}"),
            "2021".into(),
        ]
    };
    [HEADER.map(String::from).to_vec()].into_iter().chain((0..60).map(row)).collect()
}

fn text(rows: &[Vec<String>], separator: &str) -> String {
    rows.iter().map(|row| row.join(separator) + "\n").collect()
}

fn changed(change: impl Fn(usize, &str) -> String) -> Vec<Vec<String>> {
    let mut rows = birds();
    rows[1..]
        .iter_mut()
        .for_each(|row| row.iter_mut().enumerate().for_each(|(column, cell)| *cell = change(column, cell)));
    rows
}

fn fitted(target: &str) -> (Sandbox, String) {
    let sandbox = Sandbox::new();
    sandbox.write("birds.csv", text(&birds(), ","));
    let said = sandbox
        .keopsc(&format!("fit --target {target} birds.csv -o model --device interpreter"))
        .succeeds()
        .to_owned();
    (sandbox, said)
}

#[test]
fn a_table_gives_a_model_that_says_what_it_did_and_a_table_of_predictions() {
    let (sandbox, said) = fitted("mass");
    let parts = [
        "59 rows, target mass",
        "1 row with no target",
        "numbers: length, ringed",
        "dates: seen",
        "categories: kind (2), island (3)",
        "filled in: length (1)",
        "bird_id (an identifier), note (too many different values), year (constant)",
        "as the baseline",
    ];
    assert_mentions(&said, &parts);
    assert_mentions(
        sandbox.keopsc("show model").succeeds(),
        &[&parts[..], &["regression", "island=cedar"]].concat(),
    );

    let model = keopsc::solve::Model::<f64>::load(sandbox.path("model")).unwrap();
    assert_eq!(model.centers().unwrap().row(0).to_vec()[..5], [1.0, 1.0, 0.0, 0.0, 30.25]);
    assert!(keopsc::solve::Model::<f32>::load(sandbox.path("model")).is_err());

    let outcome = sandbox.keopsc("predict model birds.csv --keep note mass -o out.tsv --report r.json");
    assert_mentions(&outcome.stdout, &["test on 59 rows", "as the baseline"]);
    assert!(sandbox.json("r.json")["r2"].as_f64().unwrap() > 0.95);
    let out = sandbox.read("out.tsv");
    assert!(out.starts_with("note\tmass_true\tmass\n'=note0\t3045.5\t"), "{out}");
    assert_eq!(out.lines().count(), 61);
    sandbox.keopsc("predict model birds.csv -o birds.csv").fails(2, &["overwrite"]);
}

#[test]
fn a_stored_model_reads_tables_as_it_did() {
    let sandbox = Sandbox::new();
    sandbox.write("model", include_bytes!("../data/model_v2_table.keopsc"));
    sandbox.write("new.csv", "seen,length,kind\n2021-03-04,NA,Small\n2021-03-10,50,large\n");
    let outcome = sandbox.keopsc("predict model new.csv --device interpreter");
    let found: Vec<f64> = outcome.stdout.lines().skip(1).map(|line| line.parse().unwrap()).collect();
    assert_close(&found, &[4109.005604671369, 5265.334448205193], 1e-9);
    assert_mentions(sandbox.keopsc("show model").succeeds(), &["kind (3)", "id (an identifier)"]);
}

#[test]
fn every_way_to_save_a_table_gives_the_same_model() {
    let (sandbox, _) = fitted("mass");
    let predictions = |model: &str, table: &str| {
        let outcome = sandbox.keopsc(&format!("predict {model} {table} --device interpreter"));
        outcome.stdout.lines().skip(1).map(|line| line.parse().unwrap()).collect::<Vec<f64>>()
    };
    let (expected, plain) = (predictions("model", "birds.csv"), text(&birds(), ","));
    let dates = |spell: fn(&str) -> String| {
        text(&changed(|column, cell| if column == 5 { spell(&cell[8..]) } else { cell.into() }), "|")
    };
    let reversed: Vec<_> = birds().into_iter().map(|row| row.into_iter().rev().collect()).collect();
    let forms = [
        text(&changed(|_, cell| cell.replace('.', ",")), ";").into_bytes(),
        format!("\u{feff}{}", text(&birds(), "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect(),
        plain.to_uppercase().into(),
        dates(|day| format!("3/{day}/2021")).into(),
        dates(|day| format!("{day} March 2021 00:00")).into(),
        text(&reversed, ",").into(),
        plain.replacen('\n', "\n-,-,-,mm,g,-,-,-,-\n", 1).into(),
        plain.replacen('\n', "\n-,-,-,-,-,-,-,-,-\n", 1).into(),
        format!("Birds, as counted\n\n{}", plain.replace("\n2", "\n,,,,,,,,\r\n\n2")).into(),
    ];
    for (number, form) in forms.into_iter().enumerate() {
        sandbox.write("other.csv", form);
        sandbox.keopsc("fit other.csv --target mass -o other --device interpreter").succeeds();
        for found in [predictions("other", "birds.csv"), predictions("model", "other.csv")] {
            assert_eq!(found.len(), 60, "{number}");
            assert!(
                found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 0.01),
                "{number}"
            );
        }
    }
}

#[test]
fn a_target_of_text_makes_a_classifier() {
    let (sandbox, said) = fitted("kind");
    assert_mentions(&said, &["for the commonest class"]);
    sandbox.write(
        "new.csv",
        "seen,MASS,island,length,ringed\n2021-03-02,3100,Elm,31,no\n2021-03-02,6400,cedar,56,yes\n",
    );
    let outcome = sandbox.keopsc("predict model new.csv --keep island");
    assert_eq!(outcome.stdout, "island,kind\nElm,Small\ncedar,Large\n");
    assert_mentions(&outcome.stderr, &["has not seen, such as `Elm`"]);
    assert!(sandbox.keopsc("predict model new.csv --scores").stdout.starts_with("kind_Large,kind_Small\n"));
    sandbox.write("new.csv", "seen,island,length,ringed\n2021-03-02,Alder,31,no\n");
    sandbox.keopsc("predict model new.csv").fails(2, &["no column `mass`"]);
}

#[test]
fn a_table_that_cannot_be_trusted_is_refused_with_the_cause() {
    let sandbox = Sandbox::new();
    let (plain, fit) =
        (text(&birds(), ","), |more: &str| sandbox.keopsc(&format!("fit t.csv -o model {more}")));
    let early =
        changed(
            |column, cell| {
                if column == 5 { format!("{}/3/2021", 1 + cell.as_bytes()[9] - b'0') } else { cell.into() }
            },
        );
    for (table, cause) in [
        (plain.replace(",30.25,", ",3o.25,"), "line 2, column `length`: `3o.25` is not a number"),
        (plain.replace(",30.25,", ",inf,"), "`inf` is not finite"),
        (plain.replace("=note3,", "\"open,"), "line 5: a quote is not closed"),
        (plain.replace("=note3,", ""), "has 8 cells, but the table has 9 columns"),
        (plain.replace("ringed", "length"), "both named `length`"),
        (plain.clone() + "Total,,,2700,270000,,,,\n", "the last row is a total"),
        (text(&early, ","), "the day or the month first"),
    ] {
        sandbox.write("t.csv", table);
        fit("--target mass").fails(2, &[cause]);
    }
    sandbox.write("t.csv", plain);
    fit("--target weight").fails(2, &["no column `weight`", "`mass`"]);
    fit("--target mass --features length mass").fails(2, &["is the target, and among the features"]);
    sandbox.keopsc("fit --x t.csv:year,seen --y t.csv:year -o model").fails(2, &["`year` is the target"]);
}

#[test]
fn identifiers_are_never_used_unasked_and_doubtful_labels_are_named() {
    let sandbox = Sandbox::new();
    sandbox.write("x.csv", "a,bird_id\n0.1,1\n0.2,2\n0.9,3\n0.8,4\n");
    sandbox.write("y.csv", "bird_id,b\n1,1\n2,2\n3,9\n4,8\n");
    let fit = sandbox.keopsc("fit --x x.csv --y y.csv -o model");
    assert_mentions(&fit.stderr, &["`bird_id` is left out"]);
    assert_mentions(sandbox.keopsc("show model").succeeds(), &["1 input, 1 output", "target: b"]);
    sandbox.write("y.csv", "007\n007\n7\n7\n");
    sandbox.keopsc("fit --x x.csv:a --y y.csv --classify -o model").succeeds();
    sandbox.keopsc("predict model --x x.csv:a").prints("007\n007\n7\n7\n");
    sandbox.write("y.csv", "Wren\nWren\nWREN\nWREN\n");
    assert_mentions(
        &sandbox.keopsc("fit --x x.csv:a --y y.csv --classify -o model").stderr,
        &["`WREN` and `Wren`"],
    );
}
