//! Text to tokens and back, from the vocabulary inside a GGUF file. The results are llama.cpp's.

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

/// Merging counts offsets in 32 bits, and SentencePiece spells a space with three bytes.
const MAX_TEXT_BYTES: usize = u32::MAX as usize / 4;

#[derive(Clone, Copy)]
pub struct Encoding {
    /// Add the beginning and end tokens that the model expects.
    pub add_special: bool,
    /// Read the spelling of a control token as that token.
    pub parse_special: bool,
}

impl Encoding {
    pub const PROMPT: Self = Self {
        add_special: true,
        parse_special: true,
    };
    /// For text that goes into the middle of a sequence.
    pub const FRAGMENT: Self = Self {
        add_special: false,
        parse_special: true,
    };
    pub const PLAIN_TEXT: Self = Self {
        add_special: true,
        parse_special: false,
    };
}

enum Scheme {
    BytePair(BytePair),
    SentencePiece(SentencePiece),
    /// A model for timing, which takes token ids alone.
    Absent,
}

/// Finds the tokens that are taken from a text as they are spelt, before the rest is merged.
struct VerbatimTokens {
    finder: AhoCorasick,
    /// The token for each of the finder's patterns.
    tokens: Vec<u32>,
}

impl VerbatimTokens {
    fn new(texts: &[&str], kinds: &[i32], wanted_kinds: &[i32]) -> Result<Self> {
        let mut tokens = Vec::new();
        let mut spellings = Vec::new();
        for (token, text) in texts.iter().enumerate() {
            if wanted_kinds.contains(&kinds[token]) && !text.is_empty() {
                tokens.push(token as u32);
                spellings.push(text);
            }
        }
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(spellings)?;
        Ok(Self { finder, tokens })
    }
}

pub struct Tokenizer {
    scheme: Scheme,
    /// Each token's bytes, which need not be whole characters.
    pieces: Vec<Box<[u8]>>,
    kinds: Vec<i32>,
    longest_piece: usize,
    user_defined: VerbatimTokens,
    /// The user-defined tokens and the control tokens.
    special: VerbatimTokens,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    add_bos: bool,
    add_eos: bool,
    /// The tokens that end an answer.
    pub end_tokens: Vec<u32>,
}

impl Tokenizer {
    pub fn read(file: &Gguf) -> Result<Self> {
        let size = engine::Shape::read(file)?.vocabulary;
        let model: &str = file.require("tokenizer.ggml.model")?;
        let (texts, mut kinds) = read_vocabulary(file, model, size)?;
        let scheme = Scheme::read(file, model, &texts)?;

        let token_id = |name: &str| -> Result<Option<u32>> {
            let id = file.get(&format!("tokenizer.ggml.{name}_token_id"))?;
            let id = id.or(scheme.default_token_id(name));
            Ok(id.filter(|&id| (id as usize) < size))
        };
        let bos = token_id("bos")?;
        let eos = token_id("eos")?;
        let named_ends = [eos, token_id("eot")?, token_id("eom")?];

        let mut end_tokens: Vec<u32> = named_ends.into_iter().flatten().collect();
        // Ollama writes this list for a model that has several.
        let listed_ends: Option<Vec<i32>> = file.get("tokenizer.ggml.eos_token_ids")?;
        for id in listed_ends.unwrap_or_default() {
            end_tokens.extend(u32::try_from(id).ok().filter(|&id| (id as usize) < size));
        }
        for (token, text) in texts.iter().enumerate() {
            if END_MARKERS.contains(text) {
                kinds[token] = kind::CONTROL;
                end_tokens.push(token as u32);
            }
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let pieces: Vec<_> = (0..size)
            .map(|token| scheme.piece(texts[token], kinds[token]))
            .collect();
        let longest_piece = pieces.iter().map(|piece| piece.len()).max().unwrap_or(0);
        let special_kinds = [kind::USER_DEFINED, kind::CONTROL, kind::UNKNOWN];
        let add_bos = file.get("tokenizer.ggml.add_bos_token")?;
        let add_eos = file.get("tokenizer.ggml.add_eos_token")?;
        Ok(Self {
            user_defined: VerbatimTokens::new(&texts, &kinds, &[kind::USER_DEFINED])?,
            special: VerbatimTokens::new(&texts, &kinds, &special_kinds)?,
            add_bos: add_bos.unwrap_or(scheme.adds_bos()),
            add_eos: add_eos.unwrap_or(false),
            scheme,
            pieces,
            kinds,
            longest_piece,
            bos,
            eos,
            end_tokens,
        })
    }

    pub fn encode(&self, text: &str, encoding: Encoding) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        if encoding.add_special
            && let Some(bos) = self.added_bos()
        {
            tokens.push(bos);
        }

        let verbatim = if encoding.parse_special {
            &self.special
        } else {
            &self.user_defined
        };
        let mut start = 0;
        for found in verbatim.finder.find_iter(text) {
            let before = &text[start..found.start()];
            self.scheme.encode(before, &mut tokens)?;
            tokens.push(verbatim.tokens[found.pattern()]);
            start = found.end();
        }
        self.scheme.encode(&text[start..], &mut tokens)?;

        if encoding.add_special
            && let Some(eos) = self.added_eos()
        {
            tokens.push(eos);
        }
        Ok(tokens)
    }

