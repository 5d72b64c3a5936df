//! Holds an answer to a JSON schema or a grammar, by ruling tokens out. Thinking that comes before
//! the answer is left free.

mod gbnf;
mod grammar;
mod schema;

use std::collections::VecDeque;

use anyhow::Result;
use llguidance::Matcher;

use crate::markup::Thinking;
use crate::tokenizer::{Encoding, Tokenizer};
pub use grammar::{COMPILER_STACK_BYTES, Grammar, GrammarCompiler};

#[derive(Clone, Copy)]
enum Stage {
    /// So many bytes of the opening tag are written. With none, the model may also just answer.
    Opening(usize),
    Thinking,
    /// Models put white space after the closing tag, so one token of it may come.
    Closed,
    Answering,
}

pub struct Constraint {
    matcher: Matcher,
    tokenizer: &'static Tokenizer,
    stage: Stage,
    opening: Vec<u8>,
    closing: Vec<u8>,
    closing_tokens: Vec<u32>,
    /// The end of the thinking so far, in which the closing tag may have begun.
    tail: Vec<u8>,
    /// Tokens that come next, whatever the model would pick.
    dictated: VecDeque<u32>,
}

impl Constraint {
    pub fn new(
        matcher: Matcher,
        tokenizer: &'static Tokenizer,
        thinking: Option<Thinking>,
    ) -> Result<Self> {
        let (stage, opening, closing) = match thinking {
            None => (Stage::Answering, String::new(), String::new()),
            Some(tags) if tags.is_open => (Stage::Thinking, tags.opening, tags.closing),
            Some(tags) => (Stage::Opening(0), tags.opening, tags.closing),
        };
        Ok(Self {
            matcher,
            tokenizer,
            stage,
            closing_tokens: tokenizer.encode(&closing, Encoding::FRAGMENT)?,
            opening: opening.into(),
            closing: closing.into(),
            tail: Vec::new(),
            dictated: VecDeque::new(),
        })
    }

    /// The next token, if the model has no say in it.
    pub fn take_dictated(&mut self) -> Option<u32> {
        let is_complete = matches!(self.stage, Stage::Answering) && self.matcher.is_stopped();
        if is_complete {
            return self.tokenizer.end_tokens.first().copied();
        }
        self.dictated.pop_front()
    }

    /// This walks one token, where [`Self::allowed`] may walk the whole vocabulary.
    pub fn allows(&mut self, token: u32) -> bool {
        self.is_allowed_outside_grammar(token) || self.continues_grammar(token)
    }

    pub fn allowed(&mut self) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        if self.answer_may_come() {
            let mask = self.matcher.compute_mask()?;
            mask.iter_set_entries(|token| tokens.push(token as u32));
        }
        if !matches!(self.stage, Stage::Answering) {
            let vocabulary = 0..self.tokenizer.size() as u32;
            tokens.extend(vocabulary.filter(|&token| self.is_allowed_outside_grammar(token)));
            tokens.sort_unstable();
            tokens.dedup();
        }
        Ok(tokens)
    }

    /// Takes a token that is allowed or dictated, and returns the one to write.
    pub fn accept(&mut self, token: u32) -> Result<u32> {
        if matches!(self.stage, Stage::Answering) || self.continues_grammar(token) {
            self.stage = Stage::Answering;
            if !self.tokenizer.end_tokens.contains(&token) {
                self.matcher.consume_token(token)?;
            }
            return Ok(token);
        }

        match self.stage {
            Stage::Opening(written) => self.open(written, token),
            Stage::Thinking => return Ok(self.think(token)),
            Stage::Closed | Stage::Answering => self.stage = Stage::Answering,
        }
        Ok(token)
    }

    fn answer_may_come(&self) -> bool {
        matches!(
            self.stage,
            Stage::Opening(0) | Stage::Closed | Stage::Answering
        )
    }

    /// After an error this is false for every token, and [`Self::allowed`] reports the error.
    fn continues_grammar(&mut self, token: u32) -> bool {
        if !self.answer_may_come() {
            return false;
        }
        if self.tokenizer.end_tokens.contains(&token) {
            return self.matcher.is_accepting().unwrap_or(false);
        }
        let is_text = !grammar::text_of(self.tokenizer, token).is_empty();
        is_text && matches!(self.matcher.validate_tokens(&[token]), Ok(1))
    }

    fn is_allowed_outside_grammar(&self, token: u32) -> bool {
        let piece = self.tokenizer.piece(token);
        match self.stage {
            Stage::Opening(written) => {
                let rest = &self.opening[written..];
                let piece = self.piece_of_opening(written, token);
                match piece.strip_prefix(rest) {
                    Some(thought) => self.may_be_thought(thought),
                    None => !piece.is_empty() && rest.starts_with(piece),
                }
            }
            Stage::Thinking => self.may_be_thought(piece),
            Stage::Closed => !piece.is_empty() && is_white_space(piece),
            Stage::Answering => false,
        }
    }

    /// White space may come before the tag.
    fn piece_of_opening(&self, written: usize, token: u32) -> &'static [u8] {
        let piece = self.tokenizer.piece(token);
        if written == 0 {
            piece.trim_ascii_start()
        } else {
            piece
        }
    }

    /// An answer that shared a token with the closing tag would escape the grammar.
    fn may_be_thought(&self, bytes: &[u8]) -> bool {
        let text = [&self.tail, bytes].concat();
        self.after_closing(&text).is_none_or(is_white_space)
    }

    fn open(&mut self, written: usize, token: u32) {
        let piece = self.piece_of_opening(written, token);
        match piece.strip_prefix(&self.opening[written..]) {
            Some(thought) => self.add_thought(thought),
            None => self.stage = Stage::Opening(written + piece.len()),
        }
    }

    fn think(&mut self, mut token: u32) -> u32 {
        // A model that ended its turn here would give no answer, so it closes its thinking instead.
        let is_protocol =
            self.tokenizer.is_control(token) || self.tokenizer.end_tokens.contains(&token);
        if is_protocol && !self.closing_tokens.contains(&token) {
            self.dictated = self.closing_tokens.clone().into();
            token = self.dictated.pop_front().unwrap_or(token);
        }
        self.add_thought(self.tokenizer.piece(token));
        token
    }

    fn add_thought(&mut self, bytes: &[u8]) {
        self.stage = Stage::Thinking;
        self.tail.extend(bytes);
        if self.after_closing(&self.tail).is_some() {
            self.stage = Stage::Closed;
            self.dictated.clear();
        }
        let excess = self.tail.len().saturating_sub(self.closing.len());
        self.tail.drain(..excess);
    }

    fn after_closing<'a>(&self, text: &'a [u8]) -> Option<&'a [u8]> {
        (0..text.len()).find_map(|at| text[at..].strip_prefix(self.closing.as_slice()))
    }
}

fn is_white_space(bytes: &[u8]) -> bool {
    bytes.trim_ascii().is_empty()
}
