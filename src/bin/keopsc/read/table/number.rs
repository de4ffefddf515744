//! What the text of one cell means.

const MISSING: [&str; 11] = ["", "-", "--", "?", ".", "na", "n/a", "<na>", "\\N", "null", "none"];
const FILL: &str = "remove that row or fill it in, or choose other columns, as in FILE:a,b; `fit TABLE --target` does so by itself";
const GROUP_MARKS: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// Reads a number with a decimal point or comma. Whether the table agrees on that mark is checked later.
pub fn parse(text: &str) -> Option<f64> {
    let respelled = || {
        let plain = |c| match c {
            ',' => '.',
            '−' => '-',
            // Fortran's exponent for double precision.
            'D' | 'd' => 'e',
            other => other,
        };
        text.chars().map(plain).collect::<String>().parse().ok()
    };
    let value: f64 = text.parse().ok().or_else(respelled)?;
    let overflowed = value.is_infinite() && text.ends_with(|c: char| c.is_ascii_digit());
    (!overflowed).then_some(value)
}

/// The same where the mark is known, so that any other stands between thousands.
pub fn with_decimal_mark(text: &str, mark: char) -> Option<f64> {
    let groups = |c: char| c != mark && GROUP_MARKS.contains(&c);
    if !text.contains(groups) {
        return parse(text);
    }
    let first = text.chars().find(|c| GROUP_MARKS.contains(c))?;
    (groups(first) && has_thousands(text)).then(|| parse(&text.replace(first, ""))).flatten().filter(|_| {
        text.chars().all(|c| c == first || !groups(c))
            && !text.split_once(mark).is_some_and(|own| own.1.contains(first))
    })
}

/// The decimal mark of a number that has the other mark between its thousands: `4,450.0`.
pub fn mark_after_groups(text: &str) -> Option<usize> {
    text.rfind(['.', ',']).filter(|_| text.contains('.') && text.contains(','))
}

pub fn boolean(text: &str) -> Option<f64> {
    let is = |words: [&str; 2]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
    if is(["true", "yes"]) { Some(1.0) } else { is(["false", "no"]).then_some(0.0) }
}

/// A cell in a table of numbers alone, where `yes` and `no` could be a header.
pub fn value(text: &str) -> Option<f64> {
    let grouped = || with_decimal_mark(text, text[mark_after_groups(text)?..].chars().next()?);
    parse(text).or_else(grouped).or_else(|| boolean(text).filter(|_| text.len() > 3))
}

pub fn is_integer(text: &str) -> bool {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether `text` can be read as digits in groups of three: `1,234`, `1.234,5`, `12 345`.
pub fn has_thousands(text: &str) -> bool {
    let text = text.trim_start_matches(['-', '+', '−']);
    let Some(mark) = text.chars().find(|c| GROUP_MARKS.contains(c)) else { return false };
    let whole = text.split(|c| c != mark && matches!(c, '.' | ',')).next().unwrap_or_default();
    let mut groups = whole.split(mark);
    let leads = groups.next().is_some_and(|g| is_integer(g) && g.len() <= 3 && !g.starts_with('0'));
    leads && groups.all(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()))
}

/// `#N/A`, `#DIV/0!` and their translations.
pub fn is_spreadsheet_error(text: &str) -> bool {
    text.strip_prefix('#').is_some_and(|code| {
        let shouted = code.len() > 2 && code.ends_with(['!', '?']) && !code.contains(char::is_lowercase);
        shouted || ["N/A", "N/B", "N/D", "NV", "Н/Д"].contains(&code)
    })
}

/// Whether a cell marks a missing value, or is NaN.
pub fn is_absent(text: &str) -> bool {
    !text.starts_with(|c: char| c.is_ascii_digit())
        && (is_missing(text) || ["nan", "-nan", "nat"].iter().any(|word| text.eq_ignore_ascii_case(word)))
}

pub fn is_missing(text: &str) -> bool {
    MISSING.iter().any(|word| text.eq_ignore_ascii_case(word)) || is_spreadsheet_error(text)
}

/// Whether a cell is a value, even a spoilt one, rather than a name.
pub fn resembles_value(text: &str) -> bool {
    let bare = text.trim_start_matches(|c: char| !c.is_alphanumeric());
    !text.is_empty() && (bare.starts_with(char::is_numeric) || parse(text).is_some() || is_missing(text))
}

/// What is wrong with a cell that is not a number, and the fix.
pub fn diagnose(text: &str) -> (String, &'static str) {
    let shown = shown(text);
    let bare = text.trim_matches(['(', ')', '-']);
    if text.is_empty() {
        ("the cell is empty".into(), FILL)
    } else if is_missing(text) {
        (format!("{shown} marks a missing value"), FILL)
    } else if parse(text).is_some() {
        (format!("{shown} is not finite"), FILL)
    } else if text.parse::<f64>().is_ok() {
        (format!("{shown} is too large for a 64-bit float"), "write inf if that is what it means")
    } else if has_thousands(text) {
        (format!("{shown} has a thousands separator"), "save the numbers without digit grouping")
    } else if (text.starts_with('(') && text.ends_with(')') || text.ends_with('-')) && parse(bare).is_some() {
        (format!("{shown} is not a number"), "write a negative number with the minus sign in front")
    } else if text.contains(|c: char| c.is_numeric() && !c.is_ascii()) {
        (format!("{shown} is not a number"), "write it with the ASCII digits 0 to 9")
    } else {
        (
            format!("{shown} is not a number"),
            "write a plain number such as -1.5e3, or start the line with # if it is not data",
        )
    }
}

/// A cell in quotes, short enough for a message and safe for a terminal.
pub fn shown(text: &str) -> String {
    const LONGEST: usize = 40;
    let start: String = text.chars().take(LONGEST).map(|c| if c.is_control() { ' ' } else { c }).collect();
    format!("`{start}{}`", if text.chars().nth(LONGEST).is_some() { "..." } else { "" })
}
