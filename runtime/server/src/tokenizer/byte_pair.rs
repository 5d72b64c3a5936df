//! Byte-level BPE, as in GPT-2, Llama 3 and Qwen: regular expressions split the text into words,
//! and ranked merges build each word's tokens.

use std::collections::HashMap;

use anyhow::{Result, bail};
use gguf::Gguf;
use regex_automata::meta::Regex;
use regex_automata::{Input, Match};

use super::merge::merge;

/// Stands for `\s+(?!\S)|\s+` in the published patterns. [`word_end`] does the look-ahead.
const SPACES: &str = r"\s+";

/// Where [`SPACES`] is among the patterns of a splitter that has it.
const SPACES_INDEX: usize = 1;

const GPT2: &[&str] = &[
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+",
    SPACES,
];
const LLAMA3: &[&str] = &[
    concat!(
        r"(?i-u:'s|'t|'re|'ve|'m|'ll|'d)",
        r"|[^\r\n\p{L}\p{N}]?\p{L}+",
        r"|\p{N}{1,3}",
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"|\s*[\r\n]+",
    ),
    SPACES,
];
/// Llama 3's, but with a word for each digit.
const QWEN2: &[&str] = &[
    concat!(
        r"(?i-u:'s|'t|'re|'ve|'m|'ll|'d)",
        r"|[^\r\n\p{L}\p{N}]?\p{L}+",
        r"|\p{N}",
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"|\s*[\r\n]+",
    ),
    SPACES,
];
const PUNCTUATION: &[&str] = &[r"[\p{P}$+<=>^~|]+"];
const DIGIT: &[&str] = &[r"\p{N}"];
const NUMBER: &[&str] = &[r"\p{N}+"];
const THREE_DIGITS: &[&str] = &["[0-9]{3}"];

/// Two tokens by which Llama 3's vocabulary is known.
const LLAMA3_MARKS: [(usize, &str); 2] =
    [(128_006, "<|start_header_id|>"), (128_009, "<|eot_id|>")];

type TokensByBytes = HashMap<Box<[u8]>, u32>;

pub struct BytePair {
    /// The pre-tokenizer. Each splitter divides the parts that the one before it made.
    splitters: Vec<Regex>,
    tokens: TokensByBytes,
    /// The rank of each pair of tokens that can merge.
    ranks: HashMap<[u32; 2], u32>,
    /// Llama 3 takes a word that is a token as it stands, and starts with a beginning token.
    pub is_llama3: bool,
}

impl BytePair {
    pub fn read(file: &Gguf, texts: &[&str]) -> Result<Self> {
        let name = pre_tokenizer_name(file, texts)?;
        let pre_tokenizer = pre_tokenizer(name)?;
        let mut splitters = Vec::new();
        for patterns in pre_tokenizer {
            splitters.push(Regex::new_many(patterns)?);
        }

        let mut tokens = TokensByBytes::with_capacity(texts.len());
        for (token, text) in (0..).zip(texts) {
            if let Some(bytes) = bytes(text) {
                tokens.insert(bytes, token);
            }
        }

        let rules: Vec<&str> = file.require("tokenizer.ggml.merges")?;
        let mut ranks = HashMap::new();
        for (rank, rule) in (0..).zip(rules) {
            if let Some(pair) = parse_rule(rule, &tokens) {
                // A repeated rule keeps its first rank.
                ranks.entry(pair).or_insert(rank);
            }
        }

        Ok(Self {
            splitters,
            tokens,
            ranks,
            is_llama3: pre_tokenizer == [LLAMA3],
        })
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        self.split(text, &self.splitters, tokens);
    }

    /// Passes both the matches and the text between them on to the next splitter. What the last
    /// one makes is encoded as words.
    fn split(&self, text: &str, splitters: &[Regex], tokens: &mut Vec<u32>) {
        if text.is_empty() {
            return;
        }
        let Some((splitter, later)) = splitters.split_first() else {
            self.encode_word(text.as_bytes(), tokens);
            return;
        };

        let mut at = 0;
        while at < text.len() {
            let Some(found) = splitter.search(&Input::new(text).range(at..)) else {
                break;
            };
            let end = word_end(text, found);
            self.split(&text[at..found.start()], later, tokens);
            self.split(&text[found.start()..end], later, tokens);
            at = end;
        }
        self.split(&text[at..], later, tokens);
    }

    fn encode_word(&self, word: &[u8], tokens: &mut Vec<u32>) {
        if self.is_llama3
            && let Some(&token) = self.tokens.get(word)
        {
            tokens.push(token);
            return;
        }

        let rank = |pair: &[u8], left_length: usize| {
            let left = *self.tokens.get(&pair[..left_length])?;
            let right = *self.tokens.get(&pair[left_length..])?;
            self.ranks.get(&[left, right]).copied()
        };
        merge(word, 0..word.len(), rank, |piece| {
            // Some vocabularies lack a few control bytes. As in llama.cpp, those yield no token.
            if let Some(&token) = self.tokens.get(piece) {
                tokens.push(token);
            }
        });
    }
}

/// Early files of Llama 3 do not name their pre-tokenizer.
fn pre_tokenizer_name<'a>(file: &'a Gguf, texts: &[&str]) -> Result<&'a str> {
    let has_token = |(id, text): &(usize, &str)| texts.get(*id) == Some(text);
    Ok(match file.get("tokenizer.ggml.pre")? {
        None | Some("" | "default") if LLAMA3_MARKS.iter().all(has_token) => "llama3",
        None | Some("") => "default",
        Some(name) => name,
    })
}

/// The patterns of each splitter, for a value of `tokenizer.ggml.pre`.
fn pre_tokenizer(name: &str) -> Result<&'static [&'static [&'static str]]> {
    Ok(match name {
        "llama3" | "llama-v3" | "llama-bpe" | "falcon3" => &[LLAMA3],
        "qwen2" | "deepseek-r1-qwen" => &[QWEN2],
        "smollm" | "starcoder" | "refact" => &[DIGIT, GPT2],
        "gpt-2" => &[GPT2],
        "default" => &[PUNCTUATION, GPT2, NUMBER, THREE_DIGITS],
        _ => bail!(
            "the pre-tokenizer {name:?} is not supported; \
             those of Llama 3, Qwen 2, Granite 3, SmolLM and GPT-2 are"
        ),
    })
}

/// A merge rule is the spellings of two tokens, with a space between them.
fn parse_rule(rule: &str, tokens: &TokensByBytes) -> Option<[u32; 2]> {
    let (left, right) = rule.split_once(' ')?;
    let token = |text| tokens.get(&bytes(text)?).copied();
    Some([token(left)?, token(right)?])
}

/// Where a match ends, given that the last of several spaces belongs to the word after them.
fn word_end(text: &str, found: Match) -> usize {
    let last_character = text.floor_char_boundary(found.end() - 1);
    let is_several_spaces =
        found.pattern().as_usize() == SPACES_INDEX && last_character > found.start();
    let is_before_word = found.end() < text.len();
    if is_several_spaces && is_before_word {
        last_character
    } else {
        found.end()
    }
}

/// Undoes GPT-2's spelling of bytes. A printable Latin-1 byte is spelt as itself, and the other 68
/// count up from U+0100.
pub fn bytes(text: &str) -> Option<Box<[u8]>> {
    let byte = |character: char| match character as u32 {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        // The ASCII control codes and the space.
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        // From delete to the no-break space.
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        // The soft hyphen.
        0x143 => Some(0xad),
        _ => None,
    };
    text.chars().map(byte).collect()
}
