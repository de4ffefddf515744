//! The commands and their options. A release may add to the snapshot, and never takes from it.

use crate::support::{Sandbox, assert_mentions};

#[test]
fn every_command() {
    let sandbox = Sandbox::new();
    let commands = [
        "",
        "run",
        "fit",
        "predict",
        "compile",
        "explain",
        "cache",
        "cache prune",
        "doctor",
        "completions",
        "show",
        "transport",
    ];
    let help =
        |command| format!("$ keopsc {command} -h\n{}", sandbox.keopsc(&format!("{command} -h")).succeeds());
    insta::assert_snapshot!(commands.map(help).join("\n"));
}

#[test]
fn shells_complete_the_options() {
    let sandbox = Sandbox::new();
    let script = r#"source <("$0" completions bash); COMP_WORDS=(keopsc run --cot) COMP_CWORD=2
        _keopsc keopsc --cot run; echo "${COMPREPLY[@]}""#;
    sandbox.shell(script).prints("--cotangent\n");
    for shell in ["zsh", "fish"] {
        assert_mentions(sandbox.keopsc(&format!("completions {shell}")).succeeds(), &["center-rows"]);
    }
}
