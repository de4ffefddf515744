//! Keeps a command from replacing a file that it reads by something of another kind.

use std::path::Path;
use std::sync::OnceLock;

use keopsc_runtime::files::{Identity, identity};

use crate::failure::{Result, bad_input};
use crate::options::Command;

/// A file that is there, and that an option will replace.
struct Replaced {
    identity: Identity,
    option: &'static str,
    /// An array may take the place of the one that it was computed from.
    is_array: bool,
}

static REPLACED: OnceLock<Vec<Replaced>> = OnceLock::new();

pub fn note_outputs(command: &Command) {
    let (results, is_array) = match command {
        Command::Run(options) => (&options.output[..], true),
        Command::Predict(options) => (options.output.as_slice(), true),
        Command::Transport(options) => (options.output.as_slice(), true),
        Command::Fit(options) => (std::slice::from_ref(&options.output), false),
        Command::Compile(options) => (&options.output[..], false),
        Command::Explain(options) => (&options.run.output[..], true),
        _ => return,
    };
    let records = command
        .records()
        .into_iter()
        .flat_map(|records| [("--report", &records.report), ("--trace", &records.trace)]);
    let plan = if let Command::Transport(options) = command { &options.plan } else { &None };
    let records =
        records.chain([("--plan", plan)]).filter_map(|(option, path)| Some((option, path.as_ref()?, false)));
    let all = results.iter().map(|path| ("-o", path, is_array)).chain(records);
    REPLACED.get_or_init(|| {
        all.filter_map(|(option, path, is_array)| {
            Some(Replaced { identity: identity(path)?, option, is_array })
        })
        .collect()
    });
}

/// Refuses an input that an output would replace, unless both are arrays.
pub fn check_input(path: &Path, is_array: bool) -> Result<()> {
    let own = identity(path);
    let mut replaced = REPLACED.get().into_iter().flatten();
    let Some(Replaced { option, .. }) =
        replaced.find(|file| Some(&file.identity) == own.as_ref() && !(is_array && file.is_array))
    else {
        return Ok(());
    };
    Err(bad_input!("it is an input, and {option} would overwrite it")
        .fix(format!("give {option} a file of its own")))
}
