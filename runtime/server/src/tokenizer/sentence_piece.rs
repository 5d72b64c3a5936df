//! SentencePiece BPE, as in Llama 2, Mistral and Gemma: characters merge by score, and unknown ones fall
//! back to bytes.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use gguf::Gguf;

use super::merge::merge;

/// How tokens spell a space.
const SPACE: &str = "\u{2581}";

struct Entry {
    token: u32,
    /// How many tokens have a higher score.
    rank: u32,
}

type Entries = HashMap<Box<[u8]>, Entry>;

pub struct SentencePiece {
    entries: Entries,
    /// The token for each byte of a character that has no token of its own.
    byte_tokens: Vec<u32>,
    add_space_prefix: bool,
    /// The characters that come before a space in some token. No merge can join any other
    /// character to a space after it.
    merges_with_space: HashSet<char>,
}

impl SentencePiece {
    pub fn read(file: &Gguf, texts: &[&str]) -> Result<Self> {
        let entries = read_entries(file, texts)?;

        let unknown = match file.get::<u32>("tokenizer.ggml.unknown_token_id")? {
            Some(id) if (id as usize) < texts.len() => id,
            _ => 0,
        };
        let byte_tokens = (0..=u8::MAX)
            .map(|byte| byte_token(&entries, byte).unwrap_or(unknown))
            .collect();

        let mut merges_with_space = HashSet::new();
        for text in texts {
            merges_with_space.extend(spaces(text).map(|(_, before)| before));
        }

        // Gemma adds no space, and Ollama's files of it do not say so.
        let is_gemma = file.get::<&str>("general.architecture")? == Some("gemma3");
        let add_space_prefix = file.get("tokenizer.ggml.add_space_prefix")?;

        Ok(Self {
            entries,
            byte_tokens,
            add_space_prefix: add_space_prefix.unwrap_or(!is_gemma),
            merges_with_space,
        })
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        let prefix = if self.add_space_prefix { SPACE } else { "" };
        let text = prefix.to_owned() + &text.replace(' ', SPACE);

        // Word by word gives the same tokens as the whole text would, many times faster.
        let mut start = 0;
        for (at, before) in spaces(&text) {
            if !self.merges_with_space.contains(&before) {
                self.encode_word(&text[start..at], tokens);
                start = at;
            }
        }
        self.encode_word(&text[start..], tokens);
    }

    fn encode_word(&self, word: &str, tokens: &mut Vec<u32>) {
        let starts = word.char_indices().map(|(at, _)| at);
        let rank = |pair: &[u8], _| self.entries.get(pair).map(|entry| entry.rank);
        let emit = |piece: &[u8]| match self.entries.get(piece) {
            Some(entry) => tokens.push(entry.token),
            None => tokens.extend(
                piece
                    .iter()
                    .map(|&byte| self.byte_tokens[usize::from(byte)]),
            ),
        };
        merge(word.as_bytes(), starts, rank, emit);
    }
}

fn read_entries(file: &Gguf, texts: &[&str]) -> Result<Entries> {
    let scores: Option<Vec<f32>> = file.get("tokenizer.ggml.scores")?;
    let scores = scores.unwrap_or_else(|| vec![0.0; texts.len()]);
    ensure!(
        scores.len() >= texts.len(),
        "the model has {} scores for {} tokens",
        scores.len(),
        texts.len()
    );
    let mut descending = scores.clone();
    descending.sort_unstable_by(|a, b| b.total_cmp(a));

    let mut entries = Entries::with_capacity(texts.len());
    for (token, text) in (0..).zip(texts) {
        let score = scores[token as usize];
        let rank = descending.partition_point(|&other| other > score) as u32;
        entries.insert(text.as_bytes().into(), Entry { token, rank });
    }
    Ok(entries)
}

/// The token that is spelt like `<0x0A>`, or else the one that is the byte itself.
fn byte_token(entries: &Entries, byte: u8) -> Option<u32> {
    let escaped = entries.get(format!("<0x{byte:02X}>").as_bytes());
    let literal = entries.get([byte].as_slice());
    escaped.or(literal).map(|entry| entry.token)
}

/// Where each space is, and the character before it. A space at the very start is left out.
fn spaces(text: &str) -> impl Iterator<Item = (usize, char)> {
    text.match_indices(SPACE).filter_map(|(at, _)| {
        let before = text[..at].chars().next_back()?;
        Some((at, before))
    })
}

/// The bytes that an ordinary token stands for.
pub fn bytes(text: &str) -> Box<[u8]> {
    text.replace(SPACE, " ").into_bytes().into()
}

/// The byte that a token such as `<0x0A>` stands for.
pub fn escaped_byte(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok()
}
