use gguf::{Format, Gguf, Tensor, Writer};

fn sample() -> Vec<u8> {
    let norm = [1f32, -2.0].map(f32::to_le_bytes).concat();
    let matrix = (0..Format::Q4_K.bytes(2 * 256)).map(|i| i as u8).collect();

    let mut file = Writer::default();
    file.set("name", "smol")
        .set("count", 7u32)
        .set("offset", -3)
        .set("scale", 0.5)
        .set("flag", true)
        .set("words", vec!["a", "bé"])
        .tensor("norm", Tensor::new(Format::F32, 2, norm))
        .tensor("matrix", Tensor::new(Format::Q4_K, 256, matrix));
    file.to_bytes()
}

fn refusal(bytes: Vec<u8>) -> String {
    Gguf::from_bytes(bytes)
        .err()
        .expect("a refusal")
        .to_string()
}

/// The sample with `new` written `skip` bytes after the end of `marker`.
fn patched(marker: &str, skip: usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = sample();
    let marker_start = bytes
        .windows(marker.len())
        .position(|window| window == marker.as_bytes())
        .unwrap();
    let start = marker_start + marker.len() + skip;
    bytes[start..][..new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn reads_what_was_written() {
    let file = Gguf::from_bytes(sample()).unwrap();
    assert_eq!(file.require::<&str>("name").unwrap(), "smol");
    assert_eq!(file.require::<usize>("count").unwrap(), 7);
    assert_eq!(file.require::<i32>("offset").unwrap(), -3);
    assert_eq!(file.require::<f32>("scale").unwrap(), 0.5);
    assert!(file.require::<bool>("flag").unwrap());
    assert_eq!(file.require::<Vec<&str>>("words").unwrap(), ["a", "bé"]);
    assert_eq!(file.tensors()["norm"].to_f32(), [1.0, -2.0]);

    let matrix = &file.tensors()["matrix"];
    assert_eq!(matrix.format, Format::Q4_K);
    assert_eq!(matrix.columns, 256);
    assert_eq!(matrix.rows, 2);
    assert_eq!(matrix.row(1)[0], 144);
}

#[test]
fn a_missing_or_mistyped_key_is_named() {
    let file = Gguf::from_bytes(sample()).unwrap();
    assert_eq!(file.get::<u32>("absent").unwrap(), None);
    assert_eq!(
        file.require::<u32>("absent").unwrap_err().to_string(),
        "the model's metadata lacks absent"
    );
    assert_eq!(
        file.get::<u32>("offset").unwrap_err().to_string(),
        "the model's offset is not an integer in range"
    );
}

#[test]
fn every_truncation_is_refused() {
    let bytes = sample();
    for length in 4..bytes.len() {
        let message = refusal(bytes[..length].to_vec());
        assert!(message.contains("damaged or incomplete"), "cut at {length}");
    }
}

#[test]
fn each_kind_of_damage_is_named() {
    let huge = &u64::MAX.to_le_bytes();
    // A key is followed by its type (4 bytes). The name "matrix" is followed by the number of
    // dimensions (4), the columns (8), the rows (8), the type (4) and the offset (8).
    let cases = [
        (b"<!DOCTYPE html>".to_vec(), "not a GGUF file"),
        (patched("GGUF", 0, &[0, 0, 0, 3]), "little-endian"),
        (patched("GGUF", 4, huge), "tensors, over the limit"),
        (patched("GGUF", 12, huge), "metadata keys, over the limit"),
        (patched("name", 4, huge), "bytes of text, over the limit"),
        (patched("words", 8, huge), "array items, over the limit"),
        (patched("words", 4, &[9]), "array of arrays"),
        (patched("count", 0, &[99]), "unknown type 99"),
        (patched("matrix", 0, &[5]), "has 5 dimensions"),
        (patched("matrix", 4, &[100, 0]), "not whole Q4_K blocks"),
        (
            patched("matrix", 12, &[255, 255, 255, 127]),
            "ends past the file's end",
        ),
        (
            patched("matrix", 20, &[10]),
            "ggml type 10, which is not supported",
        ),
        (patched("matrix", 24, &[33]), "not aligned"),
    ];

    for (bytes, expected) in cases {
        let message = refusal(bytes);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn whatever_byte_is_changed_the_accepted_tensors_can_be_read() {
    let bytes = sample();
    let mut accepted = 0;
    for at in 0..bytes.len() {
        for value in [0, 1, 0x20, 0x7f, 0xff] {
            let mut changed = bytes.clone();
            changed[at] = value;
            let Ok(file) = Gguf::from_bytes(changed) else {
                continue;
            };

            for tensor in file.tensors().values() {
                assert_eq!(tensor.to_f32().len(), tensor.rows * tensor.columns);
                accepted += 1;
            }
        }
    }
    assert!(accepted > 0);
}

#[test]
fn a_path_that_is_no_model_is_named() {
    let message = |path: &str| Gguf::open(path.as_ref()).err().unwrap().to_string();
    assert!(message("src").starts_with("src: not a regular file"));
    assert!(message("absent.gguf").starts_with("absent.gguf: No such file"));
    assert!(message("Cargo.toml").starts_with("Cargo.toml: not a GGUF file"));
}
