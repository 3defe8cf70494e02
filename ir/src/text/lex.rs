//! Reading words, quoted names and punctuation, and pointing at the place of an error.

/// Text that is not a valid graph, with the place and the cause.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("line {line}, column {column}: {message}\n  | {excerpt}\n  | {:>caret$}", "^")]
#[non_exhaustive]
pub struct ParseError {
    /// The line, counted from 1.
    pub line: usize,
    /// The column in characters, counted from 1.
    pub column: usize,
    /// What is wrong there.
    pub message: String,
    excerpt: String,
    caret: usize,
}

pub(super) type Parsed<T> = Result<T, ParseError>;

/// Whether `c` can stand in a name or number without quotes.
pub(super) fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-' | '+' | '/')
}

/// A place in the text, always at the start of a token. Comments run from `;` to the end of the line.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        let text = text.trim_start_matches('\u{feff}');
        let mut cursor = Self { text, rest: text };
        cursor.advance(0);
        cursor
    }

    fn advance(&mut self, bytes: usize) {
        self.rest = self.rest[bytes..].trim_start();
        while self.rest.starts_with(';') {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
    }

    pub fn error(&self, message: impl ToString) -> ParseError {
        const CONTEXT: usize = 60;
        let before = &self.text[..self.text.len() - self.rest.len()];
        let start = before.rsplit('\n').next().unwrap_or_default();
        let column = start.chars().count() + 1;
        let skipped = column.saturating_sub(CONTEXT);
        let after = self.rest.lines().next().unwrap_or_default().chars().take(CONTEXT);
        let excerpt = start.chars().skip(skipped).chain(after).map(|c| if c.is_control() { ' ' } else { c }).collect();
        let line = before.matches('\n').count() + 1;
        ParseError { line, column, message: message.to_string(), excerpt, caret: column - skipped }
    }

    /// Blames the error of `result` on this place.
    pub fn blame<T>(&self, result: Result<T, impl ToString>) -> Parsed<T> {
        result.map_err(|error| self.error(error))
    }

    pub fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    pub fn eat(&mut self, mark: char) -> bool {
        let found = self.peek() == Some(mark);
        if found {
            self.advance(mark.len_utf8());
        }
        found
    }

    pub fn expect(&mut self, mark: char) -> Parsed<()> {
        if self.eat(mark) { Ok(()) } else { Err(self.error(format!("expected `{mark}`"))) }
    }

    /// An unquoted word or number; `what` describes it in the error.
    pub fn word(&mut self, what: &str) -> Parsed<&'a str> {
        let word = &self.rest[..self.rest.find(|c| !is_word_char(c)).unwrap_or(self.rest.len())];
        if word.is_empty() {
            return Err(self.error(format!("expected {what}")));
        }
        self.advance(word.len());
        Ok(word)
    }

    pub fn eat_word(&mut self, keyword: &str) -> bool {
        let found = self.rest.strip_prefix(keyword).is_some_and(|rest| !rest.starts_with(is_word_char));
        if found {
            self.advance(keyword.len());
        }
        found
    }

    pub fn number<T: std::str::FromStr>(&mut self, what: &str) -> Parsed<T> {
        let start = *self;
        self.word(what)?.parse().map_err(|_| start.error(format!("expected {what}")))
    }

    /// A word, or any text in quotes with Rust's escapes.
    pub fn name(&mut self) -> Parsed<String> {
        let Some(quoted) = self.rest.strip_prefix('"') else { return self.word("a name").map(str::to_owned) };
        let (mut chars, mut name) = (quoted.chars(), String::new());
        loop {
            let c = match chars.next().ok_or_else(|| self.error("this quote is never closed"))? {
                '"' => break,
                '\\' => unescape(&mut chars).ok_or_else(|| self.error("this name has a bad escape"))?,
                c => c,
            };
            name.push(c);
        }
        self.advance(self.rest.len() - chars.as_str().len());
        Ok(name)
    }

    /// Reads items between `open` and `close`, separated by commas.
    pub fn list<T>(
        &mut self,
        [open, close]: [char; 2],
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        self.expect(open)?;
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(',') && self.peek() != Some(close) {
                return Err(self.error(format!("expected `,` or `{close}`")));
            }
        }
        Ok(items)
    }
}

fn unescape(chars: &mut std::str::Chars<'_>) -> Option<char> {
    match chars.next()? {
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        'u' => {
            let (digits, rest) = chars.as_str().strip_prefix('{')?.split_once('}')?;
            *chars = rest.chars();
            char::from_u32(u32::from_str_radix(digits, 16).ok()?)
        }
        c => matches!(c, '"' | '\'' | '\\').then_some(c),
    }
}
