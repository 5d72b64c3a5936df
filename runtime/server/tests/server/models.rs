//! Small models with random weights and real kinds of vocabulary.

use std::collections::BTreeSet;
use std::ops::Range;

use engine::Shape;
use engine::synthetic::{self, SMALL};
use gguf::{Format, Tensor, Writer};
use tempfile::NamedTempFile;

pub const TEXT: &str = include_str!("harbour.txt");

pub const END_TOKEN: usize = 2;

/// The tokens of [`sentence_piece`] that stand for single bytes.
pub const BYTE_TOKENS: Range<u32> = 4..260;

// The values of `tokenizer.ggml.token_type`.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;

pub fn save(model: &Writer) -> NamedTempFile {
    let file = NamedTempFile::with_suffix(".gguf").unwrap();
    std::fs::write(&file, model.to_bytes()).unwrap();
    file
}

/// The weights of a norm, all with one value.
pub fn norm_weights(value: f32) -> Tensor {
    let bytes = value.to_le_bytes().repeat(SMALL.width);
    Tensor::new(Format::F32, SMALL.width, bytes)
}

/// A model with an output matrix of its own, and a SentencePiece vocabulary.
pub fn sentence_piece(format: Format) -> Writer {
    let vocabulary = sentence_piece_vocabulary();
    let shape = Shape {
        vocabulary: vocabulary.len(),
        ..SMALL
    };
    let mut model = synthetic::model(&shape, &[format], false);
    set_sentence_piece(&mut model, vocabulary);
    model
}

pub fn set_sentence_piece(model: &mut Writer, vocabulary: Vec<(String, i32)>) {
    let (tokens, kinds): (Vec<String>, Vec<i32>) = vocabulary.into_iter().unzip();
    // Few distinct scores, so that ties are common.
    let mut random = fastrand::Rng::with_seed(1);
    let scores: Vec<f32> = tokens.iter().map(|_| -f32::from(random.u8(..50))).collect();

    model.set("tokenizer.ggml.model", "llama");
    model.set("tokenizer.ggml.tokens", tokens);
    model.set("tokenizer.ggml.token_type", kinds);
    model.set("tokenizer.ggml.scores", scores);
}

/// Four special tokens, the bytes, and every run of up to four characters in [`TEXT`].
pub fn sentence_piece_vocabulary() -> Vec<(String, i32)> {
    let mut vocabulary = vec![
        ("<unk>".to_owned(), UNKNOWN),
        ("<s>".to_owned(), CONTROL),
        ("</s>".to_owned(), CONTROL),
        ("<note>".to_owned(), USER_DEFINED),
    ];
    for byte in 0..=u8::MAX {
        vocabulary.push((format!("<0x{byte:02X}>"), BYTE));
    }

    let characters: Vec<char> = TEXT.replace([' ', '\n'], "\u{2581}").chars().collect();
    let mut runs = BTreeSet::new();
    for length in 1..=4 {
        runs.extend(characters.windows(length).map(String::from_iter));
    }
    for run in runs {
        vocabulary.push((run, NORMAL));
    }
    vocabulary
}

/// A model whose output is tied to its embeddings, with the vocabulary of `source` under another
/// pre-tokenizer.
pub fn byte_pair(source: &gguf::Gguf, pre_tokenizer: &str) -> Writer {
    byte_pair_of_size(
        source,
        pre_tokenizer,
        Shape::read(source).unwrap().vocabulary,
    )
}

/// The same, filled up to Llama 3's size, and with two of its special tokens in their places.
pub fn like_llama3(source: &gguf::Gguf, pre_tokenizer: &str) -> Writer {
    const SIZE: usize = 128_256;
    let mut tokens: Vec<&str> = source.require("tokenizer.ggml.tokens").unwrap();
    tokens.resize(SIZE, "<|reserved|>");
    tokens[128_006] = "<|start_header_id|>";
    tokens[128_009] = "<|eot_id|>";

    let mut model = byte_pair_of_size(source, pre_tokenizer, SIZE);
    model.set("tokenizer.ggml.tokens", tokens);
    model.set("tokenizer.ggml.token_type", vec![NORMAL; SIZE]);
    model
}

fn byte_pair_of_size(source: &gguf::Gguf, pre_tokenizer: &str, vocabulary: usize) -> Writer {
    let shape = Shape {
        vocabulary,
        width: 32,
        hidden: 32,
        ..SMALL
    };
    let mut model = synthetic::model(&shape, &[Format::Q8_0], true);
    for name in [
        "model",
        "tokens",
        "token_type",
        "merges",
        "bos_token_id",
        "eos_token_id",
    ] {
        let key = format!("tokenizer.ggml.{name}");
        model.set(&key, source.metadata()[&key].clone());
    }
    model.set("tokenizer.ggml.pre", pre_tokenizer);
    model
}
