//! Byte-level BPE, as in GPT-2, SmolLM and Llama 3: regular expressions cut words, and ranked merges build tokens.

use std::collections::HashMap;

use anyhow::{Result, bail};
use gguf::Gguf;
use regex_automata::Input;
use regex_automata::meta::Regex;

use super::merge::merge;

/// Stands for the published patterns' `\s+(?!\S)|\s+`. [`BytePair::cut`] does the look-ahead.
const SPACES: &str = r"\s+";
const GPT2: &[&str] = &[
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+",
    SPACES,
];
const LLAMA3: &[&str] = &[
    r"(?i-u:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
    SPACES,
];

pub struct BytePair {
    /// Each cuts the parts that the one before it left.
    cutters: Vec<Regex>,
    tokens: HashMap<Box<[u8]>, u32>,
    ranks: HashMap<[u32; 2], u32>,
    /// Llama 3 takes a word that is a token as it stands, and starts with a beginning token.
    pub is_llama3: bool,
}

impl BytePair {
    pub fn read(file: &Gguf, texts: &[&str]) -> Result<Self> {
        let patterns: &[&[&str]] = match file.get("tokenizer.ggml.pre")?.unwrap_or("default") {
            "llama3" | "llama-v3" | "llama-bpe" | "falcon3" => &[LLAMA3],
            "smollm" | "starcoder" | "refact" => &[&[r"\p{N}"], GPT2],
            "gpt-2" => &[GPT2],
            "default" => &[&[r"[\p{P}$+<=>^~|]+"], GPT2, &[r"\p{N}+"], &["[0-9]{3}"]],
            other => bail!(
                "the pre-tokenizer {other:?} is not supported; those of Llama 3, SmolLM and GPT-2 are"
            ),
        };
        let tokens: HashMap<_, _> = (0..)
            .zip(texts)
            .filter_map(|(token, text)| Some((bytes(text)?, token)))
            .collect();
        let pair = |rule: &str| {
            let (left, right) = rule.split_once(' ')?;
            Some([*tokens.get(&bytes(left)?)?, *tokens.get(&bytes(right)?)?])
        };
        let rules: Vec<&str> = file.require("tokenizer.ggml.merges")?;
        // Reversed, so that a repeated rule keeps its first rank.
        let ranks = rules
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(rank, rule)| Some((pair(rule)?, rank as u32)))
            .collect();
        let cutters = patterns
            .iter()
            .map(|&choices| Ok(Regex::new_many(choices)?))
            .collect::<Result<_>>()?;
        Ok(Self {
            cutters,
            tokens,
            ranks,
            is_llama3: patterns == [LLAMA3],
        })
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        self.cut(text, &self.cutters, tokens);
    }

    /// Passes both the matches and the text between them on to the next cutter.
    fn cut(&self, text: &str, cutters: &[Regex], tokens: &mut Vec<u32>) {
        if text.is_empty() {
            return;
        }
        let Some((cutter, later)) = cutters.split_first() else {
            return self.encode_word(text.as_bytes(), tokens);
        };
        let mut at = 0;
        while at < text.len() {
            let Some(found) = cutter.search(&Input::new(text).range(at..)) else {
                return self.cut(&text[at..], later, tokens);
            };
            let mut end = found.end();
            let last_start = text.floor_char_boundary(end - 1);
            if found.pattern().as_usize() == 1 && end < text.len() && last_start > found.start() {
                end = last_start; // The last space of a run belongs to the word after it.
            }
            self.cut(&text[at..found.start()], later, tokens);
            self.cut(&text[found.start()..end], later, tokens);
            at = end;
        }
    }

    fn encode_word(&self, word: &[u8], tokens: &mut Vec<u32>) {
        if let Some(&token) = self.tokens.get(word).filter(|_| self.is_llama3) {
            return tokens.push(token);
        }
        let rank = |pair: &[u8], left: usize| {
            self.ranks
                .get(&[
                    *self.tokens.get(&pair[..left])?,
                    *self.tokens.get(&pair[left..])?,
                ])
                .copied()
        };
        // Some vocabularies lack a few control bytes. As in llama.cpp, those yield no token.
        merge(word, 0..word.len(), rank, |piece| {
            tokens.extend(self.tokens.get(piece))
        });
    }
}

/// Undoes GPT-2's spelling, in which a printable Latin-1 byte is itself and the other 68 count up from U+0100.
pub fn bytes(text: &str) -> Option<Box<[u8]>> {
    let byte = |character: char| match character as u32 {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    };
    text.chars().map(byte).collect()
}
