//! Translates llama.cpp's grammars into llguidance's Lark. Ollama asks for JSON with one.
//!
//! Each character becomes a terminal of its own. Lark's lexer takes the longest terminal that
//! matches, so longer ones would change the language.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

const MAX_SOURCE_BYTES: usize = 256 << 10;

pub fn to_lark(source: &str) -> Result<String> {
    ensure!(
        source.len() <= MAX_SOURCE_BYTES,
        "it is larger than {} KiB",
        MAX_SOURCE_BYTES >> 10
    );
    let mut translator = Translator {
        rest: source,
        lark: String::new(),
        rules: HashMap::new(),
    };
    let root = translator.rule("root");
    translator.lark = format!("start: {}", root.number_as_name());

    while translator.skip_space() {
        translator.item()?;
    }
    let undefined = translator.rules.iter().filter(|(_, rule)| !rule.is_defined);
    if let Some(name) = undefined.map(|(name, _)| name).min() {
        bail!("the rule {name:?} is not defined");
    }
    Ok(translator.lark + "\n")
}

struct Rule {
    number: usize,
    is_defined: bool,
}

impl Rule {
    /// In Lark, a name in capitals would be a terminal.
    fn number_as_name(&self) -> String {
        format!("rule_{}", self.number)
    }
}

struct Translator<'a> {
    rest: &'a str,
    lark: String,
    rules: HashMap<&'a str, Rule>,
}

impl<'a> Translator<'a> {
    /// Skips comments too. Returns whether anything is left.
    fn skip_space(&mut self) -> bool {
        self.rest = self.rest.trim_start();
        while self.eat("#") {
            self.take_while(|c| c != '\n');
            self.rest = self.rest.trim_start();
        }
        !self.rest.is_empty()
    }

    fn item(&mut self) -> Result<()> {
        let name = self.take_while(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
        if !name.is_empty() {
            self.name(name);
            return Ok(());
        }

        let translated = match self.next()? {
            '"' => self.literal()?,
            '[' => self.class()?,
            '.' => "/(?s:.)/".into(),
            operator @ ('(' | ')' | '|' | '*' | '+' | '?') => operator.into(),
            '{' => {
                let counts = self.take_while(|c| c.is_ascii_digit() || c == ',' || c == ' ');
                ensure!(
                    self.eat("}"),
                    "a repetition must be {{m}}, {{m,}} or {{m,n}}"
                );
                format!("{{{counts}}}")
            }
            other => bail!("{other:?} is not expected"),
        };
        self.lark += " ";
        self.lark += &translated;
        Ok(())
    }

    /// A name starts a rule if `::=` follows, and otherwise refers to one.
    fn name(&mut self, name: &'a str) {
        self.skip_space();
        let starts_rule = self.eat("::=");
        let rule = self.rule(name);
        rule.is_defined |= starts_rule;
        let name = rule.number_as_name();
        self.lark += &if starts_rule {
            format!("\n{name}:")
        } else {
            format!(" {name}")
        };
    }

    fn rule(&mut self, name: &'a str) -> &mut Rule {
        let number = self.rules.len();
        self.rules.entry(name).or_insert(Rule {
            number,
            is_defined: false,
        })
    }

    fn literal(&mut self) -> Result<String> {
        let mut terminals = String::new();
        while !self.eat("\"") {
            terminals += &format!("/{}/ ", self.character()?);
        }
        if terminals.is_empty() {
            return Ok("\"\"".into());
        }
        Ok(format!("({terminals})"))
    }

    fn class(&mut self) -> Result<String> {
        let mut members = String::from(if self.eat("^") { "^" } else { "" });
        while !self.eat("]") {
            members += &self.character()?;
            if !self.rest.starts_with("-]") && self.eat("-") {
                members += "-";
                members += &self.character()?;
            }
        }
        Ok(format!("/[{members}]/"))
    }

    /// Reads a character or an escape, and spells it for a regular expression.
    fn character(&mut self) -> Result<String> {
        let code = match self.next()? {
            '\\' => match self.next()? {
                'x' => self.hexadecimal(2)?,
                'u' => self.hexadecimal(4)?,
                'U' => self.hexadecimal(8)?,
                'n' => '\n'.into(),
                'r' => '\r'.into(),
                't' => '\t'.into(),
                itself => itself.into(),
            },
            plain => plain.into(),
        };
        Ok(format!(r"\x{{{code:x}}}"))
    }

    fn hexadecimal(&mut self, length: usize) -> Result<u32> {
        let invalid = || format!("an escape needs {length} hexadecimal digits");
        let (digits, rest) = self.rest.split_at_checked(length).with_context(invalid)?;
        self.rest = rest;
        u32::from_str_radix(digits, 16).with_context(invalid)
    }

    fn next(&mut self) -> Result<char> {
        let mut characters = self.rest.chars();
        let next = characters
            .next()
            .context("it ends inside a quote or class")?;
        self.rest = characters.as_str();
        Ok(next)
    }

    fn eat(&mut self, text: &str) -> bool {
        let rest = self.rest.strip_prefix(text);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn take_while(&mut self, is_wanted: impl Fn(char) -> bool) -> &'a str {
        let length = self.rest.find(|c| !is_wanted(c));
        let (taken, rest) = self.rest.split_at(length.unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }
}
