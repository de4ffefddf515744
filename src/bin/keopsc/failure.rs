//! Why a command stopped: its exit code, and the message for the user.

use std::fmt::{self, Display};

use miette::{Diagnostic, GraphicalReportHandler, GraphicalTheme, LabeledSpan, SourceCode};

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    exit_code: u8,
    message: String,
    help: Option<String>,
    formula: Option<String>,
    labels: Vec<LabeledSpan>,
}

impl Failure {
    /// Bad usage or bad input.
    pub fn input(message: impl Display) -> Self {
        Self { exit_code: 2, message: message.to_string(), help: None, formula: None, labels: Vec::new() }
    }

    /// A job that failed, or that lacks a driver or a compiler.
    pub fn job(message: impl Display) -> Self {
        Self { exit_code: 1, ..Self::input(message) }
    }

    /// Says what would work.
    pub fn fix(self, help: impl Display) -> Self {
        Self { help: Some(help.to_string()), ..self }
    }

    /// Adds another way out.
    pub fn also(self, more: &str) -> Self {
        Self { help: self.help.map(|help| format!("{help}; {more}")), ..self }
    }

    /// Names the option or the file that the message is about.
    pub fn within(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Takes over the help of `diagnostic`, and the places in the formula that it points to.
    pub fn explained_by(self, diagnostic: &dyn Diagnostic) -> Self {
        let every_line = u32::MAX as usize;
        let source = diagnostic.source_code().and_then(|s| s.read_span(&(0, 0).into(), 0, every_line).ok());
        let labels: Vec<LabeledSpan> = diagnostic.labels().into_iter().flatten().collect();
        let formula = source.map(|source| {
            // A label at the very end is drawn only if there is something to point at.
            let at_end = labels.iter().any(|label| label.offset() >= source.data().len());
            format!("{}{}", String::from_utf8_lossy(source.data()), if at_end { " " } else { "" })
        });
        Self { help: diagnostic.help().map(|help| help.to_string()), formula, labels, ..self }
    }

    pub fn exit_code(&self) -> u8 {
        self.exit_code
    }

    /// The whole message. The plain form is ASCII art with unbroken lines, for logs and `grep`.
    pub fn render(&self, terminal: bool) -> String {
        let mut theme = if terminal { GraphicalTheme::default() } else { GraphicalTheme::none() };
        theme.characters.error = "error:".into();
        let mut text = String::new();
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
        match handler.render_report(&mut text, self) {
            Ok(()) => text.trim_start().to_owned(),
            Err(fmt::Error) => format!("error: {self}\n"),
        }
    }
}

impl Diagnostic for Failure {
    fn help(&self) -> Option<Box<dyn Display + '_>> {
        self.help.as_ref().map(|help| Box::new(help) as _)
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        self.formula.as_ref().map(|formula| formula as _)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        self.formula.as_ref().map(|_| Box::new(self.labels.iter().cloned()) as _)
    }
}

/// `1 row`, `2 rows`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// As [`Failure::input`], with a message as in `format!`.
macro_rules! bad_input {
    ($($message:tt)*) => { $crate::failure::Failure::input(format!($($message)*)) };
}

pub(crate) use bad_input;
