//! Small models with random weights and real kinds of vocabulary.

use std::collections::BTreeSet;

use engine::Shape;
use engine::synthetic::{self, SMALL};
use gguf::{Format, Writer};
use tempfile::NamedTempFile;

pub const TEXT: &str = include_str!("harbour.txt");

pub fn save(model: &Writer) -> NamedTempFile {
    let file = NamedTempFile::with_suffix(".gguf").unwrap();
    std::fs::write(&file, model.to_bytes()).unwrap();
    file
}

/// Untied, with a SentencePiece vocabulary of the runs of up to four characters in [`TEXT`].
pub fn sentence_piece(format: Format) -> Writer {
    let characters: Vec<char> = TEXT.replace([' ', '\n'], "\u{2581}").chars().collect();
    let runs: BTreeSet<String> = (1..=4)
        .flat_map(|size| characters.windows(size))
        .map(String::from_iter)
        .collect();
    let named = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("<note>", 4)]
        .map(|(text, kind)| (text.to_owned(), kind));
    let bytes = (0..=u8::MAX).map(|byte| (format!("<0x{byte:02X}>"), 6));
    let (tokens, kinds): (Vec<String>, Vec<i32>) = named
        .into_iter()
        .chain(bytes)
        .chain(runs.into_iter().map(|run| (run, 1)))
        .unzip();
    // Few distinct scores, so that ties are common.
    let mut random = fastrand::Rng::with_seed(1);
    let scores: Vec<f32> = tokens.iter().map(|_| -f32::from(random.u8(..50))).collect();
    let mut model = synthetic::model(
        &Shape {
            vocabulary: tokens.len(),
            ..SMALL
        },
        &[format],
        false,
    );
    model
        .set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.tokens", tokens);
    model
        .set("tokenizer.ggml.token_type", kinds)
        .set("tokenizer.ggml.scores", scores);
    model
}

/// Tied, with the vocabulary of `source` under another pre-tokenizer.
pub fn byte_pair(source: &gguf::Gguf, pre_tokenizer: &str) -> Writer {
    let shape = Shape {
        vocabulary: Shape::read(source).unwrap().vocabulary,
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
