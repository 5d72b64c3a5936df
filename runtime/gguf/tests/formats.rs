use gguf::Format;

const WEIGHTS: usize = 1024;

/// The bytes of a block that, in one format or another, hold the exponent of a float.
const EXPONENT_BYTES: [usize; 3] = [1, 3, 209];
const TOP_EXPONENT_BIT: u8 = 0x40;

/// Blocks of seeded random bytes, in which every float is finite.
fn random_blocks(format: Format) -> Vec<u8> {
    let mut state = 1u32;
    let mut bytes = Vec::new();
    for index in 0..format.bytes(WEIGHTS) {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let mut byte = (state >> 24) as u8;
        if EXPONENT_BYTES.contains(&(index % format.block_bytes())) {
            byte &= !TOP_EXPONENT_BIT;
        }
        bytes.push(byte);
    }
    bytes
}

fn hash_of_weights(format: Format) -> u32 {
    let mut weights = [0.0; WEIGHTS];
    format.dequantize(&random_blocks(format), &mut weights);

    let mut hash = 0u32;
    for weight in weights {
        // Adding zero turns -0 into +0.
        let bits = (weight + 0.0).to_bits();
        hash = hash.wrapping_mul(31).wrapping_add(bits);
    }
    hash
}

/// The expected hashes come from running `gguf.quants.dequantize`, of llama.cpp's Python package
/// 0.19.0, on the same bytes.
#[test]
fn dequantisation_agrees_with_ggml_bit_for_bit() {
    let expected = [
        (Format::F32, 0xc763_f3b9),
        (Format::F16, 0x30e1_4000),
        (Format::BF16, 0xe1d5_0000),
        (Format::Q4_0, 0x33b6_4800),
        (Format::Q4_1, 0x8caa_1032),
        (Format::Q5_0, 0x5904_c200),
        (Format::Q5_1, 0x5411_c227),
        (Format::Q8_0, 0xcd69_c340),
        (Format::Q4_K, 0xc8ef_594e),
        (Format::Q5_K, 0xbe64_6b17),
        (Format::Q6_K, 0x36f6_6fd8),
    ];
    let found = Format::ALL.map(|format| (format, hash_of_weights(format)));
    assert_eq!(found, expected);
}
