//! Tells a formula or a value that starts with `-` from an option.
//!
//! clap would read `-v*x` or `-omega*x` as short options, and everything after `--` as a formula. So the words
//! are rewritten first: each option is joined to its value, and the formula goes last, after `--`.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use clap::{Arg, ArgAction, Command};

/// How strongly a word claims to be the formula, from weakest to strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    /// An option, and no formula.
    None,
    /// `-v`, where `v` is a variable.
    Flag,
    /// `-ofile` or `-omega`.
    JoinedOption,
    /// `--x`: a formula, unless there is another, and then a mistyped option.
    UnknownLong,
    /// `-x`, likewise.
    UnknownShort,
    Certain,
    /// The word after `--`.
    Escaped,
}

struct Word<'a> {
    text: OsString,
    claim: Claim,
    /// The repeatable option that this word follows, and is a further value of unless it is the formula.
    follows: Option<&'a Arg>,
}

pub fn disambiguate(mut program: Command, mut words: Vec<OsString>) -> Vec<OsString> {
    program.build();
    let named = words.iter().enumerate().skip(1).find(|(_, word)| !word.as_encoded_bytes().starts_with(b"-"));
    let found = named.and_then(|(place, name)| Some((place, program.find_subcommand(name)?)));
    let Some((place, command)) = found.filter(|(_, command)| command.get_positionals().next().is_some())
    else {
        return words;
    };
    let mut rest = classify(command, &words.split_off(place + 1));
    let strongest = rest.iter().map(|word| word.claim).max().filter(|&claim| claim > Claim::None);
    // A table is optional, and a further word of a list is one only if it names a file.
    let is_optional = command.get_positionals().any(|own| own.get_id() == "table");
    let is_first = |word: &Word| Some(word.claim) == strongest;
    let formula = rest.iter().position(|word| {
        is_first(word) && !(is_optional && (word.follows.is_some() || word.claim < Claim::Certain))
    });
    let has_points = rest.iter().any(|word| word.text.as_encoded_bytes().starts_with(b"--x="));
    let is_table =
        |word: &Word| is_optional && !has_points && is_first(word) && Path::new(&word.text).is_file();
    let formula = formula.or_else(|| rest.iter().position(is_table)).map(|place| rest.remove(place));
    let mut strays = Vec::new();
    for word in rest {
        match (word.claim >= Claim::Certain, word.follows) {
            (true, Some(option)) => words.push(joined(option, &word.text)),
            (true, None) => strays.push(word.text),
            (false, _) => words.push(word.text),
        }
    }
    words.push("--".into());
    words.extend(formula.map(|word| word.text).into_iter().chain(strays));
    words
}

fn classify<'a>(command: &'a Command, words: &[OsString]) -> Vec<Word<'a>> {
    let mut classified: Vec<Word> = Vec::new();
    let mut follows = None;
    let mut rest = words.iter().peekable();
    while let Some(word) = rest.next() {
        let is_value = |next: &&OsString| long_option(command, next).is_none();
        let option = long_option(command, word).or_else(|| short_option(command, word));
        let (text, claim) = if word == "--" {
            let Some(formula) = rest.next() else { break };
            (formula.clone(), Claim::Escaped)
        } else if let Some(option) = option {
            let wants_value = option.get_action().takes_values() && !word.as_encoded_bytes().contains(&b'=');
            match rest.next_if(|next| wants_value && is_value(next)) {
                Some(value) => (joined(option, value), Claim::None),
                None if negates_variable(word, words) => (word.clone(), Claim::Flag),
                None => (word.clone(), Claim::None),
            }
        } else {
            let is_mistyped_value = classified.last().is_some_and(|last| last.claim == Claim::UnknownLong);
            (
                word.clone(),
                if is_mistyped_value { Claim::None } else { claim_of(command, &word.to_string_lossy()) },
            )
        };
        if claim != Claim::Certain {
            follows = option.filter(|option| matches!(option.get_action(), ArgAction::Append));
        }
        classified.push(Word { text, claim, follows });
    }
    classified
}

/// The option that `--name` or `--name=value` names.
fn long_option<'a>(command: &'a Command, word: &OsStr) -> Option<&'a Arg> {
    let word = word.to_string_lossy();
    let name = word.strip_prefix("--")?.split('=').next()?;
    command.get_arguments().find(|option| option.get_long() == Some(name))
}

