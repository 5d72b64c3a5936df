//! Compiles schemas and grammars for one vocabulary, with llguidance.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value, json};

use super::{gbnf, schema};
use crate::tokenizer::Tokenizer;

/// A GBNF grammar is matched a character at a time, so one mask can visit the whole vocabulary.
const MAX_ITEMS_FOR_A_MASK: usize = 5_000_000;

const MAX_SCHEMA_OBJECTS: usize = 10_000;

/// The compiler recurses along references, so its stack must fit the largest schema or grammar. Only
/// the part that is used takes memory.
pub const COMPILER_STACK_BYTES: usize = 512 << 20;

pub enum Grammar {
    Schema(Map<String, Value>),
    /// A bare call to one of these tools, each given as its name and its parameters.
    Call(Vec<(String, Value)>),
    /// In llama.cpp's notation.
    Gbnf(String),
}

pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let size = tokenizer.size() as u32;
        let end = tokenizer.end_tokens.first();
        let end = *end.context("this model has no end token, so it cannot follow a grammar")?;
        let texts: Vec<Vec<u8>> = (0..size)
            .map(|token| text_of(tokenizer, token).to_vec())
            .collect();
        let trie = TokTrie::from(&TokRxInfo::new(size, end), &texts);
        let trie = trie.with_eos_tokens(&tokenizer.end_tokens);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));

        // Slices of the vocabulary would speed up masks inside strings, where none is needed.
        let mut factory = ParserFactory::new(&vocabulary, InferenceCapabilities::default(), &[])?;
        factory.quiet();
        factory.limits_mut().verbose_errors = false;
        factory.limits_mut().step_max_items = MAX_ITEMS_FOR_A_MASK;
        Ok(Self(factory))
    }

    pub fn compile(&self, grammar: Grammar) -> Result<Matcher> {
        match grammar {
            Grammar::Gbnf(source) => gbnf::to_lark(&source)
                .and_then(|lark| self.matcher(TopLevelGrammar::from_lark(lark)))
                .context("the grammar cannot be used"),
            Grammar::Schema(fields) => self
                .compile_schema(fields)
                .context("the schema cannot be used"),
            Grammar::Call(tools) => self.compile_call(tools).context("the tools cannot be used"),
        }
    }

    /// A tool is still worth calling if its parameters are beyond the compiler.
    fn compile_call(&self, tools: Vec<(String, Value)>) -> Result<Matcher> {
        let with_any_arguments = |(name, _): &(String, Value)| (name.clone(), json!({}));
        let loose = tools.iter().map(with_any_arguments).collect();
        self.compile_schema(schema::call_to_one_of(tools))
            .or_else(|_| self.compile_schema(schema::call_to_one_of(loose)))
    }

    fn compile_schema(&self, fields: Map<String, Value>) -> Result<Matcher> {
        let as_written = schema::with_options(fields);
        ensure!(
            schema::count_objects(&as_written) <= MAX_SCHEMA_OBJECTS,
            "it has more than {MAX_SCHEMA_OBJECTS} objects"
        );
        let mut narrowed = as_written.clone();
        schema::narrow(&mut narrowed);

        // Narrowing can leave no answer, where a schema combines the properties of several objects.
        self.matcher(TopLevelGrammar::from_json_schema(narrowed))
            .or_else(|_| self.matcher(TopLevelGrammar::from_json_schema(as_written)))
    }

    fn matcher(&self, grammar: TopLevelGrammar) -> Result<Matcher> {
        let mut matcher = Matcher::new(self.0.create_parser(grammar));
        if let Some(error) = matcher.get_error() {
            // After a panic, a backtrace follows the first line.
            bail!("{}", error.lines().next().unwrap_or_default());
        }
        // An unknown format is only a note. Any other warning means that answers could be invalid.
        for warning in matcher.grammar_warnings() {
            if !warning.starts_with("Unknown format") {
                bail!(warning);
            }
        }
        Ok(matcher)
    }
}

/// The bytes that a token adds to an answer. A grammar never allows one that has none.
pub fn text_of(tokenizer: &Tokenizer, token: u32) -> &[u8] {
    let piece = tokenizer.piece(token);
    // UTF-8 never has this byte, and llguidance gives it a meaning of its own.
    let has_marker = piece.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
    if has_marker || tokenizer.is_control(token) || tokenizer.end_tokens.contains(&token) {
        return &[];
    }
    piece
}
