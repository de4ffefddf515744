//! Every form of alias, and the bad ones.

use keopsc_grammar::{Alias, Category, Span, parse_alias};

#[test]
fn every_form_is_read() {
    for (text, name, position, dim, category) in [
        ("x=Vi(3)", Some("x"), None, 3, Category::I),
        (" _Y2 = Vj ( 1 , 3 ) ", Some("_Y2"), Some(1), 3, Category::J),
        ("l=Pm(1)", Some("l"), None, 1, Category::Parameter),
        ("k=Vij(2)", Some("k"), None, 2, Category::Pair),
        ("Vij(4,2)", None, Some(4), 2, Category::Pair),
        ("Vj(3)", None, None, 3, Category::J),
        ("Vi=Vj(0,2)", Some("Vi"), Some(0), 2, Category::J),
        ("Var(5,3,0)", None, Some(5), 3, Category::I),
        ("y=Var(0,3,1)", Some("y"), Some(0), 3, Category::J),
        ("Var(2,1,2)", None, Some(2), 1, Category::Parameter),
        ("Var(2,1,3)", None, Some(2), 1, Category::Pair),
    ] {
        assert_eq!(parse_alias(text), Ok(Alias { name: name.map(String::from), position, dim, category }));
    }
}

#[test]
fn errors_point_at_the_cause_and_advise() {
    for (before, cause, after, says) in [
        ("", "", "", "`x=Vi(3)`"),
        ("x", "", "", "`=` or `(`"),
        ("", "2", "x=Vi(3)", "a name"),
        ("", "σ", "=Pm(1)", "ASCII"),
        ("x=", "Vx", "(3)", "write `Vi`"),
        ("", "Vy", "(0,3)", "write `Vj`"),
        ("x=", "vi", "(3)", "the kinds are"),
        ("x=Vi(", "0", ")", "dimension 0"),
        ("x=Vi(", ")", "", "whole number"),
        ("x=Vi(", "-", "1)", "whole number"),
        ("x=Vi(", "2.5", ")", "whole number"),
        ("x=Vi(", "99999999999999999999", ",1)", "too large"),
        ("x=Vi(3", "", "", "`,` or `)`"),
        ("x=", "Vi(1,2,3)", "", "`Vi(position,dimension)`"),
        ("x=", "Var(1,2)", "", "`Var(position,dimension,category)`"),
        ("Var(0,1,", "4", ")", "unknown category"),
        ("x=Vi(3)", ",", "y=Vj(3)", "separately"),
    ] {
        let text = format!("{before}{cause}{after}");
        let error = parse_alias(&text).unwrap_err();
        assert_eq!(error.span, Span { start: before.len(), end: before.len() + cause.len() }, "{text:?}");
        let told = format!("{error}: {}", error.help.as_deref().unwrap_or_default());
        assert!(told.contains(says), "{text:?}: {told}");
    }
}
