//! Reads a maintainer script for the commands in it, and runs none of them.
//!
//! Variables, `for` loops and functions are followed. Conditions are not: every branch counts. So
//! a caller acts on a command only where that does no harm, as by linking to a file that is there.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

/// Stands for text that only running the script would give.
pub const UNKNOWN: char = '\u{1}';

/// They end a command of their own, so that what follows them is the start of the next.
const KEYWORDS: [&str; 10] = [
    "if", "then", "elif", "else", "while", "until", "do", "!", "{", "}",
];
const MAX_COMMANDS: usize = 100_000;
const MAX_DEPTH: usize = 20;
const MAX_VALUE_SIZE: usize = 16 << 10;

pub type Words = Vec<String>;
type Text<'a> = Peekable<Chars<'a>>;

/// The commands of `script`, with their words expanded, when it is called with `argument`.
pub fn commands(script: &str, argument: &str) -> Vec<Words> {
    let written = split(script);
    let mut reader = Reader::default();
    reader.follow(&written, &[argument.into()], 0);
    reader.found
}

/// Splits a script into commands and those into words, which keep their quotes.
fn split(script: &str) -> Vec<Words> {
    let mut commands = Vec::new();
    let mut words = Words::new();
    let mut here_document_end: Option<String> = None;
    let script = script.replace("\\\n", "");
    let mut text = script.chars().peekable();
    while let Some(&next) = text.peek() {
        if next == '#' {
            while text.next_if(|c| *c != '\n').is_some() {}
        } else if next == ' ' || next == '\t' {
            text.next();
        } else if is_separator(next) {
            text.next();
            if next == '(' && text.next_if_eq(&')').is_some() {
                words.push("()".into());
            }
            commands.push(std::mem::take(&mut words));
            if let Some(end) = here_document_end.take_if(|_| next == '\n') {
                while text.peek().is_some() && take_until(&mut text, '\n').trim() != end {}
            }
        } else {
            let mut word = take_word(&mut text);
            let operator = word.trim_start_matches(|c: char| c.is_ascii_digit());
            if operator.starts_with(['<', '>']) {
                let is_here_document = operator.starts_with("<<") && !operator.starts_with("<<<");
                if operator.trim_matches(['<', '>', '-']).is_empty() {
                    while text.next_if(|c| " &".contains(*c)).is_some() {}
                    word = take_word(&mut text);
                }
                if is_here_document {
                    let end = word.trim_matches(['<', '-', '\'', '"', '\\']);
                    here_document_end = Some(end.into());
                }
            } else if words.is_empty() && KEYWORDS.contains(&word.as_str()) {
                commands.push(vec![word]);
            } else {
                words.push(word);
            }
        }
    }
    commands.push(words);
    commands.retain(|words| !words.is_empty());
    commands
}

fn is_separator(c: char) -> bool {
    "\n;&|()".contains(c)
}

/// The text before `end`, which is passed over too.
fn take_until(text: &mut Text, end: char) -> String {
    text.by_ref().take_while(|c| *c != end).collect()
}

/// The output of a command becomes [`UNKNOWN`].
fn take_word(text: &mut Text) -> String {
    let mut word = String::new();
    let mut is_quoted = false;
    while let Some(c) = text.next_if(|c| is_quoted || !(is_separator(*c) || " \t".contains(*c))) {
        match c {
            '\'' if !is_quoted => word += &format!("'{}'", take_until(text, '\'')),
            '\\' => word.extend([c, text.next().unwrap_or(c)]),
            '`' => {
                take_until(text, '`');
                word.push(UNKNOWN);
            }
            '$' if text.next_if_eq(&'(').is_some() => {
                take_bracketed(text, '(', ')');
                word.push(UNKNOWN);
            }
            '$' if text.next_if_eq(&'{').is_some() => {
                word += &format!("${{{}}}", take_bracketed(text, '{', '}'));
            }
            _ => {
                is_quoted ^= c == '"';
                word.push(c);
            }
        }
    }
    word
}

/// The text up to the bracket that closes one which was just passed.
fn take_bracketed(text: &mut Text, open: char, close: char) -> String {
    let mut depth = 1;
    let is_inside = |c: &char| {
        depth += i32::from(*c == open) - i32::from(*c == close);
        depth > 0
    };
    text.by_ref().take_while(is_inside).collect()
}

#[derive(Default)]
struct Reader<'a> {
    variables: HashMap<String, String>,
    functions: HashMap<&'a str, &'a [Words]>,
    found: Vec<Words>,
    followed: usize,
}

impl<'a> Reader<'a> {
    fn follow(&mut self, mut rest: &'a [Words], arguments: &[String], depth: usize) {
        while let Some((command, after)) = rest.split_first() {
            rest = after;
            self.followed += 1;
            if self.followed > MAX_COMMANDS || depth > MAX_DEPTH {
                return;
            }
            let opens_block = rest.first().is_some_and(|next| next[0] == "{");
            match &command[..] {
                [.., name, brackets] if brackets == "()" && opens_block => {
                    self.functions.insert(name, take_block(&mut rest, "{", "}"));
                }
                [keyword, name, _, items @ ..] if keyword == "for" => {
                    let body = take_block(&mut rest, "do", "done");
                    for item in self.expand_all(items, arguments) {
                        self.variables.insert(name.clone(), item);
                        self.follow(body, arguments, depth + 1);
                    }
                }
                _ => self.follow_simple(command, arguments, depth),
            }
        }
    }

