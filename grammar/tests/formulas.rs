//! What formulas parse to, and what the bad ones are told.

use keopsc_grammar::{Expr, ExprId, MAX_NESTING, MAX_TEXT_BYTES, Span, Tree, parse};

/// The result with every operation in parentheses, built in one sweep, which needs post-order.
fn shape(text: &str) -> String {
    let tree = parse(text).unwrap();
    let mut shapes: Vec<String> = Vec::new();
    for expr in tree.exprs() {
        let join = |ids: &[ExprId]| ids.iter().map(|id| &*shapes[id.index()]).collect::<Vec<_>>().join(" ");
        shapes.push(match expr {
            Expr::Number(value) => value.to_string(),
            Expr::Name(name) => name.clone(),
            Expr::Call { name, args, .. } => format!("{name}{{{}}}", join(args)),
            Expr::List(items) => format!("[{}]", join(items)),
            Expr::Prefix(op, a) => format!("({}{})", op.symbol(), shapes[a.index()]),
            Expr::Infix(op, a, b) => format!("({}{}{})", shapes[a.index()], op.symbol(), shapes[b.index()]),
        });
    }
    shapes.swap_remove(tree.root().index())
}

fn slice(text: &str, span: Span) -> &str {
    &text[span.start..span.end]
}

fn node_texts<'a>(text: &'a str, tree: &Tree) -> Vec<&'a str> {
    (0..tree.exprs().len()).map(|index| slice(text, tree.span_at(index))).collect()
}

#[test]
fn precedence_is_that_of_python() {
    for (text, expected) in [
        ("x+u|y-v", "((x+u)|(y-v))"),
        ("x|y|v", "((x|y)|v)"),
        ("x|y<a+b", "((x|y)<(a+b))"),
        ("-x|y", "((-x)|y)"),
        ("x-y-u+v", "(((x-y)-u)+v)"),
        ("x/q/p*y", "(((x/q)/p)*y)"),
        ("-x**2", "(-(x**2))"),
        ("-x*y", "((-x)*y)"),
        ("x**-2*y", "((x**(-2))*y)"),
        ("x**-y**z", "(x**(-(y**z)))"),
        ("x**2**3", "(x**(2**3))"),
        ("x--y*-a+-+b", "((x-((-y)*(-a)))+(-(+b)))"),
        ("(a<=b)!=(c>=d)", "((a<=b)!=(c>=d))"),
        ("x==f(a>b,c<d)", "(x==f{(a>b) (c<d)})"),
    ] {
        assert_eq!(shape(text), expected);
    }
}

#[test]
fn numbers_take_every_decimal_form() {
    assert_eq!(shape("f(3,0.5,.5,2.,1e-3,1.5E2,2.e+1,16777217)"), "f{3 0.5 0.5 2 0.001 150 20 16777217}");
}

#[test]
fn lists_are_arguments() {
    assert_eq!(shape("f([2,3],(2,3),(3,),(3),[3],[],())"), "f{[2 3] [2 3] [3] 3 [3] [] []}");
    assert_eq!(shape("f(Ind(2,3),I(),[x+1,g([pi]),],)"), "f{Ind{2 3} I{} [(x+1) g{[pi]}]}");
}

#[test]
fn layout_does_not_matter() {
    let clean = parse("r=x-y;Exp(-r)").unwrap();
    for text in [
        "\u{feff}r = x - y;\r\nExp(-r);\r\n",
        "# é (\nr = x # ;\r - y; Exp\n(\t-r) # end",
        "r\u{a0}=\u{2009}x-y;\u{3000}((Exp((-(r)))))\u{2028}",
    ] {
        assert_eq!(parse(text).unwrap(), clean, "{text:?}");
    }
    for other in ["s=x-y;Exp(-r)", "r=x+y;Exp(-r)", "r=y-x;Exp(-r)", "r=x-y;Log(-r)", "r=x-y;Exp(+r)"] {
        assert_ne!(parse(other).unwrap(), clean);
    }
}

#[test]
fn statements_follow_each_other_in_the_arena() {
    let text = "r = (a+b)*2; r = -(r); f(r, [1])";
    let tree = parse(text).unwrap();
    assert_eq!(
        node_texts(text, &tree),
        ["a", "b", "a+b", "2", "(a+b)*2", "r", "-(r)", "r", "1", "[1]", "f(r, [1])"]
    );
    let bindings: Vec<_> =
        tree.bindings().iter().map(|b| (&*b.name, b.name_span.start, b.value.index())).collect();
    assert_eq!(bindings, [("r", 0, 4), ("r", 13, 6)]);
    assert!(matches!(&tree.exprs()[10], Expr::Call { name_span, .. } if slice(text, *name_span) == "f"));
    assert_eq!(slice(text, tree.span(tree.root())), "f(r, [1])");
}

