//! Splits PTX into words, strings and punctuation.

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub text: &'a str,
    pub line: usize,
}

pub fn tokens(source: &str) -> Vec<Token<'_>> {
    let (mut tokens, mut rest, mut line) = (Vec::new(), source, 1);
    while let Some(first) = rest.chars().next() {
        let through = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| 1 + at + end.len());
        let (len, keep) = match first {
            '/' if rest.starts_with("//") => (through("\n"), false),
            '/' if rest.starts_with("/*") => (through("*/"), false),
            '"' => (through("\""), true),
            _ if first.is_ascii() && is_word_byte(first as u8) => (word_len(rest.as_bytes()), true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        let (text, after) = rest.split_at(len);
        if keep {
            tokens.push(Token { text, line });
        }
        line += text.bytes().filter(|&byte| byte == b'\n').count();
        rest = after;
    }
    tokens
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.')
}

/// An opcode is one word with its modifiers, while directives such as `.reg.b32` split at each dot.
fn word_len(text: &[u8]) -> usize {
    let mut len = 1;
    loop {
        match text[len..] {
            [b'.', ..] if text[0] == b'.' => return len,
            [b':', b':', ..] => len += 2,
            [byte, ..] if is_word_byte(byte) => len += 1,
            _ => return len,
        }
    }
}
