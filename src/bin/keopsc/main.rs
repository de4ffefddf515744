//! The `keopsc` command.

#![forbid(unsafe_code)]

mod argv;
mod array;
mod cache;
mod columns;
mod compile;
mod completions;
mod doctor;
mod encoding;
mod engine;
mod explain;
mod failure;
mod formula;
mod inputs;
mod interrupt;
mod job;
mod learn;
mod log;
mod options;
mod overwrite;
mod pairs;
mod precision;
mod progress;
mod ranks;
mod read;
mod records;
mod run;
mod source;
mod trace;
mod write;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::failure::{Failure, Result};
use crate::options::{Command, CommandLine};
use crate::ranks::Launch;

fn main() -> ExitCode {
    let words = argv::disambiguate(CommandLine::command(), std::env::args_os().collect());
    let command_line = CommandLine::parse_from(words);
    let command = &command_line.command;
    log::start(command_line.verbose, command.records().is_some_and(|records| records.trace.is_some()));
    interrupt::watch();
    command_line.header.inspect(|&has_header| _ = source::HAS_HEADER.set(has_header));
    overwrite::note_outputs(command);
    let (ranks, outcome) = match if command.is_shared() { Launch::join() } else { Ok(Launch::default()) } {
        Ok(ranks) => (ranks, execute(command)),
        Err(failure) => (Launch::default(), Err(failure)),
    };
    let Err(failure) = outcome else {
        ranks.finish();
        return ExitCode::SUCCESS;
    };
    let code = failure.exit_code();
    ranks.fail(failure, |failure| {
        let mut stderr = io::stderr();
        // With stderr closed, the exit code is all that is left to say.
        let _ = stderr.write_all(failure.render(stderr.is_terminal()).as_bytes());
    });
    ExitCode::from(code)
}

fn execute(command: &Command) -> Result<()> {
    match command {
        Command::Run(options) => run::execute(options),
        Command::Fit(options) => learn::fit::execute(options),
        Command::Predict(options) => learn::predict::execute(options),
        Command::Show { model } => learn::show::execute(model),
        Command::Transport(options) => learn::transport::execute(options),
        Command::Compile(options) => compile::execute(options),
        Command::Explain(options) => explain::execute(options),
        Command::Cache(action) => cache::execute(action),
        Command::Doctor(options) => doctor::execute(options),
        Command::Completions { shell } => completions::execute(*shell),
    }
}

impl From<keopsc::Error> for Failure {
    fn from(error: keopsc::Error) -> Self {
        let is_input = error.kind() == keopsc::ErrorKind::Input;
        (if is_input { Self::input(&error) } else { Self::job(&error) }).explained_by(&error)
    }
}

impl From<keopsc_runtime::Error> for Failure {
    fn from(error: keopsc_runtime::Error) -> Self {
        let failure = if error.is_bad_setting() { Self::input(&error) } else { Self::job(&error) };
        error.help().into_iter().fold(failure, Self::fix)
    }
}

impl From<keopsc_cache::CacheError> for Failure {
    fn from(error: keopsc_cache::CacheError) -> Self {
        Self::job(error)
    }
}