/// The option that `-o`, `-o=value`, `-v` or `-vv` names.
fn short_option<'a>(command: &'a Command, word: &OsStr) -> Option<&'a Arg> {
    let word = word.to_string_lossy();
    let mut letters = word.strip_prefix('-')?.chars();
    let letter = letters.next()?;
    let option = command.get_arguments().find(|option| option.get_short() == Some(letter))?;
    let rest = letters.as_str();
    let is_whole = match option.get_action() {
        ArgAction::Count => rest.chars().all(|again| again == letter),
        action => {
            rest.is_empty() || action.takes_values() && rest.starts_with('=') && !rest.starts_with("==")
        }
    };
    is_whole.then_some(option)
}

/// Whether `word` is `-name`, and some other word binds or declares `name`.
fn negates_variable(word: &OsStr, words: &[OsString]) -> bool {
    let Some(name) = word.to_str().and_then(|word| word.strip_prefix('-')) else { return false };
    words.iter().any(|other| other.to_string_lossy().split('=').rev().skip(1).any(|part| part.trim() == name))
}

fn claim_of(command: &Command, word: &str) -> Claim {
    let Some(body) = word.strip_prefix('-') else { return Claim::Certain };
    let shorts = command.get_arguments().filter(|option| option.get_action().takes_values());
    if shorts.filter_map(Arg::get_short).any(|letter| body.starts_with(letter)) {
        let names_file = [".npy", ".csv", ".txt"].iter().any(|extension| word.ends_with(extension));
        return if names_file { Claim::None } else { Claim::JoinedOption };
    }
    let name = body.trim_start_matches('-').split('=').next().unwrap_or_default();
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_lowercase() || c == '-');
    match (is_name, body.starts_with('-')) {
        (true, true) => Claim::UnknownLong,
        (true, false) => Claim::UnknownShort,
        (false, _) => Claim::Certain,
    }
}

fn joined(option: &Arg, value: &OsStr) -> OsString {
    let mut word = OsString::from(format!("--{}=", option.get_long().unwrap_or_default()));
    word.push(value);
    word
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::options::CommandLine;

    fn rewritten(line: &str) -> String {
        let words = format!("keopsc {line}").split(' ').map(OsString::from).collect();
        disambiguate(CommandLine::command(), words)[1..].join(OsStr::new(" ")).into_string().unwrap()
    }

    #[test]
    fn the_formula_is_found_wherever_it_stands() {
        for formula in ["x", "-x", "-x*y", "--x", "-x-y", "-v*x", "-h*x", "-omega/x", "-o*x", "-1", "-Exp(x)"]
        {
            let expected = format!("run --i=x=1 -v --output=a -- {formula}");
            for line in ["F --i x=1 -v -o a", "--i x=1 F -v -o a", "--i x=1 -v -o a F"] {
                for written in [formula.to_owned(), format!("-- {formula}")] {
                    assert_eq!(rewritten(&format!("run {}", line.replace('F', &written))), expected);
                }
            }
        }
    }

    #[test]
    fn values_may_start_with_a_dash() {
        assert_eq!(
            rewritten("-v run --weight -b --cotangent -1,2 x"),
            "-v run --weight=-b --cotangent=-1,2 -- x"
        );
        assert_eq!(rewritten("run x --weight --over i"), "run --weight --over=i -- x");
    }

    #[test]
    fn a_flag_is_the_formula_only_if_it_negates_a_variable_and_there_is_no_other() {
        assert_eq!(rewritten("run -v --i v=1"), "run --i=v=1 -- -v");
        assert_eq!(rewritten("run -v --i v=1 v"), "run -v --i=v=1 -- v");
        assert_eq!(rewritten("run -h --i x=1"), "run -h --i=x=1 --");
        assert_eq!(rewritten("run -oa.npy -omega"), "run -oa.npy -- -omega");
    }

    #[test]
    fn mistakes_are_left_for_clap_to_name() {
        assert_eq!(rewritten("run --devise cpu -x*y"), "run --devise cpu -- -x*y");
        assert_eq!(rewritten("run --devise cpu -x"), "run --devise cpu -- -x");
        assert_eq!(rewritten("run x + y"), "run -- x + y");
        assert_eq!(rewritten("cache prune --max-size 1"), "cache prune --max-size 1");
    }

    #[test]
    fn a_repeatable_option_takes_the_words_after_it() {
        assert_eq!(rewritten("run x --grad x y -o a b"), "run --grad=x --grad=y --output=a --output=b -- x");
    }
}
