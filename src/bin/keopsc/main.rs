//! The `keopsc` command.

#![forbid(unsafe_code)]

mod argv;
mod array;
mod cache;
mod compile;
mod doctor;
mod explain;
mod failure;
mod formula;
mod inputs;
mod job;
mod log;
mod options;
mod progress;
mod read;
mod run;
mod write;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::failure::Failure;
use crate::options::{Command, CommandLine};

fn main() -> ExitCode {
    let words = argv::disambiguate(CommandLine::command(), std::env::args_os().collect());
    let command_line = CommandLine::parse_from(words);
    log::start(command_line.verbose);
    let outcome = match &command_line.command {
        Command::Run(options) => run::execute(options),
        Command::Compile(options) => compile::execute(options),
        Command::Explain(options) => explain::execute(options),
        Command::Cache(action) => cache::execute(action),
        Command::Doctor { verify } => doctor::execute(*verify),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            let mut stderr = io::stderr();
            // With stderr closed, the exit code is all that is left to say.
            let _ = stderr.write_all(failure.render(stderr.is_terminal()).as_bytes());
            ExitCode::from(failure.exit_code())
        }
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