#[test]
fn errors_point_at_the_cause_and_advise() {
    // The text before the cause, the cause, the text after it, and part of the message or the help.
    for (before, cause, after, says) in [
        ("", "", "", "empty"),
        ("", "", " # nothing\n", "empty"),
        ("x", "^", "2", "`**`"),
        ("x", "²", "", "`**`"),
        ("x ", "%", " 2", "Mod("),
        ("x", "[", "0]", "Elem("),
        ("2", "x", "", "`2*x`"),
        ("2", "(", "x)", "`2*x`"),
        ("1", "e", "+", "`1e-3`"),
        ("1.2", ".3", "", "one point"),
        ("x ", "−", " y", "type `-`"),
        ("x", "\u{200b}", "", "U+200B"),
        ("x", "\u{1b}", "", "U+001B"),
        ("x/", "σ", "", "ASCII"),
        ("x", ".", "sum()", "not methods"),
        ("x/", "/", "2", "Floor("),
        ("", "|", "x|", "Abs("),
        ("Exp", "(", "-f(x)", "never closed"),
        ("f", "(", "x,", "never closed"),
        ("r = ", "(", "x; r)", "never closed"),
        ("x", ")", "", "closes nothing"),
        ("f(", "[1,2)", ")", "close it with `]`"),
        ("x+", "", "  ", "the end of the text"),
        ("f(x+", ")", "", "expected a number"),
        ("f(x,", ",", "y)", "expected a number"),
        ("f(x ", "y", ")", "separate arguments"),
        ("x*", "1e999", "", "too large"),
        ("a<b+1", "<=", "c", "do not chain"),
        ("0", ",", "5*x", "`0.5`"),
        ("x*", "(0,5)", "", "`0.5`"),
        ("", "[x+y]", "*2", "group with"),
        ("x*", "()", "", "put a value"),
        ("f(", "[1]", "+2)", "whole argument"),
        ("f(-", "(1,2)", ")", "whole argument"),
        ("f([", "[1]", "])", "whole argument"),
        ("f((", "(1,2)", "))", "whole argument"),
        ("", "r", " = x;", "no result"),
        ("", "x+1", "; y", "has no name"),
        ("x;", ";", "", "end of the formula"),
        ("r = x\n", "r", "*2", "with `;`"),
        ("f(x", "=", "1)", "`==`"),
    ] {
        let text = format!("{before}{cause}{after}");
        let error = parse(&text).unwrap_err();
        assert_eq!(error.span, Span { start: before.len(), end: before.len() + cause.len() }, "{text:?}");
        let told = format!("{error}: {}", error.help.as_deref().unwrap_or_default());
        assert!(told.contains(says), "{text:?}: {told}");
    }
}

#[test]
fn a_huge_token_makes_a_short_message() {
    for text in ["9".repeat(100_000), format!("x {}", "y".repeat(100_000))] {
        assert!(parse(&text).unwrap_err().message.len() < 100);
    }
}

#[test]
fn limits_are_exact() {
    for opener in ["(", "f("] {
        let nested = |depth: usize| parse(&format!("{}x{}", opener.repeat(depth), ")".repeat(depth)));
        assert!(nested(MAX_NESTING).is_ok());
        assert_eq!(nested(MAX_NESTING + 1).unwrap_err().message, "brackets are nested more than 1000 deep");
    }
    assert!(parse(&"x".repeat(MAX_TEXT_BYTES)).is_ok());
    assert!(parse(&"x".repeat(MAX_TEXT_BYTES + 1)).unwrap_err().message.contains("limit is 1048576"));
}

#[test]
fn the_longest_chains_need_no_stack() {
    let check = || {
        for link in ["x+", "x**", "-", "x**-", "r = x; ", "f(x)*"] {
            let text = link.repeat((MAX_TEXT_BYTES - 1) / link.len()) + "x";
            let tree = parse(&text).unwrap();
            assert!(tree.to_string() == text && tree.clone() == tree, "{link}");
        }
    };
    std::thread::Builder::new().stack_size(64 << 10).spawn(check).unwrap().join().unwrap();
}
