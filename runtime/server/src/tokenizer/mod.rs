//! Text to tokens and back, from the vocabulary inside a GGUF file, with the same results as llama.cpp.

mod byte_pair;
mod merge;
mod sentence_piece;

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Result, bail, ensure};
use gguf::Gguf;

use byte_pair::BytePair;
use sentence_piece::SentencePiece;

/// The values of `tokenizer.ggml.token_type`.
mod kind {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const BYTE: i32 = 6;
}

/// Tokens that end an answer even where a file does not say so, as many do not.
const END_MARKERS: [&str; 7] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
];

#[derive(Clone, Copy)]
pub struct Encoding {
    /// Add the beginning and end tokens that the model expects.
    pub add_special: bool,
    /// Read the spelling of a control token as that token.
    pub parse_special: bool,
}

enum Scheme {
    BytePair(BytePair),
    SentencePiece(SentencePiece),
    /// A model for timing, which takes token ids alone.
    Absent,
}

pub struct Tokenizer {
    scheme: Scheme,
    /// Each token's bytes, which need not be whole characters.
    pieces: Vec<Box<[u8]>>,
    kinds: Vec<i32>,
    longest_piece: usize,
    /// Tokens that are found in the text before the rest is merged: without and with the control tokens.
    verbatim: [(AhoCorasick, Vec<u32>); 2],
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    add_bos: bool,
    add_eos: bool,
    /// The tokens that end an answer.
    pub ends: Vec<u32>,
}

impl Tokenizer {
    pub fn read(file: &Gguf) -> Result<Self> {
        let size = engine::Shape::read(file)?.vocabulary;
        let model: &str = file.require("tokenizer.ggml.model")?;
        let texts: Vec<&str> = match model {
            "none" | "no_vocab" => vec![""; size],
            _ => file.require("tokenizer.ggml.tokens")?,
        };
        let mut kinds: Vec<i32> = file
            .get("tokenizer.ggml.token_type")?
            .unwrap_or_else(|| vec![kind::NORMAL; size]);
        ensure!(
            texts.len() == size && kinds.len() == size,
            "the model embeds {size} tokens but names {} and types {}; convert it again",
            texts.len(),
            kinds.len()
        );
        let (scheme, defaults) = match model {
            "gpt2" => (
                Scheme::BytePair(BytePair::read(file, &texts)?),
                [None, None],
            ),
            "llama" => (
                Scheme::SentencePiece(SentencePiece::read(file, &texts)?),
                [Some(1), Some(2)],
            ),
            "none" | "no_vocab" => (Scheme::Absent, [None, None]),
            _ => bail!(
                "the tokenizer {model:?} is not supported; use a model with a BPE or SentencePiece vocabulary"
            ),
        };
        let named = |name: &str, default: Option<u32>| -> Result<Option<u32>> {
            let token = file
                .get(&format!("tokenizer.ggml.{name}_token_id"))?
                .or(default);
            Ok(token.filter(|&token| (token as usize) < size))
        };
        let (bos, eos) = (named("bos", defaults[0])?, named("eos", defaults[1])?);
        let mut ends: Vec<u32> = [eos, named("eot", None)?, named("eom", None)?]
            .into_iter()
            .flatten()
            .collect();
        for (token, _) in (0..)
            .zip(&texts)
            .filter(|(_, text)| END_MARKERS.contains(text))
        {
            kinds[token as usize] = kind::CONTROL;
            ends.push(token);
        }
        ends.sort_unstable();
        ends.dedup();

        let pieces: Vec<_> = texts
            .iter()
            .zip(&kinds)
            .map(|(text, &kind)| scheme.piece(text, kind))
            .collect();
        let finder = |wanted: &[i32]| -> Result<_> {
            let chosen = (0..size)
                .filter(|&token| wanted.contains(&kinds[token]) && !texts[token].is_empty());
            let (tokens, spellings): (Vec<_>, Vec<_>) =
                chosen.map(|token| (token as u32, texts[token])).unzip();
            Ok((
                AhoCorasick::builder()
                    .match_kind(MatchKind::LeftmostLongest)
                    .build(spellings)?,
                tokens,
            ))
        };
        Ok(Self {
            verbatim: [
                finder(&[kind::USER_DEFINED])?,
                finder(&[kind::USER_DEFINED, kind::CONTROL, kind::UNKNOWN])?,
            ],
            add_bos: file
                .get("tokenizer.ggml.add_bos_token")?
                .unwrap_or(scheme.adds_bos()),
            add_eos: file.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false),
            longest_piece: pieces
                .iter()
                .map(|piece| piece.len())
                .max()
                .unwrap_or(0)
                .max(1),
            scheme,
            pieces,
            kinds,
            bos,
            eos,
            ends,
        })
    }

    pub fn encode(&self, text: &str, encoding: Encoding) -> Result<Vec<u32>> {
        let (finder, verbatim) = &self.verbatim[usize::from(encoding.parse_special)];
        let mut tokens = Vec::from_iter(self.added_bos().filter(|_| encoding.add_special));
        let mut start = 0;
        for found in finder.find_iter(text) {
            self.scheme
                .encode(&text[start..found.start()], &mut tokens)?;
            tokens.push(verbatim[found.pattern()]);
            start = found.end();
        }
        self.scheme.encode(&text[start..], &mut tokens)?;
        tokens.extend(self.eos.filter(|_| encoding.add_special && self.add_eos));
        Ok(tokens)
    }

    /// A lower bound on the tokens in a text, known without reading it.
    pub fn fewest_tokens(&self, text: &str) -> usize {
        text.len() / self.longest_piece
    }

    pub fn size(&self) -> usize {
        self.pieces.len()
    }

    /// The token that the model expects first, if any.
    pub fn added_bos(&self) -> Option<u32> {
        self.bos.filter(|_| self.add_bos)
    }

    pub fn piece(&self, token: u32) -> &[u8] {
        &self.pieces[token as usize]
    }

    /// Such a token is part of the protocol, not of an answer.
    pub fn is_control(&self, token: u32) -> bool {
        matches!(self.kinds[token as usize], kind::CONTROL | kind::UNKNOWN)
    }

    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens
            .iter()
            .flat_map(|&token| self.piece(token))
            .copied()
            .collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Scheme {
    fn encode(&self, text: &str, tokens: &mut Vec<u32>) -> Result<()> {
        ensure!(
            text.len() < u32::MAX as usize / 4,
            "a text of 1 GiB or more cannot be tokenised"
        );
        match self {
            _ if text.is_empty() => {}
            Self::BytePair(scheme) => scheme.encode(text, tokens),
            Self::SentencePiece(scheme) => scheme.encode(text, tokens),
            Self::Absent => {
                bail!("this model has no vocabulary; give the prompt as an array of token ids")
            }
        }
        Ok(())
    }

    fn piece(&self, text: &str, kind: i32) -> Box<[u8]> {
        match (self, kind) {
            (_, kind::UNKNOWN | kind::CONTROL | kind::USER_DEFINED) => text.as_bytes().into(),
            (Self::BytePair(_), kind::NORMAL) => {
                byte_pair::bytes(text).unwrap_or_else(|| text.as_bytes().into())
            }
            (Self::SentencePiece(_), kind::NORMAL) => sentence_piece::bytes(text),
            (Self::SentencePiece(_), kind::BYTE) => {
                sentence_piece::byte(text).into_iter().collect()
            }
            _ => Box::default(),
        }
    }

    fn adds_bos(&self) -> bool {
        match self {
            Self::BytePair(scheme) => scheme.is_llama3,
            Self::SentencePiece(_) => true,
            Self::Absent => false,
        }
    }
}
