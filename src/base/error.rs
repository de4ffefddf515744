//! The one error type.

use std::fmt;

use keopsc_grammar::{Span, SyntaxError};
use miette::{Diagnostic, LabeledSpan, SourceCode};

/// The result of anything in this crate that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// How much of a long formula is shown on each side of a place, in bytes.
const CONTEXT: usize = 120;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The formula, an array or a setting is wrong.
    Input,
    /// A driver, a device or a compiler is missing.
    Unavailable,
    /// The job was valid, and failed.
    Failed,
    /// The progress callback stopped the job.
    Cancelled,
}

/// An error that names its cause. As a [`miette::Diagnostic`] it also points into the formula, and offers help.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    help: Option<String>,
    text: Option<String>,
    labels: Vec<(Span, String)>,
    /// Whether a GPU ran out of memory, so that another try may work.
    is_out_of_memory: bool,
    /// Whether every rank of the job has stopped for it.
    is_known_to_all: bool,
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: abridged(message.into()),
            help: None,
            text: None,
            labels: Vec::new(),
            is_out_of_memory: false,
            is_known_to_all: false,
        }))
    }

    pub(crate) fn input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub(crate) fn syntax(error: SyntaxError, text: &str) -> Self {
        Self::input(error.message).label(error.span, "here").with_help(error.help).in_text(text)
    }

    pub(crate) fn with_help(mut self, help: impl Into<Option<String>>) -> Self {
        self.0.help = help.into().map(abridged);
        self
    }

    pub(crate) fn advise(self, help: impl Into<String>) -> Self {
        self.with_help(help.into())
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.0.is_out_of_memory
    }

    pub(crate) fn known_to_all(mut self) -> Self {
        self.0.is_known_to_all = true;
        self
    }

    pub(crate) fn is_known_to_all(&self) -> bool {
        self.0.is_known_to_all
    }

    pub(crate) fn label(mut self, span: Span, label: impl Into<String>) -> Self {
        self.0.labels.push((span, label.into()));
        self
    }

    /// Attaches the text that the labels point into. If a line is too long to show, only the part near
    /// the last label is kept.
    pub(crate) fn in_text(mut self, text: &str) -> Self {
        let Some(&(last, _)) = self.0.labels.last() else { return self };
        let (start, end) = match text.lines().any(|line| line.len() > 8 * CONTEXT) {
            true => (
                text.floor_char_boundary(last.start.saturating_sub(CONTEXT)),
                text.ceil_char_boundary(last.start + CONTEXT),
            ),
            false => (0, text.len()),
        };
        self.0.labels.retain(|(span, _)| span.end >= start && span.start <= end);
        for (span, _) in &mut self.0.labels {
            *span = Span { start: span.start.max(start) - start, end: span.end.min(end) - start };
        }
        self.0.text = Some(text[start..end].to_owned());
        self
    }
}

#[doc(hidden)]
impl From<keopsc_runtime::Error> for Error {
    fn from(error: keopsc_runtime::Error) -> Self {
        let kind = match () {
            _ if error.is_bad_setting() => ErrorKind::Input,
            _ if error.is_missing() => ErrorKind::Unavailable,
            _ => ErrorKind::Failed,
        };
        let mut converted = Self::new(kind, error.to_string()).with_help(error.help());
        converted.0.is_out_of_memory = error.is_out_of_memory();
        converted
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// All of it, for a person, since `?` in `main` and `unwrap` print this.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, help, text, labels, .. } = &*self.0;
        f.write_str(message)?;
        for (text, (span, label)) in text.iter().flat_map(|text| std::iter::repeat(text).zip(labels)) {
            let (before, rest) = text.split_at(text.floor_char_boundary(span.start));
            let [before, rest] =
                [before.rsplit('\n').next(), rest.lines().next()].map(Option::unwrap_or_default);
            let marked = rest.char_indices().take_while(|&(at, _)| span.start + at < span.end).count();
            let indent: String = before.chars().map(|c| if c == '\t' { c } else { ' ' }).collect();
            write!(f, "\n    {before}{rest}\n    {indent}{} {label}", "^".repeat(marked.max(1)))?;
        }
        help.iter().try_for_each(|help| write!(f, "\nhelp: {help}"))
    }
}

impl std::error::Error for Error {}

impl Diagnostic for Error {
    fn help(&self) -> Option<Box<dyn fmt::Display + '_>> {
        self.0.help.as_ref().map(|help| Box::new(help) as _)
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        self.0.text.as_ref().map(|text| text as _)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        let labels = self.0.labels.iter().map(|(span, label)| LabeledSpan::at(span.start..span.end, label));
        self.0.text.as_ref().map(|_| Box::new(labels) as _)
    }
}

/// Cuts short any word that is too long to read, as a name can be.
fn abridged(text: String) -> String {
    const LONGEST: usize = 4 * CONTEXT;
    let cut = |word: &str| match word.len() > LONGEST {
        true => format!(
            "{}…{}",
            &word[..word.floor_char_boundary(40)],
            &word[word.ceil_char_boundary(word.len() - 40)..]
        ),
        false => word.to_owned(),
    };
    if text.len() <= LONGEST { text } else { text.split_inclusive(char::is_whitespace).map(cut).collect() }
}

/// "did you mean ..?", if one of the candidates is close to the name.
pub(crate) fn suggestion<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let name = name.to_lowercase();
    let near = candidates
        .into_iter()
        .filter(|candidate| candidate.len().abs_diff(name.len()) <= 3 && name.len() < 64);
    let scored = near.map(|candidate| (strsim::osa_distance(&name, &candidate.to_lowercase()), candidate));
    let (distance, best) = scored.min()?;
    (distance <= name.len().div_ceil(3).min(name.len().saturating_sub(1)))
        .then(|| format!("did you mean `{best}`?"))
}

/// An error of the kind [`ErrorKind::Input`], with a message as in `format!`.
macro_rules! bad_input {
    ($($message:tt)*) => { $crate::base::Error::input(format!($($message)*)) };
}

pub(crate) use bad_input;