    /// A lower bound on the tokens in a text, known without reading it.
    pub fn fewest_tokens(&self, text: &str) -> usize {
        text.len() / self.longest_piece.max(1)
    }

    pub fn size(&self) -> usize {
        self.pieces.len()
    }

    /// The token that the model expects first, if any.
    pub fn added_bos(&self) -> Option<u32> {
        self.bos.filter(|_| self.add_bos)
    }

    fn added_eos(&self) -> Option<u32> {
        self.eos.filter(|_| self.add_eos)
    }

    pub fn piece(&self, token: u32) -> &[u8] {
        &self.pieces[token as usize]
    }

    /// Such a token is part of the protocol, not of an answer.
    pub fn is_control(&self, token: u32) -> bool {
        matches!(self.kinds[token as usize], kind::CONTROL | kind::UNKNOWN)
    }

    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut bytes = Vec::new();
        for &token in tokens {
            bytes.extend_from_slice(self.piece(token));
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Each token's spelling and [`kind`].
fn read_vocabulary<'a>(
    file: &'a Gguf,
    model: &str,
    size: usize,
) -> Result<(Vec<&'a str>, Vec<i32>)> {
    let mut texts = match model {
        "none" | "no_vocab" => vec![""; size],
        _ => file.require("tokenizer.ggml.tokens")?,
    };
    let kinds = file.get("tokenizer.ggml.token_type")?;
    let mut kinds = kinds.unwrap_or_else(|| vec![kind::NORMAL; size]);
    // Ollama's files of Gemma 3 also name a token for images, which has no embedding.
    texts.truncate(size);
    kinds.truncate(size);
    ensure!(
        texts.len() == size && kinds.len() == size,
        "the model embeds {size} tokens but names {} and types {}; convert it again",
        texts.len(),
        kinds.len()
    );
    Ok((texts, kinds))
}

impl Scheme {
    fn read(file: &Gguf, model: &str, texts: &[&str]) -> Result<Self> {
        match model {
            "gpt2" => BytePair::read(file, texts).map(Self::BytePair),
            "llama" => SentencePiece::read(file, texts).map(Self::SentencePiece),
            "none" | "no_vocab" => Ok(Self::Absent),
            _ => bail!(
                "the tokenizer {model:?} is not supported; \
                 use a model with a BPE or SentencePiece vocabulary"
            ),
        }
    }

    /// The id of a special token, for a file that does not give it.
    fn default_token_id(&self, name: &str) -> Option<u32> {
        match (self, name) {
            (Self::SentencePiece(_), "bos") => Some(1),
            (Self::SentencePiece(_), "eos") => Some(2),
            _ => None,
        }
    }

    fn encode(&self, text: &str, tokens: &mut Vec<u32>) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        ensure!(
            text.len() < MAX_TEXT_BYTES,
            "a text of 1 GiB or more cannot be tokenised"
        );
        match self {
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
                sentence_piece::escaped_byte(text).as_slice().into()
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
