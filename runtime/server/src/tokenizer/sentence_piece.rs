//! SentencePiece BPE, as in Llama 2 and Mistral: characters merge by score, and unknown ones fall back to bytes.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use gguf::Gguf;

use super::merge::merge;

const SPACE: &str = "\u{2581}";

pub struct SentencePiece {
    /// A token and its rank.
    tokens: HashMap<Box<[u8]>, (u32, u32)>,
    /// Indexed by byte.
    fallbacks: Vec<u32>,
    add_space_prefix: bool,
    /// The characters that a space follows in some token. After any other, no merge can reach over a space.
    joins_space: HashSet<char>,
}

impl SentencePiece {
    pub fn read(file: &Gguf, texts: &[&str]) -> Result<Self> {
        let scores: Vec<f32> = file
            .get("tokenizer.ggml.scores")?
            .unwrap_or_else(|| vec![0.0; texts.len()]);
        ensure!(
            scores.len() == texts.len(),
            "the model has {} scores for {} tokens",
            scores.len(),
            texts.len()
        );
        let mut descending = scores.clone();
        descending.sort_unstable_by(|a, b| b.total_cmp(a));
        let rank = |score: f32| descending.partition_point(|&other| other > score) as u32;
        let tokens: HashMap<Box<[u8]>, _> = (texts.iter().zip(0..).zip(scores))
            .map(|((text, token), score)| (text.as_bytes().into(), (token, rank(score))))
            .collect();
        let unknown = file
            .get("tokenizer.ggml.unknown_token_id")?
            .filter(|&id| (id as usize) < texts.len());
        let fallback = |byte: u8| {
            let found = tokens
                .get(format!("<0x{byte:02X}>").as_bytes())
                .or(tokens.get([byte].as_slice()));
            found.map_or(unknown.unwrap_or(0), |&(token, _)| token)
        };
        Ok(Self {
            fallbacks: (0..=u8::MAX).map(fallback).collect(),
            add_space_prefix: file.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            joins_space: texts
                .iter()
                .flat_map(|text| before_spaces(text))
                .map(|(_, before)| before)
                .collect(),
            tokens,
        })
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        let text = String::from(if self.add_space_prefix { SPACE } else { "" })
            + &text.replace(' ', SPACE);
        // Word by word gives the same tokens as the whole text would, many times faster.
        let cuts = before_spaces(&text)
            .filter(|(_, before)| !self.joins_space.contains(before))
            .map(|(at, _)| at);
        let mut start = 0;
        for end in cuts.chain([text.len()]) {
            self.encode_word(&text[start..end], tokens);
            start = end;
        }
    }

    fn encode_word(&self, text: &str, tokens: &mut Vec<u32>) {
        let rank = |pair: &[u8], _| self.tokens.get(pair).map(|&(_, rank)| rank);
        merge(
            text.as_bytes(),
            text.char_indices().map(|(at, _)| at),
            rank,
            |piece| match self.tokens.get(piece) {
                Some(&(token, _)) => tokens.push(token),
                None => tokens.extend(piece.iter().map(|&byte| self.fallbacks[usize::from(byte)])),
            },
        );
    }
}

/// Where each space is, and the character before it.
fn before_spaces(text: &str) -> impl Iterator<Item = (usize, char)> {
    text.match_indices(SPACE)
        .filter_map(|(at, _)| Some((at, text[..at].chars().next_back()?)))
}

pub fn bytes(text: &str) -> Box<[u8]> {
    text.replace(SPACE, " ").into_bytes().into()
}

/// The byte that a token such as `<0x0A>` stands for.
pub fn byte(text: &str) -> Option<u8> {
    u8::from_str_radix(text.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
