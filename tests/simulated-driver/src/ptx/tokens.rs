//! A module's text as words and punctuation. Comments and debug information are dropped.

use super::Result;
use super::syntax::Name;

#[derive(Clone, Copy, Default)]
pub struct Tokens {
    /// It starts with the next token, which has this length and is on this line.
    rest: Name,
    length: usize,
    next_line: usize,
    line: usize,
}

impl Tokens {
    pub fn new(text: Name) -> Self {
        let mut tokens = Self { rest: text, length: 0, next_line: 1, line: 0 };
        tokens.advance(0);
        tokens
    }

    /// The next token, which is empty at the end.
    pub fn peek(&self) -> Name {
        &self.rest[..self.length]
    }

    /// Of the token that was taken last.
    pub fn line(&self) -> usize {
        self.line
    }

    /// Goes past the brace that closes the one taken last.
    pub fn skip_scope(&mut self) -> Result {
        let (mut depth, mut is_comment) = (1, false);
        let closing = self.rest.bytes().enumerate().position(|(at, byte)| {
            match byte {
                b'\n' => is_comment = false,
                b'/' => is_comment |= self.rest[at..].starts_with("//"),
                b'{' if !is_comment => depth += 1,
                b'}' if !is_comment => depth -= 1,
                _ => {}
            }
            depth == 0
        });
        self.advance(closing.ok_or("a brace is never closed")? + 1);
        Ok(())
    }

    /// Finds the first token after this many bytes.
    fn advance(&mut self, mut bytes: usize) {
        loop {
            let rest = self.rest[bytes..].trim_ascii_start();
            self.next_line += self.rest.bytes().take(self.rest.len() - rest.len()).filter(|&own| own == b'\n').count();
            (self.rest, self.length) = (rest, token_length(rest));
            let (starts_line, end_of_line) = (self.next_line > self.line, || rest.find('\n').unwrap_or(rest.len()));
            bytes = match self.peek() {
                "/" if rest.starts_with("//") => end_of_line(),
                ".loc" | ".file" | ".pragma" if starts_line => end_of_line(),
                ".section" if starts_line => rest.len(),
                _ => return,
            };
        }
    }
}

impl Iterator for Tokens {
    type Item = Name;

    fn next(&mut self) -> Option<Name> {
        let token = self.peek();
        self.line = self.next_line;
        self.advance(token.len());
        (!token.is_empty()).then_some(token)
    }
}

fn token_length(text: &str) -> usize {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.' | b':');
    match &text[..text.bytes().take_while(is_in_word).count()] {
        "" => text.chars().next().map_or(0, char::len_utf8),
        // `.reg.b16` is two directives, and `done:` a name and a colon.
        word if word.starts_with('.') => word[1..].find('.').map_or(word.len(), |dot| dot + 1),
        word => word.strip_suffix(':').unwrap_or(word).len().max(1),
    }
}
