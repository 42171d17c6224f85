//! Splits PTX into words, quoted strings and single marks.

use super::SyntaxError;

pub type Parsed<T> = Result<T, SyntaxError>;

pub struct Lexer<'a> {
    rest: &'a str,
    /// The next token, which is empty at the end of the text.
    token: &'a str,
    line: u32,
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.')
}

/// A mnemonic is one word with all its dots, but directives are separate even in `.reg.b32`.
fn word_length(text: &[u8]) -> usize {
    let mut length = 1;
    loop {
        match text[length..] {
            [b'.', ..] if text[0] == b'.' => return length,
            [b':', b':', ..] => length += 2,
            [byte, ..] if is_in_word(byte) => length += 1,
            _ => return length,
        }
    }
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut lexer = Self { rest: text, token: "", line: 1 };
        lexer.take();
        lexer
    }

    pub fn peek(&self) -> &'a str {
        self.token
    }

    pub fn line(&self) -> u32 {
        self.line
    }

    pub fn take(&mut self) -> &'a str {
        self.skip_blanks();
        let length = match self.rest.as_bytes() {
            [b'"', ..] => self.rest[1..].find('"').map_or(self.rest.len(), |end| end + 2),
            text @ [first, ..] if is_in_word(*first) => word_length(text),
            _ => self.rest.chars().next().map_or(0, char::len_utf8),
        };
        let (next, rest) = self.rest.split_at(length);
        self.rest = rest;
        std::mem::replace(&mut self.token, next)
    }

    fn skip_blanks(&mut self) {
        loop {
            let length = match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                [b'/', b'*', ..] => self.rest.find("*/").map_or(self.rest.len(), |end| end + 2),
                [byte, ..] if byte.is_ascii_whitespace() => 1,
                _ => return,
            };
            let (skipped, rest) = self.rest.split_at(length);
            self.line += skipped.bytes().filter(|&byte| byte == b'\n').count() as u32;
            self.rest = rest;
        }
    }

    /// Takes the next token if it is `token`.
    pub fn accept(&mut self, token: &str) -> bool {
        let is_next = self.token == token;
        if is_next {
            self.take();
        }
        is_next
    }

    pub fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.accept(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    pub fn word(&mut self) -> Parsed<&'a str> {
        if self.token.bytes().next().is_some_and(is_in_word) { Ok(self.take()) } else { Err(self.unexpected("a name")) }
    }

    pub fn integer(&mut self) -> Parsed<i64> {
        let is_negative = self.accept("-");
        let (digits, radix) = match self.token.trim_end_matches('U') {
            text if text.starts_with("0x") || text.starts_with("0X") => (&text[2..], 16),
            text if text.starts_with("0b") => (&text[2..], 2),
            text if text.starts_with('0') => (text, 8),
            text => (text, 10),
        };
        let value = u64::from_str_radix(digits, radix).map_err(|_| self.unexpected("an integer"))? as i64;
        self.take();
        Ok(if is_negative { value.wrapping_neg() } else { value })
    }

    /// Items with commas between them, up to and including `close`.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Passes over a directive that ends with its line.
    pub fn skip_line(&mut self) {
        self.rest = &self.rest[self.rest.find('\n').unwrap_or(self.rest.len())..];
        self.take();
    }

    pub fn skip_past(&mut self, token: &str) -> Parsed<()> {
        while !self.token.is_empty() && self.token != token {
            self.take();
        }
        self.expect(token)
    }

    pub fn unexpected(&self, wanted: &str) -> SyntaxError {
        SyntaxError { line: self.line, reason: format!("expected {wanted}, and found `{}`", self.token) }
    }
}