    fn follow_simple(&mut self, mut command: &[String], arguments: &[String], depth: usize) {
        while let Some((word, rest)) = command.split_first() {
            match word.split_once('=') {
                Some((name, value)) if name.chars().all(is_name_character) => {
                    let value = self.expand(value, arguments, false).concat();
                    self.variables.insert(name.into(), value);
                }
                _ if ["local", "export", "readonly"].contains(&word.as_str()) => {}
                _ => break,
            }
            command = rest;
        }

        let words = self.expand_all(command, arguments);
        let Some(program) = words.first() else { return };
        match self.functions.get(program.as_str()) {
            Some(body) => self.follow(body, &words[1..], depth + 1),
            None => self.found.push(words),
        }
    }

    fn expand_all(&self, words: &[String], arguments: &[String]) -> Words {
        let expand = |word: &String| match word.as_str() {
            "\"$@\"" | "$@" => arguments.to_vec(),
            _ => self.expand(word, arguments, true),
        };
        words.iter().flat_map(expand).collect()
    }

    /// Where it `splits`, blanks in the value of a variable outside quotes begin new words.
    fn expand(&self, word: &str, arguments: &[String], splits: bool) -> Words {
        const BREAK: &str = "\0";
        let mut expanded = String::new();
        let mut is_quoted = false;
        let mut text = word.chars().peekable();
        while let Some(c) = text.next() {
            match c {
                '\'' if !is_quoted => expanded += &take_until(&mut text, '\''),
                '"' => is_quoted = !is_quoted,
                '\\' => expanded.extend(text.next()),
                '$' if splits && !is_quoted => {
                    let value = self.take_variable(&mut text, arguments);
                    expanded += &value.replace(char::is_whitespace, BREAK);
                }
                '$' => expanded += &self.take_variable(&mut text, arguments),
                _ => expanded.push(c),
            }
            if expanded.len() > MAX_VALUE_SIZE {
                return vec![UNKNOWN.into()];
            }
        }
        if expanded.is_empty() && word.starts_with(['"', '\'']) {
            return vec![expanded];
        }
        let words = expanded.split(BREAK).filter(|word| !word.is_empty());
        words.map(str::to_owned).collect()
    }

    /// The value of what follows a `$`.
    fn take_variable(&self, text: &mut Text, arguments: &[String]) -> String {
        let written = match text.next_if_eq(&'{') {
            Some(_) => take_bracketed(text, '{', '}'),
            None => std::iter::from_fn(|| text.next_if(|c| is_name_character(*c))).collect(),
        };
        let end = written.find(|c| !is_name_character(c));
        let (name, operation) = written.split_at(end.unwrap_or(written.len()));
        let value = match name.parse::<usize>() {
            Ok(position) => arguments.get(position.wrapping_sub(1)),
            Err(_) => self.variables.get(name),
        };
        let value = value.cloned().unwrap_or_default();

        match operation.trim_start_matches(':').split_at_checked(1) {
            None if !name.is_empty() => value,
            Some(("-", _)) if !value.is_empty() => value,
            Some(("-", default)) if !default.contains(['$', '"']) => default.into(),
            Some(("+", _)) if value.is_empty() => value,
            _ => UNKNOWN.into(),
        }
    }
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Removes the commands from `open` to the `close` that matches it.
fn take_block<'a>(rest: &mut &'a [Words], open: &str, close: &str) -> &'a [Words] {
    let mut depth = 0;
    let closes = |command: &Words| {
        depth += i32::from(command[0] == open) - i32::from(command[0] == close);
        depth <= 0
    };
    let end = rest.iter().position(closes);
    let (block, after) = rest.split_at(end.map_or(rest.len(), |at| at + 1));
    *rest = after;
    block
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls_of_tool(script: &str) -> Vec<String> {
        let mut found = commands(script, "configure");
        found.retain(|words| words[0] == "tool");
        found.iter().map(|words| words[1..].join("|")).collect()
    }

    #[test]
    fn variables_loops_and_functions_are_followed() {
        let script = r#"
            # tool commented; isn't read
            dir=/usr/lib/x; names='a b'
            never() { tool never; }
            link () {
                local name="$1"
                tool "$dir/$name" \
                    ${2:-10} ${DPKG_ROOT:+--root="$DPKG_ROOT"} >/dev/null 2>&1 || true
            }
            cat > file <<-'END'
            tool isn't run
            END
            case "$1" in configure) for name in $names; do link $name; done;; esac
            if ! tool 'two words' "" $(date | cut -f1); then :; fi
        "#;
        let found = calls_of_tool(script);
        assert_eq!(
            found,
            ["/usr/lib/x/a|10", "/usr/lib/x/b|10", "two words||\u{1}"]
        );
    }

    #[test]
    fn a_script_that_never_ends_is_given_up() {
        let found = calls_of_tool("f() { a=$a$a.; f; f; f; }\ntool first\nf");
        assert_eq!(found, ["first"]);
    }
}
