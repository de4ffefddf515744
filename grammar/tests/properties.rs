//! Seeded random formulas, and random text.

use keopsc_grammar::{parse, parse_alias};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const INFIX: &[&str] = &["+", "-", "*", "/", "**", "|", "<", "<=", ">", ">=", "==", "!="];

const FRAGMENTS: &[&str] = &[
    "x", "x", "f(", "Vi(", "Var(", "(", ")", ")", "[", "]", ",", ";", "=", "r=", "1", "0", ".", "e", "1e999",
    "+", "-", "*", "<", "|", " ", "\n", "#", "−", "é", "\u{feff}", "\0",
];

/// An expression with every operation in parentheses, so that any shape of tree can arise.
fn expression() -> impl Strategy<Value = String> {
    use proptest::num::f64::{NORMAL, POSITIVE, SUBNORMAL, ZERO};
    let leaf = prop_oneof![
        select(&["x", "e", "E1", "_y", "pi"][..]).prop_map(String::from),
        (0..4000).prop_map(|n| (f64::from(n) / 40.0).to_string()),
        (POSITIVE | NORMAL | SUBNORMAL | ZERO).prop_map(|value| format!("{value:e}")),
    ];
    leaf.prop_recursive(6, 48, 3, |inner| {
        let list = vec(inner.clone(), 0..3).prop_map(|items| format!("[{}]", items.join(",")));
        let argument = prop_oneof![3 => inner.clone(), 1 => list];
        prop_oneof![
            5 => (inner.clone(), select(INFIX), inner.clone()).prop_map(|(a, op, b)| format!("({a} {op} {b})")),
            2 => (select(&["+", "-"][..]), inner).prop_map(|(op, a)| format!("({op}{a})")),
            1 => vec(argument, 0..3).prop_map(|args| format!("F({})", args.join(","))),
        ]
    })
}

fn formula() -> impl Strategy<Value = String> {
    (vec(expression(), 0..3), expression()).prop_map(|(values, result)| {
        values.iter().map(|value| format!("r={value};")).collect::<String>() + &result
    })
}

/// The offsets of each pair of parentheses.
fn parentheses(text: &str) -> Vec<(usize, usize)> {
    let (mut open, mut pairs) = (Vec::new(), Vec::new());
    for (offset, c) in text.char_indices() {
        match c {
            '(' => open.push(offset),
            ')' => pairs.push((open.pop().unwrap(), offset)),
            _ => {}
        }
    }
    pairs
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn printing_and_parsing_gives_the_tree_back(text in formula()) {
        let tree = parse(&text).unwrap();
        prop_assert_eq!(parse(&tree.to_string()), Ok(tree));
    }

    #[test]
    fn every_printed_parenthesis_is_needed(text in formula()) {
        let tree = parse(&text).unwrap();
        let printed = tree.to_string();
        for (open, close) in parentheses(&printed) {
            let without = format!("{} {} {}", &printed[..open], &printed[open + 1..close], &printed[close + 1..]);
            prop_assert_ne!(parse(&without).ok(), Some(tree.clone()));
        }
    }
}

proptest! {
    #![proptest_config(seeded(50_000))]

    #[test]
    fn any_text_parses_or_is_pointed_into(fragments in vec(select(FRAGMENTS), 0..10)) {
        let text = fragments.concat();
        let parsed = parse(&text);
        if let Ok(tree) = &parsed {
            prop_assert_eq!(&parse(&tree.to_string()), &parsed);
            prop_assert_eq!(tree.root().index() + 1, tree.exprs().len());
        }
        for error in [parsed.err(), parse_alias(&text).err()].into_iter().flatten() {
            prop_assert!(text.get(error.span.start..error.span.end).is_some());
        }
    }
}
